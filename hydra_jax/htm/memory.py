"""The temporal memory on its own: it learns sequences of active columns, and can be saved and carried on."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from hydra_jax.base.errors import HydraError
from hydra_jax.htm import storage
from pallas_kernels.backends import Backend
from pallas_kernels.temporal_memory import Activity, Regions, Rule, empty_regions, temporal_memory


@dataclasses.dataclass(frozen=True, eq=False)
class TemporalMemory:
    """An immutable memory with one independent region per stream. Calling it returns the next one."""

    regions: Regions
    rule: Rule

    @classmethod
    def create(
        cls, *, streams: int = 1, groups: int = 32, columns: int = 64, cells: int = 32, rule: Rule | None = None
    ) -> Self:
        """An empty memory. By default it keeps what it has learned when a new sequence starts."""
        regions = empty_regions(streams, groups=groups, columns=columns, cells=cells, voters=min(2, groups))
        return cls(regions, rule or Rule.for_groups(groups, forget=False))

    def __call__(
        self,
        columns: ArrayLike,
        *,
        labels: ArrayLike | None = None,
        starts: ArrayLike | None = None,
        backend: Backend = "auto",
    ) -> tuple[Self, Activity]:
        """Learns from some timesteps, and reports what it expected.

        Args:
            columns: [streams, length, groups]: each group's active column, as a pooler with one winner gives it.
            labels: [streams, length]: a name for each timestep, if the votes are wanted. Negative ones mark padding.
            starts: [streams, length]: true where a new sequence starts. By default each stream just goes on.
            backend: `triton`, `xla` or `auto`.
        """
        active = np.asarray(columns)
        streams, groups, width, _ = self.regions.stamps.shape
        if active.ndim != 3 or active.shape[::2] != (streams, groups):
            raise HydraError(f"columns must be [{streams} streams, length, {groups} groups], not {list(active.shape)}")
        if active.size and not 0 <= active.min() <= active.max() < width:
            raise HydraError(f"columns are counted within a group, from 0 to {width - 1}, not up to {active.max()}")
        if int(self.regions.clock.max()) + active.shape[1] >= 2**31:
            raise HydraError("a memory lasts for 2^31 - 1 timesteps: create a new one")
        names = jnp.zeros(active.shape[:2], jnp.int32) if labels is None else np.asarray(labels)
        breaks = jnp.zeros(active.shape[:2], bool) if starts is None else np.asarray(starts)
        regions, activity = temporal_memory(self.regions, active, names, breaks, self.rule, backend=backend)
        return type(self)(regions, self.rule), activity

    def save(self, path: storage.PathLike) -> None:
        storage.write(path, "temporal memory", dataclasses.asdict(self.rule), self.regions._asdict())

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        settings, arrays = storage.read(path, "temporal memory")
        return cls(Regions(**jax.device_put(arrays)), Rule(**settings))
