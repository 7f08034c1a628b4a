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
DEPTH_SLOPE = 2.0
"""What a token of context adds to a vote's logit. It is not learned: in ordinary text long matches seldom disagree."""
HIDDEN_REACH = 2.0  # The most that the hidden state moves the odds' logarithm.


class LongReadout(nnx.Module):
    """The initial values are about where training on prose leaves them, so that a short run can use the memory too."""

    def __init__(self, width: int) -> None:
        self.gate_slopes = nnx.Param(jnp.array([0.85, 0.8, 0.85, 0.8, 0.3], jnp.float32))
        """What a further token of the strongest vote's context adds to the odds' logarithm, between each two knots."""
        self.gate_signals = nnx.Param(jnp.array([-3.3, 2.0, 0.3, 0.0], jnp.float32))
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
        voted = votes.depths > 0
        logits = DEPTH_SLOPE * votes.depths + jnp.log(jnp.maximum(votes.permanences, 1))
        log_shares = jax.nn.log_softmax(jnp.where(voted, logits, NEVER))

        # Integers choose the strongest vote, so that rounding cannot.
        strongest = jnp.argmax(votes.depths << 3 | votes.permanences, axis=-1, keepdims=True)
        successor, depth, permanence = (jnp.take_along_axis(field, strongest, -1) for field in votes)
        agreement = jnp.where(votes.successors == successor, jnp.exp(log_shares), 0).sum(-1)
        bias, on_agreement, on_permanence, on_count = self.gate_signals[...]
        pieces = (jnp.clip(depth[..., 0], low, high) - low for low, high in itertools.pairwise(KNOTS))
        slopes = jnp.abs(self.gate_slopes[...])  # A corpus of boilerplate must not teach it to distrust long matches.
        log_odds = (
            bias
            + sum(slopes[index] * piece for index, piece in enumerate(pieces))
            + on_agreement * agreement
            + on_permanence * jnp.log(jnp.maximum(permanence[..., 0], 1))
            + on_count * jnp.log(jnp.maximum(votes.permanences[..., :SLOTS].sum(-1), 1))
            + HIDDEN_REACH * jnp.tanh(hidden_logit / HIDDEN_REACH)
        )
        return jnp.where(voted.any(-1), log_odds, NEVER), log_shares
