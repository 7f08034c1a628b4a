"""The public step, and the choice of its backend."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ..backends import Backend, Choice, choose
from ..common.triton_launch import triton_obstacle
from ..mamba3.operands import ScanLayout, ScanState, ScanWeights, check_operands, check_types
from . import pallas, xla

KERNEL_DTYPES = ("bfloat16", "float16", "float32")
MAX_TRITON_STATE = 128 * 256


def choose_backend(
    backend: Backend, layout: ScanLayout, dtype: DTypeLike, shape: tuple[int, ...] | None = None
) -> Choice:
    """The backend that `mamba3_step` runs on the default device for such a projection, with the reason."""
    name = jnp.dtype(dtype).name
    wrong_dtype = None if name in KERNEL_DTYPES else f"needs the projection in {', '.join(KERNEL_DTYPES)}, not {name}"
    padded = math.prod(1 << (size - 1).bit_length() for size in (layout.head_size, layout.state_size))
    too_large = f"needs head_size x state_size, each rounded up to a power of two, to be at most {MAX_TRITON_STATE}"
    obstacles: dict[Backend, str | None] = {
        "pallas": pallas.obstacle(layout, shape) or wrong_dtype,
        "triton": triton_obstacle() or wrong_dtype or (too_large if padded > MAX_TRITON_STATE else None),
        "xla": None,
    }
    return choose("the Mamba-3 step", backend, obstacles)


@jax.named_scope("mamba3_step")
def mamba3_step(
    projection: Float[Array, "rows width"],
    weights: ScanWeights,
    layout: ScanLayout,
    state: ScanState,
    *,
    starts: Bool[Array, " rows"] | None = None,
    backend: Backend = "auto",
) -> tuple[Float[Array, "rows inner"], ScanState]:
    """Advances each row by one token: `mamba3_scan` at a length of one, in float32 on every backend.

    It returns y, in the projection's dtype, and the next state.
    The state is updated in place if the caller has no further use for it, as in a loop's carry or a donated argument.
    When it is differentiated, `xla` gives both its values and its derivatives, slowly: train through `mamba3_scan`.

    Args:
        projection: The fields of `layout.columns`, side by side.
        state: From `ScanState.zeros`, `mamba3_scan` or an earlier step.
        starts: True where the token is the first of a document. That row's state is then ignored.
        backend: A named backend runs or raises `UnsupportedError`. `choose_backend` tells what `auto` picks.
    """
    check_types(projection, weights, starts, state)
    if state is None:
        raise ValueError("state must not be None: the first token's is ScanState.zeros(rows, layout)")
    if projection.ndim != 2 or 0 in projection.shape:
        raise ValueError(f"projection must be [rows, width] and not empty, but has shape {projection.shape}")
    rows = len(projection)
    if starts is None:
        starts = jnp.zeros(rows, bool)
    if starts.shape != (rows,):
        raise ValueError(f"starts must have shape {(rows,)}, but has {starts.shape}")
    check_operands(projection[:, None], weights, layout, starts[:, None], state)
    for field, part in state._asdict().items():
        if part.dtype != jnp.float32:
            raise ValueError(f"state.{field} must be float32, not {part.dtype}")
    name = choose_backend(backend, layout, projection.dtype, projection.shape).name
    weights = jax.tree.map(lambda weight: weight.astype(jnp.float32), weights)
    if name == "xla":
        return xla.step(projection, weights, layout, state, starts)
    kernel = pallas.step
    if name == "triton":
        from . import triton

        kernel = triton.step

    def launch(projection: Array, weights: ScanWeights, state: ScanState, starts: Array) -> tuple[Array, ScanState]:
        return kernel(projection, weights, layout, state, starts)

    # A kernel that updates in place can be neither mapped nor differentiated.
    operands, starts = jax.tree.map(jnp.copy, ((projection, weights, state), starts))  # `vmap` refuses NumPy arrays.
    results = jax.custom_batching.sequential_vmap(launch)(*jax.lax.stop_gradient(operands), starts)
    return _with_xla_derivative(layout, results, operands, starts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_xla_derivative(layout: ScanLayout, results: tuple[Array, ScanState], *_: Any) -> tuple[Array, ScanState]:
    return results


@_with_xla_derivative.defjvp
def _derivative(layout: ScanLayout, arguments: Any, tangents: Any) -> Any:
    _, operands, starts = arguments

    def step(projection: Array, weights: ScanWeights, state: ScanState) -> tuple[Array, ScanState]:
        return xla.step(projection, weights, layout, state, starts)

    return jax.jvp(step, operands, tangents[1])
