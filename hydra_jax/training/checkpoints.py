"""Checkpoints. This is the only module that knows Orbax.

checkpoints/<step>/ has items that load separately: `weights`, `optimizer`, `position` (in the data), `record` (the
format version and the config) and, with the memory branch, `codes` (the frozen pooler) and `pooler` (what it learns
with).
"""

import errno
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
from orbax.checkpoint import v1 as ocp

from hydra_jax import htm
from hydra_jax.config import Config
from hydra_jax.data import Position
from hydra_jax.errors import HydraError
from hydra_jax.htm.branch import Codes
from hydra_jax.model import Weights
from hydra_jax.model.language_model import outline
from hydra_jax.training import checkpoint_folder
from hydra_jax.training.checkpoint_folder import Tally, path_of
from hydra_jax.training.run_folder import Record, cannot_write
from hydra_jax.training.step import TrainState, state_shapes

TRAINING_ITEMS = ("optimizer", "pooler")


def newest_step(folder: Path) -> int | None:
    """The step of the run's newest checkpoint that is whole enough for inference."""
    return checkpoint_folder.newest_whole(folder, unneeded=TRAINING_ITEMS)


class Saver:
    """Writes checkpoints in the background, one at a time. Leaving waits for the disk, unless Ctrl-C is the cause."""

    def __init__(self, folder: Path, record: Record) -> None:
        self._folder, self._record = folder, record
        self._context = ocp.Context()  # By default Orbax would store each number in these two as an array.
        self._context.checkpointables.registry = ocp.handlers.local_registry()
        for name in ("position", "record"):
            self._context.checkpointables.registry.add(ocp.handlers.JsonHandler, checkpointable_name=name)
        # Otherwise the writers would wait minutes for a folder that a full disk has no room for.
        self._context.asynchronous.create_directories_asynchronously = False
        logging.getLogger("absl").addFilter(_is_news)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._is_open = True

    def __enter__(self) -> Self:
        checkpoint_folder.clear_partials(self._folder)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is not KeyboardInterrupt:
                self._wait()
        finally:
            self._is_open = False
            self._thread.shutdown(wait=False)

    def save(self, step: int, state: TrainState, memory: htm.HtmState | None, position: Position, tally: Tally) -> None:
        """Returns once the arrays are copied to the host."""
        self._wait()
        items = {**state._asdict(), **_htm_items(memory), "position": position, "record": self._record.to_json()}
        partial = checkpoint_folder.partial_path(self._folder, step)
        try:
            with self._context:
                response = ocp.save_checkpointables_async(partial.resolve(), items)
        except OSError as error:
            raise self._give_up(step, error) from error

        def finish() -> None:
            try:
                response.result()
                checkpoint_folder.seal(partial, tally)
                if self._is_open:  # Or the folder may be another run's by now.
                    checkpoint_folder.publish(partial, self._folder, step, self._record.config.keep_checkpoints)
            except Exception as error:  # TensorStore reports a failed write as a ValueError.
                raise self._give_up(step, error) from error

        self._writing = self._thread.submit(finish)

    def check(self) -> None:
        """Raises if the last save has failed, so that the run does not train on with nowhere to save."""
        if self._writing is not None and self._writing.done():
            self._wait()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _give_up(self, step: int, error: Exception) -> HydraError:
        if self._is_open:
            checkpoint_folder.clear_partials(self._folder)
        causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        cause = next((cause for cause in causes if cause in str(error)), _first_line(error))
        return cannot_write(path_of(self._folder, step), cause)


def load_record(folder: Path, step: int) -> Record:
    return Record.from_json(_load(folder, step, {"record": None})["record"], path_of(folder, step))


def load_position(folder: Path, step: int) -> Position:
    position: Position = _load(folder, step, {"position": None})["position"]
    return position


def load_model(folder: Path, step: int, config: Config) -> tuple[Weights, Codes | None]:
    """All that inference needs: the weights, and the pooler's codes if the run has the branch."""
    shapes = {"weights": outline(config.model, config.branch)[1]}
    if not config.no_htm:
        shapes["codes"] = _htm_items(htm.state_shapes(config.htm, config.model.vocab_size))["codes"]
    items = _load(folder, step, _on_device(shapes))
    return items["weights"], None if config.no_htm else items["codes"]["codes"]


def load_state(folder: Path, step: int, config: Config) -> tuple[TrainState, htm.HtmState | None]:
    state = TrainState(**_load(folder, step, _on_device(state_shapes(config)._asdict())))
    return state, load_memory(folder, step, config)


def load_memory(folder: Path, step: int, config: Config) -> htm.HtmState | None:
    if config.no_htm:
        return None
    items = _load(folder, step, _on_device(_htm_items(htm.state_shapes(config.htm, config.model.vocab_size))))
    counts = items["pooler"].pop("counts")
    return htm.HtmState(htm.SpatialPooler(config.htm.pooler, **items["pooler"]), items["codes"]["codes"], counts)


def _htm_items(memory: htm.HtmState | None) -> dict[str, dict[str, Any]]:
    if memory is None:
        return {}
    pooler = {name: value for name, value in vars(memory.pooler).items() if name != "config"}
    return {"codes": {"codes": memory.codes}, "pooler": {**pooler, "counts": memory.counts}}


def _on_device[T](shapes: T) -> T:
    """Names this process's device, since the one that saved the arrays may not exist here."""
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    placed: T = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
    return placed


def _load(folder: Path, step: int, items: dict[str, Any]) -> dict[str, Any]:
    path = path_of(folder, step)
    try:
        loaded: dict[str, Any] = ocp.load_checkpointables(path.resolve(), items)
    except Exception as error:  # Orbax reports damage with many types, a bare Exception among them.
        cause = _first_line(error)
        raise HydraError(
            f"Cannot read the checkpoint {path}: {cause}. If it is damaged, move it away to use the one before."
        ) from error
    return loaded


def _is_news(record: logging.LogRecord) -> bool:
    """Each of Orbax's writing threads logs the traceback of an error that it also raises."""
    return "_SignalingThread.run() raised" not in str(record.msg)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
