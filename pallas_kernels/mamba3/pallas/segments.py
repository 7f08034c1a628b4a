"""Cuts long rows into segments, each for a warpgroup of its own, when the rows and heads alone would not fill the GPU.

A segment decays and turns the state that enters it, and adds its own part. A first kernel finds each segment's part
(`states.starting_states`), and a short pass over those finds the state where the real walk of each starts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from ...common import mosaic
from ...common.mosaic import Ref, f32
from ..operands import Ssm
from ..tables import CHUNK, READ, Operands
from ..terms import wrap
from . import tiles
from .tiles import ANGLES, HALF, HEAD, STATE

MULTIPROCESSORS, TOGETHER = 132, 3  # Of an H100 or an H200, and the warpgroups that each has room for.
FEWEST, MOST = 3, 16  # Fewer segments would not pay for the first kernel, and more would make the fold long.
FEWEST_CHUNKS = 16

type SegmentStates = Float[Array, "rows segments heads 64 128"]


class Segments(NamedTuple):
    decay: Float[Array, "rows segments heads"]
    turns: Float[Array, "rows segments heads 32"]
    reach: Int[Array, "rows segments 2"]
    """How many of a segment's last chunks reach the next segment, and how many of its first read the one before."""


def segment_size(operands: Operands) -> int:
    """In chunks. A row's last segment may be shorter."""
    rows, total, heads = operands.tables.scalars.shape[:3]
    count = min(MULTIPROCESSORS * TOGETHER // (rows * heads), total // FEWEST_CHUNKS, MOST)
    return int(-(-total // count) if count >= FEWEST else total)


def make_segments(operands: Operands) -> Segments | None:
    """None if each row is one segment."""
    size, total = segment_size(operands), operands.bounds.shape[1]
    if size == total:
        return None

    def split(per_chunk: Array, fill: int) -> Array:
        """XLA fuses a lookup into the sum after it, where padding would be a launch of its own."""
        places = jnp.arange(-(-total // size) * size).reshape(-1, size)
        return per_chunk.at[:, places].get(mode="fill", fill_value=fill)

    index = jnp.arange(size, dtype=jnp.int32)[None, None]
    is_cut = split(operands.bounds[:, :, tiles.CONTINUES, CHUNK - 1] == 0, False)
    reach = size - jnp.where(is_cut, index, 0).max(axis=2), jnp.where(is_cut, index + 1, size).min(axis=2)
    return Segments(
        decay=split(operands.tables.scalars[..., READ, CHUNK - 1], 1).prod(axis=2),
        turns=split(operands.angles.turns, 0).sum(axis=2),
        reach=jnp.stack(reach, axis=2),
    )


class Unit(NamedTuple):
    """What one warpgroup walks."""

    row: Array
    segment: Array | int
    head: Array
    first: Array | int
    stop: Array | int
    """The segment's first chunk, and the one after its last."""


def kernel(
    body: Callable[..., None],
    write: Any,
    operands: Operands,
    buffers: dict[str, Any],
    *,
    segments: slice = slice(None),
    together: int = TOGETHER,
) -> Any:
    """A kernel whose body gets a `Unit` before its references, for each row and head and for those `segments`.

    A block has up to `together` warpgroups, each with its own `buffers`. They share nothing, but only a block's size
    can make the compiler leave registers for all of them.
    """
    rows, total, heads = operands.tables.scalars.shape[:3]
    size = segment_size(operands)
    places = range(-(-total // size))[segments]
    units = rows * len(places) * heads
    together = min(together, -(-units // MULTIPROCESSORS))

    @functools.wraps(body)
    def run(*refs: Ref, **smem: Ref) -> None:
        worker = lax.axis_index("worker")
        number = lax.axis_index("block") * together + worker
        walk, head = mosaic.divide(number, heads)
        row, segment = lax.div(walk, len(places)), lax.rem(walk, len(places)) + places.start
        span = (0, total) if size == total else (segment * size, lax.min((segment + 1) * size, total))

        def own_part(name: str) -> Any:
            if isinstance(buffers[name], plgpu.RefUnion):
                return [view.at[worker] for view in smem[name]]
            return buffers[name] and smem[name].at[worker]

        own = {name: own_part(name) for name in buffers}
        pl.when(number < units)(lambda: body(Unit(row, segment, head, *span), *refs, **own))

    def stacked(buffer: Any) -> Any:
        if isinstance(buffer, plgpu.Barrier):
            return dataclasses.replace(buffer, num_barriers=together)
        if isinstance(buffer, plgpu.RefUnion):
            return plgpu.RefUnion(*map(stacked, buffer.refs))
        return buffer and plgpu.SMEM((together, *buffer.shape), buffer.dtype, transforms=buffer.transforms)

    scratch = {name: stacked(buffer) for name, buffer in buffers.items()}
    grid = {"block": -(-units // together)}
    return mosaic.kernel(run, write, grid, scratch_types=scratch, num_threads=together, thread_name="worker")


def fold(
    at_end: Ssm | None, parts: Float[Array, "rows segments-1 heads 64 128"], segments: Segments, *, backwards: bool
) -> SegmentStates:
    """The state where each segment's walk starts, from that where its row's does. A block takes 16 channels."""
    rows, count, heads = segments.decay.shape
    order = range(count)[::-1] if backwards else range(count)

    def mamba3_fold(at_end: Ref, parts: Ref, decay: Ref, turns: Ref, states: Ref) -> None:
        piece, row, head = (lax.axis_index(name) for name in ("piece", "row", "head"))
        half, angle = lax.div(piece, ANGLES // 8), lax.rem(piece, ANGLES // 8) * 8
        columns = [pl.ds(half * HALF + first + angle, 8) for first in (0, ANGLES)]

        def load(state: Ref) -> list[Array]:
            return [mosaic.load_direct(state.at[:, part]) for part in columns]

        def crossing(segment: int) -> tuple[Array, ...]:
            turn = mosaic.load_direct(turns.at[row, segment, head, pl.ds(angle, 8)], mosaic.TILE.reduce(0))
            return turn, decay[row, segment, head], *load(parts.at[row, segment - backwards, head])

        crossings = [crossing(segment) for segment in order[:-1]]  # All loads first, so that they wait together.
        real, imaginary = [mosaic.zeros(HEAD, 8)] * 2 if at_end is None else load(at_end.at[row, head])
        for segment, step in itertools.zip_longest(order, crossings):
            states[row, segment, head, :, columns[0]], states[row, segment, head, :, columns[1]] = real, imaginary
            if step is not None:
                turn, factor, *part = step
                radians = wrap(turn) * jnp.where(half == 0, math.tau if backwards else -math.tau, 0.0)
                cos, sin = (mosaic.broadcast_per_column(x * factor) for x in tiles.cos_sin(radians, f32))
                real, imaginary = real * cos - imaginary * sin + part[0], real * sin + imaginary * cos + part[1]

    grid = {"piece": STATE // 16, "row": rows, "head": heads}
    launch = mosaic.kernel(mamba3_fold, ((rows, count, heads, HEAD, STATE), f32), grid)
    states: Array = launch(at_end, parts, segments.decay, segments.turns)
    return states


def starting_state(unit: Unit, states: Ref | None) -> Array:
    """In a kernel, the unit's own of the `SegmentStates`, or zero."""
    return mosaic.zeros(HEAD, STATE) if states is None else mosaic.load_direct(states.at[unit[:3]])
