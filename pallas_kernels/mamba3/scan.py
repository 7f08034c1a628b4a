"""The public scan, and the choice of its backend."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from ..backends import Backend, Choice, choose
from . import pallas, states, triton, xla
from .fields import split_fields
from .operands import ScanLayout, ScanState, ScanWeights, check_operands
from .terms import make_terms


def choose_backend(
    backend: Backend, layout: ScanLayout, dtype: DTypeLike, shape: tuple[int, ...] | None = None
) -> Choice:
    """The backend that `mamba3_scan` runs on the default device for such a projection, with the reason."""
    return choose(
        "the Mamba-3 scan",
        backend,
        {"pallas": pallas.obstacle(layout, dtype, shape), "triton": triton.obstacle(layout, dtype), "xla": None},
    )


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
    """Runs the Mamba-3 recurrence, from a mixer's raw in-projection to the input of its out-projection.

    It normalises B and C, applies every activation, rotates, scans, adds D x and gates with z. `mamba3_reference` is
    the definition. Decays, angles and states are float32. `pallas` and `triton` multiply in bfloat16 and sum in
    float32. `xla` computes in float32, with TF32 products on a GPU if the projection is narrower than that.

    Args:
        projection: The fields of `layout.columns`, side by side. z and x are read in place.
        starts: True at the first token of each packed document. Nothing before it reaches that token or later ones.
        initial_state: The state after earlier tokens. The default is zero.
        return_state: Whether to return the state after the last token too.
        backend: A named backend runs or raises `UnsupportedError`. `choose_backend` tells what `auto` picks.

    Returns:
        y, in the projection's dtype. With `return_state`, y and the final state, in float32.
    """
    check_operands(projection, weights, layout, starts, initial_state)
    if any(spec := jax.typeof(projection).sharding.spec):
        raise ValueError(
            f"projection is sharded as {spec} on a mesh with Explicit axes: call mamba3_scan on each device's rows, "
            "under jax.shard_map(..., check_vma=False)"
        )
    name = choose_backend(backend, layout, projection.dtype, projection.shape).name
    if starts is None:
        # Given a constant, XLA would work out the documents' running sums while it compiles, which is slow.
        starts = jax.lax.optimization_barrier(jnp.zeros(projection.shape[:2], bool))
    is_stateless = initial_state is None and not return_state
    if name == "pallas" and is_stateless and pallas.fused.applies(layout, projection.shape):
        return pallas.fused.scan(projection, weights, layout, starts)
    large, vectors, rest = split_fields(projection, layout, in_place=name != "xla")
    terms, weight = make_terms(vectors, rest, weights, layout, starts)
    ssm = None if initial_state is None else states.enter(initial_state, weight, weights.mimo_x)
    if name == "pallas":
        y, ssm = pallas.attend(large, terms, weights, starts, ssm, layout, return_state)
    elif name == "triton":
        y, ssm = triton.attend(large, terms, weights, starts, ssm, layout)
    else:
        y, ssm = xla.attend(large, terms, weights, starts, ssm, layout)
    if ssm is None or not return_state:
        return y
    return y, states.leave(ssm, projection[:, -1], terms, starts, initial_state, layout)
