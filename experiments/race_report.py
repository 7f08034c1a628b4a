"""The race's tables and its plot."""

import itertools
import statistics

from matplotlib.figure import Figure

from experiments import race_handicaps
from experiments.race_arms import HYDRA, MAMBA, RIVALS, TRANSFORMER
from experiments.results import Results, spread, table
from hydra_jax.base.atomic import replacing

HANDICAPS = {MAMBA: ", at the official code's step time", TRANSFORMER: ", on the fastest attention"}


def write(results: Results) -> str:
    """Writes race.svg and table.md, and returns the tables."""
    with replacing(results.path.with_name("race.svg")) as file:
        _plot(results).savefig(file, format="svg", metadata={"Date": None})
    parts = f"Measured on {results.settings['device']}.\n", _race(results), _variants(results), _runs(results)
    return results.write_table("\n".join(filter(None, parts)))


def seconds_to(bpb: float, runs: list[dict]) -> float | None:
    """The seconds of a whole schedule that ends at `bpb`, between the runs on either side, on a log scale.

    If the shortest run is already good enough, its seconds are an upper bound. If no run is, it is None.
    """
    runs = sorted(runs, key=lambda run: run["share"])
    if runs[0]["bpb"] <= bpb:
        return runs[0]["seconds"]
    for short, long in itertools.pairwise(runs):
        if long["bpb"] <= bpb:
            part = (short["bpb"] - bpb) / (short["bpb"] - long["bpb"])
            return short["seconds"] * (long["seconds"] / short["seconds"]) ** part
    return None


def _matched(name: str, results: Results) -> list[tuple[float, float, float | None]]:
    """For each seed: the rival's bits per byte, its seconds, and HYDRA's to get there."""
    return [
        (run["bpb"], race_handicaps.seconds(run, results), seconds_to(run["bpb"], ladder))
        for run in results.find(phase="race", arm=name)
        if (ladder := results.find(phase="race", arm=HYDRA, seed=run["seed"]))
    ]


def _rivals(results: Results) -> list[str]:
    return [name for name in RIVALS if results.find(phase="race", arm=name)]


def _label(name: str, results: Results) -> str:
    return name + HANDICAPS[name] if results.find(phase="handicap", arm=name) else name


def _race(results: Results) -> str:
    rows = []
    for name in _rivals(results):
        bpb, theirs, ours = zip(*_matched(name, results), strict=True)
        outcome = ["not in one pass", ""]
        if None not in ours:
            outcome = [spread(ours, 1), spread([a / b for a, b in zip(theirs, ours, strict=True)], 2) + "x"]
        rows.append([_label(name, results), spread(bpb, 3), spread(theirs, 1), *outcome])
    return table(["Rival", "Bits per byte after one pass", "Its seconds", "HYDRA's seconds", "Time saved"], rows)


def _variants(results: Results) -> str:
    """A variant's cost is its seconds over those in which HYDRA reaches the same loss."""
    rows = []
    for run in results.find(phase="variant"):
        ladder = results.find(phase="race", arm=HYDRA, seed=run["seed"])
        own = min(ladder, key=lambda each: abs(each["share"] - run["share"]))
        is_between = min(each["bpb"] for each in ladder) <= run["bpb"] <= max(each["bpb"] for each in ladder)
        cost = f"{run['seconds'] / seconds_to(run['bpb'], ladder):.2f}x" if is_between else ""
        changes = f"{run['bpb'] - own['bpb']:+.3f}", f"{run['seconds'] / own['seconds'] - 1:+.1%}"
        rows.append([run["arm"], f"{run['bpb']:.3f}", *changes, cost])
    header = ["Variant", "Bits per byte", "Against HYDRA", "Seconds against HYDRA", "Time to the same loss"]
    return table(header, rows) if rows else ""


def _runs(results: Results) -> str:
    rows = []
    for run in sorted(results.find(phase="tuning") + results.find(phase="race"), key=lambda run: run["arm"]):
        setting = run["arm"], run["phase"], f"{run['learning_rate']:.2g}", run["seed"], f"{run['tokens']:,}"
        rows.append([*setting, "" if run["phase"] == "tuning" else f"{run['seconds']:.2f}", f"{run['bpb']:.4f}"])
    return table(["Run", "Phase", "Learning rate", "Seed", "Tokens", "Seconds", "Bits per byte"], rows)


def _plot(results: Results) -> Figure:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel=f"seconds of training on {results.settings['device']}", ylabel="bits per byte")
    ladder = results.find(phase="race", arm=HYDRA)
    rungs = [[run for run in ladder if run["share"] == share] for share in sorted({run["share"] for run in ladder})]
    means = ([statistics.fmean(run[key] for run in rung) for rung in rungs] for key in ("seconds", "bpb"))
    axes.plot(*means, "o-", color="black", label="HYDRA: each point is a whole schedule")
    for name in _rivals(results):
        bpb, theirs, ours = zip(*_matched(name, results), strict=True)
        level, seconds = statistics.fmean(bpb), statistics.fmean(theirs)
        (point,) = axes.plot(seconds, level, "s", label=_label(name, results))
        if None not in ours:
            axes.plot([statistics.fmean(ours), seconds], [level, level], ":", color=point.get_color())
            saved = statistics.fmean(a / b for a, b in zip(theirs, ours, strict=True))
            axes.annotate(f"{saved:.1f}x", (seconds, level), (8, -3), textcoords="offset points")
    axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
