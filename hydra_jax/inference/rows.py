"""Laying documents along the rows of successive batches, so that a document never leaves its row."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hydra_jax.data import Tokenizer
from hydra_jax.data.text import cut

LOOKAHEAD_CHARS = 1 << 24
DOCUMENT_CHARS = 128  # What holding a document costs besides its text, so that tiny ones cannot pile up.
PIECE_CHARS = 1 << 16  # The tokenizer cuts here too, so the pieces' ids are those of the whole.
LONG_ROWS = 64  # A document with this many rows' worth of characters takes longer to score than a program to compile.


class Span(NamedTuple):
    """Where some consecutive tokens of one document lie in a batch."""

    document: int
    row: int
    columns: slice


class Batch(NamedTuple):
    """Each row goes on from the same row of the batch before. An input of BOS starts a document, or is padding."""

    inputs: NDArray[np.int32]
    targets: NDArray[np.int32]
    spans: list[Span]


class Backlog:
    """Hands out numbered documents, the longest within reach first, so that short ones are left to fill the rows."""

    def __init__(self, documents: Iterable[str], rows: int) -> None:
        self._unread = ((index, text) for index, text in enumerate(documents) if text)
        self._rows = rows
        self._held: list[tuple[int, int, str]] = []
        self._chars = 0
        self._read_all = False
        self._read_ahead()

    def __bool__(self) -> bool:
        return bool(self._held)

    def pop(self) -> tuple[int, str]:
        _, index, text = heapq.heappop(self._held)
        self._chars -= len(text)
        self._read_ahead()
        return index, text

    def useful_rows(self, length: int) -> int:
        """All the rows, unless the others would stay empty for most of one long document."""
        longest = len(self._held[0][2]) if self._held and self._read_all else 0
        return min(self._rows, math.ceil(self._chars / longest)) if longest > LONG_ROWS * length else self._rows

    def _read_ahead(self) -> None:
        while len(self._held) < self._rows or self._chars + DOCUMENT_CHARS * len(self._held) < LOOKAHEAD_CHARS:
            if (following := next(self._unread, None)) is None:
                self._read_all = True
                return
            index, text = following
            heapq.heappush(self._held, (-len(text), index, text))
            self._chars += len(text)


def lay_out(backlog: Backlog, tokenizer: Tokenizer, rows: int, length: int, *, until: int) -> Iterator[Batch]:
    """Batches in which each token of a document is a target once. No document starts after `until` tokens a row."""
    elapsed = 0

    def pieces() -> Iterator[tuple[int, NDArray[np.int32]]]:
        """One row's documents, in runs of ids that begin with the id before their first target."""
        while backlog and elapsed < until:
            index, text = backlog.pop()
            before = tokenizer.bos_id
            for piece in cut(text, PIECE_CHARS):
                ids = tokenizer.encode_documents([piece])
                ids[0] = before
                before = ids[-1]
                yield index, ids

    lanes = [_cut_rows(pieces(), length) for _ in range(rows)]
    while True:
        inputs, targets = np.full((2, rows, length), tokenizer.bos_id, np.int32)
        spans = []
        for row, lane in enumerate(lanes):
            for index, columns, ids in next(lane, ()):
                inputs[row, columns], targets[row, columns] = ids[:-1], ids[1:]
                spans.append(Span(index, row, columns))
        if not spans:
            return
        yield Batch(inputs, targets, spans)
        elapsed += length


def _cut_rows(
    pieces: Iterable[tuple[int, NDArray[np.int32]]], length: int
) -> Iterator[list[tuple[int, slice, NDArray[np.int32]]]]:
    """What each successive row holds. Only the last can be short."""
    parts, filled = [], 0
    for index, ids in pieces:
        while count := min(len(ids) - 1, length - filled):
            parts.append((index, slice(filled, filled + count), ids[: count + 1]))
            ids, filled = ids[count:], filled + count
            if filled == length:
                yield parts
                parts, filled = [], 0
    yield parts
