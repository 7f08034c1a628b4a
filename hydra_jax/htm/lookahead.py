"""The HTM in a training loop. It needs only tokens, so it recalls for several steps at once, to fill a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int32

from hydra_jax.config import HtmConfig
from hydra_jax.data import TokenBatch
from hydra_jax.htm.branch import Codes, HtmState, Recall, learn, recall
from hydra_jax.htm.pooler import Sdrs
from pallas_kernels.backends import Backend


class HasTokens(Protocol):
    @property
    def tokens(self) -> Int32[Array, "rows length+1"]: ...


def with_recall[Batch: HasTokens](
    batches: Iterable[Batch],
    config: HtmConfig,
    state: HtmState,
    fingerprints: Sdrs,
    *,
    step: int,
    bos: int | None = None,
    backend: Backend = "auto",
) -> Iterator[tuple[Batch, Recall, HtmState]]:
    """Yields each batch, the recall for its inputs `tokens[:, :-1]`, and the state once it has been trained on.

    `step` counts the steps that `state` has had. A run resumed from any yielded state goes on bit for bit, however far
    ahead either run looked. If the rows are sharded over a mesh, so is the recall, and the state is replicated.
    A `TokenBatch` says where its documents start. In any other batch they start at `bos`.
    """
    batches = iter(batches)
    for first in batches:
        sharding = first.tokens.sharding
        ahead = config.steps_ahead(sharding.shard_shape(first.tokens.shape)[0])
        span = [first, *itertools.islice(batches, min(ahead, config.period - step % config.period) - 1)]
        tokens = [(b.tokens, b.starts if isinstance(b, TokenBatch) else b.tokens[:, :-1] == bos) for b in span]
        run, update, place = _programs(config, backend, sharding)
        state, fingerprints = place((state, fingerprints))
        # A short span of steps is padded with copies of its first batch, so that only one shape compiles.
        results = run(state.codes, state.counts, tokens + tokens[:1] * (ahead - len(span)))
        for batch, (recalled, counts) in zip(span, results, strict=False):
            step += 1
            state = state._replace(counts=counts)
            if step % config.period == 0:
                state = update(state, fingerprints)
            yield batch, recalled, state


@functools.lru_cache(maxsize=8)
def _programs(
    config: HtmConfig, backend: Backend, sharding: jax.sharding.Sharding
) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """Functions that run a span of steps, end a period, and put arrays on every device."""
    axes = next(iter(sharding.spec), None) if isinstance(sharding, NamedSharding) else None

    def run(codes: Codes, counts: Array, span: list[tuple[Array, Array]]) -> list[tuple[Recall, Array]]:
        tokens, starts = (jnp.stack(part) for part in zip(*span, strict=True))
        inputs = tokens[..., :-1]
        recalled = recall(config, codes, lax.collapse(inputs, 0, 2), lax.collapse(starts, 0, 2), backend=backend)
        seen = jax.vmap(lambda tokens: jnp.bincount(tokens.ravel(), length=len(counts)))(inputs)
        # The cap keeps a count from overflowing, however long the period.
        totals = jnp.minimum(counts[None] + jnp.cumsum(lax.psum(seen, axes) if axes else seen, axis=0), 2**30)
        parts = zip(*(jnp.split(array, len(span)) for array in recalled), strict=True)
        return [(Recall(*part), total) for part, total in zip(parts, totals, strict=True)]

    update = functools.partial(learn, backend=backend)
    if not isinstance(sharding, NamedSharding):
        return jax.jit(run), update, jax.device_put

    whole, rows = PartitionSpec(), PartitionSpec(axes)
    on_shards = functools.partial(jax.shard_map, mesh=sharding.mesh, check_vma=False)

    def run_on_shards(codes: Codes, counts: Array, span: list[tuple[Array, Array]]) -> Any:
        return on_shards(run, in_specs=(whole, whole, rows), out_specs=[(rows, whole)] * len(span))(codes, counts, span)

    return (
        jax.jit(run_on_shards),
        jax.jit(on_shards(update, in_specs=whole, out_specs=whole)),
        functools.partial(jax.device_put, device=NamedSharding(sharding.mesh, whole)),
    )
