"""The states between chunks, and their gradients. One program walks a row, for one head and one block of channels.

One kernel gives both: keys carry x forwards, and queries carry the output's gradient backwards.
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from ..operands import ScanOutput
from ..tables import ChunkStates, Operands, TiledSsm
from . import prefetch, tiles
from .sizes import Sizes
from .tiles import KEY, QUERY


def chunk_states(sizes: Sizes, operands: Operands, initial: TiledSsm) -> tuple[ChunkStates, TiledSsm]:
    """Returns the state entering each chunk (in bf16), and the final one."""
    return _walk(sizes, KEY.value, operands, operands.projection, initial)  # This side reads no d_y.


def state_gradients(
    sizes: Sizes, operands: Operands, d_y: ScanOutput, d_final: TiledSsm
) -> tuple[ChunkStates, TiledSsm]:
    """Returns the gradient of the state leaving each chunk (in bf16), and of the initial one."""
    return _walk(sizes, QUERY.value, operands, d_y, d_final)


def _walk(sizes: Sizes, side: int, operands: Operands, d_y: Array, first: Array) -> tuple[Array, Array]:
    projection, tables, _, angles, _ = operands
    states, last = tiles.launch(
        mamba3_states,
        sizes.rows * sizes.heads * sizes.blocks,
        read=(projection, d_y, tables.vectors, tables.biases, tables.scalars, angles, first),
        write=[((sizes.rows, sizes.chunks, *first.shape[1:]), jnp.bfloat16), (first.shape, jnp.float32)],
        registers=tiles.THREE_BLOCKS,
        SIDE=side,
        S=sizes,
    )
    return states, last


@triton.jit
def mamba3_states(
    projection, d_y, vectors, biases, scalars, angles, first, states, last, SIDE: tl.constexpr, S: tl.constexpr
):
    row, rest = tiles.program(S.heads * S.blocks)
    head, block = rest // S.blocks, rest % S.blocks
    state = tl.load(tiles.state_block(first, row * S.heads + head, block, S))
    for done in range(S.chunks):
        chunk = row * S.chunks + (done if SIDE == KEY else S.chunks - 1 - done)
        unit = chunk * S.heads + head
        values = tiles.state_values(projection, d_y, scalars, chunk, head, SIDE, S)
        radians = tiles.load_angles(angles, unit, block, S)
        own = tiles.head_vectors(vectors, biases, chunk, head, block, SIDE, S)
        kept = tiles.kept(scalars, unit)
        ahead = tl.minimum(done + 1, S.chunks - 1)
        ahead = row * S.chunks + (ahead if SIDE == KEY else S.chunks - 1 - ahead)
        prefetch.values(projection, d_y, ahead, head, SIDE, S)
        prefetch.scalars(scalars, ahead * S.heads + head)
        prefetch.angles(angles, ahead * S.heads + head, block, S)
        if block < S.turning:
            cos, sin = tiles.cos_sin(radians)
            own = tiles.rotate(own, cos, sin)
        values, own = tiles.pin(values), tiles.pin(own)
        tl.store(tiles.state_block(states, unit, block, S), state.to(tl.bfloat16))
        state = tl.dot(tl.trans(values), own, state * kept)
    tl.store(tiles.state_block(last, row * S.heads + head, block, S), state)
