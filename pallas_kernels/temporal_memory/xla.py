"""The temporal memory in plain JAX: a scan over time, with rows and groups side by side."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.temporal_memory import regions as layout
from pallas_kernels.temporal_memory.regions import Activity, Regions, Rule


def temporal_memory(
    regions: Regions, columns: jax.Array, labels: jax.Array, starts: jax.Array, rule: Rule
) -> tuple[Regions, Activity]:
    step = jax.vmap(functools.partial(_timestep, rule=rule))
    inputs = tuple(array.swapaxes(0, 1) for array in (columns.astype(jnp.int32), labels, starts))
    regions, activity = lax.scan(lambda state, now: step(state, *now), regions, inputs)
    return regions, Activity._make(array.swapaxes(0, 1) for array in activity)


def _timestep(
    region: Regions, columns: jax.Array, label: jax.Array, start: jax.Array, *, rule: Rule
) -> tuple[Regions, Activity]:
    groups, width, cells = region.stamps.shape
    voters = len(region.labels)
    group, voter, cell = jnp.arange(groups), jnp.arange(voters), jnp.arange(cells)
    sources = region.sources.astype(jnp.int32)
    live = label >= 0
    start |= region.clock == 0
    learning = live & ~start

    def put(array: jax.Array, when: jax.Array, column: jax.Array, cell: jax.Array, value: jax.Array) -> jax.Array:
        """Writes one cell in each of the array's groups. A column past the end drops the write."""
        count = len(array)
        return array.at[group[:count], jnp.where(when, column[:count], width), cell[:count]].set(value, mode="drop")

    followed = live & (region.clock > region.began)
    last = sources >> layout.CELL_BITS, sources & layout.CELL_MASK
    successors = put(region.successors, followed, *last, jnp.where(start, layout.NO_LABEL, label))

    synapses = region.synapses[group, columns].astype(jnp.int32)
    stamps = region.stamps[group, columns]
    used = learning & (stamps > (region.began if rule.forget else 0))

    def from_active(synapses: jax.Array) -> jax.Array:
        lit = region.active >> (synapses & layout.CELL_MASK).astype(jnp.uint32) & 1
        return ((synapses ^ sources[None]) & layout.COLUMN_MASK == 0) & (lit == 1)

    # One pass over the synapses sums four counts, a byte each.
    differs = synapses ^ sources[None, None]
    hit = jax.vmap(from_active)(synapses)
    strong = synapses >> layout.SOURCE_BITS >= layout.CONNECTED
    flags = (differs & layout.COLUMN_MASK == 0, hit, differs & layout.SOURCE_MASK == 0, hit & strong)
    counts = jnp.sum(sum(flag.astype(jnp.int32) << 8 * byte for byte, flag in enumerate(flags)), axis=-1)
    near, potential, wins, connected = (jnp.where(used, counts, 0) >> 8 * byte & 0xFF for byte in range(4))
    predicted = connected >= rule.activation

    own = synapses[voter, :, voter]
    linked = (own ^ sources[:voters, None]) & layout.COLUMN_MASK == 0
    before = jnp.where(linked, jnp.take_along_axis(region.depths, own & layout.CELL_MASK, 1, mode="clip"), 0)
    depths = near[:voters] * jnp.minimum(layout.LEVEL_UNIT + before, layout.MAX_DEPTH) // groups
    recalled = successors[voter, columns[:voters]]
    votes = used[:voters] & (region.labels[voter, columns[:voters]] == label) & (recalled != layout.NO_LABEL)

    score = predicted.astype(jnp.int32) << 16 | wins << 8 | potential
    best = score.max(1, keepdims=True)
    reuse = best >> 8 & 0xFF >= rule.matching
    rank = jnp.where(reuse, jnp.where(score == best, stamps, -1), -jnp.where(used, stamps, 0))
    winners = jnp.where(rank == rank.max(1, keepdims=True), cell[None], cells).min(1)

    segment = synapses[group, winners]
    change = jnp.where(from_active(segment), layout.PERMANENCE_STEP, -layout.PERMANENCE_STEP)
    adapted = jnp.minimum((segment >> layout.SOURCE_BITS) + change, layout.MAX_PERMANENCE)
    fresh = layout.CONNECTED << layout.SOURCE_BITS | sources[None]
    segment = jnp.where(reuse & (adapted > 0), adapted << layout.SOURCE_BITS | segment & layout.SOURCE_MASK, fresh)

    bursting = ~predicted.any(1)
    active = predicted | bursting[:, None] | (cell[None] == winners[:, None])
    clock = region.clock + live.astype(jnp.int32)
    region = Regions(
        synapses=put(region.synapses, learning, columns, winners, segment.astype(jnp.uint16)),
        stamps=put(region.stamps, learning, columns, winners, clock),
        labels=put(region.labels, learning, columns, winners, label),
        successors=successors,
        sources=jnp.where(live, columns << layout.CELL_BITS | winners, sources).astype(jnp.uint16),
        active=jnp.where(live, (active.astype(jnp.uint32) << cell[None].astype(jnp.uint32)).sum(1), region.active),
        depths=jnp.where(live, depths, region.depths),
        clock=clock,
        began=jnp.where(live & start, clock, region.began),
    )
    return region, Activity(
        winners=winners.astype(jnp.uint8),
        bursting=bursting & live,
        successors=jnp.where(votes, recalled, layout.NO_LABEL).ravel(),
        levels=jnp.where(votes, 1 + depths, 0).astype(jnp.uint8).ravel(),
    )
