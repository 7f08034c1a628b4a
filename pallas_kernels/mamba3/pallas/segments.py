"""Cuts long rows into segments, each for a warpgroup of its own, when the rows and heads alone would not fill the GPU.

A segment decays and turns the state that enters it, and adds its own part. A first kernel finds each segment's part
(`states.find_start`), and the real walk of each begins by crossing the parts of those before it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from ...common import mosaic
from ...common.mosaic import Ref
from ..operands import Ssm
from ..tables import CHUNK, Operands
from . import tiles
from .tiles import HEAD, STATE

MULTIPROCESSORS, TOGETHER = 132, 3  # Of an H100 or an H200, and the warpgroups that each has room for.
FEWEST, MOST = 3, 16  # Fewer segments would not pay for the first kernel, and more would be many to cross.
FEWEST_CHUNKS = 16

type Cuts = Int[Array, "rows segments 2"]
"""How many of a segment's first chunks cannot reach the next segment, and of its last cannot read the one before."""


class Part(NamedTuple):
    """What a segment does to a state: it multiplies it by `decay`, turns it, and adds its own `state`."""

    state: Float[Array, "*units 64 128"]
    decay: Float[Array, "*units 32"]
    """The same for every angle."""
    turns: Float[Array, "*units 32"]


def segment_size(operands: Operands) -> int:
    """In chunks. A row's last segment may be shorter."""
    rows, total, heads = operands.tables.scalars.shape[:3]
    count = min(MULTIPROCESSORS * TOGETHER // (rows * heads), total // FEWEST_CHUNKS, MOST)
    return int(-(-total // count) if count >= FEWEST else total)


def find_cuts(operands: Operands) -> Cuts | None:
    """None if each row is one segment. A short last segment counts as if it were whole."""
    size, total = segment_size(operands), operands.bounds.shape[1]
    if size == total:
        return None
    # XLA fuses a lookup into the maximum after it, where padding would be a launch of its own.
    places = jnp.arange(-(-total // size) * size).reshape(-1, 1, size)
    continues = operands.bounds[:, :, tiles.CONTINUES, CHUNK - 1].at[:, places].get(mode="fill", fill_value=1)
    index = np.arange(size, dtype=np.int32)
    return jnp.where(continues == 0, np.stack([index, index[::-1]])[None, None], 0).max(axis=3)


class Unit(NamedTuple):
    """What one warpgroup walks."""

    row: Array
    segment: Array | int
    head: Array
    first: Array | int
    stop: Array | int
    """The segment's first chunk, and the one after its last."""


@dataclasses.dataclass(frozen=True)
class OwnBuffers:
    """A warpgroup's shared memory. Each use works out its address anew: kept through a loop, they would spill."""

    stacked: dict[str, Ref]
    kinds: dict[str, Any]
    slot: Array
    stages: int

    def __getitem__(self, name: str) -> Any:
        slot = lax.optimization_barrier(self.slot)
        if isinstance(self.kinds[name], plgpu.RefUnion):
            return [view.at[slot] for view in self.stacked[name]]
        return self.kinds[name] and self.stacked[name].at[slot]

    def of_step(self, step: Array | int) -> "OwnBuffers":
        return self if self.stages == 1 else dataclasses.replace(self, slot=self.slot + lax.rem(step, self.stages))


def kernel(
    body: Callable[..., None],
    write: Any,
    operands: Operands,
    buffers: dict[str, Any],
    *,
    segments: slice = slice(None),
    together: int = TOGETHER,
    stages: int = 1,
    uneven: bool = False,
) -> Any:
    """A kernel for each row and head of those `segments`. Its body gets a `Unit`, `OwnBuffers` and its references.

    A block has up to `together` warpgroups, each with `stages` sets of `buffers`. They share nothing, but only a
    block's size can make the compiler leave registers for all of them. They take adjacent heads, unless the segments'
    work is `uneven`: then a long walk should share its multiprocessor with short ones.
    """
    rows, total, heads = operands.tables.scalars.shape[:3]
    size = segment_size(operands)
    places = range(-(-total // size))[segments]
    units = rows * len(places) * heads
    together = min(together, -(-units // MULTIPROCESSORS))
    blocks = -(-units // together)

    @functools.wraps(body)
    def run(*refs: Ref, **smem: Ref) -> None:
        worker, block = lax.axis_index("worker"), lax.axis_index("block")
        number = worker * blocks + block if uneven else block * together + worker
        walk, head = mosaic.divide(number, heads)
        row, segment = lax.div(walk, len(places)), lax.rem(walk, len(places)) + places.start
        span = (0, total) if size == total else (segment * size, lax.min((segment + 1) * size, total))
        own = OwnBuffers(smem, buffers, worker * stages, stages)
        pl.when(number < units)(lambda: body(Unit(row, segment, head, *span), own, *refs))

    def stacked(buffer: Any) -> Any:
        if isinstance(buffer, plgpu.Barrier):
            return dataclasses.replace(buffer, num_barriers=together * stages)
        if isinstance(buffer, plgpu.RefUnion):
            return plgpu.RefUnion(*map(stacked, buffer.refs))
        return buffer and plgpu.SMEM((together * stages, *buffer.shape), buffer.dtype, transforms=buffer.transforms)

    scratch = {name: stacked(buffer) for name, buffer in buffers.items()}
    options = {"scratch_types": scratch, "num_threads": together, "thread_name": "worker"}
    return mosaic.kernel(run, write, {"block": blocks}, **options)


class Start(NamedTuple):
    """What the state where a unit starts is made from."""

    state: Ssm | None
    """Where the row's walk starts."""
    parts: Part | None
    """Of every segment but the one where that walk ends."""


def starting_state(unit: Unit, start: Start, *, backwards: bool) -> Array:
    """In a kernel, takes the row's state across the segments before the unit's own."""
    row, segment, head, *_ = unit
    state = mosaic.zeros(HEAD, STATE) if start.state is None else mosaic.load_direct(start.state.at[row, head])
    if (parts := start.parts) is None:
        return state
    count = parts.decay.shape[1]
    stop = count - segment if backwards else segment

    def part(index: Array | int) -> Part:
        return Part._make(field.at[row, count - 1 - index if backwards else index, head] for field in parts)

    def cross(index: Array, state: Array) -> Array:
        added, decay, turns = part(index)
        turned = tiles.turn_state(state * decay[0], tiles.load_turn(turns, backwards=backwards))
        return turned + mosaic.load_direct(added)

    # Nothing passes a segment whose decay is zero, as with a document's start in it.
    closed = (jnp.where((index < stop) & (part(index).decay[0] == 0), index, 0) for index in range(count))
    state = lax.fori_loop(functools.reduce(lax.max, closed), stop, cross, state)
    return state
