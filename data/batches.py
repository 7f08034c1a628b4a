"""Training batches.

A batch's rows are dealt evenly to a fixed number of streams, and each stream reads each source through a lane:

    fetch and shuffle documents | tokenize, pack and shuffle rows | mix, batch and put on the device

Each `|`, and the end, is a bounded prefetch buffer. A stream depends on nothing but its number, so any host can run it.
"""

import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .corpus import Corpus, digest
from .errors import DataError
from .packing import Pool, pack
from .position import FORMAT, Position, check_position
from .source import Cursor, permutation
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_QUIET_EPOCHS = 4


class Batch(NamedTuple):
    tokens: Any
    """int32 [rows, length + 1], as `place` returned it: a `jax.Array` by default."""
    position: Position
    """Resumes with the batch after this one."""
    waited: float
    """The seconds that `next` took."""


class Batches:
    """An endless iterator of `Batch`. Close it, or use it in a `with`, to end its threads.

    Args:
        corpus: what to read.
        tokenizer: how to encode it.
        rows: rows in the global batch.
        length: targets in a row.
        steps: the length of the run, which places the phases of a blend. It may change on resume.
        seed: decides the order.
        position: that of the last batch used, to resume.
        host: this process's index and the number of processes. Each gets its consecutive part of the rows, and
            a position for that part; store what `merge_positions` makes of them all.
        place: moves this host's NumPy rows to the devices, on a prefetch thread. By default `jax.device_put`.
        burst: how many batches the caller takes at once. That many, and a few more, are kept ready.
    """

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: Tokenizer,
        *,
        rows: int,
        length: int,
        steps: int,
        seed: int = 0,
        position: Position | None = None,
        host: tuple[int, int] = (0, 1),
        place: Callable[[NDArray[np.int32]], Any] | None = None,
        burst: int = 1,
    ) -> None:
        from .prefetch import prefetch  # Grain takes seconds to import

        put = place or _device_put
        index, hosts = host
        if min(rows, length) < 1 or steps < 0:
            raise DataError(f"Cannot make {steps} batches of {rows} rows of {length} tokens.")
        if not 0 <= index < hosts or rows % hosts:
            raise DataError(f"Host {index} of {hosts} cannot take an equal part of {rows} rows. Change the batch size.")
        streams = math.gcd(rows, corpus.config.streams)
        per_stream, low, high = rows // streams, index * rows // hosts, (index + 1) * rows // hosts
        mine = range(low // per_stream, math.ceil(high / per_stream))
        run = {"rows": rows, "length": length, "seed": seed, "streams": streams}
        content = {"data": digest(corpus.identity), "tokenizer": tokenizer.digest[:16]}
        start: Position = {"format": FORMAT, "step": 0, "run": run | content, "streams": {}}
        if position is not None:
            check_position(position, start["run"], mine)
            start = position
        _check_sizes(corpus, tokenizer, length, rows * length, steps)

        stop, stack = Event(), ExitStack()
        self._close = weakref.finalize(self, _shut_down, stop, stack)  # at exit too, while the threads can still end
        # A blend has many lanes, and each thread that tokenizes holds a copy of the vocabulary: so they share a few.
        workers = stack.enter_context(ThreadPoolExecutor(min(len(mine), os.cpu_count() or 1), "tokenize"))

        def encode(texts: list[str]) -> NDArray[np.int32]:
            return workers.submit(tokenizer.encode_documents, texts).result()

        names = [entry.name for entry in corpus._blend.entries]
        lanes: dict[str, dict[str, _Lane]] = {str(stream): {} for stream in mine}
        for stream in mine:
            for number, name in enumerate(sorted(names)):
                key = (seed % 2**64, number)
                # Staggered credits keep the streams from all turning to the same source at once.
                credit = float(permutation(streams, *key)[stream]) / streams
                state = start["streams"][str(stream)][name] if position else _Lane.start(credit)
                chunks = corpus._sources[names.index(name)].chunks(key, stream, streams, Cursor(*state["cursor"]), stop)
                fetched = stack.enter_context(closing(prefetch(chunks, 2)))
                pools = prefetch(pack(fetched, encode, length, (*key, stream), state["offset"]), 1)
                lanes[str(stream)][name] = _Lane(stack.enter_context(closing(pools)), state)

        def assemble() -> Generator[tuple[Any, Position]]:
            step, first = start["step"], low - mine[0] * per_stream
            while True:
                shares = dict(zip(names, corpus._blend.shares(step, steps), strict=True))
                tokens = [_next_row(stream, shares) for stream in lanes.values() for _ in range(per_stream)]
                step += 1
                states = {s: {name: dict(lane.state) for name, lane in stream.items()} for s, stream in lanes.items()}
                yield put(np.stack(tokens[first : first + high - low])), {**start, "step": step, "streams": states}

        self._batches = stack.enter_context(closing(prefetch(assemble(), burst + 3)))
        self._error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._error is not None:  # Asking again must not look like the end of the data.
            raise self._error
        began = time.perf_counter()
        try:
            tokens, position = next(self._batches)
        except Exception as error:
            self._error = error
            raise
        return Batch(tokens, position, time.perf_counter() - began)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Lane:
    """The rows of one source in one stream. `state` is its entry in a position."""

    def __init__(self, pools: Iterator[Pool], state: dict[str, Any]) -> None:
        self._pools, self.state = pools, dict(state)
        self._pool: Pool | None = None

    @staticmethod
    def start(credit: float) -> dict[str, Any]:
        return {"cursor": list(Cursor()), "offset": 0, "row": 0, "credit": credit, "rows": 0, "epochs": 0.0}

    def take(self) -> NDArray[np.int32]:
        state = self.state
        pool = self._pool or next(self._pools)
        if state["row"] == len(pool.rows):
            pool, state["row"] = next(self._pools), 0
        if pool is not self._pool:
            self._pool, state["cursor"], state["offset"] = pool, list(pool.cursor), pool.offset
        row: NDArray[np.int32] = pool.rows[state["row"]]
        state["row"] += 1
        state["rows"] += 1
        state["epochs"] += pool.share / len(pool.rows)
        return row


def _next_row(lanes: dict[str, _Lane], shares: dict[str, float]) -> NDArray[np.int32]:
    """Takes from the source that is furthest behind its share, which keeps each within a row or two of it."""
    for name, lane in lanes.items():
        lane.state["credit"] += shares[name]
    chosen = max((lane for name, lane in lanes.items() if shares[name]), key=lambda lane: lane.state["credit"])
    chosen.state["credit"] -= 1
    return chosen.take()


def _check_sizes(corpus: Corpus, tokenizer: Tokenizer, length: int, per_step: int, steps: int) -> None:
    shares = corpus._blend.mean_shares(max(1, steps))
    for source, (texts, part), share in zip(corpus._sources, corpus._glimpses, shares, strict=True):
        tokens = round(len(tokenizer.encode_documents(texts)) / part)
        if part > 0.999 and tokens < length:
            raise DataError(f"{source.name} has {tokens} tokens to train on, less than one row of {length}. Add text.")
        if (epochs := share * per_step * steps / tokens) > _MAX_QUIET_EPOCHS:
            log.warning(
                "This run will repeat %s (about %s tokens) about %.1f times; past %d, repeats teach less and less.",
                *(source.name, f"{tokens:,}", epochs, _MAX_QUIET_EPOCHS),
            )


def _device_put(rows: NDArray[np.int32]) -> Any:
    import jax

    return jax.device_put(rows)


def _shut_down(stop: Event, stack: ExitStack) -> None:
    stop.set()
    stack.close()
