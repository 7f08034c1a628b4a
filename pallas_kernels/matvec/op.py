"""The public product, and the choice of its backend."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend, Choice, choose
from pallas_kernels.common.triton_launch import triton_obstacle
from pallas_kernels.matvec import xla

MAX_ROWS, MAX_INPUTS = 4, 4096
INPUT_UNIT, OUTPUT_UNIT = 64, 16


def choose_backend(backend: Backend, *, rows: int, inputs: int, outputs: int, dtype: DTypeLike) -> Choice:
    """The backend that `matvec` runs on the default device for such operands, and why."""
    obstacle = triton_obstacle()
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        obstacle = obstacle or f"needs bfloat16 or float32, not {jnp.dtype(dtype)}"
    if not 0 < rows <= MAX_ROWS:
        obstacle = obstacle or f"needs 1 to {MAX_ROWS} rows, not {rows}"
    if not 0 < inputs <= MAX_INPUTS or inputs % INPUT_UNIT:
        obstacle = obstacle or f"needs inputs in multiples of {INPUT_UNIT}, up to {MAX_INPUTS}, not {inputs}"
    if not 0 < inputs * outputs < 2**30 or outputs % OUTPUT_UNIT:
        obstacle = obstacle or f"needs outputs in multiples of {OUTPUT_UNIT}, and under 2^30 / inputs, not {outputs}"
    return choose("matvec", backend, {"triton": obstacle, "xla": None})


def matvec(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "products inputs"],
    *,
    scale: Float[Array, " inputs"] | None = None,
    gated: bool = False,
    residual: Float[Array, "rows outputs"] | None = None,
    upcoming: Array | None = None,
    backend: Backend = "auto",
) -> Float[Array, "rows outputs"]:
    """`x @ weight.T`, with the weight rounded to the dtype of `x`. Only `xla` can be differentiated or mapped.

    Args:
        scale: If given, `x` first goes through `rms_norm` with it.
        gated: Whether the product then goes through `swiglu`, which halves its width.
        residual: Is added last.
        upcoming: An array that a later launch will read. The kernel calls it into the L2 cache.
        backend: A named backend runs or raises `UnsupportedError`.
    """
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != weight.shape[1] or len(weight) % (1 + gated):
        raise ValueError(f"x and weight must be [rows, n] and [{'2 x ' * gated}m, n], not {x.shape} and {weight.shape}")
    (rows, inputs), outputs = x.shape, len(weight) // (1 + gated)
    if scale is not None and scale.shape != (inputs,):
        raise ValueError(f"scale must have shape {(inputs,)}, but has {scale.shape}")
    if residual is not None and (residual.shape, residual.dtype) != ((rows, outputs), x.dtype):
        raise ValueError(f"residual must be {x.dtype} {(rows, outputs)}, not {residual.dtype} {residual.shape}")
    if choose_backend(backend, rows=rows, inputs=inputs, outputs=outputs, dtype=x.dtype).name == "xla":
        return xla.matvec(x, weight, scale, residual, gated)
    from pallas_kernels.matvec import triton

    return triton.matvec(x, weight.astype(x.dtype), scale, residual, gated, upcoming)
