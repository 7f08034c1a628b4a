"""The first backward kernel: the gradient of the state leaving each chunk.

This is the only part of the backward pass that runs in order. One warpgroup walks one head of one row from its end.
"""

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ...common import mosaic, patches
from ...common.mosaic import Ref, Sum, bf16, f32
from ..gate import is_plain
from ..operands import ScanLayout, ScanOutput, Ssm
from ..tables import CHUNK, READ, Operands
from ..terms import QUERY
from . import tiles
from .tiles import HEAD, STATE


def state_gradients(
    operands: Operands,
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
    projection, tables, *_ = operands
    rows, chunks, heads = tables.scalars.shape[:3]
    gates = is_plain(layout)

    def mamba3_state_gradients(
        operands: Operands, d_y: Ref, d_final: Ref, d_leaving: Ref, d_initial: Ref, **smem: Ref
    ) -> None:
        projection, tables, _, angles, _ = operands
        row, head = lax.axis_index("row"), lax.axis_index("head")
        queries = tiles.vector_set(QUERY, head, layout)

        def fetch(chunk: Array | int) -> None:
            mosaic.fetch(
                smem["loaded"],
                *([(tiles.window(projection, row, chunk, head), smem["raw_z"])] if gates else []),
                (tiles.window(d_y, row, chunk, head), smem["raw_d_y"]),
                (angles.at[row, chunk, head], smem["angles_s"]),
                (tables.scalars.at[row, chunk, head, READ], smem["read_s"]),
                (tiles.shared_vectors(tables.vectors, row, chunk, queries), smem["shared_query"]),
            )

        def step(done: Array, d_state: Array) -> Array:
            chunk = chunks - 1 - done
            smem["d_state_s"][...] = d_state.astype(bf16)
            plgpu.barrier_wait(smem["loaded"])
            cos, sin = tiles.cos_sin(mosaic.load(smem["angles_s"]))
            smem["query_s"][...] = tiles.head_vectors(smem["shared_query"], smem["bias_s"], cos, sin)
            if gates:
                z, d_y = (mosaic.load(mosaic.transposed(smem[name])) for name in ("raw_z", "raw_d_y"))
                factor = mosaic.silu(patches.widen(z)) * mosaic.per_column(smem["read_s"])
            else:
                d_y, factor = mosaic.load(mosaic.transposed(smem["raw_d_y"])), mosaic.per_column(smem["read_s"])
            d_read = d_y * factor.astype(bf16)
            d_state *= smem["read_s"][CHUNK - 1]
            plgpu.commit_smem()
            pl.when(chunk > 0)(lambda: fetch(chunk - 1))
            if park:
                place = tiles.wide_window(d_leaving, row, chunk, tiles.parking_place(head, heads))
            else:
                place = d_leaving.at[row, chunk, head]
            plgpu.copy_smem_to_gmem(smem["d_state_s"], place)
            d_state, _ = mosaic.multiply(Sum([(d_read, smem["query_s"])], d_state))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            return d_state

        fetch(chunks - 1)
        smem["bias_s"][...] = tables.biases[head, QUERY].astype(bf16)
        plgpu.commit_smem()
        d_state = mosaic.zeros(HEAD, STATE) if d_final is None else mosaic.load_direct(d_final.at[row, head])
        d_state = lax.fori_loop(0, chunks, step, d_state)
        if keep_initial:
            d_initial[row, head] = d_state
        plgpu.wait_smem_to_gmem(0)

    d_leaving, d_initial = mosaic.kernel(
        mamba3_state_gradients,
        write=[
            (projection.shape if park else (rows, chunks, heads, HEAD, STATE), bf16),
            ((rows, heads, HEAD, STATE), f32) if keep_initial else None,
        ],
        # 70 KiB, so that three blocks share a multiprocessor.
        scratch_types={
            **{name: mosaic.operand_buffer(CHUNK, STATE) for name in ("shared_query", "query_s", "d_state_s")},
            "raw_z": tiles.window_buffer() if gates else None,
            "raw_d_y": tiles.window_buffer(),
            "angles_s": tiles.angle_buffer(),
            "read_s": plgpu.SMEM((CHUNK,), f32),
            "bias_s": plgpu.SMEM(tables.biases.shape[2:], bf16),
            "loaded": plgpu.Barrier(num_arrivals=4 + gates),
        },
        grid={"row": rows, "head": heads},
    )(operands._replace(bounds=None, mimo_x=None), d_y, d_final)
    return d_leaving, d_initial
