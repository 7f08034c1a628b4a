"""The warpgroup that fetches each head's operands, one head ahead of the others, and takes `d_y` through the gate.

It never needs the output before the gate: that is y over the gate, and the gate is never zero (`tiles.gate`).
"""

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ....common import mosaic, patches
from ....common.mosaic import Ref, bf16, f16
from ...gate import is_plain
from ...terms import KEY, QUERY
from .. import tiles
from ..tiles import VARIANT
from .block import D_SKIP, SIDES, Block


def run(block: Block) -> None:
    smem = block.smem

    def fetch_states(index: Array | int) -> None:
        mosaic.fetch(smem["states_loaded"], *((_state(block, index, side), smem["states"].at[side]) for side in SIDES))

    @pl.loop(0, block.heads + 1)
    def _(index: Array) -> None:
        @pl.when(index >= 2)
        def _() -> None:
            plgpu.barrier_wait(smem["done"])
            plgpu.commit_smem()  # The others' reads come before these copies.
            fetch_states(index - 1)

        @pl.when(index < block.heads)
        def _() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            _fetch(block, index)

            @pl.when(index == 0)
            def _() -> None:
                fetch_states(0)
                speed = block.inputs.tables.speed.at[block.row, block.chunk]
                smem["speed"][...] = mosaic.load_direct(speed).astype(f16)

            # The states have one buffer each, so their copy must find them in L2.
            @pl.when(index > 0)
            def _() -> None:
                for side in SIDES:
                    if "nostate" not in VARIANT:
                        plgpu.async_prefetch(_state(block, index, side))

            if "bl" in VARIANT and is_plain(block.layout):

                @pl.when(index + 1 < block.heads)
                def _() -> None:
                    for array in (block.inputs.projection, block.inputs.y, block.inputs.d_y):
                        plgpu.async_prefetch(block.window(array, index + 1))
                    plgpu.async_prefetch(block.window(block.inputs.projection, block.layout.heads + index + 1))
                    plgpu.async_prefetch(block.of_head(block.inputs.radians, index + 1))
                    plgpu.async_prefetch(block.of_head(block.inputs.tables.scalars, index + 1))

            plgpu.barrier_wait(smem["loaded"])
            _prepare(block, index)

    plgpu.barrier_wait(smem["done"])
    plgpu.wait_smem_to_gmem(0)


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
    if gates:
        z, y = mosaic.pinned(smem["z"]), mosaic.pinned(smem["y"])
        gate, log_slope = tiles.in_pieces(lambda z: [part.astype(bf16) for part in tiles.gate(z)], mosaic.load(z))
        z[...] = log_slope * mosaic.load(y) * mosaic.load(d_out)
        d_out[...] = mosaic.load(d_out) * gate
    if smem["mimo_x"] is not None:
        x[...] = mosaic.load(x) * tiles.per_rank(smem["mimo_x"])
    d_skip = (mosaic.load_wide(x) * mosaic.load_wide(d_out)).sum(axis=1)
    plgpu.commit_smem()
    plgpu.barrier_arrive(block.staged("prepared", index))
    if gates:
        plgpu.copy_smem_to_gmem(smem["z"], block.window(block.outputs.d_projection, index))
    block.store_sums(D_SKIP, index, d_skip)
