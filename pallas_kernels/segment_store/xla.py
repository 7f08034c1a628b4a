"""The segment store in plain JAX: a scan over time, with the lanes side by side."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.segment_store import layout
from pallas_kernels.segment_store.layout import SLOTS, Segments, Store, Visits


def visit(store: Store, visits: Visits, report: bool) -> tuple[Store, Array | None]:
    lanes = jnp.arange(len(store))

    def step(store: Store, now: Visits) -> tuple[Store, Array | None]:
        at = lanes, now.buckets
        stored = store.at[at].get(mode="promise_in_bounds")
        found = jnp.where(stored[:, -1:] == now.epochs[:, None], stored[:, :-1], 0)
        learned = jnp.hstack([jax.vmap(_learn)(found, now.keys, now.labels), now.epochs[:, None]])
        # Every read of the store goes through this one array, or XLA would copy the store to keep the old values.
        both = lax.optimization_barrier(jnp.hstack([jnp.where(now.labels[:, None] >= 0, learned, stored), found]))
        store = store.at[at].set(both[:, : layout.WORDS], mode="promise_in_bounds", unique_indices=True)
        return store, both[:, layout.WORDS :] if report else None

    store, found = lax.scan(step, store, jax.tree.map(jnp.transpose, visits))
    return store, None if found is None else found.swapaxes(0, 1)


def _learn(words: Array, key: Array, label: Array) -> Array:
    (keys, labels, permanences), ages = Segments.unpack(words), words[SLOTS:] & layout.AGE_MASK
    slots, used = jnp.arange(SLOTS), permanences > 0
    same = used & ((keys ^ key) >> layout.SYNAPSE_BITS == 0) & (labels == label)
    # The least of these names the learner's slot, age and permanence, and whether it is new.
    least = jnp.min(jnp.where(same, 0, 1 << 9) | permanences << 6 | (7 - ages) << 3 | slots)
    is_learner, age, permanence, is_new = slots == least & 7, 7 - (least >> 3 & 7), least >> 6 & 7, least >> 9 == 1
    ages += used & ((ages < age) | (permanence == 0))
    permanences -= is_new & (permanence > 0) & (permanences > 1)
    others = labels << layout.LABEL_SHIFT | permanences << layout.PERMANENCE_SHIFT | ages
    permanence = jnp.where(is_new, 1, jnp.minimum(permanence + 1, layout.MAX_PERMANENCE))
    own = label << layout.LABEL_SHIFT | permanence << layout.PERMANENCE_SHIFT
    return jnp.concatenate([jnp.where(is_learner, key, keys), jnp.where(is_learner, own, others)])
