"""Running a `tokenizer.json` of the `tokenizers` library."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .library_format import byte_alphabet, steps
from .text import cut

log = logging.getLogger(__name__)

BOS = "<|bos|>"
_BOS_NAMES = (BOS, "<|begin_of_text|>", "<|startoftext|>", "<bos>", "<s>", "<|endoftext|>")
_EOS_NAMES = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>")
_ENCODE_CHARS = 1 << 18
_BYTE = re.compile("<0x[0-9A-F]{2}>")


class Pretrained:
    """Gives the library's ids, but puts no space before a text: a document's tokens must spell that document.

    `declared` has the `bos_token` and `eos_token` that the file names. None is format 1, which knows these tokens only
    by their usual names, and keeps a special id that the library finds in a text. `fits_format_1` says whether None
    would give the same ids.
    """

    def __init__(self, definition: dict[str, Any], declared: Mapping[str, str] | None = None) -> None:
        byte_level = any(step["type"] == "ByteLevel" for step in steps(definition.get("pre_tokenizer")))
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
        self.needs_every_byte = ids is not vocabulary or bool(definition["model"].get("byte_fallback"))
        added = definition.get("added_tokens") or []
        pieces = _byte_level_pieces(ids, added) if byte_level else _fallback_pieces(ids, added, _space(definition))
        # Text needs the byte tokens, even where a file marks them as special.
        copies = Counter(piece for piece in pieces.values() if len(piece) == 1)
        tokens = ids | {token["content"]: token["id"] for token in added}
        spare = {token: i for token, i in tokens.items() if copies[pieces[i]] != 1 and not _BYTE.fullmatch(token)}
        special = {token["content"]: token["id"] for token in added if token["special"] and token["content"] in spare}
        if BOS in ids:  # As in a file from `save_for_library`.
            special[BOS] = ids[BOS]
        usual = _ends(special, {}, max(pieces) + 1)

        named = {}
        for role, token in (declared or {}).items():
            if token in spare:
                named[role] = special[token] = spare[token]
            else:
                log.warning(
                    "The tokenizer's %s, %r, is a single byte or not in its vocabulary, and is not used.", role, token
                )
        self.special = special
        self.bos_id, self.eos_id = _ends(special, named, max(pieces) + 1)
        self.pieces = [pieces.get(i, b"") for i in range(max(*pieces, self.bos_id) + 1)]
        for i in special.values():
            self.pieces[i] = b""

        # The library's model can make a special id from text, since its vocabulary holds them too.
        plain = {piece: i for i, piece in enumerate(self.pieces)}
        self._respelt = {} if declared is None else {i: _letters(pieces[i], plain) for i in special.values()}
        leaks = any(self._respelt.keys() & encoding.ids for encoding in self._encode(list(special)))
        self.fits_format_1 = usual == (self.bos_id, self.eos_id) and not leaks
        self._warned = False

    def definition(self) -> dict[str, Any]:
        return self._definition

    def encode(self, documents: Sequence[str]) -> NDArray[np.int32]:
        texts = [(index == 0, text) for whole in documents for index, text in enumerate(cut(whole, _ENCODE_CHARS))]
        encodings = self._encode([text for _, text in texts])
        ids: list[int] = []
        for (first, text), encoding in zip(texts, encodings, strict=True):
            found = encoding.ids
            if not self._respelt.keys().isdisjoint(found):
                found = [letter for i in found for letter in self._respelt.get(i, (i,))]
            ids += [self.bos_id] * first + found
            if not self._warned and b"".join(map(self.pieces.__getitem__, found)) != text.encode():
                self._warned = True
                log.warning(
                    "This tokenizer normalises or drops part of some texts, first in the one that begins %r. "
                    "Their tokens do not add up to their bytes, and the model never sees what is lost.",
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


def _ends(special: Mapping[str, int], named: Mapping[str, int], unused: int) -> tuple[int, int]:
    """The ids that start and end a document. A tokenizer that names only its end token starts with that too."""
    bos = next((special[name] for name in _BOS_NAMES if name in special), named.get("eos_token", unused))
    bos = named.get("bos_token", bos)
    return bos, named.get("eos_token", next((special[name] for name in _EOS_NAMES if name in special), bos))


def _letters(piece: bytes, ids: Mapping[bytes, int]) -> list[int]:
    """A piece as one ordinary token for each byte."""
    return [ids[letter] for byte in piece if (letter := bytes([byte])) in ids]


def _without_prefix(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None or step["type"] == "Prepend":
        return None
    if step["type"] == "Sequence":
        key = "normalizers" if "normalizers" in step else "pretokenizers"
        return {**step, key: [kept for inner in step[key] if (kept := _without_prefix(inner))]}
    if step["type"] == "Metaspace":
        return {**step, "add_prefix_space": False, "prepend_scheme": "never"}
    return {**step, "add_prefix_space": False} if "add_prefix_space" in step else step


def _byte_level_pieces(ids: Mapping[str, int], added: Sequence[dict[str, Any]]) -> dict[int, bytes]:
    """An added token is plain text, unless the vocabulary has it too, as text in the byte alphabet."""
    alphabet = byte_alphabet()
    pieces = {i: b"".join(alphabet.get(letter) or letter.encode() for letter in token) for token, i in ids.items()}
    for token in added:
        piece = pieces.get(token["id"])
        if piece is None or piece.decode(errors="ignore").encode() != piece:
            pieces[token["id"]] = token["content"].encode()
    return pieces


def _fallback_pieces(ids: Mapping[str, int], added: Sequence[dict[str, Any]], space: str) -> dict[int, bytes]:
    tokens = {i: token for token, i in ids.items()} | {token["id"]: token["content"] for token in added}
    return {
        i: bytes.fromhex(token[3:5]) if _BYTE.fullmatch(token) else token.replace(space, " ").encode()
        for i, token in tokens.items()
    }


def _space(definition: dict[str, Any]) -> str:
    """What the vocabulary writes for a space."""
    for step in (*steps(definition["normalizer"]), *steps(definition["pre_tokenizer"])):
        if step["type"] == "Metaspace":
            return str(step["replacement"])
        if step["type"] == "Replace" and " " in step["pattern"].values() and step["content"]:
            return str(step["content"])
    return "\u2581"
