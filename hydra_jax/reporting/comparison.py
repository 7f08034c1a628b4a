"""Runs side by side: the settings in which they differ, their results, and their validation curves."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len

from hydra_jax.base import atomic
from hydra_jax.base.errors import HydraError, printable
from hydra_jax.base.paths import expand
from hydra_jax.base.urls import is_url
from hydra_jax.config.changes import walk
from hydra_jax.model.size import parameter_count
from hydra_jax.reporting.plot import comparison_plot
from hydra_jax.runtime.fingerprints import digest
from hydra_jax.storage import model_folder, run_folder
from hydra_jax.storage.run_folder import Record

PLOT_FORMATS = ("png", "svg", "pdf")
MOST_COLUMNS = 4  # More runs than this get a row each.
# Where a run was, and who watched it, says nothing about its results.
UNTOLD = {"out", "mirror", "sync_cache", "coordinator", "host_index", "tensorboard", "wandb"}
LABELS = {
    "val_bpb": ("bits per byte", ".4f"),
    "best_val_bpb": ("best bits per byte", ".4f"),
    "loss": ("training loss", ".3f"),
    "steps": ("steps taken", ",.0f"),
    "tokens": ("tokens read", ",.0f"),
    "seconds": ("seconds training", ",.1f"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "parameters": ("parameters", ",.0f"),
}


@dataclasses.dataclass(frozen=True)
class RunResult:
    name: str
    path: str
    finished: bool
    settings: dict[str, Any]
    """Those in which the compared runs differ, by dotted name."""
    results: dict[str, float | None]
    """The newest of each, with any scores by source and of tasks. One that the run does not have yet is None."""
    curve: dict[str, list[float]]
    """`step`, `tokens`, `seconds` and `val_bpb` at each validation. Seconds count training steps alone."""


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Printed, it is a table. A notebook shows the plot too."""

    runs: list[RunResult]
    notes: list[str]
    """What makes the comparison less than fair."""

    def plot(self, format: str = "png") -> bytes:
        """Bits per byte against tokens and against seconds."""
        return comparison_plot([(run.name, run.curve) for run in self.runs], format)

    def __repr__(self) -> str:
        rows = [["", *(run.name for run in self.runs)]]
        rows += ([name, *(_setting(run.settings[name]) for run in self.runs)] for name in self.runs[0].settings)
        results = list(self._result_rows())
        if len(self.runs) > MOST_COLUMNS:
            lines = _aligned([list(row) for row in zip(*rows, *results, strict=True)])
        else:
            lines = _aligned([*rows, [""] * len(rows[0]), *results])
        return "\n".join([*lines, *([""] if self.notes else []), *map(printable, self.notes)])

    def _ipython_display_(self) -> None:
        from IPython.display import Image, display

        display({"text/plain": repr(self)}, raw=True)
        display(Image(self.plot()))

    def _result_rows(self) -> Iterator[list[str]]:
        for key in dict.fromkeys(key for run in self.runs for key in run.results):
            label, form = LABELS.get(key, (key.replace("val_bpb/", "bits per byte of "), ".4f"))
            values = [run.results.get(key) for run in self.runs]
            if key != "best_val_bpb" or values != [run.results["val_bpb"] for run in self.runs]:
                yield [label, *("-" if value is None else format(value, form) for value in values)]


def compare(given: Iterable[Any], plot: str | Path | None) -> Comparison:
    paths = [
        path
        for each in given
        for path in (each if isinstance(each, Iterable) and not isinstance(each, str) else [each])
    ]
    folders = list({(folder := _run_folder(path)).resolve(): folder for path in paths}.values())
    if len(folders) < 2:
        raise HydraError("compare takes the folders of two or more runs, such as runs/a runs/b, or runs/*.")
    if plot is not None and (form := expand(plot).suffix[1:].lower()) not in PLOT_FORMATS:
        raise HydraError(f"Cannot tell the format of the plot {plot}. End its name in .{', .'.join(PLOT_FORMATS)}.")
    records = [run_folder.read_record(folder) for folder in folders]
    settings = [_settings(record) | marks for record, marks in zip(records, _fingerprints(records), strict=True)]
    differing = [name for name, value in settings[0].items() if any(each[name] != value for each in settings)]
    above = os.path.commonpath([folder.resolve().parent for folder in folders])
    runs = []
    for folder, record, own in zip(folders, records, settings, strict=True):
        results, curve = _measured(folder, record)
        name, finished = str(folder.resolve().relative_to(above)), results["steps"] == record.steps
        runs.append(RunResult(name, str(folder), finished, {key: own[key] for key in differing}, results, curve))
    comparison = Comparison(runs, list(_notes(runs, records)))
    if plot is not None:
        atomic.write(expand(plot), comparison.plot(form))
    return comparison


def _run_folder(path: Any) -> Path:
    if is_url(str(path)):
        raise HydraError(f"compare takes no URL. Download the {run_folder.RECORD} and {run_folder.METRICS} of {path}.")
    if model_folder.is_model_folder(folder := expand(path)):
        raise HydraError(f"{folder} is an export or an import, and has no metrics. Give the folder of its run.")
    return folder


def _fingerprints(records: list[Record]) -> list[dict[str, str | None]]:
    """Of each own part that differs between runs. Its name need not: all Optax optimizers have the same."""
    found = [{part: digest([of["arrays"], of["program"]])[:6] for part, of in each.own.items()} for each in records]
    parts = sorted({part for marks in found for part in marks})
    differing = [part for part in parts if len({marks[part] for marks in found if part in marks}) > 1]
    return [{f"{part} fingerprint": marks.get(part) for part in differing} for marks in found]


def _settings(record: Record) -> dict[str, Any]:
    values = {name: getattr(holder, field.name) for name, holder, field in walk(record.config) if name not in UNTOLD}
    return {name: value for name, value in values.items() if not dataclasses.is_dataclass(value)}


def _measured(folder: Path, record: Record) -> tuple[dict[str, float | None], dict[str, list[float]]]:
    """A line's speed covers the steps since the line before. A validation may fall between two such lines."""
    per_step = record.config.tokens_per_step
    newest: dict[str, float] = {}
    steps, seconds, scores = [0.0], [0.0], {}
    for line in _lines(folder / run_folder.METRICS):
        if line.get("tokens_per_s", 0) > 0 and line["step"] > steps[-1]:
            seconds.append(seconds[-1] + (line["step"] - steps[-1]) * per_step / line["tokens_per_s"])
            steps.append(line["step"])
        if math.isfinite(line.get("val_bpb", math.nan)):
            scores[line["step"]] = line["val_bpb"]
        newest |= line
    done = newest.get("step", 0)
    if done > steps[-1] > 0:  # The steps that no line has timed yet went as fast as the others.
        seconds, steps = [*seconds, seconds[-1] * done / steps[-1]], [*steps, done]
    results = {
        "val_bpb": newest.get("val_bpb"),
        "best_val_bpb": min(scores.values(), default=None),
        **{key: value for key, value in newest.items() if key.startswith(("val_bpb/", "tasks/"))},
        "loss": newest.get("loss"),
        "steps": done,
        "tokens": done * per_step,
        "seconds": seconds[-1],
        "tokens_per_s": done * per_step / seconds[-1] if seconds[-1] else None,
        "parameters": _parameters(folder, record),
    }
    times = np.interp(list(scores), steps, seconds).tolist()
    tokens = [step * per_step for step in scores]
    return results, {"step": list(scores), "tokens": tokens, "seconds": times, "val_bpb": list(scores.values())}


def _parameters(folder: Path, record: Record) -> int | None:
    """An own mixer's cannot be counted without its code, so they are known only once the run has its summary."""
    if not record.config.model.mixer:
        return parameter_count(record.config)
    with contextlib.suppress(FileNotFoundError, ValueError):
        return int(json.loads((folder / run_folder.SUMMARY).read_bytes())["parameters"])
    return None


def _lines(path: Path) -> Iterator[dict[str, float]]:
    """Those that are whole, with NaN for null. A run may be writing the last, and a power cut may garble some."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError, KeyError, AttributeError):
                values = ((key, math.nan if value is None else value) for key, value in json.loads(text).items())
                line = {key: value for key, value in values if isinstance(value, int | float)}
                if line["step"] >= 0:
                    yield line


def _notes(runs: list[RunResult], records: list[Record]) -> Iterator[str]:
    for run, record in zip(runs, records, strict=True):
        if not run.finished:
            score = (
                f"Its score is from step {run.curve['step'][-1]:,}." if run.curve["step"] else "It has no score yet."
            )
            yield f"{run.name} is at step {run.results['steps']:,} of {record.steps:,}. {score}"
    scored: set[object] = {record.scored for record in records}
    if None in scored:  # An earlier release's run has only a digest of the files.
        scored = {(record.data.get("validation"), record.config.val_bytes) for record in records}
    if len(scored) > 1:
        yield "The runs' validation texts differ, so their scores do not compare. `eval` scores each on one text."


def _setting(value: object) -> str:
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(row: list[str]) -> str:
        (first, gap), *rest = ((cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True))
        return "   ".join([first + gap, *(gap + cell for cell, gap in rest)]).rstrip()

    return list(map(line, rows))
