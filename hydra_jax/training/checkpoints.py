"""Checkpoints. This is the only module that knows Orbax.

checkpoints/<step>/ has items that load separately: `weights`, `optimizer`, `position` (in the data), `record` (the
format version and the config) and, with the memory branch, `codes` (the frozen pooler) and `pooler` (what it learns
with). Orbax gives the folder its name only once all are written.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from hydra_jax import htm
from hydra_jax.config import Config
from hydra_jax.data import Position
from hydra_jax.errors import HydraError
from hydra_jax.htm.branch import Codes
from hydra_jax.model import Weights
from hydra_jax.model.language_model import outline
from hydra_jax.training.run_folder import CHECKPOINTS, Record
from hydra_jax.training.step import TrainState, state_shapes


def newest_step(folder: Path) -> int | None:
    """The step of the run's newest complete checkpoint."""
    return max((int(path.name) for path in (folder / CHECKPOINTS).glob("*") if path.name.isdecimal()), default=None)


@contextlib.contextmanager
def saver(folder: Path, record: Record) -> Iterator[Callable[[int, TrainState, htm.HtmState | None, Position], None]]:
    """Gives `save(step, state, memory, position)`, which copies them to the host. Leaving waits for the disk."""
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

        def save(step: int, state: TrainState, memory: htm.HtmState | None, position: Position) -> None:
            items = {**state._asdict(), **_htm_items(memory), "position": position, "record": record.to_json()}
            checkpointer.save_checkpointables_async(step, items, force=True)

        yield save


def load_record(folder: Path, step: int) -> Record:
    return Record.from_json(_load(folder, step, {"record": None})["record"], folder / CHECKPOINTS / str(step))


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
    memory = None if config.no_htm else htm.state_shapes(config.htm, config.model.vocab_size)
    items = _load(folder, step, _on_device({**state_shapes(config)._asdict(), **_htm_items(memory)}))
    if memory is not None:
        counts = items["pooler"].pop("counts")
        memory = htm.HtmState(htm.SpatialPooler(config.htm.pooler, **items["pooler"]), items["codes"]["codes"], counts)
    return TrainState(*(items[name] for name in TrainState._fields)), memory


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
    path = folder / CHECKPOINTS / str(step)
    try:
        loaded: dict[str, Any] = ocp.load_checkpointables(path.resolve(), items)
    except Exception as error:  # Orbax reports damage with many types, a bare Exception among them.
        cause = str(error).partition("\n")[0][:300]
        raise HydraError(
            f"Cannot read the checkpoint {path}: {cause}. If it is damaged, move it away to use the one before."
        ) from error
    return loaded
