"""A run's summary, written for a person."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from hydra_jax.base.errors import printable

if TYPE_CHECKING:
    from hydra_jax.reporting.metrics import Summary

NOTABLE_WAIT = 0.01


def describe(summary: "Summary") -> str:
    steps = f"{summary.steps:,} step{'s' * (summary.steps != 1)}"
    lines = [f"Trained for {steps}, on {summary.tokens:,} tokens. The run is in {summary.out}.", ""]
    lines += [f"  {label:<15}{text}" for label, text in _rows(summary)]
    if summary.sample_prompt is None:
        lines += ["", "A sample of its text:"]
    else:
        lines += ["", "A prompt from the validation data:", summary.sample_prompt, "", "Its reply:"]
    return printable("\n".join([*lines, summary.sample]))


def _rows(summary: "Summary") -> Iterator[tuple[str, str]]:
    best = "" if summary.best_step in (None, summary.steps) else f"; the best checkpoint is step {summary.best_step:,}"
    yield "Validation", f"{summary.val_bpb:.4f} bits per byte{best}"
    yield "Training loss", f"{summary.loss:.3f} nats per token, at the last step"
    tables = f", and {_count(summary.table_parameters)} more in tables" if summary.table_parameters else ""
    yield "Model", f"{_count(summary.parameters)} parameters{tables}"
    label = "Data"
    for name, use in summary.sources.items():
        source = f" of {name}" if len(summary.sources) > 1 else ""
        yield label, f"{_count(use['tokens'])} tokens{source}, or {use['epochs']:.2f} epochs"
        if count := use.get("too_long"):
            yield "", f"{count:,.0f} conversation{'s' * (count != 1)} left out: longer than --length"
        label = ""
    is_cpu = summary.device == "cpu"
    device = "the CPU" if is_cpu else summary.device
    yield "Speed", f"{summary.tokens_per_s:,.0f} tokens/s on {device}, at {summary.mfu:.1%} of its peak FLOP/s"
    if summary.data_wait >= NOTABLE_WAIT:
        yield "", f"{summary.data_wait:.0%} of the time went to waiting for data"
    yield "Peak memory", f"{summary.peak_memory_gib:.1f} GiB{'' if is_cpu else ' on a device'}"
    yield "Start-up", f"{summary.seconds_to_first_step:,.1f} s to the first step"
    if summary.skipped:
        yield "Skipped", f"{summary.skipped:,} of the steps, whose loss or gradient was not finite"


def _count(number: float) -> str:
    return next(
        (f"{number / size:,.2f}{unit}" for unit, size in (("B", 1e9), ("M", 1e6)) if number >= size), f"{number:,.0f}"
    )
