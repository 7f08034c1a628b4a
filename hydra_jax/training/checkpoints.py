"""Checkpoints. This is the only module that knows Orbax.

checkpoints/<step>/ has four items that load separately: `weights`, `optimizer`, `position` (in the data) and `record`
(the format version and the config). Orbax gives the folder its name only once all four are written.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from hydra_jax.data import Position
from hydra_jax.errors import HydraError
from hydra_jax.model import Weights
from hydra_jax.training.run_folder import CHECKPOINTS, Record
from hydra_jax.training.step import TrainState


def newest_step(folder: Path) -> int | None:
    """The step of the run's newest complete checkpoint."""
    return max((int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()), default=None)


@contextlib.contextmanager
def saver(folder: Path, record: Record) -> Iterator[Callable[[int, TrainState, Position], None]]:
    """Gives `save(step, state, position)`, which returns once the state is on the host. Leaving waits for the disk."""
    context = ocp.Context()  # By default Orbax would store each number in these two as an array.
    context.checkpointables.registry = ocp.handlers.local_registry()
    for name in ("position", "record"):
        context.checkpointables.registry.add(ocp.handlers.JsonHandler, checkpointable_name=name)
    with ocp.training.Checkpointer(
        (folder / CHECKPOINTS).resolve(),
        context=context,
        preservation_policy=ocp.training.preservation_policies.LatestN(record.config.keep_checkpoints),
        cleanup_tmp_directories=True,
    ) as checkpointer:

        def save(step: int, state: TrainState, position: Position) -> None:
            items = {**state._asdict(), "position": position, "record": record.to_json()}
            checkpointer.save_checkpointables_async(step, items, force=True)

        yield save


def load_record(folder: Path, step: int) -> Record:
    return Record.from_json(_load(folder, step, {"record": None})["record"], folder / CHECKPOINTS / str(step))


def load_weights(folder: Path, step: int, shapes: Weights) -> Weights:
    weights: Weights = _load(folder, step, {"weights": _on_device(shapes)})["weights"]
    return weights


def load_state(folder: Path, step: int, shapes: TrainState) -> tuple[TrainState, Position]:
    items = _load(folder, step, {**_on_device(shapes)._asdict(), "position": None})
    return TrainState(*(items[name] for name in TrainState._fields)), items["position"]


def _on_device[T](shapes: T) -> T:
    """Names this process's device, since the one that saved the arrays may not exist here."""
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    placed: T = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
    return placed


def _load(folder: Path, step: int, items: dict[str, Any]) -> dict[str, Any]:
    path = folder / CHECKPOINTS / str(step)
    try:
        loaded: dict[str, Any] = ocp.load_checkpointables(path.resolve(), items)
    except Exception as error:  # Orbax reports damage with many types, a bare Exception among them.
        cause = str(error).partition("\n")[0][:300]
        raise HydraError(
            f"Cannot read the checkpoint {path}: {cause}. If it is damaged, move it away to use the one before."
        ) from error
    return loaded
