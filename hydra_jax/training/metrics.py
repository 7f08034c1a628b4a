"""metrics.jsonl, and the summary that follows from it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from hydra_jax.training.run_folder import write_file

type Line = dict[str, Any]


class MetricsFile:
    """One JSON object per line, in step order."""

    def __init__(self, path: Path, last_step: int) -> None:
        """Opens the file, dropping what was logged after `last_step`: those steps are about to run again."""
        self._path = path
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        self.lines: list[Line] = [line for line in map(json.loads, whole_lines) if line["step"] <= last_step]
        write_file(path, b"".join(map(_encode, self.lines)))

    def append(self, line: Line) -> None:
        self.lines.append(line)
        with self._path.open("ab") as file:
            file.write(_encode(line))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summary:
    """How a run ended, as stored in summary.json. docs/training.md defines the figures."""

    out: str
    device: str
    backend: str
    parameters: int
    steps: int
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
    last = {key: series(lines, key)[1][-1] for key in ("tokens", "loss", "val_bpb", "seconds_to_first_step")}
    timed = [line for line in lines if "tokens_per_s" in line]
    seconds = np.diff([0, *series(timed, "tokens")[1]]) / series(timed, "tokens_per_s")[1]
    # The first line of each start includes loading the kernels, which is no part of the speed.
    warm = seconds * ["seconds_to_first_step" not in line for line in timed]
    speed = warm if warm.any() else seconds
    weights = {"tokens_per_s": speed, "mfu": speed, "data_wait": seconds}
    means = {key: float(np.average(series(timed, key)[1], weights=weight)) for key, weight in weights.items()}
    return {**last, **means, "peak_memory_gib": max(series(lines, "peak_memory_gib")[1])}


def _encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"
