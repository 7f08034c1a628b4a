"""Teaching text to the long-term memory. It needs the tokenizer and the pooler's codes, and no weights."""

import collections
import dataclasses
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Array, Int32
from numpy.typing import NDArray
from rich.progress import BarColumn, Progress, TextColumn

from hydra_jax.base.console import stderr_console
from hydra_jax.base.errors import DataError, HydraError
from hydra_jax.config.memory import MAX_CAPACITY
from hydra_jax.data import DataConfig, Tokenizer, inspection
from hydra_jax.data.text import cut, strings
from hydra_jax.htm import long_term
from hydra_jax.htm.branch import Codes
from hydra_jax.htm.long_term import HISTORY, Cells
from hydra_jax.inference.rows import PIECE_CHARS
from hydra_jax.model.language_model import positions_in
from pallas_kernels.backends import Backend

CAPACITY = 2**21
CHUNK = 2**16  # Tokens in one launch.
THREADS = min(os.cpu_count() or 1, 32)
SECONDS_BETWEEN_LINES = 10.0

type Texts = Iterable[str] | str | os.PathLike[str] | DataConfig
type Ids = NDArray[np.int32]


@dataclasses.dataclass(frozen=True)
class Taught:
    """What a model has been taught since it last forgot."""

    tokens: int
    capacity: int
    """Beyond about this many tokens, new text pushes out old."""


def checked_capacity(capacity: int) -> int:
    if isinstance(capacity, bool) or not isinstance(capacity, int | np.integer) or not 1 <= capacity <= MAX_CAPACITY:
        raise HydraError(f"capacity must be a number of tokens between 1 and {MAX_CAPACITY:,}, not {capacity!r}.")
    return int(capacity)


def documents_of(texts: Texts) -> Iterable[str]:
    """The strings themselves, or a data source's training documents."""
    if isinstance(texts, Mapping):
        raise DataError("texts must be a list of strings, not a mapping. Give its values.")
    if not isinstance(texts, str | os.PathLike | DataConfig):
        return strings(texts, "texts")
    try:
        return inspection.training_documents(texts if isinstance(texts, DataConfig) else DataConfig(os.fspath(texts)))
    except (DataError, OSError) as error:
        if not isinstance(texts, str):
            raise
        raise DataError(f"One string names a data source, so put a text itself in a list. {error}") from error


def teach(
    cells: Cells, codes: Codes, tokenizer: Tokenizer, texts: Iterable[str], backend: Backend
) -> tuple[Cells, int]:
    """Uses up `cells`. Returns them with the texts learned, and the texts' tokens. Progress goes to stderr."""
    console, tokens, bos = stderr_console(), 0, tokenizer.bos_id
    is_live, shown = console.is_interactive or console.is_jupyter, time.perf_counter()
    columns = BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=not is_live, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        for chunk in _chunks(_encoded(texts, tokenizer), bos):
            cells = _learn(jax.block_until_ready(cells), codes, chunk, bos, backend)
            tokens += int(np.count_nonzero(chunk[HISTORY:-1] != bos))
            bar.update(task, description=f"taught {tokens:,} tokens")
            if not is_live and time.perf_counter() - shown > SECONDS_BETWEEN_LINES:
                console.print(f"taught {tokens:,} tokens so far")
                shown = time.perf_counter()
        jax.block_until_ready(cells)
    if not tokens:
        raise DataError("There is no text to remember. Give at least one document that is not empty.")
    console.print(f"taught {tokens:,} tokens")
    return cells, tokens


@jax.jit(donate_argnames="cells", static_argnames="backend")
def _learn(cells: Cells, codes: Codes, chunk: Int32[Array, " history+chunk+1"], bos: int, backend: Backend) -> Cells:
    inputs = chunk[None, :-1]
    positions = positions_in(inputs, inputs == bos, None)[:, HISTORY:]
    return long_term.learn(cells, codes, inputs, positions, chunk[None, HISTORY + 1 :], backend)


def _chunks(parts: Iterable[Ids], bos: int) -> Iterator[Ids]:
    """`CHUNK` tokens, with those before them and the one after. BOS ends the last text, and is padding."""
    waiting, size = np.full(HISTORY, bos, np.int32), HISTORY + CHUNK + 1
    for ids in parts:
        waiting = np.concatenate([waiting, ids])
        while len(waiting) >= size:
            yield waiting[:size]
            waiting = waiting[CHUNK:]
    yield np.pad(waiting, (0, size - len(waiting)), constant_values=bos)


def _encoded(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Ids]:
    """The texts' ids in order, each after a BOS. Threads work a little way ahead."""

    def encode(pieces: list[str], goes_on: bool) -> Ids:
        return tokenizer.encode_documents(pieces)[int(goes_on) :]

    ahead: collections.deque[Future[Ids]] = collections.deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for group in _groups(texts):
            ahead.append(pool.submit(encode, *group))
            if len(ahead) > 4 * THREADS:
                yield ahead.popleft().result()
        yield from (each.result() for each in ahead)


def _groups(texts: Iterable[str]) -> Iterator[tuple[list[str], bool]]:
    """Pieces of about `PIECE_CHARS` in all, and whether the first goes on with the text before it."""
    pieces: list[str] = []
    size, goes_on = 0, False
    for text in filter(None, texts):
        for index, piece in enumerate(cut(text, PIECE_CHARS)):
            if pieces and (index or size > PIECE_CHARS):
                yield pieces, goes_on
                pieces, size, goes_on = [], 0, index > 0
            pieces.append(piece)
            size += len(piece)
    if pieces:
        yield pieces, goes_on
