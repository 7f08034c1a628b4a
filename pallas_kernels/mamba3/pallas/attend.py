"""What the kernels accept, and the derivative that joins them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ... import backends
from .. import chunks
from ..gate import by_rank, finish, is_plain, kernel_terms
from ..operands import Projection, ScanLayout, ScanOutput, ScanWeights, Ssm, Starts
from ..tables import CHUNK, Operands, Tables, make_tables
from ..terms import Terms
from .angles import running_angles
from .backward_chunks import chunk_gradients, table_gradients
from .bounds import angle_bounds, make_bounds
from .forward import forward
from .segments import Cuts, find_cuts
from .states import state_gradients
from .tiles import ANGLES, HEAD, STATE, Bounds

RANKS = (1, 2, 4)  # A rank has whole warps to itself.
MAX_ROWS = 65_535  # CUDA's limit on the second axis of a grid.
ROW_ALIGNMENT = 8  # The copy engine needs each token's row to start at a multiple of 16 bytes.


def obstacle(layout: ScanLayout, dtype: DTypeLike, shape: tuple[int, ...] | None) -> str | None:
    """What stops this backend from reading such a projection in place on the default device, or None."""
    if missing := backends.hopper_obstacle():
        return missing
    if (layout.head_size, layout.state_size, layout.angles) != (HEAD, STATE, ANGLES):
        return f"needs a layout with head_size {HEAD}, state_size {STATE} and angles {ANGLES}, not {layout}"
    if layout.rank not in RANKS:
        return f"needs a rank of {', '.join(map(str, RANKS[:-1]))} or {RANKS[-1]}, not {layout.rank}"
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
    projection: Projection,
    terms: Terms,
    weights: ScanWeights,
    starts: Starts,
    ssm: Ssm | None,
    layout: ScanLayout,
    keep_final: bool,
) -> tuple[ScanOutput, Ssm | None]:
    """Evaluates the sum in `terms`. Both states are turned so that the angle is zero where they stand."""
    size = CHUNK // layout.rank
    documents = chunks.document_numbers(starts, size)
    mimo_x = None if weights.mimo_x is None else weights.mimo_x.astype(jnp.float32)
    tables = make_tables(kernel_terms(terms, layout), documents)
    y, ssm = _kernels((projection, tables, make_bounds(documents), mimo_x, ssm), layout, keep_final)
    if not is_plain(layout):
        y = finish(y.reshape(*documents.shape[:2], layout.rank, size, -1), projection, terms, weights, layout)
    return y, ssm


type Results = tuple[Array, Array | None]
type Inputs = tuple[Projection, Tables, Bounds, Array | None, Ssm | None]
type Residuals = tuple[Operands, Cuts | None, Array | None, Array | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _kernels(inputs: Inputs, layout: ScanLayout, keep_final: bool) -> Results:
    return _forward(inputs, layout, keep_final, keep_entering=False)[0]


@functools.partial(jax.jit, static_argnames=("layout", "keep_final", "keep_entering"))
def _forward(
    inputs: Inputs, layout: ScanLayout, keep_final: bool, keep_entering: bool = True
) -> tuple[Results, Residuals]:
    projection, tables, bounds, mimo_x, initial = inputs
    operands = Operands(projection, tables, bounds, running_angles(tables, angle_bounds(bounds, layout.rank)), mimo_x)
    cuts = find_cuts(operands)
    y, final, entering = forward(operands, cuts, initial, layout, keep_final=keep_final, keep_entering=keep_entering)
    return (y, final), (operands, cuts, entering, initial)


@functools.partial(jax.jit, static_argnames="layout")
def _backward(layout: ScanLayout, residuals: tuple[Residuals, Array | None], cotangents: Results) -> tuple[Any]:
    (operands, cuts, entering, initial), y = residuals
    assert entering is not None
    # The final state acts as one more query after the last token, so the chunks' angles get no gradient from its turn.
    d_y, d_final = cotangents
    d_leaving, d_initial = state_gradients(operands, cuts, d_y, d_final, layout, keep_initial=initial is not None)
    sums = chunk_gradients(operands, entering, d_leaving, y, d_y, layout)
    d_large, d_tables = sums.d_projection, table_gradients(sums, layout.rank)
    d_projection, d_mimo_x = (d_large, None) if is_plain(layout) else _from_slots(d_large, operands, layout)
    return ((d_projection, d_tables, None, d_mimo_x, d_initial),)


def _from_slots(
    d_x: Float[Array, "rows slots inner"], operands: Operands, layout: ScanLayout
) -> tuple[Array, Array | None]:
    """The gradients of the projection and of `mimo_x`, from those of each slot's x."""

    def to_slots(projection: Array, mimo_x: Array | None) -> Array:
        x = chunks.split(projection[..., layout.columns["x"]], CHUNK // layout.rank)[:, :, None].astype(jnp.float32)
        return (x if mimo_x is None else x * by_rank(mimo_x)).reshape(d_x.shape)

    return jax.vjp(to_slots, operands.projection, operands.mimo_x)[1](d_x.astype(jnp.float32))


def _keeping_y(inputs: Inputs, layout: ScanLayout, keep_final: bool) -> tuple[Results, tuple[Residuals, Array | None]]:
    """As a second result of the jitted function, y would count twice in a dry run."""
    results, residuals = _forward(inputs, layout, keep_final)
    return results, (residuals, results[0] if is_plain(layout) else None)


_kernels.defvjp(_keeping_y, lambda layout, _, *rest: _backward(layout, *rest))
