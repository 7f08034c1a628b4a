"""The kernels that carry a state alone. One warpgroup walks one head of one segment.

Forwards, the keys write x into the state. Backwards, the queries write the output's gradient into the state's, which
is the only part of the backward pass that runs in order.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ...common import mosaic, patches
from ...common.mosaic import Ref, Sum, bf16, f32
from ..gate import is_plain
from ..operands import ScanLayout, ScanOutput, Ssm
from ..tables import CHUNK, READ, WRITE, Operands
from ..terms import KEY, QUERY, wrap
from . import tiles
from .segments import Cuts, OwnBuffers, Part, Start, Unit, kernel, segment_size, starting_state
from .tiles import ANGLES, HEAD, STATE


def find_start(
    operands: Operands, cuts: Cuts | None, at_end: Ssm | None, layout: ScanLayout, d_y: ScanOutput | None = None
) -> Start:
    """The start of a walk from the initial state. With `d_y`, of one back from the final state's gradient.

    A segment's part needs no chunks that a document's start cuts off, which in packed rows are most.
    """
    if cuts is None:
        return Start(at_end, None)
    (rows, count, _), size, backwards = cuts.shape, segment_size(operands), d_y is not None

    def mamba3_segment_parts(
        unit: Unit, smem: OwnBuffers, operands: Operands, d_y: Ref, cuts: Ref, parts: Part
    ) -> None:
        row, segment, head, first, stop = unit
        cut = cuts[row, segment, int(backwards)]
        unit = unit._replace(stop=lax.min(first + size - cut, stop)) if backwards else unit._replace(first=first + cut)
        for field, value in zip(parts, _walk(unit, operands, d_y, layout, smem, Start(None, None)), strict=True):
            field[row, segment - backwards, head] = value

    shapes = (HEAD, STATE), (ANGLES,), (ANGLES,)
    launch = kernel(
        mamba3_segment_parts,
        write=[Part._make(((rows, count - 1, layout.heads, *shape), f32) for shape in shapes)],
        operands=operands,
        buffers=_buffers(operands, layout, backwards),
        segments=slice(1, None) if backwards else slice(-1),
        stages=2,  # The longest walk ends up alone on its multiprocessor, where no other covers its wait for a copy.
        uneven=True,
    )
    (parts,) = launch(operands._replace(bounds=None), d_y, cuts)
    return Start(at_end, parts)


def state_gradients(
    operands: Operands,
    cuts: Cuts | None,
    d_y: ScanOutput,
    d_final: Ssm | None,
    layout: ScanLayout,
    *,
    keep_initial: bool,
    park: bool = False,
) -> tuple[Array, Ssm | None]:
    """Returns the gradient of the state leaving each chunk (in bf16) and, if it is to be kept, of the initial one.

    The first is [rows, chunks, heads, 64, 128], or with `park` an array like the projection (`tiles.parking_place`).
    """
    rows, chunks, heads = operands.tables.scalars.shape[:3]

    def mamba3_state_gradients(
        unit: Unit, smem: OwnBuffers, inputs: tuple[Any, ...], d_leaving: Ref, d_initial: Ref
    ) -> None:
        operands, d_y, start = inputs
        row, head = unit.row, unit.head

        def place(chunk: Array) -> Ref:
            if park:
                return tiles.wide_window(d_leaving, row, chunk, tiles.parking_place(head, heads))
            return d_leaving.at[row, chunk, head]

        d_state = _walk(unit, operands, d_y, layout, smem, start, place).state
        if keep_initial:
            pl.when(unit.first == 0)(lambda: mosaic.store(d_initial.at[row, head], d_state))
        plgpu.wait_smem_to_gmem(0)

    d_leaving, d_initial = kernel(
        mamba3_state_gradients,
        write=[
            (operands.projection.shape if park else (rows, chunks, heads, HEAD, STATE), bf16),
            ((rows, heads, HEAD, STATE), f32) if keep_initial else None,
        ],
        # 71 KiB, so that three warpgroups share a multiprocessor.
        buffers=_buffers(operands, layout, True)
        | dict.fromkeys(("state_s", "vectors_s"), mosaic.operand_buffer(CHUNK, STATE)),
        operands=operands,
    )((operands._replace(bounds=None, mimo_x=None), d_y, find_start(operands, cuts, d_final, layout, d_y)))
    return d_leaving, d_initial


def _buffers(operands: Operands, layout: ScanLayout, backwards: bool) -> dict[str, Any]:
    gates = backwards and is_plain(layout)
    return {
        "shared_s": mosaic.operand_buffer(CHUNK, STATE),
        "values_s": tiles.window_buffer(),
        "z_s": tiles.window_buffer() if gates else None,
        "radians_s": tiles.angle_buffer(),
        "turns_s": plgpu.SMEM((ANGLES,), f32),
        "factors_s": plgpu.SMEM((2, CHUNK), f32),
        "bias_s": plgpu.SMEM(operands.tables.biases.shape[2:], bf16),
        "mimo_x_s": None if backwards or layout.rank == 1 else plgpu.SMEM((layout.rank, HEAD), bf16),
        "loaded": plgpu.Barrier(num_arrivals=4 + gates + (1 if backwards else layout.rank)),
    }


def _walk(
    unit: Unit,
    operands: Operands,
    d_y: Ref | None,
    layout: ScanLayout,
    buffers: OwnBuffers,
    start: Start,
    place: Callable[[Array], Ref] | None = None,
) -> Part:
    """Takes a state through the unit's chunks, backwards if there is a `d_y`. It stores each state in its `place`.

    With one stage, a chunk's copies start before the product of the chunk before, whose vectors are kept apart for it.
    """
    projection, tables, _, angles, mimo_x = operands
    row, _, head, first, stop = unit
    backwards, stages = d_y is not None, buffers.stages
    side = QUERY if backwards else KEY

    def chunk_after(done: Array | int) -> Any:
        return stop - 1 - done if backwards else first + done

    def fetch(done: Array | int) -> None:
        chunk, smem = chunk_after(done), buffers.of_step(done)
        if backwards:
            values = [(tiles.window(d_y, row, chunk, head), smem["values_s"])]
        else:
            values = tiles.window_copies(projection, row, chunk, layout.heads + head, smem["values_s"], layout.rank)
        mosaic.fetch(
            smem["loaded"],
            *values,
            *([] if smem["z_s"] is None else [(tiles.window(projection, row, chunk, head), smem["z_s"])]),
            (angles.radians.at[row, chunk, head], smem["radians_s"]),
            (angles.turns.at[row, chunk, head], smem["turns_s"]),
            (tables.scalars.at[row, chunk, head, READ : WRITE + 1], smem["factors_s"]),
            (tiles.shared_vectors(tables.vectors, row, chunk, tiles.vector_set(side, head, layout)), smem["shared_s"]),
        )

    def fetch_if_any(done: Array | int) -> None:
        pl.when(first + done < stop)(lambda: fetch(done))

    def step(done: Array, part: Part) -> Part:
        (state, decay, turns), smem = part, buffers.of_step(done)
        values_s, vectors_s = smem["values_s"], smem["vectors_s" if stages == 1 else "shared_s"]
        plgpu.barrier_wait(smem["loaded"])
        decay *= smem["factors_s"][0, CHUNK - 1]
        turns += mosaic.load_direct(smem["turns_s"], mosaic.TILE.reduce(0))
        if backwards:
            state = tiles.turn_state(state, tiles.load_turn(smem["turns_s"], backwards=True))
        if place is not None:
            smem["state_s"][...] = state.astype(bf16)
        state *= smem["factors_s"][0, CHUNK - 1]
        cos, sin = tiles.cos_sin(mosaic.load(smem["radians_s"]))
        vectors_s[...] = tiles.head_vectors(smem["shared_s"], buffers["bias_s"], cos, sin)
        if smem["mimo_x_s"] is not None:
            values_s[...] = mosaic.load(values_s) * tiles.per_rank(buffers["mimo_x_s"])
            plgpu.commit_smem()
        factor = mosaic.per_column(smem["factors_s"].at[0 if backwards else WRITE - READ])
        if smem["z_s"] is not None:
            factor *= mosaic.silu(patches.widen(mosaic.load(mosaic.transposed(smem["z_s"]))))
        written = mosaic.load(mosaic.transposed(values_s)) * factor.astype(bf16)
        turn = None if backwards else tiles.load_turn(smem["turns_s"], backwards=False)
        plgpu.commit_smem()
        if stages == 1:
            fetch_if_any(done + 1)
        if place is not None:
            plgpu.copy_smem_to_gmem(smem["state_s"], place(chunk_after(done)))
        state, _ = mosaic.multiply(Sum([(written, vectors_s)], state))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # It is a barrier too.
        if stages > 1:
            fetch_if_any(done + stages)
        return Part(state if turn is None else tiles.turn_state(state, turn), decay, turns)

    for ahead in range(stages):
        fetch_if_any(ahead)
    buffers["bias_s"][...] = tables.biases[head, side].astype(bf16)
    if buffers["mimo_x_s"] is not None:
        buffers["mimo_x_s"][...] = mimo_x[head].astype(bf16)
    plgpu.commit_smem()
    zeros = plgpu.layout_cast(jnp.zeros(ANGLES, f32), mosaic.TILE.reduce(0))
    part = Part(starting_state(unit, start, backwards=backwards), zeros + 1, zeros)
    part = lax.fori_loop(0, stop - first, step, part)
    return part._replace(turns=wrap(part.turns))
