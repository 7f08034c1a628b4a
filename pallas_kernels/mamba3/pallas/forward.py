"""The forward kernel. One warpgroup walks one head of one row, with the state in its registers."""

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ...common import mosaic
from ...common.mosaic import Ref, Sum, bf16, f32
from ..gate import is_plain
from ..operands import ScanLayout, ScanOutput, Ssm
from ..tables import CHUNK, READ, SKIP, WRITE, ChunkStates, Operands
from ..terms import KEY, QUERY
from . import tiles
from .tiles import HEAD, STATE


def forward(
    operands: Operands, initial: Ssm | None, layout: ScanLayout, *, keep_final: bool, keep_entering: bool
) -> tuple[ScanOutput, Ssm | None, ChunkStates | None]:
    """Returns y and, if they are to be kept, the final state and the state entering each chunk (in bf16).

    Unless the gate `is_plain`, the first result is not gated, and has a row for every slot.
    """
    projection, tables, *_ = operands
    rows, chunks, heads = tables.scalars.shape[:3]
    rank, gates = layout.rank, is_plain(layout)

    def mamba3_forward(operands: Operands, initial: Ref, y: Ref, final: Ref, entering: Ref, **smem: Ref) -> None:
        projection, tables, bounds, angles, mimo_x = operands
        row, head = lax.axis_index("row"), lax.axis_index("head")
        key_s, state_s, x_s, written_s = smem["key_s"], smem["state_s"], smem["x_s"], smem["written_s"]
        keys, queries = (tiles.vector_set(which, head, layout) for which in (KEY, QUERY))

        # A step moves its inputs to registers first, so one buffer each is enough to load the next step's meanwhile.
        def fetch(chunk: Array | int) -> None:
            mosaic.fetch(
                smem["loaded"],
                *tiles.window_copies(projection, row, chunk, heads + head, smem["raw_x"], rank),
                (angles.at[row, chunk, head], smem["angles_s"]),
                (tables.scalars.at[row, chunk, head], smem["scalars_s"].at[chunk % 2]),
                (tiles.shared_vectors(tables.vectors, row, chunk, keys), smem["shared_key"]),
                (tiles.shared_vectors(tables.vectors, row, chunk, queries), smem["shared_query"]),
            )

        def fetch_gate(chunk: Array | int) -> None:
            mosaic.fetch(smem["gate_loaded"], (tiles.window(projection, row, chunk, head), smem["raw_z"]))

        def step(chunk: Array, state: Array) -> Array:
            scalars = smem["scalars_s"].at[chunk % 2]
            in_document = tiles.load_mask(bounds.at[row, chunk], tiles.EARLIER)
            state_s[...] = state.astype(bf16)
            plgpu.barrier_wait(smem["loaded"])
            cos, sin = tiles.cos_sin(mosaic.load(smem["angles_s"]))
            key_s[...] = tiles.head_vectors(smem["shared_key"], smem["bias_s"].at[KEY], cos, sin)
            query = tiles.head_vectors(smem["shared_query"], smem["bias_s"].at[QUERY], cos, sin)
            x = mosaic.load(smem["raw_x"])
            x_s[...] = x = x if rank == 1 else x * tiles.per_rank(smem["mimo_x_s"])
            written_s[...] = x * mosaic.per_row(scalars.at[WRITE], HEAD, bf16)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            pl.when(chunk + 1 < chunks)(lambda: fetch(chunk + 1))
            if keep_entering:
                plgpu.copy_smem_to_gmem(state_s, entering.at[row, chunk, head])

            state *= scalars[READ, CHUNK - 1]
            scores, out, weights = mosaic.multiply(
                Sum([(query, mosaic.transposed(key_s))]),
                Sum([(query, mosaic.transposed(state_s))]),
                meanwhile=lambda: tiles.pair_weights(scalars, in_document),
            )
            out *= mosaic.per_row(scalars.at[READ], HEAD)
            out += mosaic.load_wide(x_s) * mosaic.per_row(scalars.at[SKIP], HEAD)
            if gates:
                plgpu.barrier_wait(smem["gate_loaded"])
            scores *= weights
            if rank > 1:
                scores += tiles.cross_scores(scalars, QUERY, rank)
            out, state, gated = mosaic.multiply(
                Sum([(scores.astype(bf16), x_s)], out),
                Sum([(mosaic.transposed(written_s), key_s)], state),
                meanwhile=lambda: mosaic.silu(mosaic.load_wide(smem["raw_z"])) if gates else None,
            )
            smem["y_s"][...] = (out * gated if gates else out).astype(bf16)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem["y_s"], tiles.window(y, row, chunk, head))
            if gates:
                pl.when(chunk + 1 < chunks)(lambda: fetch_gate(chunk + 1))
            return state

        fetch(0)
        if gates:
            fetch_gate(0)
        smem["bias_s"][...] = tables.biases[head].astype(bf16)
        if rank > 1:
            smem["mimo_x_s"][...] = mimo_x[head].astype(bf16)
        plgpu.commit_smem()
        state = mosaic.zeros(HEAD, STATE) if initial is None else mosaic.load_direct(initial.at[row, head])
        state = lax.fori_loop(0, chunks, step, state)
        if keep_final:
            final[row, head] = state
        plgpu.wait_smem_to_gmem(0)

    y, final, entering = mosaic.kernel(
        mamba3_forward,
        write=[
            ((rows, projection.shape[1] if gates else chunks * CHUNK, heads * HEAD), bf16),
            ((rows, heads, HEAD, STATE), f32) if keep_final else None,
            ((rows, chunks, heads, HEAD, STATE), bf16) if keep_entering else None,
        ],
        # 112 KiB, so that two blocks share a multiprocessor.
        scratch_types={
            **dict.fromkeys(("shared_key", "shared_query", "key_s", "state_s"), mosaic.operand_buffer(CHUNK, STATE)),
            **{name: mosaic.operand_buffer(CHUNK, HEAD) for name in ("x_s", "written_s")},
            **{name: tiles.window_buffer() for name in ("raw_x", "y_s")},
            "raw_z": tiles.window_buffer() if gates else None,
            "angles_s": tiles.angle_buffer(),
            "scalars_s": plgpu.SMEM((2, *tables.scalars.shape[3:]), f32),
            "bias_s": plgpu.SMEM(tables.biases.shape[1:], bf16),
            "mimo_x_s": plgpu.SMEM((rank, HEAD), bf16) if rank > 1 else None,
            "loaded": plgpu.Barrier(num_arrivals=4 + rank),
            "gate_loaded": plgpu.Barrier() if gates else None,
        },
        grid={"row": rows, "head": heads},
    )(operands, initial)
    return y, final, entering
