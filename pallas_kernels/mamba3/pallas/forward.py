"""The forward kernel. One warpgroup walks one head of one segment, with the state in its registers."""

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ...common import mosaic, patches
from ...common.mosaic import Ref, Sum, bf16, f32
from ..gate import is_plain
from ..operands import ScanLayout, ScanOutput, Ssm
from ..tables import CHUNK, READ, SKIP, WRITE, ChunkStates, Operands
from ..terms import KEY, QUERY
from . import tiles
from .segments import TOGETHER, Cuts, OwnBuffers, Start, Unit, kernel, starting_state
from .states import find_start
from .tiles import ANGLES, HEAD, STATE, STILL, TURNING

VECTORS = {KEY: "key_s", QUERY: "query_s"}


def forward(
    operands: Operands,
    cuts: Cuts | None,
    initial: Ssm | None,
    layout: ScanLayout,
    *,
    keep_final: bool,
    keep_entering: bool,
) -> tuple[ScanOutput, Ssm | None, ChunkStates | None]:
    """Returns y and, if they are to be kept, the final state and the state entering each chunk (in bf16).

    Unless the gate `is_plain`, the first result is not gated, and has a row for every slot.
    """
    projection, tables, *_ = operands
    rows, chunks, heads = tables.scalars.shape[:3]
    rank, gates = layout.rank, is_plain(layout)

    def mamba3_forward(
        unit: Unit, smem: OwnBuffers, operands: Operands, start: Start, y: Ref, final: Ref, entering: Ref
    ) -> None:
        projection, tables, bounds, angles, mimo_x = operands
        row, _, head, first, stop = unit

        x_window, x_factor = patches.views(smem["x_s"])

        def shared(chunk: Array | int, side: int) -> Ref:
            return tiles.shared_vectors(tables.vectors, row, chunk, tiles.vector_set(side, head, layout))

        # Each input has one buffer, which is refilled once the step is done with it. Other warpgroups cover the wait.
        def fetch_small(chunk: Array | int) -> None:
            mosaic.fetch(
                smem["small_loaded"],
                (angles.radians.at[row, chunk, head], smem["radians_s"]),
                (angles.turns.at[row, chunk, head], smem["turns_s"].at[chunk % 2]),
                (tables.scalars.at[row, chunk, head], smem["scalars_s"].at[chunk % 2]),
            )

        def fetch_large(chunk: Array | int) -> None:
            x = tiles.window_copies(projection, row, chunk, heads + head, x_window, rank)
            mosaic.fetch(smem["vectors_loaded"], *((shared(chunk, side), smem[name]) for side, name in VECTORS.items()))
            mosaic.fetch(smem["x_loaded"], *x)

        def step(chunk: Array, state: Array) -> Array:
            names = "radians_s", "query_s", "key_s", "state_s", "y_s"
            radians_s, query_s, key_s, state_s, y_s = (mosaic.pinned(smem[name]) for name in names)
            x_s = mosaic.pinned(x_factor)
            scalars = smem["scalars_s"].at[chunk % 2]
            state_s[...] = state.astype(bf16)
            plgpu.barrier_wait(smem["small_loaded"])
            cos, sin = tiles.cos_sin(mosaic.load(radians_s))
            plgpu.barrier_wait(smem["vectors_loaded"])
            for side, vectors in ((KEY, key_s), (QUERY, query_s)):
                for half in (TURNING, STILL):  # Both at once would spill, and a few spills cost a tenth of the time.
                    biased = mosaic.load(vectors.at[:, half]) + tiles.per_rank(smem["bias_s"].at[side, ..., half])
                    vectors[:, half] = tiles.rotate(biased, cos, sin) if half is TURNING else biased
            plgpu.barrier_wait(smem["x_loaded"])
            if rank > 1:
                x_s[...] = mosaic.load(x_s) * tiles.per_rank(smem["mimo_x_s"])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            in_document = tiles.load_mask(bounds.at[row, chunk], tiles.EARLIER)
            if gates:
                mosaic.fetch(smem["z_loaded"], (tiles.window(projection, row, chunk, head), y_s))
            pl.when(chunk + 1 < stop)(lambda: fetch_small(chunk + 1))
            if keep_entering:
                plgpu.copy_smem_to_gmem(state_s, entering.at[row, chunk, head])

            # The state's product comes first: later, the compiler would keep a second copy of the state, and spill.
            written = mosaic.load(mosaic.transposed(x_s)) * mosaic.per_column(scalars.at[WRITE]).astype(bf16)
            state, scores, _ = mosaic.multiply(
                Sum([(written, key_s)], state * scalars[READ, CHUNK - 1]), Sum([(query_s, mosaic.transposed(key_s))])
            )
            scores *= tiles.pair_weights(scalars, in_document)
            if rank > 1:
                scores += tiles.cross_scores(scalars, QUERY, rank)
            scores = lax.optimization_barrier(scores.astype(bf16))
            out, _ = mosaic.multiply(Sum([(query_s, mosaic.transposed(state_s))]))
            out *= mosaic.per_row(scalars.at[READ], HEAD)
            out += mosaic.load_wide(x_s) * mosaic.per_row(scalars.at[SKIP], HEAD)
            out, _ = mosaic.multiply(Sum([(scores, x_s)], out))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
            pl.when(chunk + 1 < stop)(lambda: fetch_large(chunk + 1))

            if gates:
                plgpu.barrier_wait(smem["z_loaded"])
                out *= tiles.gate(mosaic.load_wide(y_s))[0]
            y_s[...] = out.astype(bf16)
            turn = tiles.load_turn(smem["turns_s"].at[chunk % 2], backwards=False)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(y_s, tiles.window(y, row, chunk, head))
            return tiles.turn_state(state, turn)

        fetch_small(first)
        fetch_large(first)
        smem["bias_s"][...] = tables.biases[head].astype(bf16)
        if rank > 1:
            smem["mimo_x_s"][...] = mimo_x[head].astype(bf16)
        plgpu.commit_smem()
        state = lax.fori_loop(first, stop, step, starting_state(unit, start, backwards=False))
        if keep_final:
            pl.when(stop == chunks)(lambda: mosaic.store(final.at[row, head], state))
        plgpu.wait_smem_to_gmem(0)

    y, final, entering = kernel(
        mamba3_forward,
        write=[
            ((rows, projection.shape[1] if gates else chunks * CHUNK, heads * HEAD), bf16),
            ((rows, heads, HEAD, STATE), f32) if keep_final else None,
            ((rows, chunks, heads, HEAD, STATE), bf16) if keep_entering else None,
        ],
        # Keys and queries replace B and C, and y replaces z. So SISO needs 72 KiB, and three warpgroups fit.
        buffers={
            **dict.fromkeys(("query_s", "key_s", "state_s"), mosaic.operand_buffer(CHUNK, STATE)),
            "x_s": tiles.factor_buffer(),
            "y_s": tiles.window_buffer(),
            "radians_s": tiles.angle_buffer(),
            "turns_s": plgpu.SMEM((2, ANGLES), f32),
            "scalars_s": plgpu.SMEM((2, *tables.scalars.shape[3:]), f32),
            "bias_s": plgpu.SMEM(tables.biases.shape[1:], bf16),
            "mimo_x_s": plgpu.SMEM((rank, HEAD), bf16) if rank > 1 else None,
            "small_loaded": plgpu.Barrier(num_arrivals=3),
            "vectors_loaded": plgpu.Barrier(num_arrivals=2),
            "x_loaded": plgpu.Barrier(num_arrivals=rank),
            "z_loaded": plgpu.Barrier() if gates else None,
        },
        operands=operands,
        together=TOGETHER if rank == 1 else TOGETHER - 1,
    )(operands, find_start(operands, cuts, initial, layout))
    return y, final, entering
