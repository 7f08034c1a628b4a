"""The `tokenizer.json` of the `tokenizers` library: its conventions, and our own BPE written as one."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hydra_jax.base.errors import DataError

CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
ROLES = ("bos_token", "eos_token")
END_OF_TEXT = "hydra_end_of_text"
"""In a chat model's settings, whose `eos_token` ends a turn. The library's `save_pretrained` keeps the key."""


def byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the others as U+0100 and up."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): bytes([byte]) for byte in range(256)}


def steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A normaliser, pre-tokenizer or post-processor, and all those within it."""
    if step is not None:
        yield step
        for key in ("normalizers", "pretokenizers", "processors"):
            for inner in step.get(key, ()):
                yield from steps(inner)


def declared(definition: dict[str, Any], beside: Callable[[str], bytes | None], name: str) -> dict[str, str]:
    """Each role's token, from the first of `CONFIG_FILES` that names one, or else from the post-processor.

    `beside` gives a file next to the tokenizer called `name`, if there is one.
    """
    found: dict[str, str] = {}
    for settings in (*(_settings(beside(file), file, name) for file in CONFIG_FILES), *_added_around(definition)):
        found = {role: token for role, token in settings.items() if token} | found
    return found


def _settings(content: bytes | None, file: str, name: str) -> dict[str, str | None]:
    try:
        settings = {} if content is None else json.loads(content)
        tokens = {role: settings.get(role) for role in ROLES}
        tokens["eos_token"] = settings.get(END_OF_TEXT, tokens["eos_token"])
        return {role: token if isinstance(token, str | None) else token["content"] for role, token in tokens.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(
            f"The {file} beside {name} is not a JSON object of tokens ({error}). Correct it, or remove it."
        ) from error


def _added_around(definition: dict[str, Any]) -> Iterator[dict[str, str | None]]:
    """The first and the last token that each post-processor puts around one text."""
    for step in steps(definition.get("post_processor")):
        if "cls" in step:
            yield dict(zip(ROLES, (step["cls"][0], step["sep"][0]), strict=True))
        elif step["type"] == "TemplateProcessing":
            for role, end in zip(ROLES, (0, -1), strict=True):
                if special := step["single"][end].get("SpecialToken"):
                    yield {role: step["special_tokens"][special["id"]]["tokens"][end]}


def from_ranks(ranks: Mapping[bytes, int], pattern: str, bos: str, bos_id: int) -> dict[str, Any]:
    """A definition that gives every text the ids that tiktoken gives it.

    BOS is in the vocabulary but is no added token, since the library would look for an added token in the text.
    """
    letters = list(byte_alphabet())

    def spell(token: bytes) -> str:
        return "".join(letters[byte] for byte in token)

    merges = (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # Like tiktoken, it first looks up the whole word.
            "vocab": {spell(token): rank for token, rank in ranks.items()} | {bos: bos_id},
            "merges": [list(map(spell, parts)) for parts in merges if len(parts) == 2],
        },
    }


def with_special(definition: dict[str, Any], tokens: Mapping[str, int]) -> dict[str, Any]:
    """A definition in which these tokens are special, and have these ids, in place of any that had them.

    The library numbers added tokens on from the vocabulary's count, whatever ids the file gives them. So they go in the
    vocabulary too, which may have gaps, unless that would renumber an added token that is outside it.
    """
    model, added = definition["model"], definition.get("added_tokens") or []
    vocab, names = model["vocab"], {i: token for token, i in tokens.items()}
    if isinstance(vocab, dict):
        is_whole = all(token["content"] in vocab for token in added)
        vocab = {names.get(i, token): i for token, i in vocab.items()} | (dict(tokens) if is_whole else {})
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [token for token in added if token["content"] not in tokens and token["id"] not in names]
    added += [{"id": i, "content": token} | flags for token, i in tokens.items()]
    return definition | {
        "model": model | {"vocab": vocab},
        "added_tokens": sorted(added, key=lambda token: token["id"]),
    }


def _last_merge(token: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """The two parts from which tiktoken makes a token, in any text. A token that it never makes has more, or one."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pairs = [(ranks[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in ranks]
        if not pairs:
            break
        _, at = min(pairs)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
