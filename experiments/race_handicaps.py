"""Two rivals are timed as others run them: Mamba-3 on the official code, the Transformer on the best attention."""

import json
import subprocess
import sys
from pathlib import Path

import jax

from experiments.race_arms import MAMBA, TRANSFORMER
from experiments.results import Results
from hydra_jax import Config, HydraError

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


def measure(arms: dict[str, Config], official: Path | None, results: Results) -> None:
    """Adds what is missing to `results`. Each benchmark runs alone, in a process of its own."""
    if official and not results.find(phase="handicap", arm=MAMBA):
        config = arms[MAMBA]
        sizes = {name: getattr(config.model, name) for name in ("vocab_size", "width", "layers", "mlp_width")}
        theirs, ours = _run("train_step.py", "--no-htm", official=official, batch=config.batch, **sizes)
        results.add({"phase": "handicap", "arm": MAMBA, "official_ms": theirs["step_ms"], "ours_ms": ours["step_ms"]})
    if jax.default_backend() == "gpu" and not results.find(phase="handicap", arm=TRANSFORMER):
        config = arms[TRANSFORMER]
        model = config.model
        shape = {"rows": config.batch, "length": config.length, "heads": model.width // model.head_size}
        lines = _run("attention.py", **shape, size=model.head_size)
        kernels = {line["kernel"]: model.layers * line["ms"] for line in lines if "ms" in line}
        results.add({"phase": "handicap", "arm": TRANSFORMER, "tokens": config.tokens_per_step, "ms": kernels})


def seconds(run: dict, results: Results) -> float:
    """A rival's seconds with its handicap, if that was measured."""
    for handicap in results.find(phase="handicap", arm=run["arm"]):
        if run["arm"] == MAMBA:
            return run["seconds"] * handicap["official_ms"] / handicap["ours_ms"]
        saved_ms = handicap["ms"]["ours"] - min(handicap["ms"].values())
        return run["seconds"] - run["tokens"] / handicap["tokens"] * saved_ms / 1e3
    return run["seconds"]


def _run(script: str, *flags: str, **options: object) -> list[dict]:
    named = (f"--{name.replace('_', '-')}={value}" for name, value in options.items())
    process = subprocess.run([sys.executable, BENCHMARKS / script, *flags, *named], stdout=subprocess.PIPE, check=False)
    if process.returncode:
        raise HydraError(f"benchmarks/{script} failed with the error above. The finished runs are kept.")
    return [json.loads(line) for line in process.stdout.splitlines()]
