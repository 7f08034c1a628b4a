"""Measures whether the memory helps: `python experiments/ablation.py --data CORPUS`. docs/ablation.md has the method.

It writes results.json and table.md after every run. The same command again goes on from the last finished run.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.

from experiments.ablation_arms import CPU, GPU, TOY, arms_of
from experiments.ablation_runs import Runner
from experiments.ablation_table import markdown
from experiments.results import Results, best_rate, devices, print_or_exit
from hydra_jax import data
from hydra_jax.model.size import parameter_count
from hydra_jax.training.start import backends

TUNING_SEED = 0


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="the text, in any form that training takes")
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--seeds", type=int, default=3, help="runs per arm and comparison")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[], help="in place of the size's own three")
    parser.add_argument("--cudnn", action="store_true", help="run attention on cuDNN")
    sizes = parser.add_mutually_exclusive_group()
    size = functools.partial(sizes.add_argument, action="store_const", dest="size", default=GPU)
    size("--cpu", const=CPU, help="a smaller size, for a CPU")
    size("--toy", const=TOY, help="a size that only shows that everything works")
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


def ablate(arguments):
    """Does the missing runs, and returns the table."""
    rates = tuple(sorted(set(arguments.learning_rates or arguments.size.learning_rates)))
    setup = dataclasses.replace(arguments.size, cudnn=arguments.cudnn, learning_rates=rates)
    arms, corpus = arms_of(setup), data.open_corpus(data.DataConfig(data=arguments.data))
    chosen = {op: choice.name for arm in arms.values() for op, choice in backends(arm).items()}
    settings = {"data": corpus.identity, "seeds": arguments.seeds, "device": devices(), "backends": chosen}
    results = Results(arguments.out, dataclasses.asdict(setup) | settings)
    parameters = {name: parameter_count(arm) for name, arm in arms.items()}
    runner = functools.cache(lambda: Runner(setup, arms, corpus))

    def report():
        return results.write_table(markdown(results.settings, results.runs, parameters))

    def run(phase, name, learning_rate, seed, share):
        key = {"arm": name, "learning_rate": learning_rate, "seed": seed, "share": share}
        if not results.find(**key, phase=phase):
            # At equal time, the fastest arm's runs are those that it had at equal tokens.
            found, *_ = results.find(**key) or [runner()(name, learning_rate, seed, share, phase == "equal tokens")]
            results.add(key | found | {"phase": phase})
            report()
        return results.find(**key, phase=phase)[0]

    run_all(list(arms), setup, arguments.seeds, run)
    return report()


def main(argv=None):
    print_or_exit(ablate, parse_arguments(argv))


if __name__ == "__main__":
    main()
