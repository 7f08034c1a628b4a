"""metrics.jsonl, which is appended to, and read from its end."""

import contextlib
import io
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from hydra_jax.storage.run_folder import to_json

BLOCK_BYTES = 1 << 20

type Line = dict[str, Any]
type Listener = Callable[[Line], object]


class MetricsFile:
    """One JSON object per line, in step order. With no path, as on every host but the first, nothing is written."""

    def __init__(self, path: Path | None, last_step: int) -> None:
        """Opens the file, dropping what was logged after `last_step`: those steps are about to run again."""
        self._path = path
        self.listeners: list[Listener] = []
        # It encloses each write and each listener's call, and may put off its error.
        self.guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if path is not None:
            with path.open("a+b") as file:
                ends = (end for end, line in _backwards(file) if line["step"] <= last_step)
                file.truncate(next(ends, 0) if last_step else 0)

    def append(self, line: Line) -> None:
        if self._path is not None:
            with self.guard(), self._path.open("ab") as file:
                file.write(to_json(line))
        for listener in self.listeners:
            with self.guard():
                listener(dict(line))

    def sync(self) -> None:
        """Waits for the disk, so that no checkpoint outlives the lines before it."""
        if self._path is not None:
            with self.guard(), self._path.open("ab") as file:
                os.fsync(file.fileno())


def last_line(path: Path) -> Line:
    """The last whole line, with NaN for null. It is empty if there is none."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        for _, line in _backwards(file):
            return {key: math.nan if value is None else value for key, value in line.items()}
    return {}


def _backwards(file: BinaryIO) -> Iterator[tuple[int, Line]]:
    """The whole lines from last to first, each with the offset of its end. A power cut can garble the last ones."""
    end = start = file.seek(0, os.SEEK_END)
    cut = b""
    while start:
        size = min(start, BLOCK_BYTES)
        start = file.seek(start - size)
        block = io.BytesIO(file.read(size) + cut)
        cut = block.readline() if start else b""
        for text in reversed(block.readlines()):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if text.endswith(b"\n") and (line := json.loads(text))["step"] > 0:
                    yield end, line
            end -= len(text)
