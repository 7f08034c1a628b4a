"""The long-term memory: cells for contexts of several lengths, which are looked up and never scanned.

A context is the pooler's columns for the last few tokens. Memory files depend on `ORDERS` and on the hashes here.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32, UInt32

from hydra_jax.htm.branch import Codes, memory_backend
from pallas_kernels import segment_store
from pallas_kernels.backends import Backend, default_device
from pallas_kernels.segment_store import SLOTS, WORDS, Segments, Visits
from pallas_kernels.segment_store.layout import SYNAPSE_BITS

ORDERS = (2, 4, 6, 8, 10, 12)
"""The tokens in the address of each kind of cell. Its segment has two synapses, for the two tokens before those."""
HISTORY = max(ORDERS) + 1
VOTES = len(ORDERS) * SLOTS
_BITS = SYNAPSE_BITS // 2
_MASK = 2**_BITS - 1

type Cells = Int32[Array, "*rows orders buckets words"]


class Votes(NamedTuple):
    """What followed each position's context before: `SLOTS` votes for each order."""

    successors: Int32[Array, "*tokens votes"]
    """-1 for no vote."""
    depths: Int32[Array, "*tokens votes"]
    """How many tokens matched, this one included, or 0."""
    permanences: Int32[Array, "*tokens votes"]
    """About how often the successor has followed, or 0."""

    @property
    def anomaly(self) -> Float[Array, "*tokens"]:
        """The share of the orders at which the memory does not know this context."""
        known = (self.depths > 0).reshape(*self.depths.shape[:-1], len(ORDERS), SLOTS).any(-1)
        return (~known).mean(-1, dtype=jnp.float32)  # One minus a mean can round to just below zero.


class Document(NamedTuple):
    """What each row keeps of its document."""

    tokens: Int32[Array, "rows window+history"]
    """The latest, which have not been learned yet."""
    epoch: Int32[Array, " rows"]
    """Counts the documents."""
    cells: Cells | None
    """None will do while no document outgrows the window."""


class _Contexts(NamedTuple):
    buckets: Int32[Array, "rows orders length"]
    keys: Int32[Array, "rows orders length"]
    is_whole: Bool[Array, "rows orders length"]
    """Whether the document has that many tokens."""


def empty_cells(capacity: int, *rows: int) -> Cells:
    """Room for `capacity` tokens: a bucket for each, which has a slot for each order and two to spare."""
    return jnp.zeros((*rows, len(ORDERS), -(-capacity // len(ORDERS)), WORDS), jnp.int32)


def capacity_of(cells: Cells | np.ndarray) -> int:
    return int(cells.shape[-3] * cells.shape[-2])


def rows_that_fit(capacity: int) -> int:
    """How many documents may have cells at once: a power of two, within 0.5 GiB on a CPU and 5 GiB elsewhere."""
    room = 2**29 if default_device().platform == "cpu" else 5 * 2**30
    return 1 << max(room // (4 * WORDS * capacity), 1).bit_length() - 1


def new_document(rows: int, window: int, capacity: int | None) -> Document:
    cells = None if capacity is None else empty_cells(capacity, rows)
    return Document(jnp.zeros((rows, window + HISTORY), jnp.int32), jnp.zeros(rows, jnp.int32), cells)


@jax.named_scope("long_term")
def learn(
    cells: Cells,
    codes: Codes | None,
    tokens: Int[Array, "rows history+length"],
    positions: Int[Array, "rows length"],
    successors: Int[Array, "rows length"],
    backend: Backend = "auto",
) -> Cells:
    """Learns what followed each position, row after row. A negative position or successor is skipped.

    `positions` counts the tokens of its document before each one. With no `codes`, a token's id stands for its columns.
    """
    contexts = _contexts(codes, tokens, positions, cells.shape[-2])
    fields = *contexts[:2], _labels(contexts, successors), jnp.zeros_like(contexts.keys)
    visits = Visits._make(field.swapaxes(0, 1).reshape(len(ORDERS), -1) for field in fields)
    learned: Cells = segment_store.visit(cells, visits, report=False, backend=memory_backend(backend))[0]
    return learned


@jax.named_scope("long_term")
def recall(
    cells: Cells, codes: Codes | None, tokens: Int[Array, "rows history+length"], positions: Int[Array, "rows length"]
) -> Votes:
    """What the cells of `learn` expect after each position. All rows read the one copy, and nothing changes it."""
    contexts = _contexts(codes, tokens, positions, cells.shape[-2])
    return _votes(contexts, jax.vmap(functools.partial(segment_store.look, cells))(contexts.buckets))


@jax.named_scope("long_term")
def read_on(
    document: Document,
    codes: Codes,
    taught: Cells | None,
    tokens: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    backend: Backend = "auto",
) -> tuple[list[Votes], Document]:
    """The votes of the document's cells and then of the taught ones, for those that there are, and the next state.

    A document's cells learn each token as it leaves the window, so that they never repeat what the pointer sees.
    """
    (rows, length), window = tokens.shape, document.tokens.shape[1] - HISTORY
    text, cells, votes = jnp.hstack([document.tokens, tokens]), document.cells, []
    epochs = document.epoch[:, None] + jnp.cumsum(positions == 0, axis=1)
    if cells is not None:
        old = _contexts(codes, text[:, : HISTORY + length], positions - window, cells.shape[-2])
        new = _contexts(codes, text[:, window:], positions, cells.shape[-2])
        labels = _labels(old, text[:, HISTORY + 1 : HISTORY + 1 + length])
        epoch = jnp.broadcast_to(epochs[:, None], labels.shape)
        learning, looking = (*old[:2], labels, epoch), (*new[:2], jnp.full_like(labels, -1), epoch)
        in_turn = (jnp.stack(pair, axis=-1) for pair in zip(learning, looking, strict=True))
        visits = Visits._make(field.reshape(rows * len(ORDERS), -1) for field in in_turn)
        lanes, found = segment_store.visit(jax.lax.collapse(cells, 0, 2), visits, backend=memory_backend(backend))
        cells = lanes.reshape(cells.shape)
        votes.append(_votes(new, Segments._make(x[:, 1::2].reshape(*labels.shape, SLOTS) for x in found)))
    if taught is not None:
        votes.append(recall(taught, codes, text[:, window:], positions))
    return votes, Document(text[:, length:], epochs[:, -1], cells)


def _contexts(codes: Codes | None, tokens: Array, positions: Array, buckets: int) -> _Contexts:
    signatures = _signatures(codes, tokens)
    earlier = [signatures[:, HISTORY - back : tokens.shape[1] - back] for back in range(HISTORY + 1)]
    # A synapse is 0 where the document has no such token.
    synapses = [jnp.where(positions >= back, 1 + each % _MASK, 0) for back, each in enumerate(earlier)]
    address, tag, found = jnp.uint32(1), jnp.uint32(2), []
    spread = jnp.arange(positions.size).reshape(positions.shape) % buckets  # Idle visits must not queue at one bucket.
    for order, signature in enumerate(earlier[: max(ORDERS)], 1):
        address, tag = _mix(address + signature), _mix(tag ^ signature)
        if order in ORDERS:
            key = tag << SYNAPSE_BITS | synapses[order] << _BITS | synapses[order + 1]
            is_whole = positions >= order - 1
            bucket = jnp.where(is_whole, (address % buckets).astype(jnp.int32), spread)
            found.append((bucket, key.view(jnp.int32), is_whole))
    return _Contexts._make(jnp.stack(field, axis=1) for field in zip(*found, strict=True))


def _signatures(codes: Codes | None, tokens: Array) -> UInt32[Array, "rows length"]:
    """A hash of each token's active columns."""
    columns = (tokens[..., None] if codes is None else jnp.take(codes, tokens, axis=0, mode="clip")).astype(jnp.uint32)
    groups = jnp.arange(1, columns.shape[-1] + 1, dtype=jnp.uint32)[None, None]
    return _mix(columns + (groups << 26)).sum(-1)


def _mix(value: Array) -> Array:
    for factor in (0x9E3779B1, 0x85EBCA6B):
        value = (value ^ value >> 15) * np.uint32(factor)
    return value ^ value >> 16


def _labels(contexts: _Contexts, successors: Array) -> Array:
    return jnp.where(contexts.is_whole, successors[:, None], -1)


def _votes(contexts: _Contexts, found: Segments) -> Votes:
    keys = contexts.keys[..., None]
    differs = found.keys ^ keys
    voted = contexts.is_whole[..., None] & (found.permanences > 0) & (differs >> SYNAPSE_BITS == 0)
    near, far = ((differs >> shift & _MASK == 0) & (keys >> shift & _MASK > 0) for shift in (_BITS, 0))
    depths = jnp.array(ORDERS)[None, :, None, None] + near + (near & far)
    fields = jnp.where(voted, found.labels, -1), voted * depths, voted * found.permanences
    return Votes._make(jax.lax.collapse(field.swapaxes(1, 2), 2) for field in fields)
