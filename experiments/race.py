"""Races HYDRA to its rivals' loss: `python experiments/race.py --data CORPUS`. docs/race.md has the method.

It writes results.json after every run, and table.md and race.svg at the end. The same command again goes on from the
last finished run.
"""

import argparse
import dataclasses
import math
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The arms' processes share the GPU.

from experiments import race_handicaps, race_report, timed_run
from experiments.race_arms import FIRST, HYDRA, MEDIUM, RIVALS, TOY, racers, removals, variants
from experiments.race_runs import Runs
from experiments.results import Results, best_rate, devices, print_or_exit
from hydra_jax import data

TUNING_SEED, RATE_STEP, MOST_RATES = 0, 1.6, 5
LONG_TOKENS = 6104 * 2**15  # 200M, in whole steps.
RUNGS = tuple(2 ** (-rung / 2) for rung in range(13))
"""The shares of a pass that HYDRA may take, from the largest down."""


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="the text, in any form that training takes")
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    parser.add_argument("--official", type=Path, metavar="DIR", help="the unpacked source distribution of mamba-ssm")
    parser.add_argument("--seeds", type=int, default=2, help="timed runs of each arm")
    parser.add_argument("--no-variants", action="store_true", help="do not measure what each part is worth")
    parser.add_argument("--tune-only", action="store_true", help="stop before the runs that need an idle machine")
    parser.add_argument("--long", action="store_true", help="200M tokens, with no tuning and no third rival")
    parser.add_argument("--toy", action="store_true", help="a size that only shows that everything works")
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1:
        parser.error("--seeds must be above zero")
    return arguments


def tune(run, first):
    """The best learning rate: `first` and its two neighbours, and then onwards while the best is at an end."""
    trials = {step: run(first * RATE_STEP**step) for step in (0, -1, 1)}
    while True:
        best = best_rate(list(trials.values()))
        ends = [end + way for end, way in ((min(trials), -1), (max(trials), 1)) if trials[end]["learning_rate"] == best]
        if not ends or len(trials) == MOST_RATES:
            return best
        trials[ends[0]] = run(first * RATE_STEP ** ends[0])


def climb(run, share, targets):
    """Runs the rungs next to `share` until the runs lie on both sides of every target, or the rungs end."""
    first = min(range(len(RUNGS)), key=lambda rung: abs(math.log(RUNGS[rung] / share)))
    for rung in RUNGS[first::-1]:
        if run(rung)["bpb"] <= min(targets):
            break
    for rung in RUNGS[first:]:
        if run(rung)["bpb"] > max(targets):
            break


def race(arguments):
    """Does the missing runs, and returns the tables."""
    size = TOY if arguments.toy else MEDIUM
    corpus = data.open_corpus(data.DataConfig(data=arguments.data))
    results = Results(arguments.out, dataclasses.asdict(size) | {"data": corpus.identity, "device": devices()})
    size = dataclasses.replace(size, config=dataclasses.replace(size.config, data=arguments.data))
    tokens = timed_run.count_tokens(corpus, size.config.model.vocab_size, size.train_bytes)
    tokens = min(tokens, LONG_TOKENS) if arguments.long else tokens
    seeds = range(TUNING_SEED + 1, TUNING_SEED + 1 + arguments.seeds)

    arms = {name: arm for name, arm in racers(size).items() if not (arguments.long and name == FIRST)}
    with Runs(arms, tokens, results) as runs:

        def tuned(name):
            first, share = runs.arms[name].optimizer.learning_rate, size.share if name == HYDRA else 1.0
            if arguments.long or name == FIRST:  # The first recipe runs as it was released.
                return first
            return tune(lambda rate: runs("tuning", name, rate, TUNING_SEED, share), first)

        rates = runs.together(tuned)
        if arguments.tune_only:
            return "".join(f"{name}: learning rate {rate:.2g}\n" for name, rate in rates.items())
        for seed in seeds:
            targets = [runs("race", name, rates[name], seed, 1.0)["bpb"] for name in RIVALS if name in arms]
            climb(lambda share, seed=seed: runs("race", HYDRA, rates[HYDRA], seed, share), size.share, targets)
    race_handicaps.measure(arms, arguments.official, results)
    if not arguments.no_variants:
        race_report.write(results)
        with Runs(removals(size) if arguments.long else variants(size), tokens, results) as runs:
            for name in runs.arms:
                runs("variant", name, rates[HYDRA], seeds[0], size.share)
    return race_report.write(results)


def main(argv=None):
    print_or_exit(race, parse_arguments(argv))


if __name__ == "__main__":
    main()
