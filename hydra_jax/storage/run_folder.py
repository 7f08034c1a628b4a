"""A run's folder: where it is, who may write to it, and the record of what it trains."""

import contextlib
import dataclasses
import errno
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from hydra_jax.base import atomic
from hydra_jax.base.errors import HydraError, check_format
from hydra_jax.config import Config, differences, from_dict, own, preset
from hydra_jax.config.checks import flag
from hydra_jax.config.earlier import DEFAULTS
from hydra_jax.storage.export_folder import local_folder

FORMAT = 4
RECORD = "config.json"
SETTINGS = "settings.toml"
TOKENIZER = "tokenizer.json"
RETINA = "retina.npz"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
PLOT = "loss.png"
CHECKPOINTS = "checkpoints"
PROFILE = "profile"

BUDGET = frozenset({"steps", "tokens", "seconds", "tokens_per_parameter"})
# A resume may change these. The data may move, since it is checked by its content.
CHANGEABLE = BUDGET | {"out", "data", "val_data", "outage_seconds", "micro_batch", "loss_chunk", "backend", "autotune"}
CHANGEABLE |= {"log_every", "val_every", "val_batch", "checkpoint_every", "keep_checkpoints", "htm.regions"}
CHANGEABLE |= {"max_skips", "profile_from", "profile_steps", "remat", "tensorboard", "wandb", "sync_cache"}
CHANGEABLE |= {"mesh", "fsdp", "gather", "coordinator", "hosts", "host_index", "mirror"}
CHANGEABLE |= {"tasks", "include_path", "task_limit", "apply_chat_template"}


@dataclasses.dataclass(frozen=True)
class Record:
    """What a run trains: stored in config.json, and in every checkpoint."""

    config: Config
    steps: int
    """What the budget came to."""
    data: dict[str, Any]
    """The corpus's identity."""
    retina: str | None
    """A digest of the fingerprints that the pooler learns from."""
    defaults: int = DEFAULTS
    """The version of the defaults under which the run began."""
    own: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A fingerprint of each part that is the user's own code."""
    scored: str | None = None
    """A digest of the documents that validation scores, unless the run began under an earlier release."""

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, stored: Any, origin: Path | str) -> Self:
        if not isinstance(stored, dict) or "format" not in stored:
            raise HydraError(f"{origin} is not the record of a run: HYDRA did not write it. Check the path.")
        check_format(origin, stored["format"], FORMAT)
        try:
            config = from_dict(stored["config"])
            added = stored.get("defaults", 1), stored.get("own", {}), stored.get("scored")
            return cls(config, stored["steps"], stored["data"], stored["retina"], *added)
        except (KeyError, TypeError, HydraError) as error:
            raise HydraError(
                f"{origin} is not the record of a run of this release ({error}). Check the path, or upgrade hydra-jax."
            ) from error


def path_of(config: Config) -> Path:
    """`config.out`, or else a folder under runs/ named for the preset, the data and any run that it starts from."""
    if config.out is not None:
        return local_folder(config.out)
    origin = "" if config.init_from is None else f"-from-{_last_name(config.init_from) or 'run'}"
    return Path("runs", f"{config.preset}-{_last_name(config.data) or 'data'}{origin}")


def _last_name(path: str) -> str | None:
    names = (re.sub(r"[^\w.]+", "-", part).strip("-.") for part in reversed(Path(path).parts) if "*" not in part)
    return next(filter(None, names), None)


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Holds the folder for one run. Refuses one that is in use, or that holds anything but a run."""
    if folder.exists() and not folder.is_dir():
        raise HydraError(f"{folder} is a file. Give --out a folder.")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.locking(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as locked:
        if locked is False:  # Some network file systems have no locks, which is no reason not to train.
            raise HydraError(f"Another run is using {folder}. Wait for it, or give this one another --out.")
        if (folder / RECORD).exists():
            read_record(folder)
        elif copies := list(folder.glob(f"{CHECKPOINTS}/[0-9]*/record/data.json")):
            newest = max(copies, key=lambda path: (len(path.parts[-3]), path))
            raise HydraError(f"The run in {folder} has lost its {RECORD}. Copy {newest} to {folder / RECORD}.")
        elif any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise HydraError(f"{folder} holds files but no run. Give --out a new or empty folder.")
        names = "|".join(map(re.escape, (RECORD, SETTINGS, TOKENIZER, RETINA, METRICS, SUMMARY, PLOT)))
        atomic.clear_leftovers(folder, rf"\.({names}){atomic.SUFFIX}")
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise cannot_write(folder, os.strerror(error.errno)) from error
        finally:
            with contextlib.suppress(OSError):  # Only an empty folder goes.
                for path in made:
                    path.rmdir()


def cannot_write(path: Path, cause: str) -> HydraError:
    return HydraError(
        f"Cannot write to {path}: {cause}. Earlier checkpoints are whole. Make sure that the disk has room, and the "
        "same command resumes from the newest."
    )


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    if not path.is_file():
        raise HydraError(f"There is no run in {folder}: it has no {RECORD}. Give the folder that training printed.")
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise HydraError(f"{path} is not valid JSON ({error}). Every checkpoint has a copy under record/.") from error
    return Record.from_json(stored, path)


def check_resumable(old: Config, new: Config, folder: Path | None) -> None:
    """Refuses settings that would make the rest of the run a different experiment. A mirror has no `folder`."""
    if old.own.optimizer and new.own.optimizer and BUDGET.intersection(differences(old, new)):
        # A new budget may bring a new schedule, and a `partial`'s name has its numbers.
        old = dataclasses.replace(old, own=dataclasses.replace(old.own, optimizer=new.own.optimizer))
    for argument, name in own.names(old).items():
        own.check_same(argument, name, own.names(new)[argument], folder or "It")
    changed = {name: values for name, values in differences(old, new).items() if name not in CHANGEABLE}
    if changed:
        changes = "; ".join(f"{flag(name)} was {was}, is {now}" for name, (was, now) in changed.items())
        if folder is None:
            raise HydraError(f"It has other settings: {changes}. Its {SETTINGS} lists them all.")
        raise HydraError(
            f"{folder} holds a run with other settings: {changes}. Undo that, or give another --out. With --out alone, "
            "the run goes on as it was."
        )


def inherit(source: Config, config: Config, folder: Path) -> Config:
    """`config` with the model and the memory of `source`, the run in `folder`. It must not have asked for others."""
    own.check_same("mixer", source.model.mixer, config.model.mixer, folder)
    chosen = differences(preset(config.preset), config)
    if config.model.mixer is not None and set(config.model.pattern) == {own.LETTER}:  # The mixer alone made it so.
        del chosen["model.pattern"]
    model = dataclasses.replace(source.model, mixer=config.model.mixer)
    htm = dataclasses.replace(source.htm, regions=config.htm.regions)
    capacity = (config if "memory.capacity" in chosen else source).memory.capacity  # No weight depends on it.
    memory = dataclasses.replace(source.memory, capacity=capacity)
    inherited = dataclasses.replace(config, model=model, memory=memory, htm=htm, no_htm=source.no_htm)
    if clashes := {name: values for name, values in differences(inherited, config).items() if name in chosen}:
        changes = "; ".join(f"{flag(name)} is {there} there, not {here}" for name, (there, here) in clashes.items())
        raise HydraError(f"The weights in {folder} belong to another model: {changes}. Leave those flags out.")
    return inherited


def write_json(path: Path, value: object) -> None:
    atomic.write(path, to_json(value, indent=2))


def to_json(value: object, indent: int | None = None) -> bytes:
    """Strict JSON and a newline. A number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent).encode() + b"\n"
