"""The kernel that sums the weights' gradients over the chunks. XLA would take a launch for each."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from ...common import mosaic
from ...common.mosaic import ROWS, Ref, f32

COLUMNS, TILES = 32, 8  # What a block sums, and how many tiles of it are loaded at once.

type Parts = Float[Array, "rows chunks *heads 2 size"]


def totals(*pairs: list[Parts]) -> list[Float[Array, "*heads size"]]:
    """The two weights of each pair in turn, summed over its parts. `COLUMNS` divides each size."""
    shapes = [parts[0].shape[2:] for parts in pairs]
    firsts = [0, *itertools.accumulate(math.prod(shape) // COLUMNS for shape in shapes)]

    def sum_block(parts: list[Ref], sums: list[Ref], size: int, block: Array) -> None:
        def add(index: Array, total: Array) -> Array:
            window = pl.ds(index * ROWS, ROWS), pl.ds(block * COLUMNS, COLUMNS)
            return sum((mosaic.load_direct(part.at[window]).astype(f32) for part in parts), total)

        count = parts[0].shape[0] // ROWS
        total = lax.fori_loop(0, count, add, mosaic.zeros(ROWS, COLUMNS), unroll=math.gcd(count, TILES)).sum(axis=0)
        vector, piece = mosaic.divide(block, size // COLUMNS)
        head, side = mosaic.divide(vector, 2)
        for which, weight in enumerate(sums):
            place = weight.at[head, pl.ds(piece * COLUMNS, COLUMNS)]
            pl.when(side == which)(functools.partial(mosaic.store, place, total))

    def mamba3_totals(pairs: list[list[Ref]], *sums: list[Ref]) -> None:
        block = lax.axis_index("block")
        for parts, pair, shape, (first, stop) in zip(pairs, sums, shapes, itertools.pairwise(firsts), strict=True):
            is_own = (first <= block) & (block < stop)
            pl.when(is_own)(functools.partial(sum_block, parts, pair, shape[-1], block - first))

    def whole_tiles(part: Array) -> Array:
        part = part.reshape(math.prod(part.shape[:2]), -1)
        return jnp.pad(part, ((0, -len(part) % ROWS), (0, 0)))

    write = [[((math.prod(heads), size), f32)] * 2 for *heads, _, size in shapes]
    launch = mosaic.kernel(mamba3_totals, write, {"block": firsts[-1]}, mosaic.PRECISE_PARAMS)
    sums = launch(jax.tree.map(whole_tiles, pairs))
    return [total.reshape(*heads, size) for (*heads, _, size), pair in zip(shapes, sums, strict=True) for total in pair]
