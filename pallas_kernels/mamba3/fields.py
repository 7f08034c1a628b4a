"""Takes the small fields out of the projection, and leaves z and x where they are."""

import jax
from jaxtyping import Array, Float

from .operands import Projection, ScanLayout


def split_fields(
    projection: Projection, layout: ScanLayout, *, in_place: bool
) -> tuple[Projection, Float[Array, "rows length vectors"], Float[Array, "rows length rest"]]:
    """Returns the projection to give a backend, the columns of B and C, and those after them.

    The kernels leave those columns of their gradient unwritten. With `in_place`, the other two gradients are written
    there, where plain slicing would add up arrays of the projection's size. Two writes are faster than one of both.
    """
    start, middle = layout.columns["B"].start, layout.columns["C"].stop
    take = _take_in_place if in_place else _take
    projection, vectors = take(projection, start, middle)
    projection, rest = take(projection, middle, projection.shape[-1])
    return projection, vectors, rest


def _take(projection: Array, start: int, stop: int) -> tuple[Array, Array]:
    return projection, projection[..., start:stop]


def _put_back(start: int, stop: int, _: None, gradients: tuple[Array, Array]) -> tuple[Array]:
    return (jax.lax.dynamic_update_slice_in_dim(gradients[0], gradients[1], start, axis=2),)


_take_in_place = jax.custom_vjp(_take, nondiff_argnums=(1, 2))
_take_in_place.defvjp(lambda *operands: (_take(*operands), None), _put_back)
