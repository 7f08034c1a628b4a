"""The `import` and `export` commands."""

import dataclasses
from pathlib import Path

from rich.filesize import decimal

import hydra_jax
from hydra_jax.base.console import printable
from hydra_jax.cli.parsing import parse
from hydra_jax.config import ExportFormat, Precision
from hydra_jax.config.model import Decay


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Output:
    out: str
    """The new folder."""
    overwrite: bool = False
    """Replace an earlier import or export in that folder."""
    tokenizer: str | None = None
    """For a model that has none: a tokenizer.json, a folder with one, or a Hub model's name."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Import(_Output):
    """Converts a Mamba-3 checkpoint of the mamba_ssm package, for --checkpoint and --init-from."""

    source: str
    """A folder with config.json and model.safetensors or pytorch_model.bin, or a Hub model: OWNER/NAME[@REVISION]."""
    decay: Decay | None = None
    """The decay activation that it was trained with. By default heavy_tail; mamba_ssm 2.3.2 has softplus."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Export(_Output):
    """Writes a model without its training state, as one folder."""

    checkpoint: str
    """A run, one of its checkpoints/<step>, an import or an export."""
    format: ExportFormat = "safetensors"
    """nf12 holds the same bfloat16 matrices as safetensors, in 12 bits a value. mamba is for the mamba_ssm package."""
    dtype: Precision | None = None
    """Precision of the matrices. By default bfloat16, and float32 for mamba."""
    no_htm: bool = False
    """Leave out the memories, which the mamba format cannot hold. The backbone scores worse without their inputs."""


def run_import(arguments: list[str]) -> None:
    _report(hydra_jax.import_checkpoint(**dataclasses.asdict(parse(_Import, "import", arguments))))


def run_export(arguments: list[str]) -> None:
    _report(hydra_jax.export(**dataclasses.asdict(parse(_Export, "export", arguments))))


def _report(folder: Path) -> None:
    sizes = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    print(printable(f"Wrote {folder} ({decimal(sum(sizes.values()))}): {', '.join(sizes)}"))
