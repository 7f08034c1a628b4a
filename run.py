"""HYDRA from a checkout: the same program as the installed `hydra-jax`. With no arguments it trains a tiny model."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent
    setup = f"`make run` in {root} sets up a .venv and trains."
    if sys.version_info < (3, 12):  # noqa: UP036
        sys.exit(f"error: HYDRA needs Python 3.12 or newer, and this is {sys.version.split()[0]}. {setup}")
    try:
        from hydra_jax.cli import main

        sys.exit(main())
    except ModuleNotFoundError as error:
        install = f'{sys.executable} -m pip install -e "{root}"'
        sys.exit(f"error: this Python lacks {error.name}. Install the dependencies with `{install}`, or {setup}")
