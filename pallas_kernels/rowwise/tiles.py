"""What the kernels share. A warp takes whole rows of a tile, and each of its threads moves four values at a time."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import backends
from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref

WARPS, COLUMNS = 4, 256
LAYOUT = plgpu.Layout.TILED(plgpu.Tiling(((WARPS, 32 * 4), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
COMPILER_PARAMS = dataclasses.replace(mosaic.PRECISE_PARAMS, approx_math=True)
spread = functools.partial(mosaic.spread, layout=LAYOUT)


def uses_kernel(op: str, backend: backends.Backend, x: Array, *, rows: int, columns: int, most: int = 2**31) -> bool:
    """Chooses for a kernel that takes rows and columns in those multiples, and at most `most` columns."""
    if not x.ndim:
        raise ValueError(f"{op} takes an array of rows, not a scalar")
    obstacle = backends.hopper_obstacle()
    if x.dtype != jnp.bfloat16:
        obstacle = obstacle or f"needs bfloat16, not {x.dtype}"
    if not x.size or x.size % (rows * x.shape[-1]) or x.shape[-1] % columns or x.shape[-1] > most:
        obstacle = obstacle or f"needs rows in multiples of {rows} and columns in multiples of {columns}, up to {most}"
    return backends.choose(op, backend, {"pallas": obstacle, "xla": None}).name == "pallas"


def load(ref: Ref) -> Array:
    """A tile, in float32."""
    return mosaic.load_direct(ref, LAYOUT).astype(jnp.float32)
