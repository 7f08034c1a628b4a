"""Validating a run, and judging how it ended."""

import dataclasses
import math
from collections.abc import Callable

from hydra_jax.errors import HydraError
from hydra_jax.htm.branch import Codes
from hydra_jax.inference.evaluation import Evaluation
from hydra_jax.mesh.sharding import Placement
from hydra_jax.model import Weights
from hydra_jax.training import checkpoint_folder, run_folder
from hydra_jax.training.metrics import last_line
from hydra_jax.training.monitor import diverged
from hydra_jax.training.start import Run
from hydra_jax.training.validation import validate

MOST_PASSES = 4
"""A validation batch has at most the rows of this many training passes. More would gain no speed, and may not fit."""


def validator(run: Run, placement: Placement) -> Callable[[Weights, Codes | None], Evaluation]:
    """Reads the validation text now, so that a fault in it costs no step."""
    config = run.record.config
    rows = config.batch // placement.devices // config.passes_on(placement.devices)
    config = dataclasses.replace(config, val_batch=min(config.val_batch, MOST_PASSES * rows))
    documents = run.corpus.validation(config.val_bytes)
    return lambda weights, codes: validate(config, weights, codes, run.tokenizer, documents, placement)


def is_validated(run: Run) -> bool:
    """Whether the last step has its validation. An error in that one leaves the step saved without it."""
    line = last_line(run.folder / run_folder.METRICS)
    return "val_bpb" in line and line["step"] == run.record.steps


def check_sound(run: Run) -> None:
    """Refuses to call a run a success if its last step was skipped, or its last validation is not finite."""
    steps, bpb = run.record.steps, last_line(run.folder / run_folder.METRICS).get("val_bpb", math.nan)
    streak = checkpoint_folder.read_tally(run.folder, steps).skipped_in_a_row
    if not math.isfinite(bpb):
        raise diverged(steps, "the last validation's loss is not finite", steps - streak)
    if streak:
        raise HydraError(
            f"The loss or the gradient was not finite from step {steps - streak + 1} to the end, so training may have "
            f"diverged. The weights from before are saved as step {steps}, and validate at {bpb:.4f} bits per byte. "
            "Go on with a larger --steps, or start a new run with a lower --optimizer.learning-rate."
        )
