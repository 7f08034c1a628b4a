"""Attention's forward kernel, and its two backward ones.

Each backward kernel makes the scores again and sums over the other side's tiles in registers, so neither needs atomics.
Scores are logarithms to base 2.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pallas.operands import (
    FIELDS,
    KEY,
    LOG_TOTAL,
    OFFSET,
    QUERY,
    REACH,
    TILE,
    VALUE,
    Sizes,
    Tables,
)
from pallas_kernels.attention.pallas.rotation import rotation
from pallas_kernels.attention.pallas.sweep import Block, Part, Plan
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, Sum, bf16, broadcast_per_row, f32, transposed

# By the head size: as many workers as their registers allow.
FORWARD_PLANS = {
    64: Plan(workers=4, stages=4, heads=2, section=96),
    128: Plan(workers=3, stages=3, heads=2, section=48),
}
BACKWARD_PLANS = {
    64: Plan(workers=3, stages=4, heads=2, section=48),
    128: Plan(workers=2, stages=2, heads=2, section=24),
}

LOG2_E = math.log2(math.e)
LOWEST = -1e30  # Finite, so that a query which sees no key of a tile subtracts no infinity from another.
PER_ROW = mosaic.TILE.reduce(1)

type Softmax = tuple[Array, Array, Array]  # So far: the highest scores, the totals, and the weighted values.
type Results = list[tuple[Part, Array]]


def forward(sizes: Sizes, tables: Tables, rotated: Array) -> tuple[Array, Array]:
    """The mixed values, and each query's logsumexp of its scores, as `[rows, heads, tiles, 64]`."""
    plan, scale = FORWARD_PLANS[sizes.size], sizes.scale * LOG2_E

    def attention_forward(tables: Any, rotated: Ref, mixed: Ref, log_totals: Ref, **smem: Ref) -> None:
        block = Block(plan, sizes, tables, smem, kept=[(rotated, QUERY)], passing=[(rotated, KEY), (rotated, VALUE)])
        reach = mosaic.per_row(tables.reach.at[block.row, block.tile], TILE)

        def one_head(head: Array, queries: Ref) -> None:
            def visit(carry: Softmax, tile: Array, keys: Ref, values: Ref) -> Softmax:
                old_highest, totals, weighted = carry
                products = block.masked(mosaic.multiply(Sum([(queries, transposed(keys))]))[0], tile, lambda: reach)
                highest = jnp.maximum(old_highest, products.max(axis=1) * scale)
                terms, fade = _terms(products, scale, broadcast_per_row(highest, TILE)), jnp.exp2(old_highest - highest)
                # Eight columns of totals stay apart until the end, since each lies in one thread.
                totals = sum((terms[:, i : i + 8] for i in range(0, TILE, 8)), totals * broadcast_per_row(fade, 8))
                faded = weighted * broadcast_per_row(fade, sizes.size)
                return highest, totals, mosaic.multiply(Sum([(terms.astype(bf16), values)], faded))[0]

            def finish(carry: Softmax) -> Results:
                highest, totals, weighted = carry
                total = totals.sum(axis=1)
                log_totals[block.row, head, block.tile] = highest + jnp.log2(total)
                return [((mixed, 0), weighted * broadcast_per_row(1 / total, sizes.size))]

            lowest = plgpu.layout_cast(jnp.full(TILE, LOWEST, f32), PER_ROW)
            block.sweep(head, visit, (lowest, mosaic.zeros(TILE, 8), mosaic.zeros(TILE, sizes.size)), finish)

        block.run(one_head)

    write = [(sizes.shape(1), bf16), ((sizes.rows, sizes.heads, sizes.tiles, TILE), f32)]
    mixed, log_totals = plan.kernel(attention_forward, write, sizes, kept=1)(tables, rotated)
    return mixed, log_totals


def query_gradients(
    sizes: Sizes, tables: Tables, rotated: Array, d_mixed: Array, mixed: Array, log_totals: Array
) -> tuple[Array, Array]:
    """The projection's gradient with only the queries' part written, and the fields that `key_gradients` needs."""
    plan, scale = BACKWARD_PLANS[sizes.size], sizes.scale * LOG2_E

    def attention_query_gradients(tables: Any, *refs: Ref, **smem: Ref) -> None:
        rotated, d_mixed, mixed, log_totals, d_projection, fields = refs
        kept = [(rotated, QUERY), (d_mixed, 0), (mixed, 0)]
        block = Block(plan, sizes, tables, smem, kept=kept, passing=[(rotated, KEY), (rotated, VALUE)])
        reach = mosaic.load_direct(tables.reach.at[block.row, block.tile], PER_ROW)

        def one_head(head: Array, queries: Ref, d_outputs: Ref, outputs: Ref) -> None:
            log_total = mosaic.load_direct(log_totals.at[block.row, head, block.tile], PER_ROW)
            offset = -(mosaic.load_wide(d_outputs) * mosaic.load_wide(outputs)).sum(axis=1)
            for which, field in ((LOG_TOTAL, log_total), (OFFSET, offset), (REACH, reach)):
                fields[block.row, head, block.tile, which] = field

            def visit(total: Array, tile: Array, keys: Ref, values: Ref) -> Any:
                scoring = Sum([(queries, transposed(keys))])
                centring = Sum([(d_outputs, transposed(values))], broadcast_per_row(offset, TILE))
                products, centred, _ = mosaic.multiply(scoring, centring)
                products = block.masked(products, tile, lambda: broadcast_per_row(reach, TILE))
                shares = _terms(products, scale, broadcast_per_row(log_total, TILE))
                return mosaic.multiply(Sum([((shares * centred).astype(bf16), keys)], total))[0]

            def finish(total: Array) -> Results:
                turn_back = rotation(tables, block.row, block.tile, back=True)
                return [((d_projection, QUERY), turn_back(total * sizes.scale))]

            block.sweep(head, visit, mosaic.zeros(TILE, sizes.size), finish)

        block.run(one_head)

    write = [(sizes.shape(3), bf16), ((sizes.rows, sizes.heads, sizes.tiles, FIELDS, TILE), f32)]
    kernel = plan.kernel(attention_query_gradients, write, sizes, kept=3)
    d_projection, fields = kernel(tables, rotated, d_mixed, mixed, log_totals)
    return d_projection, fields


def key_gradients(
    sizes: Sizes, tables: Tables, rotated: Array, d_mixed: Array, fields: Array, d_projection: Ref
) -> None:
    """Writes the keys' and the values' parts of the projection's gradient."""
    plan, scale = BACKWARD_PLANS[sizes.size], sizes.scale * LOG2_E

    def attention_key_gradients(tables: Any, rotated: Ref, d_mixed: Ref, fields: Ref, **smem: Ref) -> None:
        kept, passing = [(rotated, KEY), (rotated, VALUE)], [(rotated, QUERY), (d_mixed, 0)]
        block = Block(plan, sizes, tables, smem, kept=kept, passing=passing, fields=fields)

        def one_head(head: Array, keys: Ref, values: Ref) -> None:
            def visit(totals: Any, tile: Array, queries: Ref, d_outputs: Ref, fields: Ref) -> Any:
                scoring = Sum([(keys, transposed(queries))])
                centring = Sum([(values, transposed(d_outputs))], mosaic.per_column(fields.at[OFFSET]))
                products, centred, _ = mosaic.multiply(scoring, centring)
                products = block.masked(products, tile, lambda: mosaic.per_column(fields.at[REACH]))
                shares = _terms(products, scale, mosaic.per_column(fields.at[LOG_TOTAL]))
                return mosaic.multiply(
                    Sum([((shares * centred).astype(bf16), queries)], totals[0]),
                    Sum([(shares.astype(bf16), d_outputs)], totals[1]),
                    meanwhile=plgpu.commit_smem,  # The fields are read before a copy overwrites them.
                )[:2]

            def finish(totals: Any) -> Results:
                turn_back = rotation(tables, block.row, block.tile, back=True)
                return [((d_projection, KEY), turn_back(totals[0] * sizes.scale)), ((d_projection, VALUE), totals[1])]

            block.sweep(head, visit, (mosaic.zeros(TILE, sizes.size),) * 2, finish)

        block.run(one_head)

    plan.kernel(attention_key_gradients, [], sizes, kept=2, of_keys=True)(tables, rotated, d_mixed, fields)


def _terms(products: Array, scale: float, shift: Array) -> Array:
    return jnp.exp2(products * scale - shift)
