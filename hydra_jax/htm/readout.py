"""How the memory reaches the prediction: p = (1 - gate) * p_backbone + gate * q, with q a softmax over the votes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32, Integer

from hydra_jax.htm.branch import Recall
from pallas_kernels.temporal_memory import LEVEL_UNIT, MAX_DEPTH

NEVER = -1e30  # Stands for log(0). With -inf, the gradients would be NaN.
DEPTHS = MAX_DEPTH // LEVEL_UNIT
HIDDEN_REACH = 4.0  # The most that the hidden state moves the gate's logit, so odd text cannot silence a long match.


class TargetTerms(NamedTuple):
    """All that the loss needs from the memory: two numbers per token."""

    log_keep: Float[Array, "*tokens"]
    """log(1 - gate)."""
    log_recalled: Float[Array, "*tokens"]
    """log(gate * q(target))."""

    def losses(self, backbone_losses: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """Each target's cross-entropy under the mixture, from its cross-entropy under the backbone."""
        return -jnp.logaddexp(self.log_keep - backbone_losses, self.log_recalled)


class Mixture(NamedTuple):
    """How much of each position's probability stays with the backbone, and how much goes to each vote."""

    log_keep: Float[Array, "*tokens"]
    log_votes: Float[Array, "*tokens votes"]
    successors: Int32[Array, "*tokens votes"]

    @property
    def gate(self) -> Float[Array, "*tokens"]:
        """The memory's share of the probability: 0 where it has no vote."""
        return -jnp.expm1(self.log_keep)

    def at(self, targets: Integer[Array, "*tokens"]) -> TargetTerms:
        """The mixture at the targets alone, which needs nothing the size of the vocabulary."""
        chosen = jnp.where(self.successors == targets[..., None], self.log_votes, NEVER)
        return TargetTerms(self.log_keep, jax.nn.logsumexp(chosen, axis=-1))

    def log_probabilities(self, backbone_logits: Float[Array, "*tokens vocab"]) -> Float[Array, "*tokens vocab"]:
        """The whole normalised distribution, in float32."""
        kept = self.log_keep[..., None] + jax.nn.log_softmax(backbone_logits.astype(jnp.float32))

        def mix(kept: Array, successors: Array, recalled: Array) -> Array:
            mixed = jnp.logaddexp(kept[successors], recalled)
            return kept.at[successors].set(mixed, mode="drop", wrap_negative_indices=False)

        mixed: Array = jnp.vectorize(mix, signature="(v),(n),(n)->(v)")(kept, self.successors, self.merged_votes())
        return mixed

    def merged_votes(self) -> Float[Array, "*tokens votes"]:
        """Each vote with all others for its token. A scatter would sum them in no fixed order on a GPU."""
        same = self.successors[..., :, None] == self.successors[..., None, :]
        merged: Array = jax.nn.logsumexp(jnp.where(same, self.log_votes[..., None, :], NEVER), axis=-1)
        return merged


class Readout(nnx.Module):
    """The learned gate and vote weights. Every parameter is a vector, and all arithmetic is in float32.

    The initial values suit ordinary text, because a short run sees too few long matches to learn their weights.
    """

    def __init__(self, width: int) -> None:
        self.vote_slopes = nnx.Param(jnp.array([1.6, 1.0, 0.6, 0.5, 0.5, 0.5], jnp.float32))
        """What each further token of matching context adds to a vote's logit."""
        self.gate_slopes = nnx.Param(jnp.array([0.7, 0.6, 0.4, 0.3, 0.3, 0.8], jnp.float32))
        """What each further token of the longest match adds to the gate's logit."""
        self.gate_signals = nnx.Param(jnp.array([-3.9, -0.45, 0.35, 1.4], jnp.float32))
        """The gate's bias, and its weights on the anomaly, the log of the number of votes, and their agreement."""
        self.gate_hidden = nnx.Param(jnp.zeros(width, jnp.float32))

    @jax.named_scope("readout")
    def __call__(self, hidden: Float[Array, "*tokens width"], recall: Recall) -> Mixture:
        """Weighs the votes, given the normalised hidden state that the output head reads."""
        voted = recall.levels > 0
        depths = (recall.levels.astype(jnp.float32) - 1) / LEVEL_UNIT
        log_q = jax.nn.log_softmax(jnp.where(voted, _ramp(self.vote_slopes[...], depths), NEVER))

        longest = recall.levels == recall.levels.max(-1, keepdims=True)
        top_vote = jnp.where(longest, recall.successors, -1).max(-1, keepdims=True)
        agreement = jnp.where(recall.successors == top_vote, jnp.exp(log_q), 0).sum(-1)
        count = voted.sum(-1).astype(jnp.float32)
        bias, on_anomaly, on_count, on_agreement = self.gate_signals[...]
        weights = jnp.broadcast_to(self.gate_hidden[...], hidden.shape)
        hidden_logit = jnp.sum(hidden.astype(jnp.float32) * weights, axis=-1) * hidden.shape[-1] ** -0.5
        logit = (
            bias
            + _ramp(self.gate_slopes[...], depths.max(-1))
            + on_anomaly * recall.anomaly
            + on_count * jnp.log(jnp.maximum(count, 1))
            + on_agreement * agreement
            + HIDDEN_REACH * jnp.tanh(hidden_logit / HIDDEN_REACH)
        )
        return Mixture(
            log_keep=jnp.where(count > 0, jax.nn.log_sigmoid(-logit), 0),
            log_votes=jnp.where(voted, jax.nn.log_sigmoid(logit)[..., None] + log_q, NEVER),
            successors=recall.successors,
        )


def _ramp(slopes: Float[Array, " depths"], depth: Array) -> Array:
    """The piecewise-linear function of depth with these slopes. A table would need a scatter for its gradient."""
    return sum((slopes[i] * jnp.clip(depth - i, 0, 1) for i in range(DEPTHS)), jnp.zeros_like(depth))
