"""Matrices in 8 bits, and their products.

A matrix has one unit, a power of two that follows from a bound on its values. So nothing is carried between steps, and
a value rounds the same way whatever else is in the batch, unless it is too small for the format.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.common.mosaic import bf16, f32

FINE, WIDE = jnp.float8_e4m3fn, jnp.float8_e5m2  # Four significant bits over a range of 2^15, or three over 2^30.
MOST: dict[DTypeLike, float] = {FINE: 448.0, WIDE: 57_344.0}
LEAST_UNIT = 2.0**-60  # A matrix of zeros needs a unit too, and the product of two must not underflow.


class Scaled(NamedTuple):
    """Stands for `values * unit`."""

    values: Float[Array, "rows columns"]
    unit: Float[Array, ""]

    @property
    def T(self) -> Self:
        return self._replace(values=self.values.T)

    def widened(self, dtype: DTypeLike = f32) -> Float[Array, "rows columns"]:
        return self.values.astype(dtype) * self.unit.astype(dtype)


class Normed(NamedTuple):
    """Says that a matmul's input is `rms_norm(_, scale)`, which bounds it without a pass over it."""

    scale: Float[Array, " width"]
    values: Float[Array, "*tokens width"] | None = None
    """The input over `unit` in the fine format, if the norm has stored that too."""

    @property
    def unit(self) -> Float[Array, ""]:
        return unit_for(math.sqrt(len(self.scale)) * largest(self.scale))


def checked(normed: Normed, x: Array) -> Normed:
    """`normed` as a constant, if it can describe `x`."""
    if not isinstance(normed, Normed):
        raise ValueError(f"fp8 must be Normed(scale), with the scale of the norm that made x, not {normed!r}")
    if normed.scale.shape != x.shape[-1:]:
        raise ValueError(f"the norm's scale must have shape {x.shape[-1:]}, but has {normed.scale.shape}")
    if x.dtype != bf16:
        raise ValueError(f"FP8 matmuls take bfloat16 activations, not {x.dtype}")
    return normed._replace(scale=lax.stop_gradient(normed.scale))


def unit_for(bound: Float[Array, ""], dtype: DTypeLike = FINE) -> Float[Array, ""]:
    """The least power of two in which `dtype` reaches beyond `bound`. It is NaN if the bound is not finite."""
    least = jnp.maximum(lax.stop_gradient(bound).astype(f32) / MOST[dtype], LEAST_UNIT)
    above = lax.bitcast_convert_type((lax.bitcast_convert_type(least, jnp.int32) | 0x7FFFFF) + 1, f32)
    return jnp.where(jnp.isfinite(least), above, jnp.nan)


def largest(x: Array) -> Float[Array, ""]:
    return jnp.max(jnp.abs(x)).astype(f32)


def longest_row(x: Float[Array, "rows columns"]) -> Float[Array, ""]:
    return jnp.sqrt(jnp.square(x.astype(f32)).sum(axis=1).max())


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """Rounds as the hardware does, which stops at the format's largest value."""
    return jnp.clip(x, -MOST[dtype], MOST[dtype]).astype(dtype)


def rounded(x: Float[Array, "rows columns"], unit: Array | None = None, dtype: DTypeLike = FINE) -> Scaled:
    """By default, in the unit that suits its largest value."""
    unit = unit_for(largest(x), dtype) if unit is None else unit
    # Without the barrier, XLA may drop a conversion that a later one seems to undo.
    return Scaled(jax.lax.optimization_barrier(narrow(x.astype(f32) * (1 / unit), dtype)), unit)


def product(left: Scaled, right: Scaled, dtype: DTypeLike = bf16, *, long: bool = False) -> Array:
    """`left @ right.T`. XLA knows this form, and gives cuBLASLt the 8-bit values and their units.

    The tensor cores keep about 14 bits of an FP8 sum. A `long` one is moved into float32 as it goes, which is slower.
    """
    precision = lax.Precision.HIGHEST if long else None
    return lax.dot_general(left.widened(dtype), right.widened(dtype), (((1,), (1,)), ((), ())), precision)
