"""The kernels that make the tables of per-token scalars and angle speeds, and their derivative.

They do what `terms.make_terms`, `chunks.crossings` and `tables.make_tables` do in XLA. A block takes one chunk, and
its tiles have a row for each token and a column for each head.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from ...common import mosaic, patches
from ...common.mosaic import Ref, Sum, bf16, f32
from ..operands import MIN_DECAY_RATE, Projection, ScanLayout, ScanWeights
from ..tables import CHUNK, DT, ELAPSED, READ, SCALARS, SKIP, SOURCE, WRITE
from ..terms import KEY, MIN_LOG2_DECAY, MIN_WEIGHT, QUERY
from . import tiles
from .backward_chunks.block import D_SKIP, KEPT, PAIRS, SCALE, STEP
from .tiles import ANGLES, Bounds, Overlap

PARTS = 3  # Three bfloat16 numbers hold a float32.

type Written = Float[Array, "rows chunks 64 heads"]
"""How strongly each token is written."""


class _Row(NamedTuple):
    """What the activations of one row of tokens are made from."""

    projection: Ref
    bounds: Ref
    dt_bias: Ref
    layout: ScanLayout

    def field(self, name: str, chunk: Array) -> Array:
        raw = self.projection.at[pl.ds(chunk * CHUNK, CHUNK), self.layout.columns[name]]
        return mosaic.load_direct(raw).astype(f32)

    def bound(self, which: int, chunk: Array) -> Array:
        return mosaic.per_row(self.bounds.at[chunk, which], self.layout.heads)

    def raw_dt(self, chunk: Array) -> Array:
        return self.field("dt", chunk) + mosaic.per_column(self.dt_bias)

    def trapezoid(self, chunk: Array) -> tuple[Array, Array]:
        """The trapezoid rule's weights for a token itself and for the one before it in its document."""
        raw = self.field("trap", chunk)
        follows = self.bound(tiles.EARLIER, chunk) | self.bound(tiles.EARLIER + 1, chunk)
        follows |= self.bound(tiles.CONTINUES, chunk)
        return lax.logistic(raw), jnp.where(follows != 0, lax.logistic(-raw), 0.0)

    def weight(self, chunk: Array, dt: Array, own: Array, before: Array, buffer: Ref) -> Array:
        """A token's `Written`, which includes the next token's second trapezoid term."""
        last = self.bounds.shape[0] - 1
        after = jnp.minimum(chunk + 1, last)
        ahead = jnp.where(chunk < last, 1.0, 0.0) * _softplus(self.raw_dt(after)) * self.trapezoid(after)[1]
        return dt * own + _rows_from(1, dt * before, ahead, buffer)

    def decay_rate(self, chunk: Array) -> tuple[Array, Array]:
        """The rate, and its derivative."""
        raw = self.field("A", chunk)
        if self.layout.decay == "softplus":
            rate, slope = _softplus(raw), lax.logistic(raw)
        else:
            tail = 1 / (1 + jnp.abs(raw))
            rate, slope = jnp.where(raw >= 0, 1 + raw, tail), jnp.where(raw >= 0, 1.0, tail * tail)
        return jnp.maximum(rate, MIN_DECAY_RATE), jnp.where(rate > MIN_DECAY_RATE, slope, 0.0)


def make_scalars(
    projection: Projection, weights: ScanWeights, bounds: Bounds, overlap: Overlap, layout: ScanLayout
) -> tuple[Float[Array, "rows chunks 64 32"], Float[Array, "rows chunks heads 6 64"], Written]:
    """Returns `Tables.speed`, `Tables.scalars`, and what `scalar_gradients` would take long to work out again."""
    rows, chunks, _, heads = overlap.shape

    def mamba3_scalars(inputs: tuple[Ref, ...], speed: Ref, scalars: Ref, written: Ref, **smem: Ref) -> None:
        projection, dt_bias, direct, bounds, overlap = inputs
        row, chunk = lax.axis_index("row"), lax.axis_index("chunk")
        tokens = _Row(projection.at[row], bounds.at[row], dt_bias, layout)
        dt, (own, before) = _softplus(tokens.raw_dt(chunk)), tokens.trapezoid(chunk)
        log_decay = jnp.maximum(-math.log2(math.e) * tokens.decay_rate(chunk)[0] * dt, MIN_LOG2_DECAY)
        skip = dt * own * mosaic.load_direct(overlap.at[row, chunk]) + mosaic.per_column(direct)
        speeds = jnp.tanh(tokens.field("angle", chunk)) / 2
        weight = tokens.weight(chunk, dt, own, before, smem["rows_s"])
        log_weight = jnp.log2(jnp.maximum(weight, MIN_WEIGHT))
        _store_parts(log_decay, smem["parts_s"].at[0])
        earlier, later, _ = mosaic.multiply(
            *(Sum(_products(bounds.at[row, chunk], way, smem["parts_s"].at[0])) for way in (tiles.EARLIER, tiles.LATER))
        )
        elapsed = log_decay + earlier[:, :heads]
        in_first = tokens.bound(tiles.CONTINUES, chunk) != 0
        in_last = (tokens.bound(tiles.LATER + 1, chunk) < 0) | _is_last(heads)  # The sign bit is the last token's.
        for which, tile in {
            ELAPSED: elapsed,
            SOURCE: elapsed - log_weight,
            READ: jnp.where(in_first, jnp.exp2(elapsed), 0.0),
            WRITE: jnp.where(in_last, jnp.exp2(later[:, :heads] + log_weight), 0.0),
            SKIP: skip,
            DT: dt,
        }.items():
            mosaic.store_transposed(scalars.at[row, chunk, :, which], tile)
        speed[row, chunk], written[row, chunk] = speeds, weight

    speed, scalars, written = mosaic.kernel(
        mamba3_scalars,
        write=[
            ((rows, chunks, *shape), f32) for shape in ((CHUNK, ANGLES), (heads, len(SCALARS), CHUNK), (CHUNK, heads))
        ],
        scratch_types=_buffers(heads, 1),
        grid={"row": rows, "chunk": chunks},
        params=mosaic.PRECISE_PARAMS,
    )((projection, weights.dt_bias, weights.D, bounds, overlap))
    return speed, scalars, written


def scalar_gradients(
    d_projection: Ref,
    projection: Projection,
    weights: ScanWeights,
    bounds: Bounds,
    overlap: Overlap,
    scalars: Float[Array, "rows chunks heads 6 64"],
    written: Written,
    row_sums: Float[Array, "8 rows chunks heads 64"],
    d_speed: Float[Array, "2 rows chunks 64 32"],
    layout: ScanLayout,
) -> tuple[Overlap, Float[Array, "rows chunks 2 columns"]]:
    """Writes the columns after C, from what `chunk_gradients` gives.

    Returns the gradient of the overlap, and each chunk's of `dt_bias` and D, padded. Logarithms are natural here.
    """
    rows, chunks, _, heads = overlap.shape
    first = layout.columns["dt"].start

    def mamba3_scalar_gradients(inputs: tuple[Ref, ...], d_overlap: Ref, d_weights: Ref, **smem: Ref) -> None:
        projection, dt_bias, bounds, overlap, scalars, written, row_sums, d_speed = inputs
        row, chunk = lax.axis_index("row"), lax.axis_index("chunk")
        tokens = _Row(projection.at[row], bounds.at[row], dt_bias, layout)

        def summed(which: int, chunk: Array = chunk) -> Array:
            return mosaic.load_transposed(row_sums.at[which, row, chunk])

        read, write, dt = (mosaic.load_transposed(scalars.at[row, chunk, :, which]) for which in (READ, WRITE, DT))
        d_read = summed(SCALE + QUERY)
        d_read += jnp.where(_is_last(heads), mosaic.broadcast_per_column(summed(KEPT).sum(axis=0)), 0.0)
        d_source, d_remaining = summed(PAIRS + KEY), summed(SCALE + KEY) * write
        d_elapsed = summed(PAIRS + QUERY) - d_source + d_read * read
        _store_parts(d_elapsed, smem["parts_s"].at[0])
        _store_parts(d_remaining, smem["parts_s"].at[1])
        raw_dt, (own, before) = tokens.raw_dt(chunk), tokens.trapezoid(chunk)
        weight = mosaic.load_direct(written.at[row, chunk])
        d_weight = jnp.where(weight > MIN_WEIGHT, (d_source + d_remaining) / weight, 0.0)
        # A chunk's last token is read only through the state, and its `WRITE` is its weight.
        behind = jnp.where(chunk > 0, 1.0, 0.0) * summed(SCALE + KEY, jnp.maximum(chunk - 1, 0))
        d_before = _rows_from(CHUNK - 1, behind, d_weight, smem["rows_s"])

        d_skip = summed(D_SKIP)
        d_weights[row, chunk, 1] = _padded(d_skip).sum(axis=0)
        d_overlap[row, chunk] = d_skip * dt * own
        d_own = d_weight + d_skip * mosaic.load_direct(overlap.at[row, chunk])
        rest = lax.logistic(-tokens.field("trap", chunk))
        d_trap = dt * own * (d_own * rest - d_before * before)
        d_dt = d_own * own + d_before * before + math.tau * (summed(STEP + KEY) + summed(STEP + QUERY))

        later = _products(bounds.at[row, chunk], tiles.LATER, smem["parts_s"].at[0])
        earlier = _products(bounds.at[row, chunk], tiles.EARLIER, smem["parts_s"].at[1])
        spanning, _ = mosaic.multiply(Sum([*later, *earlier]))
        rate, slope = tokens.decay_rate(chunk)
        d_log_decay = jnp.where(-math.log2(math.e) * rate * dt > MIN_LOG2_DECAY, d_elapsed + spanning[:, :heads], 0.0)
        d_raw_dt = (d_dt - d_log_decay * rate) * lax.logistic(raw_dt)
        tanh = jnp.tanh(tokens.field("angle", chunk))
        d_turns = jnp.add(*(mosaic.load_direct(d_speed.at[side, row, chunk]) for side in (KEY, QUERY)))
        d_fields = [d_raw_dt, -d_log_decay * dt * slope, d_trap, math.pi * d_turns * (1 - tanh) * (1 + tanh)]
        smem["d_fields_s"][...] = tiles.padded(jnp.concatenate(d_fields, axis=1), layout.width - first).astype(bf16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem["d_fields_s"], d_projection.at[row, pl.ds(chunk * CHUNK, CHUNK), first:])
        d_weights[row, chunk, 0] = _padded(d_raw_dt).sum(axis=0)
        plgpu.wait_smem_to_gmem(0)

    d_overlap, d_weights = mosaic.kernel(
        mamba3_scalar_gradients,
        write=[(overlap.shape, f32), ((rows, chunks, 2, _columns(heads)), f32)],
        scratch_types={**_buffers(heads, 2), "d_fields_s": mosaic.operand_buffer(CHUNK, layout.width - first)},
        grid={"row": rows, "chunk": chunks},
        params=mosaic.PRECISE_PARAMS,
    )((projection, weights.dt_bias, bounds, overlap, scalars, written, row_sums, d_speed))
    return d_overlap, d_weights


def _buffers(heads: int, count: int) -> dict[str, Ref]:
    """Room for one call of `_rows_from`, and that many of `_store_parts`."""
    return {
        "rows_s": plgpu.SMEM((2 * CHUNK, heads | 8), f32),  # An odd number of 8s avoids bank conflicts.
        "parts_s": mosaic.operand_buffer(count, PARTS, CHUNK, _columns(heads), swizzle=64),
    }


def _columns(heads: int) -> int:
    """A factor of `wgmma` has columns in multiples of 32, and so has a row of whole cache lines."""
    return -(-heads // 32) * 32


def _padded(tile: Array) -> Array:
    return tiles.padded(tile, _columns(tile.shape[1]))


def _softplus(raw: Array) -> Array:
    """Mosaic has no `log1p`. It is 2 atanh(x / (2 + x)), and seven terms of that series fill a float32."""
    small = jnp.exp(-jnp.abs(raw))
    ratio = small / (2 + small)
    series = ratio * ratio * (2 / 13)
    for odd in (11, 9, 7, 5, 3):
        series = (series + 2 / odd) * (ratio * ratio)
    return jnp.maximum(raw, 0.0) + ratio * (2 + series)


def _is_last(heads: int) -> Array:
    return mosaic.index(0, (CHUNK, heads)) == CHUNK - 1


def _rows_from(first: int, upper: Array, lower: Array, buffer: Ref) -> Array:
    """A tile's worth of rows of two tiles, one above the other."""
    heads = upper.shape[1]
    buffer[:CHUNK, :heads], buffer[CHUNK:, :heads] = upper, lower
    plgpu.commit_smem()
    return mosaic.load_direct(buffer.at[first : first + CHUNK, :heads])


def _store_parts(tile: Array, parts: Ref) -> None:
    """Splits a tile for the tensor cores, the smallest part first."""
    rest = _padded(tile)
    for part in reversed(range(PARTS)):
        parts[part] = rounded = rest.astype(bf16)
        rest -= patches.widen(rounded)
    plgpu.commit_smem()


def _products(bounds: Ref, way: int, parts: Ref) -> list[tuple[Array, Ref]]:
    """For each token, they sum a stored tile over the `EARLIER` or `LATER` tokens of its document."""
    mask = tiles.mask_matrix(tiles.load_mask(bounds, way), bf16)
    return [(mask, parts.at[part]) for part in range(PARTS)]
