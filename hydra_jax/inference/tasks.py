"""Running lm-evaluation-harness's tasks in one call."""

import contextlib
import difflib
import logging
import math
import numbers
import os
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from hydra_jax.base.errors import HydraError
from hydra_jax.base.paths import expand
from hydra_jax.data.chat import markup_of
from hydra_jax.inference import harness, scoring
from hydra_jax.inference.trained_model import TrainedModel

log = logging.getLogger(__name__)

RESAMPLES = 10_000  # For bootstrapped standard errors. The harness's 100,000 are slow in one process.

type Metrics = dict[str, int | float | None]


def evaluate_tasks(
    model: TrainedModel,
    tasks: Sequence[str],
    *,
    include_path: str | Path | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    batch: int = 8,
    apply_chat_template: bool = False,
) -> dict[str, Metrics]:
    """Each task's and each group's metrics, with its numbers of `examples` and `shots`.

    Args:
        tasks: Names of tasks, groups or tags.
        include_path: A folder of your own task definitions.
        limit: Most examples to take from each task.
        num_fewshot: Solved examples before each question, in place of the task's own number.
        batch: Rows at a time.
        apply_chat_template: Puts each question as a user's message, and solved examples as earlier turns.
    """
    scoring.check_batch(batch)
    if apply_chat_template:
        markup_of(model.require_tokenizer())
    suite = Suite(tasks, include_path=include_path, limit=limit, num_fewshot=num_fewshot, shows_bars=True)
    return suite.evaluate(model, batch, apply_chat_template=apply_chat_template)


class Suite:
    """Tasks with their data loaded, to run on any number of models. The arguments are those of `evaluate_tasks`.

    The harness's progress bars show only with `shows_bars`, since they would litter a run's log.
    """

    def __init__(
        self,
        tasks: Sequence[str],
        *,
        include_path: str | Path | None = None,
        limit: int | None = None,
        num_fewshot: int | None = None,
        shows_bars: bool = False,
    ) -> None:
        if isinstance(tasks, str) or not tasks:
            raise HydraError(f"tasks must be a list of one or more names, not {tasks!r}.")
        for name, value, least in (("limit", limit, 1), ("num_fewshot", num_fewshot, 0)):
            if value is not None and (not isinstance(value, numbers.Integral) or value < least):
                raise HydraError(f"{name} must be an integer, {least} or more, not {value!r}.")
        self._tasks, self._limit, self._shots = list(tasks), limit, num_fewshot
        self._bars = contextlib.nullcontext if shows_bars else _no_bars
        self._manager = _task_manager(tasks, include_path)
        with self._running():
            loaded = _load_guarded(self._manager.load, self._tasks)
        self._manager.load = lambda _: loaded

    def evaluate(self, model: TrainedModel, batch: int = 8, *, apply_chat_template: bool = False) -> dict[str, Metrics]:
        import lm_eval  # Imported after `harness`, whose error says how to install a missing lm_eval.

        wrapped = harness.HarnessModel(model, batch)
        with self._running():
            report = lm_eval.simple_evaluate(
                wrapped,
                tasks=self._tasks,
                task_manager=self._manager,
                limit=self._limit,
                num_fewshot=self._shots,
                apply_chat_template=apply_chat_template,
                bootstrap_iters=RESAMPLES,
                log_samples=False,
            )
        return {name: _metrics(name, fields, report["n-shot"].get(name)) for name, fields in report["results"].items()}

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Explains the harness's errors, and puts back the global generators that it seeds."""
        states = random.getstate(), np.random.get_state()
        try:
            # The harness would bootstrap in forked processes, which can deadlock beside JAX's threads.
            with (
                mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),
                np.errstate(over="ignore", invalid="ignore"),
                self._bars(),
            ):
                yield
        except Exception as error:
            # A bad task can raise any type of error, so only an error from inside `harness` is treated as our own.
            if any(frame.f_globals is vars(harness) for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise
            raise HydraError(
                f"The harness cannot run {', '.join(self._tasks)}. Check the task's definition, and that its data is "
                f"in reach. {type(error).__name__}: {error}"
            ) from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@contextlib.contextmanager
def _no_bars() -> Iterator[None]:
    """The harness has no setting for its bars, nor for the title that it prints above one."""
    from tqdm import tqdm

    def disabled(*arguments: Any, begin: Callable[..., None] = tqdm.__init__, **options: Any) -> None:
        begin(*arguments, **options | {"disable": True})

    with mock.patch.object(tqdm, "__init__", disabled), mock.patch("lm_eval.api.metrics.print", create=True):
        yield


class _Aggregation:
    """A task's aggregation that gives infinity where it would raise OverflowError, which ends the whole evaluation.

    It equals the function that it wraps, because the harness chooses a standard error by comparing functions.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.__name__ = getattr(function, "__name__", "")

    def __call__(self, items: Any) -> Any:
        try:
            value = self._function(items)
        except OverflowError:
            value = math.inf
        # A standard error squares the value, and Python's own float would raise there.
        return np.float64(value) if isinstance(value, float) else value

    def __eq__(self, other: object) -> bool:
        return self._function == other

    def __hash__(self) -> int:
        return hash(self._function)


def _load_guarded(load: Callable[[Any], Any], names: Any) -> Any:
    """A task manager's `load`, whose tasks use `_Aggregation`."""
    loaded = load(names)
    for task in loaded["tasks"].values():
        task.aggregation = lambda own=task.aggregation: {name: _Aggregation(f) for name, f in own().items()}
    return loaded


def _task_manager(tasks: Sequence[str], include_path: str | Path | None) -> Any:
    """A task manager that knows all the names."""
    from lm_eval.tasks import TaskManager

    folder = None if include_path is None else expand(include_path)
    if folder is not None and not folder.is_dir():
        raise HydraError(f"{folder} is not a folder. Give the one that holds your tasks' .yaml files.")
    own = TaskManager(include_path=folder, include_defaults=False)
    if set(tasks) <= set(own.all_subtasks):
        return own  # Indexing the thousands of built-in tasks takes a quarter of a minute.
    manager = TaskManager(include_path=folder)
    for name in tasks:
        if name not in manager.all_tasks:
            close = difflib.get_close_matches(name, manager.all_tasks)
            advice = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists the built-in ones."
            if folder is not None:
                advice += f" The valid .yaml files in {folder} define: {', '.join(own.all_tasks) or 'nothing'}."
            raise HydraError(f"There is no task {name!r}. {advice}")
    return manager


def _metrics(task: str, fields: dict[str, Any], shots: int | None) -> Metrics:
    """One task's results. The harness names a metric `acc,filter`, and writes "N/A" for one it cannot compute."""
    if infinite := [key.removesuffix(",none") for key, value in fields.items() if value == math.inf]:
        log.warning("These metrics of %s are too large for a float, and have no value: %s.", task, ", ".join(infinite))
    metrics: Metrics = {
        key.removesuffix(",none"): float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None
        for key, value in fields.items()
        if "," in key
    }
    return metrics | {"examples": fields.get("sample_len"), "shots": shots}
