"""The launch, the addresses and the small in-kernel steps that the kernels share.

Chunks are numbered through all rows, and `unit` is `chunk * heads + head`. Both are 64-bit, as is every address made
from them. Offsets within a tile are 32-bit.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array
from jax.typing import DTypeLike

from ...common import triton_launch
from .. import tables, terms
from . import sizes

CHUNK, BLOCK, PAIRS = map(tl.constexpr, (tables.CHUNK, sizes.BLOCK, sizes.PAIRS))
KEY, QUERY = tl.constexpr(terms.KEY), tl.constexpr(terms.QUERY)
ELAPSED, SOURCE, READ = map(tl.constexpr, (tables.ELAPSED, tables.SOURCE, tables.READ))
WRITE, SKIP, DT, SCALARS = map(tl.constexpr, (tables.WRITE, tables.SKIP, tables.DT, len(tables.SCALARS)))
TAU = tl.constexpr(math.tau)
THREE_BLOCKS = 168  # The most registers a thread can have, if three blocks are to share a multiprocessor.


def launch(
    kernel: Any,
    programs: int,
    read: Sequence[Array],
    write: Sequence[tuple[tuple[int, ...], DTypeLike]],
    registers: int | None = None,
    **constants: Any,
) -> list[Array]:
    """Runs a kernel on one grid axis, the only one that CUDA lets exceed 65,535."""
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in write]

    @jax.custom_batching.sequential_vmap  # jax-triton has no batching rule.
    def run(*read: Array) -> list[Array]:
        options = {"grid": (programs,), "warps": 4, "registers": registers, **constants}
        return triton_launch.launch(kernel, read=read, write=types, **options)[1]

    return list(run(*read))


@triton.jit
def program(INNER: tl.constexpr):
    """This program's number, as a quotient and a remainder."""
    return (tl.program_id(0) // INNER).to(tl.int64), tl.program_id(0) % INNER


@triton.jit
def offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr, STRIDE: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def window_corner(array, chunk, head, WIDTH: tl.constexpr, S: tl.constexpr):
    """Where one head's chunk of a caller's array begins, and how many tokens its row has from there."""
    row, start = chunk.to(tl.int32) // S.chunks, chunk.to(tl.int32) % S.chunks * CHUNK
    return array + (row.to(tl.int64) * S.length + start) * WIDTH + head * S.head_size, S.length - start


@triton.jit
def window(array, chunk, head, WIDTH: tl.constexpr, S: tl.constexpr):
    """One head's chunk of a caller's array, and its mask. In the projection, z's heads come first and then x's."""
    corner, tokens = window_corner(array, chunk, head, WIDTH, S)
    inside = (tl.arange(0, CHUNK) < tokens)[:, None] & (tl.arange(0, S.head_tile) < S.head_size)[None, :]
    return corner + offsets(CHUNK, S.head_tile, WIDTH), inside


@triton.jit
def load_window(array, chunk, head, WIDTH: tl.constexpr, S: tl.constexpr):
    pointers, inside = window(array, chunk, head, WIDTH, S)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_window(array, chunk, head, tile, WIDTH: tl.constexpr, S: tl.constexpr):
    pointers, inside = window(array, chunk, head, WIDTH, S)
    tl.store(pointers, tile.to(tl.bfloat16), inside)


@triton.jit
def per_token(scalars, unit, WHICH: tl.constexpr):
    return scalars + (unit * SCALARS + WHICH) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def per_row(scalars, unit, WHICH: tl.constexpr):
    return tl.load(per_token(scalars, unit, WHICH))[:, None]


@triton.jit
def kept(scalars, unit):
    """The factor from the state entering a chunk to the one leaving it."""
    return tl.load(scalars + (unit * SCALARS + READ) * CHUNK + CHUNK - 1)


@triton.jit
def state_block(states, index, block, S: tl.constexpr):
    return states + (index * S.head_tile * S.blocks + block) * BLOCK + offsets(S.head_tile, BLOCK, S.blocks * BLOCK)


@triton.jit
def vector_set(head, SIDE: tl.constexpr, S: tl.constexpr):
    """The number of the head's normalised B or C, among those of all groups."""
    return SIDE if S.groups == 1 else SIDE * S.groups + head // (S.heads // S.groups)


@triton.jit
def vector_block(vectors, chunk, head, block, SIDE: tl.constexpr, S: tl.constexpr):
    SETS: tl.constexpr = 2 * S.groups
    corner = vectors + ((chunk * CHUNK * SETS + vector_set(head, SIDE, S)) * S.blocks + block) * BLOCK
    return corner + offsets(CHUNK, BLOCK, SETS * S.blocks * BLOCK)


@triton.jit
def bias_block(biases, index, block, SIDE: tl.constexpr, S: tl.constexpr):
    return biases + ((index * 2 + SIDE) * S.blocks + block) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def angle_block(angles, index, block, S: tl.constexpr):
    pair = tl.max_contiguous(tl.arange(0, PAIRS), 4)  # A thread loads 8 channels, so it needs just 4 angles.
    corner = angles + (index * CHUNK * S.turning + block) * PAIRS
    return corner + (tl.arange(0, CHUNK)[:, None] * S.turning * PAIRS + pair[None, :])


@triton.jit
def partners(documents, chunk, SIDE: tl.constexpr):
    """Which tokens of its document the row's token meets: a query the earlier ones, and a key the later ones."""
    token = tl.arange(0, CHUNK)
    document = tl.load(documents + chunk * CHUNK + token)
    in_order = token[:, None] > token[None, :] if SIDE == QUERY else token[:, None] < token[None, :]
    return (document[:, None] == document[None, :]) & in_order


@triton.jit
def pair_weights(scalars, documents, chunk, unit, SIDE: tl.constexpr):
    """What a pair of tokens weighs, apart from the product of query and key. The rows are on `SIDE`."""
    if SIDE == QUERY:
        exponent = per_row(scalars, unit, ELAPSED) - tl.load(per_token(scalars, unit, SOURCE))[None, :]
    else:
        exponent = tl.load(per_token(scalars, unit, ELAPSED))[None, :] - per_row(scalars, unit, SOURCE)
    return tl.where(partners(documents, chunk, SIDE), tl.exp2(exponent), 0.0)


@triton.jit
def _instruction(PTX: tl.constexpr, tile):
    """Triton's own functions take ten instructions or more, for a precision that bf16 then drops."""
    return tl.inline_asm_elementwise(PTX, "=f,f", [tile], tl.float32, True, 1)


@triton.jit
def pin(tile):
    """The tile in bf16, passed through an instruction that Triton cannot see past and that assembles to nothing.

    Otherwise it computes a tile again for each layout that needs it, and spills. It also sends each loaded tile to
    shared memory at once, where a barrier makes the next load wait. So kernels load everything first and then pin it.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile.to(tl.bfloat16)], tl.bfloat16, False, 2)


@triton.jit
def load_angles(angles, unit, block, S: tl.constexpr):
    """Masked, so that it need not wait for a branch on whether the block turns."""
    return tl.load(angle_block(angles, unit, block, S), block < S.turning)


@triton.jit
def cos_sin(radians):
    radians = radians.to(tl.float32)
    return _instruction("cos.approx.ftz.f32 $0, $1;", radians), _instruction("sin.approx.ftz.f32 $0, $1;", radians)


@triton.jit
def sigmoid(z):
    return 0.5 + 0.5 * _instruction("tanh.approx.f32 $0, $1;", 0.5 * z)


@triton.jit
def gate(z, S: tl.constexpr):
    return z.to(tl.float32) * sigmoid(z.to(tl.float32)) if S.gates else 1.0


@triton.jit
def halves(pairs):
    """The real and imaginary parts, in float32."""
    return tl.split(tl.reshape(pairs.to(tl.float32), (pairs.shape[0], PAIRS, 2)))


@triton.jit
def rotate(pairs, cos, sin):
    real, imaginary = halves(pairs)
    return tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), (CHUNK, BLOCK))


@triton.jit
def angle_gradient(pairs, d_pairs):
    """The gradient of the angle by which `pairs` were turned."""
    d_real, d_imaginary = halves(d_pairs)
    real, imaginary = halves(tl.reshape(tl.join(d_imaginary, d_real), pairs.shape) * pairs.to(tl.float32))
    return real - imaginary


@triton.jit
def head_vectors(vectors, biases, chunk, head, block, SIDE: tl.constexpr, S: tl.constexpr):
    """A block of one head's keys or queries before they turn, from the vectors that its group shares."""
    shared = tl.load(vector_block(vectors, chunk, head, block, SIDE, S)).to(tl.float32)
    return shared + tl.load(bias_block(biases, head, block, SIDE, S))[None, :]


@triton.jit
def products(vectors, biases, angles, states, chunk, head, SIDE: tl.constexpr, S: tl.constexpr):
    """One side's vectors times the other side's, and times a state."""
    TILE: tl.constexpr = S.head_tile
    unit = chunk * S.heads + head
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    from_state = tl.zeros((CHUNK, TILE), tl.float32)
    for block in range(S.blocks):
        state = tl.load(state_block(states, unit, block, S))
        radians = load_angles(angles, unit, block, S)
        own = head_vectors(vectors, biases, chunk, head, block, SIDE, S)
        other = head_vectors(vectors, biases, chunk, head, block, 1 - SIDE, S)
        if block < S.turning:
            cos, sin = cos_sin(radians)
            own, other = rotate(own, cos, sin), rotate(other, cos, sin)
        own, other, state = pin(own), pin(other), pin(state)
        scores = tl.dot(own, tl.trans(other), scores)
        from_state = tl.dot(own, tl.trans(state), from_state)
    return scores, from_state


@triton.jit
def load_x(projection, chunk, head, S: tl.constexpr):
    return load_window(projection, chunk, S.heads + head, S.width, S)


@triton.jit
def load_z(projection, chunk, head, S: tl.constexpr):
    return load_window(projection, chunk, head, S.width, S)


@triton.jit
def load_d_y(d_y, chunk, head, S: tl.constexpr):
    return load_window(d_y, chunk, head, S.heads * S.head_size, S).to(tl.float32)


@triton.jit
def state_values(projection, d_y, scalars, chunk, head, SIDE: tl.constexpr, S: tl.constexpr):
    """What goes with the keys into the state leaving a chunk, or with the queries into the entering one's gradient."""
    unit = chunk * S.heads + head
    if SIDE == KEY:
        values = load_x(projection, chunk, head, S).to(tl.float32) * per_row(scalars, unit, WRITE)
    else:
        factor = gate(load_z(projection, chunk, head, S), S)
        values = load_d_y(d_y, chunk, head, S) * factor * per_row(scalars, unit, READ)
    return values


@triton.jit
def masked_sums(mask, values):
    """`mask @ values`, from two parts in the mask's 16-bit type that have twice the precision of one."""
    high = values.to(mask.dtype)
    parts = tl.join(high, (values - high.to(tl.float32)).to(mask.dtype))
    high_sums, low_sums = halves(tl.dot(mask, tl.reshape(parts, (CHUNK, BLOCK))))
    return high_sums + low_sums
