"""Inhibition as a Mosaic GPU kernel.

A warp holds a whole group in its registers, so a round's two reductions are single warp instructions and the scores are
read once whatever `k` is. Each round takes the best column that ranks after the last winner.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import mosaic

WARPS, LANES = 4, 32
SCORES_PER_BLOCK = 2048
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def top_k(scores: jax.Array, k: int, *, interpret: bool = False) -> jax.Array:
    """The indices of each row's `k` best scores."""
    rows, width = scores.shape
    block = WARPS * max(1, SCORES_PER_BLOCK // (WARPS * width))
    blocks, rest = divmod(rows, block)
    parts = [_whole_blocks(scores, k, block, blocks, interpret)] if blocks else []
    if rest:  # Only these last few rows are copied.
        tail = jnp.pad(scores[rows - rest :], ((0, block - rest), (0, 0)))
        parts.append(_whole_blocks(tail, k, block, 1, interpret)[:rest])
    return jnp.concatenate(parts)


def _whole_blocks(scores: jax.Array, k: int, block: int, blocks: int, interpret: bool) -> jax.Array:
    shape = (block, scores.shape[1])
    vector = math.gcd(4, shape[1] // LANES)
    tiling = plgpu.Tiling(((WARPS, LANES * vector), (vector,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def body(scores_ref: Any, winners_ref: Any, staged_ref: Any) -> None:
        rows = pl.ds(lax.axis_index("block") * block, block)
        score = mosaic.load_direct(scores_ref.at[rows], layout)
        index = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)

        def next_winner(place: jax.Array, last: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            last_score, last_index = (mosaic.spread(part, shape, 0, layout) for part in last)
            remains = (score < last_score) | ((score == last_score) & (index > last_index))
            best = jnp.where(remains, score, LOWEST).max(axis=1)
            winner = jnp.where(remains & (score == mosaic.spread(best, shape, 0, layout)), index, HIGHEST).min(axis=1)
            staged_ref[pl.ds(place * block, block)] = winner
            return best, winner

        top = tuple(plgpu.layout_cast(jnp.full(block, value, jnp.int32), layout.reduce(1)) for value in (HIGHEST, -1))
        lax.fori_loop(0, k, next_winner, top)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staged_ref, winners_ref.at[lax.axis_index("block")])
        plgpu.wait_smem_to_gmem(0)

    winners: jax.Array = mosaic.kernel(
        body,
        write=((blocks, k * block), jnp.int32),
        scratch_types=[plgpu.SMEM((k * block,), jnp.int32)],
        grid={"block": blocks},
        params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(scores)
    return winners.reshape(blocks, k, block).swapaxes(1, 2).reshape(-1, k)
