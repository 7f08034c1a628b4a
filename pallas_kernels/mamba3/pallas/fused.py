"""The scan as training calls it, with the small fields' work in kernels too.

Five kernels replace most of the forty launches that XLA needs for that work and its derivative. They
cover SISO with one group, whole chunks and no states, and `attend.py` covers the rest.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ...common.in_place import from_refs, to_refs
from .. import chunks
from ..gate import is_plain
from ..operands import Projection, ScanLayout, ScanOutput, ScanWeights, Starts
from ..tables import CHUNK, Operands, Tables
from .angles import running_angles
from .backward_chunks import chunk_gradients
from .bounds import make_bounds
from .forward import forward
from .scalars import make_scalars, scalar_gradients
from .segments import Cuts, find_cuts
from .states import state_gradients
from .totals import totals
from .vectors import make_vectors, vector_gradients

HEADS = range(8, 65, 8)  # A tile has a column for each head, and columns come in eights.


def applies(layout: ScanLayout, shape: tuple[int, ...]) -> bool:
    """Whether `scan` takes a projection of this shape, given that the backend does."""
    _, length, width = shape
    fits = is_plain(layout) and layout.groups == 1 and layout.heads in HEADS
    return fits and length % CHUNK == 0 and width == layout.width


def scan(projection: Projection, weights: ScanWeights, layout: ScanLayout, starts: Starts) -> ScanOutput:
    weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
    return _kernels(projection, weights, make_bounds(chunks.document_numbers(starts, CHUNK)), layout)


type Residuals = tuple[Operands, Cuts | None, ScanWeights, Array, Array, Array | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _kernels(projection: Array, weights: ScanWeights, bounds: Array, layout: ScanLayout) -> Array:
    return _forward(projection, weights, bounds, layout, keep_entering=False)[0]


@functools.partial(jax.jit, static_argnames=("layout", "keep_entering"))
def _forward(
    projection: Array, weights: ScanWeights, bounds: Array, layout: ScanLayout, keep_entering: bool = True
) -> tuple[Array, Residuals]:
    biases = jnp.stack([weights.B_bias, weights.C_bias], axis=1)
    vectors, overlap = make_vectors(projection, weights, biases, layout)
    speed, scalars, written = make_scalars(projection, weights, bounds, overlap, layout)
    tables = Tables(vectors, biases, speed, scalars)
    operands = Operands(projection, tables, bounds, running_angles(tables, bounds))
    cuts = find_cuts(operands)
    y, _, entering = forward(operands, cuts, None, layout, keep_final=False, keep_entering=keep_entering)
    return y, (operands, cuts, weights, overlap, written, entering)


@functools.partial(jax.jit, static_argnames="layout")
def _backward(layout: ScanLayout, residuals: tuple[Residuals, Array], d_y: Array) -> tuple[Array, ScanWeights, None]:
    @jax.custom_batching.sequential_vmap  # Pallas cannot map a kernel that updates an array in place.
    def gradients(residuals: tuple[Residuals, Array], d_y: Array) -> tuple[Array, ScanWeights]:
        (operands, cuts, weights, overlap, written, entering), y = residuals
        projection, tables, bounds, *_ = operands
        assert entering is not None
        parked, _ = state_gradients(operands, cuts, d_y, None, layout, keep_initial=False, park=True)
        (d_projection,) = to_refs([parked])
        sums = chunk_gradients(operands, entering, d_projection, y, d_y, layout)
        made = overlap, tables.scalars, written
        d_overlap, d_scalars = scalar_gradients(
            d_projection, projection, weights, bounds, *made, sums.row_sums, sums.d_speed, layout
        )
        d_scales, d_biases = vector_gradients(
            d_projection, projection, weights, tables.biases, tables.vectors, sums.d_shared, d_overlap, layout
        )
        d_dt_bias, d_skip, *of_vectors = totals([d_scalars], [sums.d_bias, d_biases], [d_scales])
        d_weights = ScanWeights(d_dt_bias[: layout.heads], d_skip[: layout.heads], *of_vectors)
        return from_refs([d_projection])[0], d_weights

    d_projection, d_weights = gradients(residuals, d_y)
    return d_projection, d_weights, None


def _keeping_y(*arguments: Any) -> tuple[Array, tuple[Residuals, Array]]:
    """As a second result of the jitted function, y would count twice in a dry run."""
    y, residuals = _forward(*arguments)
    return y, (residuals, y)


_kernels.defvjp(_keeping_y, _backward)
