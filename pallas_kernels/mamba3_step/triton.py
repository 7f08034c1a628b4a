"""The step as one Triton kernel. A block holds one head's state of one row in its registers."""

# Triton grows a tuple in an unrolled loop, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from ..common import triton_launch
from ..mamba3 import operands
from ..mamba3.operands import ScanLayout, ScanState, ScanWeights, TokenProjection, TokenStarts

MIN_DECAY_RATE, NORM_EPSILON = tl.constexpr(operands.MIN_DECAY_RATE), tl.constexpr(operands.NORM_EPSILON)
TAU = tl.constexpr(math.tau)
STATE_PER_WARP, MAX_WARPS = 2048, 8
SISO_REGISTERS = 168  # So that three blocks of four warps share a multiprocessor. MIMO would spill.


def step(
    projection: TokenProjection, weights: ScanWeights, layout: ScanLayout, state: ScanState, starts: TokenStarts
) -> tuple[Float[Array, "rows inner"], ScanState]:
    rows, width = projection.shape
    head_tile, state_tile = map(triton.next_power_of_2, (layout.head_size, layout.state_size))
    warps = max(1, min(head_tile * state_tile // STATE_PER_WARP, MAX_WARPS))
    # A kernel can take neither None nor an empty array. It never touches these stand-ins.
    angle = state.angle if layout.angles else jnp.zeros(1, jnp.float32)
    (ssm, angle, key, x), (y,) = triton_launch.launch(
        _mamba3_step,
        read=(projection, starts.astype(jnp.int32), *(weights.D if w is None else w for w in weights)),
        update=state._replace(angle=angle),
        write=(jax.ShapeDtypeStruct((rows, layout.heads * layout.head_size), projection.dtype),),
        grid=(rows * layout.heads,),
        warps=warps,
        registers=SISO_REGISTERS if layout.rank == 1 and warps < MAX_WARPS else None,
        WIDTH=width,
        HEADS=layout.heads,
        HEAD=layout.head_size,
        STATE=layout.state_size,
        ANGLES=layout.angles,
        GROUPS=layout.groups,
        RANK=layout.rank,
        SOFTPLUS=layout.decay == "softplus",
        OUTPUT_NORM=layout.output_norm,
        HEAD_TILE=head_tile,
        STATE_TILE=state_tile,
    )
    return y, ScanState(ssm, angle if layout.angles else state.angle, key, x)


@triton.jit
def _mamba3_step(
    projection, starts,
    dt_bias, D, B_bias, C_bias, B_norm, C_norm, mimo_x, mimo_z, mimo_o, out_norm,
    ssms, angles, keys, xs, ys,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, HEAD: tl.constexpr, STATE: tl.constexpr, ANGLES: tl.constexpr,
    GROUPS: tl.constexpr, RANK: tl.constexpr, SOFTPLUS: tl.constexpr, OUTPUT_NORM: tl.constexpr,
    HEAD_TILE: tl.constexpr, STATE_TILE: tl.constexpr,
):  # fmt: skip
    """Several threads read each old angle, key and x, so a barrier comes before any of them is written."""
    unit, row, head = tl.program_id(0).to(tl.int64), tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    value, channel = tl.arange(0, HEAD_TILE), tl.arange(0, STATE_TILE)
    in_head, in_state = value < HEAD, channel < STATE
    ssms += unit * HEAD * STATE + (value[:, None] * STATE + channel[None, :])
    ssm = tl.load(ssms, in_head[:, None] & in_state[None, :], 0.0)
    continues, skip = tl.load(starts + row) == 0, tl.load(D + head)

    # The fields, in the order of `ScanLayout.columns`.
    raw_z = projection + row.to(tl.int64) * WIDTH
    raw_x = raw_z + HEADS * HEAD
    raw_b = raw_x + HEADS * HEAD
    raw_c = raw_b + RANK * GROUPS * STATE
    raw_dt = raw_c + RANK * GROUPS * STATE
    z, x = _load(raw_z + head * HEAD + value, in_head), _load(raw_x + head * HEAD + value, in_head)
    dt = _softplus(tl.load(raw_dt + head).to(tl.float32) + tl.load(dt_bias + head))
    raw_a, trap = tl.load(raw_dt + HEADS + head).to(tl.float32), tl.load(raw_dt + 2 * HEADS + head).to(tl.float32)
    rate = _softplus(raw_a) if SOFTPLUS else tl.where(raw_a >= 0, 1 + raw_a, 1 / (1 + tl.abs(raw_a)))
    decay = tl.exp(-tl.maximum(rate, MIN_DECAY_RATE) * dt)

    # Each channel takes its pair's angle. One that does not turn takes zero.
    pair, turns = tl.where(channel < ANGLES, channel, channel - ANGLES), channel < 2 * ANGLES
    half_tanh = _sigmoid(2 * _load(raw_dt + 3 * HEADS + pair, turns)) - 0.5
    angle = tl.where(continues, _load(angles + unit * ANGLES + pair, turns), 0.0) + TAU * dt * half_tanh
    angle = tl.where(turns, angle - TAU * tl.floor(angle / TAU), 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)

    xs += unit * HEAD + value
    keys += unit * RANK * STATE + channel
    last_x = tl.where(continues, _load(xs, in_head), 0.0)
    last_keys, new_keys, queries = (), (), ()
    for rank in tl.static_range(RANK):
        shared, own = (rank * GROUPS + head // (HEADS // GROUPS)) * STATE, (head * RANK + rank) * STATE
        last_keys += (tl.where(continues, _load(keys + rank * STATE, in_state), 0.0),)
        new_keys += (_head_vector(raw_b + shared, B_norm, B_bias + own, cos, sin, channel, STATE, ANGLES),)
        queries += (_head_vector(raw_c + shared, C_norm, C_bias + own, cos, sin, channel, STATE, ANGLES),)

    by_rank = head * RANK * HEAD + value
    last_x, written_x = last_x * (decay * dt * _sigmoid(-trap)), x * (dt * _sigmoid(trap))
    ssm = tl.where(continues, ssm, 0.0) * decay
    for rank in tl.static_range(RANK):
        scale = mimo_x + by_rank + rank * HEAD
        ssm += _scaled(last_x, scale, in_head, RANK)[:, None] * last_keys[rank][None, :]
        ssm += _scaled(written_x, scale, in_head, RANK)[:, None] * new_keys[rank][None, :]
    tl.debug_barrier()
    tl.store(ssms, ssm, in_head[:, None] & in_state[None, :])
    tl.store(xs, x, in_head)
    tl.store(angles + unit * ANGLES + channel, angle, channel < ANGLES)
    for rank in tl.static_range(RANK):
        tl.store(keys + rank * STATE, new_keys[rank], in_state)

    y = tl.zeros((HEAD_TILE,), tl.float32)
    for rank in tl.static_range(RANK):
        read = tl.sum(ssm * queries[rank][None, :], 1)
        read += skip * _scaled(x, mimo_x + by_rank + rank * HEAD, in_head, RANK)
        if OUTPUT_NORM:
            read *= _inverse_rms(read, HEAD) * _load(out_norm + head * HEAD + value, in_head)
        gate = _scaled(z, mimo_z + by_rank + rank * HEAD, in_head, RANK)
        y += _scaled(read * gate * _sigmoid(gate), mimo_o + by_rank + rank * HEAD, in_head, RANK)
    tl.store(ys + unit * HEAD + value, y.to(ys.dtype.element_ty), in_head)


@triton.jit
def _head_vector(shared, scale, bias, cos, sin, channel, STATE: tl.constexpr, ANGLES: tl.constexpr):
    """A key or a query. Each channel loads its partner too, which costs less than moving it between threads."""
    inside, turns = channel < STATE, channel < 2 * ANGLES
    partner = tl.where(channel < ANGLES, channel + ANGLES, channel - ANGLES)
    raw = _load(shared + channel, inside)
    own, own_bias = raw * _load(scale + channel, inside), _load(bias + channel, inside)
    other, other_bias = _load(shared + partner, turns) * _load(scale + partner, turns), _load(bias + partner, turns)
    factor = _inverse_rms(raw, STATE)  # After the loads, since none can start early across a reduction's barrier.
    own, other = own * factor + own_bias, other * factor + other_bias
    return own * cos + tl.where(channel < ANGLES, -other, other) * sin


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _scaled(values, scale, inside, RANK: tl.constexpr):
    return values * _load(scale, inside) if RANK > 1 else values


@triton.jit
def _inverse_rms(values, COUNT: tl.constexpr):
    return tl.rsqrt(tl.sum(values * values, 0) / COUNT + NORM_EPSILON)


@triton.jit
def _sigmoid(raw):
    return 1 / (1 + tl.exp(-raw))


@triton.jit
def _softplus(raw):
    """As in `scalars.py`."""
    small = tl.exp(-tl.abs(raw))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.maximum(raw, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))
