"""The outputs, for all chunks and heads in parallel."""

import jax.numpy as jnp
import triton
import triton.language as tl

from ..operands import ScanOutput
from ..tables import ChunkStates, Operands
from . import prefetch, tiles
from .sizes import Sizes
from .tiles import QUERY, READ, SKIP


def outputs(sizes: Sizes, operands: Operands, entering: ChunkStates) -> ScanOutput:
    projection, tables, documents, angles, _ = operands
    (y,) = tiles.launch(
        mamba3_outputs,
        sizes.rows * sizes.chunks * sizes.heads,
        read=(projection, tables.vectors, tables.biases, tables.scalars, documents, angles, entering),
        write=[((sizes.rows, sizes.length, sizes.heads * sizes.head_size), jnp.bfloat16)],
        registers=tiles.THREE_BLOCKS,
        S=sizes,
    )
    return y


@triton.jit
def mamba3_outputs(projection, vectors, biases, scalars, documents, angles, entering, y, S: tl.constexpr):
    chunk, head = tiles.program(S.heads)
    unit = chunk * S.heads + head
    prefetch.products(angles, entering, unit, S)
    prefetch.x(projection, chunk, head, S)
    prefetch.z(projection, chunk, head, S)
    prefetch.scalars(scalars, unit)
    scores, out = tiles.products(vectors, biases, angles, entering, chunk, head, QUERY, S)
    x = tiles.load_x(projection, chunk, head, S)
    z = tiles.load_z(projection, chunk, head, S)
    read, skip = tiles.per_row(scalars, unit, READ), tiles.per_row(scalars, unit, SKIP)
    scores *= tiles.pair_weights(scalars, documents, chunk, unit, QUERY)
    x, z = tiles.pin(x), tiles.pin(z)
    out = tl.dot(scores.to(tl.bfloat16), x, out * read + x.to(tl.float32) * skip)
    tiles.store_window(y, chunk, head, out * tiles.gate(z, S), S.heads * S.head_size, S)
