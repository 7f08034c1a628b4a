"""Asks the L2 cache for tiles that a program will load later. No result depends on it.

Few blocks fit a multiprocessor and loops have one pipeline stage, so little else hides a load's wait for memory.
"""

import triton
import triton.language as tl

from . import tiles
from .tiles import BLOCK, CHUNK, KEY, PAIRS, SCALARS

REQUEST_BYTES = tl.constexpr(64)  # The distance between two requests, a power of two.


@triton.jit
def tile(corner, rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    """The first `rows` of `ROWS` rows. A tile of 64 x 64 in bf16 takes each thread one instruction."""
    STEP: tl.constexpr = 8 * REQUEST_BYTES // corner.dtype.element_ty.primitive_bitwidth
    ACROSS: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    request = tl.arange(0, ROWS * ACROSS)
    pointers = corner + (tl.minimum(request // ACROSS, rows - 1) * STRIDE + request % ACROSS * STEP)
    tl.inline_asm_elementwise("mov.b32 $0, 0; prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def _window(array, chunk, head, WIDTH: tl.constexpr, S: tl.constexpr):
    corner, tokens = tiles.window_corner(array, chunk, head, WIDTH, S)
    tile(corner, tokens, CHUNK, S.head_tile, WIDTH)


@triton.jit
def x(projection, chunk, head, S: tl.constexpr):
    _window(projection, chunk, S.heads + head, S.width, S)


@triton.jit
def z(projection, chunk, head, S: tl.constexpr):
    if S.gates:
        _window(projection, chunk, head, S.width, S)


@triton.jit
def values(projection, d_y, chunk, head, SIDE: tl.constexpr, S: tl.constexpr):
    """The windows of `tiles.state_values`."""
    if SIDE == KEY:
        x(projection, chunk, head, S)
    else:
        z(projection, chunk, head, S)
        _window(d_y, chunk, head, S.heads * S.head_size, S)


@triton.jit
def scalars(table, unit):
    tile(table + unit * SCALARS * CHUNK, SCALARS, 8, CHUNK, CHUNK)


@triton.jit
def angles(table, unit, block, S: tl.constexpr):
    if block < S.turning:
        tile(table + (unit * CHUNK * S.turning + block) * PAIRS, CHUNK, CHUNK, PAIRS, S.turning * PAIRS)


@triton.jit
def state(states, unit, block, S: tl.constexpr):
    corner = states + (unit * S.head_tile * S.blocks + block) * BLOCK
    tile(corner, S.head_tile, S.head_tile, BLOCK, S.blocks * BLOCK)


@triton.jit
def products(angle_table, states, unit, S: tl.constexpr):
    """What `tiles.products` reads of one head alone."""
    BLOCKS: tl.constexpr = S.blocks
    for block in tl.static_range(BLOCKS):
        state(states, unit, block, S)
        angles(angle_table, unit, block, S)
