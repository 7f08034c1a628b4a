"""The RMS norm at the start of a residual branch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.rowwise import tiles
from pallas_kernels.rowwise.tiles import COLUMNS, WARPS

EPSILON = 1e-5
FP8 = jnp.float8_e4m3fn
ROWS = 32  # A block sums the scale's gradient over these, in registers.
MAX_WIDTH = 1024  # A wider row's operands would spill.
LEAST_SCALE = 1e-20  # A smaller one is raised to this in training, so that it can be divided out again.


@jax.checkpoint  # The backward pass keeps the input, and none of the float32 intermediates.
def rms_norm(x: Float[Array, "*tokens width"], scale: Float[Array, " width"]) -> Float[Array, "*tokens width"]:
    """Scales each token to a root mean square of one, then each channel by `scale`."""
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + EPSILON) * scale).astype(x.dtype)


def branch_norm(
    x: Float[Array, "*tokens width"],
    scale: Float[Array, " width"],
    *,
    backend: Backend = "auto",
    keep_output: bool = False,
) -> tuple[Float[Array, "*tokens width"], Float[Array, "*tokens width"]]:
    """`x` itself, to add the branch to, and its `rms_norm`. One kernel then takes the gradients of both.

    With `keep_output`, that kernel reads the rounded norm in place of `x`. If a matmul keeps the norm for its own
    gradient anyway, `x` then takes no memory, and the branch is added to it in place.
    """
    return _branch_norm(x, scale, None, backend, keep_output)[:2]


def branch_norm_with_fp8(
    x: Float[Array, "*tokens width"],
    scale: Float[Array, " width"],
    unit: Float[Array, ""],
    *,
    backend: Backend = "auto",
) -> tuple[Float[Array, "*tokens width"], Float[Array, "*tokens width"], Float[Array, "*tokens width"]]:
    """`branch_norm` with `keep_output`, and the norm over `unit` in FP8, which must hold it. That takes no gradient."""
    return _branch_norm(x, scale, unit, backend, True)


def _branch_norm(
    x: Array, scale: Array, unit: Array | None, backend: Backend, keep_output: bool
) -> tuple[Array, Array, Any]:
    if scale.shape != x.shape[-1:]:
        raise ValueError(f"scale must have shape {x.shape[-1:]}, but has {scale.shape}")
    if tiles.uses_kernel("the branch norm", backend, x, rows=ROWS, columns=COLUMNS, most=MAX_WIDTH):
        return _pallas(x, scale.astype(jnp.float32), unit, keep_output)
    return _xla(x, scale, unit)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _pallas(x: Array, scale: Array, unit: Array | None, keep_output: bool) -> tuple[Array, Array, Array | None]:
    return _xla(x, scale, unit)


def _xla(x: Array, scale: Array, unit: Array | None) -> tuple[Array, Array, Array | None]:
    normed = rms_norm(x, scale)
    if unit is None:
        return x, normed, None
    return x, normed, lax.optimization_barrier(lax.stop_gradient(normed.astype(jnp.float32) / unit).astype(FP8))


def _forward(x: Array, scale: Array, unit: Array | None, keep_output: bool) -> tuple[Any, tuple[Array, ...]]:
    scale = jnp.where(jnp.abs(scale) < LEAST_SCALE, LEAST_SCALE, scale)
    flat = x.reshape(-1, len(scale))

    def branch_norm(scale: Ref, x: Ref, *refs: Ref) -> None:
        normed, factors, factors_s = refs[-3:]
        scales, per_unit = _scales(scale), 1.0 if unit is None else refs[0][0]

        @pl.loop(0, ROWS // WARPS, unroll=2)
        def _(done: Array) -> None:
            own = _own_rows(done)
            wide = tiles.load(x.at[own])
            factor = lax.rsqrt(_mean(wide * wide) + EPSILON)
            normed[own] = values = (wide * tiles.spread(factor, wide.shape, 0) * scales).astype(x.dtype)
            if unit is not None:
                refs[1][own] = (values.astype(jnp.float32) * per_unit).astype(FP8)
            factors_s[pl.ds(done * WARPS, WARPS)] = factor

        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(factors_s, factors.at[pl.ds(lax.axis_index("block") * ROWS, ROWS)])
        plgpu.wait_smem_to_gmem(0)

    write = [(flat.shape, x.dtype), ((len(flat),), jnp.float32)]
    read, write = ([], write) if unit is None else ([1 / unit[None]], [(flat.shape, FP8), *write])
    *rounded, normed, factors = _by_rows(branch_norm, write, plgpu.SMEM((ROWS,), jnp.float32))(scale, flat, *read)
    results = x, normed.reshape(x.shape), rounded[0].reshape(x.shape) if rounded else None
    return results, (scale, factors, normed if keep_output else flat)


def _backward(keep_output: bool, saved: tuple[Array, ...], cotangents: tuple[Array, ...]) -> tuple[Array, Array, None]:
    rows, width = saved[-1].shape

    def branch_norm_gradients(
        scale: Ref, factors: Ref, kept: Ref, d_stream: Ref, d_normed: Ref, d_x: Ref, d_scale: Ref
    ) -> None:
        scales = _scales(scale)

        def step(done: Array, total: Array) -> Array:
            own = _own_rows(done)
            wide, stream, gradient = (tiles.load(ref.at[own]) for ref in (kept, d_stream, d_normed))
            factor = tiles.spread(mosaic.load_direct(factors.at[own], tiles.LAYOUT.reduce(1)), wide.shape, 0)
            unit, d_unit = wide / scales if keep_output else wide * factor, gradient * scales
            along = tiles.spread(_mean(d_unit * unit), wide.shape, 0)
            d_x[own] = (stream + factor * (d_unit - unit * along)).astype(d_x.dtype)
            return total + gradient * unit

        zeros = plgpu.layout_cast(jnp.zeros(scales.shape, jnp.float32), tiles.LAYOUT)
        d_scale[lax.axis_index("block")] = lax.fori_loop(0, ROWS // WARPS, step, zeros).sum(axis=0)

    write = [((rows, width), saved[-1].dtype), ((rows // ROWS, width), jnp.float32)]
    d_x, d_scale = _by_rows(branch_norm_gradients, write)(*saved, *(d.reshape(rows, width) for d in cotangents[:2]))
    return d_x.reshape(cotangents[0].shape), d_scale.sum(axis=0), None


_pallas.defvjp(_forward, _backward)


def _by_rows(body: Callable[..., None], write: list[Any], *scratch: Any) -> Any:
    return mosaic.kernel(body, write, {"block": write[0][0][0] // ROWS}, tiles.COMPILER_PARAMS, scratch_types=scratch)


def _own_rows(done: Array) -> Any:
    return pl.ds(lax.axis_index("block") * ROWS + done * WARPS, WARPS)


def _scales(scale: Ref) -> Array:
    return tiles.spread(mosaic.load_direct(scale, tiles.LAYOUT.reduce(0)), (WARPS, *scale.shape), 1)


def _mean(tile: Array) -> Array:
    return tile.sum(axis=1) * (1 / tile.shape[1])
