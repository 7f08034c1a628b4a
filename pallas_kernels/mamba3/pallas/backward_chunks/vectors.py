"""The two warpgroups that make a head's keys and queries, and their gradients. Both run one copy of this code:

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
from .block import KEPT, SCALE, SIDES, STEP, Block

HIGH, LOW, OUTSIDE = range(3)


def run(block: Block, side: Array) -> None:
    smem, is_key = block.smem, side == KEY
    vector_set = tiles.vector_set(side, block.first, block.layout)

    def own(name: str) -> Ref:
        return mosaic.pinned(smem[name]).at[side]

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turning_sum, still_sum, d_speed = carry
        scalars, radians = block.staged("scalars", index), block.staged("radians", index)

        # The channels are taken half at a time: with more accumulators at once, the sums over heads would spill.
        def through_state(half: pl.Slice) -> tuple[Array, Array, Array]:
            """That half's gradient by the state, minus what that gives the angles, and what it gives the scale."""
            d_read, _ = mosaic.multiply(Sum([(block.staged("values", index).at[side], own("states").at[:, half])]))
            vectors = mosaic.load_wide(own("vectors").at[:, half])
            d_scale = (vectors * d_read).sum(axis=1)
            d_read *= mosaic.per_row(scalars.at[jnp.where(is_key, WRITE, READ)], HALF)
            return d_read, _angle_gradient(d_read, vectors), d_scale

        def add_pairs(half: pl.Slice, start: Array) -> Array:
            def by(d_scores: Ref) -> Array:
                total: Array = mosaic.multiply(Sum([(d_scores, smem["vectors"].at[1 - side, :, half])], start))[0]
                return total

            total: Array = lax.cond(is_key, lambda: by(smem["d_scores"]), lambda: by(smem["d_scores"].transpose((1, 0))))
            return total

        plgpu.barrier_wait(block.staged("prepared", index))
        bias = block.staged("bias", index).at[side]
        vectors = tiles.head_vectors(own("shared"), bias, *tiles.cos_sin(mosaic.load(radians)))
        block.wait_for_last_head(index)
        own("vectors")[...] = vectors
        plgpu.commit_smem()
        pl.when(index > 0)(lambda: _store_bias_gradient(block, side, index - 1))
        plgpu.barrier_arrive(smem["made"])

        plgpu.barrier_wait(smem["states_loaded"])
        pl.when(side == QUERY)(lambda: _span_chunk(block, index))
        d_still, _, d_scale = through_state(STILL)
        plgpu.barrier_wait(smem["made"])
        d_still = add_pairs(STILL, d_still)
        patches.store_warp_sums(smem["bias_sums"].at[side, :, STILL], d_still)
        still_sum = lax.optimization_barrier(still_sum + d_still)

        d_turning, leaving, more = through_state(TURNING)
        leaving, more = lax.optimization_barrier((leaving, more))
        block.store_sums(SCALE + side, index, d_scale + more)

        def pairs_leaving() -> Array:
            """These end after the chunk, so a token's angle step turns those that begin before it, not after."""
            own("d_angles")[OUTSIDE] = leaving.astype(bf16)
            return leaving

        outside = lax.cond(is_key, pairs_leaving, lambda: mosaic.load_wide(own("d_angles").at[OUTSIDE]))
        d_turning = add_pairs(TURNING, d_turning)
        d_angles = _angle_gradient(mosaic.load_wide(own("vectors").at[:, TURNING]), d_turning) + outside
        plgpu.barrier_arrive(smem["done"])

        own("d_angles")[HIGH], own("d_angles")[LOW] = tiles.split_precision(d_angles, bf16)
        plgpu.commit_smem()

        def turn_back() -> Array:
            cos, sin = tiles.cos_sin(mosaic.load(radians), f32)
            d_shared = tiles.rotate(d_turning, cos, -sin)
            patches.store_warp_sums(smem["bias_sums"].at[side, :, TURNING], d_shared)
            return turning_sum + d_shared

        parts = smem["d_angles"].at[side]
        later = [(mosaic.transposed(smem["earlier"]), parts.at[part]) for part in (HIGH, LOW)]
        d_step, turning_sum = mosaic.multiply(
            Sum([*later, (smem["earlier"], parts.at[OUTSIDE])], d_angles), meanwhile=turn_back
        )
        speed = mosaic.load(mosaic.pinned(smem["speed"])).astype(f32)
        block.store_sums(STEP + side, index, (d_step * speed).sum(axis=1))
        return turning_sum, still_sum, d_speed + d_step * mosaic.per_row(scalars.at[DT], ANGLES)

    def of_chunk(vectors: Ref) -> Ref:
        return tiles.shared_vectors(vectors, block.row, block.chunk, vector_set)

    mosaic.fetch(smem["shared_loaded"].at[side], (of_chunk(block.inputs.tables.vectors), smem["shared"].at[side]))
    plgpu.barrier_wait(smem["shared_loaded"].at[side])
    start = mosaic.zeros(CHUNK, HALF), mosaic.zeros(CHUNK, HALF), mosaic.zeros(CHUNK, ANGLES)
    *d_shared, block.outputs.d_speed[vector_set, block.row, block.chunk] = lax.fori_loop(0, block.heads, step, start)
    smem["shared"][side] = jnp.concatenate(d_shared, axis=1).astype(bf16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem["shared"].at[side], of_chunk(block.outputs.d_shared))
    _store_bias_gradient(block, side, block.heads - 1)
    plgpu.barrier_wait(smem["done"])
    plgpu.wait_smem_to_gmem(0)


def _angle_gradient(vectors: Array, d_vectors: Array) -> Array:
    """The gradient of the angle by which `vectors` were turned."""
    (real, imaginary), (d_real, d_imaginary) = tiles.halves(vectors), tiles.halves(d_vectors)
    return d_imaginary * real - d_real * imaginary


def _span_chunk(block: Block, index: Array) -> None:
    """The pairs from the state entering the chunk to the one leaving it. Products are as precise as their factors."""

    def load(half: pl.Slice) -> list[Array]:
        return [mosaic.load(mosaic.pinned(block.smem["states"]).at[side, :, half]) for side in SIDES]

    d_leaving, entering = load(TURNING)
    decay = block.staged("scalars", index)[READ, CHUNK - 1].astype(bf16)
    mosaic.pinned(block.smem["d_angles"])[QUERY, OUTSIDE] = _angle_gradient(d_leaving, entering) * decay
    kept = d_leaving * entering + jnp.multiply(*load(STILL))
    block.store_sums(KEPT, index, patches.widen(kept).sum(axis=1))


def _store_bias_gradient(block: Block, side: Array, index: Array | int) -> None:
    """Adds up the warps' sums, after a barrier. Each rank has whole warps."""
    target, rank = block.of_head(block.outputs.d_bias, index).at[side], block.layout.rank
    by_warp = [block.smem["bias_sums"][side, warp] for warp in range(patches.WARPS)]
    for which, (first, *rest) in enumerate(itertools.batched(by_warp, patches.WARPS // rank)):
        target[which if rank > 1 else ...] = sum(rest, first)
