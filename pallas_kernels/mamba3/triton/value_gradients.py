"""The gradients that sum over the state's channels, for all chunks and heads in parallel.

Those are the gradients of z, x and the per-token scalars. The queries' side gives z's and the keys' side x's. Together
they would not fit a thread's registers, so they are neighbouring programs, which share their loads in the L2 cache.

A decay's gradient is summed from one tile of pairs by rows and by columns, so that the pairs which it does not lie
between cancel to float32 precision.
"""

import math

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from ..operands import ScanOutput
from ..tables import ChunkStates, Operands
from . import prefetch, tiles
from .sizes import Sizes
from .tiles import CHUNK, ELAPSED, KEY, PAIRS, QUERY, READ, SKIP, SOURCE, WRITE

LN2 = tl.constexpr(math.log(2))


def value_gradients(
    sizes: Sizes, operands: Operands, d_y: ScanOutput, entering: ChunkStates, d_leaving: ChunkStates
) -> tuple[Array, Array, Array, Array]:
    """Returns four gradients.

    They are of the projection, with only the columns of z and x written; of the scalars, with all but `DT` written; of
    each product of a query and a key (in bf16); and of a turn of the state as it crosses each chunk.
    """
    projection, tables, documents, angles, _ = operands
    units = sizes.rows, sizes.chunks, sizes.heads
    # The register cap causes spills, but fits a third block. That is faster with `base`'s tiles; others are untimed.
    has_base_tiles = (sizes.head_tile, sizes.blocks, sizes.turning) == (64, 2, 1)
    d_projection, d_scalars, d_scores, d_kept, spanning = tiles.launch(
        mamba3_value_gradients,
        math.prod(units) * 2,
        read=(projection, d_y, tables.vectors, tables.biases, tables.scalars, documents, angles, entering, d_leaving),
        write=[
            (projection.shape, jnp.bfloat16),
            (tables.scalars.shape, jnp.float32),
            ((*units, CHUNK.value, CHUNK.value), jnp.bfloat16),
            (units, jnp.float32),
            ((*units, angles.shape[-1]), jnp.float32),
        ],
        registers=tiles.THREE_BLOCKS if has_base_tiles else None,
        S=sizes,
    )
    return d_projection, d_scalars.at[:, :, :, READ.value, -1].add(d_kept), d_scores, spanning


@triton.jit
def mamba3_value_gradients(
    projection, d_y, vectors, biases, scalars, documents, angles, entering, d_leaving,
    d_projection, d_scalars, d_scores, d_kept, spanning,
    S: tl.constexpr,
):  # fmt: skip
    chunk, rest = tiles.program(S.heads * 2)
    head = rest // 2
    unit = chunk * S.heads + head
    if rest % 2 == QUERY:
        prefetch.products(angles, entering, unit, S)
        prefetch.values(projection, d_y, chunk, head, QUERY, S)
        scores, out = tiles.products(vectors, biases, angles, entering, chunk, head, QUERY, S)
        x = tiles.load_x(projection, chunk, head, S)
        if S.gates:
            z = tiles.load_z(projection, chunk, head, S).to(tl.float32)
            sigmoid = tiles.sigmoid(z)
            d_gate = tiles.load_d_y(d_y, chunk, head, S) * sigmoid
            d_out, d_gate = d_gate * z, d_gate * (1 + z * (1 - sigmoid))
        else:
            d_out, d_gate = tiles.load_d_y(d_y, chunk, head, S), tl.zeros(x.shape, tl.float32)
        read, skip = tiles.per_row(scalars, unit, READ), tiles.per_row(scalars, unit, SKIP)
        weights = tiles.pair_weights(scalars, documents, chunk, unit, QUERY)
        x, d_out, d_gate = tiles.pin(x), tiles.pin(d_out), tiles.pin(d_gate)

        tl.store(tiles.per_token(d_scalars, unit, READ), tl.sum(out * d_out.to(tl.float32), 1))
        out = tl.dot((scores * weights).to(tl.bfloat16), x, out * read + x.to(tl.float32) * skip)
        tiles.store_window(d_projection, chunk, head, out * d_gate.to(tl.float32), S.width, S)
        d_products = tl.dot(d_out, tl.trans(x)) * weights
        tl.store(d_scores + unit * CHUNK * CHUNK + tiles.offsets(CHUNK, CHUNK, CHUNK), d_products.to(tl.bfloat16))
        tl.store(tiles.per_token(d_scalars, unit, ELAPSED), tl.sum(scores * d_products, 1) * LN2)
        tl.store(tiles.per_token(d_scalars, unit, SOURCE), -tl.sum(scores * d_products, 0) * LN2)
    else:
        prefetch.products(angles, d_leaving, unit, S)
        prefetch.values(projection, d_y, chunk, head, KEY, S)
        prefetch.scalars(scalars, unit)
        scores, d_x = tiles.products(vectors, biases, angles, d_leaving, chunk, head, KEY, S)
        x = tiles.load_x(projection, chunk, head, S)
        d_out = tiles.load_d_y(d_y, chunk, head, S) * tiles.gate(tiles.load_z(projection, chunk, head, S), S)
        write, skip = tiles.per_row(scalars, unit, WRITE), tiles.per_row(scalars, unit, SKIP)
        weighted = (scores * tiles.pair_weights(scalars, documents, chunk, unit, KEY)).to(tl.bfloat16)
        d_skip = tl.sum(d_out * x.to(tl.float32), 1)
        x, d_out = tiles.pin(x), tiles.pin(d_out)

        tl.store(tiles.per_token(d_scalars, unit, SKIP), d_skip)
        tl.store(tiles.per_token(d_scalars, unit, WRITE), tl.sum(d_x * x.to(tl.float32), 1))
        d_x = tl.dot(weighted, d_out, d_x * write + d_out.to(tl.float32) * skip)
        tiles.store_window(d_projection, chunk, S.heads + head, d_x, S.width, S)
        _cross_chunk(scalars, entering, d_leaving, d_kept, spanning, unit, S)


@triton.jit
def _cross_chunk(scalars, entering, d_leaving, d_kept, spanning, unit, S: tl.constexpr):
    """The pairs that span the whole chunk, from the state entering it to the one leaving it."""
    total = 0.0
    for block in range(S.blocks):
        state = tl.load(tiles.state_block(entering, unit, block, S)).to(tl.float32)
        d_state = tl.load(tiles.state_block(d_leaving, unit, block, S)).to(tl.float32)
        total += tl.sum(tl.sum(state * d_state, 1))
        if block < S.turning:
            d_angle = tl.sum(tiles.angle_gradient(state, d_state), 0) * tiles.kept(scalars, unit)
            tl.store(spanning + (unit * S.turning + block) * PAIRS + tl.arange(0, PAIRS), d_angle)
    tl.store(d_kept + unit, total)
