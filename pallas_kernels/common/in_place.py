"""Turns arrays into refs that a kernel updates in place, and back.

In a loop, XLA fuses the slicing of the inputs and the stacking of the outputs into a kernel's call, and then loses
track of which result is which operand (jax 0.11.2). Two equal operands, such as an empty state's zeros, share one
buffer, and a stacked result lacks its operand's old values. A barrier on each side keeps these arrays out of that.
"""

from collections.abc import Sequence
from typing import Any

import jax


def to_refs(arrays: Sequence[jax.Array]) -> list[Any]:
    return [jax.new_ref(array) for array in jax.lax.optimization_barrier(tuple(arrays))]


def from_refs(refs: Sequence[Any]) -> list[jax.Array]:
    """The refs' last values."""
    arrays: list[jax.Array] = jax.lax.optimization_barrier([jax.freeze(ref) for ref in refs])
    return arrays
