"""A softmax over a large vocabulary, short of its division. The kernel holds a whole row in shared memory."""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.rowwise import tiles
from pallas_kernels.rowwise.tiles import COLUMNS

SLAB = (32, COLUMNS)  # A row is copied in such pieces, so that the copies overlap the arithmetic.
MAX_SLABS = 14


def softmax_exp_logits(
    scores: Float[Array, "tokens vocab"], *, backend: Backend = "auto"
) -> tuple[Float[Array, "tokens vocab"], Float[Array, " tokens"], Float[Array, " tokens"]]:
    """`exp(scores - maximum)` in the scores' dtype, then each row's maximum and sum of exponentials in float32.

    It is for a hand-written gradient, and the kernel has none of its own.
    """
    if scores.ndim != 2:
        raise ValueError(f"scores must be [tokens, vocab], but have shape {scores.shape}")
    size = math.prod(SLAB)
    if tiles.uses_kernel("the softmax", backend, scores, rows=1, columns=size, most=MAX_SLABS * size):
        exp_logits, maximum, total = _pallas(scores.reshape(len(scores), -1, *SLAB))
        return exp_logits.reshape(scores.shape), maximum, total
    maximum = scores.astype(jnp.float32).max(axis=-1)
    exp_logits = jnp.exp(scores - maximum[:, None])
    return exp_logits.astype(scores.dtype), maximum, exp_logits.sum(axis=-1)


def _pallas(scores: Float[Array, "tokens slabs 32 256"]) -> tuple[Array, Array, Array]:
    tokens, slabs = scores.shape[:2]
    layout = plgpu.Layout.WG_STRIDED(SLAB, vec_size=8)

    def softmax_exp_logits(scores: Ref, exp_logits: Ref, maxima: Ref, totals: Ref, row_s: Ref, loaded: Ref) -> None:
        token = lax.axis_index("token")

        def highest(slab: Array, so_far: Array) -> Array:
            plgpu.barrier_wait(loaded.at[slab])
            return jnp.maximum(so_far, plgpu.load(row_s.at[slab], layout=layout))

        def exponentiate(slab: Array, so_far: Array) -> Array:
            values = jnp.exp(plgpu.load(row_s.at[slab], layout=layout).astype(jnp.float32) - maximum)
            row_s[slab] = values.astype(row_s.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(row_s.at[slab], exp_logits.at[token, slab])
            return so_far + values

        pl.loop(0, slabs)(lambda slab: plgpu.copy_gmem_to_smem(scores.at[token, slab], row_s.at[slab], loaded.at[slab]))
        lowest = plgpu.layout_cast(jnp.full(SLAB, -jnp.inf, row_s.dtype), layout)
        maximum = lax.fori_loop(0, slabs, highest, lowest).astype(jnp.float32).max()
        total = lax.fori_loop(0, slabs, exponentiate, plgpu.layout_cast(jnp.zeros(SLAB, jnp.float32), layout)).sum()
        maxima[token], totals[token] = maximum, total
        plgpu.wait_smem_to_gmem(0)

    per_token = ((tokens,), jnp.float32)
    exp_logits, maxima, totals = mosaic.kernel(
        softmax_exp_logits,
        write=[(scores.shape, scores.dtype), per_token, per_token],
        scratch_types=[plgpu.SMEM(scores.shape[1:], scores.dtype), plgpu.Barrier(num_barriers=slabs)],
        grid={"token": tokens},
        params=tiles.COMPILER_PARAMS,
    )(scores)
    return exp_logits, maxima, totals
