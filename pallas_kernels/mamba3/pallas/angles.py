"""The running angles of every head, which the other three kernels read.

Mosaic has no cumulative sum, so a triangular matmul stands in. Steps are wrapped to half a turn and split into two
float16 parts, which keeps the sum as precise as float32 however large dt is. Only the result is rounded: to float16
radians, at most 1e-3 off.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ...common import mosaic
from ...common.mosaic import Ref, Sum, f16, f32
from ..tables import CHUNK, DT, Angles, Tables
from ..terms import wrap
from . import tiles
from .tiles import ANGLES, Bounds

STAGES = 4


def running_angles(tables: Tables, bounds: Bounds) -> tuple[Angles, Float[Array, "rows heads 32"]]:
    """Returns each token's angles in radians, and the last token's again in float32 turns."""
    rows, chunks, heads = tables.scalars.shape[:3]

    def mamba3_angles(speed: Ref, scalars: Ref, bounds: Ref, angles: Ref, last: Ref, **smem: Ref) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")

        def fetch(chunk: Array | int, slot: Array | int) -> None:
            mosaic.fetch(
                smem["loaded"].at[slot],
                (speed.at[row, chunk], smem["speed_s"].at[slot]),
                (scalars.at[row, chunk, head], smem["scalars_s"].at[slot]),
                (bounds.at[row, chunk], smem["bounds_s"].at[slot]),
            )

        def step(chunk: Array, start: Array) -> Array:
            slot = lax.rem(chunk, STAGES)
            plgpu.barrier_wait(smem["loaded"].at[slot])
            scalars_s, bounds_s = smem["scalars_s"].at[slot], smem["bounds_s"].at[slot]
            steps = wrap(mosaic.load(smem["speed_s"].at[slot]) * mosaic.per_row(scalars_s.at[DT], ANGLES))
            smem["steps_s"][...] = jnp.concatenate(tiles.split_precision(steps, f16), axis=1)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            before = tiles.mask_matrix(tiles.load_mask(bounds_s, tiles.EARLIER), f16)
            continues = mosaic.per_row(bounds_s.at[tiles.CONTINUES], ANGLES) != 0
            partial, _ = mosaic.multiply(Sum([(before, smem["steps_s"])]))
            turns = wrap(jnp.add(*tiles.halves(partial)) + steps + jnp.where(continues, start, 0.0))
            smem["turns_s"][:, :ANGLES] = turns
            smem["angles_s"][...] = (turns * math.tau).astype(f16)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem["angles_s"], angles.at[row, chunk, head])
            pl.when(chunk + STAGES < chunks)(lambda: fetch(chunk + STAGES, slot))
            return mosaic.per_column(smem["turns_s"].at[CHUNK - 1, :ANGLES])

        for slot in range(min(STAGES, chunks)):
            fetch(slot, slot)
        lax.fori_loop(0, chunks, step, mosaic.zeros(CHUNK, ANGLES))
        last[row, head] = mosaic.load_direct(smem["turns_s"].at[CHUNK - 1, :ANGLES], mosaic.TILE.reduce(0))
        plgpu.wait_smem_to_gmem(0)

    angles, last = mosaic.kernel(
        mamba3_angles,
        write=[((rows, chunks, heads, CHUNK, ANGLES), f16), ((rows, heads, ANGLES), f32)],
        scratch_types={
            "speed_s": mosaic.operand_buffer(STAGES, CHUNK, ANGLES, dtype=f32),
            "steps_s": mosaic.operand_buffer(CHUNK, 2 * ANGLES, dtype=f16),
            "turns_s": plgpu.SMEM((CHUNK, ANGLES + 8), f32),  # Padded, to spread a column over the banks.
            "angles_s": tiles.angle_buffer(),
            "scalars_s": plgpu.SMEM((STAGES, *tables.scalars.shape[3:]), f32),
            "bounds_s": plgpu.SMEM((STAGES, len(tiles.BOUNDS), CHUNK), jnp.int32),
            "loaded": plgpu.Barrier(num_arrivals=3, num_barriers=STAGES),
        },
        grid={"row": rows, "head": heads},
    )(tables.speed, tables.scalars, bounds)
    return angles, last
