"""The command line. It parses and prints; the work is done by functions that a notebook can call."""

import argparse
import dataclasses
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tyro

import hydra_jax
from hydra_jax import data
from hydra_jax.config import Backend, Config, Precision, preset
from hydra_jax.errors import HydraError
from hydra_jax.training import interrupts

if TYPE_CHECKING:
    from hydra_jax.inference.trained_model import TrainedModel

PROGRAM = "hydra-jax"
INTERRUPTED = "Interrupted. The same command resumes from the last checkpoint."
DESCRIPTION = """Trains a Mamba-3 language model. The same command again resumes the run.

The other commands, each with its own --help, are eval, generate and inspect-data."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ModelFlags:
    checkpoint: str
    """The run's folder."""
    dtype: Precision = "float32"
    """Precision of the computation."""
    backend: Backend = "auto"
    """Kernels to use."""

    def load(self) -> "TrainedModel":
        from hydra_jax import compilation

        compilation.enable_cache()
        return hydra_jax.load(self.checkpoint, self.dtype, backend=self.backend)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Eval(_ModelFlags):
    """Scores a run's newest checkpoint on some text."""

    data: str
    """The text: `sample`, an hf:// path, or a local file, folder or glob. If it has val* files, only those count."""
    text_column: str = "text"
    """The parquet column or JSON key that holds the text."""
    batch: int = 8
    """Rows per batch. It does not change the result."""
    json: bool = False
    """Print one JSON object."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Generate(_ModelFlags):
    """Continues a prompt with a run's newest checkpoint, and prints the continuation."""

    prompt: str = ""
    """The start of the document."""
    max_tokens: int = 128
    """Most tokens to add."""
    temperature: float = 0.8
    """0 takes the likeliest token, and 1 samples the model's own distribution."""
    seed: int = 0
    """Seeds the sampling."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _InspectData:
    """Reads a data source from end to end, and counts what training would get from it."""

    data: str = "sample"
    """`sample`, `nemotron`, an hf:// path, a blend (.toml), or a local file, folder or glob."""
    val_data: str | None = None
    """Validation text, in the same forms."""
    text_column: str = "text"
    """The parquet column or JSON key that holds the text."""
    json: bool = False
    """Print one JSON object."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status. A user's mistake gets one message and no traceback."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    commands: dict[str, Callable[[list[str]], None]] = {
        "train": _train,
        "eval": _eval,
        "generate": _generate,
        "inspect-data": _inspect_data,
    }
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "train"
    logging.basicConfig(format="warning: %(message)s")
    try:
        if name not in commands:
            raise HydraError(f"There is no command {name!r}. Choose from {', '.join(commands)}.")
        commands[name](arguments)
    except KeyboardInterrupt:
        print(INTERRUPTED if name == "train" else "Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


def _explain(error: Exception) -> str | None:
    """The message for an error that the user can put right, or None for a bug."""
    if isinstance(error, HydraError | data.DataError | OSError):
        return str(error)
    from pallas_kernels.backends import UnsupportedError

    if isinstance(error, UnsupportedError):
        return str(error)
    if "RESOURCE_EXHAUSTED" in str(error) and "memory" in str(error):
        advice = "Lower --micro-batch or --val-batch in training, or --batch in eval."
        return f"The device ran out of memory. {advice}\n{str(error).splitlines()[0]}"
    return None


def _train(arguments: list[str]) -> None:
    first_pass = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    first_pass.add_argument("--preset", default="tiny")
    defaults = preset(first_pass.parse_known_args(arguments)[0].preset)
    config = _parse(Config, "[train]", arguments, default=defaults, description=DESCRIPTION)
    with interrupts.handling(signal.SIGINT, _exit_at_once):
        summary = dataclasses.asdict(hydra_jax.train(config))
    sample = summary.pop("sample")
    print()
    _print_fields(summary)
    print(f"\nsample:\n{sample}")


def _exit_at_once(*_: object) -> None:
    """Ctrl-C with nothing to save, or for the second time. An ordinary exit would wait for the threads that write."""
    show_cursor = "\x1b[?25h" if os.isatty(2) else ""
    try:
        os.write(2, f"{show_cursor}\n{INTERRUPTED}\n".encode())
    finally:
        os._exit(130)


def _eval(arguments: list[str]) -> None:
    flags = _parse(_Eval, "eval", arguments)
    documents = data.read_documents(data.DataConfig(data=flags.data, text_column=flags.text_column))
    model = flags.load()
    print(f"Scoring the val* files of {flags.data}, or if it has none all of it, trained on or not.", file=sys.stderr)
    _print_fields(dataclasses.asdict(model.evaluate(documents, flags.batch)), as_json=flags.json)


def _generate(arguments: list[str]) -> None:
    flags = _parse(_Generate, "generate", arguments)
    print(flags.load().generate([flags.prompt], flags.max_tokens, flags.temperature, seed=flags.seed)[0])


def _inspect_data(arguments: list[str]) -> None:
    flags = _parse(_InspectData, "inspect-data", arguments)
    found = data.inspect(data.DataConfig(data=flags.data, val_data=flags.val_data, text_column=flags.text_column))
    _print_fields(dataclasses.asdict(found), as_json=flags.json)


def _parse[T](flags: type[T], command: str, arguments: list[str], **options: Any) -> T:
    for name, first, second in zip(arguments, arguments[1:], arguments[2:], strict=False):
        if name in ("--data", "--val-data") and not first.startswith("-") and not second.startswith("-"):
            raise HydraError(
                f"{name} takes one source, not {first}, {second}, ... Put a glob in quotes: 'texts/*.txt'."
            )
    style = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    parsed: T = tyro.cli(flags, prog=f"{PROGRAM} {command}", args=arguments, config=style, **options)
    return parsed


def _print_fields(fields: dict[str, Any], *, as_json: bool = False, indent: str = "") -> None:
    if as_json:
        print(json.dumps(fields))
        return
    for name, value in fields.items():
        if value in (None, [], {}):
            continue
        label = f"{indent}{name}:"
        if isinstance(value, dict):
            print(label)
            _print_fields(value, indent=indent + "  ")
        elif isinstance(value, float):
            print(f"{label:<23} {value:.{4 if value < 1000 else 0}f}")
        else:
            print(f"{label:<23} {', '.join(value) if isinstance(value, list) else value}")
