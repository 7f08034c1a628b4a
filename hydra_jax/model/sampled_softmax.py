"""The cross-entropy from a sample of the vocabulary, which spares most of the head's arithmetic.

The softmax's denominator is estimated without bias. The target and the batch's commonest tokens count once, and each
token drawn from the others counts for all that it stands for.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hydra_jax.htm import TargetTerms
from hydra_jax.model import loss
from hydra_jax.model.embedding import embed
from pallas_kernels.backends import Backend
from pallas_kernels.matmul import matmul, shifted_exp_logits


class Classes(NamedTuple):
    """The tokens over which one step normalises."""

    ids: Int[Array, " classes"]
    weights: Float[Array, " classes"]
    """How many tokens of the vocabulary each stands for."""


def draw(counts: Int[Array, " vocab"], size: int, step: Int[Array, ""]) -> Classes:
    """`size` classes, given how often each token is a target. A third are drawn, and the others are the commonest.

    The rarer tokens are cut, by their counts, into one run for each draw. The steps take a run's tokens in turn.
    """
    drawn = -(-size // 3)
    kept, order = size - drawn, jnp.argsort(-counts, stable=True)
    shortest, longer = divmod(len(counts) - kept, drawn)
    lengths = jnp.concatenate([jnp.ones(kept, int), shortest + (jnp.arange(drawn) < longer)])
    return Classes(order[jnp.cumsum(lengths) - lengths + step % lengths], lengths.astype(jnp.float32))


def total_loss(
    classes: Classes,
    head: Float[Array, "vocab width"],
    inputs: tuple[Float[Array, "tokens width"], list[TargetTerms]],
    targets: Int[Array, " tokens"],
    shares: Float[Array, " tokens"],
    *,
    chunk: int,
    backend: Backend,
) -> Float[Array, ""]:
    """Estimates `loss.total_loss` of `loss.mixed_cross_entropy`."""
    features, memories = inputs
    size = len(classes.ids)
    slots = jnp.full(len(head), size).at[classes.ids].set(jnp.arange(size), unique_indices=True)
    target_logits = jnp.sum(features.astype(jnp.float32) * embed(head, targets, head.dtype), axis=1)

    def losses(shared: tuple[Array, Array], inputs: tuple[Array, Array, list[TargetTerms]], slots: Array) -> Array:
        features, target_logits, memories = inputs
        return loss.mix(_cross_entropy(*shared, features, target_logits, slots, backend), memories)

    shared = head.at[classes.ids].get(unique_indices=True), classes.weights
    return loss.total_loss(losses, shared, (features, target_logits, memories), slots[targets], shares, chunk=chunk)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _cross_entropy(
    head: Array, weights: Array, features: Array, target_logits: Array, slots: Array, backend: Backend
) -> Array:
    """`slots` has each target's place among the classes, or their number if it is none of them."""
    return _forward(head, weights, features, target_logits, slots, backend)[0]


def _forward(
    head: Array, weights: Array, features: Array, target_logits: Array, slots: Array, backend: Backend
) -> tuple[Array, tuple[Array, ...]]:
    exp_logits, shift = shifted_exp_logits(features, head, target_logits, backend=backend)
    exp_logits = exp_logits.at[jnp.arange(len(slots)), slots].set(0, mode="drop", unique_indices=True)
    others, chosen = jnp.sum(exp_logits * weights[None], axis=1), target_logits - shift
    losses = jax.nn.softplus(jnp.log(others) - chosen)
    return losses, (head, weights, features, exp_logits, others + jnp.exp(chosen), losses)


def _backward(_: Backend, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array | None, ...]:
    head, weights, features, exp_logits, total, losses = saved
    factor = (cotangent / total)[:, None]
    d_head = weights[:, None] * matmul(exp_logits.T, factor * features)
    d_features = factor * matmul(exp_logits, weights[:, None] * head, dtype=jnp.float32)
    return d_head.astype(head.dtype), None, d_features.astype(features.dtype), cotangent * jnp.expm1(-losses), None


_cross_entropy.defvjp(_forward, _backward)
