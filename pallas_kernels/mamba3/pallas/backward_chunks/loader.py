"""The warpgroup that fetches each head's operands, one head ahead of the others, and takes `d_y` through the gate.

It never needs the output before the gate: that is y over the gate, and the gate is never zero (`tiles.gate`).
"""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ....common import mosaic, patches
from ....common.mosaic import Ref, bf16, f16
from ...gate import is_plain
from ...tables import CHUNK, READ
from ...terms import KEY, QUERY
from .. import tiles
from ..tiles import STILL, TURNING
from .block import D_SKIP, KEPT, SIDES, Block


def run(block: Block) -> None:
    smem = block.smem

    def fetch_states(index: Array | int) -> None:
        mosaic.fetch(smem["states_loaded"], *((_state(block, index, side), smem["states"].at[side]) for side in SIDES))

    @pl.loop(0, block.heads + 1)
    def _(ahead: Array) -> None:
        pl.when(ahead >= 2)(lambda: plgpu.barrier_wait(smem["done"]))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # The others' reads come before these copies.
        pl.when(ahead != 1)(lambda: fetch_states(jnp.maximum(ahead - 1, 0)))
        pl.when(ahead < block.heads)(lambda: _fetch(block, ahead))
        pl.when(ahead == 0)(lambda: _load_speed(block))
        pl.when(ahead > 0)(lambda: _span_chunk(block, ahead - 1))
        pl.when(ahead < block.heads)(lambda: _prepare(block, ahead))

    plgpu.barrier_wait(smem["done"])
    plgpu.wait_smem_to_gmem(0)


def _load_speed(block: Block) -> None:
    block.smem["speed"][...] = mosaic.load_direct(block.inputs.tables.speed.at[block.row, block.chunk]).astype(f16)


def _span_chunk(block: Block, index: Array) -> None:
    """The pairs from the state entering the chunk to the one leaving it. Products are as precise as their factors."""

    def load(half: pl.Slice) -> list[Array]:
        return [mosaic.load(mosaic.pinned(block.smem["states"]).at[side, :, half]) for side in SIDES]

    plgpu.barrier_wait(block.smem["states_loaded"])
    d_leaving, entering = load(TURNING)
    decay = block.staged("scalars", index)[READ, CHUNK - 1].astype(bf16)
    block.outside(QUERY, index)[...] = tiles.angle_gradient(d_leaving, entering) * decay
    kept = d_leaving * entering
    plgpu.commit_smem()
    plgpu.barrier_arrive(block.smem["spanned"])
    block.store_sums(KEPT, index, patches.widen(kept + jnp.multiply(*load(STILL))).sum(axis=1))


def _state(block: Block, index: Array | int, side: int) -> Ref:
    if side == KEY and block.inputs.d_leaving is None:
        place = tiles.parking_place(index, block.heads)
        return tiles.wide_window(block.outputs.d_projection, block.row, block.chunk, place)
    return block.of_head(block.inputs.d_leaving if side == KEY else block.inputs.entering, index)


def _fetch(block: Block, index: Array) -> None:
    inputs, smem, layout, head = block.inputs, block.smem, block.layout, block.first + index
    x, d_y = (patches.untiled(smem["values"]).at[index % 2, side] for side in SIDES)
    gate = [(inputs.projection, smem["z"]), (inputs.y, smem["y"])] if is_plain(layout) else []
    mosaic.fetch(
        smem["loaded"],
        *((block.window(array, index), buffer) for array, buffer in [*gate, (inputs.d_y, d_y)]),
        *tiles.window_copies(inputs.projection, block.row, block.chunk, layout.heads + head, x, layout.rank),
        (block.of_head(inputs.radians, index), block.staged("radians", index)),
        (block.of_head(inputs.tables.scalars, index), block.staged("scalars", index)),
        (inputs.tables.biases.at[head], block.staged("bias", index)),
        *([] if inputs.mimo_x is None else [(inputs.mimo_x.at[head], smem["mimo_x"])]),
    )


def _prepare(block: Block, index: Array) -> None:
    smem, gates = block.smem, is_plain(block.layout)
    x, d_out = (block.staged("values", index).at[side] for side in (KEY, QUERY))
    plgpu.barrier_wait(smem["loaded"])
    if gates:
        z, y = mosaic.pinned(smem["z"]), mosaic.pinned(smem["y"])
        gate, log_slope = tiles.in_pieces(lambda z: [part.astype(bf16) for part in tiles.gate(z)], mosaic.load(z))
        z[...] = log_slope * mosaic.load(y) * mosaic.load(d_out)
        d_out[...] = mosaic.load(d_out) * gate
    if smem["mimo_x"] is not None:
        x[...] = mosaic.load(x) * tiles.per_rank(smem["mimo_x"])
    d_skip = patches.widen(mosaic.load(x) * mosaic.load(d_out)).sum(axis=1) if "pk" in tiles.VARIANT else (mosaic.load_wide(x) * mosaic.load_wide(d_out)).sum(axis=1)
    plgpu.commit_smem()
    plgpu.barrier_arrive(block.staged("prepared", index))
    if gates:
        plgpu.copy_smem_to_gmem(smem["z"], block.window(block.outputs.d_projection, index))
    block.store_sums(D_SKIP, index, d_skip)
