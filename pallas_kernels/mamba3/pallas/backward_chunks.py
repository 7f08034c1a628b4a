"""The second backward kernel: every other gradient, for all chunks in parallel.

A block takes one chunk and loops over the heads of one group. So the gradients of B, C and the angle speeds, which
those heads share, are summed in registers in a fixed order and never stored per head.

Its two warpgroups run nearly the same code, because the backward pass is symmetric:

    side     own vectors   own values   state               gives
    query    q             d_out        entering            out (hence dz), dq
    key      k             x            d_leaving           dx, dk

With W the pair weights (transposed on the key side) and `scale` the read or write factors, each side computes

    result    = scale (vectors state^T) + ((vectors other_vectors^T) W) other_values + skip other_values
    d_vectors = scale (values state)    + ((values other_values^T) W) other_vectors

A token's angle step turns the pairs that it lies between. Its gradient is summed from exactly those pairs, or from
terms that cancel exactly, and never carried along the row, so its error does not grow with the length.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from ...common import mosaic, patches
from ...common.mosaic import Ref, Sum, bf16, f16, f32
from ..gate import is_plain
from ..operands import ScanLayout, ScanOutput
from ..tables import CHUNK, DT, READ, SKIP, WRITE, ChunkStates, Operands, Tables
from ..terms import KEY, QUERY
from . import tiles
from .bounds import angle_bounds
from .tiles import ANGLES, HEAD, STATE

SIDES = KEY, QUERY
# What is summed along each token's row of a tile. The first three pairs have one row per side.
# MIMO adds one for each rank, the gradient of the queries' `CROSS` rows.
ROW_SUMS = PAIRS, _, SCALE, _, STEP, _, D_SKIP, KEPT = range(8)
TURNING, STILL = pl.ds(0, 2 * ANGLES), pl.ds(2 * ANGLES, STATE - 2 * ANGLES)


class Inputs(NamedTuple):
    projection: Ref
    d_y: Ref
    bounds: Ref
    angle_bounds: Ref | None
    angles: Ref
    mimo_x: Ref | None
    tables: Tables
    ones: Ref
    entering: Ref
    d_leaving: Ref | None


class Outputs(NamedTuple):
    """References in the kernel, and arrays after it. `d_bias` is per chunk, and `d_speed` per side, in radians."""

    d_projection: Ref
    d_shared: Ref
    d_bias: Ref
    d_speed: Ref
    row_sums: Ref


def chunk_gradients(
    operands: Operands, entering: ChunkStates, d_leaving: ChunkStates | Ref, d_y: ScanOutput, layout: ScanLayout
) -> Outputs:
    """Returns the projection's gradient, with only the columns of z and x written, and what `table_gradients` takes.

    Unless the gate `is_plain`, `d_y` has a row for every slot, and so has `d_projection`: that slot's gradient of x.
    If `d_leaving` is a reference, it holds the parked gradients, and is written in place of `d_projection`.
    """
    projection, tables, bounds, angles, mimo_x = operands
    rows, chunks, heads = tables.scalars.shape[:3]
    rank, gates, park = layout.rank, is_plain(layout), isinstance(d_leaving, jax.Ref)
    grid = {"row": rows, **({"group": layout.groups} if layout.groups > 1 else {}), "chunk": chunks}
    rank_of = np.arange(CHUNK) * rank // CHUNK

    def mamba3_chunk_gradients(inputs: Inputs, outputs: Outputs, **smem: Ref) -> None:
        _kernel(inputs, outputs._replace(d_projection=d_leaving) if park else outputs, smem, layout)

    outputs: Outputs
    (outputs,) = mosaic.kernel(
        mamba3_chunk_gradients,
        write=[
            Outputs(
                d_projection=None if park else (projection.shape if gates else d_y.shape, bf16),
                d_shared=(tables.vectors.shape, bf16),
                d_bias=((rows, chunks, *tables.biases.shape), f32),
                d_speed=((len(SIDES) * layout.groups, *tables.speed.shape), f32),
                row_sums=((len(ROW_SUMS) + (rank if rank > 1 else 0), rows, chunks, heads, CHUNK), f32),
            )
        ],
        scratch_types={
            "shared": mosaic.operand_buffer(len(SIDES), CHUNK, STATE),
            "vectors": mosaic.operand_buffer(len(SIDES), CHUNK, STATE),
            "values": mosaic.operand_buffer(len(SIDES), CHUNK, HEAD),
            "states": mosaic.operand_buffer(2, len(SIDES), HEAD, STATE),
            "result": tiles.window_buffer(len(SIDES)) if gates else tiles.window_buffer(),
            "raw_z": tiles.window_buffer() if gates else None,
            **{name: tiles.window_buffer() for name in ("raw_x", "raw_d_y")},
            "angles": tiles.angle_buffer(),
            "earlier": mosaic.operand_buffer(CHUNK, CHUNK, swizzle=64),
            "token_d_angles": mosaic.operand_buffer(len(SIDES), 2, CHUNK, ANGLES, swizzle=64),
            "outside": mosaic.operand_buffer(CHUNK, ANGLES, swizzle=64),
            "speed": tiles.angle_buffer(),
            "ones": mosaic.operand_buffer(8, CHUNK),
            "scalars": plgpu.SMEM((2, *tables.scalars.shape[3:]), f32),
            "bias": plgpu.SMEM(tables.biases.shape[1:], bf16),
            "mimo_x": plgpu.SMEM((rank, HEAD), bf16) if rank > 1 else None,
            "constants_loaded": plgpu.Barrier(num_arrivals=3),
            "loaded": plgpu.Barrier(num_arrivals=4 + gates + rank + (rank > 1)),
            "states_loaded": plgpu.Barrier(num_arrivals=len(SIDES), num_barriers=2),
            "ready": plgpu.Barrier(num_arrivals=len(SIDES)),
            "released": plgpu.Barrier(num_arrivals=len(SIDES)),
        },
        grid=grid,
        num_threads=len(SIDES),
        thread_name="side",
    )(
        Inputs(
            projection=projection,
            d_y=d_y,
            bounds=bounds,
            angle_bounds=angle_bounds(bounds, rank) if rank > 1 else None,
            angles=angles,
            mimo_x=None if mimo_x is None else mimo_x.astype(bf16),
            tables=tables._replace(biases=tables.biases.astype(bf16)),
            ones=jnp.asarray(np.arange(8)[:, None] == rank_of, bf16) if rank > 1 else jnp.ones((8, CHUNK), bf16),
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
    if rank > 1:  # The keys' rows only repeat the queries', and the forward pass never reads them.
        d_scalars += [jnp.zeros_like(sums[D_SKIP])] * rank + list(sums[len(ROW_SUMS) :])
    return Tables(
        vectors=outputs.d_shared,
        biases=outputs.d_bias.sum(axis=(0, 1)),
        speed=math.tau * outputs.d_speed.sum(axis=0),
        scalars=jnp.stack(d_scalars, axis=3),
    )


def _angle_gradient(vectors: Array, d_vectors: Array) -> Array:
    """The gradient of the angle by which `vectors` were turned."""
    (real, imaginary), (d_real, d_imaginary) = tiles.halves(vectors), tiles.halves(d_vectors)
    return d_imaginary * real - d_real * imaginary


def _kernel(inputs: Inputs, outputs: Outputs, smem: dict[str, Ref], layout: ScanLayout) -> None:
    # `side` is a run-time value so that both warpgroups run one copy of the code. Two would not fit the I-cache.
    row, chunk, side = (lax.axis_index(name) for name in ("row", "chunk", "side"))
    tables, heads, rank, gates = inputs.tables, layout.heads, layout.rank, is_plain(layout)
    is_key, is_query = side == KEY, side == QUERY
    group_size = heads // layout.groups
    first = lax.axis_index("group") * group_size if layout.groups > 1 else 0
    stop, vector_set = first + group_size, tiles.vector_set(side, first, layout)

    def fetch(head: Array | int) -> None:
        @pl.when(is_query)
        def _() -> None:
            mosaic.fetch(
                smem["loaded"],
                *([(tiles.window(inputs.projection, row, chunk, head), smem["raw_z"])] if gates else []),
                (tiles.window(inputs.d_y, row, chunk, head), smem["raw_d_y"]),
                (tables.scalars.at[row, chunk, head], smem["scalars"].at[head % 2]),
            )

        @pl.when(is_key)
        def _() -> None:
            mosaic.fetch(
                smem["loaded"],
                *tiles.window_copies(inputs.projection, row, chunk, heads + head, smem["raw_x"], rank),
                (inputs.angles.at[row, chunk, head], smem["angles"]),
                (tables.biases.at[head], smem["bias"]),
                *([] if inputs.mimo_x is None else [(inputs.mimo_x.at[head], smem["mimo_x"])]),
            )

    def fetch_state(head: Array | int) -> None:
        if inputs.d_leaving is None:
            d_leaving = tiles.wide_window(outputs.d_projection, row, chunk, tiles.parking_place(head, heads))
        else:
            d_leaving = inputs.d_leaving.at[row, chunk, head]
        for owner, source in zip(SIDES, (d_leaving, inputs.entering.at[row, chunk, head]), strict=True):
            copy = source, smem["states"].at[head % 2, owner]
            pl.when(side == owner)(functools.partial(mosaic.fetch, smem["states_loaded"].at[head % 2], copy))

    def step(head: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_turning_sum, d_still_sum, d_speed = carry
        scalars, states = smem["scalars"].at[head % 2], smem["states"].at[head % 2]
        vectors, other_vectors = (mosaic.pinned(smem["vectors"]).at[owner] for owner in (side, 1 - side))
        values, other_values = (mosaic.pinned(smem["values"]).at[owner] for owner in (side, 1 - side))
        result_s = mosaic.pinned(smem["result"]).at[side] if gates else mosaic.pinned(smem["result"])
        d_angles, outside_s = mosaic.pinned(smem["token_d_angles"]), mosaic.pinned(smem["outside"])
        state = states.at[side]

        def store_row_sum(which: Array | int, tile: Array) -> None:
            outputs.row_sums[which, row, chunk, head] = tile.sum(axis=1)

        def store_d_cross(d_scores: Array) -> None:
            size = CHUNK // rank
            for r in range(rank):
                store_row_sum(len(ROW_SUMS) + r, tiles.own_token(d_scores[:, r * size : (r + 1) * size]))

        def d_angle_of(d_turning: Array) -> Array:
            return _angle_gradient(mosaic.load_wide(vectors.at[:, TURNING]), d_turning)

        # Each side makes its own operands, and then both read all four. Registers are short, so the result's last
        # factor waits in the result's buffer.
        plgpu.barrier_wait(smem["loaded"])
        plgpu.barrier_wait(smem["states_loaded"].at[head % 2])
        cos, sin = tiles.cos_sin(mosaic.load(mosaic.pinned(smem["angles"])))
        own_vectors = tiles.head_vectors(mosaic.pinned(smem["shared"]).at[side], smem["bias"].at[side], cos, sin)
        plgpu.barrier_wait(smem["released"])
        vectors[...] = own_vectors

        @pl.when(is_query)
        def _() -> None:
            if not gates:
                values[...] = mosaic.load(mosaic.pinned(smem["raw_d_y"]))
                return
            half_z = mosaic.load_wide(mosaic.pinned(smem["raw_z"])) * 0.5
            d_y = mosaic.load(mosaic.pinned(smem["raw_d_y"]))
            tanh = jnp.tanh(half_z)
            silu, sigmoid = half_z + half_z * tanh, 0.5 + 0.5 * tanh
            values[...] = d_y * silu.astype(bf16)
            result_s[...] = d_y * (sigmoid + silu * (0.5 - 0.5 * tanh)).astype(bf16)

        @pl.when(is_key)
        def _() -> None:
            x = mosaic.load(mosaic.pinned(smem["raw_x"]))
            values[...] = x if rank == 1 else x * tiles.per_rank(smem["mimo_x"])
            if gates:
                result_s[...] = (mosaic.zeros(CHUNK, HEAD) + 1).astype(bf16)
            # The pairs that span the whole chunk, from the state entering it to the one leaving it.
            d_leaving, entering = (mosaic.load_wide(states.at[owner]) for owner in SIDES)
            store_row_sum(KEPT, entering * d_leaving)
            outside_s[...] = (_angle_gradient(d_leaving, entering) * scalars[READ, CHUNK - 1]).astype(bf16)

        plgpu.commit_smem()
        plgpu.barrier_arrive(smem["ready"])
        plgpu.barrier_wait(smem["ready"])
        pl.when(head + 1 < stop)(lambda: fetch(head + 1))

        # The products are taken a few at a time: with more accumulators at once, the sums over heads would spill.
        scores, d_scores, weights = mosaic.multiply(
            Sum([(vectors, mosaic.transposed(other_vectors))]),
            Sum([(values, mosaic.transposed(other_values))]),
            meanwhile=lambda: tiles.pair_weights(scalars, lax.optimization_barrier(in_document), transposed=is_key),
        )
        scores *= weights
        pair_gradients = scores * d_scores
        if rank > 1:
            scores += tiles.cross_scores(scalars, side, rank)
            pl.when(is_query)(functools.partial(store_d_cross, d_scores))
        scores, d_scores = scores.astype(bf16), (d_scores * weights).astype(bf16)
        result, _ = mosaic.multiply(
            Sum([(vectors, mosaic.transposed(state))]), meanwhile=lambda: store_row_sum(PAIRS + side, pair_gradients)
        )
        scale = mosaic.per_row(scalars.at[jnp.where(is_query, READ, WRITE)], HEAD)
        store_row_sum(SCALE + side, mosaic.load_wide(values) * result)
        result = result * scale + mosaic.load_wide(other_values) * mosaic.per_row(scalars.at[SKIP], HEAD)
        result, scaled = mosaic.multiply(
            Sum([(scores, other_values)], result), meanwhile=lambda: mosaic.load(values) * scale.astype(bf16)
        )
        if gates:
            result_s[...] = mosaic.load(result_s) * result.astype(bf16)
        else:

            @pl.when(is_key)
            def _() -> None:
                result_s[...] = result.astype(bf16)

        pl.when(is_query)(lambda: store_row_sum(D_SKIP, mosaic.load_wide(values) * mosaic.load_wide(other_values)))
        d_turning, _ = mosaic.multiply(Sum([(scaled, state.at[:, TURNING])]))

        def pairs_leaving() -> Array:
            """These end after the chunk, so a token's angle step turns those that begin before it, not after."""
            outside = mosaic.load_wide(outside_s) - d_angle_of(d_turning)
            outside_s[...] = outside.astype(bf16)
            return outside

        outside = lax.cond(is_key, pairs_leaving, lambda: mosaic.zeros(CHUNK, ANGLES))
        d_turning, _ = mosaic.multiply(Sum([(d_scores, other_vectors.at[:, TURNING])], d_turning))
        d_angles[side, 0], d_angles[side, 1] = tiles.split_precision(d_angle_of(d_turning) + outside, bf16)
        d_turning = tiles.rotate(d_turning, patches.widen(cos), -patches.widen(sin))
        d_turning_sum, d_turning = lax.optimization_barrier((d_turning_sum + d_turning, d_turning.astype(bf16)))
        d_still, _ = mosaic.multiply(Sum([(scaled, state.at[:, STILL]), (d_scores, other_vectors.at[:, STILL])]))
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem["released"])

        def send_result(block: Array) -> None:
            plgpu.copy_smem_to_gmem(result_s, tiles.window(outputs.d_projection, row, chunk, block))

        if gates:
            send_result(jnp.where(is_query, head, heads + head))
        else:
            pl.when(is_key)(lambda: send_result(head))

        # Sums over tokens run on the tensor cores: of d_vectors for the bias, and of the d_angles for the angle steps.
        state[...] = jnp.concatenate([d_turning, d_still.astype(bf16)], axis=1)
        d_still_sum = lax.optimization_barrier(d_still_sum + d_still)
        plgpu.commit_smem()

        def sum_over_tokens(*more: tuple[Ref, Ref]) -> tuple[Array, Array]:
            later = [(mosaic.transposed(smem["earlier"]), d_angles.at[side, part]) for part in range(2)]
            d_step, d_bias, _ = mosaic.multiply(
                Sum([*later, *more]), Sum([(mosaic.transposed(state), mosaic.transposed(smem["ones"]))])
            )
            return d_step, d_bias

        d_step, d_bias = lax.cond(is_key, lambda: sum_over_tokens((smem["earlier"], outside_s)), sum_over_tokens)
        d_step += mosaic.load_wide(d_angles.at[side, 0]) + mosaic.load_wide(d_angles.at[side, 1])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()
        pl.when(head + 2 < stop)(lambda: fetch_state(head + 2))
        if rank == 1:
            outputs.d_bias[row, chunk, head, side] = d_bias.max(axis=1)
        else:
            for r in range(rank):
                own_column = jnp.where(mosaic.index(1, (STATE, 8)) == r, d_bias, 0.0)
                outputs.d_bias[row, chunk, head, side, r] = own_column.sum(axis=1)
        store_row_sum(STEP + side, d_step * mosaic.load(mosaic.pinned(smem["speed"])).astype(f32))
        return d_turning_sum, d_still_sum, d_speed + d_step * mosaic.per_row(scalars.at[DT], ANGLES)

    shared = tiles.shared_vectors(tables.vectors, row, chunk, vector_set)
    mosaic.fetch(smem["constants_loaded"], (shared, smem["shared"].at[side]))
    fetch(first)
    for ahead in range(min(2, group_size)):
        fetch_state(first + ahead)
    in_document = tiles.load_mask(inputs.bounds.at[row, chunk], jnp.where(is_query, tiles.EARLIER, tiles.LATER))

    @pl.when(is_query)
    def _() -> None:
        mosaic.fetch(smem["constants_loaded"], (inputs.ones, smem["ones"]))
        bounds = inputs.angle_bounds
        earlier = in_document if bounds is None else tiles.load_mask(bounds.at[row, chunk], tiles.EARLIER)
        smem["earlier"][...] = tiles.mask_matrix(earlier, bf16)
        smem["speed"][...] = mosaic.load_direct(tables.speed.at[row, chunk]).astype(f16)

    plgpu.barrier_arrive(smem["released"])
    plgpu.barrier_wait(smem["constants_loaded"])
    start = mosaic.zeros(CHUNK, 2 * ANGLES), mosaic.zeros(CHUNK, STATE - 2 * ANGLES), mosaic.zeros(CHUNK, ANGLES)
    *d_shared, outputs.d_speed[vector_set, row, chunk] = lax.fori_loop(first, stop, step, start)
    plgpu.barrier_wait(smem["released"])
    vectors = smem["vectors"].at[side]
    vectors[...] = jnp.concatenate(d_shared, axis=1).astype(bf16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(vectors, tiles.shared_vectors(outputs.d_shared, row, chunk, vector_set))
    plgpu.wait_smem_to_gmem(0)
