"""What the kernels accept, and the derivative that joins them."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ... import backends
from .. import chunks
from ..operands import ScanLayout
from ..terms import Terms, rotate
from .angles import running_angles
from .backward_chunks import chunk_gradients
from .backward_states import state_gradients
from .forward import forward
from .operands import Tables, make_bounds, make_tables
from .tiles import ANGLES, CHUNK, HEAD, STATE

MAX_ROWS = 65_535  # CUDA's limit on the second axis of a grid.
ROW_ALIGNMENT = 8  # The copy engine needs each token's row to start at a multiple of 16 bytes.


def obstacle(layout: ScanLayout, dtype: DTypeLike, shape: tuple[int, ...] | None) -> str | None:
    """What stops this backend from reading such a projection in place on the default device, or None."""
    if missing := backends.hopper_obstacle():
        return missing
    if (layout.head_size, layout.state_size, layout.angles) != (HEAD, STATE, ANGLES):
        return f"needs a layout with head_size {HEAD}, state_size {STATE} and angles {ANGLES}, not {layout}"
    if layout.rank > 1 or layout.groups > 1 or layout.output_norm:
        return f"takes neither MIMO, groups nor the output norm, and the layout is {layout}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"needs the projection in bfloat16, not {jnp.dtype(dtype)}"
    if shape is not None and shape[-1] % ROW_ALIGNMENT:
        return (
            f"needs the projection's width to be a multiple of {ROW_ALIGNMENT}, not {shape[-1]} "
            f"(give its weight layout.width = {layout.width} columns)"
        )
    if shape is not None and shape[0] > MAX_ROWS:
        return f"takes a projection of at most {MAX_ROWS} rows, not {shape[0]}"
    return None


def attend(
    projection: Float[Array, "rows length width"],
    terms: Terms,
    starts: Bool[Array, "rows length"],
    ssm: Float[Array, "rows heads 64 128"] | None,
    keep_final: bool,
) -> tuple[Float[Array, "rows length inner"], Float[Array, "rows heads 64 128"] | None]:
    """Evaluates the sum in `terms`. Both states are turned so that the angle is zero where they stand."""
    documents = chunks.document_numbers(starts, CHUNK)
    return _kernels(projection, make_tables(terms, documents), make_bounds(documents), ssm, keep_final)


type Results = tuple[Array, Array | None]
type Residuals = tuple[Array, Tables, Array, Array, Array, Array | None, Array | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _kernels(projection: Array, tables: Tables, bounds: Array, initial: Array | None, keep_final: bool) -> Results:
    return _forward(projection, tables, bounds, initial, keep_final, keep_entering=False)[0]


@functools.partial(jax.jit, static_argnames=("keep_final", "keep_entering"))
def _forward(
    projection: Array,
    tables: Tables,
    bounds: Array,
    initial: Array | None,
    keep_final: bool,
    keep_entering: bool = True,
) -> tuple[Results, Residuals]:
    angles, turns = running_angles(tables, bounds)
    y, final, entering = forward(
        projection, tables, bounds, angles, initial, keep_final=keep_final, keep_entering=keep_entering
    )
    final = None if final is None else rotate(final, -turns[:, :, None])
    return (y, final), (projection, tables, bounds, angles, turns, entering, initial)


@jax.jit
def _backward(residuals: Residuals, cotangents: Results) -> tuple[Array, Tables, None, Array | None]:
    projection, tables, bounds, angles, turns, entering, initial = residuals
    assert entering is not None
    d_y, d_final = cotangents
    # Turned like this, the final state acts as one more query after the last token, so it needs no angle gradient.
    d_final = None if d_final is None else rotate(d_final, turns[:, :, None])
    d_leaving, d_initial = state_gradients(projection, tables, angles, d_y, d_final, keep_initial=initial is not None)
    d_projection, d_tables = chunk_gradients(projection, tables, bounds, angles, entering, d_leaving, d_y)
    return d_projection, d_tables, None, d_initial


_kernels.defvjp(lambda *args: _forward(*args), lambda _, residuals, cotangents: _backward(residuals, cotangents))
