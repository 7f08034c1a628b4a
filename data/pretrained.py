"""Running a `tokenizer.json` of the `tokenizers` library."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .library_format import byte_alphabet
from .text import cut

log = logging.getLogger(__name__)

BOS = "<|bos|>"
_BOS_NAMES = (BOS, "<|begin_of_text|>", "<|startoftext|>", "<bos>", "<s>", "<|endoftext|>")
_EOS_NAMES = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>")
_ENCODE_CHARS = 1 << 18
_SPACE = "\u2581"


class Pretrained:
    """Gives the library's ids, but puts no space before a text: a document's tokens must spell that document."""

    def __init__(self, definition: dict[str, Any]) -> None:
        byte_level = any(step["type"] == "ByteLevel" for step in _steps(definition.get("pre_tokenizer")))
        if not (byte_level or definition["model"].get("byte_fallback")):
            raise ValueError("it cannot spell every text. Use a byte-level BPE, such as openai-community/gpt2")
        definition = {
            **definition,
            "normalizer": _without_prefix(definition.get("normalizer")),
            "pre_tokenizer": _without_prefix(definition.get("pre_tokenizer")),
            "model": {**definition["model"], "dropout": None},
            **dict.fromkeys(("post_processor", "truncation", "padding")),
        }
        self._definition, self._encode = definition, _encoder(definition)

        vocabulary = definition["model"]["vocab"]
        ids = vocabulary if isinstance(vocabulary, dict) else {token: i for i, (token, _) in enumerate(vocabulary)}
        alphabet = byte_alphabet()
        pieces = {i: _spell(token, alphabet if byte_level else None) for token, i in ids.items()}
        added = definition.get("added_tokens") or []
        pieces |= {token["id"]: b"" if token["special"] else token["content"].encode() for token in added}
        special = {token["content"]: token["id"] for token in added if token["special"]}
        if BOS in ids:  # As in a file from `save_for_library`.
            special[BOS], pieces[ids[BOS]] = ids[BOS], b""
        self.bos_id: int = next((special[name] for name in _BOS_NAMES if name in special), max(pieces) + 1)
        self.eos_id: int = next((special[name] for name in _EOS_NAMES if name in special), self.bos_id)
        self.pieces = [pieces.get(i, b"") for i in range(max(*pieces, self.bos_id) + 1)]
        self._warned = False

    def definition(self) -> dict[str, Any]:
        return self._definition

    def encode(self, documents: Sequence[str]) -> NDArray[np.int32]:
        texts = [(index == 0, text) for whole in documents for index, text in enumerate(cut(whole, _ENCODE_CHARS))]
        encodings = self._encode([text for _, text in texts])
        ids: list[int] = []
        for (first, text), encoding in zip(texts, encodings, strict=True):
            found = encoding.ids
            ids += [self.bos_id] * first + found
            if not self._warned and b"".join(map(self.pieces.__getitem__, found)) != text.encode():
                self._warned = True
                log.warning(
                    "This tokenizer normalises or drops part of some texts, first in the one that begins %r. "
                    "Their tokens do not add up to their bytes.",
                    text[:40],
                )
        return np.array(ids, np.int32)


def _encoder(definition: dict[str, Any]) -> Callable[[list[str]], list[Any]]:
    """The library's batch encoder, set to treat the spelling of a special token as text."""
    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # before 1.0 the library raises nothing narrower
        raise ValueError(str(error)) from error
    if hasattr(tokenizer, "compile"):  # 1.0 and later
        return partial(tokenizer.compile().encode_batch, add_special_tokens=False, encode_special_tokens=True)
    tokenizer.encode_special_tokens = True
    return partial(tokenizer.encode_batch_fast, add_special_tokens=False)


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step is not None:
        yield step
        for inner in step.get("pretokenizers", ()):
            yield from _steps(inner)


def _without_prefix(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None or step["type"] == "Prepend":
        return None
    if step["type"] == "Sequence":
        key = "normalizers" if "normalizers" in step else "pretokenizers"
        return {**step, key: [kept for inner in step[key] if (kept := _without_prefix(inner))]}
    if step["type"] == "Metaspace":
        return {**step, "add_prefix_space": False, "prepend_scheme": "never"}
    return {**step, "add_prefix_space": False} if "add_prefix_space" in step else step


def _spell(token: str, alphabet: dict[str, bytes] | None) -> bytes:
    if alphabet is not None:
        return b"".join(alphabet.get(character) or character.encode() for character in token)
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace(_SPACE, " ").encode()
