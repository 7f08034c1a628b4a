"""The segment store's public functions, and their choice of backend."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.backends import Backend, Choice, choose
from pallas_kernels.common.triton_launch import triton_obstacle
from pallas_kernels.segment_store import xla
from pallas_kernels.segment_store.layout import WORDS, Segments, Store, Visits


def choose_backend(backend: Backend = "auto") -> Choice:
    """The backend that `visit` runs, and why."""
    return choose("the segment store", backend, {"triton": triton_obstacle(), "xla": None})


@functools.partial(jax.jit, static_argnames=("report", "backend"))
def visit(
    store: Store, visits: Visits, *, report: bool = True, backend: Backend = "auto"
) -> tuple[Store, Segments | None]:
    """Makes each lane's visits in turn. With `report`, it also gives what each one found, before it learned.

    A segment with the visit's tag and label gains one permanence. If there is none, a new one starts at 1, in place of
    the weakest and then oldest. If that evicts a segment, the others lose one, down to 1, so that disused ones can go.
    Either way, the segment takes the visit's synapses, and becomes the bucket's newest.

    The result does not depend on how the visits are cut into calls. Inside an outer `jit` that creates or donates
    `store`, it is updated in place. Buckets out of range are clipped.
    """
    if store.ndim != 3 or store.shape[2] != WORDS or store.dtype != jnp.int32:
        raise ValueError(f"store must be int32 [lanes, buckets, {WORDS}], not {store.dtype} {store.shape}")
    shapes = {field.shape for field in visits}
    if shapes != {(len(store), visits.keys.shape[-1])}:
        raise ValueError(f"every field of the visits must be [{len(store)} lanes, visits], not {sorted(shapes)}")
    if max(store.size // WORDS, visits.keys.size) >= 2**31:
        raise ValueError("one call takes fewer than 2^31 buckets, and fewer than 2^31 visits")
    visits = Visits._make(field.astype(jnp.int32) for field in visits)
    visits = visits._replace(buckets=jnp.clip(visits.buckets, 0, store.shape[1] - 1))
    if choose_backend(backend).name == "triton" and visits.keys.size:
        from pallas_kernels.segment_store import triton

        store, found = triton.visit(store, visits, report)
    else:
        store, found = xla.visit(store, visits, report)
    return store, None if found is None else Segments.unpack(found)


def look(store: Store, buckets: Int32[Array, "lanes *visits"]) -> Segments:
    """What visits that only look would find, in a store that has had one epoch. No kernel is needed for that."""
    return Segments.unpack(jax.vmap(lambda lane, buckets: lane.at[buckets].get(mode="clip"))(store, buckets))
