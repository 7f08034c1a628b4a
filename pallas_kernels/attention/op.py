"""Attention's public function, and its choice of backend."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from pallas_kernels.attention import pallas, xla
from pallas_kernels.backends import Backend, Choice, choose
from pallas_kernels.common import sight


def choose_backend(*, size: int, dtype: DTypeLike, backend: Backend = "auto") -> Choice:
    """The backend that `attention` runs for heads of this size and dtype, and why."""
    return choose("attention", backend, {"pallas": pallas.obstacle(size, dtype), "xla": None})


def attention(
    projection: Float[Array, "rows length 3*width"],
    starts: Bool[Array, "rows length"] | None = None,
    *,
    heads: int,
    window: int,
    backend: Backend = "auto",
) -> Float[Array, "rows length width"]:
    """Each position's mean of the values that it sees, weighted by the softmax of `query . key / sqrt(size)`.

    Position t sees each s of its document with `0 <= t - s < window`. Queries and keys are first turned by their
    position in the document. Scores and sums are float32, and the weights are rounded to the projection's dtype.

    Args:
        projection: All heads' queries, then their keys, then their values. A head's size is even.
        starts: True at the first token of each packed document.
        heads: How many heads share the width.
        window: How many tokens a position sees, itself included.
        backend: A named backend runs or raises `UnsupportedError`. `choose_backend` tells what `auto` picks.
    """
    _check(projection, starts, heads, window)
    rows, length, columns = projection.shape
    name = choose_backend(size=columns // (3 * heads), dtype=projection.dtype, backend=backend).name
    if not projection.size:
        return jnp.zeros((rows, length, columns // 3), projection.dtype)
    positions = sight.reaches(starts, (rows, length), length)
    mix = pallas.mix if name == "pallas" else xla.mix
    return mix(projection, positions, heads, min(window, length))


def _check(projection: Array, starts: Array | None, heads: int, window: int) -> None:
    def refuse(name: str, expected: str, array: Array) -> ValueError:
        return ValueError(f"{name} must be {expected}, not {array.dtype}{list(array.shape)}")

    for name, number in (("heads", heads), ("window", window)):
        if number < 1:
            raise ValueError(f"{name} must be at least 1, not {number}")
    if projection.ndim != 3 or not jnp.issubdtype(projection.dtype, jnp.floating) or projection.shape[2] % (6 * heads):
        raise refuse("projection", f"floats of [rows, length, 3 * {heads} heads * an even size]", projection)
    if starts is not None and (starts.shape, starts.dtype.name) != (projection.shape[:2], "bool"):
        raise refuse("starts", f"bool{list(projection.shape[:2])}", starts)
