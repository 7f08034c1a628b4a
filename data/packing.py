"""Cutting documents into rows.

A row holds `length + 1` tokens and shares its last with the next row, so every token is a target exactly once.

In a training row, the last token before a cut inside a document is stored as `~token`. The mark travels with the token
through packing, shuffling and resuming, until `training_batch` turns it into a weight of 0 for the BOS that follows.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hydra_jax.base.errors import DataError

from .source import CHUNK_CHARS, Chunk, Cursor, permutation
from .text import cut
from .token_batch import TokenBatch
from .tokenizer import Tokenizer


class Pool(NamedTuple):
    """The rows that one chunk completes, shuffled. `pack` rebuilds it from the chunk and token at which it starts."""

    cursor: Cursor
    offset: int
    rows: Iterable[NDArray[np.int32]]
    size: int  # in rows
    share: float  # of one epoch of the source


def pack(
    chunks: Iterable[Chunk],
    encode: Callable[[list[str]], NDArray[np.int32]],
    length: int,
    key: tuple[int, ...],
    skip: int,
    hold: Callable[[NDArray[np.int32]], Iterable[NDArray[np.int32]]] = np.asarray,
) -> Generator[Pool]:
    """Tokenizes and packs a stream, leaving out its first `skip` tokens. `hold` keeps rows until they are read."""
    start, rest, share = None, np.empty(0, np.int32), 0.0
    for chunk in chunks:
        tokens = _encode_and_mark(chunk, encode)
        size, per_token = len(tokens), chunk.share / len(tokens)
        if start is None:
            start, tokens = (chunk.cursor, skip), tokens[skip:]
        share += per_token * len(tokens)
        rows, rest = _cut_rows(np.concatenate([rest, tokens]), length)
        if len(rows):
            left = per_token * len(rest)
            pool = Pool(*start, hold(rows[permutation(len(rows), *key, *chunk.cursor, 3)]), len(rows), share - left)
            del tokens, rows  # A paused generator would keep them in memory.
            yield pool
            start, share = (chunk.cursor, size - len(rest)), left


def _encode_and_mark(chunk: Chunk, encode: Callable[[list[str]], NDArray[np.int32]]) -> NDArray[np.int32]:
    """Encodes up to each cut in turn. Counting BOS would not find the cuts, since some tokenizers make it from text."""
    texts = list(chunk.texts)
    edges = [0, *(index + 1 for index in chunk.cuts), len(texts)]
    parts = [encode(texts[low:high]) for low, high in pairwise(edges)]
    for part in parts[:-1]:
        part[-1] = ~part[-1]
    return np.concatenate(parts)


def training_batch(rows: NDArray[np.int32], bos: int) -> TokenBatch:
    """The batch of some rows from `pack`. Every target counts, except a BOS that follows a cut."""
    tokens = np.where(rows < 0, ~rows, rows)
    return TokenBatch(tokens, tokens[:, :-1] == bos, (rows[:, :-1] >= 0).astype(np.float32))


def validation_batches(
    documents: Iterable[str], tokenizer: Tokenizer, *, rows: int, length: int
) -> Iterator[NDArray[np.int32]]:
    """Batches of shape [rows, length + 1] in which every token of every document is a target exactly once.

    Only the last batch is padded, with BOS, which is never scored. The rows themselves do not depend on `rows`.
    """
    if rows < 1 or length < 1:
        raise DataError(f"A batch needs at least one row of one token, not {rows} rows of {length}.")
    size = rows * length
    rest = np.empty(0, np.int32)
    for index, piece in (part for document in documents for part in enumerate(cut(document, CHUNK_CHARS))):
        tokens = tokenizer.encode_documents([piece])[index > 0 :]  # Only the first piece keeps its BOS.
        whole, rest = _cut_rows(np.concatenate([rest, tokens]), size)
        yield from (_cut_rows(batch, length)[0].copy() for batch in whole)
    if len(rest) > 1:
        yield _cut_rows(np.pad(rest, (0, size + 1 - len(rest)), constant_values=tokenizer.bos_id), length)[0].copy()


def _cut_rows(tokens: NDArray[np.int32], length: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """All the whole rows, as a view, and the tokens with which the next row begins."""
    if len(tokens) <= length:
        return np.empty((0, length + 1), np.int32), tokens
    rows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
    return rows, tokens[len(rows) * length :].copy()
