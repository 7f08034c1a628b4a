"""A projection of normed activations, in FP8 on the way forward.

Its gradient arrives in bfloat16, and rounding and transposing that would cost what the two matmuls would save.
"""

import jax
from jaxtyping import Array, Float

from pallas_kernels.matmul.fp8.scaled import Normed, Scaled, product, rounded


@jax.custom_vjp
def project(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "inputs outputs"], normed: Normed
) -> Float[Array, "tokens outputs"]:
    left = rounded(x, normed.unit) if normed.values is None else Scaled(normed.values.reshape(x.shape), normed.unit)
    return product(left, rounded(weight.T), x.dtype)


def _backward(saved: tuple[Array, Array], d_y: Array) -> tuple[Array, Array, None]:
    x, weight = saved
    return d_y @ weight.T, x.T @ d_y, None


project.defvjp(lambda x, weight, normed: (project(x, weight, normed), (x, weight)), _backward)
