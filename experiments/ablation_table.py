"""The ablation's results as Markdown. It shows the runs that have finished so far."""

import math
import statistics

from experiments.recall_tasks import TASKS
from experiments.results import best_rate, spread, table


def markdown(settings, runs, parameters):
    """`runs` are the stored records, and `parameters` is each arm's count, the backbone's first."""

    def of(phase, name):
        return [run for run in runs if (run["phase"], run["arm"]) == (phase, name)]

    def comparison(phase):
        backbone = [run["bpb"] for run in of(phase, next(iter(parameters)))]
        for name in parameters:
            if found := of(phase, name):
                column = {key: [run[key] for run in found] for key in found[0]}
                change = statistics.fmean(column["bpb"]) / statistics.fmean(backbone) - 1 if backbone else math.nan
                yield [
                    *(name, len(found), f"{found[0]['tokens']:,}", spread(column["seconds"], 2)),
                    *(spread(column["bpb"], 4), f"{change:+.2%}"),
                    *(spread(column["bpb_repeated"], 4), spread(column["bpb_new"], 4)),
                ]

    def tuning():
        rates = settings["learning_rates"]
        for name, count in parameters.items():
            scores = {run["learning_rate"]: f"{run['bpb']:.4f}" for run in of("tuning", name)}
            best = best_rate(of("tuning", name)) if len(scores) == len(rates) else ""
            edge = " (at the edge)" if best in (min(rates), max(rates)) else ""
            yield [name, f"{count:,}", *(scores.get(rate, "") for rate in rates), f"{best}{edge}"]

    def recall(task):
        for name in parameters:
            if found := [run[task] for run in of("equal tokens", name)]:
                yield [name, *(spread([100 * share for share in seeds], 0) for seeds in zip(*found, strict=True))]

    header = [
        "Arm",
        "Seeds",
        "Tokens",
        "Seconds",
        "Bits per byte",
        "Against the backbone",
        "Repeated bigrams",
        "Others",
    ]
    sections = {
        "At equal tokens": table(header, comparison("equal tokens")),
        "At equal time": table(header, comparison("equal time")),
        **{
            f"{task.capitalize()}: % right, by distance": table(["Arm", *settings["distances"]], recall(task))
            for task in TASKS
        },
        "Bits per byte, by learning rate": table(["Arm", "Parameters", *settings["learning_rates"], "Best"], tuning()),
    }
    backends = ", ".join(f"{op} on {name}" for op, name in settings["backends"].items())
    opening = (
        f"Device: {settings['device']}, with {backends}. Figures are means over seeds, with the standard deviation.\n"
        f"{runs[0]['repeated_share']:.1%} of the validation tokens complete a repeated bigram.\n"
    )
    return opening + "".join(f"\n## {title}\n\n{text}" for title, text in sections.items())
