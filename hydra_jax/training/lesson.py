"""How the long-term memory's readout learns: by reading a memory of the batches before this one.

No other weight gets a gradient from that memory, and the logged loss leaves it out. So a corpus that repeats itself
cannot teach the backbone to lean on it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hydra_jax.config import Config
from hydra_jax.data import TokenBatch
from hydra_jax.htm import TargetTerms, long_term
from hydra_jax.htm.long_term import HISTORY, Cells, Votes
from hydra_jax.htm.readout import NEVER
from hydra_jax.model.language_model import positions_in
from hydra_jax.runtime.sharding import Placement

COLUMNS = 512  # The readout has few weights, so the end of each row is enough.
QUOTE, QUOTE_EVERY = 12, 64
"""Users ask about what they have taught, which a stream seldom does. So short spans are learned before use."""


class Aside(NamedTuple):
    """`TargetTerms` that take a gradient, but change neither the losses nor any other gradient."""

    terms: TargetTerms

    def at(self, _: Int[Array, "rows length"]) -> "Aside":
        return self

    def losses(self, losses: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        mixed = self.terms.losses(jax.lax.stop_gradient(losses))
        return losses + (mixed - jax.lax.stop_gradient(mixed))


def empty_stream(config: Config) -> Cells | None:
    return long_term.empty_cells(config.memory.capacity) if config.branch and config.memories.long_term else None


def stream_bytes(config: Config) -> int:
    return sum(4 * x.size for x in jax.tree.leaves(jax.eval_shape(lambda: empty_stream(config))))


def recall_and_learn(
    stream: Cells | None, batch: TokenBatch, config: Config, placement: Placement
) -> tuple[Votes | None, Cells | None]:
    """The votes for the last columns of this device's rows. Every device's copy of the stream learns all the rows."""
    if stream is None:
        return None, None
    columns = min(COLUMNS, config.length)
    own = (
        jnp.pad(batch.inputs, ((0, 0), (HISTORY, 0)))[:, -HISTORY - columns :],
        positions_in(batch.inputs, batch.starts, None)[:, -columns:],
        jnp.where(batch.weights > 0, batch.targets, -1)[:, -columns:],
    )
    tokens, positions, targets = map(placement.all_rows, own)
    stream = long_term.learn(stream, None, *_quotes(tokens, positions, targets), config.kernel_backend)
    votes, stream = jax.lax.optimization_barrier((long_term.recall(stream, None, *own[:2]), stream))
    return votes, long_term.learn(stream, None, tokens, positions, targets, config.kernel_backend)


def _quotes(tokens: Array, positions: Array, targets: Array) -> tuple[Array, Array, Array]:
    """Short spans of the rows, each as a row that begins a document."""
    size = min(QUOTE, -(-positions.shape[1] // 2))
    firsts = np.arange(0, positions.shape[1] - size + 1, QUOTE_EVERY)[:, None]

    def spans(rows: Array, width: int) -> Array:
        return rows[:, firsts + np.arange(width)].reshape(-1, width)

    return (
        spans(tokens, HISTORY + size),
        jnp.minimum(spans(positions, size), np.arange(size)[None]),
        spans(targets, size),
    )


def aside(
    readout: Any, features: Float[Array, "rows length width"], votes: Votes, targets: Int[Array, "rows length"]
) -> Any:
    """What stands in the place of the long-term memory's `Mixture`."""
    columns = votes.depths.shape[1]
    terms = readout(jax.lax.stop_gradient(features[:, -columns:]), [votes]).at(targets[:, -columns:])
    padding = (0, 0), (targets.shape[1] - columns, 0)
    return Aside(
        TargetTerms(jnp.pad(terms.log_keep, padding), jnp.pad(terms.log_recalled, padding, constant_values=NEVER))
    )
