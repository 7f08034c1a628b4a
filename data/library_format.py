"""The `tokenizer.json` of the `tokenizers` library: its conventions, and our own BPE written as one."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any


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
