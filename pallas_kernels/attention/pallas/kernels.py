"""The three kernels."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pallas.operands import KEY, QUERY, TILE, VALUE, Sizes, Tables
from pallas_kernels.attention.pallas.rotation import rotation
from pallas_kernels.attention.pallas.sweep import FIELDS, Block, Plan, launch
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref, Sum, bf16, broadcast_per_row, f32, transposed

LOG2_E = math.log2(math.e)
LOG_TOTAL, OFFSET, REACH = range(FIELDS)
PER_ROW = mosaic.TILE.reduce(1)


def forward(sizes: Sizes, sight: Tables, *operands: Array, plan: Plan = Plan(2, 4)) -> Any:
    def attention_forward(sight: Tables, rotated: Ref, mixed: Ref, log_totals: Ref, **smem: Ref) -> None:
        block = Block(sizes, plan, sight, smem, [(rotated, QUERY)], [(rotated, KEY), (rotated, VALUE)])
        reach = mosaic.per_row(sight.reach.at[block.row, block.tile], TILE)

        def one_head(head: Array, own: list[Any]) -> None:
            def visit(carry: Any, tile: Array, slot: Array) -> Any:
                old, totals, weighted = carry
                key, value = (smem["ring_s"].at[slot, i] for i in range(2))
                products = block.masked(mosaic.multiply(Sum([(own[0], transposed(key))]))[0], tile, lambda: reach)
                highest = jnp.maximum(old, products.max(axis=1) * (sizes.scale * LOG2_E))
                terms = jnp.exp2(products * (sizes.scale * LOG2_E) - broadcast_per_row(highest, TILE))
                fade = jnp.exp2(old - highest)
                totals = sum((terms[:, i : i + 8] for i in range(0, TILE, 8)), totals * broadcast_per_row(fade, 8))
                faded = weighted * broadcast_per_row(fade, sizes.size)
                return highest, totals, mosaic.multiply(Sum([(terms.astype(bf16), value)], faded))[0]

            def finish(carry: Any) -> None:
                highest, totals, weighted = carry
                total = totals.sum(axis=1)
                block.store(head, ((mixed, 0), weighted * broadcast_per_row(1 / total, sizes.size)))
                log_totals[block.row, head, block.tile] = highest + jnp.log2(total)

            lowest = plgpu.layout_cast(jnp.full(TILE, -1e30, f32), PER_ROW)
            block.sweep(head, visit, (lowest, mosaic.zeros(TILE, 8), mosaic.zeros(TILE, sizes.size)), finish)

        block.run(one_head)

    write = [(sizes.shape(1), bf16), ((sizes.rows, sizes.heads, sizes.tiles, TILE), f32)]
    return launch(attention_forward, write, sizes, plan, 1)(sight, *operands)


def query_gradients(sizes: Sizes, sight: Tables, *operands: Array, plan: Plan = Plan(2, 3)) -> Any:
    def attention_query_gradients(
        sight: Tables, rotated: Ref, d_mixed: Ref, mixed: Ref, log_totals: Ref, d_queries: Ref, fields: Ref, **smem: Ref
    ) -> None:
        block = Block(sizes, plan, sight, smem, [(rotated, QUERY), (d_mixed, 0), (mixed, 0)], [(rotated, KEY), (rotated, VALUE)])
        reach = mosaic.load_direct(sight.reach.at[block.row, block.tile], PER_ROW)

        def one_head(head: Array, own: list[Any]) -> None:
            log_total = mosaic.load_direct(log_totals.at[block.row, head, block.tile], PER_ROW)
            d_own, own_mixed = (x if isinstance(x, Array) else mosaic.load(x) for x in own[1:])
            offset = -(d_own.astype(f32) * own_mixed.astype(f32)).sum(axis=1)
            for which, field in enumerate((log_total, offset, reach)):
                fields[block.row, head, block.tile, which] = field

            def visit(total: Array, tile: Array, slot: Array) -> Any:
                key, value = (smem["ring_s"].at[slot, i] for i in range(2))
                products, d_shares, _ = mosaic.multiply(Sum([(own[0], transposed(key))]), Sum([(own[1], transposed(value))], broadcast_per_row(offset, TILE)))
                products = block.masked(products, tile, lambda: broadcast_per_row(reach, TILE))
                shares = jnp.exp2(products * (sizes.scale * LOG2_E) - broadcast_per_row(log_total, TILE))
                d_scores = shares * d_shares
                return mosaic.multiply(Sum([(d_scores.astype(bf16), key)], total))[0]

            block.sweep(head, visit, mosaic.zeros(TILE, sizes.size), lambda total: block.store(head, ((d_queries, QUERY), rotation(sight, block.row, block.tile, back=True)(total * sizes.scale))))

        block.run(one_head)

    write = [(sizes.shape(3), bf16), ((sizes.rows, sizes.heads, sizes.tiles, FIELDS, TILE), f32)]
    return launch(attention_query_gradients, write, sizes, plan, 3)(sight, *operands)


def key_gradients(sizes: Sizes, sight: Tables, *operands: Array, plan: Plan = Plan(2, 4)) -> Any:
    *operands, d_projection = operands
    def attention_key_gradients(
        sight: Tables, rotated: Ref, d_mixed: Ref, fields: Ref, **smem: Ref
    ) -> None:
        block = Block(sizes, plan, sight, smem, [(rotated, KEY), (rotated, VALUE)], [(rotated, QUERY), (d_mixed, 0)], fields)

        def one_head(head: Array, own: list[Any]) -> None:
            def visit(totals: Any, tile: Array, slot: Array) -> Any:
                def field(which: int) -> Array:
                    return mosaic.per_column(smem["fields_s"].at[slot, which])

                query, d_other = (smem["ring_s"].at[slot, i] for i in range(2))
                products, d_shares, _ = mosaic.multiply(
                    Sum([(own[0], transposed(query))]), Sum([(own[1], transposed(d_other))], field(OFFSET))
                )
                products = block.masked(products, tile, functools.partial(field, REACH))
                shares = jnp.exp2(products * (sizes.scale * LOG2_E) - field(LOG_TOTAL))
                return mosaic.multiply(
                    Sum([((shares * d_shares).astype(bf16), query)], totals[0]),
                    Sum([(shares.astype(bf16), d_other)], totals[1]),
                    meanwhile=plgpu.commit_smem,
                )[:2]

            def finish(totals: Any) -> None:
                block.store(head, ((d_projection, KEY), rotation(sight, block.row, block.tile, back=True)(totals[0] * sizes.scale)), ((d_projection, VALUE), totals[1]))

            block.sweep(head, visit, (mosaic.zeros(TILE, sizes.size),) * 2, finish)

        block.run(one_head)

    return launch(attention_key_gradients, [], sizes, plan, 2, of_keys=True)(sight, *operands)
