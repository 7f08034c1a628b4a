"""The gradients of B, C, their biases and the angle steps, for all chunks and blocks of channels in parallel.

A program takes the keys' or the queries' side, and loops over the heads of one group. So what they share is summed in
registers, in a fixed order.

A token's angle step turns the pairs that it lies between: those from the entering state or an earlier key, to the
leaving state or a query that is not earlier. Summing the angle gradients of all queries from the token on also
takes in pairs that lie wholly there. Those of the pairs' keys cancel them: both come from the same rounded factors.
Nothing is carried along the row, so the error does not grow with the length.
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from ..operands import ScanOutput
from ..tables import ChunkStates, Operands
from . import prefetch, tiles
from .sizes import Sizes
from .tiles import BLOCK, CHUNK, DT, KEY, PAIRS, QUERY, TAU


def vector_gradients(
    sizes: Sizes,
    operands: Operands,
    d_y: ScanOutput,
    entering: ChunkStates,
    d_leaving: ChunkStates,
    d_scores: Float[Array, "rows chunks heads 64 64"],
    spanning: Float[Array, "rows chunks heads angles"],
) -> tuple[Array, Array, Array, Float[Array, "rows chunks heads 64"]]:
    """Returns the gradients of the tables' vectors, biases and speed, and of the `DT` row of their scalars."""
    projection, tables, documents, angles, _ = operands
    d_vectors, d_biases, d_speed, d_dt = tiles.launch(
        mamba3_vector_gradients,
        sizes.rows * sizes.chunks * sizes.groups * sizes.blocks * 2,
        read=(projection, d_y, *tables, documents, angles, entering, d_leaving, d_scores, spanning),
        write=[
            (tables.vectors.shape, jnp.bfloat16),
            ((sizes.rows, sizes.chunks, *tables.biases.shape), jnp.float32),
            ((sizes.rows, sizes.chunks, 2 * sizes.groups, *tables.speed.shape[2:]), jnp.float32),
            ((sizes.rows, sizes.chunks, sizes.heads, 2 * sizes.turning, CHUNK.value), jnp.float32),
        ],
        S=sizes,
    )
    return d_vectors, d_biases.sum(axis=(0, 1)), d_speed.sum(axis=2), d_dt.sum(axis=3)


@triton.jit
def mamba3_vector_gradients(
    projection, d_y, vectors, biases, speed, scalars, documents, angles, entering, d_leaving, d_scores, spanning,
    d_vectors, d_biases, d_speed, d_dt,
    S: tl.constexpr,
):  # fmt: skip
    chunk, rest = tiles.program(S.groups * S.blocks * 2)
    block, first = rest // 2, 0
    if S.groups > 1:
        block, first = block % S.blocks, block // S.blocks * (S.heads // S.groups)
    for SIDE in tl.static_range(2):
        if rest % 2 == SIDE:
            sources = projection, d_y, vectors, biases, scalars, entering if SIDE == QUERY else d_leaving, d_scores
            if block < S.turning:
                angle_arrays = speed, documents, angles, spanning, d_speed, d_dt
                d_shared = _turning_block(sources, angle_arrays, d_biases, chunk, first, block, SIDE, S)
            else:
                d_shared = _still_block(sources, d_biases, chunk, first, block, SIDE, S)
            tl.store(tiles.vector_block(d_vectors, chunk, first, block, SIDE, S), d_shared.to(tl.bfloat16))


@triton.jit
def _factors(sources, chunk, head, block, SIDE: tl.constexpr, S: tl.constexpr):
    """A side's gradient is `values @ state`, plus `d_products` (transposed for the keys) times the `other` vectors."""
    projection, d_y, vectors, biases, scalars, states, d_scores = sources
    unit = chunk * S.heads + head
    values = tiles.state_values(projection, d_y, scalars, chunk, head, SIDE, S)
    state = tl.load(tiles.state_block(states, unit, block, S))
    d_products = tl.load(d_scores + unit * CHUNK * CHUNK + tiles.offsets(CHUNK, CHUNK, CHUNK))
    other = tiles.head_vectors(vectors, biases, chunk, head, block, 1 - SIDE, S)
    ahead = _next(head, S)
    unit = chunk * S.heads + ahead
    prefetch.values(projection, d_y, chunk, ahead, SIDE, S)
    prefetch.scalars(scalars, unit)
    prefetch.state(states, unit, block, S)
    prefetch.tile(d_scores + unit * CHUNK * CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
    return values, state, d_products, other


@triton.jit
def _next(head, S: tl.constexpr):
    return tl.minimum(head + 1, S.heads - 1)


@triton.jit
def _within_chunk(d_products, other, SIDE: tl.constexpr):
    d_products, other = tiles.pin(d_products), tiles.pin(other)
    return tl.dot(d_products if SIDE == QUERY else tl.trans(d_products), other)


@triton.jit
def _still_block(sources, d_biases, chunk, first, block, SIDE: tl.constexpr, S: tl.constexpr):
    d_shared = tl.zeros((CHUNK, BLOCK), tl.float32)
    for head in range(first, first + S.heads // S.groups):
        values, state, d_products, other = _factors(sources, chunk, head, block, SIDE, S)
        d_own = tl.dot(tiles.pin(values), tiles.pin(state), _within_chunk(d_products, other, SIDE))
        d_shared += d_own
        tl.store(tiles.bias_block(d_biases, chunk * S.heads + head, block, SIDE, S), tl.sum(d_own, 0))
    return d_shared


@triton.jit
def _turning_block(sources, angle_arrays, d_biases, chunk, first, block, SIDE: tl.constexpr, S: tl.constexpr):
    vectors, biases, scalars = sources[2], sources[3], sources[4]
    speed, documents, angles, spanning, d_speed, d_dt = angle_arrays
    token = tl.arange(0, CHUNK)
    earlier = tiles.partners(documents, chunk, QUERY)
    onwards = tiles.partners(documents, chunk, KEY) | (token[:, None] == token[None, :])
    earlier, onwards = tl.where(earlier, 1.0, 0.0).to(tl.bfloat16), tl.where(onwards, 1.0, 0.0).to(tl.bfloat16)
    d_shared = tl.zeros((CHUNK, BLOCK), tl.float32)
    d_speeds = tl.zeros((CHUNK, PAIRS), tl.float32)
    for head in range(first, first + S.heads // S.groups):
        unit = chunk * S.heads + head
        values, state, d_products, other = _factors(sources, chunk, head, block, SIDE, S)
        own = tiles.head_vectors(vectors, biases, chunk, head, block, SIDE, S)
        cos, sin = tiles.cos_sin(tiles.load_angles(angles, unit, block, S))
        prefetch.angles(angles, chunk * S.heads + _next(head, S), block, S)
        if SIDE == KEY:
            prefetch.tile(spanning + (unit * S.turning + block) * PAIRS, 1, 1, PAIRS, PAIRS)
        own, values, state = tiles.pin(tiles.rotate(own, cos, sin)), tiles.pin(values), tiles.pin(state)
        d_own = _within_chunk(d_products, tiles.rotate(other, cos, sin), SIDE)
        if SIDE == QUERY:
            d_own = tl.dot(values, state, d_own)
            d_angles = tiles.angle_gradient(own, d_own)
        else:
            d_angles = tiles.angle_gradient(own, d_own)
            d_own = tl.dot(values, state, d_own)
            leaving = d_angles - tiles.angle_gradient(own, d_own)
        d_own = tiles.rotate(d_own, cos, -sin)
        d_shared += d_own
        tl.store(tiles.bias_block(d_biases, unit, block, SIDE, S), tl.sum(d_own, 0))

        d_step = tiles.masked_sums(onwards, d_angles)
        if SIDE == KEY:
            d_step += tiles.masked_sums(earlier, leaving)
            d_step -= tl.load(spanning + (unit * S.turning + block) * PAIRS + tl.arange(0, PAIRS))[None, :]
        d_speeds += d_step * tiles.per_row(scalars, unit, DT)
        d_step *= tl.load(tiles.angle_block(speed, chunk, block, S))
        tl.store(d_dt + ((unit * 2 + SIDE) * S.turning + block) * CHUNK + token, tl.sum(d_step, 1) * TAU)
    tl.store(
        tiles.angle_block(d_speed, chunk * (2 * S.groups) + tiles.vector_set(first, SIDE, S), block, S), d_speeds * TAU
    )
    return d_shared
