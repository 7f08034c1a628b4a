"""The pointer as Mosaic GPU kernels for Hopper.

A warpgroup keeps one tile of queries or keys, and the other side's tiles pass through a ring in shared memory. So the
backward pass makes the scores twice, once for each side, and needs no atomics. Several blocks fit a multiprocessor,
which overlaps one's matmuls with another's exponentials.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, Sum, bf16, f32
from pallas_kernels.pointer import tiles
from pallas_kernels.pointer.reference import EMPTY
from pallas_kernels.pointer.tiles import LABEL, REACH, TARGET, TILE, Operands, Sums

STAGES = 2


def forward(operands: Operands) -> Float[Array, "rows tiles 2 64"]:
    """As `xla.forward`."""

    def pointer_forward(operands: Operands, logs: Ref, **smem: Ref) -> None:
        def step(sums: Sums, scores: Array, is_hit: Array, log_distance: Array, slot: Array) -> Sums:
            return tiles.accumulate(sums, scores, is_hit, lambda vector: mosaic.broadcast_per_row(vector, TILE))

        row, own = _place(operands, of_keys=False)
        sums = _sweep(operands, smem, step, Sums(*map(_per_row_constant, (EMPTY, 0, EMPTY, 0))))
        logs[row, own, 0], logs[row, own, 1] = sums.logs()

    logs: Array = _kernel(pointer_forward, ((*operands.first.shape, 2, TILE), f32), operands)(operands)
    return logs


def backward(operands: Operands, softmax: Float[Array, "rows tiles 4 64"]) -> tuple[Array, Array, Array]:
    """As `xla.backward`."""
    shape = operands.queries.shape

    def add_product(total: Array, d_scores: Array, other: Ref) -> Array:
        result: Array = mosaic.multiply(Sum([(d_scores.astype(bf16), other)], total))[0]
        return result

    def pointer_query_gradients(operands: Operands, softmax: Ref, d_queries: Ref, d_slopes: Ref, **smem: Ref) -> None:
        row, own = _place(operands, of_keys=False)
        fields = [mosaic.per_row(softmax.at[row, own, which], TILE) for which in range(4)]

        def step(totals: Any, scores: Array, is_hit: Array, log_distance: Array, slot: Array) -> tuple[Array, Array]:
            d_scores = tiles.score_gradients(scores, is_hit, fields)
            d_slope = totals[1] + (d_scores * log_distance).sum(axis=1)
            return add_product(totals[0], d_scores, smem["other_s"].at[slot]), d_slope

        d_own, d_slope = _sweep(operands, smem, step, (mosaic.zeros(*shape[2:]), _per_row_constant(0)))
        d_slopes[row, own] = d_slope
        _store(d_own, smem["own_s"], d_queries.at[row, own])

    def pointer_key_gradients(operands: Operands, softmax: Ref, d_keys: Ref, **smem: Ref) -> None:
        def step(total: Array, scores: Array, is_hit: Array, log_distance: Array, slot: Array) -> Array:
            fields = [mosaic.per_column(smem["softmax_s"].at[slot, which]) for which in range(4)]
            return add_product(total, tiles.score_gradients(scores, is_hit, fields), smem["other_s"].at[slot])

        row, own = _place(operands, of_keys=True)
        _store(_sweep(operands, smem, step, mosaic.zeros(*shape[2:]), softmax), smem["own_s"], d_keys.at[row, own])

    write = [(shape, bf16), (shape[:3], f32)]
    d_queries, d_slopes = _kernel(pointer_query_gradients, write, operands)(operands, softmax)
    d_keys = _kernel(pointer_key_gradients, write[0], operands, of_keys=True)(operands, softmax)
    return d_queries, d_keys, d_slopes


def _kernel(body: Callable[..., None], write: Any, operands: Operands, *, of_keys: bool = False) -> Any:
    rows, count, _, size = operands.queries.shape
    scratch = {
        "own_s": mosaic.operand_buffer(TILE, size),
        "other_s": mosaic.operand_buffer(STAGES, TILE, size),
        "tokens_s": plgpu.SMEM((STAGES, 3, TILE), jnp.int32),
        "softmax_s": plgpu.SMEM((STAGES, 4, TILE), f32) if of_keys else None,
        "own_loaded": plgpu.Barrier(),
        "loaded": plgpu.Barrier(num_arrivals=2 + of_keys, num_barriers=STAGES),
    }
    return mosaic.kernel(body, write, {"block": rows * count}, scratch_types=scratch)


def _place(operands: Operands, *, of_keys: bool) -> tuple[Array, Array]:
    """This block's row and tile. The longest loops start first."""
    rows, count = operands.first.shape
    row, place = (op(lax.axis_index("block"), rows) for op in (lax.rem, lax.div))
    return row, place if of_keys else count - 1 - place


def _store(tile: Array, buffer: Ref, target: Ref) -> None:
    """By way of shared memory, since a thread's own 16-bit stores would each fill only part of a memory sector."""
    buffer[...] = tile.astype(bf16)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0)


def _per_row_constant(value: float) -> Array:
    vector: Array = plgpu.layout_cast(jnp.full(TILE, value, f32), mosaic.TILE.reduce(1))
    return vector


def _sweep[T](operands: Operands, smem: dict[str, Ref], step: Callable[..., T], start: T, softmax: Ref = None) -> T:
    """Folds `step(carry, scores, is_hit, log_distance, slot)` over the tiles that this block's tile meets.

    The block's tile, whose tokens are the scores' rows, is of queries. Given `softmax`, it is of keys, and the queries'
    `softmax` passes through the ring too.
    """
    of_keys = softmax is not None
    tokens: Ref = operands.tokens
    row, own = _place(operands, of_keys=of_keys)
    own_side, other_side = (operands.keys, operands.queries) if of_keys else (operands.queries, operands.keys)
    first, last = (own, operands.last[row, own]) if of_keys else (operands.first[row, own], own)

    def fetch(tile: Array, slot: Array | int) -> None:
        sources = {"other_s": other_side, "tokens_s": tokens, **({"softmax_s": softmax} if of_keys else {})}
        copies = [(source.at[row, tile], smem[name].at[slot]) for name, source in sources.items()]
        pl.when(tile <= last)(lambda: mosaic.fetch(smem["loaded"].at[slot], *copies))

    mosaic.fetch(smem["own_loaded"], (own_side.at[row, own], smem["own_s"]))
    for slot in range(STAGES):
        fetch(first + slot, slot)
    slope = operands.slope[0]
    own_fields = (LABEL,) if of_keys else (TARGET, REACH)
    kept = {which: mosaic.per_row(tokens.at[row, own, which], TILE) for which in own_fields}
    # A row's place less a column's, for eight columns only: a whole tile would hold 32 registers through the loop.
    offsets = (mosaic.index(0, (TILE, 8)) - mosaic.index(1, (TILE, 8))).astype(f32)
    plgpu.barrier_wait(smem["own_loaded"])

    def visit(tile: Array, carry: T) -> T:
        slot = lax.rem(tile - first, STAGES)
        ahead = offsets + ((own - tile) * TILE).astype(f32)
        distance = jnp.concatenate([i - ahead if of_keys else ahead - i for i in range(0, TILE, 8)], axis=1)
        plgpu.barrier_wait(smem["loaded"].at[slot])
        products, log_distance = mosaic.multiply(
            Sum([(smem["own_s"], mosaic.transposed(smem["other_s"].at[slot]))]),
            meanwhile=lambda: tiles.log_distances(distance),
        )
        label, target, reach = (
            kept[which] if which in kept else mosaic.per_column(smem["tokens_s"].at[slot, which])
            for which in (LABEL, TARGET, REACH)
        )
        scores = tiles.masked_scores(products, slope * log_distance, distance, reach.astype(f32))
        carry = step(carry, scores, label == target, log_distance, slot)
        plgpu.commit_smem()  # Every warp has read the slot before the next copy overwrites it.
        fetch(tile + STAGES, slot)
        return carry

    result: T = lax.fori_loop(first, last + 1, visit, start)
    return result
