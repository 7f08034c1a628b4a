"""Reshapes that XLA's GPU compiler cannot get wrong.

XLA hands some fusions, such as those around a norm, to Triton, and pads each axis of their tiles to a power of two. It
then reshapes the padded tile (jax 0.11.2). Two groups of three heads become [2, 4] and then [8], where the second group
begins one place late. Nothing fuses across a barrier, so a reshape between two of them is never tiled.
"""

import itertools
import operator

import jax
from jax import Array


def reshape(array: Array, *shape: int) -> Array:
    """`array.reshape`, kept out of fusions if it joins or splits axes of which an inner one would be padded."""
    plain = array.reshape(shape)
    if not array.size:
        return plain
    old, new = (set(itertools.accumulate(a.shape[::-1], operator.mul, initial=1)) for a in (array, plain))
    inner = [stride // max(kept for kept in old & new if kept < stride) for stride in old ^ new]
    fenced = fence(array, *inner)
    return plain if fenced is array else fence(fenced.reshape(shape), *inner)


def fence(array: Array, *sizes: int) -> Array:
    """Ends every fusion at this array and at its gradient, unless all the sizes are powers of two."""
    return array if all(size.bit_count() == 1 for size in sizes) else jax.lax.optimization_barrier(array)
