"""What the warpgroups of a block share: the kernel's operands, its shared memory and its barriers."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ....common import mosaic, patches
from ....common.mosaic import Ref, bf16, f32
from ...gate import is_plain
from ...operands import ScanLayout
from ...tables import CHUNK, Tables
from ...terms import KEY, QUERY
from .. import tiles
from ..tiles import ANGLES, HEAD, STATE

SIDES = KEY, QUERY
# What is summed for each token. The first three pairs have one row per side.
# MIMO adds one for each rank, the gradient of the keys' `CROSS` rows.
ROW_SUMS = PAIRS, _, SCALE, _, STEP, _, D_SKIP, KEPT = range(8)
STAGES, SMALL_STAGES = 2, 3  # A head's angles and scalars are still in use after it is `done`.


class Inputs(NamedTuple):
    projection: Ref
    y: Ref | None
    d_y: Ref
    bounds: Ref
    angle_bounds: Ref
    radians: Ref
    mimo_x: Ref | None
    tables: Tables
    entering: Ref
    d_leaving: Ref | None


class Outputs(NamedTuple):
    """References in the kernel, and arrays after it. `d_bias` is per chunk, and `d_speed` per side, in radians."""

    d_projection: Ref
    d_shared: Ref
    d_bias: Ref
    d_speed: Ref
    row_sums: Ref


def buffers(tables: Tables, layout: ScanLayout) -> dict[str, Any]:
    rank, gates, sides = layout.rank, is_plain(layout), len(SIDES)
    return {
        **dict.fromkeys(("shared", "vectors", "states"), mosaic.operand_buffer(sides, CHUNK, STATE)),
        "values": tiles.factor_buffer(STAGES, sides),
        "d_scores": mosaic.operand_buffer(CHUNK, CHUNK),
        "d_x": tiles.window_buffer(),
        **dict.fromkeys(("z", "y"), tiles.window_buffer() if gates else None),
        "radians": tiles.angle_buffer(SMALL_STAGES),
        "earlier": mosaic.operand_buffer(CHUNK, CHUNK, swizzle=64),
        "d_angles": mosaic.operand_buffer(sides, 2, CHUNK, ANGLES, swizzle=64),
        "outside": mosaic.operand_buffer(1 + STAGES, CHUNK, ANGLES, swizzle=64),
        "speed": tiles.angle_buffer(),
        "scalars": plgpu.SMEM((SMALL_STAGES, *tables.scalars.shape[3:]), f32),
        "bias": plgpu.SMEM((STAGES, *tables.biases.shape[1:]), bf16),
        "mimo_x": plgpu.SMEM((rank, HEAD), bf16) if rank > 1 else None,
        "bias_sums": plgpu.SMEM((sides, patches.WARPS, STATE), f32),
        "pair_sums": plgpu.SMEM((patches.WARPS, CHUNK), f32),
        "later": plgpu.SMEM((2, CHUNK), jnp.int32),
        "shared_loaded": plgpu.Barrier(num_arrivals=sides + 1),
        "loaded": plgpu.Barrier(num_arrivals=4 + rank + (rank > 1)),
        "gate_loaded": plgpu.Barrier(num_arrivals=2) if gates else None,
        "states_loaded": plgpu.Barrier(num_arrivals=sides),
        "prepared": plgpu.Barrier(num_barriers=STAGES),  # A head's values and small operands are there.
        "made": plgpu.Barrier(num_arrivals=sides + 1),  # So are its vectors and `d_scores`, and `bias_sums` is free.
        "spanned": plgpu.Barrier(),  # So is the queries' `outside`.
        "done": plgpu.Barrier(num_arrivals=sides + 1),  # No product needs its values, vectors or states any more.
    }


class Block:
    """A kernel's view of its chunk. A head's `index` counts from the first of its group."""

    def __init__(self, inputs: Inputs, outputs: Outputs, smem: dict[str, Ref], layout: ScanLayout) -> None:
        self.inputs, self.outputs, self.layout = inputs, outputs, layout
        self.smem = smem | dict(zip(("value_windows", "values"), patches.views(smem["values"]), strict=True))
        self.row, self.chunk = lax.axis_index("row"), lax.axis_index("chunk")
        self.heads = layout.heads // layout.groups
        self.first = lax.axis_index("group") * self.heads if layout.groups > 1 else 0

    def staged(self, name: str, index: Array | int) -> Ref:
        return self.smem[name].at[lax.rem(index, self.smem[name].shape[0])]

    def of_head(self, array: Ref, index: Array | int) -> Ref:
        return array.at[self.row, self.chunk, self.first + index]

    def window(self, array: Ref, index: Array | int) -> Ref:
        return tiles.window(array, self.row, self.chunk, self.first + index)

    def shared(self, vectors: Ref, side: Array | int) -> Ref:
        return tiles.shared_vectors(vectors, self.row, self.chunk, tiles.vector_set(side, self.first, self.layout))

    def store_sums(self, which: Array | int, index: Array, sums: Array) -> None:
        mosaic.store(self.of_head(self.outputs.row_sums.at[which], index), sums)

    def outside(self, side: Array | int, index: Array) -> Ref:
        """That side's gradient of the angles by pairs that end after the chunk. The queries' is made a head ahead."""
        return mosaic.pinned(self.smem["outside"]).at[side * (1 + lax.rem(index, STAGES))]
