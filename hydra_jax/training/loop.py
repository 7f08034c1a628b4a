"""A training run from start to finish."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hydra_jax import compilation
from hydra_jax.config import Config
from hydra_jax.data import dataset, progress
from hydra_jax.data.batches import ReadAhead, read_ahead
from hydra_jax.htm.branch import Codes
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.mesh import devices
from hydra_jax.mesh.hosts import Hosts
from hydra_jax.mesh.sharding import Placement
from hydra_jax.model import Weights
from hydra_jax.model.language_model import assemble, outline
from hydra_jax.model.size import parameter_count
from hydra_jax.training import checkpoint_folder, checkpoints, ending, lockstep, run_folder, start, synthetic, trackers
from hydra_jax.training.cache_sync import CacheSync
from hydra_jax.training.checkpoint_folder import Tally
from hydra_jax.training.display import Display
from hydra_jax.training.feed import Fed, feed
from hydra_jax.training.interrupts import Abandoned, Interrupts
from hydra_jax.training.metrics import Listener, MetricsFile, Summary, figures
from hydra_jax.training.monitor import Launched, Monitor, diverged, validation_line
from hydra_jax.training.optimizer import schedule
from hydra_jax.training.plot import Curves, loss_plot
from hydra_jax.training.profiling import Profiler
from hydra_jax.training.start import Run
from hydra_jax.training.step import lower_step
from pallas_kernels.backends import default_device

SAMPLE_TOKENS = 64
SAMPLE_TEMPERATURE = 0.8


class _Job(NamedTuple):
    """What one start of a run has to work with."""

    placement: Placement
    hosts: Hosts
    display: Display
    caches: CacheSync
    began: float
    on_metrics: Listener | None


def train(config: Config, began: float, on_metrics: Listener | None = None) -> Summary:
    """Runs or resumes `config`. The time to the first step counts from `began`, a `time.perf_counter` reading."""
    trackers.check(config.tensorboard, config.wandb)
    compilation.enable_cache()
    folder = run_folder.path_of(config)
    with contextlib.ExitStack() as stack:
        placement = stack.enter_context(devices.using(config, Display().note))
        hosts = stack.enter_context(Hosts())
        display = Display(quiet=not hosts.is_first)
        display.note(f"preset {config.preset} on {config.data}, into {folder}")
        display.note(f"{_describe(placement, hosts)}, computing in {config.dtype}")
        if hosts.is_first:
            stack.enter_context(run_folder.claim(folder))
        caches = stack.enter_context(CacheSync(config.sync_cache, pushes=hosts.is_first))
        if caches.destination is not None:
            display.note(f"caches: shared through {caches.destination}")
        if not start.may_use_compile_cache(hosts, display):
            stack.enter_context(compilation.without_cache())
        run = start.open_run(config, folder, placement, hosts, display, stack)
        return _finish(run, _Job(placement, hosts, display, caches, began, on_metrics))


def _describe(placement: Placement, hosts: Hosts) -> str:
    kind = default_device().device_kind
    if placement.mesh is None:
        return f"device: {kind}"
    data, fsdp = placement.shape
    return f"mesh: {placement.devices} x {kind} on {hosts.count} host(s), as data {data} x fsdp {fsdp}"


def _finish(run: Run, job: _Job) -> Summary:
    config, steps = run.record.config, run.record.steps
    parameters = parameter_count(config.model, config.branch)
    job.display.note(f"{parameters:,} parameters; {steps:,} steps of {config.batch} x {config.length} tokens")
    metrics = MetricsFile(run.folder / run_folder.METRICS if job.hosts.is_first else None, run.done)
    if job.hosts.is_first and job.on_metrics is not None:
        metrics.listeners.append(job.on_metrics)
    job.hosts.meet()
    if run.done < steps:
        model = _run_steps(run, job, metrics)
    else:
        job.display.note("This run has finished. A larger --steps extends it, and another --out starts a new one.")
        model = checkpoints.load_model(run.folder, steps, config, job.placement)
        if not job.hosts.from_first(lambda: ending.is_validated(run)):
            metrics.append(validation_line(steps, ending.validator(run, job.placement)(*model)))
    job.hosts.meet()  # A signal during the last save has reached only its own host.
    weights, codes = job.placement.local(model)

    def summarise() -> dict[str, object]:
        ending.check_sound(run)
        summary = dataclasses.asdict(_summary(run, parameters, _sample(run, weights, codes), curves := Curves(steps)))
        plot = loss_plot(curves, summary["val_bpb"], run.folder.resolve().name)
        run_folder.write_file(run.folder / run_folder.PLOT, plot)
        run_folder.write_json(run.folder / run_folder.SUMMARY, summary)
        return summary

    return Summary(**job.hosts.from_first(summarise))


def _sample(run: Run, weights: Weights, codes: Codes | None) -> str:
    config = run.record.config
    graph, _ = outline(config.model, config.branch, dtype=config.dtype, backend=config.backend)
    model = TrainedModel(assemble(graph, weights, codes), run.tokenizer, config.length)
    return model.generate([""], SAMPLE_TOKENS, SAMPLE_TEMPERATURE, seed=config.seed)[0]


def _summary(run: Run, parameters: int, sample: str, curves: Curves) -> Summary:
    folder, steps = run.folder, run.record.steps
    return Summary(
        out=str(folder),
        device=default_device().device_kind,
        backend=next(iter(start.backends(run.record.config).values())).name,
        parameters=parameters,
        steps=steps,
        skipped=checkpoint_folder.read_tally(folder, steps).skipped,
        best_step=checkpoint_folder.best_step(folder),
        sources=progress(checkpoints.load_position(folder, steps)),
        sample=sample,
        **figures(folder / run_folder.METRICS, curves.add),
    )


def _open_batches(run: Run, job: _Job) -> ReadAhead:
    config, host = run.record.config, (job.hosts.index, job.hosts.count)
    shape = {"rows": config.batch, "length": config.length, "steps": run.record.steps}
    return read_ahead(
        dataset(run.corpus, run.tokenizer, **shape, seed=config.seed, host=host),
        checkpoints.load_position(run.folder, run.done) if run.done else None,
        lambda batch: jax.tree.map(job.placement.put_rows, batch),
        burst=1 if config.no_htm else config.htm.steps_ahead(config.batch // job.placement.devices),
    )


def _trackers(run: Run) -> trackers.Trackers:
    config = run.record.config
    settings = dataclasses.asdict(config)
    return trackers.Trackers(run.folder, settings, tensorboard=config.tensorboard, wandb=config.wandb, done=run.done)


def _run_steps(run: Run, job: _Job, metrics: MetricsFile) -> tuple[Weights, Codes | None]:
    """Trains from the newest checkpoint, if there is one, to the last step."""
    config, steps, bos = run.record.config, run.record.steps, run.tokenizer.bos_id
    placement, hosts, display = job.placement, job.hosts, job.display
    validate = ending.validator(run, placement)
    interrupts = Interrupts()
    stops = lockstep.Stops(interrupts, hosts)
    metrics.guard = stops.deferring

    with contextlib.ExitStack() as stack:
        batches = lockstep.shared_batches(stack.enter_context(_open_batches(run, job)), interrupts, hosts)
        hosts.meet()
        starting = start.starting_state(run, placement)
        display.note("compiling the training step")
        compiling = devices.in_thread("compile", lower_step(config, bos, placement))
        if placement.devices > 1:  # A GPU that loads a program while another waits for it in a collective can hang.
            hosts.wait_for(compiling)
        hosts.wait_for(starting)
        state, memory = starting.result()
        del starting  # It too would keep the first pooler.
        memory = memory or start.new_memory(run, placement)
        fingerprints = None if run.retina is None else placement.put(run.retina.fingerprints)
        hosts.meet()
        # A made-up batch compiles the recall too, before the clock starts.
        made_up = [(synthetic.batch(config, bos, placement), {}, 0.0)]
        jax.block_until_ready(list(feed(made_up, config, memory, fingerprints, steps=range(1, 2), bos=bos)))
        train_step = compiling.result()
        todo = range(run.done + 1, steps + 1)
        inputs = feed(batches, config, memory, fingerprints, steps=todo, bos=bos)
        del memory  # Or the first pooler would stay on the device for the whole run.
        if hosts.is_first:
            metrics.listeners.insert(0, stack.enter_context(_trackers(run)).log)
        tally = checkpoint_folder.read_tally(run.folder, run.done) if run.done else Tally()
        monitor = Monitor(run.record, metrics, display, job.began, tally, placement.devices)
        done = saved = run.done

        # Until here a signal loses nothing, so it acts at once. From here it waits for the saver to close.
        stack.enter_context(interrupts.deferred())
        saver = stack.enter_context(checkpoints.Saver(run.folder, run.record, hosts))
        profile: Path | None = run.folder / run_folder.PROFILE if hosts.is_first else None
        profiler = stack.enter_context(Profiler(config, profile, todo, monitor, display))
        stack.enter_context(display.progress(run.done, steps))

        def save(fed: Fed) -> None:
            nonlocal saved
            metrics.sync()
            hosts.meet()
            if not _is_finite(state.weights):  # A finite gradient can still overflow a weight, at an absurd rate.
                raise diverged(done, "the weights are not finite", done)
            saver.save(done, state, fed.memory, fed.position, monitor.tally)
            saved = done

        try:
            for step, fed in enumerate(inputs, todo.start):
                with stops.deferring():
                    profiler.before(step)
                rate = schedule(config.optimizer, step, steps)
                codes = None if fed.memory is None else fed.memory.codes
                state, measured = train_step(state, fed.batch, fed.recalled, np.float32(rate))
                done, last = step, fed
                monitor.add(Launched(step, {**measured._asdict(), "column_usage": fed.column_usage}, rate, fed.wait))
                if step == todo.start:
                    job.caches.push_soon()

                validates = step % config.val_every == 0 or step == steps
                saves = step % config.checkpoint_every == 0 or step == steps
                if validates or saves:
                    monitor.wait()
                    # Validation goes first, so a checkpoint's step always has all its lines.
                    if validates:
                        hosts.meet()
                        with stops.deferring():
                            monitor.validated(step, validate(state.weights, codes))
                        stops.check()
                    # Copies of weights that keep failing must not push out the checkpoints before them.
                    if saves and (step == steps or monitor.tally.skipped_in_a_row < config.checkpoint_every):
                        save(fed)
                    monitor.start_clock()
                saver.check()
                stops.check()
        except (Exception, Abandoned) as error:  # A signal or an error costs none of the steps so far.
            if saver.has_failed or not stops.can_save_after(error, state):
                raise
            if done:
                display.note(f"Stopping. Saving step {done:,}, from which the same command resumes.")
            monitor.wait()
            if saved < done:
                save(last)
        saver.finish()
        if stops.error is not None:
            raise stops.error
    return state.weights, codes


@jax.jit
def _is_finite(weights: Weights) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)]).all()
