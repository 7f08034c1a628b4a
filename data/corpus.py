"""A corpus: the sources to train on, the text to validate on, and a record of exactly which data that is."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from itertools import repeat
from threading import Event
from typing import Any

from hydra_jax.base import cache, checksums
from hydra_jax.base.errors import DataError, check_format

from .blend import Blend, Entry
from .config import DataConfig
from .documents import CONVERSATIONS, Document, Transcript
from .files import DataFile, Listing, left_out_lines, summary, why_none
from .licences import licence_lines
from .locate import choose
from .names import role
from .readers import MAX_DOCUMENT_BYTES, begins_with_conversation, read_blocks, texts_in
from .source import Source
from .text import head
from .token_folder import given_tokenizer, with_tokenizer
from .tokenizer import FORMAT as TOKENIZER_FORMAT
from .tokenizer import Tokenizer
from .wording import first_few, short, some

log = logging.getLogger(__name__)

FORMAT = 2
TOKENIZER_SAMPLE_BYTES = 200_000_000


@dataclass(frozen=True)
class Corpus:
    """What `open_corpus` found."""

    config: DataConfig
    identity: dict[str, Any]
    """JSON to store with a run, and to give back to `open_corpus` when it resumes."""
    _blend: Blend = field(repr=False)
    _sources: list[Source] = field(repr=False)
    _glimpses: list[tuple[list[Document], float]] = field(repr=False)
    _validation: list[Source | list[str]] = field(repr=False)  # files, or carved text
    _left_out: dict[str, str] = field(repr=False)
    _validation_names: Sequence[str] = field(default=(), repr=False)  # of the source of each in `_validation`
    _sampled: dict[tuple[str, int], list[str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """That of the stored tokens that it trains on, if there are any."""
        return next((source.tokenizer for source in self._sources if source.tokenizer), None)

    @cached_property
    def has_conversations(self) -> bool:
        """Whether the tokenizer needs role markers, to judge by a glimpse of each source and by how its files begin."""
        seen: list[Sequence[Document]] = [documents for documents, _ in self._glimpses]
        seen += (part for part in self._validation if isinstance(part, list))
        held_out = [part for part in self._validation if isinstance(part, Source)]
        files = [(source.files[0], source.column) for source in held_out]
        for source in (*self._sources, *held_out):  # A remote file would cost requests.
            local = [file for file in source.files if file.format != "text" and not file.remote]
            files += ((file, source.column) for file in _spread(local))
        in_sight = any(type(document) in CONVERSATIONS for documents in seen for document in documents)
        return in_sight or any(begins_with_conversation(file, column) for file, column in files)

    def describe(self, *, carving: bool = True) -> list[str]:
        """Lines for the log: what was taken for what, and what was left out."""
        lines = []
        for entry, source in zip(self._blend.entries, self._sources, strict=True):
            phases = some([f"{weight:g}" for weight in entry.weights], 10, " then ")
            weights = f" {short(entry.name, 60)} (weight {phases})"
            lines.append(f"train{weights if len(self._sources) > 1 else ''}: {summary(source.files)}")
        for part in self._validation:
            if isinstance(part, Source):
                lines.append(f"validation: {summary(part.files)}")
        if carving and (carved := [text for part in self._validation if isinstance(part, list) for text in part]):
            size = sum(len(text.encode()) for text in carved)
            kind = "conversations" if all(isinstance(text, Transcript) for text in carved) else "texts"
            lines.append(f"validation: {len(carved):,} {kind} ({size:,} bytes) carved from the data, never trained on")
        lines += left_out_lines(self._left_out) + licence_lines(self._blend)
        return lines + [f"pinned: {short(name)} at {commit}" for name, commit in self.identity["revisions"].items()]

    def sample(self, max_bytes: int) -> list[str]:
        """Training documents of at most `max_bytes` in all, in the blend's proportions; always the same ones."""
        budgets = [round(max_bytes * share) for share in self._blend.mean_shares(1000)]
        return [text for texts in _in_parallel(Source.sample, self._sources, budgets) for text in texts]

    def validation(self, max_bytes: int | None = None) -> list[str]:
        """The validation documents. A cap picks the same ones every time, with an equal allowance for each source."""
        return [text for texts in self.validation_by_source(max_bytes).values() for text in texts]

    def validation_by_source(self, max_bytes: int | None = None) -> dict[str, list[str]]:
        """The same documents, under the names that their sources have in the blend. A lone source's name is `data`."""
        sources: dict[str, list[str]] = {}
        budget = None if max_bytes is None else max_bytes // len(self._validation)
        for name, part in zip(self._validation_names, self._validation, strict=True):
            if not isinstance(part, Source):
                sources[name] = list(part) if budget is None else head(part, budget)
            elif budget is None:
                sources[name] = [text for f in part.files for text in texts_in(f, read_blocks(f, part.column))]
            else:
                if (name, budget) not in self._sampled:  # A run asks more than once, and the files may be remote.
                    self._sampled[name, budget] = part.sample(budget, Event())
                sources[name] = list(self._sampled[name, budget])
        if not any(sources.values()):
            least = "one conversation" if self.has_conversations else "one character of text"
            each = f" for each of {len(self._validation)} sources" if len(self._validation) > 1 else ""
            raise DataError(f"--val-bytes {max_bytes} leaves no room for {least}{each}. Raise it.")
        return sources


def open_corpus(
    config: DataConfig, identity: dict[str, Any] | None = None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """Finds the data, checks that it can be read, and sets validation text aside.

    With the `identity` of an earlier call, reads the same Hub revisions and refuses data that differs in any other way.
    The files are then chosen and read by the rules of that identity's format. `tokenizer` is that of token shards that
    have none of their own, in place of the one that the config names.
    """
    corpus = find_corpus(config, identity, tokenizer)
    if identity is not None and (changed := changes(identity, corpus.identity)):
        raise DataError(f"The data differs from the run's: {changed}. Use the same data, or start a new run.")
    return corpus


def find_corpus(config: DataConfig, identity: dict[str, Any] | None, tokenizer: Tokenizer | None) -> Corpus:
    """`open_corpus`, which takes only the format and the revisions from `identity`."""
    if identity is not None:
        check_format("The record of this run's data", identity.get("format"), FORMAT)
    stored_format = identity["format"] if identity else FORMAT
    revisions = dict(identity["revisions"]) if identity else {}
    blend, listings, val_files, left_out = choose(config, revisions, legacy=stored_format == 1)
    ready = partial(with_tokenizer, given=given_tokenizer(config, tokenizer))
    for listing in listings:
        listing.train, listing.validation = ready(listing.train), ready(listing.validation)
    given = {e.name: _validation_source(e.path, ready(files), e.column, Event()) for e, files in val_files}

    def split(entry: Entry, listing: Listing, stop: Event) -> tuple[Source, Source | list[str] | None]:
        if not listing.train:
            found = f" ({first_few([file.path for file in listing.validation])})" if listing.validation else ""
            raise DataError(f"{entry.path} has only validation files{found}.{why_none(listing)}")
        named = [f.path for f in listing.train if {role(f.name), role(f.name.rpartition("/")[2])} != {"train"}]
        if 0 < len(named) < len(listing.train):
            why = "this run began with them" if stored_format == 1 else "they are in a folder named train"
            log.warning("Training on %s: their names suggest a held-out split, but %s.", first_few(named), why)
        source = Source(entry.path, tuple(listing.train), entry.column)
        if listing.validation:
            return source, _validation_source(entry.path, listing.validation, entry.column, stop)
        return source.carve(stop) if listing.carve else (source, None)

    sources, parts = zip(*_in_parallel(split, blend.entries, listings), strict=True)
    own = {entry.name: part for entry, part in zip(blend.entries, parts, strict=True) if part is not None}
    by_name: dict[str, Source | list[str]] = given | own
    validation = list(by_name.values())
    # Sources may overlap, so what one sets aside is kept out of them all.
    carved = frozenset(text for source in sources for text in source.held_out)
    sources = tuple(source.without(carved) for source in sources)
    glimpses = _in_parallel(Source.glimpse, sources)

    found = {
        "format": stored_format,
        "revisions": revisions,
        "phases": list(blend.phases),
        "sources": {
            entry.name: {"weights": list(entry.weights), "text_column": entry.column, **_record(source.files)}
            for entry, source in zip(blend.entries, sources, strict=True)
        },
        "validation": digest([_record(p.files) if isinstance(p, Source) else p for p in validation]),
    }
    return Corpus(config, found, blend, list(sources), glimpses, validation, left_out, list(by_name))


def changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    """How two identities differ, in words. It is empty if they do not."""
    return some(list(_differences(old, new)), 5, "; ")


def make_tokenizer(corpus: Corpus, vocab_size: int) -> Tokenizer:
    """The tokenizer that the config names or that stored tokens bring, whatever its size, or else a new one, cached."""
    if corpus.config.tokenizer is not None:
        return Tokenizer.from_pretrained(corpus.config.tokenizer, outage_seconds=corpus.config.outage_seconds)
    if corpus.tokenizer is not None:
        return corpus.tokenizer
    key = digest([TOKENIZER_FORMAT, version("rustbpe"), corpus.identity, TOKENIZER_SAMPLE_BYTES, vocab_size])
    return cache.load_or_build(
        "tokenizer",
        cache.folder("tokenizers") / f"{key}.json",
        Tokenizer.load,
        lambda: Tokenizer.train(corpus.sample(TOKENIZER_SAMPLE_BYTES), vocab_size),
    )


def digest(value: object) -> str:
    """An identity's digest ignores its format, so that a stored position fits whenever the data is the same."""
    if isinstance(value, dict) and "format" in value:
        value = value | {"format": 1}
    return checksums.of_json(value)[:16]


def _in_parallel[T](work: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """Like `map`, with a last argument that is set on an error or Ctrl-C, so that no thread keeps retrying the Hub."""
    stop = Event()
    with ThreadPoolExecutor(8) as pool:
        try:
            return list(pool.map(work, *arguments, repeat(stop)))
        finally:
            stop.set()


def _validation_source(name: str, files: Sequence[DataFile], column: str, stop: Event) -> Source:
    source = Source(f"The validation set of {name}", tuple(files), column, passage_chars=MAX_DOCUMENT_BYTES)
    source.glimpse(stop)
    return source


def _spread(files: Sequence[DataFile]) -> Sequence[DataFile]:
    return files[:: len(files) // 64 + 1]


def _record(files: Sequence[DataFile]) -> dict[str, Any]:
    """Names and sizes, and for up to 64 files the bytes at both ends. A Hub file is fixed by its revision."""
    ends = hashlib.sha256()
    for file in _spread(files):
        if not file.pinned:
            with file.open(Event()) as stream:
                ends.update(stream.read(1 << 16))
                stream.seek(max(0, file.size - (1 << 16)))
                ends.update(stream.read())
    content = digest([[(file.name, file.size) for file in files], ends.hexdigest()])
    return {"files": len(files), "bytes": sum(file.size for file in files), "digest": content}


def _differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterable[str]:
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(was, now, f"{prefix}{key}.")
        elif isinstance(was, dict) or isinstance(now, dict):
            yield f"{short(prefix + key, 80)} was {'added' if now else 'removed'}"
        elif was != now:
            yield f"{short(prefix + key, 80)} was {short(was, 40)}, is {short(now, 40)}"
