"""The tokenizer: a byte-level BPE trained by rustbpe and run by tiktoken, or an existing `tokenizer.json`."""

import base64
import hashlib
import json
import logging
import os
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tiktoken
from numpy.typing import NDArray

from .atomic import replacing
from .errors import DataError, check_format
from .files import expand
from .library_format import from_ranks
from .pretrained import BOS, Pretrained
from .text import cut, repair

log = logging.getLogger(__name__)

FORMAT = 1
# A run of a million spaces overflows the regex engine in both libraries, and training is quadratic in a word's length.
_ENCODE_CHARS = 1 << 16
_TRAIN_CHARS = 1 << 12


class Tokenizer:
    """Turns text into ids and back. Get one from `make_tokenizer`, `train`, `from_pretrained` or `load`.

    Text that spells a special token is encoded as text. A lone surrogate is encoded as U+FFFD.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        self._stored = stored
        self._engine = _Tiktoken(stored) if stored["kind"] == "tiktoken" else Pretrained(stored["tokenizer"])
        self.bos_id: int = self._engine.bos_id
        self.eos_id: int = self._engine.eos_id
        """The end-of-text token of a tokenizer from elsewhere. Without one, a text ends at the next BOS."""
        self.vocab_size: int = len(self._engine.pieces)
        self.token_bytes: NDArray[np.int32] = np.array([len(piece) for piece in self._engine.pieces], np.int32)
        """The length of each id's text in bytes: 0 for special and unused ids."""

    @classmethod
    def train(cls, documents: Iterable[str], vocab_size: int) -> Self:
        """Learns a vocabulary of exactly `vocab_size` ids, the last of them BOS. Too little text leaves some unused."""
        import rustbpe

        if vocab_size < 257:
            raise DataError(f"A vocabulary of {vocab_size} cannot hold the 256 bytes and BOS. Ask for 257 or more.")
        # rustbpe turns an exception from its iterator into its own, so the documents are read first.
        pieces = [piece for text in documents for piece in cut(repair(text), _TRAIN_CHARS)]
        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(iter(pieces), vocab_size - 1)
        ranked = sorted(trainer.get_mergeable_ranks(), key=lambda item: item[1])
        tokens = [base64.b64encode(token).decode() for token in dict.fromkeys(bytes(token) for token, _ in ranked)]
        if len(tokens) + 1 < vocab_size:
            log.warning(
                "The text fills only %d of the %d vocabulary ids. The rest stay unused: fewer would be faster.",
                *(len(tokens) + 1, vocab_size),
            )
        pattern = trainer.get_pattern()
        return cls({"format": FORMAT, "kind": "tiktoken", "size": vocab_size, "pattern": pattern, "tokens": tokens})

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, outage_seconds: float = 600.0) -> Self:
        """Takes a `tokenizer.json` (ours or the `tokenizers` library's), a folder with one, or a Hub model's name."""
        path = expand(name)
        if path.exists() or path.suffix == ".json":
            return cls.load(path / "tokenizer.json" if path.is_dir() else path)
        from .hub import Hub

        return cls._parse(Hub(outage_seconds).read_model_file(str(name), "tokenizer.json"), str(name))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote, or a file of the `tokenizers` library."""
        try:
            return cls._parse(Path(path).read_bytes(), str(path))
        except OSError as error:
            raise DataError(f"Cannot read the tokenizer {path}: {error.strerror}.") from error

    @classmethod
    def _parse(cls, content: bytes, name: str) -> Self:
        try:
            stored = json.loads(content)
            if "model" in stored:
                return cls({"format": FORMAT, "kind": "tokenizers", "tokenizer": stored})
            check_format(f"The tokenizer {name}", stored.get("format"), FORMAT)
            if stored.pop("digest") != _digest(stored):
                raise ValueError("its content does not match its digest")
            return cls(stored)
        except json.JSONDecodeError as error:
            raise DataError(f"{name} is not a usable tokenizer: it is not valid JSON ({error}).") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"{name} is not a usable tokenizer: {error}.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file. A crash leaves the old file or the new one, never a part."""
        with replacing(path) as file:
            file.write(json.dumps({**self._stored, "digest": self.digest}).encode())

    def save_for_library(self, path: str | os.PathLike[str]) -> None:
        """Writes a `tokenizer.json` from which the `tokenizers` library gets the ids that `encode` gives."""
        with replacing(path) as file:
            file.write(json.dumps(self._engine.definition(), ensure_ascii=False).encode())

    def spells_like(self, other: Self) -> bool:
        """Whether every id means the same to both, however each is stored."""
        return (self.bos_id, self._engine.pieces) == (other.bos_id, other._engine.pieces)

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, Any]]]:
        return type(self), (self._stored,)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the content, which saving and loading keep."""
        return _digest(self._stored)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no BOS."""
        ids: list[int] = self.encode_documents([text])[1:].tolist()
        return ids

    def encode_documents(self, documents: Iterable[str]) -> NDArray[np.int32]:
        """The documents end to end, each after a BOS. Other threads run meanwhile."""
        return self._engine.encode([repair(text) for text in documents])

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids. Special ids have none, and a broken character becomes U+FFFD."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The exact bytes of some ids, which may end within a character."""
        numbers = [int(i) for i in ids]
        if wrong := [i for i in numbers if not 0 <= i < self.vocab_size]:
            raise DataError(f"Token id {wrong[0]} is outside the vocabulary of {self.vocab_size}.")
        return b"".join(self._engine.pieces[i] for i in numbers)


class _Tiktoken:
    def __init__(self, stored: dict[str, Any]) -> None:
        tokens = [base64.b64decode(token) for token in stored["tokens"]]
        self.pieces = tokens + [b""] * (stored["size"] - len(tokens))
        self.bos_id: int = stored["size"] - 1
        self.eos_id = self.bos_id
        self._pattern, self._ranks = stored["pattern"], {token: rank for rank, token in enumerate(tokens)}
        self._local = threading.local()  # Threads that share an encoding contend for its regex's scratch space.

    def definition(self) -> dict[str, Any]:
        return from_ranks(self._ranks, self._pattern, BOS, self.bos_id)

    def encode(self, documents: Sequence[str]) -> NDArray[np.int32]:
        """Joins ordinary documents into one call, since a call for each would have threads queue for the GIL."""
        parts: list[NDArray[np.uint32]] = []
        joined: list[str] = []
        for text in documents:
            if len(text) <= _ENCODE_CHARS and BOS not in text:
                joined += (BOS, text)
            else:
                parts.append(self._run("".join([*joined, BOS]), {BOS}))
                parts += (self._run(piece, set()) for piece in cut(text, _ENCODE_CHARS))
                joined = []
        return np.concatenate([*parts, self._run("".join(joined), {BOS})]).view(np.int32)

    def _run(self, text: str, special: set[str]) -> NDArray[np.uint32]:
        if not hasattr(self._local, "encoding"):
            self._local.encoding = tiktoken.Encoding(
                "hydra", pat_str=self._pattern, mergeable_ranks=self._ranks, special_tokens={BOS: self.bos_id}
            )
        encoding: tiktoken.Encoding = self._local.encoding
        return encoding.encode_to_numpy(text, allowed_special=special, disallowed_special=())


def _digest(stored: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()
