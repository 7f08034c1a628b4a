"""The sizes, memory layouts and small in-kernel steps that the scan's kernels share.

A tile's row is a token. For MIMO it is a slot, one rank of one token (`chunks.for_ranks`), so a chunk has fewer tokens.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ...common import patches
from ...common.mosaic import (
    TILE,
    Ref,
    bf16,
    broadcast_per_column,
    f16,
    f32,
    index,
    load,
    load_direct,
    operand_buffer,
    per_column,
    per_row,
    zeros,
)
from ..operands import ScanLayout
from ..tables import CHUNK, CROSS, ELAPSED, SOURCE

HEAD, STATE, ANGLES = 64, 128, 32
HALF = STATE // 2
TURNING, STILL = pl.ds(0, HALF), pl.ds(HALF, HALF)  # Of the channels.
NUDGE = 1e-20  # No bfloat16 number cancels it.
# The rows of the table of document bounds. Two words of bits say which tokens of the chunk come earlier in a token's
# document, and two which come later. The last row says whether that document runs in from the chunk before.
BOUNDS = EARLIER, _, LATER, _, CONTINUES = range(5)
type Bounds = Int[Array, "rows chunks 5 64"]
type Overlap = Float[Array, "rows chunks 64 heads"]


def angle_buffer(*stages: int) -> Any:
    return operand_buffer(*stages, CHUNK, ANGLES, dtype=f16, swizzle=64)


def window_buffer(*stages: int) -> Any:
    """Shared memory for one head's chunk of a caller's array, of any length: the copy engine clips at its end."""
    return plgpu.SMEM((*stages, CHUNK, HEAD), bf16, transforms=(plgpu.SwizzleTransform(128),))


def factor_buffer(*stages: int) -> Any:
    """A `window_buffer` that `wgmma` can read too, by the second of its `patches.views`."""
    return patches.overlay(window_buffer(*stages), operand_buffer(*stages, CHUNK, HEAD))


def window(array: Ref, row: Array, chunk: Array | int, block: Array | int, size: int = CHUNK) -> Ref:
    """A chunk of the `block`-th group of 64 columns. In the projection, z's heads come first and then x's."""
    start = jnp.multiply(chunk, size)  # Traced, since Pallas refuses a constant slice that overhangs.
    return array.at[row, pl.ds(start, size), pl.ds(block * HEAD, HEAD)]


def wide_window(array: Ref, row: Array, chunk: Array | int, block: Array | int) -> Ref:
    """A whole chunk of the `block`-th group of 128 columns, for an `operand_buffer`."""
    return array.at[row, pl.ds(chunk * CHUNK, CHUNK), pl.ds(block * STATE, STATE)]


def parking_place(head: Array | int, heads: int) -> Array | int:
    """The `wide_window` of the projection's gradient where that of a chunk's leaving state waits to be read.

    The gradients of z and x overwrite those columns, head by head, and that of z runs a head ahead. So of an even
    number of heads, the even ones take the columns of z from two heads on, and the odd ones those of x after theirs.
    The last two take those of C and B.
    """
    return (head + 2 + head % 2 * heads) // 2 + (head == heads - 2) * (heads // 2 + 1)


def window_copies(
    array: Ref, row: Array, chunk: Array | int, block: Array | int, target: Ref, rank: int
) -> list[tuple[Ref, Ref]]:
    """The copies that fill a window buffer with a chunk's tokens, once for each rank."""
    size = CHUNK // rank
    source = window(array, row, chunk, block, size)
    return [(source, target.at[pl.ds(start, size)] if rank > 1 else target) for start in range(0, CHUNK, size)]


def vector_set(which: Array | int, head: Array | int, layout: ScanLayout) -> Array | int:
    """The number of the head's normalised B (`KEY`) or C (`QUERY`), among those of all groups."""
    return which if layout.groups == 1 else which * layout.groups + head // (layout.heads // layout.groups)


def shared_vectors(vectors: Ref, row: Array, chunk: Array | int, which: Array | int) -> Ref:
    """A chunk of the vectors with that `vector_set`."""
    return vectors.at[row, chunk, :, pl.ds(which * STATE, STATE)]


def padded(tile: Array, columns: int) -> Array:
    missing = columns - tile.shape[1]
    return jnp.concatenate([tile, zeros(CHUNK, missing)], axis=1) if missing else tile


def per_rank(ref: Ref) -> Array:
    """`per_column`, but if `ref` has a row for each rank, a slot takes that of its own."""
    return per_column(ref) if len(ref.shape) == 1 else patches.per_warp(ref)


def own_token(part: Array) -> Array:
    """Takes a tile's columns of one rank, and zeroes all but that of each row's own token."""
    size = part.shape[1]
    return jnp.where(index(0, (CHUNK, size)) & (size - 1) == index(1, (CHUNK, size)), part, 0.0)


def cross_scores(scalars: Ref, side: Array | int, rank: int) -> Array:
    """The weighted scores between the slots of one token, which `pair_weights` leaves at zero."""
    parts = [own_token(per_row(scalars.at[CROSS + side * rank + r], CHUNK // rank)) for r in range(rank)]
    return jnp.concatenate(parts, axis=1)


def load_mask(bounds: Ref, which: Array | int) -> list[Array]:
    """The `EARLIER` or `LATER` bits, shifted so that `masked` tests them against constants."""
    lane = index(1, (CHUNK, 8))
    return [per_row(bounds.at[which + word], 8) >> lane for word in range(2)]


def masked(mask: list[Array], tile: Array) -> Array:
    """Zeroes the tile outside the mask."""
    parts = [jnp.where(mask[i // 32] & (1 << i % 32) != 0, tile[:, i : i + 8], 0.0) for i in range(0, CHUNK, 8)]
    return jnp.concatenate(parts, axis=1)


def mask_matrix(mask: list[Array], dtype: DTypeLike) -> Array:
    return masked(mask, zeros(CHUNK, CHUNK) + 1).astype(dtype)


def pair_weights(scalars: Ref, mask: list[Array], *, transposed: bool = False) -> Array:
    """What the row's token reads of the column's, apart from the product of query and key."""
    if transposed:
        return masked(mask, jnp.exp2(per_column(scalars.at[ELAPSED]) - per_row(scalars.at[SOURCE], CHUNK)))
    return masked(mask, jnp.exp2(per_row(scalars.at[ELAPSED], CHUNK) - per_column(scalars.at[SOURCE])))


def gate(z: Array) -> tuple[Array, Array]:
    """silu(z), and its derivative over itself. z is nudged off zero, where that ratio is infinite."""
    half = z * 0.5 + NUDGE
    tanh = jnp.tanh(half)
    return half + half * tanh, 0.5 * (patches.reciprocal(half) - tanh) + 0.5


def in_pieces(function: Callable[[Array], list[Array]], tile: Array) -> list[Array]:
    """An elementwise function of a widened tile, 16 columns at a time, so that it needs few registers."""
    pieces = [function(patches.widen(tile[:, start : start + 16])) for start in range(0, tile.shape[1], 16)]
    return [jnp.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True)]


def halves(pairs: Array) -> tuple[Array, Array]:
    """The real and imaginary parts of the rotating channels."""
    return pairs[:, :ANGLES], pairs[:, ANGLES : 2 * ANGLES]


def rotate(pairs: Array, cos: Array, sin: Array) -> Array:
    real, imaginary = halves(pairs)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=1)


def angle_gradient(vectors: Array, d_vectors: Array) -> Array:
    """The gradient of the angle by which `vectors` were turned."""
    (real, imaginary), (d_real, d_imaginary) = halves(vectors), halves(d_vectors)
    return d_imaginary * real - d_real * imaginary


def head_vectors(shared: Ref, bias: Ref, cos: Array, sin: Array) -> Array:
    """One head's keys or queries in bf16, from the vectors that its group shares."""
    vectors = load(shared) + per_rank(bias)
    return jnp.concatenate([rotate(vectors, cos, sin), vectors[:, 2 * ANGLES :]], axis=1)


def cos_sin(radians: Array, dtype: DTypeLike = bf16) -> tuple[Array, Array]:
    radians = radians.astype(f32)
    return jnp.cos(radians).astype(dtype), jnp.sin(radians).astype(dtype)


def load_turn(turns: Ref, *, backwards: bool) -> tuple[Array, Array]:
    """What `turn_state` takes to move a state to the next chunk's angles, or a gradient from them."""
    return cos_sin(load_direct(turns, TILE.reduce(0)) * (math.tau if backwards else -math.tau), f32)


def turn_state(state: Array, turn: tuple[Array, Array]) -> Array:
    return jnp.concatenate([rotate(state, *map(broadcast_per_column, turn)), state[:, HALF:]], axis=1)


def split_precision(values: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Two 16-bit tiles whose sum has twice the precision of one."""
    high = values.astype(dtype)
    return high, (values - (patches.widen(high) if dtype == bf16 else high.astype(f32))).astype(dtype)
