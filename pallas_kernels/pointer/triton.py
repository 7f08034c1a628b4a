"""The pointer as Triton kernels, with the arithmetic of `tiles.py`.

A program keeps one tile of queries or keys and loops over the other side's. So the backward pass makes the scores
twice, once for each side, and needs no atomics.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.common import triton_launch
from pallas_kernels.pointer import reference, tiles
from pallas_kernels.pointer.tiles import Operands

TILE, LOG2_E, EMPTY = map(tl.constexpr, (tiles.TILE, tiles.LOG2_E, reference.EMPTY))
LABEL, TARGET, REACH = map(tl.constexpr, (tiles.LABEL, tiles.TARGET, tiles.REACH))
MASKED = tl.constexpr(float("-inf"))


def forward(operands: Operands) -> Float[Array, "rows tiles 2 64"]:
    """As `xla.forward`."""
    queries, keys, slope, tokens, first, _ = operands
    write = [((*first.shape, 2, tiles.TILE), jnp.float32)]
    return _launch(pointer_forward, (queries, keys, slope, tokens, first), write)[0]


def backward(operands: Operands, softmax: Float[Array, "rows tiles 4 64"]) -> tuple[Array, Array, Array]:
    """As `xla.backward`."""
    queries, keys, slope, tokens, first, last = operands
    vectors, slopes = (queries.shape, queries.dtype), (queries.shape[:3], jnp.float32)
    read = queries, keys, slope, tokens, softmax
    d_queries, d_slopes = _launch(pointer_query_gradients, (*read, first), [vectors, slopes])
    (d_keys,) = _launch(pointer_key_gradients, (*read, last), [vectors])
    return d_queries, d_keys, d_slopes


def _launch(kernel: Any, read: Sequence[Array], write: Sequence[Any]) -> list[Array]:
    rows, count, _, size = read[0].shape
    types = [jax.ShapeDtypeStruct(*pair) for pair in write]

    @jax.custom_batching.sequential_vmap  # jax-triton has no batching rule.
    def run(*read: Array) -> list[Array]:
        constants: dict[str, Any] = {"ROWS": rows, "TILES": count, "SIZE": size}
        return triton_launch.launch(kernel, read=read, write=types, grid=(rows * count,), warps=4, **constants)[1]

    return list(run(*read))


@triton.jit
def _program(ROWS: tl.constexpr, TILES: tl.constexpr):
    """The number of the row's first tile among those of all rows, and this program's place in its row."""
    return (tl.program_id(0) % ROWS).to(tl.int64) * TILES, tl.program_id(0) // ROWS


@triton.jit
def _vectors(array, tile, SIZE: tl.constexpr):
    return array + tile * TILE * SIZE + (tl.arange(0, TILE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :])


@triton.jit
def _field(table, tile, WHICH: tl.constexpr, FIELDS: tl.constexpr):
    return table + (tile * FIELDS + WHICH) * TILE + tl.arange(0, TILE)


@triton.jit
def _load(table, tile, WHICH: tl.constexpr, FIELDS: tl.constexpr, AXIS: tl.constexpr):
    """A number for each token, to be repeated along `AXIS`."""
    return tl.expand_dims(tl.load(_field(table, tile, WHICH, FIELDS)), AXIS)


@triton.jit
def _query_fields(tokens, tile, KEY_AXIS: tl.constexpr):
    return _load(tokens, tile, TARGET, 3, KEY_AXIS), _load(tokens, tile, REACH, 3, KEY_AXIS).to(tl.float32)


@triton.jit
def _softmax_fields(softmax, tile, KEY_AXIS: tl.constexpr):
    log_miss, log_hit = _load(softmax, tile, 0, 4, KEY_AXIS), _load(softmax, tile, 1, 4, KEY_AXIS)
    return log_miss, log_hit, _load(softmax, tile, 2, 4, KEY_AXIS), _load(softmax, tile, 3, 4, KEY_AXIS)


@triton.jit
def _scores(own, other, slope, reach, tiles_apart, KEY_AXIS: tl.constexpr):
    """One tile's scores, and the logarithms of its distances."""
    position = tl.arange(0, TILE).to(tl.float32)
    distance = tl.expand_dims(position + tiles_apart * TILE, KEY_AXIS) - tl.expand_dims(position, 1 - KEY_AXIS)
    # `tl.log2` is a polynomial of many instructions, where this one is within 2^-22.
    log_distance = tl.inline_asm_elementwise(
        "lg2.approx.ftz.f32 $0, $1;", "=f,f", [tl.maximum(distance, 1.0)], tl.float32, True, 1
    )
    scores = tl.dot(own, tl.trans(other)) * LOG2_E + slope * log_distance
    return tl.where((distance > 0) & (distance <= reach), scores, MASKED), log_distance


@triton.jit
def _score_gradients(scores, is_hit, log_miss, log_hit, d_miss, d_hit):
    return tl.exp2(scores - tl.where(is_hit, log_hit, log_miss)) * tl.where(is_hit, d_hit, d_miss)


@triton.jit
def pointer_forward(
    queries, keys, slopes, tokens, first, logs, ROWS: tl.constexpr, TILES: tl.constexpr, SIZE: tl.constexpr
):
    row, place = _program(ROWS, TILES)
    query = TILES - 1 - place  # The longest loops start first.
    own, slope = tl.load(_vectors(queries, row + query, SIZE)), tl.load(slopes)
    target, reach = _query_fields(tokens, row + query, 1)
    miss_max, hit_max = tl.full((TILE,), EMPTY, tl.float32), tl.full((TILE,), EMPTY, tl.float32)
    miss_sum, hit_sum = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for key in range(tl.load(first + row + query), query + 1):
        other, label = tl.load(_vectors(keys, row + key, SIZE)), _load(tokens, row + key, LABEL, 3, 0)
        scores, _ = _scores(own, other, slope, reach, query - key, 1)
        is_hit = target == label
        new_miss = tl.maximum(miss_max, tl.max(tl.where(is_hit, MASKED, scores), 1))
        new_hit = tl.maximum(hit_max, tl.max(tl.where(is_hit, scores, MASKED), 1))
        terms = tl.exp2(scores - tl.where(is_hit, new_hit[:, None], new_miss[:, None]))
        miss_sum = miss_sum * tl.exp2(miss_max - new_miss) + tl.sum(tl.where(is_hit, 0.0, terms), 1)
        hit_sum = hit_sum * tl.exp2(hit_max - new_hit) + tl.sum(tl.where(is_hit, terms, 0.0), 1)
        miss_max, hit_max = new_miss, new_hit
    tl.store(_field(logs, row + query, 0, 2), miss_max + tl.log2(tl.where(miss_sum == 0, 1.0, miss_sum)))
    tl.store(_field(logs, row + query, 1, 2), hit_max + tl.log2(tl.where(hit_sum == 0, 1.0, hit_sum)))


@triton.jit
def pointer_query_gradients(
    queries, keys, slopes, tokens, softmax, first, d_queries, d_slopes,
    ROWS: tl.constexpr, TILES: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    row, place = _program(ROWS, TILES)
    query = TILES - 1 - place
    own, slope = tl.load(_vectors(queries, row + query, SIZE)), tl.load(slopes)
    target, reach = _query_fields(tokens, row + query, 1)
    log_miss, log_hit, d_miss, d_hit = _softmax_fields(softmax, row + query, 1)
    d_own, d_slope = tl.zeros((TILE, SIZE), tl.float32), tl.zeros((TILE,), tl.float32)
    for key in range(tl.load(first + row + query), query + 1):
        other, label = tl.load(_vectors(keys, row + key, SIZE)), _load(tokens, row + key, LABEL, 3, 0)
        scores, log_distance = _scores(own, other, slope, reach, query - key, 1)
        d_scores = _score_gradients(scores, target == label, log_miss, log_hit, d_miss, d_hit)
        d_slope += tl.sum(d_scores * log_distance, 1)
        d_own = tl.dot(d_scores.to(tl.bfloat16), other, d_own)
    tl.store(_vectors(d_queries, row + query, SIZE), d_own.to(tl.bfloat16))
    tl.store(_field(d_slopes, row + query, 0, 1), d_slope)


@triton.jit
def pointer_key_gradients(
    queries, keys, slopes, tokens, softmax, last, d_keys, ROWS: tl.constexpr, TILES: tl.constexpr, SIZE: tl.constexpr
):
    row, key = _program(ROWS, TILES)
    own, slope = tl.load(_vectors(keys, row + key, SIZE)), tl.load(slopes)
    label = _load(tokens, row + key, LABEL, 3, 1)
    d_own = tl.zeros((TILE, SIZE), tl.float32)
    for query in range(key, tl.load(last + row + key) + 1):
        other = tl.load(_vectors(queries, row + query, SIZE))
        target, reach = _query_fields(tokens, row + query, 0)
        log_miss, log_hit, d_miss, d_hit = _softmax_fields(softmax, row + query, 0)
        scores, _ = _scores(own, other, slope, reach, query - key, 0)
        d_scores = _score_gradients(scores, target == label, log_miss, log_hit, d_miss, d_hit)
        d_own = tl.dot(d_scores.to(tl.bfloat16), other, d_own)
    tl.store(_vectors(d_keys, row + key, SIZE), d_own.to(tl.bfloat16))
