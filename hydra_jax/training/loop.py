"""A training run from start to finish."""

import dataclasses
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from hydra_jax import compilation, htm
from hydra_jax.config import Config, differences
from hydra_jax.data import Batches, Corpus, DataError, Tokenizer, make_tokenizer, open_corpus, progress
from hydra_jax.errors import HydraError
from hydra_jax.htm.branch import Codes
from hydra_jax.htm.pooler import Sdrs
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import Weights
from hydra_jax.model.language_model import assemble, outline, scan_layout
from hydra_jax.training import budget, checkpoints, hardware, run_folder, synthetic
from hydra_jax.training.display import Display
from hydra_jax.training.feed import feed
from hydra_jax.training.metrics import MetricsFile, Summary, figures
from hydra_jax.training.monitor import Launched, Monitor
from hydra_jax.training.optimizer import schedule
from hydra_jax.training.plot import loss_plot
from hydra_jax.training.run_folder import Record
from hydra_jax.training.step import TrainState, compile_step, initial_state
from pallas_kernels.mamba3 import choose_backend

SAMPLE_TOKENS = 64
SAMPLE_TEMPERATURE = 0.8


class _Run(NamedTuple):
    folder: Path
    record: Record
    corpus: Corpus
    tokenizer: Tokenizer
    fingerprints: Sdrs | None
    done: int

    def model(self, weights: Weights, codes: Codes | None) -> TrainedModel:
        config = self.record.config
        graph, _ = outline(config.model, config.branch, dtype=config.dtype, backend=config.backend)
        return TrainedModel(assemble(graph, weights, codes), self.tokenizer, config.length)


def train(config: Config, began: float) -> Summary:
    """Runs or resumes `config`. The time to the first step counts from `began`, a `time.perf_counter` reading."""
    compilation.enable_cache()
    display, folder = Display(), run_folder.path_of(config)
    device = jax.local_devices()[0].device_kind
    backend = choose_backend(config.backend, scan_layout(config.model), config.dtype)
    backends = {"scan": backend, **({} if config.no_htm else htm.backends(config.htm, config.backend))}
    display.note(f"preset {config.preset} on {config.data}, into {folder}")
    display.note(f"device: {device} (1 of {jax.local_device_count()}), computing in {config.dtype}")
    for op, choice in backends.items():
        display.note(f"{op} backend: {choice.name} ({choice.reason})")

    with run_folder.claim(folder):
        done = checkpoints.newest_step(folder)
        run = _begin(config, folder, display) if done is None else _resume(config, folder, done, display)
        config, steps = run.record.config, run.record.steps
        parameters = hardware.parameter_count(config.model, config.branch)
        display.note(f"{parameters:,} parameters; {steps:,} steps of {config.batch} x {config.length} tokens")

        metrics = MetricsFile(folder / run_folder.METRICS, run.done)
        if run.done < steps:
            weights, codes = _run_steps(run, metrics, display, began)
        else:
            display.note("This run has finished. A larger --steps extends it, and another --out starts a new one.")
            weights, codes = checkpoints.load_model(folder, steps, config)

        measured = figures(metrics.lines)
        run_folder.write_file(folder / run_folder.PLOT, loss_plot(metrics.lines, folder.resolve().name))
        sample = run.model(weights, codes).generate([""], SAMPLE_TOKENS, SAMPLE_TEMPERATURE, seed=config.seed)[0]
        summary = Summary(
            out=str(folder),
            device=device,
            backend=backend.name,
            parameters=parameters,
            steps=steps,
            sources=progress(checkpoints.load_position(folder, steps)),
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
    retina = _retina(config, None, corpus, tokenizer, display)
    steps = budget.steps_for(config, tokenizer.bos_id)
    record = Record(config, steps, corpus.identity, None if retina is None else retina.digest)
    run_folder.write_json(folder / run_folder.RECORD, record.to_json())  # First, since it marks the folder as a run.
    tokenizer.save(folder / run_folder.TOKENIZER)
    if retina is not None:
        retina.save(folder / run_folder.RETINA)
    return _Run(folder, record, corpus, tokenizer, _fingerprints(retina), 0)


def _resume(config: Config, folder: Path, done: int, display: Display) -> _Run:
    checkpoints.load_record(folder, done)  # Refuses a newer format.
    stored = run_folder.read_record(folder)
    tokenizer = Tokenizer.load(folder / run_folder.TOKENIZER)
    config = _with_vocabulary(config, tokenizer)
    run_folder.check_resumable(stored.config, config, folder)
    corpus = open_corpus(config, stored.data)
    display.note("\n".join([*corpus.describe(), f"resuming after step {done:,}"]))
    path = folder / run_folder.RETINA
    retina = _retina(config, path if path.exists() else None, corpus, tokenizer, display)
    if retina is not None:
        if retina.digest != stored.retina:  # Another device may round its way to other fingerprints.
            raise HydraError(
                f"{path} is missing, or is not the retina that this run learnt from. Restore the run's own."
            )
        if not path.exists():
            retina.save(path)

    steps = stored.steps
    if run_folder.BUDGET.intersection(differences(stored.config, config)):
        steps = budget.steps_for(config, tokenizer.bos_id)
        if steps <= done and steps != stored.steps:
            raise HydraError(
                f"The run in {folder} is at step {done:,}, so it cannot be given a budget of {steps:,} steps. "
                "Give a larger one, or another --out."
            )
        display.note(f"the budget was {stored.steps:,} steps; the schedule now spans {steps:,}")
    record = Record(config, steps, corpus.identity, stored.retina)
    run_folder.write_json(folder / run_folder.RECORD, record.to_json())
    return _Run(folder, record, corpus, tokenizer, _fingerprints(retina), done)


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    if config.tokenizer is None:
        return config
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size))


def _retina(
    config: Config, path: Path | None, corpus: Corpus, tokenizer: Tokenizer, display: Display
) -> htm.Retina | None:
    if config.no_htm:
        return None
    began = time.perf_counter()
    retina = htm.retina_for(corpus, tokenizer, config.htm.retina, path, vocab_size=config.model.vocab_size)
    display.note(f"retina: {len(retina.fingerprints):,} fingerprints, ready in {time.perf_counter() - began:.1f} s")
    return retina


def _fingerprints(retina: htm.Retina | None) -> Sdrs | None:
    return None if retina is None else jax.device_put(retina.fingerprints)


def _starting_state(run: _Run) -> tuple[TrainState, htm.HtmState | None]:
    config = run.record.config
    if run.done:
        return checkpoints.load_state(run.folder, run.done, config)
    if run.fingerprints is None:
        return initial_state(config), None
    return initial_state(config), htm.initial_state(config.htm, run.fingerprints, config.seed, backend=config.backend)


def _run_steps(run: _Run, metrics: MetricsFile, display: Display, began: float) -> tuple[Weights, Codes | None]:
    """Trains from the newest checkpoint, if there is one, to the last step."""
    config, steps, bos = run.record.config, run.record.steps, run.tokenizer.bos_id
    validation = run.corpus.validation(config.val_bytes)

    with (
        Batches(
            run.corpus,
            run.tokenizer,
            rows=config.batch,
            length=config.length,
            steps=steps,
            seed=config.seed,
            position=checkpoints.load_position(run.folder, run.done) if run.done else None,
            burst=1 if config.no_htm else config.htm.steps_ahead(config.batch),
        ) as batches,
        checkpoints.saver(run.folder, run.record) as save,
    ):
        state, memory = _starting_state(run)
        display.note("compiling the training step")
        train_step = compile_step(config, bos)
        # A made-up batch compiles the recall too, before the clock starts.
        rehearsal = feed([synthetic.batch(config, bos)], config, memory, run.fingerprints, steps=range(1, 2), bos=bos)
        jax.block_until_ready(list(rehearsal))
        inputs = feed(batches, config, memory, run.fingerprints, steps=range(run.done + 1, steps + 1), bos=bos)
        del memory  # Or the first pooler would stay on the device for the whole run.
        monitor, step, saved = Monitor(run.record, metrics, display, began), run.done, run.done

        with display.progress(run.done, steps):
            try:
                for step, fed in enumerate(inputs, run.done + 1):
                    rate = schedule(config.optimizer, step, steps)
                    codes = None if fed.memory is None else fed.memory.codes
                    state, measured = train_step(state, fed.batch.tokens, fed.recalled, np.float32(rate))
                    monitor.add(
                        Launched(step, {**measured._asdict(), "column_usage": fed.column_usage}, rate, fed.wait)
                    )

                    validates = step % config.val_every == 0 or step == steps
                    saves = step % config.checkpoint_every == 0 or step == steps
                    if validates or saves:
                        monitor.wait()
                        # Validation goes first, so a checkpoint's step always has all its lines.
                        if validates:
                            model = run.model(state.weights, codes)
                            monitor.validated(step, model.evaluate(validation, config.val_batch))
                        if saves:
                            save(step, state, fed.memory, fed.batch.position)
                            saved = step
                        monitor.start_clock()
            except DataError:  # An outage or a bad file costs none of the steps so far.
                monitor.wait()
                if saved < step:
                    save(step, state, fed.memory, fed.batch.position)
                if step:
                    display.note(f"The data failed. Saving step {step:,}, from which the same command resumes.")
                raise
    return state.weights, codes
