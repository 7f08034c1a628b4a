"""The second backward kernel: every other gradient, for all chunks in parallel.

A block takes one chunk and loops over the heads of one group. So the gradients of B, C and the angle speeds, which
those heads share, are summed in registers in a fixed order and never stored per head.

Its four warpgroups have different jobs, so that one's arithmetic fills the time that another waits for a product.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ....common import mosaic
from ....common.mosaic import Ref, bf16, f32
from ...gate import is_plain
from ...operands import ScanLayout, ScanOutput
from ...tables import CHUNK, ChunkStates, Operands, Tables
from ...terms import KEY, QUERY
from ..bounds import angle_bounds
from . import loader, values, vectors
from .block import D_SKIP, KEPT, PAIRS, ROW_SUMS, SCALE, SIDES, STEP, Block, Inputs, Outputs, buffers

VALUES, LOADER = 2, 3  # The warpgroups after those of the two sides.
# A thread's registers. The block starts with 128 for each, and must share out the same total.
SIDE_REGISTERS, VALUES_REGISTERS, LOADER_REGISTERS = 168, 104, 72


def chunk_gradients(
    operands: Operands,
    entering: ChunkStates,
    d_leaving: ChunkStates | Ref,
    y: ScanOutput | None,
    d_y: ScanOutput,
    layout: ScanLayout,
) -> Outputs:
    """Returns the projection's gradient, with only the columns of z and x written, and what `table_gradients` takes.

    Unless the gate `is_plain`, there is no `y`, and `d_y` has a row for every slot. So has `d_projection`: that slot's
    gradient of x. If `d_leaving` is a reference, it holds the parked gradients, and is written as `d_projection`.
    """
    projection, tables, bounds, angles, mimo_x = operands
    rows, chunks, heads = tables.scalars.shape[:3]
    rank, park = layout.rank, isinstance(d_leaving, jax.Ref)

    def mamba3_chunk_gradients(inputs: Inputs, outputs: Outputs, **smem: Ref) -> None:
        block = Block(inputs, outputs._replace(d_projection=d_leaving) if park else outputs, smem, layout)
        job = lax.axis_index("job")

        @pl.when(job < VALUES)
        def _() -> None:
            plgpu.set_max_registers(SIDE_REGISTERS, action="increase")
            vectors.run(block, job)

        @pl.when(job == VALUES)
        def _() -> None:
            plgpu.set_max_registers(VALUES_REGISTERS, action="decrease")
            values.run(block)

        @pl.when(job == LOADER)
        def _() -> None:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
            loader.run(block)

    outputs: Outputs
    (outputs,) = mosaic.kernel(
        mamba3_chunk_gradients,
        write=[
            Outputs(
                d_projection=None if park else (projection.shape if is_plain(layout) else d_y.shape, bf16),
                d_shared=(tables.vectors.shape, bf16),
                d_bias=((rows, chunks, *tables.biases.shape), f32),
                d_speed=((len(SIDES) * layout.groups, *tables.speed.shape), f32),
                row_sums=((len(ROW_SUMS) + (rank if rank > 1 else 0), rows, chunks, heads, CHUNK), f32),
            )
        ],
        scratch_types=buffers(tables, layout),
        grid={"row": rows, **({"group": layout.groups} if layout.groups > 1 else {}), "chunk": chunks},
        num_threads=LOADER + 1,
        thread_name="job",
    )(
        Inputs(
            projection=projection,
            y=y,
            d_y=d_y,
            bounds=bounds,
            angle_bounds=angle_bounds(bounds, rank),
            radians=angles.radians,
            mimo_x=None if mimo_x is None else mimo_x.astype(bf16),
            tables=tables._replace(biases=tables.biases.astype(bf16)),
            entering=entering,
            d_leaving=None if park else d_leaving,
        )
    )
    return outputs


def table_gradients(outputs: Outputs, rank: int) -> Tables:
    sums = outputs.row_sums
    d_scalars = [
        math.log(2) * (sums[PAIRS + QUERY]),
        -math.log(2) * sums[PAIRS + KEY],
        sums[SCALE + QUERY] + jnp.where(jnp.arange(CHUNK) == CHUNK - 1, sums[KEPT].sum(axis=-1, keepdims=True), 0),
        sums[SCALE + KEY],
        sums[D_SKIP],
        math.tau * (sums[STEP + QUERY] + sums[STEP + KEY]),
    ]
    if rank > 1:  # Both sides' rows hold the same numbers, so the keys' take the whole gradient.
        d_scalars += list(sums[len(ROW_SUMS) :]) + [jnp.zeros_like(sums[D_SKIP])] * rank
    return Tables(
        vectors=outputs.d_shared,
        biases=outputs.d_bias.sum(axis=(0, 1)),
        speed=math.tau * outputs.d_speed.sum(axis=0),
        scalars=jnp.stack(d_scalars, axis=3),
    )
