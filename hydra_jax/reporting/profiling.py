"""A profile of a window of steps."""

import contextlib
from pathlib import Path

import jax

from hydra_jax.base.paths import plain_path
from hydra_jax.config import Config
from hydra_jax.reporting.display import Display
from hydra_jax.reporting.monitor import Monitor


class Profiler(contextlib.ExitStack):
    """Traces the steps that the config names, given a folder. Leaving it ends a trace that the run did not outlast."""

    def __init__(self, config: Config, folder: Path | None, todo: range, monitor: Monitor, display: Display) -> None:
        super().__init__()
        first = None if folder is None else config.profile_from
        self._window = range(0) if first is None else range(first, first + config.profile_steps)
        self._folder, self._monitor, self._display = folder, monitor, display
        self._is_tracing = False
        if self._window and self._window.start not in todo and todo.start not in self._window:
            display.note(f"no profile: --profile-from is {first:,}, and the steps left are {todo[0]:,} to {todo[-1]:,}")

    def before(self, step: int) -> None:
        """Starts or ends the trace with the device idle, so that it holds whole steps."""
        if self._folder is None or (step in self._window) == self._is_tracing:
            return
        self._monitor.wait()
        self._is_tracing = not self._is_tracing
        if self._is_tracing:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Tracing every Python call would slow the host enough to stall a GPU.
            self.callback(self._display.note, f"The profile from step {step:,} on is in {self._folder}.")
            folder = self.enter_context(plain_path(self._folder))
            self.enter_context(jax.profiler.trace(str(folder), create_perfetto_trace=True, profiler_options=options))
        else:
            self.close()
        self._monitor.start_clock()
