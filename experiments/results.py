"""An experiment's finished runs, kept in results.json so that it can resume, and the parts of its tables."""

import json
import math
import statistics
import sys
from pathlib import Path

import jax

from hydra_jax import HydraError
from hydra_jax.base.atomic import replacing
from hydra_jax.runtime import compilation
from pallas_kernels.backends import UnsupportedError

FORMAT = 2


class Results:
    """The runs in `folder`, which must have been made with `settings`: all that makes their figures comparable."""

    def __init__(self, folder: Path, settings: dict) -> None:
        self.path, self.settings, self.runs = folder / "results.json", json.loads(json.dumps(settings)), []
        folder.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            return
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format"] != FORMAT:
                raise self._refusal(f"has format {stored['format']!r}, and this reads {FORMAT}")
            if changed := [name for name, value in self.settings.items() if stored["settings"].get(name) != value]:
                raise self._refusal(f"was made with other {' and '.join(changed)}")
            self.settings, self.runs = stored["settings"], [dict(run) for run in stored["runs"]]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._refusal(f"is damaged ({error!r})") from error

    def find(self, **key) -> list[dict]:
        return [run for run in self.runs if key.items() <= run.items()]

    def add(self, run: dict) -> None:
        self.runs.append(run)
        with replacing(self.path) as file:
            file.write(json.dumps({"format": FORMAT, "settings": self.settings, "runs": self.runs}, indent=1).encode())
        print(json.dumps(run), file=sys.stderr, flush=True)

    def write_table(self, text: str) -> str:
        with replacing(self.path.with_name("table.md")) as file:
            file.write(text.encode())
        return text

    def _refusal(self, cause: str) -> HydraError:
        return HydraError(f"{self.path} {cause}: choose another --out")


def devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def print_or_exit(experiment, arguments) -> None:
    """Prints what the experiment returns. A user's mistake ends it with one message."""
    compilation.enable_cache()
    try:
        print(experiment(arguments))
    except (HydraError, UnsupportedError, OSError) as error:
        sys.exit(str(error))


def best_rate(runs: list[dict]) -> float:
    """The learning rate of the best run. One that diverged is the worst."""
    return min(runs, key=lambda run: math.inf if math.isnan(run["bpb"]) else run["bpb"])["learning_rate"]


def spread(values: list[float], digits: int) -> str:
    """The mean, and the standard deviation if there is one."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    has_spread = len(values) > 1 and all(map(math.isfinite, values))
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if has_spread else mean


def table(header, rows) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
