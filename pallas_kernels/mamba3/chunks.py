"""Cuts per-token terms into chunks, and finds how each token meets the states at its chunk's two ends."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..common.reshaping import reshape
from .operands import Starts
from .terms import EXACT, Terms

type Documents = Int[Array, "rows chunks size"]
type PerToken = Float[Array, "rows chunks heads size"]


class Crossings(NamedTuple):
    """The factors between a chunk's tokens and its states. A document boundary in between makes one zero."""

    elapsed: PerToken  # The running sum of `log_decay`, from the start of the chunk or of the document.
    read: PerToken  # From the state before the chunk to a token's output. At the last token, also to the next state.
    write: PerToken  # From a token's x to the state after the chunk.


def split(per_token: Array, size: int) -> Array:
    """[rows, length, ...] to [rows, chunks, size, ...]. Zeros fill the last chunk: they neither decay nor turn."""
    rows, length, *rest = per_token.shape
    padding = [(0, 0), (0, -length % size), *[(0, 0)] * len(rest)]
    return reshape(jnp.pad(per_token, padding), rows, -(-length // size), size, *rest)


def split_by_head(per_token: Array, size: int) -> Array:
    """[rows, length, heads, ...] to [rows, chunks, heads, size, ...]."""
    return split(per_token, size).swapaxes(2, 3)


def for_ranks(per_token: Array, rank: int, axis: int) -> Array:
    """Repeats a chunk's tokens for each rank. Slot `r * size + t` of the result stands for rank r of token t."""
    if rank == 1:
        return per_token
    before, (size, *after) = per_token.shape[:axis], per_token.shape[axis:]
    copies = jnp.broadcast_to(jnp.expand_dims(per_token, axis), (*before, rank, size, *after))
    return reshape(copies, *before, rank * size, *after)


def document_numbers(starts: Starts, size: int) -> Documents:
    """Counts documents within each chunk. Number 0 is the one that runs in from the chunk before."""
    return jnp.cumsum(split(starts, size), axis=-1, dtype=jnp.int32)


def earlier(documents: Documents) -> Bool[Array, "rows chunks size size"]:
    """True at [t, s] if s comes before t in the same document."""
    before = jnp.tri(documents.shape[-1], k=-1, dtype=bool)
    return (documents[..., :, None] == documents[..., None, :]) & before[None, None]


def running_sum(values: Array, documents: Documents) -> Array:
    """Sums [rows, chunks, heads, size, ...] along a chunk, starting again at each document."""
    mask = earlier(documents).astype(values.dtype)
    return values + jnp.einsum("rcts,rchs...->rcht...", mask, values, precision=EXACT)


def crossings(terms: Terms, documents: Documents) -> Crossings:
    """Sums up to a token and after it separately: their difference from a total would lose small gradients."""
    size = documents.shape[-1]
    log_decay = split_by_head(terms.log_decay, size)
    elapsed = running_sum(log_decay, documents)
    remaining = jnp.einsum("rcts,rcht->rchs", earlier(documents).astype(jnp.float32), log_decay, precision=EXACT)
    in_first, in_last = documents == 0, documents == documents[..., -1:]
    return Crossings(
        elapsed=elapsed,
        read=jnp.where(in_first[:, :, None], jnp.exp2(elapsed), 0),
        write=jnp.where(in_last[:, :, None], jnp.exp2(remaining + split_by_head(terms.log_weight, size)), 0),
    )
