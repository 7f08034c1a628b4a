"""The product as one Triton kernel, whose time is that of a launch and of one trip to memory.

A warp takes a few whole rows of the weight, and asks for all of them before it needs any. Every array is loaded in the
same shape, a row for each warp, so nothing moves between threads until the sums. The norm's factor is applied to those.
"""

# Triton grows a tuple in an unrolled loop, which mypy takes for a change of type.
# mypy: disable-error-code="assignment, var-annotated"

import math

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.common import triton_launch
from pallas_kernels.rowwise import norm

EPSILON, LINE = tl.constexpr(norm.EPSILON), tl.constexpr(128)
WARPS, PART = 4, 256
WARP_BYTES = 3072  # Of the weight. With more, a small matrix would leave multiprocessors idle.
BLOCKS = 1024  # A large matrix takes about this many, which leaves room for other kernels to run beside it.
MAX_AHEAD = 2**23  # Bytes of the upcoming array. More would push what is needed sooner out of the cache.


def matvec(
    x: Array, weight: Array, scale: Array | None, residual: Array | None, gated: bool, upcoming: Array | None
) -> Array:
    (rows, inputs), outputs = x.shape, len(weight) // (1 + gated)
    turns = min(triton.next_power_of_2(-(-WARP_BYTES // (weight.size // outputs * x.dtype.itemsize))), 4)
    blocks = outputs // (WARPS * turns)
    steps = max(count for count in range(1, max(blocks // BLOCKS, 1) + 1) if blocks % count == 0)
    optional = (x if array is None else array for array in (scale, residual, upcoming))  # It never touches a stand-in.
    _, (y,) = triton_launch.launch(
        _matvec,
        read=(x, weight, *optional),
        write=(jax.ShapeDtypeStruct((rows, outputs), x.dtype),),
        grid=(blocks // steps,),
        warps=WARPS,
        ROWS=rows,
        INPUTS=inputs,
        OUTPUTS=outputs,
        WARPS=WARPS,
        TURNS=turns,
        STEPS=steps,
        PART=math.gcd(inputs, PART),
        NORM=scale is not None,
        GATED=gated,
        RESIDUAL=residual is not None,
        AHEAD=0 if upcoming is None else min(upcoming.nbytes, MAX_AHEAD),
    )
    return y


@triton.jit
def _matvec(
    xs, weight, scale, residuals, upcoming, ys,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, WARPS: tl.constexpr, TURNS: tl.constexpr,
    STEPS: tl.constexpr, PART: tl.constexpr, NORM: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    AHEAD: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = OUTPUTS // (WARPS * TURNS * STEPS)
    channel, turns = tl.broadcast_to(tl.arange(0, PART)[None, :], (WARPS, PART)), tl.arange(0, TURNS)[None, :]
    rows = ()
    for row in tl.static_range(ROWS):
        rows += (_parts(xs + row * INPUTS + channel, INPUTS),)
    if NORM:
        gains = _parts(scale + channel, INPUTS)

    for step in range(STEPS):
        output = ((step * BLOCKS + tl.program_id(0)) * WARPS + tl.arange(0, WARPS)[:, None]) * TURNS
        values, gates, before = (), (), ()
        for turn in tl.static_range(TURNS):
            values += (_parts(weight + (output + turn) * INPUTS + channel, INPUTS),)
            if GATED:
                gates += (_parts(weight + (OUTPUTS + output + turn) * INPUTS + channel, INPUTS),)
        for row in tl.static_range(ROWS):
            before += (tl.load(residuals + row * OUTPUTS + output + turns).to(tl.float32) if RESIDUAL else 0.0,)
        if step == 0:
            _prefetch(upcoming, AHEAD, BLOCKS, WARPS)

        for row in tl.static_range(ROWS):
            x, y, scaled = rows[row], tl.zeros((WARPS, TURNS), tl.float32), ()
            factor = tl.rsqrt(_dot(x, x) / INPUTS + EPSILON) if NORM else 1.0
            for part in tl.static_range(len(x)):
                scaled += (x[part].to(tl.float32) * (gains[part] if NORM else 1.0),)
            for turn in tl.static_range(TURNS):
                value = _dot(scaled, values[turn]) * factor
                if GATED:
                    gate = _dot(scaled, gates[turn]) * factor
                    value *= gate / (1 + tl.exp(-gate))
                y = tl.where(turns == turn, value, y)
            tl.store(ys + row * OUTPUTS + output + turns, (before[row] + y).to(ys.dtype.element_ty))


@triton.jit
def _parts(pointers, COUNT: tl.constexpr):
    parts = ()
    for start in tl.static_range(0, COUNT, pointers.shape[1]):
        parts += (tl.load(pointers + start),)
    return parts


@triton.jit
def _dot(left, right):
    products = left[0].to(tl.float32) * right[0].to(tl.float32)
    for part in tl.static_range(1, len(left)):
        products += left[part].to(tl.float32) * right[part].to(tl.float32)
    return tl.sum(products, 1, keep_dims=True)


@triton.jit
def _prefetch(array, BYTES: tl.constexpr, BLOCKS: tl.constexpr, WARPS: tl.constexpr):
    """Asks for this block's share of the array's cache lines. It is a hint, and reads no value."""
    LINES: tl.constexpr = (BYTES + BLOCKS * LINE - 1) // (BLOCKS * LINE)
    for start in tl.static_range(0, LINES, 32 * WARPS):
        line = tl.program_id(0) * LINES + tl.minimum(start + tl.arange(0, 32 * WARPS), LINES - 1)
        address = array.to(tl.int64) + tl.minimum(line * LINE, BYTES - 1)
        tl.inline_asm_elementwise(
            "mov.u32 $0, 0; prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1
        )
