"""The RMS norm at the start of a residual branch."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.rowwise import tiles
from pallas_kernels.rowwise.tiles import COLUMNS, WARPS, Ref

EPSILON = 1e-5
ROWS = 32  # A block sums the scale's gradient over these, in registers.
MAX_WIDTH = 1024  # A wider row's operands would spill.


@jax.checkpoint  # The backward pass keeps the input, and none of the float32 intermediates.
def rms_norm(x: Float[Array, "*tokens width"], scale: Float[Array, " width"]) -> Float[Array, "*tokens width"]:
    """Scales each token to a root mean square of one, then each channel by `scale`."""
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + EPSILON) * scale).astype(x.dtype)


def branch_norm(
    x: Float[Array, "*tokens width"], scale: Float[Array, " width"], *, backend: Backend = "auto"
) -> tuple[Float[Array, "*tokens width"], Float[Array, "*tokens width"]]:
    """`x` itself, to add the branch to, and its `rms_norm`. One kernel then takes the gradients of both."""
    if scale.shape != x.shape[-1:]:
        raise ValueError(f"scale must have shape {x.shape[-1:]}, but has {scale.shape}")
    if tiles.uses_kernel("the branch norm", backend, x, rows=ROWS, columns=COLUMNS, most=MAX_WIDTH):
        return _pallas(x, scale.astype(jnp.float32))
    return x, rms_norm(x, scale)


@jax.custom_vjp
def _pallas(x: Array, scale: Array) -> tuple[Array, Array]:
    return x, rms_norm(x, scale)


def _backward(saved: tuple[Array, Array], cotangents: tuple[Array, Array]) -> tuple[Array, Array]:
    x, scale = saved
    rows, shape = x.size // len(scale), (WARPS, len(scale))

    def branch_norm_gradients(scale: Ref, x: Ref, d_stream: Ref, d_normed: Ref, d_x: Ref, d_scale: Ref) -> None:
        block = lax.axis_index("block")
        scales = tiles.spread(plgpu.load(scale, layout=tiles.LAYOUT.reduce(0), optimized=False), shape, 1)

        def mean(tile: Array) -> Array:
            return tile.sum(axis=1) * (1 / shape[1])

        def step(done: Array, total: Array) -> Array:
            own = pl.ds(block * ROWS + done * WARPS, WARPS)
            wide, stream, gradient = (tiles.load(ref.at[own]) for ref in (x, d_stream, d_normed))
            factor = tiles.spread(lax.rsqrt(mean(wide * wide) + EPSILON), shape, 0)
            unit, d_unit = wide * factor, gradient * scales
            d_x[own] = (stream + factor * (d_unit - unit * tiles.spread(mean(d_unit * unit), shape, 0))).astype(x.dtype)
            return total + gradient * unit

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), tiles.LAYOUT)
        d_scale[block] = lax.fori_loop(0, ROWS // WARPS, step, zeros).sum(axis=0)

    d_x, d_scale = plgpu.kernel(
        branch_norm_gradients,
        out_type=(
            jax.ShapeDtypeStruct((rows, len(scale)), x.dtype),
            jax.ShapeDtypeStruct((rows // ROWS, len(scale)), jnp.float32),
        ),
        grid=(rows // ROWS,),
        grid_names=("block",),
        compiler_params=tiles.COMPILER_PARAMS,
    )(scale, *(array.reshape(rows, -1) for array in (x, *cotangents)))
    return d_x.reshape(x.shape), d_scale.sum(axis=0)


_pallas.defvjp(lambda *operands: (_pallas(*operands), operands), _backward)
