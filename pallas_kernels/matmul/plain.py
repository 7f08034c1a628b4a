"""The matmul of activations with a weight, and of its gradients. It alone picks their precision and their kernel."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float


def matmul(
    x: Float[Array, "*tokens inputs"], weight: Array, *, transposed: bool = False, dtype: DTypeLike | None = None
) -> Float[Array, "*tokens outputs"]:
    """`x @ weight`, or `x @ weight.T`, with the weight rounded to the dtype of `x`. So is the result, or to `dtype`."""
    axes = ((x.ndim - 1,), (int(transposed),)), ((), ())
    return lax.dot_general(x, weight.astype(x.dtype), axes, precision(x), dtype or x.dtype)


def precision(x: Array) -> lax.Precision | None:
    """The matmul precision for `x`. Left alone, a GPU would round float32 operands to 10 bits."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
