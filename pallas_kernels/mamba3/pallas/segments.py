"""Cuts long rows into segments, each for a warpgroup of its own, when the rows and heads alone would not fill the GPU.

A segment decays and turns the state that enters it, and adds its own part. A first kernel finds each segment's part
(`states.segment_parts`). The real pass then starts by folding those of the segments before it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from ...common import mosaic
from ...common.mosaic import Ref
from .. import chunks
from ..tables import CHUNK, READ, Operands
from ..terms import wrap
from . import tiles
from .tiles import HEAD, STATE

MULTIPROCESSORS, TOGETHER = 132, 3  # Of an H100 or an H200, and the warpgroups that each has room for.
FEWEST, MOST = 3, 16  # Fewer segments would not pay for the first kernel, and more would make the fold long.
FEWEST_CHUNKS = 16


class Segments(NamedTuple):
    """Arrays outside a kernel, and references inside."""

    decay: Float[Array, "rows segments heads"]
    turns: Float[Array, "rows segments heads 32"]
    reach: Int[Array, "rows segments 2"]
    """How many of a segment's last chunks reach the next segment, and how many of its first read the one before."""
    parts: Any = None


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
        return chunks.split(per_chunk, size, fill)

    index = jnp.arange(size, dtype=jnp.int32)[None, None]
    is_cut = split(operands.bounds[:, :, tiles.CONTINUES, CHUNK - 1] == 0, False)
    reach = size - jnp.where(is_cut, index, 0).max(axis=2), jnp.where(is_cut, index + 1, size).min(axis=2)
    return Segments(
        decay=split(operands.tables.scalars[..., READ, CHUNK - 1], 1).prod(axis=2),
        turns=wrap(split(operands.angles.turns, 0).sum(axis=2)),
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
        walk, head = lax.div(number, heads), lax.rem(number, heads)
        row, segment = lax.div(walk, len(places)), lax.rem(walk, len(places)) + places.start
        span = (0, total) if size == total else (segment * size, lax.min((segment + 1) * size, total))
        own = {name: ref if ref is None else ref.at[worker] for name, ref in smem.items()}
        pl.when(number < units)(lambda: body(Unit(row, segment, head, *span), *refs, **own))

    def stacked(buffer: Any) -> Any:
        if isinstance(buffer, plgpu.Barrier):
            return dataclasses.replace(buffer, num_barriers=together)
        return buffer and plgpu.SMEM((together, *buffer.shape), buffer.dtype, transforms=buffer.transforms)

    scratch = {name: stacked(buffer) for name, buffer in buffers.items()}
    grid = {"block": -(-units // together)}
    return mosaic.kernel(run, write, grid, scratch_types=scratch, num_threads=together, thread_name="worker")


def starting_state(unit: Unit, at_end: Ref | None, segments: Any, *, backwards: bool) -> Array:
    """In a kernel, the state where the unit starts. `at_end` holds that where its row's walk starts, if any."""
    row, own, head, *_ = unit
    state = mosaic.zeros(HEAD, STATE) if at_end is None else mosaic.load_direct(at_end.at[row, head])
    if segments is None:
        return state
    last = segments.decay.shape[1] - 1

    def cross(done: Array, state: Array) -> Array:
        segment = last - done if backwards else done
        state = tiles.turn_state(state, tiles.load_turn(segments.turns.at[row, segment, head], backwards=backwards))
        part = segments.parts.at[row, segment - backwards, head]
        return state * segments.decay[row, segment, head] + mosaic.load_direct(part)

    folded: Array = lax.fori_loop(0, last - own if backwards else own, cross, state)
    return folded
