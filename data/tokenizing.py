"""Tokenizing a corpus once, into a folder that training reads. A kill loses at most the shard in hand."""

import fcntl
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from hydra_jax.base import atomic, urls
from hydra_jax.base.console import stderr_console
from hydra_jax.base.errors import DataError
from hydra_jax.base.paths import expand

from .blend import SAMPLE, as_toml
from .config import DataConfig
from .corpus import Corpus, changes, find_corpus, make_tokenizer
from .documents import Document, Tokens, Transcript
from .files import DataFile
from .names import TOKEN_BLEND, TOKEN_INDEX
from .packing import conversation_tokens, text_tokens
from .readers import open_reader
from .source import Source
from .token_files import write_shard
from .token_folder import TOKENIZER, Index, Shard
from .tokenizer import Tokenizer

SHARD_TOKENS = 1 << 25
VOCAB_SIZE = 65_536


@dataclass(frozen=True)
class Tokenized:
    """What a folder of stored tokens holds. Tokens include each document's BOS."""

    out: str
    vocab_size: int
    documents: int
    tokens: int
    validation_documents: int
    validation_tokens: int
    shards: int


class _Encoded(NamedTuple):
    """One block."""

    split: str
    place: list[int]  # its file, segment and block
    documents: int
    tokens: Tokens


def tokenize(
    data: str | os.PathLike[str] | DataConfig,
    out: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str] | Tokenizer | None = None,
    vocab_size: int | None = None,
    progress: bool = True,
) -> Tokenized:
    """Stores the tokens of `data`, with their tokenizer and their splits, in `out`. The same call resumes it.

    Args:
        data: What `--data` takes, or a `DataConfig`, which can also name the text column.
        out: A new or empty folder.
        tokenizer: A run's folder, a tokenizer.json, a Hub model's name or a `Tokenizer`. By default one is learnt.
        vocab_size: That of the tokenizer to learn. By default 65,536.
    """
    config, folder = data if isinstance(data, DataConfig) else DataConfig(data), expand(out)  # type: ignore[arg-type]
    if urls.scheme(out):
        raise DataError(
            "--out takes a folder, and this is a URL. Tokenize onto a disk, and copy the folder from there."
        )
    if config.val_data is not None:
        raise DataError("tokenize stores one source. Tokenize val_data into a folder of its own, or leave it as text.")
    tokenizer = tokenizer or config.tokenizer
    if tokenizer is not None and vocab_size is not None:
        raise DataError("--vocab-size is the size of a tokenizer to learn, so leave it out with --tokenizer.")
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        tokenizer = Tokenizer.from_pretrained(tokenizer, outage_seconds=config.outage_seconds)
    begun = _begun(folder)
    earlier = begun and Index.parse(begun.read_bytes(), begun)
    corpus = find_corpus(config, earlier.data if earlier else None, tokenizer)
    if corpus.tokenizer is not None:
        raise DataError(f"{config.data} holds tokens already. Train on it as it is, or tokenize the text.")
    if earlier and (changed := changes(earlier.data, corpus.identity)):
        raise DataError(f"{out} holds the tokens of other data: {changed}. Use the same data, or another --out.")
    say = stderr_console(quiet=not progress).print
    say("\n".join(corpus.describe(carving=False)))

    tokenizer = tokenizer or _learnt(corpus, vocab_size, begun and begun.with_name(TOKENIZER), say)
    tokenizer = tokenizer.with_roles() if corpus.has_conversations else tokenizer
    if earlier and earlier.tokenizer != tokenizer.digest:
        raise DataError(f"{out} was begun with another tokenizer. Use the same one, or another --out.")

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic.locking(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as locked:
            if locked is False or _begun(folder) != begun:
                raise DataError(
                    f"Another process is tokenizing into {out}. Try again when it is done, or give another --out."
                )
            shards = [
                shard
                for (place, index), files in zip(_lay_out(corpus, tokenizer, folder), _files(corpus), strict=True)
                for shard in _store(files, tokenizer, place, index, say)
            ]
    except OSError as error:
        why = error.strerror or error
        raise DataError(f"Cannot write {out}: {why}. Check its place and the disk, and run this again.") from error
    train, held_out = ([shard for shard in shards if shard.split == split] for split in ("train", "validation"))
    return Tokenized(
        out=str(folder),
        vocab_size=tokenizer.vocab_size,
        documents=sum(shard.documents for shard in train),
        tokens=sum(shard.tokens for shard in train),
        validation_documents=sum(shard.documents for shard in held_out),
        validation_tokens=sum(shard.tokens for shard in held_out),
        shards=len(shards),
    )


def _begun(folder: Path) -> Path | None:
    """An index that an earlier call wrote. Refuses a folder that holds anything else."""
    if (folder / TOKEN_INDEX).is_file():
        return folder / TOKEN_INDEX
    if (folder / TOKEN_BLEND).is_file():
        return min(folder.glob(f"*/{TOKEN_INDEX}"), default=None)
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise DataError(f"{folder} is in use for something else. Give --out a new or empty folder.")
    return None


def _learnt(corpus: Corpus, vocab_size: int | None, stored: Path | None, say: Callable[[str], None]) -> Tokenizer:
    """The tokenizer that an earlier call stored, or else the one that a run would learn, before any role markers."""
    if stored and stored.exists():
        tokenizer = Tokenizer.load(stored)
        if vocab_size not in (None, tokenizer.vocab_size):
            raise DataError(
                f"{stored.parent} was begun with --vocab-size {tokenizer.vocab_size}. Use that, or another --out."
            )
        return tokenizer
    size = VOCAB_SIZE if vocab_size is None else vocab_size
    say(f"tokenizer: learning {size:,} ids from the data")
    return make_tokenizer(corpus, size)


def _lay_out(corpus: Corpus, tokenizer: Tokenizer, folder: Path) -> list[tuple[Path, Index]]:
    """Each source's folder and index. Those of a blend lie inside `folder`, beside a blend that names them."""
    blend, places = corpus._blend, [folder]
    if len(blend.entries) > 1:
        names = [f"{i}-{re.sub(r'\W+', '-', entry.name)[:40]}" for i, entry in enumerate(blend.entries)]
        entries = tuple(replace(entry, path=name) for entry, name in zip(blend.entries, names, strict=True))
        atomic.write(folder / TOKEN_BLEND, as_toml(replace(blend, entries=entries)).encode())
        places = [folder / name for name in names]
    for place, entry in zip(places, blend.entries, strict=True):
        origin = entry.path if entry.path.startswith("hf://") else "sample" if entry.path == SAMPLE else None
        if not (place / TOKEN_INDEX).exists():
            Index(corpus.identity, tokenizer.digest, origin=origin).save(place)  # First: it marks the folder as ours.
        if not (place / TOKENIZER).exists():
            tokenizer.save(place / TOKENIZER)
    return [(place, Index.parse((place / TOKEN_INDEX).read_bytes(), place / TOKEN_INDEX)) for place in places]


def _files(corpus: Corpus) -> Iterator[list[tuple[str, DataFile, str]]]:
    """Each source's files, with their split and text column. Nothing is carved out: training does that."""
    held_out = dict(zip(corpus._validation_names, corpus._validation, strict=True))
    for entry, source in zip(corpus._blend.entries, corpus._sources, strict=True):
        part = held_out.get(entry.name)
        splits = {"train": source.files, "validation": part.files if isinstance(part, Source) else ()}
        yield [(split, file, entry.column) for split, files in splits.items() for file in files]


def _store(
    files: list[tuple[str, DataFile, str]], tokenizer: Tokenizer, folder: Path, index: Index, say: Callable[[str], None]
) -> list[Shard]:
    """Writes the shards that `index` lacks. Where they end depends on the data alone, and not on any kill."""
    held: list[_Encoded] = []

    def write(resume_at: list[int] | None) -> None:
        split = held[0].split
        name = f"{split}-{sum(shard.split == split for shard in index.shards.values()):05}.bin"
        with atomic.replacing(folder / name) as file:
            write_shard(file, [block.tokens for block in held])
        index.shards[name] = Shard(split, sum(block.documents for block in held), size, (folder / name).stat().st_size)
        index.next = resume_at
        index.save(folder)
        say(f"{folder / name}: {size:,} tokens, up to file {held[-1].place[0] + 1:,} of {len(files):,}")

    if index.next is not None:
        if index.shards:
            say(f"resuming {folder} after {len(index.shards):,} shards")
        size = 0
        for block in _encoded(files, tokenizer, index.next):
            if held and (size >= SHARD_TOKENS or block.split != held[0].split):
                write(block.place)
                held, size = [], 0
            held.append(block)
            size += len(block.tokens)
        write(None)
    return list(index.shards.values())


def _encoded(files: list[tuple[str, DataFile, str]], tokenizer: Tokenizer, start: list[int]) -> Iterator[_Encoded]:
    """The blocks that have text, from `start` on and in order. Every core tokenizes one."""

    def encode(split: str, place: list[int], documents: list[Document]) -> _Encoded:
        parts: list[Tokens] = []
        for kind, run in groupby(documents, type):
            if kind is Transcript:
                parts += (conversation_tokens(conversation, tokenizer) for conversation in run)
            else:
                parts.append(text_tokens(list(run), tokenizer))
        return _Encoded(split, place, len(documents), np.concatenate(parts))

    cores, pending = min(os.cpu_count() or 1, 32), deque[Future[_Encoded]]()
    with ThreadPoolExecutor(cores, "tokenize") as pool:
        for f, (split, file, column) in enumerate(files[start[0] :], start[0]):
            with open_reader(file, column, Event()) as reader:
                for s in range(start[1] if f == start[0] else 0, len(reader.segments)):
                    first = start[2] if [f, s] == start[:2] else 0
                    for b, block in enumerate(reader.read(s, first), first):
                        if block.texts:
                            pending.append(pool.submit(encode, split, [f, s, b], block.texts))
                        if len(pending) > cores:
                            yield pending.popleft().result()
        yield from (future.result() for future in pending)
