"""The end of a run: whether it is sound, and its summary."""

import dataclasses
import math

from hydra_jax.base import atomic
from hydra_jax.base.errors import HydraError
from hydra_jax.data import progress
from hydra_jax.data.chat import encode_prompt, reply_ends
from hydra_jax.data.documents import Transcript
from hydra_jax.htm.branch import Codes
from hydra_jax.inference.sampling import Sampler
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import Weights
from hydra_jax.model.abstract import abstract_model, assemble
from hydra_jax.model.size import parameter_count, table_parameters
from hydra_jax.reporting.metrics import Summary, figures
from hydra_jax.reporting.monitor import diverged, validation_line
from hydra_jax.reporting.plot import Curves, loss_plot
from hydra_jax.storage import checkpoint_folder, checkpoints, run_folder
from hydra_jax.storage.metrics_file import last_line
from hydra_jax.training.job import Job
from hydra_jax.training.start import Run, backends
from hydra_jax.training.validation import validator
from pallas_kernels.backends import default_device

SAMPLE_TOKENS = 64
SAMPLE_TEMPERATURE = 0.8


def reopen(job: Job) -> tuple[Weights, Codes | None]:
    """The model of a run that has no steps left, validated if it was not yet."""
    run = job.run
    job.display.note("This run has finished. A larger --steps extends it, and another --out starts a new one.")
    model = checkpoints.load_model(run.folder, run.done, run.config, job.placement)
    if not job.hosts.from_first(lambda: _is_validated(run)):
        job.metrics.append(validation_line(run.done, validator(run, job.placement)(*model)))
    return model


def summarise(job: Job, weights: Weights, codes: Codes | None) -> Summary:
    """Writes the plot and the summary of a finished run. Every host must call it."""
    job.hosts.barrier()  # A signal during the last save has reached only its own host.
    model = job.placement.local((weights, codes))
    return Summary(**job.hosts.from_first(lambda: _write_summary(job.run, *model)))


def model_of(run: Run, weights: Weights, codes: Codes | None) -> TrainedModel:
    config = run.config
    module = assemble(abstract_model(config, config.dtype, config.backend).graph, weights, codes)
    return TrainedModel(module, run.tokenizer, config.length)


def _write_summary(run: Run, weights: Weights, codes: Codes | None) -> dict[str, object]:
    _check_sound(run)
    config, folder, steps, curves = run.config, run.folder, run.record.steps, Curves(run.record.steps)
    prompt, sample = _sample(run, model_of(run, weights, codes))
    summary = Summary(
        out=str(folder),
        device=default_device().device_kind,
        backend=next((choice.name for choice in backends(config).values()), "xla"),
        parameters=parameter_count(config),
        table_parameters=table_parameters(config),
        steps=steps,
        skipped=checkpoint_folder.read_status(folder, steps).skipped,
        best_step=checkpoint_folder.best_step(folder),
        sources=progress(checkpoints.load_position(folder, steps)),
        sample=sample,
        sample_prompt=prompt,
        **figures(folder / run_folder.METRICS, curves.add),
    )
    atomic.write(folder / run_folder.PLOT, loss_plot(curves, summary.val_bpb, folder.resolve().name))
    run_folder.write_json(folder / run_folder.SUMMARY, dataclasses.asdict(summary))
    return dataclasses.asdict(summary)


def _sample(run: Run, model: TrainedModel) -> tuple[str | None, str]:
    """The shortest validation conversation's last prompt and a reply, after fine-tuning. Otherwise None and a text."""
    tokenizer, seed = run.tokenizer, run.config.seed
    held_out = run.corpus.validation(run.config.val_bytes) if run.is_fine_tuning else []
    if not (talks := [text for text in held_out if isinstance(text, Transcript)]):
        return None, model.generate([""], SAMPLE_TOKENS, SAMPLE_TEMPERATURE, seed=seed)[0]
    asked = min(talks, key=len).conversation
    while asked[-1].role == "assistant":
        asked = asked[:-1]
    sampler = Sampler.checked(tokenizer.vocab_size, SAMPLE_TEMPERATURE, None, 1.0, seed)
    ids = [tokenizer.bos_id, *encode_prompt(tokenizer, asked)]  # `model.chat` would compile more programs.
    return asked[-1].content, model.texts_after([ids], SAMPLE_TOKENS, sampler, (), reply_ends(tokenizer))[0]


def _is_validated(run: Run) -> bool:
    """Whether the last step has its validation. An error in that one leaves the step saved without it."""
    line = last_line(run.folder / run_folder.METRICS)
    return "val_bpb" in line and line["step"] == run.record.steps


def _check_sound(run: Run) -> None:
    """Refuses to call a run a success if its last step was skipped, or its last validation is not finite."""
    steps, bpb = run.record.steps, last_line(run.folder / run_folder.METRICS).get("val_bpb", math.nan)
    streak = checkpoint_folder.read_status(run.folder, steps).skipped_in_a_row
    if not math.isfinite(bpb):
        raise diverged(steps, "the last validation's loss is not finite", steps - streak)
    if streak:
        raise HydraError(
            f"The loss or the gradient was not finite from step {steps - streak + 1} to the end, so training may have "
            f"diverged. The weights from before are saved as step {steps}, and validate at {bpb:.4f} bits per byte. "
            "Go on with a larger --steps, or start a new run with a lower --optimizer.learning-rate."
        )
