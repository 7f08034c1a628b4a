"""A training run from start to finish."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hydra_jax import compilation, htm
from hydra_jax.config import Config, differences
from hydra_jax.data import Batches, Corpus, DataError, Tokenizer, make_tokenizer, open_corpus, progress
from hydra_jax.data.position import made_with
from hydra_jax.errors import HydraError
from hydra_jax.htm.branch import Codes
from hydra_jax.htm.pooler import Sdrs
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import Weights
from hydra_jax.model.language_model import assemble, outline, scan_layout
from hydra_jax.training import budget, checkpoint_folder, checkpoints, hardware, run_folder, synthetic
from hydra_jax.training.checkpoint_folder import Tally
from hydra_jax.training.display import Display
from hydra_jax.training.feed import Fed, feed
from hydra_jax.training.interrupts import Abandoned, Interrupts
from hydra_jax.training.metrics import MetricsFile, Summary, figures
from hydra_jax.training.monitor import Launched, Monitor, diverged
from hydra_jax.training.optimizer import schedule
from hydra_jax.training.plot import loss_plot
from hydra_jax.training.profiling import Profiler
from hydra_jax.training.run_folder import Record
from hydra_jax.training.step import TrainState, compile_step, initial_state
from pallas_kernels.backends import Choice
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
    source: tuple[Path, int] | None = None
    """The run and the step whose weights a new run starts from."""

    def model(self, weights: Weights, codes: Codes | None) -> TrainedModel:
        config = self.record.config
        graph, _ = outline(config.model, config.branch, dtype=config.dtype, backend=config.backend)
        return TrainedModel(assemble(graph, weights, codes), self.tokenizer, config.length)


def train(config: Config, began: float) -> Summary:
    """Runs or resumes `config`. The time to the first step counts from `began`, a `time.perf_counter` reading."""
    compilation.enable_cache()
    display, folder = Display(), run_folder.path_of(config)
    device = jax.local_devices()[0].device_kind
    display.note(f"preset {config.preset} on {config.data}, into {folder}")
    display.note(f"device: {device} (1 of {jax.local_device_count()}), computing in {config.dtype}")

    with run_folder.claim(folder):
        done = checkpoint_folder.newest_whole(folder)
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

        if not any("tokens" in line for line in metrics.lines):
            raise HydraError(f"{folder / run_folder.METRICS} is lost, so there is no summary. The weights still load.")
        measured = figures(metrics.lines)
        run_folder.write_file(folder / run_folder.PLOT, loss_plot(metrics.lines, folder.resolve().name))
        sample = run.model(weights, codes).generate([""], SAMPLE_TOKENS, SAMPLE_TEMPERATURE, seed=config.seed)[0]
        summary = Summary(
            out=str(folder),
            device=device,
            backend=_backends(config)["scan"].name,
            parameters=parameters,
            steps=steps,
            skipped=checkpoint_folder.read_tally(folder, steps).skipped,
            best_step=checkpoint_folder.best_step(folder),
            sources=progress(checkpoints.load_position(folder, steps)),
            sample=sample,
            **measured,
        )
        run_folder.write_json(folder / run_folder.SUMMARY, dataclasses.asdict(summary))
        return summary


def _backends(config: Config) -> dict[str, Choice]:
    scan = choose_backend(config.backend, scan_layout(config.model), config.dtype)
    return {"scan": scan, **({} if config.no_htm else htm.backends(config.htm, config.backend))}


def _announce_backends(config: Config, display: Display) -> None:
    for op, choice in _backends(config).items():
        display.note(f"{op} backend: {choice.name} ({choice.reason})")


def _begin(config: Config, folder: Path, display: Display) -> _Run:
    source = None
    if config.init_from is not None:
        source = checkpoint_folder.locate(Path(config.init_from).expanduser(), unneeded=["optimizer"])
        config = run_folder.inherit(checkpoints.load_record(*source).config, config, source[0])
    _announce_backends(config, display)
    corpus = open_corpus(config)
    display.note("\n".join(corpus.describe()))
    if source is None:
        display.note(f"tokenizer: {config.tokenizer or f'learning {config.model.vocab_size:,} ids from the data'}")
        tokenizer = make_tokenizer(corpus, config.model.vocab_size)
        config = _with_vocabulary(config, tokenizer)
        retina = _retina(config, corpus, tokenizer, display)
    else:
        display.note(f"starting from {checkpoint_folder.path_of(*source)}, with its model shape and tokenizer")
        tokenizer = _stored_tokenizer(*source)
        retina = _stored_retina(source[0], checkpoints.load_record(*source), tokenizer)
    steps = budget.steps_for(config, tokenizer.bos_id)
    record = Record(config, steps, corpus.identity, None if retina is None else retina.digest)
    run_folder.write_json(folder / run_folder.RECORD, record.to_json())  # First, since it marks the folder as a run.
    tokenizer.save(folder / run_folder.TOKENIZER)
    if retina is not None:
        retina.save(folder / run_folder.RETINA)
    return _Run(folder, record, corpus, tokenizer, _fingerprints(retina), 0, source)


def _resume(config: Config, folder: Path, done: int, display: Display) -> _Run:
    stored = run_folder.read_record(folder)
    tokenizer = _stored_tokenizer(folder, done)
    config = _with_vocabulary(config, tokenizer)
    if config.init_from is not None and stored.config.init_from is not None:
        config = run_folder.inherit(stored.config, config, folder)
    run_folder.check_resumable(stored.config, config, folder)
    _announce_backends(config, display)
    corpus = open_corpus(config, stored.data)
    display.note("\n".join([*corpus.describe(), f"resuming after step {done:,}"]))
    if not (path := folder / run_folder.RETINA).exists():
        rebuilt = _retina(config, corpus, tokenizer, display)
        if rebuilt is not None and rebuilt.digest == stored.retina:  # Another device may round its way to another.
            rebuilt.save(path)
    retina = _stored_retina(folder, stored, tokenizer)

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
    for moved in checkpoint_folder.set_aside_after(folder, done):
        display.note(f"set aside as {moved}")
    return _Run(folder, record, corpus, tokenizer, _fingerprints(retina), done)


def _stored_tokenizer(folder: Path, step: int) -> Tokenizer:
    path = folder / run_folder.TOKENIZER
    tokenizer = Tokenizer.load(path)
    if not made_with(checkpoints.load_position(folder, step), tokenizer):
        raise HydraError(f"{path} is not the tokenizer that this run learnt from. Restore the run's own.")
    return tokenizer


def _stored_retina(folder: Path, record: Record, tokenizer: Tokenizer) -> htm.Retina | None:
    if record.config.no_htm:
        return None
    path = folder / run_folder.RETINA
    retina = htm.Retina.load(path, tokenizer=tokenizer) if path.exists() else None
    if retina is None or retina.digest != record.retina:
        raise HydraError(f"{path} is missing, or is not the retina that this run learnt from. Restore the run's own.")
    return retina


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    if config.tokenizer is None:
        return config
    return dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=tokenizer.vocab_size))


def _retina(config: Config, corpus: Corpus, tokenizer: Tokenizer, display: Display) -> htm.Retina | None:
    if config.no_htm:
        return None
    began = time.perf_counter()
    retina = htm.retina_for(corpus, tokenizer, config.htm.retina, vocab_size=config.model.vocab_size)
    display.note(f"retina: {len(retina.fingerprints):,} fingerprints, ready in {time.perf_counter() - began:.1f} s")
    return retina


def _fingerprints(retina: htm.Retina | None) -> Sdrs | None:
    return None if retina is None else jax.device_put(retina.fingerprints)


def _starting_state(run: _Run) -> tuple[TrainState, htm.HtmState | None]:
    config = run.record.config
    if run.done:
        return checkpoints.load_state(run.folder, run.done, config)
    if run.source is not None:
        optimizer = initial_state(config).optimizer
        weights, _ = checkpoints.load_model(*run.source, config)
        return TrainState(weights, optimizer), checkpoints.load_memory(*run.source, config)
    if run.fingerprints is None:
        return initial_state(config), None
    return initial_state(config), htm.initial_state(config.htm, run.fingerprints, config.seed, backend=config.backend)


def _run_steps(run: _Run, metrics: MetricsFile, display: Display, began: float) -> tuple[Weights, Codes | None]:
    """Trains from the newest checkpoint, if there is one, to the last step."""
    config, steps, bos = run.record.config, run.record.steps, run.tokenizer.bos_id
    validation = run.corpus.validation(config.val_bytes)
    interrupts = Interrupts()

    with contextlib.ExitStack() as stack:
        batches = Batches(
            run.corpus,
            run.tokenizer,
            rows=config.batch,
            length=config.length,
            steps=steps,
            seed=config.seed,
            position=checkpoints.load_position(run.folder, run.done) if run.done else None,
            burst=1 if config.no_htm else config.htm.steps_ahead(config.batch),
        )
        stack.enter_context(batches)
        state, memory = _starting_state(run)
        display.note("compiling the training step")
        train_step = compile_step(config, bos)
        # A made-up batch compiles the recall too, before the clock starts.
        rehearsal = feed([synthetic.batch(config, bos)], config, memory, run.fingerprints, steps=range(1, 2), bos=bos)
        jax.block_until_ready(list(rehearsal))
        todo = range(run.done + 1, steps + 1)
        inputs = feed(interrupts.abandonable(batches), config, memory, run.fingerprints, steps=todo, bos=bos)
        del memory  # Or the first pooler would stay on the device for the whole run.
        tally = checkpoint_folder.read_tally(run.folder, run.done) if run.done else Tally()
        monitor, step, saved = Monitor(run.record, metrics, display, began, tally), run.done, run.done

        # Until here a signal loses nothing, so it acts at once. From here it waits for the saver to close.
        stack.enter_context(interrupts.deferred())
        saver = stack.enter_context(checkpoints.Saver(run.folder, run.record))
        profiler = stack.enter_context(Profiler(config, run.folder / run_folder.PROFILE, monitor, display))
        stack.enter_context(display.progress(run.done, steps))

        def save(fed: Fed) -> None:
            nonlocal saved
            if not _is_finite(
                state.weights
            ):  # A finite gradient can still overflow a weight, at an absurd learning rate.
                raise diverged(step, "the weights are not finite")
            metrics.sync()
            saver.save(step, state, fed.memory, fed.batch.position, monitor.tally)
            saved = step

        try:
            for step, fed in enumerate(inputs, todo.start):
                profiler.before(step)
                rate = schedule(config.optimizer, step, steps)
                codes = None if fed.memory is None else fed.memory.codes
                state, measured = train_step(state, fed.batch.tokens, fed.recalled, np.float32(rate))
                monitor.add(Launched(step, {**measured._asdict(), "column_usage": fed.column_usage}, rate, fed.wait))

                validates = step % config.val_every == 0 or step == steps
                saves = step % config.checkpoint_every == 0 or step == steps
                if validates or saves:
                    monitor.wait()
                    # Validation goes first, so a checkpoint's step always has all its lines.
                    if validates:
                        monitor.validated(step, run.model(state.weights, codes).evaluate(validation, config.val_batch))
                    if saves:
                        save(fed)
                    monitor.start_clock()
                saver.check()
                if interrupts.received is not None:
                    raise Abandoned
        except (DataError, Abandoned) as error:  # A signal, an outage or a bad file costs none of the steps so far.
            if step:
                cause = "Stopping" if isinstance(error, Abandoned) else "The data failed"
                display.note(f"{cause}. Saving step {step:,}, from which the same command resumes.")
            monitor.wait()
            if saved < step:
                save(fed)
            if isinstance(error, DataError):
                raise
    return state.weights, codes


@jax.jit
def _is_finite(weights: Weights) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)]).all()
