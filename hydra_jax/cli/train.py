"""The `train` command, which is the default."""

import argparse
import dataclasses
import os
import signal

import hydra_jax
from hydra_jax.cli.parsing import PROGRAM, parse, print_fields
from hydra_jax.config import Config, preset
from hydra_jax.training import interrupts

INTERRUPTED = "Interrupted. The same command resumes from the last checkpoint."
DESCRIPTION = """Trains a Mamba-3 language model. The same command again resumes the run.

The other commands, each with its own --help, are eval, generate and inspect-data."""


def run(arguments: list[str]) -> None:
    first_pass = argparse.ArgumentParser(PROGRAM, add_help=False, allow_abbrev=False)
    first_pass.add_argument("--preset", default="tiny")
    defaults = preset(first_pass.parse_known_args(arguments)[0].preset)
    config = parse(Config, "[train]", arguments, default=defaults, description=DESCRIPTION)
    with interrupts.handling(signal.SIGINT, _exit_at_once):
        summary = dataclasses.asdict(hydra_jax.train(config))
    sample = summary.pop("sample")
    print()
    print_fields(summary)
    print(f"\nsample:\n{sample}")


def _exit_at_once(*_: object) -> None:
    """Ctrl-C with nothing to save, or for the second time. An ordinary exit would wait for the threads that write."""
    show_cursor = "\x1b[?25h" if os.isatty(2) else ""
    try:
        os.write(2, f"{show_cursor}\n{INTERRUPTED}\n".encode())
    finally:
        os._exit(130)
