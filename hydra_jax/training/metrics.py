"""metrics.jsonl, and the summary that follows from it."""

import contextlib
import dataclasses
import io
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from hydra_jax.errors import HydraError
from hydra_jax.training.run_folder import to_json

BLOCK_BYTES = 1 << 20
_MEANS = ("tokens_per_s", "mfu", "data_wait")
_LASTS = ("tokens", "loss", "val_bpb", "seconds_to_first_step")
_SCHEMA = pa.schema((key, pa.float64()) for key in ("step", "val_loss", "peak_memory_gib", *_MEANS, *_LASTS))

type Line = dict[str, Any]
type Listener = Callable[[Line], object]
type Columns = dict[str, NDArray[np.float64]]


class MetricsFile:
    """One JSON object per line, in step order. With no path, as on every host but the first, nothing is written.

    Attributes:
        guard: Encloses each write and each listener's call, and may put off its error.
    """

    def __init__(self, path: Path | None, last_step: int) -> None:
        """Opens the file, dropping what was logged after `last_step`: those steps are about to run again."""
        self._path = path
        self.listeners: list[Listener] = []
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


def _columns(path: Path) -> Iterator[Columns]:
    """What the summary and the plot need, a block of lines at a time. A value that is absent or null is NaN."""
    with path.open("rb") as file:
        while texts := file.readlines(BLOCK_BYTES):
            yield from _parse([text for text in texts if text.startswith(b"{")])


def _parse(texts: list[bytes]) -> Iterator[Columns]:
    """Arrow is faster than `json`, but refuses a whole block for one garbled line, which halving finds."""
    options = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(
            io.BytesIO(b"".join(texts)), pyarrow.json.ReadOptions(use_threads=False), options
        )
    except pa.ArrowInvalid:
        if half := len(texts) // 2:
            yield from _parse(texts[:half])
            yield from _parse(texts[half:])
    else:
        yield {key: table[key].to_numpy() for key in _SCHEMA.names}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """How a run ended, as stored in summary.json. docs/training.md defines the figures."""

    out: str
    device: str
    backend: str
    parameters: int
    steps: int
    skipped: int
    best_step: int | None
    tokens: int
    loss: float
    val_bpb: float
    tokens_per_s: float
    mfu: float
    data_wait: float
    peak_memory_gib: float
    seconds_to_first_step: float
    sources: dict[str, dict[str, float]]
    sample: str


def figures(path: Path, on_block: Callable[[Columns], object] = lambda _: None) -> dict[str, Any]:
    """The summary's measured fields. Each line counts by its duration: a median would hide rare, long steps.

    `on_block` lets the plot share this one reading of the file.
    """
    last, peak, tokens = dict.fromkeys(_LASTS, math.nan), 0.0, 0.0
    every, warm = np.zeros((2, 1 + len(_MEANS)))  # The seconds, and each of the means times its seconds.
    for block in _columns(path):
        on_block(block)
        last |= {key: float(finite[-1]) for key in _LASTS if (finite := block[key][np.isfinite(block[key])]).size}
        timed = {key: values[block["tokens_per_s"] > 0] for key, values in block.items()}
        seconds = np.diff(timed["tokens"], prepend=tokens) / timed["tokens_per_s"]
        weighted = seconds * np.stack([np.ones_like(seconds), *(timed[key] for key in _MEANS)])
        every += weighted.sum(1)
        # The first line of each start includes loading the kernels, which is no part of the speed.
        warm += weighted[:, np.isnan(timed["seconds_to_first_step"])].sum(1)
        peak, tokens = timed["peak_memory_gib"].max(initial=peak), timed["tokens"].max(initial=tokens)
    if not tokens:
        raise HydraError(f"{path} is lost, so there is no summary. The weights still load.")
    speed = warm if warm[0] else every
    means = dict(zip(_MEANS, map(float, [*speed[1:3] / speed[0], every[3] / every[0]]), strict=True))
    return {**last, **means, "tokens": int(tokens), "peak_memory_gib": float(peak)}
