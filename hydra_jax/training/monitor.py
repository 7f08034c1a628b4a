"""Watches the steps go by without making the device wait."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax

from hydra_jax.errors import HydraError
from hydra_jax.inference.evaluation import Evaluation, perplexity
from hydra_jax.model.size import flops_per_token
from hydra_jax.training import hardware
from hydra_jax.training.checkpoint_folder import Tally
from hydra_jax.training.display import Display
from hydra_jax.training.feed import Wait
from hydra_jax.training.metrics import Line, MetricsFile
from hydra_jax.training.run_folder import Record
from pallas_kernels.backends import default_device


class Launched(NamedTuple):
    """A step that the device has been given, and may still be running."""

    step: int
    metrics: dict[str, jax.Array | None]
    rate: float
    wait: Wait


def diverged(step: int, sign: str, last_update: int) -> HydraError:
    return HydraError(
        f"Training diverged at step {step}: {sign}. Start a new run with a lower --optimizer.learning-rate. If there "
        f"is a checkpoint before step {last_update}, after which the weights fail, --init-from can start from it."
    )


class Monitor:
    """Checks, times and logs steps. It reads each one after the next is launched, so the device always has work."""

    def __init__(
        self, record: Record, file: MetricsFile, display: Display, began: float, tally: Tally, devices: int = 1
    ) -> None:
        self.tally = tally
        self._config, self._last_step = record.config, record.steps
        self._file, self._display = file, display
        self._device = default_device()
        # Simulated devices share their host's cores.
        peak = hardware.peak_flops(self._device) * (jax.process_count() if self._device.platform == "cpu" else devices)
        self._peak_tokens_per_s = peak / flops_per_token(self._config.model, self._config.length)
        self._began: float | None = began
        self._start_up: Line = {}
        self._watcher = ThreadPoolExecutor(1)
        self._running: tuple[Launched, Future[tuple[Line, float]]] | None = None
        self._steps, self._seconds, self._waited = 0, 0.0, 0.0  # Since the last line.
        self.start_clock()

    def start_clock(self) -> None:
        """Leaves the time since the last finished step out of the speed."""
        self._clock = time.perf_counter()

    def add(self, launched: Launched) -> None:
        # A thread notes when the step ends, since this one may then be busy launching the next.
        ended = self._watcher.submit(lambda: (jax.device_get(launched.metrics), time.perf_counter()))
        self.wait()
        self._running = launched, ended

    def wait(self) -> None:
        """Waits for the step in flight. Call this before saving: it updates the tally, and raises on divergence."""
        if self._running is None:
            return
        ((step, _, rate, wait), ended), self._running = self._running, None
        metrics, now = ended.result()
        values = {name: float(value) for name, value in metrics.items() if value is not None}
        loss, grad_norm = values["loss"], values["grad_norm"]
        skips = not math.isfinite(loss + grad_norm)  # As the step itself decided.
        self.tally = Tally(self.tally.skipped + skips, self.tally.skipped_in_a_row + 1 if skips else 0)
        if skips:
            self._display.note(f"step {step}: skipped, since the loss is {loss} and the gradient norm {grad_norm}")
        self._steps += 1
        self._seconds += now - self._clock
        # The device waited only for the part of the reading that outlasted the step before.
        self._waited += max(0.0, min(wait.seconds, wait.ended - self._clock))
        self._clock = now
        if self._began is not None:
            self._start_up, self._began = {"seconds_to_first_step": now - self._began}, None
        if skips or step % self._config.log_every == 0 or step in (1, self._last_step):
            line = {"step": step, "loss": loss, "ppl": perplexity(loss), **values, "skipped": self.tally.skipped}
            self._log(line | {"learning_rate": rate * self._config.optimizer.learning_rate})
        if (streak := self.tally.skipped_in_a_row) >= self._config.max_skips:
            raise diverged(step, f"{streak} steps in a row were skipped (--max-skips)", step - streak)

    def validated(self, step: int, result: Evaluation) -> None:
        self.tally = self.tally._replace(val_bpb=result.bpb)
        line = {"step": step, "val_bpb": result.bpb, "val_loss": result.loss, "val_ppl": result.ppl}
        self._file.append(line)
        self._display.validation(line)

    def _log(self, line: Line) -> None:
        tokens_per_s = self._steps * self._config.tokens_per_step / self._seconds
        line |= {
            "tokens": line["step"] * self._config.tokens_per_step,
            "tokens_per_s": tokens_per_s,
            "mfu": tokens_per_s / self._peak_tokens_per_s,
            "data_wait": self._waited / self._seconds,
            "peak_memory_gib": hardware.peak_memory_gib(self._device),
            **self._start_up,
        }
        self._file.append(line)
        self._display.step(line, (self._last_step - line["step"]) * self._seconds / self._steps)
        self._steps, self._seconds, self._waited, self._start_up = 0, 0.0, 0.0, {}
