"""Copies the lines of metrics.jsonl to TensorBoard and to Weights & Biases."""

import contextlib
import functools
import importlib.util
import json
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from hydra_jax.base import atomic
from hydra_jax.base.errors import HydraError

log = logging.getLogger(__name__)

PATIENCE = 30.0
"""The most seconds that W&B may take to connect, and to finish."""

type _Write = Callable[[dict[str, Any]], None]


def check(tensorboard: bool, wandb: str | None) -> None:
    """Refuses a tracker whose library is missing."""
    if wandb == "":
        raise HydraError("--wandb needs the name of a project.")
    wanted = ({"tensorboard": "tensorboardX"} if tensorboard else {}) | ({"wandb": "wandb"} if wandb else {})
    # Python takes W&B's log folders, named wandb, for a namespace package. Only a real package has an origin.
    missing = [extra for extra, name in wanted.items() if not getattr(importlib.util.find_spec(name), "origin", None)]
    if missing:
        flags = " and ".join(f"--{extra}" for extra in missing)
        raise HydraError(
            f'A library for {flags} is missing. In the checkout, run: pip install ".[{",".join(missing)}]"'
        )


class Trackers(contextlib.ExitStack):
    """The trackers of the run in `folder`, which has taken `done` steps. One that fails warns, and is dropped."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], *, tensorboard: bool, wandb: str | None, done: int
    ) -> None:
        super().__init__()
        self._wanted: dict[str, contextlib.AbstractContextManager[_Write]] = {}
        if tensorboard:
            self._wanted["TensorBoard"] = _tensorboard(folder, settings, done)
        if wandb is not None:
            self._wanted["W&B"] = _wandb(folder, settings, done, wandb)
        self._writers: dict[str, _Write] = {}

    def __enter__(self) -> Self:
        for name, tracker in self._wanted.items():
            with self._dropping_on_error(name):
                self._writers[name] = tracker.__enter__()
                self.push(functools.partial(self._close, name))
        return self

    def log(self, line: dict[str, Any]) -> None:
        for name, write in list(self._writers.items()):
            with self._dropping_on_error(name):
                write(line)

    def _close(self, name: str, *exception: Any) -> None:
        with self._dropping_on_error(name):
            self._wanted[name].__exit__(*exception)

    @contextlib.contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writers.pop(name, None)
            log.warning("Logging to %s has stopped (%s: %s). metrics.jsonl goes on.", name, type(error).__name__, error)


@contextlib.contextmanager
def _tensorboard(folder: Path, settings: dict[str, Any], done: int) -> Iterator[_Write]:
    # Not SummaryWriter: a full disk kills its thread, and then it blocks for ever.
    from tensorboardX import summary
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter

    path = folder.absolute() / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(RecordWriter(str(path))) as file:

        def add(step: int, **content: object) -> None:
            file.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

        def write(line: dict[str, Any]) -> None:
            for name, value in line.items():
                if name != "step" and isinstance(value, int | float):
                    add(line["step"], summary=summary.scalar(name, value))
            file.flush()

        add(done + 1, file_version="brain.Event:2")
        add(done + 1, session_log=SessionLog(status=SessionLog.START))  # TensorBoard forgets this step and later ones.
        add(done + 1, summary=summary.text("settings", f"```\n{json.dumps(settings, indent=2, default=str)}\n```"))
        file.flush()
        yield write


@contextlib.contextmanager
def _wandb(folder: Path, settings: dict[str, Any], done: int, project: str) -> Iterator[_Write]:
    import wandb

    stored = folder / "wandb" / "id"
    if not done or not stored.exists():
        atomic.write(stored, secrets.token_hex(8).encode())
    run = wandb.init(
        project=project,
        id=stored.read_text().strip(),
        name=folder.resolve().name,
        dir=folder,
        resume="allow",
        reinit="create_new",  # A notebook may have a run of its own.
        settings=wandb.Settings(console="off", init_timeout=PATIENCE, login_timeout=PATIENCE, finish_timeout=PATIENCE),
    )
    status = 1
    try:
        run.config.update(settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        # Charts use our step, since W&B's own can neither go back on a resume nor take a validation's second line.
        run.define_metric("*", step_metric="step")
        yield lambda line: run.log(dict(line))
        status = 0
    finally:
        run.finish(status)
