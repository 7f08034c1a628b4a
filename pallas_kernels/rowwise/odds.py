"""A softmax over a large vocabulary, short of its division. The kernel holds a whole row in shared memory."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.rowwise import tiles
from pallas_kernels.rowwise.tiles import COLUMNS, Ref

SLAB = (32, COLUMNS)  # A row is copied in such pieces, so that the copies overlap the arithmetic.
MAX_SLABS = 14


def softmax_odds(
    scores: Float[Array, "tokens vocab"], *, backend: Backend = "auto"
) -> tuple[Float[Array, "tokens vocab"], Float[Array, " tokens"], Float[Array, " tokens"]]:
    """`exp(scores - peak)` in the scores' dtype, then each row's peak and its sum of those odds, both in float32.

    It is for a hand-written gradient, and the kernel has none of its own.
    """
    if scores.ndim != 2:
        raise ValueError(f"scores must be [tokens, vocab], but have shape {scores.shape}")
    size = math.prod(SLAB)
    if tiles.uses_kernel("the softmax", backend, scores, rows=1, columns=size, most=MAX_SLABS * size):
        odds, peak, total = _pallas(scores.reshape(len(scores), -1, *SLAB))
        return odds.reshape(scores.shape), peak, total
    peak = scores.astype(jnp.float32).max(axis=-1)
    odds = jnp.exp(scores - peak[:, None])
    return odds.astype(scores.dtype), peak, odds.sum(axis=-1)


def _pallas(scores: Float[Array, "tokens slabs 32 256"]) -> tuple[Array, Array, Array]:
    tokens, slabs = scores.shape[:2]
    layout = plgpu.Layout.WG_STRIDED(SLAB, vec_size=8)

    def softmax_odds(scores: Ref, odds: Ref, peaks: Ref, totals: Ref, row_s: Ref, loaded: Ref) -> None:
        token = lax.axis_index("token")

        def highest(slab: Array, so_far: Array) -> Array:
            plgpu.barrier_wait(loaded.at[slab])
            return jnp.maximum(so_far, plgpu.load(row_s.at[slab], layout=layout))

        def exponentiate(slab: Array, so_far: Array) -> Array:
            values = jnp.exp(plgpu.load(row_s.at[slab], layout=layout).astype(jnp.float32) - peak)
            row_s[slab] = values.astype(row_s.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(row_s.at[slab], odds.at[token, slab])
            return so_far + values

        pl.loop(0, slabs)(lambda slab: plgpu.copy_gmem_to_smem(scores.at[token, slab], row_s.at[slab], loaded.at[slab]))
        lowest = plgpu.layout_cast(jnp.full(SLAB, -jnp.inf, row_s.dtype), layout)
        peak = lax.fori_loop(0, slabs, highest, lowest).astype(jnp.float32).max()
        total = lax.fori_loop(0, slabs, exponentiate, plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), layout)).sum()
        peaks[token], totals[token] = peak, total
        plgpu.wait_smem_to_gmem(0)

    per_token = jax.ShapeDtypeStruct((tokens,), jnp.float32)
    odds, peaks, totals = plgpu.kernel(
        softmax_odds,
        out_type=(jax.ShapeDtypeStruct(scores.shape, scores.dtype), per_token, per_token),
        scratch_types=[plgpu.SMEM(scores.shape[1:], scores.dtype), plgpu.Barrier(num_barriers=slabs)],
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=tiles.COMPILER_PARAMS,
    )(scores)
    return odds, peaks, totals
