"""Where progress is shown."""

import errno
import importlib.util
import os
from typing import IO, Any, cast

from rich.console import Console
from rich.text import Text

from hydra_jax.base.errors import printable as printable


class _Expendable:
    """A stream that drops what it cannot write. The signal that stops a run also ends its `tee` or its terminal."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # The reader is gone for good, and others write here too.
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")


class _Console(Console):
    @property  # type: ignore[misc]
    def file(self) -> IO[str]:
        return cast(IO[str], _Expendable(super().file))

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


def stderr_console(*, quiet: bool = False) -> Console:
    """Prints text `printable`. Rich's bars need ipywidgets in a notebook, so one without them is treated as a log."""
    is_log = Console().is_jupyter and not importlib.util.find_spec("ipywidgets")
    # A kernel sets FORCE_COLOR, which Rich takes for a terminal.
    forced: dict[str, Any] = {"force_jupyter": False, "force_terminal": False} if is_log else {}
    return _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet, **forced)
