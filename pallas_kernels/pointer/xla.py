"""The pointer in plain JAX, in float32. It takes all rows' tiles at once, so it skips those that no row needs."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.pointer import tiles
from pallas_kernels.pointer.reference import EMPTY
from pallas_kernels.pointer.tiles import LABEL, REACH, TARGET, Operands, Sums


def tile_size(length: int) -> int:
    """Small tiles waste less above the diagonal, and large ones take fewer trips through the loops."""
    return 64 if length <= 512 else 256


def forward(operands: Operands) -> Float[Array, "rows tiles 2 tile"]:
    """The logsumexp to base 2 of each query's misses, and that of its hits."""
    rows, count, tile, _ = operands.queries.shape

    def query_tile(query: Array) -> Array:
        def key_tile(key: Array, sums: Sums) -> Sums:
            scores, is_hit, _ = _scores(operands, query, key)
            return tiles.accumulate(sums, scores, is_hit, lambda vector: vector[:, :, None])

        zeros = jnp.zeros((rows, tile), jnp.float32)
        start = Sums(zeros + EMPTY, zeros, zeros + EMPTY, zeros)
        return jnp.stack(lax.fori_loop(operands.first[:, query].min(), query + 1, key_tile, start).logs(), axis=1)

    logs: Array = lax.map(query_tile, jnp.arange(count, dtype=jnp.int32))
    return logs.swapaxes(0, 1)


def backward(operands: Operands, softmax: Float[Array, "rows tiles 4 tile"]) -> tuple[Array, Array, Array]:
    """The gradients of the queries and the keys, and parts whose sum is that of the slope over log(2)."""
    rows, count, tile, size = operands.queries.shape
    dtype = operands.queries.dtype

    def query_tile(d_keys: Array, query: Array) -> Any:
        def key_tile(key: Array, totals: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_keys, d_queries, d_slope = totals
            scores, is_hit, log_distance = _scores(operands, query, key)
            d_scores = tiles.score_gradients(scores, is_hit, jnp.unstack(softmax[:, query, :, :, None], axis=1))
            d_keys = d_keys.at[key].set(d_keys[key] + _product("rts,rtc->rsc", d_scores, operands.queries[:, query]))
            d_queries += _product("rts,rsc->rtc", d_scores, operands.keys[:, key])
            return d_keys, d_queries, d_slope + (d_scores * log_distance).sum(axis=2)

        start = d_keys, jnp.zeros((rows, tile, size), jnp.float32), jnp.zeros((rows, tile), jnp.float32)
        d_keys, *rest = lax.fori_loop(operands.first[:, query].min(), query + 1, key_tile, start)
        return d_keys, rest

    zeros = jnp.zeros((count, rows, tile, size), jnp.float32)
    d_keys, (d_queries, d_slopes) = lax.scan(query_tile, zeros, jnp.arange(count, dtype=jnp.int32))
    return d_queries.swapaxes(0, 1).astype(dtype), d_keys.swapaxes(0, 1).astype(dtype), d_slopes


def _scores(operands: Operands, query: Array, key: Array) -> tuple[Array, Array, Array]:
    """One tile's scores, which of them are hits, and the logarithms of its distances."""
    tokens, tile = operands.tokens, operands.tokens.shape[-1]
    position = jnp.arange(tile, dtype=jnp.int32)
    distance = ((query - key) * tile + position[:, None] - position[None, :]).astype(jnp.float32)[None]
    log_distance, reach = tiles.log_distances(distance), tokens[:, query, REACH, :, None].astype(jnp.float32)
    products = _product("rtc,rsc->rts", operands.queries[:, query], operands.keys[:, key])
    scores = tiles.masked_scores(products, operands.slope[0] * log_distance, distance, reach)
    return scores, tokens[:, query, TARGET, :, None] == tokens[:, key, LABEL, None, :], log_distance


def _product(subscripts: str, left: Array, right: Array) -> Array:
    """In float32. For bfloat16 operands a GPU may use TF32, which holds them exactly."""
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left.astype(jnp.float32), right.astype(jnp.float32), precision=precision)
