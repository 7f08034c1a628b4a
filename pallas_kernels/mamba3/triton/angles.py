"""The running angles of every head, which the other kernels read.

A masked matmul sums the steps, so that nothing of one document reaches the next, not even a rounding error.
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from ..chunks import Documents
from ..tables import Angles, Tables
from . import tiles
from .sizes import Sizes
from .tiles import CHUNK, DT, PAIRS, QUERY, TAU


def running_angles(
    sizes: Sizes, tables: Tables, documents: Documents
) -> tuple[Angles, Float[Array, "rows heads angles"]]:
    """Returns each token's angles in float16 radians, and the last token's again in float32 turns."""
    rows, chunks, size, count = tables.speed.shape
    angles, last = tiles.launch(
        mamba3_angles,
        rows * sizes.heads * sizes.turning,
        read=(tables.speed, tables.scalars, documents),
        write=[((rows, chunks, sizes.heads, size, count), jnp.float16), ((rows, sizes.heads, count), jnp.float32)],
        S=sizes,
    )
    return angles, last


@triton.jit
def _wrap(turns):
    """Keeps a small angle's every bit."""
    return turns - tl.floor(turns + 0.5)


@triton.jit
def mamba3_angles(speed, scalars, documents, angles, last, S: tl.constexpr):
    row, rest = tiles.program(S.heads * S.turning)
    head, block = rest // S.turning, rest % S.turning
    token = tl.arange(0, CHUNK)
    start = tl.zeros((PAIRS,), tl.float32)
    for done in range(S.chunks):
        chunk = row * S.chunks + done
        unit = chunk * S.heads + head
        steps = _wrap(tl.load(tiles.angle_block(speed, chunk, block, S)) * tiles.per_row(scalars, unit, DT))
        summed = tiles.partners(documents, chunk, QUERY) | (token[:, None] == token[None, :])
        continues = tl.load(documents + chunk * CHUNK + token) == 0
        turns = tiles.masked_sums(tl.where(summed, 1.0, 0.0).to(tl.float16), steps)
        turns = _wrap(turns + tl.where(continues[:, None], start[None, :], 0.0))
        tl.store(tiles.angle_block(angles, unit, block, S), (turns * TAU).to(tl.float16))
        start = tl.sum(tl.where(token[:, None] == CHUNK - 1, turns, 0.0), 0)
    tl.store(last + (row * S.heads * S.turning + rest) * PAIRS + tl.arange(0, PAIRS), start)
