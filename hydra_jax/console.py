"""Where progress is shown."""

import importlib.util

from rich.console import Console


def stderr_console(*, quiet: bool = False) -> Console:
    """Prints text as it is. Rich's bars need ipywidgets in a notebook, so one without them is treated as a log."""
    jupyter = None if importlib.util.find_spec("ipywidgets") else False
    return Console(
        stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, force_jupyter=jupyter
    )
