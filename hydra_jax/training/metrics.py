"""metrics.jsonl, and the summary that follows from it."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hydra_jax.training.run_folder import to_json, write_file

type Line = dict[str, Any]
type Listener = Callable[[Line], object]


class MetricsFile:
    """One JSON object per line, in step order. With no path, as on every host but the first, nothing is written."""

    def __init__(self, path: Path | None, last_step: int) -> None:
        """Opens the file, dropping what was logged after `last_step`: those steps are about to run again."""
        self._path = path
        self.lines: list[Line] = []
        self.listeners: list[Listener] = []
        if path is None:
            return
        for text in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A power cut can garble the last lines.
                if (line := json.loads(text))["step"] <= last_step:
                    self.lines.append({key: math.nan if value is None else value for key, value in line.items()})
        write_file(path, b"".join(map(to_json, self.lines)))

    def append(self, line: Line) -> None:
        self.lines.append(line)
        if self._path is not None:
            with self._path.open("ab") as file:
                file.write(to_json(line))
        for listener in self.listeners:
            listener(dict(line))

    def sync(self) -> None:
        """Waits for the disk, so that no checkpoint outlives the lines before it."""
        if self._path is not None:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())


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


def series(lines: list[Line], key: str) -> tuple[list[int], list[float]]:
    """The steps at which `key` was logged, and its values."""
    return [line["step"] for line in lines if key in line], [line[key] for line in lines if key in line]


def figures(lines: list[Line]) -> dict[str, Any]:
    """The summary's measured fields. Each line counts by its duration: a median would hide rare, long steps."""
    last = {key: series(lines, key)[1][-1] for key in ("tokens", "val_bpb", "seconds_to_first_step")}
    last["loss"] = next(filter(math.isfinite, reversed(series(lines, "loss")[1])), math.nan)
    timed = [line for line in lines if "tokens_per_s" in line]
    seconds = np.diff([0, *series(timed, "tokens")[1]]) / series(timed, "tokens_per_s")[1]
    # The first line of each start includes loading the kernels, which is no part of the speed.
    warm = seconds * ["seconds_to_first_step" not in line for line in timed]
    speed = warm if warm.any() else seconds
    weights = {"tokens_per_s": speed, "mfu": speed, "data_wait": seconds}
    means = {key: float(np.average(series(timed, key)[1], weights=weight)) for key, weight in weights.items()}
    return {**last, **means, "peak_memory_gib": max(series(lines, "peak_memory_gib")[1])}
