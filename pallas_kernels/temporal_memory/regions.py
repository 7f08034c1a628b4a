"""What a temporal memory stores and emits, and the constants that every backend shares."""

import dataclasses
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, UInt8, UInt16, UInt32

# A synapse is 16 bits: permanence (5), source column within its group (6), source cell (5).
CELL_BITS, SOURCE_BITS = 5, 11
CELL_MASK, COLUMN_MASK, SOURCE_MASK = 0x01F, 0x7E0, 0x7FF
MAX_CELLS, MAX_COLUMNS, MAX_GROUPS = 32, 64, 32

# A new synapse is already connected, so a transition is learned in one shot.
CONNECTED, MAX_PERMANENCE, PERMANENCE_STEP = 16, 31, 3

# A vote's level counts the matching context in 32nds of a timestep, and looks back six timesteps.
LEVEL_UNIT = 32
MAX_DEPTH = 6 * LEVEL_UNIT
NO_LABEL = -1


@dataclasses.dataclass(frozen=True)
class Rule:
    """When a segment fires and learns, and what the start of a sequence does."""

    activation: int = 16
    """Connected synapses from active cells that make a segment predict its cell."""
    matching: int = 12
    """Synapses from winner cells that let a segment learn, in place of a new one."""
    forget: bool = True
    """Whether a new sequence starts with an empty region. Otherwise it keeps the segments learned so far."""

    @classmethod
    def for_groups(cls, groups: int, *, forget: bool) -> Self:
        """The default thresholds, a half and three eighths, for any number of groups."""
        return cls(-(-groups // 2), -(-3 * groups // 8), forget)


class Regions(NamedTuple):
    """One independent region per row. Each cell owns one segment, with one synapse from each group."""

    synapses: UInt16[Array, "rows groups columns cells groups"]
    stamps: Int32[Array, "rows groups columns cells"]
    """When each cell last learned, or 0."""
    labels: Int32[Array, "rows voters columns cells"]
    """The label of the timestep at which each cell last learned. Only the first `voters` groups keep labels."""
    successors: Int32[Array, "rows voters columns cells"]
    """The label of the timestep after that one."""
    sources: UInt16[Array, "rows groups"]
    """The last timestep's column and winner cell, packed as in a synapse."""
    active: UInt32[Array, "rows groups"]
    """The last timestep's active cells, a bit each."""
    depths: Int32[Array, "rows voters cells"]
    """How much context each cell of the last timestep's column matched."""
    clock: Int32[Array, " rows"]
    """Timesteps so far."""
    began: Int32[Array, " rows"]
    """The clock at the first timestep of the current sequence."""


class Activity(NamedTuple):
    """What the regions did at each timestep. All of it depends on that timestep and earlier ones alone."""

    winners: UInt8[Array, "rows length groups"]
    """The winner cell of each active column."""
    bursting: Bool[Array, "rows length groups"]
    """Whether the column was unpredicted."""
    successors: Int32[Array, "rows length votes"]
    """Labels that followed this timestep's label before, or -1. A vote for each cell of each voting group."""
    levels: UInt8[Array, "rows length votes"]
    """0 for no vote, else 1 plus the context that matched before the label, in 32nds of a timestep."""

    @property
    def anomaly(self) -> Float[Array, "rows length"]:
        """The fraction of the active columns that were not predicted."""
        return self.bursting.mean(-1, dtype=jnp.float32)


def empty_regions(rows: int, *, groups: int = 32, columns: int = 64, cells: int = 32, voters: int = 2) -> Regions:
    """Regions that have seen nothing, with `columns` columns in each of `groups` groups."""
    for name, value, least, most in (
        ("groups", groups, 1, MAX_GROUPS),
        ("columns per group", columns, 1, MAX_COLUMNS),
        ("cells", cells, 2, MAX_CELLS),
        ("voters", voters, 1, groups),
    ):
        if not least <= value <= most:
            raise ValueError(f"a temporal memory takes {least} to {most} {name}, not {value}")
    return Regions(
        synapses=jnp.zeros((rows, groups, columns, cells, groups), jnp.uint16),
        stamps=jnp.zeros((rows, groups, columns, cells), jnp.int32),
        labels=jnp.zeros((rows, voters, columns, cells), jnp.int32),
        successors=jnp.zeros((rows, voters, columns, cells), jnp.int32),
        sources=jnp.zeros((rows, groups), jnp.uint16),
        active=jnp.zeros((rows, groups), jnp.uint32),
        depths=jnp.zeros((rows, voters, cells), jnp.int32),
        clock=jnp.zeros(rows, jnp.int32),
        began=jnp.zeros(rows, jnp.int32),
    )
