"""A plain n-gram cache that stands in the HTM's place: the same votes, from exact matches."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from hydra_jax.htm import Recall
from hydra_jax.htm.switch import NoHtm
from pallas_kernels.temporal_memory import LEVEL_UNIT, MAX_DEPTH

DEPTH = MAX_DEPTH // LEVEL_UNIT


@dataclasses.dataclass(frozen=True)
class NgramCache(NoHtm):
    """What the trainer's feed asks for each batch's recall."""

    votes: int

    def with_recall(self, batches, *_):
        return ((batch, recall(batch, self.votes), None, {}) for batch in batches)


@functools.partial(jax.jit, static_argnames="votes")
def recall(batch, votes):
    """For each input of a `TokenBatch`, the tokens that followed it earlier in its document, as the HTM gives them.

    Half of the votes are for the latest occurrences of the bigram that ends here, and half for the other ones among
    the latest occurrences of the token. A vote's level counts the tokens that match before, up to `DEPTH`. The anomaly
    is 1 if the bigram is new.
    """
    return jax.lax.map(lambda row: _recall_row(*row, votes // 2), (batch.inputs, batch.starts), batch_size=16)


def _recall_row(tokens, starts, count):
    index = jnp.arange(len(tokens))
    began = jax.lax.cummax(jnp.where(starts, index, 0))
    # Each position's token and those before it, or -1 outside its document.
    context = [jnp.where(index - back >= began, jnp.roll(tokens, back), -1) for back in range(DEPTH + 1)]

    def latest(order):
        """The successors and depths of the latest earlier occurrences of the n-gram. A depth of -1 marks none."""
        # A stable sort puts each position straight after those occurrences.
        *_, by_gram = jax.lax.sort([*context[:order], index], num_keys=order)
        ranks = jnp.zeros_like(index).at[by_gram].set(index, unique_indices=True)[:, None] - 1 - jnp.arange(count)
        places = by_gram[jnp.maximum(ranks, 0)]
        matches, depths = (ranks >= 0) & (places >= began[:, None]), -1
        for earlier in context:
            matches &= (earlier[places] == earlier[:, None]) & (earlier[:, None] >= 0)
            depths += matches
        return tokens[places + 1], depths

    (after_token, token_depths), (after_bigram, bigram_depths) = latest(1), latest(2)
    voted = jnp.hstack([token_depths == 0, bigram_depths > 0])
    return Recall(
        successors=jnp.where(voted, jnp.hstack([after_token, after_bigram]), -1),
        levels=jnp.where(voted, 1 + LEVEL_UNIT * jnp.hstack([token_depths, bigram_depths]), 0).astype(jnp.uint8),
        anomaly=(bigram_depths[:, 0] < 1).astype(jnp.float32),
    )
