"""The attention mixer: rotary positions, a sliding window within each document, and a cache of fixed size."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Int32

from hydra_jax.config import Backend
from hydra_jax.model.attend import Heads, attend_cudnn, attend_xla, choose_backend, weigh
from hydra_jax.model.layers import Hidden, Linear, Starts
from pallas_kernels.attention import attention, rotary
from pallas_kernels.matmul import matmul

ROTARY_BASE = rotary.BASE


class Cache(NamedTuple):
    """A ring of the latest rotated keys and their values. Position p of a document lies in slot `p % window`."""

    keys: Float[Array, "rows window heads size"]
    values: Float[Array, "rows window heads size"]
    seen: Int32[Array, " rows"]
    """Tokens of the current document so far."""


class Attention(nnx.Module):
    """Multi-head attention over the last `window` tokens of a document, the current one included.

    Queries, keys and values each have their own matrix, so that cuDNN reads them as the matmuls leave them.
    """

    def __init__(
        self,
        width: int,
        head_size: int,
        window: int,
        *,
        backend: Backend = "auto",
        output_gain: float = 1.0,
        rngs: nnx.Rngs,
    ) -> None:
        self.heads = width // head_size
        self.head_size = head_size
        self.window = window
        self.backend = backend
        self.query = Linear(width, width, rngs=rngs)
        self.key = Linear(width, width, rngs=rngs)
        self.value = Linear(width, width, rngs=rngs)
        self.out_proj = Linear(width, width, gain=output_gain, rngs=rngs)

    def initial_state(self, rows: int, dtype: DTypeLike) -> Cache:
        """The cache before any token."""
        shape = (rows, self.window, self.heads, self.head_size)
        return Cache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(rows, jnp.int32))

    @jax.named_scope("attention")
    def __call__(
        self, x: Hidden, starts: Starts | None = None, cache: Cache | None = None
    ) -> tuple[Hidden, Cache | None]:
        """Mixes along the length, starting afresh wherever `starts` is true.

        Given a cache, it carries on from there and returns the next one. Given None, it computes none.
        """
        backend = choose_backend(self.backend, self.head_size, x.dtype).name if cache is None else "xla"
        if backend == "pallas":
            # One matmul makes all three, and the kernels write one gradient for it.
            joined = jnp.concatenate([matrix.kernel[...] for matrix in (self.query, self.key, self.value)], axis=1)
            mixed = attention(matmul(x, joined), starts, heads=self.heads, window=self.window, backend=backend)
            return self.out_proj(mixed), None
        starts = jnp.zeros(x.shape[:2], bool) if starts is None else starts
        index = jnp.arange(x.shape[1])[None]
        positions = index - jax.lax.cummax(jnp.where(starts, index, 0 if cache is None else -cache.seen[:, None]), 1)
        queries, keys, values = self._project(x, positions)
        reach = jnp.minimum(positions, self.window - 1)
        if cache is not None:
            keys = jnp.concatenate([_roll(cache.keys, -cache.seen), keys], axis=1)
            values = jnp.concatenate([_roll(cache.values, -cache.seen), values], axis=1)
            mixed = attend_xla(queries, keys, values, reach, self.window)
            seen = positions[:, -1] + 1
            cache = Cache(_roll(keys[:, -self.window :], seen), _roll(values[:, -self.window :], seen), seen)
        elif backend == "xla":
            mixed = attend_xla(queries, keys, values, reach, self.window)
        else:
            mixed = attend_cudnn(queries, keys, values, reach)
        return self.out_proj(mixed.reshape(x.shape)), cache

    @jax.named_scope("attention")
    def step(
        self, x: Float[Array, "rows width"], starts: Bool[Array, " rows"], cache: Cache
    ) -> tuple[Float[Array, "rows width"], Cache]:
        """One token per row. It writes one slot of the cache, and moves nothing else."""
        positions = jnp.where(starts, 0, cache.seen)
        query, key, value = self._project(x[:, None], positions[:, None])
        write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0))
        slots = positions % self.window
        cache = Cache(write(cache.keys, key, slots), write(cache.values, value, slots), positions + 1)
        filled = jnp.arange(self.window)[None, None] <= positions[:, None, None]
        return self.out_proj(weigh(query, cache.keys, cache.values, filled).reshape(x.shape)), cache

    def _project(self, x: Array, positions: Int[Array, "rows length"]) -> tuple[Heads, Heads, Heads]:
        shape = (*positions.shape, self.heads, self.head_size)
        queries, keys, values = (matrix(x).reshape(shape) for matrix in (self.query, self.key, self.value))
        return rotary.rotate(queries, positions), rotary.rotate(keys, positions), values


def _roll(ring: Array, shifts: Int[Array, " rows"]) -> Array:
    """Moves each row's slots up by its own shift."""
    window = ring.shape[1]
    rolled: Array = jax.vmap(lambda row, shift: row[(jnp.arange(window) - shift) % window])(ring, shifts)
    return rolled
