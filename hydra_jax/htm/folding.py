"""Semantic folding: snippets of text are laid out on a square by topic, and a token's fingerprint is where it is used.

Every sum over snippets is in integers, so that a GPU's order of addition cannot change the result.
"""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8, Int32, UInt16
from numpy.typing import NDArray

from hydra_jax.config.htm import RetinaConfig

TOKENS_PER_CHUNK = 1024  # Counts exist for this many tokens at a time: 64 MiB at the default size.
# These programs run briefly, so timing GPU kernels for them would only delay a run's start.
_jit = functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})

type Track = Callable[[range, str], Iterable[int]]
"""Wraps the rounds of a stage, as `rich.progress.track` does."""


def fold(
    tokens: NDArray[np.int32], vocab_size: int, bos: int, config: RetinaConfig, track: Track
) -> UInt16[np.ndarray, "vocab bits"]:
    """The cells that are on for each token, in ascending order, from documents that each start with `bos`."""
    rng = np.random.default_rng(config.seed)
    snippets = _snippets(tokens, vocab_size, bos, config.snippet, rng)
    places = np.zeros(len(snippets), np.int32)
    if len(snippets):
        idf = np.log((1 + len(snippets)) / np.maximum(np.bincount(snippets.ravel(), minlength=vocab_size + 1), 1))
        idf[vocab_size] = 0
        signs = 2 * rng.integers(2, size=(vocab_size + 1, config.dimensions), dtype=np.int8) - 1
        table = jnp.asarray(signs * np.round(5 * idf).astype(np.int8)[:, None])  # 5 * idf < 110 fits an int8.

        def batch(index: int) -> Array:
            rows = np.arange(index * config.batch, (index + 1) * config.batch)
            vectors: Array = _embed(table, snippets[rows % len(snippets)])
            return vectors

        grid = jnp.asarray(rng.standard_normal((config.cells, config.dimensions), np.float32))
        radii = np.geomspace(config.side / 4, 1, config.updates)
        for update in track(range(config.updates), "Retina: arranging topics"):
            grid = _update_map(grid, batch(update), _blur_matrix(config.side, radii[update])).block_until_ready()
        batches = range(-(-len(snippets) // config.batch))
        nearest = _jit(_nearest)
        found = [np.asarray(nearest(grid, batch(index))) for index in track(batches, "Retina: placing snippets")]
        places = np.concatenate(found)[: len(snippets)]

    totals = np.bincount(places, (snippets < vocab_size).sum(1), config.cells)
    weights = (np.maximum(totals, 1) ** -0.75).astype(np.float32)
    operands = jax.device_put((snippets, places, weights, _blur_matrix(config.side, 0.7)))
    chunk = min(TOKENS_PER_CHUNK, vocab_size)
    chunks = [
        np.asarray(_fingerprints(first, *operands, config.seed, count=chunk, bits=config.bits))
        for first in track(range(0, vocab_size, chunk), "Retina: taking fingerprints")
    ]
    return np.sort(np.concatenate(chunks)[:vocab_size], axis=1)


def _snippets(
    tokens: NDArray[np.int32], vocab_size: int, bos: int, size: int, rng: np.random.Generator
) -> Int32[np.ndarray, "snippets size"]:
    """The distinct tokens of each snippet, padded with `vocab_size`. Snippets are shuffled, and within documents."""
    edges = np.concatenate([[-1], np.flatnonzero(tokens == bos), [len(tokens)]])
    begins, ends = edges[:-1] + 1, edges[1:]
    pieces = -(-(ends - begins) // size)
    document = np.repeat(np.arange(len(pieces)), pieces)
    firsts = begins[document] + size * (np.arange(len(document)) - (np.cumsum(pieces) - pieces)[document])
    # The cap keeps a corpus of very short documents, which is mostly padding here, from filling the memory.
    chosen = rng.permutation(len(document))[: max(2 * len(tokens) // size, 2**14)]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(tokens, (0, size)), size)[firsts[chosen]]
    is_inside = np.arange(size) < (ends[document] - firsts)[chosen, None]
    snippets: np.ndarray = np.sort(np.where(is_inside, windows, vocab_size))
    snippets[:, 1:][snippets[:, 1:] == snippets[:, :-1]] = vocab_size
    return snippets


def _blur_matrix(side: int, radius: float) -> Float[np.ndarray, "side side"]:
    distance = np.abs(np.subtract.outer(np.arange(side), np.arange(side))) / radius
    return np.where(distance < 3, np.exp(-(distance**2) / 2), 0).astype(np.float32)


def _blur(squares: Float[Array, "count cells"], matrix: Float[Array, "side side"]) -> Float[Array, "count cells"]:
    stack = squares.reshape(-1, *matrix.shape)
    return jnp.einsum("nyx,yv,xu->nvu", stack, matrix, matrix, precision="highest").reshape(squares.shape)


def _unit(vectors: Array) -> Array:
    return vectors * lax.rsqrt(jnp.sum(vectors**2, axis=1, keepdims=True) + 1e-20)


def _quantise(vectors: Array) -> Array:
    """Directions as int8, with a root mean square of 32."""
    return jnp.clip(jnp.round(_unit(vectors) * 32 * vectors.shape[1] ** 0.5), -127, 127).astype(jnp.int8)


@_jit
def _embed(
    table: Int8[Array, "vocab dimensions"], snippets: Int32[Array, "batch size"]
) -> Int8[Array, "batch dimensions"]:
    """Each snippet's IDF-weighted random projection, centred on its batch and quantised."""
    sums = table[snippets].sum(1, dtype=jnp.int32).astype(jnp.float32)
    return _quantise(sums - sums.mean(0, keepdims=True))


def _nearest(
    grid: Float[Array, "cells dimensions"], vectors: Int8[Array, "batch dimensions"]
) -> Int32[Array, " batch"]:
    return jnp.argmax(jnp.einsum("bd,cd->bc", vectors, _quantise(grid), preferred_element_type=jnp.int32), axis=1)


@_jit
def _update_map(grid: Array, vectors: Array, neighbourhood: Array) -> Array:
    """One update of the map: each cell's unit vector gains a third of each nearby snippet's, less with distance."""
    sums = jax.ops.segment_sum(vectors.astype(jnp.int32), _nearest(grid, vectors), len(grid))
    pull = _blur(sums.T.astype(jnp.float32), neighbourhood).T / (32 * grid.shape[1] ** 0.5)
    return jnp.add(_unit(grid), pull / 3)


@functools.partial(_jit, static_argnames=("count", "bits"))
def _fingerprints(
    first: int, snippets: Array, places: Array, weights: Array, blur: Array, seed: int, *, count: int, bits: int
) -> UInt16[Array, "count bits"]:
    """The best cells of `count` tokens from `first` on. A hash breaks ties, and so completes a rare token's set."""
    row = jnp.where(snippets >= first, snippets - first, count)
    uses = jnp.zeros((count, len(weights)), jnp.int32).at[row, places[:, None]].add(1, mode="drop")
    scores = _blur(uses.astype(jnp.float32) * weights[None], blur)
    token, cell = (lax.broadcasted_iota(jnp.uint32, scores.shape, axis) for axis in range(2))
    noise = _hash(_hash(token + jnp.uint32(first) + _hash(jnp.uint32(seed))) ^ cell) / 2.0**32
    return lax.top_k(jnp.where(scores > 0, scores * (1 + noise / 1024), -noise), bits)[1].astype(jnp.uint16)


def _hash(x: Array) -> Array:
    """A 32-bit multiply-and-shift hash."""
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ x >> 16) * jnp.uint32(multiplier)
    return x ^ x >> 16
