"""The training loop."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from hydra_jax.base.errors import HydraError
from hydra_jax.config import Config, own
from hydra_jax.htm import HtmState
from hydra_jax.htm.switch import codes_of
from hydra_jax.inference.evaluation import Evaluation
from hydra_jax.model import Weights
from hydra_jax.reporting.metrics import Summary
from hydra_jax.reporting.monitor import Launched, Monitor, diverged
from hydra_jax.reporting.profiling import Profiler
from hydra_jax.reporting.trackers import Trackers
from hydra_jax.runtime.devices import in_thread
from hydra_jax.runtime.interrupts import Abandoned, Interrupts
from hydra_jax.storage import checkpoint_folder, checkpoints, run_folder, run_settings
from hydra_jax.storage.metrics_file import Listener
from hydra_jax.training import ending, feed, own_step, start, stopping
from hydra_jax.training.feed import StepInputs
from hydra_jax.training.job import Job, open_job
from hydra_jax.training.optimizer import schedule
from hydra_jax.training.step import TrainState, lower_step
from hydra_jax.training.validation import validator


def train(config: Config, began: float | None = None, on_metrics: Listener | None = None) -> Summary:
    """Runs or resumes `config`. The time to the first step counts from `began`, a `time.perf_counter` reading."""
    with open_job(config, began, on_metrics) as job:
        announce(job)
        if job.run.done >= job.run.record.steps:
            return ending.summarise(job, *ending.reopen(job))
        with Trainer(job).started() as trainer:
            trainer.run()
        return ending.summarise(job, trainer.state.weights, codes_of(trainer.memory))


def announce(job: Job) -> None:
    """Writes the run's settings as a config file, and names the parts that are the user's own."""
    config = job.run.config
    if job.hosts.is_first:
        run_settings.write(job.run.folder, config)
    effects = {
        "optimizer": ", as it is: HYDRA's rates, schedule and clipping do not apply",
        "dataset": f"; the tokenizer and the validation text still come from {config.data}",
    }
    for argument, name in own.names(config).items():
        if name is not None:
            job.display.note(f"your own {argument}: {name}{effects.get(argument, '')}")


class Trainer:
    """Takes a run on from its newest checkpoint. Use it inside `started()`, with the same calls on every host."""

    state: TrainState  # The next step takes over its memory.
    done: int  # The steps that `state` has taken.
    inputs: StepInputs  # Those of the last step.
    memory: HtmState | None  # The pooler after that step.
    _step: jax.stages.Compiled

    def __init__(self, job: Job) -> None:
        self.job, self.config, self.steps = job, job.run.config, job.run.record.steps
        self.done = self._saved = job.run.done
        self._validate = validator(job.run, job.placement)
        self._validated: int | None = None
        self._interrupts = Interrupts()
        self._stops = stopping.Stops(self._interrupts, job.hosts)

    def run(self) -> None:
        """Trains to the last step."""
        for inputs in self.batches():
            launched = self.step(inputs)
            self.record(launched)
            self.after_step()

    def after_step(self) -> None:
        """Validates and saves, if due. Validation comes first, so a checkpoint's step has all its metrics."""
        is_last = self.done == self.steps
        if (self.done % self.config.val_every == 0 or is_last) and self._validated != self.done:
            self.validate()
        if self.done % self.config.checkpoint_every == 0 or is_last:
            self.save()

    def batches(self) -> Iterator[StepInputs]:
        """The inputs of each step that is left. Between two, all hosts stop if any has had a signal or an error."""
        if self.done == 0 and self.job.run.is_fine_tuning and self._validated != 0:
            self.validate()
        for inputs in self._feed:
            with self._stops.deferring():
                self._profiler.before(self.done + 1)
            yield inputs
            self._saver.check()
            self._stops.check()

    def step(self, inputs: StepInputs) -> Launched:
        """Gives the device one step, and does not wait for it."""
        rate = schedule(self.config.optimizer, self.done + 1, self.steps)
        self.state, metrics = self._step(self.state, inputs.batch, inputs.recalled, np.float32(rate))
        self.done, self.inputs, self.memory = self.done + 1, inputs, inputs.memory
        return Launched(self.done, metrics | inputs.metrics, rate, *inputs.wait)

    def record(self, launched: Launched) -> None:
        """Checks and logs the step before this one, while this one runs."""
        self._monitor.add(launched)
        if launched.step == self.job.run.done + 1:
            self.job.caches.push_soon()

    def replace_weights(self, weights: Weights) -> None:
        """Between steps. A validation that is due is then of the new weights."""
        if self._saved == self.done > self.job.run.done:
            raise HydraError(f"Step {self.done:,} is saved already. Change the weights before you call `save`.")
        self.state, self._validated = self.state._replace(weights=weights), None

    def wait(self) -> None:
        """Checks and logs the step in flight. The time before this call is left out of the next step's speed."""
        self._monitor.wait()
        self._monitor.start_clock()

    def validate(self) -> Evaluation:
        """Scores the validation text, and logs the result."""
        self._monitor.wait()
        self.job.hosts.barrier()
        with self._stops.deferring():
            result = self._validate(self.state.weights, codes_of(self.memory))
            self._monitor.validated(self.done, result)
        self._stops.check()
        self._validated = self.done
        self._monitor.start_clock()
        return result

    def save(self) -> None:
        """Starts a checkpoint, unless it would be one more copy of weights that keep failing."""
        self._monitor.wait()
        is_sound = self._monitor.status.skipped_in_a_row < self.config.checkpoint_every
        if self._saved < self.done and (is_sound or self.done == self.steps):
            self._save()
        self._monitor.start_clock()

    @contextlib.contextmanager
    def started(self) -> Iterator["Trainer"]:
        """Loads and compiles. However the block ends, its steps are saved, if the state is still sound."""
        with contextlib.ExitStack() as stack:
            self._prepare(stack)
            self._open_outputs(stack)
            try:
                yield self
            except (Exception, Abandoned) as error:
                if self._saver.has_failed or not self._stops.can_save_after(error, self.state):
                    raise
                if self.done:
                    self.job.display.note(f"Stopping. Saving step {self.done:,}, from which the same command resumes.")
            self._monitor.wait()
            if self._saved < self.done:
                self._save()
            self._saver.finish()
            if self._stops.error is not None:
                raise self._stops.error

    def _prepare(self, stack: contextlib.ExitStack) -> None:
        """Reads the first batches, loads the state and compiles the step, all at once."""
        run, placement, hosts = self.job.run, self.job.placement, self.job.hosts
        batches = stack.enter_context(feed.open_batches(run, placement, hosts))
        hosts.barrier()
        loading = in_thread("state", lambda: start.starting_state(run, placement))
        self.job.display.note("compiling the training step")
        compiling = in_thread("compile", lower_step(self.config, placement))
        if placement.devices > 1:  # A GPU that loads a program while another waits for it in a collective can hang.
            hosts.wait_for(compiling)
        hosts.wait_for(loading)
        self.state, memory = loading.result()
        if run.source is not None and self.config.own.optimizer is not None:
            self.state = own_step.with_new_optimizer(self.state, self.config)
        fingerprints = placement.put(run.retina.fingerprints if run.retina else None)
        # Not in the loading thread, since Mosaic lowers the pooler's kernel with global state.
        self.memory = memory = memory or start.new_memory(run, placement)
        hosts.barrier()
        feed.warm_up(self.config, memory, fingerprints, placement)
        self._step = compiling.result()
        shared = stopping.shared_batches(batches, self._interrupts, hosts)
        self._feed = feed.feed(shared, self.config, memory, fingerprints, range(self.done + 1, self.steps + 1))
        stack.callback(self._feed.close)  # It holds device arrays, and a user may keep the trainer.

    def _open_outputs(self, stack: contextlib.ExitStack) -> None:
        job, config, folder = self.job, self.config, self.job.run.folder
        job.metrics.guard = self._stops.deferring
        if job.hosts.is_first:
            settings = dataclasses.asdict(config)
            trackers = Trackers(folder, settings, tensorboard=config.tensorboard, wandb=config.wandb, done=self.done)
            job.metrics.listeners.insert(0, stack.enter_context(trackers).log)
        status = checkpoint_folder.read_status(folder, self.done)
        self._monitor = Monitor(job.run.record, job.metrics, job.display, job.began, status, job.placement.devices)
        # Until here a signal loses nothing, so it acts at once. From here it waits for the saver to close.
        stack.enter_context(self._interrupts.deferred())
        self._saver = stack.enter_context(checkpoints.Saver(folder, job.run.record, job.hosts, job.on_saved))
        profile = folder / run_folder.PROFILE if job.hosts.is_first else None
        todo = range(self.done + 1, self.steps + 1)
        self._profiler = stack.enter_context(Profiler(config, profile, todo, self._monitor, job.display))
        stack.enter_context(job.display.progress(self.done, self.steps))

    def _save(self) -> None:
        self.job.metrics.sync()
        self.job.hosts.barrier()
        if not _is_finite(self.state.weights):  # A finite gradient can still overflow a weight, at an absurd rate.
            raise diverged(self.done, "the weights are not finite", self.done)
        arrays = self.state.parts() | checkpoints.memory_items(self.memory)
        self._saver.save(self.done, arrays, self.inputs.position, self._monitor.status)
        self._saved = self.done


@jax.jit
def _is_finite(weights: Weights) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(weights)]).all()
