"""The segment store as a sort and one Triton kernel.

Visits to different buckets do not affect each other. So they are sorted by bucket, keeping the order of time, and a
thread carries each bucket through its visits in registers. No two threads touch one bucket.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, lax

from pallas_kernels.common import triton_launch
from pallas_kernels.segment_store import layout
from pallas_kernels.segment_store.layout import Store, Visits

SLOTS, WORDS, SYNAPSE_BITS = map(tl.constexpr, (layout.SLOTS, layout.WORDS, layout.SYNAPSE_BITS))
AGE_MASK, MAX_PERMANENCE = map(tl.constexpr, (layout.AGE_MASK, layout.MAX_PERMANENCE))
PERMANENCE_SHIFT, LABEL_SHIFT = map(tl.constexpr, (layout.PERMANENCE_SHIFT, layout.LABEL_SHIFT))
BLOCK = 8  # Sorted visits that a program may start from. With few, a common context holds up few others.


def visit(store: Store, visits: Visits, report: bool) -> tuple[Store, Array | None]:
    count = visits.keys.size
    buckets = visits.buckets + store.shape[1] * jnp.arange(len(store))[:, None]
    buckets, order = lax.sort_key_val(buckets.ravel(), jnp.arange(count), is_stable=True)
    (store,), (found,) = triton_launch.launch(
        _kernel,
        read=(buckets, order, *(field.ravel()[order] for field in visits[1:])),
        update=(store,),
        write=(jax.ShapeDtypeStruct((*visits.keys.shape, 2 * layout.SLOTS) if report else (1,), jnp.int32),),
        grid=(-(-count // BLOCK),),
        warps=1,
        COUNT=count,
        BLOCK=BLOCK,
        REPORT=report,
    )
    return store, found if report else None


@triton.jit
def _learn(keys, values, key, label):
    slots = tl.arange(0, SLOTS)[None, :]
    permanences, ages = values >> PERMANENCE_SHIFT & MAX_PERMANENCE, values & AGE_MASK
    used, label = permanences > 0, label << LABEL_SHIFT
    same = used & ((keys ^ key) >> SYNAPSE_BITS == 0) & ((values ^ label) >> LABEL_SHIFT == 0)
    # The least of these names the learner's slot, age and permanence, and whether it is new.
    least = tl.min(tl.where(same, 0, 1 << 9) | permanences << 6 | (7 - ages) << 3 | slots, 1)[:, None]
    is_learner, age, permanence, is_new = slots == least & 7, 7 - (least >> 3 & 7), least >> 6 & 7, least >> 9 == 1
    values += (used & ((ages < age) | (permanence == 0))).to(tl.int32)
    values -= (is_new & (permanence > 0) & (permanences > 1)).to(tl.int32) << PERMANENCE_SHIFT
    own = label | tl.where(is_new, 1, tl.minimum(permanence + 1, MAX_PERMANENCE)) << PERMANENCE_SHIFT
    return tl.where(is_learner, key, keys), tl.where(is_learner, own, values)


@triton.jit
def _kernel(
    buckets, order, visit_keys, labels, epochs, store, found,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, REPORT: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    slots = tl.arange(0, SLOTS)[None, :]
    bucket = tl.load(buckets + at, at < COUNT, -1)
    is_first = (at < COUNT) & (bucket != tl.load(buckets + at - 1, (at > 0) & (at < COUNT), -1))
    words = store + bucket.to(tl.int64) * WORDS
    keys, values = tl.load(words + slots, is_first, 0), tl.load(words + SLOTS + slots, is_first, 0)
    own_epoch = tl.load(words + 2 * SLOTS, is_first, 0)

    live = is_first
    while tl.max(live.to(tl.int32)) > 0:
        key, label = tl.load(visit_keys + at, live, 0), tl.load(labels + at, live, -1)
        epoch, following = tl.load(epochs + at, live, 0), tl.load(buckets + at + 1, live & (at + 1 < COUNT), -1)
        seen_keys, seen_values = tl.where(epoch == own_epoch, keys, 0), tl.where(epoch == own_epoch, values, 0)
        if REPORT:
            out = found + tl.load(order + at, live, 0).to(tl.int64) * (2 * SLOTS) + slots
            tl.store(out, seen_keys, live)
            tl.store(out + SLOTS, seen_values, live)
        new_keys, new_values = _learn(seen_keys, seen_values, key, label)
        keys, values = tl.where(label >= 0, new_keys, keys), tl.where(label >= 0, new_values, values)
        own_epoch = tl.where(label >= 0, epoch, own_epoch)
        live &= following == bucket
        at += 1

    tl.store(words + slots, keys, is_first)
    tl.store(words + SLOTS + slots, values, is_first)
    tl.store(words + 2 * SLOTS, own_epoch, is_first)
