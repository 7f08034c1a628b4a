"""A grouped HTM temporal memory: one region per row, learning online over a sequence of active columns."""

from pallas_kernels.temporal_memory.op import choose_backend, temporal_memory
from pallas_kernels.temporal_memory.regions import LEVEL_UNIT, MAX_DEPTH, Activity, Regions, Rule, empty_regions

__all__ = [
    "LEVEL_UNIT",
    "MAX_DEPTH",
    "Activity",
    "Regions",
    "Rule",
    "choose_backend",
    "empty_regions",
    "temporal_memory",
]
