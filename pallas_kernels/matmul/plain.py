"""The matmul of activations with a weight, and of its gradients. It alone picks their precision and their kernel."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.matmul.fp8.linear import project
from pallas_kernels.matmul.fp8.scaled import Normed, checked


def matmul(
    x: Float[Array, "*tokens inputs"],
    weight: Array,
    *,
    transposed: bool = False,
    dtype: DTypeLike | None = None,
    fp8: Normed | None = None,
) -> Float[Array, "*tokens outputs"]:
    """`x @ weight`, or `x @ weight.T`, with the weight rounded to the dtype of `x`. So is the result, or to `dtype`.

    With `fp8`, which names the norm that made `x`, both factors are rounded to 8 bits, and the result to bfloat16
    whatever the `dtype`. The gradients' factors are not.
    """
    if fp8 is not None:
        matrix = (weight.T if transposed else weight).astype(x.dtype)
        y: Array = project(x.reshape(-1, x.shape[-1]), matrix, checked(fp8, x))
        return y.reshape(*x.shape[:-1], matrix.shape[1]).astype(dtype or x.dtype)
    axes = ((x.ndim - 1,), (int(transposed),)), ((), ())
    return lax.dot_general(x, weight.astype(x.dtype), axes, precision(x), dtype or x.dtype)


def precision(x: Array) -> lax.Precision | None:
    """The matmul precision for `x`. Left alone, a GPU would round float32 operands to 10 bits."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
