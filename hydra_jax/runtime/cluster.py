"""Where the other hosts are, from the flags or from Slurm."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hydra_jax.config import Config


class Cluster(NamedTuple):
    coordinator: str
    hosts: int
    host_index: int
    gpus: list[int] | None = None
    """Which of the GPUs that this process sees are its own. None means all."""


def find_cluster(config: Config, environment: Mapping[str, str]) -> Cluster | None:
    """None for a run of one process. Only `srun` sets the variables of a step, so a batch script's own is one."""
    if config.coordinator is not None and config.hosts is not None and config.host_index is not None:
        return Cluster(config.coordinator, config.hosts, config.host_index) if config.hosts > 1 else None
    if (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
        return None
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", environment["SLURM_STEP_NODELIST"]).partition(",")[0]
    port = 20_000 + int(environment["SLURM_JOB_ID"]) % 10_000  # Jobs that share a node get different ports.
    # Tasks on one node share out its GPUs, unless Slurm has done so already.
    neighbours = tasks // int(environment["SLURM_STEP_NUM_NODES"])
    visible = len(environment.get("CUDA_VISIBLE_DEVICES", "").split(","))
    is_bound = "SLURM_GPUS_PER_TASK" in environment or "per_task" in environment.get("SLURM_TRES_BIND", "")
    gpus = None
    if neighbours > 1 and visible >= neighbours and not is_bound:
        each, place = visible // neighbours, int(environment["SLURM_LOCALID"])
        gpus = list(range(place * each, (place + 1) * each))
    return Cluster(f"{first_node}:{port}", tasks, int(environment["SLURM_PROCID"]), gpus)
