"""Mixes thousands of votes into one distribution per row, at a cost that is linear in their number."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hydra_jax.htm.readout import NEVER, Mixture


class Tally(Mixture):
    """A `Mixture` for decoding. It has no derivative, and needs three more arrays of the logits' size."""

    @classmethod
    def of(cls, parts: Iterable[Mixture]) -> "Tally":
        """The one mixture that does what these do in turn, each taking a share of what those before it have made."""
        # Without the barrier, XLA would weigh the small parts' votes only once it has the pointer's, and twice over.
        log_keep, log_votes, successors = zip(*map(jax.lax.optimization_barrier, parts), strict=True)
        kept = [sum(log_keep[later:], jnp.zeros_like(log_keep[0])) for later in range(len(log_keep) + 1)]
        scaled = [votes + share[..., None] for votes, share in zip(log_votes, kept[1:], strict=True)]
        return cls(kept[0], jnp.concatenate(scaled, axis=-1), jnp.concatenate(successors, axis=-1))

    @jax.named_scope("tally")
    def log_probabilities(self, backbone_logits: Float[Array, "*tokens vocab"]) -> Float[Array, "*tokens vocab"]:
        kept = self.log_keep[..., None] + jax.nn.log_softmax(backbone_logits.astype(jnp.float32))
        by_token = jnp.vectorize(_by_token, excluded={2}, signature="(n),(n)->(v)")
        return jnp.logaddexp(kept, by_token(self.log_votes, self.successors, kept.shape[-1]))


def _by_token(log_votes: Float[Array, " votes"], successors: Array, vocab: int) -> Float[Array, " vocab"]:
    """The log of each token's sum of votes.

    A GPU scatters in no fixed order, which a maximum and a sum of integers do not notice. So each vote is counted as a
    fraction of its token's largest, in two digits that are as long as they can be without overflowing.
    """
    places = jnp.where(successors < 0, vocab, successors)
    largest = jnp.full(vocab, NEVER, jnp.float32).at[places].max(log_votes, mode="drop")
    base = 2.0 ** (31 - len(places).bit_length())
    scaled = base * jnp.exp(jnp.minimum(log_votes - largest.at[places].get(mode="clip"), 0))
    digits = jnp.stack([jnp.floor(scaled), jnp.round(base * (scaled - jnp.floor(scaled)))], axis=-1)
    sums = jnp.zeros((vocab, 2), jnp.int32).at[places].add(digits.astype(jnp.int32), mode="drop")
    return largest + jnp.log(jnp.maximum((sums[:, 0] + sums[:, 1] / base) / base, 1))
