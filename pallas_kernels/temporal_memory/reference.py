"""The temporal memory in NumPy, a row, a timestep and a column at a time. Every backend equals it bit for bit."""

from typing import Any

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from pallas_kernels.temporal_memory import regions as layout
from pallas_kernels.temporal_memory.regions import Activity, Regions, Rule


def temporal_memory(
    regions: Regions, columns: ArrayLike, labels: ArrayLike, starts: ArrayLike, rule: Rule
) -> tuple[Regions, Activity]:
    """The op's definition. It returns NumPy arrays."""
    state: Any = Regions._make(np.array(field) for field in regions)
    columns, labels, starts = np.asarray(columns, np.int64), np.asarray(labels), np.asarray(starts)
    votes = (*labels.shape, state.depths.shape[1] * state.depths.shape[2])
    winners, bursting = np.zeros(columns.shape, np.uint8), np.zeros(columns.shape, bool)
    out: Any = Activity._make((winners, bursting, np.full(votes, layout.NO_LABEL, np.int32), np.zeros(votes, np.uint8)))
    for row, t in np.argwhere(labels >= 0):
        region = Regions._make(field[row, ...] for field in state)
        step = Activity._make(field[row, t] for field in out)
        _timestep(region, step, columns[row, t], labels[row, t], starts[row, t], rule)
    return state, out


def _timestep(region: Any, out: Any, columns: NDArray[np.int64], label: int, start: bool, rule: Rule) -> None:
    groups, _, cells = region.stamps.shape
    voters = len(region.labels)
    sources, was_active = region.sources.astype(np.int64), region.active.astype(np.int64)

    # The cells that learned at the last timestep now find out what followed.
    if region.clock > region.began:
        last = np.arange(voters), sources[:voters] >> layout.CELL_BITS, sources[:voters] & layout.CELL_MASK
        region.successors[last] = layout.NO_LABEL if start else label

    region.clock[...] += 1
    if start or region.clock == 1:
        region.began[...] = region.clock
        region.sources[:] = columns << layout.CELL_BITS
        region.active[:] = (1 << cells) - 1
        region.depths[:] = 0
        out.bursting[:] = True
        return

    for group, column in enumerate(columns):
        synapses = region.synapses[group, column].astype(np.int64)
        stamps = region.stamps[group, column]
        used = stamps > (region.began if rule.forget else 0)
        permanence = synapses >> layout.SOURCE_BITS
        from_column = used[:, None] & (synapses & layout.COLUMN_MASK == sources & layout.COLUMN_MASK)
        from_active = from_column & (was_active >> (synapses & layout.CELL_MASK) & 1 == 1)
        from_winner = from_column & (synapses & layout.SOURCE_MASK == sources)
        predicted = (from_active & (permanence >= layout.CONNECTED)).sum(1) >= rule.activation

        if group < voters:
            # A cell's synapse from its own group leads to the cell before it, whose match it extends.
            before = np.where(from_column[:, group], region.depths[group, synapses[:, group] & layout.CELL_MASK], 0)
            depth = from_column.sum(1) * np.minimum(layout.LEVEL_UNIT + before, layout.MAX_DEPTH) // groups
            successors = region.successors[group, column]
            votes = used & (region.labels[group, column] == label) & (successors != layout.NO_LABEL)
            out.successors.reshape(voters, cells)[group] = np.where(votes, successors, layout.NO_LABEL)
            out.levels.reshape(voters, cells)[group] = np.where(votes, 1 + depth, 0)
            region.depths[group] = depth

        winners = from_winner.sum(1)
        winner = np.lexsort((stamps, from_active.sum(1), winners, predicted))[-1]
        fresh = layout.CONNECTED << layout.SOURCE_BITS | sources
        if winners[winner] >= rule.matching:
            change = np.where(from_active[winner], layout.PERMANENCE_STEP, -layout.PERMANENCE_STEP)
            adapted = np.minimum(permanence[winner] + change, layout.MAX_PERMANENCE)
            segment = np.where(
                adapted > 0, adapted << layout.SOURCE_BITS | synapses[winner] & layout.SOURCE_MASK, fresh
            )
        else:
            winner, segment = np.where(used, stamps, 0).argmin(), fresh
        region.synapses[group, column, winner] = segment
        region.stamps[group, column, winner] = region.clock
        if group < voters:
            region.labels[group, column, winner] = label

        active = predicted | (np.arange(cells) == winner) if predicted.any() else np.ones(cells, bool)
        region.active[group] = (active << np.arange(cells)).sum()
        region.sources[group] = column << layout.CELL_BITS | winner
        out.winners[group], out.bursting[group] = winner, not predicted.any()
