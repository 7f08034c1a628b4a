"""What each step is fed: a batch, and the memory's recall for it, which is computed some steps ahead."""

import collections
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from hydra_jax import htm
from hydra_jax.config import Config
from hydra_jax.data import DataError, Position, TokenBatch
from hydra_jax.htm.pooler import Sdrs


class Wait(NamedTuple):
    """The time spent reading batches since the step before, and the `time.perf_counter` reading when that ended."""

    seconds: float = 0.0
    ended: float = 0.0


class Fed(NamedTuple):
    """One step's inputs. `position` and `memory` are what to save after it, however far reading has got."""

    batch: TokenBatch
    position: Position
    wait: Wait
    recalled: htm.Recall | None = None
    memory: htm.HtmState | None = None
    column_usage: Float[Array, ""] | None = None


def feed(
    batches: Iterable[tuple[TokenBatch, Position, float]],
    config: Config,
    memory: htm.HtmState | None,
    fingerprints: Sdrs | None,
    *,
    steps: range,
    bos: int,
) -> Iterator[Fed]:
    """The inputs of `steps`, which count from 1. A `DataError` comes only after every batch that was read before it."""
    wait, failure = Wait(), None
    positions: collections.deque[Position] = collections.deque()

    def read() -> Iterator[TokenBatch]:
        nonlocal wait, failure
        try:
            for batch, position, waited in itertools.islice(batches, len(steps)):
                wait = Wait(wait.seconds + waited, time.perf_counter())
                positions.append(position)
                yield batch
        except DataError as error:
            failure = error

    if memory is None or fingerprints is None:
        for batch in read():
            yield Fed(batch, positions.popleft(), wait)
            wait = Wait()
    else:
        usage = _column_usage(config.htm, memory.codes)
        recalls = htm.with_recall(
            read(), config.htm, memory, fingerprints, step=steps.start - 1, bos=bos, backend=config.kernel_backend
        )
        for step, (batch, recalled, state) in enumerate(recalls, steps.start):
            yield Fed(batch, positions.popleft(), wait, recalled, state, usage)
            wait = Wait()
            if step % config.htm.period == 0:
                usage = _column_usage(config.htm, state.codes)
    if failure is not None:
        raise failure


_column_usage = jax.jit(htm.column_usage, static_argnums=0)
