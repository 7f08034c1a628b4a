"""How the long-term memory reaches the prediction. Each source of votes has odds against the rest of the model."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hydra_jax.htm.long_term import HISTORY, Votes
from hydra_jax.htm.readout import NEVER, Mixture
from pallas_kernels.segment_store import SLOTS

KNOTS = (2, 3, 4, 6, 9, HISTORY + 1)
HIDDEN_REACH = 2.0  # The most that the hidden state moves the odds' logarithm.


class LongReadout(nnx.Module):
    """The initial values are about where training on prose leaves them, so that a short run can use the memory too."""

    def __init__(self, width: int) -> None:
        self.vote_slopes = nnx.Param(jnp.array([2.0, 1.8, 1.0, 0.5, 0.5, 1.1], jnp.float32))
        """What a further token of context adds to a vote's logit between each two knots, and its permanence's log."""
        self.gate_slopes = nnx.Param(jnp.array([0.8, 0.8, 0.9, 0.7, 0.5], jnp.float32))
        """The same for the odds' logarithm, by the depth of the strongest vote."""
        self.gate_signals = nnx.Param(jnp.array([-3.3, 1.5, 0.6, -0.05], jnp.float32))
        """Its bias, and its weights on the votes' agreement, that vote's permanence, and how common the bigram is."""
        self.gate_hidden = nnx.Param(jnp.zeros(width, jnp.float32))

    @jax.named_scope("long_readout")
    def __call__(self, hidden: Float[Array, "rows length width"], sources: list[Votes]) -> Mixture:
        """The mixture of all the sources' votes, in their order."""
        logit = jnp.sum(hidden.astype(jnp.float32) * self.gate_hidden[None, None], axis=-1) * hidden.shape[-1] ** -0.5
        log_odds, log_shares = zip(*(self._weigh(votes, logit) for votes in sources), strict=True)
        log_keep = -jax.nn.logsumexp(jnp.stack([jnp.zeros_like(logit), *log_odds]), axis=0)
        log_votes = [(log_keep + odds)[..., None] + shares for odds, shares in zip(log_odds, log_shares, strict=True)]
        return Mixture(log_keep, *(jnp.concatenate(x, axis=-1) for x in (log_votes, [v.successors for v in sources])))

    def _weigh(self, votes: Votes, hidden_logit: Array) -> tuple[Array, Array]:
        """The log of a source's odds, and of each vote's share of them."""
        voted, log_permanences = votes.depths > 0, jnp.log(jnp.maximum(votes.permanences, 1))
        logits = _ramp(self.vote_slopes[...], votes.depths) + self.vote_slopes[-1] * log_permanences
        log_shares = jax.nn.log_softmax(jnp.where(voted, logits, NEVER))

        # Integers choose the strongest vote, so that rounding cannot.
        strongest = jnp.argmax(votes.depths << 3 | votes.permanences, axis=-1, keepdims=True)
        successor, depth, permanence = (jnp.take_along_axis(field, strongest, -1) for field in votes)
        agreement = jnp.where(votes.successors == successor, jnp.exp(log_shares), 0).sum(-1)
        bias, on_agreement, on_permanence, on_count = self.gate_signals[...]
        log_odds = (
            bias
            + _ramp(self.gate_slopes[...], depth[..., 0])
            + on_agreement * agreement
            + on_permanence * jnp.log(jnp.maximum(permanence[..., 0], 1))
            + on_count * jnp.log(jnp.maximum(votes.permanences[..., :SLOTS].sum(-1), 1))
            + HIDDEN_REACH * jnp.tanh(hidden_logit / HIDDEN_REACH)
        )
        return jnp.where(voted.any(-1), log_odds, NEVER), log_shares


def _ramp(slopes: Float[Array, " slopes"], depths: Array) -> Array:
    pieces = (jnp.clip(depths, low, high) - low for low, high in itertools.pairwise(KNOTS))
    return sum((slopes[index] * piece for index, piece in enumerate(pieces)), jnp.zeros(depths.shape))
