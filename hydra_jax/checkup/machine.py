"""The checks of the software, the driver, the disk, the data and the mirror."""

import collections
import dataclasses
import importlib.metadata
import os
import platform
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax

from hydra_jax.base import urls
from hydra_jax.checkup.report import Finding
from hydra_jax.config import Config
from hydra_jax.data import open_corpus
from hydra_jax.htm.switch import htm_of
from hydra_jax.runtime import gpu_stack
from hydra_jax.storage import mirror, run_folder
from hydra_jax.training.step import state_shapes
from pallas_kernels import backends
from pallas_kernels.common import ptxas
from pallas_kernels.common.triton_launch import triton_obstacle

GIB = 2**30
OUTAGE_SECONDS = 5.0
PACKAGES = ["jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "huggingface-hub"]
GPU_PACKAGES = [*ptxas.WHEELS, "jax-triton", "triton", "nvidia-nccl-cu13", "nvidia-nccl-cu12"]
SETTINGS = ("JAX_", "XLA_", "NCCL_", "CUDA_VISIBLE_DEVICES", "CUDA_ROOT", "LD_LIBRARY_PATH")


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: str
    memory: str

    @property
    def extra(self) -> str:
        """CUDA 13 needs driver 580 and a card from Turing on."""
        return "cuda" if int(self.driver.partition(".")[0]) >= 580 and float(self.capability) >= 7.5 else "cuda12"


def system(version: str) -> Finding:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    software = f"hydra-jax {version}, Python {platform.python_version()}, {platform.platform()}"
    return Finding("ok", f"{software}\n{os.cpu_count()} cores, {memory:.0f} GiB")


def packages() -> Finding:
    def versions(names: list[str]) -> str:
        found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in names)
        return ", ".join(f"{name} {each.version}" for name, each in zip(names, found, strict=True) if each)

    return Finding("ok", "\n".join(filter(None, map(versions, (PACKAGES, GPU_PACKAGES)))))


def environment() -> Finding:
    """Only variables that steer JAX and CUDA, and none that holds a URL, which may hold a password."""
    chosen = {name: value for name, value in sorted(os.environ.items()) if name.startswith(SETTINGS)}
    shown = (f"{name}={'(a URL)' if '://' in value else value}" for name, value in chosen.items())
    return Finding("ok", "\n".join(shown) or "nothing is set for JAX, XLA or NCCL")


def driver(wants_cpu: bool) -> Finding:
    """JAX carries on with the CPU when it cannot use a GPU, so this asks the driver too."""
    if shutil.which("nvidia-smi") is None:
        return Finding("skipped", "there is no nvidia-smi")
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap,memory.total", "--format=csv,noheader"]
    reply = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    if reply.returncode:
        return Finding("warning", f"nvidia-smi failed: {(reply.stdout + reply.stderr).strip()}")
    gpus = collections.Counter(Gpu(*line.rsplit(", ", 3)) for line in reply.stdout.strip().splitlines())
    detail = "\n".join(f"{count} x {gpu.name} of {gpu.memory}, driver {gpu.driver}" for gpu, count in gpus.items())
    if not wants_cpu and not _jax_has_gpu():
        install = f'In a new environment, run `make` or pip install ".[{next(iter(gpus)).extra}]".'
        there = " and ".join(gpu_stack.plugins()) or "no CUDA plugin"
        return Finding(
            "failed", f"{detail}\nJAX uses no GPU. It has {there}.", f"{install} Check CUDA_VISIBLE_DEVICES."
        )
    return Finding("ok", detail)


def _jax_has_gpu() -> bool:
    try:
        return jax.default_backend() == "gpu"
    except RuntimeError:  # A plugin could not start, which the check of the devices has reported.
        return False


def gpu_software() -> Finding:
    if (capability := backends.compute_capability()) is None:
        return Finding("skipped", "JAX is not on an NVIDIA GPU")
    doubts = gpu_stack.doubts()
    if capability >= (8, 0):
        if obstacle := gpu_stack.ptxas_obstacle():
            return Finding("failed", obstacle)
        if obstacle := triton_obstacle():
            doubts.append(f"The memories run on XLA, more slowly, since Triton {obstacle}.")
    path = ptxas.find()
    release = ".".join(map(str, (path and ptxas.release(path)) or "?"))
    found = f"ptxas {release} at {path}" if path else "ptxas is not on the PATH"
    return Finding("warning" if doubts else "ok", "\n".join([found, *doubts]))


def disk(config: Config) -> Finding:
    """A run holds its newest checkpoints, its best one, and one that is being written."""
    folder, count = run_folder.path_of(config).absolute(), config.keep_checkpoints + 2
    arrays = jax.tree.leaves((state_shapes(config), htm_of(config).state_shapes()))
    each = sum(array.size * array.dtype.itemsize for array in arrays)
    held = sum(path.stat().st_size for path in Path(folder, run_folder.CHECKPOINTS).rglob("*") if path.is_file())
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    tempfile.TemporaryFile(dir=existing).close()
    free = shutil.disk_usage(existing).free
    needs = f"{count} checkpoints of {config.preset} take up to {count * each / GIB:,.1f} GiB"
    return Finding(
        "ok" if free + held >= count * each else "failed", f"{free / GIB:,.1f} GiB free for {folder}; {needs}"
    )


def data(config: Config) -> Finding:
    """Opening a corpus lists every source and reads from each."""
    corpus = open_corpus(dataclasses.replace(config, outage_seconds=min(config.outage_seconds, OUTAGE_SECONDS)))
    sources = corpus.identity["sources"].values()
    files, size = (sum(source[key] for source in sources) for key in ("files", "bytes"))
    return Finding("ok", f"read from {config.data}: {files:,} file{'s' * (files != 1)} of {size / 1e6:,.1f} MB")


def mirror_access(config: Config, spec: str) -> Finding:
    """A hidden file does not take the place. On the Hub it would make a repository and commits, so it is left out."""
    there = mirror.connect(spec, run_folder.path_of(config))
    found = f"{there.url} {'is empty' if there.owner() is None else 'holds a run'}"
    if urls.scheme(there.url) == "hf":
        return Finding("ok", f"{found}; writing to it was not tried")
    name = f".doctor-{secrets.token_hex(8)}"
    there.remote.put({name: b""})
    there.remote.remove([name])
    return Finding("ok", f"{found}, and can be written to")
