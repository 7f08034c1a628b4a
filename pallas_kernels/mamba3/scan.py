"""The public scan, and the choice of its backend."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ..backends import Backend, Choice, choose
from . import states, xla
from .operands import ScanLayout, ScanState, ScanWeights, check_operands
from .terms import make_terms, small_fields


def choose_backend(backend: Backend, layout: ScanLayout, dtype: DTypeLike) -> Choice:
    """The backend that `mamba3_scan` runs on the default device for a projection of `dtype`, with the reason."""
    return choose("the Mamba-3 scan", backend, {"xla": None})


@overload
def mamba3_scan(
    projection: Array,
    weights: ScanWeights,
    layout: ScanLayout,
    *,
    starts: Array | None = ...,
    initial_state: ScanState | None = ...,
    return_state: Literal[False] = ...,
    backend: Backend = ...,
) -> Array: ...


@overload
def mamba3_scan(
    projection: Array,
    weights: ScanWeights,
    layout: ScanLayout,
    *,
    starts: Array | None = ...,
    initial_state: ScanState | None = ...,
    return_state: Literal[True],
    backend: Backend = ...,
) -> tuple[Array, ScanState]: ...


@jax.named_scope("mamba3_scan")
def mamba3_scan(
    projection: Float[Array, "rows length width"],
    weights: ScanWeights,
    layout: ScanLayout,
    *,
    starts: Bool[Array, "rows length"] | None = None,
    initial_state: ScanState | None = None,
    return_state: bool = False,
    backend: Backend = "auto",
) -> Float[Array, "rows length inner"] | tuple[Float[Array, "rows length inner"], ScanState]:
    """Runs the Mamba-3 SISO recurrence."""
    check_operands(projection, weights, layout, starts, initial_state)
    choose_backend(backend, layout, projection.dtype)
    rows, length, _ = projection.shape
    if starts is None:
        starts = jnp.zeros((rows, length), bool)
    terms, weight = make_terms(small_fields(projection, layout), weights, layout, starts)
    ssm = ScanState.zeros(rows, layout).ssm if initial_state is None else states.enter(initial_state, weight)
    y, ssm = xla.attend(projection, terms, starts, ssm, layout)
    if not return_state:
        return y
    return y, states.leave(ssm, projection[:, -1], terms, starts, initial_state, layout)
