"""The tokenizer: a byte-level BPE trained by rustbpe and run by tiktoken, or an existing `tokenizer.json`."""

import base64
import itertools
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tiktoken
from numpy.typing import NDArray

from hydra_jax.base import atomic, checksums
from hydra_jax.base.errors import DataError, OutageError, check_format
from hydra_jax.base.paths import expand

from .library_format import CONFIG_FILES, declared, from_ranks, with_special
from .pretrained import BOS, Pretrained
from .roles import OWN, Markup, markup_among
from .text import cut, repair, strings

log = logging.getLogger(__name__)

FORMAT = 1
DECLARED_FORMAT = 2  # Only for a tokenizer from elsewhere that needs it, so that all others keep their digests.
MARKERS_FORMAT = 3  # Likewise only for one of ours with role markers.
# A run of a million spaces overflows the regex engine in both libraries, and training is quadratic in a word's length.
_ENCODE_CHARS = 1 << 16
_TRAIN_CHARS = 1 << 12
_NOT_IN_UTF8 = range(0xF5, 0x100)
# The start of rustbpe's pattern. In one group with no possessives it matches the same, and faster: as one automaton.
_WORDS = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]"


class Tokenizer:
    """Turns text into ids and back. Get one from `make_tokenizer`, `train`, `from_pretrained` or `load`.

    Text that spells a special token is encoded as text. A lone surrogate is encoded as U+FFFD.
    """

    def __init__(self, stored: dict[str, Any]) -> None:
        self._stored = stored
        is_ours = stored["kind"] == "tiktoken"
        self._engine = _Tiktoken(stored) if is_ours else Pretrained(stored["tokenizer"], stored.get("declared"))
        self.bos_id: int = self._engine.bos_id
        self.eos_id: int = self._engine.eos_id
        """The end-of-text token of a tokenizer from elsewhere. Without one, a text ends at the next BOS."""
        self.pieces: Sequence[bytes] = self._engine.pieces
        """Each id's text."""
        self.vocab_size: int = len(self._engine.pieces)
        self.token_bytes: NDArray[np.int32] = np.array([len(piece) for piece in self._engine.pieces], np.int32)
        """The length of each id's text in bytes: 0 for special and unused ids. A normaliser can change their sum."""
        self.special_ids: Mapping[str, int] = self._engine.special
        """The special tokens, by their spelling."""
        self.markup: Markup | None = markup_among(self.special_ids, self.bos_id)
        """How it marks the turns of a conversation, if it has role markers."""

    @classmethod
    def train(cls, documents: Iterable[str], vocab_size: int) -> Self:
        """Learns a vocabulary of exactly `vocab_size` ids, the last of them BOS. Too little text leaves some unused."""
        import rustbpe

        if not isinstance(vocab_size, int | np.integer) or vocab_size < 257:
            raise DataError(f"A vocabulary of {vocab_size!r} cannot hold the 256 bytes and BOS. Ask for 257 or more.")
        # rustbpe turns an exception from its iterator into its own, so the documents are read first.
        pieces = [piece for text in strings(documents, "documents") for piece in cut(repair(text), _TRAIN_CHARS)]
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
        if not isinstance(name, str | os.PathLike):
            raise DataError(f"A tokenizer's name must be a string or a path, not of type {type(name).__name__}.")
        path = expand(name)
        if path.exists() or path.suffix == ".json":
            return cls.load(path / "tokenizer.json" if path.is_dir() else path)
        from hydra_jax.base.hub import Hub

        read = partial(Hub(outage_seconds).read_model_file, str(name))

        def beside(file: str) -> bytes | None:
            try:
                return read(file)
            except OutageError:
                raise
            except DataError:  # The repository has just given one file, so it lacks this one.
                return None

        return cls._parse(read("tokenizer.json"), str(name), beside)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote, or a file of the `tokenizers` library with the settings beside it."""

        def beside(name: str) -> bytes | None:
            file = Path(path).with_name(name)
            return file.read_bytes() if file.exists() else None

        try:
            return cls._parse(Path(path).read_bytes(), str(path), beside)
        except OSError as error:
            raise DataError(f"Cannot read the tokenizer {error.filename or path}: {error.strerror}.") from error

    @classmethod
    def _parse(cls, content: bytes, name: str, beside: Callable[[str], bytes | None]) -> Self:
        try:
            stored = json.loads(content)
            if "model" in stored:
                plain = {"format": FORMAT, "kind": "tokenizers", "tokenizer": stored}
                tokenizer = cls(plain | {"format": DECLARED_FORMAT, "declared": declared(stored, beside, name)})
                if isinstance(tokenizer._engine, Pretrained) and tokenizer._engine.fits_format_1:
                    tokenizer._stored = plain
                return tokenizer
            check_format(f"The tokenizer {name}", stored.get("format"), MARKERS_FORMAT)
            if stored.pop("digest") != checksums.of_json(stored):
                raise ValueError("its content does not match its digest")
            return cls(stored)
        except json.JSONDecodeError as error:
            raise DataError(f"{name} is not a usable tokenizer: it is not valid JSON ({error}).") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{name} is not a usable tokenizer: {cause}.") from error

    def with_roles(self) -> Self:
        """This tokenizer with role markers: its own, or else special tokens at ids that no text has."""
        if self.markup is not None:
            return self
        markers = dict(zip(OWN.markers, self._free_ids(), strict=False))
        if isinstance(self._engine, _Tiktoken):
            return type(self)(self._stored | {"format": MARKERS_FORMAT, "markers": markers})
        definition = self._stored["tokenizer"]
        added = {token["content"]: token["id"] for token in definition.get("added_tokens") or []}
        if markup := markup_among(added, self.bos_id):  # The file has them, but as text.
            markers = {marker: added[marker] for marker in markup.markers}
        elif self.bos_id not in self.special_ids.values():
            markers[BOS] = self.bos_id
        stored = {"format": DECLARED_FORMAT, "tokenizer": with_special(definition, markers)}
        return type(self)({"declared": {}} | self._stored | stored)

    def _free_ids(self) -> Iterator[int]:
        """Those of bytes that UTF-8 never uses, which a trained model gives up at no cost, and then new ones."""
        if not self._engine.needs_every_byte:
            merged = set(b"".join(piece for piece in self.pieces if len(piece) > 1))
            unused = {bytes([byte]) for byte in _NOT_IN_UTF8 if byte not in merged}
            yield from (i for i, piece in enumerate(self.pieces) if piece in unused)
        yield from itertools.count(self.vocab_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file. A crash leaves the old file or the new one, never a part."""
        atomic.write(path, json.dumps({**self._stored, "digest": self.digest}).encode())

    def save_for_library(self, path: str | os.PathLike[str]) -> None:
        """Writes a `tokenizer.json` from which the `tokenizers` library gets the ids that `encode` gives.

        Start and end tokens that are not known by their names go in a `tokenizer_config.json`, unless one is there.
        """
        atomic.write(path, json.dumps(self._engine.definition(), ensure_ascii=False).encode())
        if self._stored.get("declared") and not (config := Path(path).with_name(CONFIG_FILES[0])).exists():
            atomic.write(config, json.dumps(self._stored["declared"]).encode())

    def spells_like(self, other: Self) -> bool:
        """Whether every id means the same to both, or both come from one file, however each is stored."""
        if "tokenizer" in self._stored and self._stored["tokenizer"] == other._stored.get("tokenizer"):
            return True
        return (self.bos_id, self._engine.pieces) == (other.bos_id, other._engine.pieces)

    def __reduce__(self) -> tuple[type[Self], tuple[dict[str, Any]]]:
        return type(self), (self._stored,)

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the content, which saving and loading keep."""
        return checksums.of_json(self._stored)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with no BOS."""
        if not isinstance(text, str):
            raise DataError(
                f"encode takes one string, not {type(text).__name__}. Decode bytes first, and give a list of "
                "strings to encode_documents."
            )
        ids: list[int] = self.encode_documents([text])[1:].tolist()
        return ids

    def encode_documents(self, documents: Iterable[str]) -> NDArray[np.int32]:
        """The documents end to end, each after a BOS. Other threads run meanwhile."""
        return self._engine.encode([repair(text) for text in strings(documents, "documents")])

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids. Special ids have none, and a broken character becomes U+FFFD."""
        return self.decode_bytes(ids).decode(errors="replace")

    def decode_bytes(self, ids: Iterable[int]) -> bytes:
        """The exact bytes of some ids, which may end within a character."""
        try:
            given = ids.tolist() if hasattr(ids, "tolist") else list(ids)
            numbers = [int(i) for i in given]
            if numbers != given:
                raise ValueError("some are text or fractions")
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"Token ids must be one flat list of integers: {error}.") from None
        if wrong := [i for i in numbers if not 0 <= i < self.vocab_size]:
            raise DataError(f"Token id {wrong[0]} is outside the vocabulary of {self.vocab_size}.")
        return b"".join(self._engine.pieces[i] for i in numbers)


class _Tiktoken:
    needs_every_byte = False

    def __init__(self, stored: dict[str, Any]) -> None:
        tokens = [base64.b64decode(token) for token in stored["tokens"]]
        self.bos_id = self.eos_id = int(stored["size"]) - 1
        self._markers = dict[str, int](stored.get("markers", {}))
        self.special = {BOS: self.bos_id} | self._markers
        self.pieces = tokens + [b""] * (stored["size"] - len(tokens))
        for i in self._markers.values():
            self.pieces[i] = b""
        self._pattern, self._ranks = stored["pattern"], {token: rank for rank, token in enumerate(tokens)}
        self._local = threading.local()  # Threads that share an encoding contend for its regex's scratch space.

    def definition(self) -> dict[str, Any]:
        return with_special(from_ranks(self._ranks, self._pattern, BOS, self.bos_id), self._markers)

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
            pattern = self._pattern.replace(_WORDS, f"(?:{_WORDS})".replace("?+", "?").replace("++", "+"))
            self._local.encoding = tiktoken.Encoding(
                "hydra", pat_str=pattern, mergeable_ranks=self._ranks, special_tokens={BOS: self.bos_id}
            )
        return np.asarray(self._local.encoding.encode_to_numpy(text, allowed_special=special, disallowed_special=()))
