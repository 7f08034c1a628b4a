"""Inhibition's public function, and its choice of backend."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.backends import Backend, Choice, choose, hopper_obstacle
from pallas_kernels.common.triton_launch import triton_obstacle
from pallas_kernels.inhibition import xla

MAX_KERNEL_WIDTH = 4096  # The kernels hold a whole group in registers.


def choose_backend(*, width: int, backend: Backend = "auto") -> Choice:
    """The backend that `inhibit` runs for groups of `width` columns, and why."""
    too_wide = f"takes groups of at most {MAX_KERNEL_WIDTH} columns, not {width}" if width > MAX_KERNEL_WIDTH else None
    ragged = f"takes groups of a multiple of 32 columns, not {width}" if width % 32 else None
    return choose(
        "inhibition",
        backend,
        {"pallas": hopper_obstacle() or too_wide or ragged, "triton": triton_obstacle() or too_wide, "xla": None},
    )


@functools.partial(jax.jit, static_argnames=("groups", "k", "backend"))
def inhibit(
    scores: Int32[Array, "*batch columns"], *, groups: int, k: int, backend: Backend = "auto"
) -> Int32[Array, "*batch groups k"]:
    """The `k` highest-scoring columns in each of `groups` equal runs of columns.

    Winners are counted within their group and come best first; on a tie the lower index is the better. Any int32 is a
    valid score. `groups=1` is the classical global inhibition.
    """
    if scores.dtype != jnp.int32 or scores.ndim == 0:
        raise TypeError(f"scores must be an int32 array of columns, not {scores.dtype}{list(scores.shape)}")
    if groups < 1 or scores.shape[-1] % groups:
        raise ValueError(f"{scores.shape[-1]} columns do not divide into {groups} equal groups")
    width = scores.shape[-1] // groups
    if not 1 <= k <= width:
        raise ValueError(f"a group of {width} columns has from 1 to {width} winners, not {k}")

    contests = scores.reshape(scores.size // width, width)
    name = choose_backend(width=width, backend=backend).name
    if name == "xla" or not scores.size:
        winners = xla.top_k(contests, k)
    elif name == "pallas":
        from pallas_kernels.inhibition import pallas

        winners = pallas.top_k(contests, k)
    else:
        from pallas_kernels.inhibition import triton

        winners = triton.top_k(contests, k)
    return winners.reshape(*scores.shape[:-1], groups, k)
