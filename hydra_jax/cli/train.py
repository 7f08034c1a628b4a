"""The `train` command, which is the default."""

import argparse
import dataclasses
import os
import signal
import threading

import hydra_jax
from hydra_jax.base.console import printable
from hydra_jax.base.errors import HydraError
from hydra_jax.cli.parsing import PROGRAM, parse
from hydra_jax.cli.printing import print_fields
from hydra_jax.config import Config, preset
from hydra_jax.config.mesh import Request
from hydra_jax.runtime import interrupts

INTERRUPTED = "Interrupted. The same command resumes from the last checkpoint."
EXIT_SECONDS = 20.0
DESCRIPTION = """Trains a Mamba-3 language model. The same command again resumes the run.

The other commands, each with its own --help, are eval, generate, remember, inspect-data, import and export.
--version prints the release."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Train(Config):
    dry_run: bool = False
    """Print the run's size, sharding, memory and communication, and stop. It needs neither the devices nor the data."""


def run(arguments: list[str]) -> None:
    if any(argument.partition("=")[0] == "--checkpoint" for argument in arguments):
        raise HydraError(
            "--checkpoint belongs to eval, generate, remember and export, so put one of those first. Training resumes "
            "from its --out by itself, and takes another run's weights with --init-from."
        )
    defaults = _Train(**vars(_defaults(arguments)))
    flags = vars(parse(_Train, "[train]", arguments, default=defaults, description=DESCRIPTION))
    is_dry, config = flags.pop("dry_run"), Config(**flags)
    if is_dry:
        print_fields(dataclasses.asdict(hydra_jax.dry_run(config)))
        return
    try:
        with interrupts.handling(signal.SIGINT, _exit_at_once):
            summary = dataclasses.asdict(hydra_jax.train(config))
    except Exception:
        _limit_exit()
        raise
    import jax

    if jax.process_index() == 0:
        sample = summary.pop("sample")
        print()
        print_fields(summary)
        print(f"\nsample:\n{printable(sample)}")


def _defaults(arguments: list[str]) -> Config:
    """`tiny` on the sample, or on a mesh of GPUs `base` on Nemotron. `tiny` keeps the sample anywhere."""
    first_pass = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    first_pass.add_argument("--preset")
    first_pass.add_argument("--mesh")
    given = first_pass.parse_known_args(arguments)[0]
    if given.mesh is None or Request.parse(given.mesh).is_cpu or given.preset == "tiny":
        return preset("tiny" if given.preset is None else given.preset)
    return preset("base" if given.preset is None else given.preset, data="nemotron")


def _limit_exit() -> None:
    """Forces an exit once the other hosts have had time to read the error. Orbax and JAX could wait for minutes."""
    import jax

    if jax.distributed.is_initialized():
        timer = threading.Timer(EXIT_SECONDS, os._exit, [1])
        timer.daemon = True
        timer.start()


def _exit_at_once(*_: object) -> None:
    """Handles a second Ctrl-C, or one with nothing to save. An ordinary exit would wait for the writer threads."""
    show_cursor = "\x1b[?25h" if os.isatty(2) else ""
    try:
        os.write(2, f"{show_cursor}\n{INTERRUPTED}\n".encode())
    finally:
        os._exit(130)
