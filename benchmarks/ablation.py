"""Measures whether the memory helps: `python benchmarks/ablation.py --data CORPUS`. docs/ablation.md has the method.

It writes results.json and table.md after every run. The same command again goes on from the last finished run.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

import jax

from benchmarks.ablation_arms import CPU, TOY, Setup, arms_of
from benchmarks.ablation_programs import backend_of
from benchmarks.ablation_runs import Runner
from benchmarks.ablation_table import best_rate, markdown
from hydra_jax import HydraError, data, htm
from hydra_jax.base.atomic import replacing
from hydra_jax.model import backends
from hydra_jax.model.size import parameter_count
from hydra_jax.runtime import compilation
from pallas_kernels.backends import UnsupportedError

FORMAT = 1
TUNING_SEED = 0


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="the text, in any form that training takes")
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--seeds", type=int, default=3, help="runs per arm and comparison")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[], help="in place of the size's own three")
    parser.add_argument("--cudnn", action="store_true", help="run attention on cuDNN")
    sizes = parser.add_mutually_exclusive_group()
    size = functools.partial(sizes.add_argument, action="store_const", dest="size", default=Setup())
    size("--cpu", const=CPU, help="a size that gives a result in under an hour of one CPU core")
    size("--toy", const=TOY, help="a size that only shows, in a few minutes, that everything works")
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1 or not all(0 < rate < math.inf for rate in arguments.learning_rates):
        parser.error("--seeds and --learning-rates must be above zero")
    return arguments


def run_all(names, setup, seeds, run):
    """Calls `run(phase, arm, learning rate, seed, share of a pass)` for every run, the most needed first."""
    # Every arm runs at the middle rate first, so that even a short call compares them all.
    middle = statistics.median_low(setup.learning_rates)
    rates = sorted(setup.learning_rates, key=lambda rate: rate != middle)
    trials = [run("tuning", name, rate, TUNING_SEED, setup.tuning_share) for rate in rates for name in names]
    tuned = {name: best_rate([each for each in trials if each["arm"] == name]) for name in names}
    order = list(itertools.product(range(TUNING_SEED + 1, TUNING_SEED + 1 + seeds), names))
    whole = [run("equal tokens", name, tuned[name], seed, 1.0) for seed, name in order]
    seconds = {name: statistics.median(each["seconds"] for each in whole if each["arm"] == name) for name in names}
    # The time is that of the fastest arm's pass, so that no arm sees a token twice.
    for seed, name in order[: (setup.timed_seeds or seeds) * len(names)]:
        run("equal time", name, tuned[name], seed, min(seconds.values()) / seconds[name])


def read_runs(path, settings):
    """The runs that are stored at `path`, which must have had these settings."""
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise HydraError(f"{path} has format {stored['format']!r}, and this reads {FORMAT}: choose another --out")
        if changed := [name for name, value in settings.items() if stored["settings"].get(name) != value]:
            raise HydraError(f"{path} was made with other {' and '.join(changed)}: choose another --out")
        return list(stored["runs"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HydraError(f"{path} is damaged ({error!r}): choose another --out") from error


def describe(setup, arms, corpus, arguments):
    """All that decides the results, as JSON stores it."""
    choices = htm.backends(setup.htm)
    for arm in arms.values():
        choices |= backends(arm.model, backend_of(setup, arm.model), setup.dtype)
    settings = dataclasses.asdict(setup) | {
        "data": corpus.identity,
        "seeds": arguments.seeds,
        "device": jax.devices()[0].device_kind,
        "backends": {op: choice.name for op, choice in choices.items()},
    }
    return json.loads(json.dumps(settings))


def ablate(arguments):
    """Does the missing runs, and returns the table."""
    rates = tuple(sorted(set(arguments.learning_rates or arguments.size.learning_rates)))
    setup = dataclasses.replace(arguments.size, cudnn=arguments.cudnn, learning_rates=rates)
    arms, corpus = arms_of(setup), data.open_corpus(data.DataConfig(data=arguments.data))
    settings = describe(setup, arms, corpus, arguments)
    runs = read_runs(arguments.out / "results.json", settings)
    arguments.out.mkdir(parents=True, exist_ok=True)
    parameters = {name: parameter_count(arm.model, arm.memory) for name, arm in arms.items()}
    runner = functools.cache(lambda: Runner(setup, arms, corpus))

    def save():
        with replacing(arguments.out / "results.json") as file:
            file.write(json.dumps({"format": FORMAT, "settings": settings, "runs": runs}, indent=1).encode())
        with replacing(arguments.out / "table.md") as file:
            file.write(markdown(settings, runs, parameters).encode())

    def run(phase, name, learning_rate, seed, share):
        key = {"arm": name, "learning_rate": learning_rate, "seed": seed, "share": share}
        same = [each for each in runs if key.items() <= each.items()]
        if not any(each["phase"] == phase for each in same):
            # At equal time, the fastest arm's runs are those that it had at equal tokens.
            found = same[0] if same else runner()(name, learning_rate, seed, share, phase == "equal tokens")
            runs.append(key | found | {"phase": phase})
            same.append(runs[-1])
            save()
            print(json.dumps(runs[-1]), file=sys.stderr, flush=True)
        return same[-1]

    run_all(list(arms), setup, arguments.seeds, run)
    save()
    return markdown(settings, runs, parameters)


def main(argv=None):
    arguments = parse_arguments(argv)
    compilation.enable_cache()
    try:
        print(ablate(arguments))
    except (HydraError, UnsupportedError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
