"""The second backward kernel: every other gradient, for all chunks in parallel.

A block takes one chunk and loops over the heads. So the gradients of B, C and the angle speeds, which all heads share,
are summed in registers in a fixed order and never stored per head.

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
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from ..terms import KEY, QUERY
from . import tiles
from .operands import Tables
from .tiles import ANGLES, CHUNK, HEAD, STATE, Ref, Sum, bf16, f32

SIDES = KEY, QUERY
# What is summed along each token's row of a tile. The first three pairs have one row per side.
ROW_SUMS = PAIRS, _, SCALE, _, STEP, _, SKIP, KEPT = range(8)
TURNING, STILL = pl.ds(0, 2 * ANGLES), pl.ds(2 * ANGLES, STATE - 2 * ANGLES)


class Inputs(NamedTuple):
    projection: Ref
    d_y: Ref
    bounds: Ref
    angles: Ref
    tables: Tables
    ones: Ref
    states: tuple[Ref, Ref]


class Outputs(NamedTuple):
    d_projection: Ref
    d_shared: Ref
    d_bias: Ref
    d_speed: Ref
    row_sums: Ref


def chunk_gradients(
    projection: Float[Array, "rows length width"],
    tables: Tables,
    bounds: Int[Array, "rows chunks 5 64"],
    angles: Float[Array, "rows chunks heads 64 32"],
    entering: Float[Array, "rows chunks heads 64 128"],
    d_leaving: Float[Array, "rows chunks heads 64 128"],
    d_y: Float[Array, "rows length inner"],
) -> tuple[Float[Array, "rows length width"], Tables]:
    """Returns the gradients of the projection, with only the columns of z and x written, and of the tables."""
    rows, chunks, heads = tables.scalars.shape[:3]

    def mamba3_chunk_gradients(inputs: Inputs, outputs: Outputs, **smem: Ref) -> None:
        for side in SIDES:
            pl.when(lax.axis_index("side") == side)(functools.partial(_run_side, side, inputs, outputs, smem))

    (outputs,) = plgpu.kernel(
        mamba3_chunk_gradients,
        out_type=[
            Outputs(
                d_projection=jax.ShapeDtypeStruct(projection.shape, bf16),
                d_shared=jax.ShapeDtypeStruct(tables.vectors.shape, bf16),
                d_bias=jax.ShapeDtypeStruct((rows, chunks, heads, len(SIDES), STATE), f32),
                d_speed=jax.ShapeDtypeStruct((len(SIDES), *tables.speed.shape), f32),
                row_sums=jax.ShapeDtypeStruct((len(ROW_SUMS), rows, chunks, heads, CHUNK), f32),
            )
        ],
        scratch_types={
            "shared": tiles.operand_buffer(len(SIDES), CHUNK, STATE),
            "vectors": tiles.operand_buffer(len(SIDES), CHUNK, STATE),
            "values": tiles.operand_buffer(len(SIDES), CHUNK, HEAD),
            "states": tiles.operand_buffer(2, len(SIDES), HEAD, STATE),
            "result": tiles.window_buffer(len(SIDES)),
            **{name: tiles.window_buffer() for name in ("raw_z", "raw_x", "raw_d_y")},
            "angles": tiles.angle_buffer(),
            "earlier": tiles.operand_buffer(CHUNK, CHUNK, swizzle=64),
            "torques": tiles.operand_buffer(5, CHUNK, ANGLES, swizzle=64),
            "ones": tiles.operand_buffer(8, CHUNK),
            "scalars": plgpu.SMEM((2, len(SIDES), len(tiles.SCALARS), CHUNK), f32),
            "bias": plgpu.SMEM((len(SIDES), STATE), bf16),
            "constants_loaded": plgpu.Barrier(num_arrivals=3),
            "loaded": plgpu.Barrier(num_arrivals=8),
            "states_loaded": plgpu.Barrier(num_arrivals=len(SIDES), num_barriers=2),
            "ready": plgpu.Barrier(num_arrivals=len(SIDES)),
            "released": plgpu.Barrier(num_arrivals=len(SIDES)),
        },
        grid=(rows, chunks),
        grid_names=("row", "chunk"),
        num_threads=len(SIDES),
        thread_name="side",
        compiler_params=tiles.COMPILER_PARAMS,
    )(
        Inputs(
            projection=projection,
            d_y=d_y,
            bounds=bounds,
            angles=angles,
            tables=tables._replace(biases=tables.biases.astype(bf16)),
            ones=jnp.ones((8, CHUNK), bf16),
            states=(d_leaving, entering),
        )
    )
    sums = outputs.row_sums
    d_scalars = [
        math.log(2) * (sums[PAIRS + QUERY]),
        -math.log(2) * sums[PAIRS + KEY],
        sums[SCALE + QUERY] + jnp.where(jnp.arange(CHUNK) == CHUNK - 1, sums[KEPT].sum(axis=-1, keepdims=True), 0),
        sums[SCALE + KEY],
        sums[SKIP],
        math.tau * (sums[STEP + QUERY] + sums[STEP + KEY]),
    ]
    return outputs.d_projection, Tables(
        vectors=outputs.d_shared,
        biases=outputs.d_bias.sum(axis=(0, 1)),
        speed=math.tau * outputs.d_speed.sum(axis=0),
        scalars=jnp.stack(d_scalars, axis=3),
    )


def _torque(vectors: Array, d_vectors: Array) -> Array:
    """The gradient of the angle by which `vectors` were turned."""
    (real, imaginary), (d_real, d_imaginary) = tiles.halves(vectors), tiles.halves(d_vectors)
    return d_imaginary * real - d_real * imaginary


def _run_side(side: int, inputs: Inputs, outputs: Outputs, smem: dict[str, Ref]) -> None:
    row, chunk = lax.axis_index("row"), lax.axis_index("chunk")
    tables, heads = inputs.tables, inputs.tables.scalars.shape[2]
    vectors, other_vectors = smem["vectors"].at[side], smem["vectors"].at[1 - side]
    values, other_values = smem["values"].at[side], smem["values"].at[1 - side]
    result_s = smem["result"].at[side]

    def fetch(head: Array | int) -> None:
        copies = [
            (tables.scalars.at[row, chunk, head], smem["scalars"].at[head % 2, side]),
            (tables.biases.at[head, side], smem["bias"].at[side]),
        ]
        if side == QUERY:
            copies.append((tiles.window(inputs.projection, row, chunk, head), smem["raw_z"]))
            copies.append((tiles.window(inputs.d_y, row, chunk, head), smem["raw_d_y"]))
        else:
            copies.append((tiles.window(inputs.projection, row, chunk, heads + head), smem["raw_x"]))
            copies.append((inputs.angles.at[row, chunk, head], smem["angles"]))
        tiles.fetch(smem["loaded"], *copies)

    def fetch_state(head: Array | int) -> None:
        copy = inputs.states[side].at[row, chunk, head], smem["states"].at[head % 2, side]
        tiles.fetch(smem["states_loaded"].at[head % 2], copy)

    def step(head: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_turning_sum, d_still_sum, d_speed = carry
        scalars, state = smem["scalars"].at[head % 2, side], smem["states"].at[head % 2, side]

        def store_row_sum(which: int, tile: Array) -> None:
            outputs.row_sums[which, row, chunk, head] = tile.sum(axis=1)

        # Each side makes its own operands, and then both read all four.
        plgpu.barrier_wait(smem["loaded"])
        cos, sin = tiles.cos_sin(tiles.load(smem["angles"]))
        own_vectors = tiles.head_vectors(smem["shared"].at[side], smem["bias"].at[side], cos, sin)
        pl.when(head > 0)(lambda: plgpu.barrier_wait(smem["released"]))
        vectors[...] = own_vectors
        if side == QUERY:
            half_z, d_y = tiles.load_wide(smem["raw_z"]) * 0.5, tiles.load(smem["raw_d_y"])
            tanh = jnp.tanh(half_z)
            silu = half_z + half_z * tanh
            values[...] = d_y * silu.astype(bf16)
            sigmoid = 0.5 + 0.5 * tanh
            d_gate = d_y * (sigmoid + silu * (0.5 - 0.5 * tanh)).astype(bf16)
        else:
            values[...] = tiles.load(smem["raw_x"])
        plgpu.barrier_wait(smem["states_loaded"].at[head % 2])
        if side == KEY:
            # The pairs that span the whole chunk, from the state entering it to the one leaving it.
            d_leaving, entering = (tiles.load_wide(smem["states"].at[head % 2, i]) for i in SIDES)
            store_row_sum(KEPT, entering * d_leaving)
            spanning = (_torque(d_leaving, entering) * scalars[tiles.READ, CHUNK - 1]).astype(bf16)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem["ready"])
        plgpu.barrier_wait(smem["ready"])
        pl.when(head + 1 < heads)(lambda: fetch(head + 1))

        scores, d_scores, weights = tiles.multiply(
            Sum([(vectors, tiles.transposed(other_vectors))]),
            Sum([(values, tiles.transposed(other_values))]),
            meanwhile=lambda: tiles.pair_weights(scalars, in_document, transposed=side == KEY),
        )
        scores *= weights
        pair_gradients = scores * d_scores
        scores, d_scores = scores.astype(bf16), (d_scores * weights).astype(bf16)
        result, _ = tiles.multiply(
            Sum([(vectors, tiles.transposed(state))]), meanwhile=lambda: store_row_sum(PAIRS + side, pair_gradients)
        )
        scale = tiles.per_row(scalars.at[tiles.READ if side == QUERY else tiles.WRITE], HEAD)
        own, other = tiles.load_wide(values), tiles.load_wide(other_values)
        store_row_sum(SCALE + side, own * result)
        if side == KEY:
            store_row_sum(SKIP, own * other)
        scaled = tiles.load(values) * scale.astype(bf16)
        result = result * scale + other * tiles.per_row(scalars.at[tiles.SKIP], HEAD)
        result, d_turning, _ = tiles.multiply(
            Sum([(scores, other_values)], result), Sum([(scaled, state.at[:, TURNING])])
        )
        if side == KEY:
            outside = tiles.widen(spanning) - _torque(tiles.load_wide(vectors.at[:, TURNING]), d_turning)
            smem["torques"][4] = outside.astype(bf16)

        def store_result() -> None:
            result_s[...] = result.astype(bf16) * d_gate if side == QUERY else result.astype(bf16)

        d_turning, _ = tiles.multiply(
            Sum([(d_scores, other_vectors.at[:, TURNING])], d_turning), meanwhile=store_result
        )

        def finish_turning() -> tuple[Array, Array]:
            torque = _torque(tiles.load_wide(vectors.at[:, TURNING]), d_turning)
            if side == KEY:
                torque += outside
            smem["torques"][2 * side], smem["torques"][2 * side + 1] = tiles.split_precision(torque, bf16)
            return torque, tiles.turn(d_turning, tiles.widen(cos), -tiles.widen(sin))

        d_still, (torque, d_turning) = tiles.multiply(
            Sum([(scaled, state.at[:, STILL]), (d_scores, other_vectors.at[:, STILL])]), meanwhile=finish_turning
        )
        plgpu.commit_smem()
        plgpu.barrier_arrive(smem["released"])
        plgpu.copy_smem_to_gmem(
            result_s, tiles.window(outputs.d_projection, row, chunk, (head if side == QUERY else heads + head))
        )

        # Sums over tokens run on the tensor cores: of d_vectors for the bias, and of the torques for the angle steps.
        state[...] = jnp.concatenate([d_turning, d_still], axis=1).astype(bf16)
        plgpu.commit_smem()
        sums = [(tiles.transposed(smem["earlier"]), smem["torques"].at[2 * side + part]) for part in range(2)]
        if side == KEY:
            sums.append((smem["earlier"], smem["torques"].at[4]))
        speed = tiles.load_direct(tables.speed.at[row, chunk])
        d_step, d_bias, (d_turning_sum, d_still_sum) = tiles.multiply(
            Sum(sums, torque),
            Sum([(tiles.transposed(state), tiles.transposed(smem["ones"]))]),
            meanwhile=lambda: (d_turning_sum + d_turning, d_still_sum + d_still),
        )
        outputs.d_bias[row, chunk, head, side] = d_bias.max(axis=1)
        store_row_sum(STEP + side, d_step * speed)
        d_speed += d_step * tiles.per_row(scalars.at[tiles.DT], ANGLES)
        plgpu.commit_smem()
        pl.when(head + 2 < heads)(lambda: fetch_state(head + 2))
        return d_turning_sum, d_still_sum, d_speed

    tiles.fetch(
        smem["constants_loaded"], (tiles.shared_vectors(tables.vectors, row, chunk, side), smem["shared"].at[side])
    )
    fetch(0)
    for head in range(min(2, heads)):
        fetch_state(head)
    in_document = tiles.load_mask(inputs.bounds.at[row, chunk], tiles.EARLIER if side == QUERY else tiles.LATER)
    if side == QUERY:
        tiles.fetch(smem["constants_loaded"], (inputs.ones, smem["ones"]))
        smem["earlier"][...] = tiles.mask_matrix(in_document, bf16)
    plgpu.barrier_wait(smem["constants_loaded"])
    start = tiles.zeros(CHUNK, 2 * ANGLES), tiles.zeros(CHUNK, STATE - 2 * ANGLES), tiles.zeros(CHUNK, ANGLES)
    *d_shared, outputs.d_speed[side, row, chunk] = lax.fori_loop(0, heads, step, start)
    plgpu.barrier_wait(smem["released"])
    vectors[...] = jnp.concatenate(d_shared, axis=1).astype(bf16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(vectors, tiles.shared_vectors(outputs.d_shared, row, chunk, side))
    plgpu.wait_smem_to_gmem(0)
