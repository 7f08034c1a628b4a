"""The running angles of every head, which the other kernels read.

They start from zero in each chunk and each document, so no chunk waits for another. A state that passes from one chunk
to the next is turned back by the chunk's whole angle instead.

Mosaic has no cumulative sum, so a triangular matmul stands in. Steps are wrapped to half a turn and split into two
float16 parts, which keeps the sum as precise as float32 however large dt is. Only the result is rounded: to float16
radians, at most 1e-3 off.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ...common import mosaic, patches
from ...common.mosaic import Ref, Sum, f16, f32
from ..tables import CHUNK, DT, Tables
from ..terms import wrap
from . import tiles
from .tiles import ANGLES, Bounds

WHOLE = 1.5 * 2**23  # Near it, float32 has only whole numbers.


class Angles(NamedTuple):
    radians: Float[Array, "rows chunks heads 64 32"]
    turns: Float[Array, "rows chunks heads 32"]
    """The last token's again, in float32 turns, since their errors add up along a row."""


def _wrap_few(turns: Array) -> Array:
    """`wrap` for a few turns, which rounds by adding. The instruction that rounds is eight times as slow as an add."""
    return turns - (lax.optimization_barrier(turns + WHOLE) - WHOLE)


def running_angles(tables: Tables, bounds: Bounds) -> Angles:
    rows, chunks, heads = tables.scalars.shape[:3]

    def mamba3_angles(speed: Ref, scalars: Ref, bounds: Ref, radians: Ref, last: Ref, **smem: Ref) -> None:
        row, chunk = lax.axis_index("row"), lax.axis_index("chunk")
        speeds = mosaic.load_direct(speed.at[row, chunk])
        smem["earlier_s"][...] = tiles.mask_matrix(tiles.load_mask(bounds.at[row, chunk], tiles.EARLIER), f16)

        def load_dt(head: Array | int) -> Array:
            return mosaic.load_direct(scalars.at[row, chunk, head, DT], mosaic.TILE.reduce(1))

        def step(head: Array, dt: Array) -> Array:
            steps = wrap(speeds * mosaic.broadcast_per_row(dt, ANGLES))
            smem["steps_s"][...] = jnp.concatenate(tiles.split_precision(steps, f16), axis=1)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            dt = load_dt(jnp.minimum(head + 1, heads - 1))
            partial, _ = mosaic.multiply(Sum([(smem["earlier_s"], smem["steps_s"])]))
            turns = _wrap_few(jnp.add(*tiles.halves(partial)) + steps)
            smem["radians_s"][...] = (turns * math.tau).astype(f16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem["radians_s"], radians.at[row, chunk, head])
            patches.store_last_row(last.at[row, chunk, head], turns)
            return dt

        lax.fori_loop(0, heads, step, load_dt(0))
        plgpu.wait_smem_to_gmem(0)

    return Angles._make(
        mosaic.kernel(
            mamba3_angles,
            write=[((rows, chunks, heads, CHUNK, ANGLES), f16), ((rows, chunks, heads, ANGLES), f32)],
            scratch_types={
                "earlier_s": mosaic.operand_buffer(CHUNK, CHUNK, dtype=f16),
                "steps_s": mosaic.operand_buffer(CHUNK, 2 * ANGLES, dtype=f16),
                "radians_s": tiles.angle_buffer(),
            },
            grid={"row": rows, "chunk": chunks},
        )(tables.speed, tables.scalars, bounds)
    )
