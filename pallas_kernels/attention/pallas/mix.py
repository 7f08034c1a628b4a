"""Pads the projection to whole tiles, and gives the kernels their derivative."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.attention import rotary
from pallas_kernels.attention.pallas import kernels
from pallas_kernels.attention.pallas.operands import TILE, Sizes, Tables
from pallas_kernels.attention.pallas.rotation import rotate_in_place
from pallas_kernels.backends import hopper_obstacle
from pallas_kernels.common.in_place import from_refs, to_refs
from pallas_kernels.common.reshaping import reshape

LARGEST_HEAD = 128


def obstacle(size: int, dtype: DTypeLike) -> str | None:
    """What stops the kernels from taking such heads on the default device, or None."""
    if found := hopper_obstacle():
        return found
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"needs bfloat16, not {jnp.dtype(dtype)}"
    return None if size <= LARGEST_HEAD else f"needs a head size up to {LARGEST_HEAD}, not {size}"


def mix(
    projection: Float[Array, "rows length 3*width"], positions: Int[Array, "rows length"], heads: int, window: int
) -> Float[Array, "rows length width"]:
    """As `xla.mix`."""
    rows, length, columns = projection.shape
    size = columns // (3 * heads)
    sizes = Sizes(rows, -(-length // TILE), heads, size + -size % TILE, size**-0.5)
    # Each half of a head is padded by itself, so that the channels that turn together stay half a head apart.
    projection = _resize_halves(projection, size // 2, sizes.size // 2)
    rates = _resize_halves(jnp.asarray(rotary.rates(size)), size // 2, sizes.size // 2)
    padding = (0, 0), (0, -length % TILE)
    tables = Tables.of(jnp.pad(positions, padding).reshape(rows, -1, TILE), rates, window)
    mixed = _kernels(sizes, tables, jnp.pad(projection, (*padding, (0, 0))))
    return _resize_halves(mixed[:, :length], sizes.size // 2, size // 2)


def _resize_halves(array: Array, old: int, new: int) -> Array:
    """Pads with zeros, or cuts, each run of `old` columns to `new`."""
    if old == new:
        return array
    runs = reshape(array, *array.shape[:-1], -1, old)[..., :new]
    return reshape(jnp.pad(runs, [(0, 0)] * array.ndim + [(0, max(new - old, 0))]), *array.shape[:-1], -1)


type Residuals = tuple[Tables, Array, Array, Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernels(sizes: Sizes, tables: Tables, projection: Array) -> Array:
    return _forward(sizes, tables, projection)[0]


def _forward(sizes: Sizes, tables: Tables, projection: Array) -> tuple[Array, Residuals]:
    @jax.custom_batching.sequential_vmap  # Pallas cannot map a kernel that updates an array in place.
    def run(tables: Tables, projection: Array) -> tuple[Array, Array, Array]:
        refs = to_refs([projection])
        rotate_in_place(sizes, tables, *refs)
        (rotated,) = from_refs(refs)
        return rotated, *kernels.forward(sizes, tables, rotated)

    rotated, mixed, log_totals = run(tables, projection)
    return mixed, (tables, rotated, mixed, log_totals)


def _backward(sizes: Sizes, residuals: Residuals, d_mixed: Array) -> tuple[None, Array]:
    @jax.custom_batching.sequential_vmap
    def run(tables: Tables, rotated: Array, mixed: Array, log_totals: Array, d_mixed: Array) -> Array:
        d_projection, fields = kernels.query_gradients(sizes, tables, rotated, d_mixed, mixed, log_totals)
        refs = to_refs([d_projection])
        kernels.key_gradients(sizes, tables, rotated, d_mixed, fields, *refs)
        return from_refs(refs)[0]

    return None, run(*residuals, d_mixed)


_kernels.defvjp(_forward, _backward)
