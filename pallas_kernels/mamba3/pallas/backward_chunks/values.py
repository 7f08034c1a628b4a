"""The warpgroup that makes the keys and queries, and weighs the pairs of tokens.

 Its tiles have a row for each key and a column for each query.

    d_scores = (x d_out^T) W
    d_x      = write (keys d_leaving^T) + ((keys queries^T) W) d_out + skip d_out

A pair's gradient is summed both ways from the same number, so the pairs that lie wholly after a token cancel exactly
in the gradient of its decay.
"""

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ....common import mosaic, patches
from ....common.mosaic import Sum, bf16, f16
from ...gate import is_plain
from ...tables import CHUNK, SKIP, WRITE
from ...terms import KEY, QUERY
from .. import tiles
from ..tiles import HEAD
from .block import PAIRS, ROW_SUMS, SIDES, Block


def run(block: Block) -> None:
    inputs, smem, layout = block.inputs, block.smem, block.layout
    for side in SIDES:
        mosaic.fetch(smem["shared_loaded"], (block.shared(inputs.tables.vectors, side), smem["shared"].at[side]))
    later = inputs.bounds.at[block.row, block.chunk, tiles.LATER : tiles.CONTINUES]
    mosaic.fetch(smem["shared_loaded"], (later, smem["later"]))  # In registers, the mask would make others spill.
    earlier = tiles.load_mask(inputs.angle_bounds.at[block.row, block.chunk], tiles.EARLIER)
    smem["earlier"][...] = tiles.mask_matrix(earlier, bf16)
    smem["speed"][...] = mosaic.load_direct(inputs.tables.speed.at[block.row, block.chunk]).astype(f16)
    plgpu.barrier_wait(smem["shared_loaded"])

    @pl.loop(0, block.heads)
    def _(index: Array) -> None:
        scalars, size = block.staged("scalars", index), CHUNK // layout.rank
        x, d_out = (block.staged("values", index).at[side] for side in SIDES)
        keys, queries = (smem["vectors"].at[side] for side in SIDES)
        plgpu.barrier_wait(block.staged("prepared", index))
        turn, bias = tiles.cos_sin(mosaic.load(block.staged("radians", index))), block.staged("bias", index)
        made = [tiles.head_vectors(mosaic.pinned(smem["shared"]).at[side], bias.at[side], *turn) for side in SIDES]
        pl.when(index > 0)(lambda: plgpu.barrier_wait(smem["done"]))
        for side in SIDES:
            mosaic.pinned(smem["vectors"])[side] = made[side]
        d_scores, weights = mosaic.multiply(
            Sum([(x, mosaic.transposed(d_out))]),
            meanwhile=lambda: tiles.pair_weights(scalars, tiles.load_mask(smem["later"], 0), transposed=True),
        )
        for rank in range(layout.rank if layout.rank > 1 else 0):
            d_cross = tiles.own_token(d_scores[:, rank * size : (rank + 1) * size])
            block.store_sums(len(ROW_SUMS) + rank, index, d_cross.sum(axis=1))
        d_scores = (d_scores * weights).astype(bf16)
        mosaic.pinned(smem["d_scores"])[...] = d_scores
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem["made"])

        scores, _ = mosaic.multiply(Sum([(keys, mosaic.transposed(queries))]))
        weighted = scores * weights
        if layout.rank > 1:
            weighted += tiles.cross_scores(scalars, KEY, layout.rank)
        weighted, pairs = lax.optimization_barrier((weighted.astype(bf16), scores * patches.widen(d_scores)))

        def sum_pairs() -> Array:
            patches.store_warp_sums(smem["pair_sums"], pairs)
            return pairs.sum(axis=1)

        plgpu.barrier_wait(smem["states_loaded"])
        d_x, by_key = mosaic.multiply(Sum([(keys, mosaic.transposed(smem["states"].at[KEY]))]), meanwhile=sum_pairs)
        d_x *= mosaic.per_row(scalars.at[WRITE], HEAD)
        d_x += mosaic.load_wide(d_out) * mosaic.per_row(scalars.at[SKIP], HEAD)
        d_x, _ = mosaic.multiply(Sum([(weighted, d_out)], d_x))
        plgpu.barrier_arrive(smem["done"])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        mosaic.pinned(smem["d_x"])[...] = d_x.astype(bf16)
        plgpu.commit_smem()
        after_z = layout.heads if is_plain(layout) else 0
        plgpu.copy_smem_to_gmem(smem["d_x"], block.window(block.outputs.d_projection, after_z + index))
        by_warp = [mosaic.load_direct(smem["pair_sums"].at[i], mosaic.TILE.reduce(1)) for i in range(patches.WARPS)]
        block.store_sums(PAIRS + QUERY, index, sum(by_warp[1:], by_warp[0]))
        block.store_sums(PAIRS + KEY, index, by_key)

    plgpu.barrier_wait(smem["done"])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
