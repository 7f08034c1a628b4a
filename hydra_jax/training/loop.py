"""A training run from start to finish."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from hydra_jax import compilation
from hydra_jax.config import Config, differences
from hydra_jax.data import Batches, Corpus, DataError, Tokenizer, make_tokenizer, open_corpus, progress
from hydra_jax.errors import HydraError
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import Weights
from hydra_jax.model.language_model import outline, scan_layout
from hydra_jax.training import budget, checkpoints, hardware, run_folder
from hydra_jax.training.display import Display
from hydra_jax.training.metrics import MetricsFile, Summary, figures
from hydra_jax.training.monitor import Launched, Monitor
from hydra_jax.training.optimizer import schedule
from hydra_jax.training.plot import loss_plot
from hydra_jax.training.run_folder import Record
from hydra_jax.training.step import compile_step, initial_state, state_shapes
from pallas_kernels.mamba3 import choose_backend

SAMPLE_TOKENS = 64
SAMPLE_TEMPERATURE = 0.8


class _Run(NamedTuple):
    folder: Path
    record: Record
    corpus: Corpus
    tokenizer: Tokenizer
    done: int

    def model(self, weights: Weights) -> TrainedModel:
        config = self.record.config
        graph, _ = outline(config.model, dtype=config.dtype, backend=config.backend)
        return TrainedModel(nnx.merge(graph, weights), self.tokenizer, config.length)


def train(config: Config, began: float) -> Summary:
    """Runs or resumes `config`. The time to the first step counts from `began`, a `time.perf_counter` reading."""
    compilation.enable_cache()
    display, folder = Display(), run_folder.path_of(config)
    device = jax.local_devices()[0].device_kind
    backend = choose_backend(config.backend, scan_layout(config.model), config.dtype)
    display.note(f"preset {config.preset} on {config.data}, into {folder}")
    display.note(f"device: {device} (1 of {jax.local_device_count()}), computing in {config.dtype}")
    display.note(f"scan backend: {backend.name} ({backend.reason})")

    with run_folder.claim(folder):
        done = checkpoints.newest_step(folder)
        run = _begin(config, folder, display) if done is None else _resume(config, folder, done, display)
        config, steps = run.record.config, run.record.steps
        parameters = hardware.parameter_count(config.model)
        display.note(f"{parameters:,} parameters; {steps:,} steps of {config.batch} x {config.length} tokens")

        metrics = MetricsFile(folder / run_folder.METRICS, run.done)
        if run.done < steps:
            weights = _run_steps(run, metrics, display, began)
        else:
            display.note("This run has finished. A larger --steps extends it, and another --out starts a new one.")
            weights = checkpoints.load_weights(folder, steps, outline(config.model)[1])

        measured = figures(metrics.lines)
        run_folder.write_file(folder / run_folder.PLOT, loss_plot(metrics.lines, folder.resolve().name))
        sample = run.model(weights).generate([""], SAMPLE_TOKENS, SAMPLE_TEMPERATURE, seed=config.seed)[0]
        summary = Summary(
            out=str(folder),
            device=device,
            backend=backend.name,
            parameters=parameters,
            steps=steps,
            sample=sample,
            **measured,
        )
        run_folder.write_json(folder / run_folder.SUMMARY, dataclasses.asdict(summary))
        return summary


def _begin(config: Config, folder: Path, display: Display) -> _Run:
    corpus = open_corpus(config)
    display.note("\n".join(corpus.describe()))
    display.note(f"tokenizer: {config.tokenizer or f'learning {config.model.vocab_size:,} ids from the data'}")
    tokenizer = make_tokenizer(corpus, config.model.vocab_size)
    config = _with_vocabulary(config, tokenizer)
    record = Record(config, budget.steps_for(config, tokenizer.bos_id), corpus.identity)
    run_folder.write_json(folder / run_folder.RECORD, record.to_json())
    tokenizer.save(folder / run_folder.TOKENIZER)
    return _Run(folder, record, corpus, tokenizer, 0)


def _resume(config: Config, folder: Path, done: int, display: Display) -> _Run:
    checkpoints.load_record(folder, done)  # Refuses a newer format.
    stored = run_folder.read_record(folder)
    tokenizer = Tokenizer.load(folder / run_folder.TOKENIZER)
    config = _with_vocabulary(config, tokenizer)
    run_folder.check_resumable(stored.config, config, folder)
    corpus = open_corpus(config, stored.data)
    display.note("\n".join([*corpus.describe(), f"resuming after step {done:,}"]))

    steps = stored.steps
    if run_folder.BUDGET.intersection(differences(stored.config, config)):
        steps = budget.steps_for(config, tokenizer.bos_id)
        if steps <= done and steps != stored.steps:
            raise HydraError(
                f"The run in {folder} is at step {done:,}, so it cannot be given a budget of {steps:,} steps. "
                "Give a larger one, or another --out."
            )
        display.note(f"the budget was {stored.steps:,} steps; the schedule now spans {steps:,}")
    record = Record(config, steps, corpus.identity)
    run_folder.write_json(folder / run_folder.RECORD, record.to_json())
    return _Run(folder, record, corpus, tokenizer, done)


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    if config.tokenizer is None:
        return config
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size))


def _run_steps(run: _Run, metrics: MetricsFile, display: Display, began: float) -> Weights:
    """Trains from the newest checkpoint, if there is one, to the last step."""
    config, steps = run.record.config, run.record.steps
    validation = run.corpus.validation(config.val_bytes)
    if run.done:
        state, position = checkpoints.load_state(run.folder, run.done, state_shapes(config))
    else:
        state, position = initial_state(config), None

    with (
        Batches(
            run.corpus,
            run.tokenizer,
            rows=config.batch,
            length=config.length,
            steps=steps,
            seed=config.seed,
            position=position,
        ) as batches,
        checkpoints.saver(run.folder, run.record) as save,
    ):
        display.note("compiling the training step")
        train_step = compile_step(config, run.tokenizer.bos_id)
        monitor, saved = Monitor(run.record, metrics, display, began), run.done

        with display.progress(run.done, steps):
            for step in range(run.done + 1, steps + 1):
                try:
                    batch = next(batches)
                except DataError:  # An outage or a bad file costs none of the steps so far.
                    monitor.wait()
                    if position is not None and saved < step - 1:
                        save(step - 1, state, position)
                    raise
                rate, position = schedule(config.optimizer, step, steps), batch.position
                state, step_metrics = train_step(state, batch.tokens, np.float32(rate))
                monitor.add(Launched(step, step_metrics, rate, batch.waited))

                validates = step % config.val_every == 0 or step == steps
                saves = step % config.checkpoint_every == 0 or step == steps
                if validates or saves:
                    monitor.wait()
                    # Validation goes first, so a checkpoint's step always has all its lines.
                    if validates:
                        monitor.validated(step, run.model(state.weights).evaluate(validation, config.val_batch))
                    if saves:
                        save(step, state, position)
                        saved = step
                    monitor.start_clock()

    for name, read in progress(batch.position).items():
        display.note(f"read {read['tokens']:,.0f} tokens of {name} ({read['epochs']:.2f} epochs)")
    return state.weights
