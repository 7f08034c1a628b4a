"""The checks in their order, each with the advice for when it fails."""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from hydra_jax.checkup import kernels, machine, mesh
from hydra_jax.checkup.cases import CASES
from hydra_jax.checkup.report import Check, Finding, Report, attempt
from hydra_jax.config import Config
from hydra_jax.reporting.display import Display
from hydra_jax.runtime import compilation, devices
from hydra_jax.runtime.gpu_stack import REINSTALL
from hydra_jax.runtime.sharding import Placement
from pallas_kernels.backends import default_device

BUG = "Send this report with a bug report."
FIXES = {
    "devices": "Correct --mesh, or mend the driver or the install as the next lines say.",
    "driver": "Install NVIDIA's driver, or restart after an update of it. Docker needs --gpus all.",
    "disk": "Give --out a folder that you may write to on a larger disk, or lower --keep-checkpoints.",
    "data": "Check --data and the network. For the Hub, check HF_TOKEN and HF_ENDPOINT too.",
    "mirror": "Check --mirror, the network and the credentials. A run needs to list, read, write and delete there.",
    "kernel": f"Train with --backend xla. If the GPU's software passed, try another machine. {BUG}",
    "collective": "NCCL may not be using NVLink or InfiniBand: see `nvidia-smi topo -m`, and run with NCCL_DEBUG=INFO. "
    "Docker needs --shm-size 16g. If it hangs, try NCCL_LAUNCH_MODE=GROUP.",
    "training": "Leave out --autotune and --backend cudnn, and unset XLA_FLAGS, NCCL_ALGO and NCCL_NVLS_ENABLE. "
    f"On a mesh, try NCCL_ALGO=Ring. {BUG}",
}


def examine(config: Config, version: str, on_check: Callable[[Check], object] | None) -> Report:
    began, checks = time.perf_counter(), []
    with contextlib.ExitStack() as stack:
        for check in _checks(config, version, stack):
            checks.append(check)
            if on_check is not None:
                on_check(check)
    return Report(checks, time.perf_counter() - began)


def _checks(config: Config, version: str, stack: contextlib.ExitStack) -> Iterator[Check]:
    placement: Placement | None = None

    def find_devices() -> Finding:
        nonlocal placement
        placement = stack.enter_context(devices.using(config, Display().note))
        hosts = f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
        return Finding("ok", f"{placement.devices} x {default_device().device_kind}{hosts}")

    yield attempt("system", functools.partial(machine.system, version), BUG)
    yield attempt("packages", machine.packages, BUG)
    yield attempt("environment", machine.environment, BUG)
    yield attempt("devices", find_devices, FIXES["devices"])
    wants_cpu = jax.config.jax_platforms == "cpu" or bool(config.mesh_request and config.mesh_request.is_cpu)
    yield attempt("driver", functools.partial(machine.driver, wants_cpu), FIXES["driver"])
    yield attempt("GPU software", machine.gpu_software, REINSTALL)
    yield attempt("disk", functools.partial(machine.disk, config), FIXES["disk"])
    yield attempt("data", functools.partial(machine.data, config), FIXES["data"])
    if config.mirror is not None:
        yield attempt("mirror", functools.partial(machine.mirror_access, config, config.mirror), FIXES["mirror"])
    if placement is None:
        yield from (Check(name, "skipped", "it needs the devices", None, 0.0) for name in ("kernels", "training"))
        return
    stack.enter_context(compilation.without_cache())  # A cached program would say nothing about the compilers.
    yield from _kernels(config)
    yield attempt("collective", functools.partial(mesh.bandwidth, placement), FIXES["collective"])
    small = functools.partial(mesh.small_run, config, placement)
    yield attempt("training", lambda: mesh.repeats(small(), placement), FIXES["training"])


def _kernels(config: Config) -> Iterator[Check]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        start = functools.partial(kernels.start, threads=threads, xla_only=config.backend == "xla")
        started = {op: start(make()) for op, make in CASES.items()}
        for op, backends in started.items():
            for backend, finish in backends.items():
                yield attempt(f"{op}, {backend}", finish, FIXES["kernel"])
