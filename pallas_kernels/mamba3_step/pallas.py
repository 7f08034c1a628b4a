"""The step as one Mosaic GPU kernel. A warpgroup holds one head's state of one row in its registers.

The state's loads come first. While they are in flight, each warp makes the keys and queries, with every 32nd channel in
one lane so that a rotation needs no shuffle, and hands them over in shared memory. The state is cut into tiles of 32
channels, eight lanes wide, so its accesses are whole cache lines and a sum over the channels takes three shuffles.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from .. import backends
from ..common import mosaic
from ..common.in_place import from_refs, to_refs
from ..common.mosaic import Ref
from ..mamba3.operands import NORM_EPSILON, ScanLayout, ScanState, ScanWeights, TokenProjection, TokenStarts
from .scalars import coefficients

HEAD, STATES, ANGLES = 64, (64, 96, 128), (32, 64)
CHANNELS = LANES = 32
# In shared memory: the last token's keys and weighted x, the same of the new token, and the queries and what they read.
LAST, NEW, READ = range(3)
TILE = plgpu.Layout.TILED(
    plgpu.Tiling(((16, CHANNELS), (4, CHANNELS), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)
# Every warp holds a whole vector. The angles' columns may begin at any address, so they take single elements, and
# Mosaic stores no less than four bytes a lane, so y takes pairs.
SINGLES, PAIRS = (
    plgpu.Layout.TILED(
        plgpu.Tiling(((LANES * count,), (count,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
    )
    for count in (1, 2)
)


def obstacle(layout: ScanLayout, shape: tuple[int, ...] | None) -> str | None:
    """What stops this backend from reading such a projection in place on the default device, or None."""
    if missing := backends.hopper_obstacle():
        return missing
    if layout.head_size != HEAD or layout.state_size not in STATES or layout.angles not in ANGLES:
        return f"needs head_size {HEAD}, a state_size in {STATES} and angles in {ANGLES}, not {layout}"
    if shape is not None and shape[-1] % 2:
        return f"needs a projection of even width, not {shape[-1]} (layout.width is {layout.width})"
    return None


def step(
    projection: TokenProjection, weights: ScanWeights, layout: ScanLayout, state: ScanState, starts: TokenStarts
) -> tuple[Float[Array, "rows inner"], ScanState]:
    rows, heads = len(projection), layout.heads
    refs = to_refs(state)

    def mamba3_step(projection: Ref, weights: ScanWeights, starts: Ref, y: Ref, **smem: Ref) -> None:
        row, head = lax.div(lax.axis_index("unit"), heads), lax.rem(lax.axis_index("unit"), heads)
        own = ScanState(*(ref.at[row, head] for ref in refs))
        y = y.at[row, pl.ds(head * HEAD, HEAD)]
        _advance(projection.at[row], weights, own, starts[row] != 0, y, head, layout, **smem)

    y = mosaic.kernel(
        mamba3_step,
        write=((rows, heads * HEAD), projection.dtype),
        scratch_types={
            "vectors": plgpu.SMEM((3, layout.rank, layout.state_size), jnp.float32),
            "values": plgpu.SMEM((3, layout.rank, HEAD), jnp.float32),
        },
        grid={"unit": rows * heads},
        params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True),
    )(projection, weights, starts.astype(jnp.int32))
    return y, ScanState(*from_refs(refs))


def _advance(
    token: Ref, weights: Any, state: Any, is_start: Array, y: Ref, head: Array, layout: ScanLayout, **smem: Ref
) -> None:
    """One head of one row. Every warp reads the old angle, key and x, so those are written after a barrier."""
    ranks = range(layout.rank)

    def field(name: str, index: Array | int, width: int) -> Ref:
        return token.at[pl.ds(layout.columns[name].start + index * width, width)]

    def old(values: Array) -> Array:
        return jnp.where(is_start, 0.0, values)

    def of_rank(ref: Ref, rank: int) -> Ref:
        return ref.at[rank] if layout.rank > 1 else ref

    def scaled(values: Array, scale: Ref | None, rank: int) -> Array:
        return values if scale is None else values * _load(scale.at[head, rank])

    def unturned(name: str, scale: Ref, bias: Ref, rank: int) -> list[Array]:
        group = lax.div(head, layout.heads // layout.groups)
        raw = _load_parts(field(name, rank * layout.groups + group, layout.state_size))
        terms = zip(raw, _load_parts(scale), _load_parts(of_rank(bias.at[head], rank)), strict=True)
        factor = _inverse_rms(raw)
        return [part * factor * gain + offset for part, gain, offset in terms]

    ssm = _load_parts(state.ssm, TILE)
    x, z, last_x = _load(field("x", head, HEAD)), _load(field("z", head, HEAD)), old(_load(state.x))
    raw_dt, raw_a, trap = (token[layout.columns[name].start + head].astype(jnp.float32) for name in ("dt", "A", "trap"))
    dt, decay, previous, own = coefficients(raw_dt + weights.dt_bias[head], raw_a, trap, layout.decay)
    skip = weights.D[head] * x
    angles, speeds = _load_parts(state.angle), _load_parts(field("angle", 0, layout.angles))
    last_keys = [_load_parts(of_rank(state.key, rank)) for rank in ranks]
    keys = [unturned("B", weights.B_norm, weights.B_bias, rank) for rank in ranks]
    queries = [unturned("C", weights.C_norm, weights.C_bias, rank) for rank in ranks]
    for low, high in enumerate(range(len(angles), 2 * len(angles))):
        angle = old(angles[low]) + dt * (math.pi * jnp.tanh(speeds[low]))
        angles[low] = angle - math.tau * jnp.round(angle / math.tau - 0.5)
        cos, sin = jnp.cos(angles[low]), jnp.sin(angles[low])
        for vector in keys + queries:
            vector[low], vector[high] = vector[low] * cos - vector[high] * sin, vector[low] * sin + vector[high] * cos
    for rank in ranks:
        for which, vector in ((LAST, [*map(old, last_keys[rank])]), (NEW, keys[rank]), (READ, queries[rank])):
            _store_parts(smem["vectors"].at[which, rank], vector)
        for which, values in ((LAST, previous * last_x), (NEW, own * x)):
            smem["values"][which, rank] = scaled(values, weights.mimo_x, rank)
    plgpu.commit_smem()

    state.x[...] = x
    _store_parts(state.angle, angles)
    for rank in ranks:
        _store_parts(of_rank(state.key, rank), keys[rank])
    ssm = _write_and_read([old(tile) * decay for tile in ssm], **smem)
    plgpu.commit_smem()
    _store_parts(state.ssm, ssm)  # After the barrier, whose fence would wait for these stores.

    outputs = []
    for rank in ranks:
        read = _load(smem["values"].at[READ, rank]) + scaled(skip, weights.mimo_x, rank)
        if weights.out_norm is not None:
            read *= _inverse_rms([read]) * _load(weights.out_norm.at[pl.ds(head * HEAD, HEAD)])
        outputs.append(scaled(read * jax.nn.silu(scaled(z, weights.mimo_z, rank)), weights.mimo_o, rank))
    y[...] = _total(outputs).astype(y.dtype)


def _write_and_read(ssm: list[Array], vectors: Ref, values: Ref) -> list[Array]:
    """Returns the state with each rank's two outer products added, and leaves what the queries read in `values`."""

    def columns(which: int, rank: int) -> list[Array]:
        parts = _load_parts(vectors.at[which, rank], TILE.reduce(0))
        return [mosaic.spread(part, ssm[0].shape, 1, TILE) for part in parts]

    ranks = range(vectors.shape[1])
    for which, rank in itertools.product((LAST, NEW), ranks):
        written = mosaic.spread(_load(values.at[which, rank], TILE.reduce(1)), ssm[0].shape, 0, TILE)
        ssm = [tile + written * key for tile, key in zip(ssm, columns(which, rank), strict=True)]
    for rank in ranks:
        products = [tile * query for tile, query in zip(ssm, columns(READ, rank), strict=True)]
        values[READ, rank] = _total(products).sum(axis=1)
    return ssm


def _load(ref: Ref, arrangement: Any = PAIRS) -> Array:
    return mosaic.load_direct(ref, arrangement).astype(jnp.float32)


def _parts(ref: Ref) -> list[Ref]:
    return [ref.at[..., pl.ds(start, CHANNELS)] for start in range(0, ref.shape[-1], CHANNELS)]


def _load_parts(ref: Ref, arrangement: Any = SINGLES) -> list[Array]:
    return [_load(part, arrangement) for part in _parts(ref)]


def _store_parts(ref: Ref, values: list[Array]) -> None:
    for part, value in zip(_parts(ref), values, strict=True):
        part[...] = value


def _total(parts: list[Array]) -> Array:
    return sum(parts[1:], parts[0])


def _inverse_rms(parts: list[Array]) -> Array:
    mean = _total([part * part for part in parts]).sum() / sum(part.size for part in parts)
    return lax.rsqrt(mean + NORM_EPSILON)
