"""The temporal memory's public function, and its choice of backend."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from pallas_kernels.backends import Backend, Choice, choose
from pallas_kernels.common.triton_launch import triton_obstacle
from pallas_kernels.temporal_memory import xla
from pallas_kernels.temporal_memory.regions import Activity, Regions, Rule


def choose_backend(*, groups: int, cells: int, backend: Backend = "auto") -> Choice:
    """The backend that `temporal_memory` runs for regions of this shape, and why."""
    fits = groups in (8, 16, 32) and cells in (8, 16, 32)
    shape = None if fits else f"takes 8, 16 or 32 groups and cells, not {groups} groups and {cells} cells"
    return choose("the temporal memory", backend, {"triton": triton_obstacle() or shape, "xla": None})


@functools.partial(jax.jit, static_argnames=("rule", "backend"))
def temporal_memory(
    regions: Regions,
    columns: Integer[Array, "rows length groups"],
    labels: Integer[Array, "rows length"],
    starts: Bool[Array, "rows length"],
    rule: Rule,
    *,
    backend: Backend = "auto",
) -> tuple[Regions, Activity]:
    """Runs each row's region over its timesteps, learning as it goes. All arithmetic is in integers.

    A stream gives the same result however it is cut into calls. Inside an outer `jit` that creates or donates
    `regions`, they are updated in place.

    Args:
        regions: From `empty_regions` or an earlier call. A region lasts for 2^31 - 1 timesteps.
        columns: The active column of each group, counted within the group. Values out of range are clipped.
        labels: What each timestep stands for, such as a token id; votes are made of these. A negative label marks
            padding, which leaves the region as it was and casts no vote.
        starts: True at the first timestep of a sequence. A region's very first timestep is always one.
        rule: The thresholds, and whether a start empties the region. Keep it the same for the life of the regions.
        backend: `triton`, `xla`, or `auto` for the first of those that can run.
    """
    rows, groups, width, cells = regions.stamps.shape
    if labels.ndim != 2 or len(labels) != rows or starts.shape != labels.shape:
        raise ValueError(f"labels and starts must both be [{rows} rows, length], not {labels.shape} and {starts.shape}")
    if columns.shape != (*labels.shape, groups):
        raise ValueError(f"columns must be {(*labels.shape, groups)}, one for each group, not {columns.shape}")
    if not all(jnp.issubdtype(array.dtype, jnp.integer) for array in (columns, labels)):
        raise TypeError(f"columns and labels must be integers, not {columns.dtype} and {labels.dtype}")
    if not 1 <= rule.matching <= rule.activation <= groups:
        raise ValueError(f"the thresholds must satisfy 1 <= matching <= activation <= {groups} groups, not {rule}")
    if labels.shape[1] * regions.depths.shape[1] * cells >= 2**31 or labels.shape[1] * groups >= 2**31:
        raise ValueError(f"{labels.shape[1]} timesteps are too many for one call: cut the stream into several")

    operands = jnp.clip(columns, 0, width - 1), labels.astype(jnp.int32), starts.astype(bool)
    if choose_backend(groups=groups, cells=cells, backend=backend).name == "triton" and labels.size:
        from pallas_kernels.temporal_memory import triton

        return triton.temporal_memory(regions, *operands, rule)
    return xla.temporal_memory(regions, *operands, rule)
