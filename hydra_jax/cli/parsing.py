"""What the commands share: parsing flags, opening a model and printing fields."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

import tyro

import hydra_jax
from hydra_jax.config import Backend, Precision
from hydra_jax.errors import HydraError

if TYPE_CHECKING:
    from hydra_jax.inference.trained_model import TrainedModel

PROGRAM = "hydra-jax"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags:
    checkpoint: str
    """A run, one of its checkpoints/<step>, an import or an export."""
    dtype: Precision = "float32"
    """Precision of the computation."""
    backend: Backend = "auto"
    """Kernels to use."""
    tokenizer: str | None = None
    """For a model that has none: a tokenizer.json, a folder with one, or a Hub model's name."""

    def load(self) -> "TrainedModel":
        from hydra_jax import compilation

        compilation.enable_cache()
        return hydra_jax.load(self.checkpoint, self.dtype, backend=self.backend, tokenizer=self.tokenizer)


def parse[T](flags: type[T], command: str, arguments: list[str], **options: Any) -> T:
    for name, first, second in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if name in ("--data", "--val-data") and not first.startswith("-") and not second.startswith("-"):
            raise HydraError(
                f"{name} takes one source, not {first}, {second}, ... Put a glob in quotes: 'texts/*.txt'."
            )
    style = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    parsed: T = tyro.cli(flags, prog=f"{PROGRAM} {command}", args=arguments, config=style, **options)
    return parsed


def print_fields(fields: dict[str, Any], *, as_json: bool = False, indent: str = "") -> None:
    if as_json:
        print(json.dumps(fields))
        return
    for name, value in fields.items():
        if value in (None, [], {}):
            continue
        label = f"{indent}{name}:"
        if isinstance(value, dict):
            print(label)
            print_fields(value, indent=indent + "  ")
        elif isinstance(value, float):
            print(f"{label:<23} {value:.{4 if value < 1000 else 0}f}")
        else:
            print(f"{label:<23} {', '.join(value) if isinstance(value, list) else value}")
