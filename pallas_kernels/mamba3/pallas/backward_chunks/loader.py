"""The warpgroup that fetches each head's operands, one head ahead of the others, and takes `d_y` through the gate.

It never needs the output before the gate: z's gradient is `d_y` times y times the gate's relative slope.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ....common import mosaic, patches
from ....common.mosaic import Ref, bf16
from ...gate import is_plain
from ...tables import CHUNK, READ
from ...terms import KEY, QUERY
from .. import tiles
from ..tiles import STILL, TURNING
from .block import D_SKIP, KEPT, SIDES, Block


def run(block: Block) -> None:
    smem, gates = block.smem, is_plain(block.layout)

    def fetch_states(index: Array | int) -> None:
        mosaic.fetch(smem["states_loaded"], *((_state(block, index, side), smem["states"].at[side]) for side in SIDES))

    def fetch_gate(index: Array | int) -> None:
        sources = {"z": block.inputs.projection, "y": block.inputs.y}
        mosaic.fetch(
            smem["gate_loaded"], *((block.window(array, index), smem[name]) for name, array in sources.items())
        )

    if gates:
        fetch_gate(0)

    # The order gives every copy some other work to wait behind.
    @pl.loop(0, block.heads + 1)
    def _(ahead: Array) -> None:
        pl.when(ahead >= 2)(lambda: plgpu.barrier_wait(smem["done"]))
        plgpu.commit_smem()  # The others' reads come before these copies.
        pl.when(ahead != 1)(lambda: fetch_states(jnp.maximum(ahead - 1, 0)))
        pl.when(ahead < block.heads)(lambda: _prepare(block, ahead))
        pl.when(ahead > 0)(lambda: _span_chunk(block, ahead - 1))
        if gates:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            pl.when(ahead + 1 < block.heads)(lambda: fetch_gate(ahead + 1))

    plgpu.barrier_wait(smem["done"])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _span_chunk(block: Block, index: Array) -> None:
    """The pairs from the state entering the chunk to the one leaving it. Products are as precise as their factors."""

    def load(half: pl.Slice) -> list[Array]:
        return [mosaic.load(mosaic.pinned(block.smem["states"]).at[side, :, half]) for side in SIDES]

    plgpu.barrier_wait(block.smem["states_loaded"])
    d_leaving, entering = load(TURNING)
    decay = block.staged("scalars", index)[READ, CHUNK - 1].astype(bf16)
    block.outside(QUERY, index)[...] = tiles.angle_gradient(d_leaving, entering) * decay
    kept = d_leaving * entering
    plgpu.barrier_arrive(block.smem["spanned"])
    block.store_sums(KEPT, index, patches.widen(kept + jnp.multiply(*load(STILL))).sum(axis=1))


def _state(block: Block, index: Array | int, side: int) -> Ref:
    if side == KEY and block.inputs.d_leaving is None:
        place = tiles.parking_place(index, block.heads)
        return tiles.wide_window(block.outputs.d_projection, block.row, block.chunk, place)
    return block.of_head(block.inputs.d_leaving if side == KEY else block.inputs.entering, index)


def _fetch(block: Block, index: Array) -> None:
    inputs, smem, layout, head = block.inputs, block.smem, block.layout, block.first + index
    x, d_y = (block.staged("value_windows", index).at[side] for side in SIDES)
    mosaic.fetch(
        smem["loaded"],
        (block.window(inputs.d_y, index), d_y),
        *tiles.window_copies(inputs.projection, block.row, block.chunk, layout.heads + head, x, layout.rank),
        (block.of_head(inputs.radians, index), block.staged("radians", index)),
        (block.of_head(inputs.tables.scalars, index), block.staged("scalars", index)),
        (inputs.tables.biases.at[head], block.staged("bias", index)),
        *([] if inputs.mimo_x is None else [(inputs.mimo_x.at[head], smem["mimo_x"])]),
    )


def _prepare(block: Block, index: Array) -> None:
    smem, gates = block.smem, is_plain(block.layout)
    x, d_out = (block.staged("values", index).at[side] for side in (KEY, QUERY))
    _fetch(block, index)
    if gates:
        z, y = mosaic.pinned(smem["z"]), mosaic.pinned(smem["y"])
        plgpu.barrier_wait(smem["gate_loaded"])
        gate, log_slope = tiles.in_pieces(lambda z: [part.astype(bf16) for part in tiles.gate(z)], mosaic.load(z))
        gate, slope = lax.optimization_barrier((gate, log_slope * mosaic.load(y)))
    plgpu.barrier_wait(smem["loaded"])
    cotangent = mosaic.load(d_out)
    if gates:
        z[...] = slope * cotangent
        d_out[...] = cotangent = gate * cotangent
    values = mosaic.load(x)
    if smem["mimo_x"] is not None:
        x[...] = values = values * tiles.per_rank(smem["mimo_x"])
    d_skip = patches.widen(values * cotangent).sum(axis=1)
    plgpu.commit_smem()
    plgpu.barrier_arrive(block.staged("prepared", index))
    if gates:
        plgpu.copy_smem_to_gmem(smem["z"], block.window(block.outputs.d_projection, index))
    block.store_sums(D_SKIP, index, d_skip)
