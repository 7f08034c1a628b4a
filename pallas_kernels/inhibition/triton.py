"""Inhibition as a Triton kernel. Each round takes the best column that has not yet won."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.common import triton_launch

SCORES_PER_BLOCK = 2048
LOWEST = tl.constexpr(-(2**31))


def top_k(scores: jax.Array, k: int) -> jax.Array:
    """The indices of each row's `k` best scores."""
    rows, width = scores.shape
    padded = triton.next_power_of_2(width)
    block = max(1, SCORES_PER_BLOCK // padded)
    _, (winners,) = triton_launch.launch(
        _kernel,
        read=(scores,),
        write=(jax.ShapeDtypeStruct((rows, k), jnp.int32),),
        grid=(triton.cdiv(rows, block),),
        warps=4 if block > 1 else 1,  # One warp reduces a wide row without barriers.
        ROWS=rows,
        WIDTH=width,
        PADDED=padded,
        BLOCK=block,
        K=k,
    )
    return winners


@triton.jit
def _kernel(
    scores, winners, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, K: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.arange(0, PADDED)[None, :]
    score = tl.load(scores + row[:, None] * WIDTH + index, (row[:, None] < ROWS) & (index < WIDTH), LOWEST)
    last_score = tl.max(score, 1)[:, None]
    last_index = tl.full((BLOCK, 1), -1, tl.int32)
    for place in range(K):
        remains = (score < last_score) | ((score == last_score) & (index > last_index))
        last_score = tl.max(tl.where(remains, score, LOWEST), 1)[:, None]
        winner = tl.min(tl.where(remains & (score == last_score), index, PADDED), 1)
        tl.store(winners + row * K + place, winner, row < ROWS)
        last_index = winner[:, None]
