"""The sizes, memory layouts and small in-kernel steps that the kernels share.

Every kernel works on 64-row tiles held in the register layout of Hopper's `wgmma`, one warpgroup per tile. A row is a
token. For MIMO it is a slot, one rank of one token (`chunks.for_ranks`), and a chunk has fewer tokens.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm, vector

from ..operands import ScanLayout

type Ref = Any  # Pallas has no public type that covers both a reference and a view of one.

CHUNK, HEAD, STATE, ANGLES = 64, 64, 128, 32
WARPS = 4  # In a warpgroup.
# The rows of the table of per-token scalars. A pair s < t weighs exp2(ELAPSED[t] - SOURCE[s]).
SCALARS = ELAPSED, SOURCE, READ, WRITE, SKIP, DT = range(6)
# MIMO adds a row for each side and rank: the factor between a slot on that side and that rank of its own token.
CROSS = len(SCALARS)
# The rows of the table of document bounds. Two words of bits say which tokens of the chunk come earlier in a token's
# document, and two which come later. The last row says whether that document runs in from the chunk before.
BOUNDS = EARLIER, _, LATER, _, CONTINUES = range(5)

bf16, f16, f32 = jnp.bfloat16, jnp.float16, jnp.float32
TILE = plgpu.Layout.WGMMA

# Pallas would put a barrier on both sides of every store. The kernels place their own: `commit_smem` is one.
COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
)
# For the activations, whose errors would add up along a row. The scratch is for sums over a tile's rows.
PRECISE_PARAMS = dataclasses.replace(COMPILER_PARAMS, approx_math=False, reduction_scratch_bytes=2048)


def operand_buffer(*shape: int, dtype: DTypeLike = bf16, swizzle: int = 128) -> Any:
    """Shared memory that `wgmma` can read. Copies to and from it need global rows in multiples of 8."""
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def only_if(needed: bool, scratch: Any) -> Any:
    """The scratch, or None, which a kernel is given in its place."""
    return scratch if needed else None


def angle_buffer() -> Any:
    return operand_buffer(CHUNK, ANGLES, dtype=f16, swizzle=64)


def window_buffer(*stages: int) -> Any:
    """Shared memory for one head's chunk of a caller's array, of any length: the copy engine clips at its end."""
    return plgpu.SMEM((*stages, CHUNK, HEAD), bf16, transforms=(plgpu.SwizzleTransform(128),))


def window(array: Ref, row: Array, chunk: Array | int, block: Array | int, size: int = CHUNK) -> Ref:
    """A chunk of the `block`-th group of 64 columns. In the projection, z's heads come first and then x's."""
    start = jnp.multiply(chunk, size)  # Traced, since Pallas refuses a constant slice that overhangs.
    return array.at[row, pl.ds(start, size), pl.ds(block * HEAD, HEAD)]


def wide_window(array: Ref, row: Array, chunk: Array | int, block: Array | int) -> Ref:
    """A whole chunk of the `block`-th group of 128 columns, for an `operand_buffer`."""
    return array.at[row, pl.ds(chunk * CHUNK, CHUNK), pl.ds(block * STATE, STATE)]


def parking_place(head: Array | int, heads: int) -> Array | int:
    """The `wide_window` of the projection's gradient where that of a chunk's leaving state waits to be read.

    The gradients of z and x overwrite those columns, head by head. So of an even number of heads, each takes columns
    that no earlier head writes: the even ones those of z from their own on, and the odd ones those of x after theirs.
    The last head's are the columns of B.
    """
    return (head + 1 + head % 2 * heads) // 2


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


def fetch(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    """Starts copies from global to shared memory. Each arrives once at the barrier."""
    for source, target in copies:
        plgpu.copy_gmem_to_smem(source, target, barrier)


def load(ref: Ref) -> Array:
    return plgpu.load(ref, layout=TILE)


def load_direct(ref: Ref) -> Array:
    """Loads a tile from global memory without the copy engine, for what a block reads only once."""
    return plgpu.load(ref, layout=TILE, optimized=False)


def load_transposed(ref: Ref) -> Array:
    """`load_direct`, from an array that holds the tile's columns as its rows."""
    return plgpu.layout_cast(plgpu.load(transposed(ref), layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False), TILE)


def store_transposed(ref: Ref, tile: Array) -> None:
    transposed(ref)[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)


def zeros(rows: int, columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), f32), TILE)


def padded(tile: Array, columns: int) -> Array:
    missing = columns - tile.shape[1]
    return jnp.concatenate([tile, zeros(CHUNK, missing)], axis=1) if missing else tile


def across(vector: Array, columns: int) -> Array:
    """A tile whose row i is filled with vector[i]."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (len(vector), columns), (0,)), TILE)


def down(vector: Array) -> Array:
    """A tile whose column i is filled with vector[i]."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (CHUNK, len(vector)), (1,)), TILE)


def per_row(ref: Ref, columns: int, dtype: DTypeLike | None = None) -> Array:
    """`across`, from memory."""
    return across(plgpu.load(ref, layout=TILE.reduce(1), optimized=False), columns).astype(dtype or ref.dtype)


def per_column(ref: Ref) -> Array:
    """`down`, from memory."""
    return down(plgpu.load(ref, layout=TILE.reduce(0), optimized=False))


def per_rank(ref: Ref) -> Array:
    """`per_column`, but if `ref` has a row for each rank, a slot takes that of its own."""
    return per_column(ref) if len(ref.shape) == 1 else per_warp(ref)


def per_warp(ref: Ref) -> Array:
    """A tile of `ref`'s 2 or 4 rows, each repeated. A warp holds 16 adjacent rows of a tile, so it needs just one.

    Pallas cannot index by the warp. Loading every row and selecting makes the forward kernel half as long again.
    """
    rows, columns = ref.shape
    result = plgpu.ShapeDtypeStruct((CHUNK, columns), ref.dtype, layout=TILE)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def load_row(_: Any, table: Any) -> mgpu.FragmentedArray:
        warp = mgpu.utils.warp_idx(sync=False)
        row = arith.divui(arith.remui(warp, mgpu.c(WARPS, warp.type)), mgpu.c(WARPS // rows, warp.type))
        values = mgpu.memref_slice(table, arith.index_castui(ir.IndexType.get(), row))
        loaded = mgpu.FragmentedArray.load_untiled(values, layout=mgpu.WGMMA_COL_LAYOUT, optimized=False)
        return loaded.broadcast_in_dim(result.shape, (1,), mgpu.WGMMA_LAYOUT)

    return load_row(ref)


def index(axis: int, shape: tuple[int, int]) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)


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


def pair_weights(scalars: Ref, mask: list[Array], *, transposed: Array | bool = False) -> Array:
    """What the row's token reads of the column's, apart from the product of query and key."""
    sign = jnp.where(transposed, -1.0, 1.0).astype(f32)
    rows = per_row(scalars.at[jnp.where(transposed, SOURCE, ELAPSED)], CHUNK)
    columns = per_column(scalars.at[jnp.where(transposed, ELAPSED, SOURCE)])
    return masked(mask, jnp.exp2(sign * rows - sign * columns))


def widen(tile: Array) -> Array:
    """bfloat16 to float32, in two instructions a pair where `astype` takes three."""

    @plgpu.inline_mgpu(arg_types=(TILE,), return_type=plgpu.ShapeDtypeStruct(tile.shape, np.dtype(f32), layout=TILE))
    def unpack(_: Any, packed: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        word, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.F32Type.get())
        registers = np.empty_like(packed.registers)
        for i, register in np.ndenumerate(packed.registers):
            bits = mgpu.utils.bitcast(register, word)
            parts = [
                llvm.inline_asm(pair.element_type, [bits], ptx, "=f,r")
                for ptx in ("shl.b32 $0, $1, 16;", "and.b32 $0, $1, 0xffff0000;")
            ]
            registers[i] = vector.from_elements(pair, parts)
        return mgpu.FragmentedArray(_registers=registers, _layout=packed.layout, _is_signed=None)

    return unpack(tile)


def load_wide(ref: Ref) -> Array:
    return widen(load(ref))


def halves(pairs: Array) -> tuple[Array, Array]:
    """The real and imaginary parts of the rotating channels."""
    return pairs[:, :ANGLES], pairs[:, ANGLES : 2 * ANGLES]


def turn(pairs: Array, cos: Array, sin: Array) -> Array:
    real, imaginary = halves(pairs)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=1)


def head_vectors(shared: Ref, bias: Ref, cos: Array, sin: Array) -> Array:
    """One head's keys or queries in bf16, from the vectors that its group shares."""
    vectors = load(shared) + per_rank(bias)
    return jnp.concatenate([turn(vectors, cos, sin), vectors[:, 2 * ANGLES :]], axis=1)


def cos_sin(angles: Array) -> tuple[Array, Array]:
    angles = angles.astype(f32)
    return jnp.cos(angles).astype(bf16), jnp.sin(angles).astype(bf16)


def silu(z: Array) -> Array:
    """By way of tanh, which is one hardware instruction where a sigmoid is two."""
    half = z * 0.5
    return half + half * jnp.tanh(half)


def split_precision(values: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Two 16-bit tiles whose sum has twice the precision of one."""
    high = values.astype(dtype)
    return high, (values - (widen(high) if dtype == bf16 else high.astype(f32))).astype(dtype)


class Sum(NamedTuple):
    """`start` plus matrix products. A left factor is in registers or shared memory, a right one in shared memory."""

    products: Sequence[tuple[Array | Ref, Ref]]
    start: Array | None = None


def multiply(*sums: Sum, meanwhile: Callable[[], Any] = lambda: None) -> tuple[Any, ...]:
    """Evaluates sums on the tensor cores while `meanwhile` runs. Returns them in float32, then its result."""

    def run(*accumulators: Ref) -> tuple[Any, ...]:
        for accumulator, (_, start) in zip(accumulators, sums, strict=True):
            if start is not None:
                accumulator[...] = start
        for accumulator, (products, _) in zip(accumulators, sums, strict=True):
            for left, right in products:
                plgpu.wgmma(accumulator, left if isinstance(left, Array) else pinned(left), pinned(right))
        # The barrier keeps LLVM from moving this work down past the wait.
        result = jax.tree.map(lax.optimization_barrier, meanwhile())
        return (*(accumulator[...] for accumulator in accumulators), result)

    shapes = [(products[0][0].shape[0], products[0][1].shape[1]) for products, _ in sums]
    return tuple(pl.run_scoped(run, *(plgpu.WGMMAAccumulatorRef(shape, f32) for shape in shapes)))


def pinned(ref: Ref) -> Ref:
    """The same buffer, at an address that LLVM cannot prove constant.

    Otherwise it hoists an address out of the loop for every load and a descriptor for every `wgmma`, and they spill.
    """
    return ref.at[pl.ds(lax.optimization_barrier(jnp.int32(0)) * CHUNK, ref.shape[0])]


def transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))
