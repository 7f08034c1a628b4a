"""The two warpgroups that give the gradients of the keys and of the queries. Both run one copy of this code:

    side     own vectors   values   state        scale   pairs
    key      k             x        d_leaving    write   d_scores
    query    q             d_out    entering     read    d_scores^T

    d_vectors = scale (values state) + pairs other_vectors

A token's angle step turns the pairs that it lies between. Its gradient is summed from exactly those pairs, or from
terms that cancel exactly, and never carried along the row, so its error does not grow with the length.
"""

import itertools

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ....common import mosaic, patches
from ....common.mosaic import Ref, Sum, bf16, f32
from ...tables import CHUNK, DT, READ, WRITE
from ...terms import KEY, QUERY
from .. import tiles
from ..tiles import ANGLES, HALF, STILL, TURNING
from .block import SCALE, STEP, Block


def run(block: Block, side: Array) -> None:
    smem, is_key = block.smem, side == KEY

    def own(name: str) -> Ref:
        return mosaic.pinned(smem[name]).at[side]

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turning_sum, still_sum, d_speed = carry
        scalars, radians = block.staged("scalars", index), block.staged("radians", index)

        # The channels are taken half at a time: with more accumulators at once, the sums over heads would spill.
        def read_state(half: pl.Slice) -> Array:
            values = block.staged("values", index).at[side]
            d_read: Array = mosaic.multiply(Sum([(values, smem["states"].at[side, :, half])]))[0]
            return d_read

        def scaled(half: pl.Slice, d_read: Array) -> tuple[Array, Array, Array]:
            """That half's gradient by the state, minus what that gives the angles, and what it gives the scale."""
            vectors = mosaic.load_wide(own("vectors").at[:, half])
            d_scale = mosaic.narrowed(vectors * d_read)
            d_read *= mosaic.per_row(scalars.at[jnp.where(is_key, WRITE, READ)], HALF)
            return d_read, tiles.angle_gradient(d_read, vectors), d_scale

        def add_pairs(half: pl.Slice, start: Array) -> Array:
            def by(d_scores: Ref) -> Array:
                total: Array = mosaic.multiply(Sum([(d_scores, smem["vectors"].at[1 - side, :, half])], start))[0]
                return total

            total: Array = lax.cond(
                is_key, lambda: by(smem["d_scores"]), lambda: by(smem["d_scores"].transpose((1, 0)))
            )
            return total

        plgpu.barrier_arrive(smem["made"])
        plgpu.barrier_wait(block.staged("prepared", index))
        plgpu.barrier_wait(smem["states_loaded"])
        d_still = read_state(STILL)
        plgpu.barrier_wait(smem["made"])
        d_still, _, d_scale = scaled(STILL, d_still)
        d_still = add_pairs(STILL, d_still)
        patches.store_warp_sums(smem["bias_sums"].at[side, :, STILL], d_still)
        still_sum = lax.optimization_barrier(still_sum + d_still)

        d_turning, leaving, more = scaled(TURNING, read_state(TURNING))
        leaving, d_scale = lax.optimization_barrier((leaving, (d_scale + more).sum(axis=1)))

        def pairs_leaving() -> Array:
            """These end after the chunk, so a token's angle step turns those that begin before it, not after."""
            block.outside(KEY, index)[...] = leaving.astype(bf16)
            return leaving

        plgpu.barrier_wait(smem["spanned"])
        outside = lax.cond(is_key, pairs_leaving, lambda: mosaic.load_wide(block.outside(QUERY, index)))
        d_turning = add_pairs(TURNING, d_turning)
        d_angles = tiles.angle_gradient(mosaic.load_wide(own("vectors").at[:, TURNING]), d_turning) + outside
        plgpu.barrier_arrive(smem["done"])

        own("d_angles")[0], own("d_angles")[1] = tiles.split_precision(d_angles, bf16)
        cos, sin = tiles.cos_sin(mosaic.load(radians), f32)
        d_turning = tiles.rotate(d_turning, cos, -sin)
        patches.store_warp_sums(smem["bias_sums"].at[side, :, TURNING], d_turning)
        turning_sum = lax.optimization_barrier(turning_sum + d_turning)
        plgpu.commit_smem()

        later = [(mosaic.transposed(smem["earlier"]), smem["d_angles"].at[side, part]) for part in range(2)]

        def meanwhile() -> tuple[Array, Array]:
            _store_bias_gradient(block, side, index)
            block.store_sums(SCALE + side, index, d_scale)
            dt = mosaic.load_direct(scalars.at[DT], mosaic.TILE.reduce(1))
            return mosaic.load(mosaic.pinned(smem["speed"])).astype(f32), dt

        earlier = smem["earlier"], block.outside(side, index)
        d_step, (speed, dt) = mosaic.multiply(Sum([*later, earlier], d_angles), meanwhile=meanwhile)
        block.store_sums(STEP + side, index, (d_step * speed).sum(axis=1))
        return turning_sum, still_sum, d_speed + d_step * mosaic.broadcast_per_row(dt, ANGLES)

    start = mosaic.zeros(CHUNK, HALF), mosaic.zeros(CHUNK, HALF), mosaic.zeros(CHUNK, ANGLES)
    *d_shared, d_speed = lax.fori_loop(0, block.heads, step, start)
    smem["shared"][side] = jnp.concatenate(d_shared, axis=1).astype(bf16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem["shared"].at[side], block.shared(block.outputs.d_shared, side))
    block.outputs.d_speed[tiles.vector_set(side, block.first, block.layout), block.row, block.chunk] = d_speed
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _store_bias_gradient(block: Block, side: Array, index: Array | int) -> None:
    """Adds up the warps' sums, after a barrier. Each rank has whole warps."""
    target, rank = block.of_head(block.outputs.d_bias, index).at[side], block.layout.rank
    by_warp = [block.smem["bias_sums"][side, warp] for warp in range(patches.WARPS)]
    for which, (first, *rest) in enumerate(itertools.batched(by_warp, patches.WARPS // rank)):
        target[which if rank > 1 else ...] = sum(rest, first)
