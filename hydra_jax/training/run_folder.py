"""A run's folder: where it is, who may write to it, and the record of what it trains."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from hydra_jax.config import Config, differences, flag, from_dict
from hydra_jax.errors import HydraError

FORMAT = 1
RECORD = "config.json"
TOKENIZER = "tokenizer.json"
RETINA = "retina.npz"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
PLOT = "loss.png"
CHECKPOINTS = "checkpoints"

BUDGET = frozenset({"steps", "tokens", "seconds", "tokens_per_parameter"})
# A resume may change these. The data may move, since it is checked by its content.
CHANGEABLE = BUDGET | {"out", "data", "val_data", "outage_seconds", "micro_batch", "loss_chunk", "backend", "autotune"}
CHANGEABLE |= {"log_every", "val_every", "val_batch", "checkpoint_every", "keep_checkpoints", "htm.regions"}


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

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, stored: Any, origin: Path) -> Self:
        try:
            if stored["format"] <= FORMAT:
                return cls(from_dict(stored["config"]), stored["steps"], stored["data"], stored["retina"])
        except (KeyError, TypeError) as error:
            raise HydraError(
                f"{origin} is not the record of a run of this release ({error}). Check the path, or upgrade hydra-jax."
            ) from error
        raise HydraError(
            f"{origin} has format version {stored['format']}, and this release reads up to {FORMAT}. Upgrade hydra-jax."
        )


def path_of(config: Config) -> Path:
    """`config.out`, or else a folder under runs/ named for the preset and the data."""
    if config.out is not None:
        return Path(config.out).expanduser()
    names = (re.sub(r"[^\w.]+", "-", part).strip("-.") for part in Path(config.data).parts if "*" not in part)
    return Path("runs", f"{config.preset}-{next((name for name in reversed(list(names)) if name), 'data')}")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Holds the folder for one run. Refuses one that is in use, or that holds anything but a run."""
    if folder.exists() and not folder.is_dir():
        raise HydraError(f"{folder} is a file. Give --out a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HydraError(f"Another run is using {folder}. Wait for it, or give this one another --out.") from None
        except OSError:
            pass  # Some network file systems have no locks, which is no reason not to train.
        if (folder / RECORD).exists():
            read_record(folder)
        elif any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise HydraError(f"{folder} holds files but no run. Give --out a new or empty folder.")
        try:
            yield
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
    finally:
        os.close(descriptor)


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    if not path.is_file():
        raise HydraError(f"There is no run in {folder}: it has no {RECORD}. Give the folder that training printed.")
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise HydraError(f"{path} is not valid JSON ({error}). Every checkpoint has a copy under record/.") from error
    return Record.from_json(stored, path)


def check_resumable(old: Config, new: Config, folder: Path) -> None:
    """Refuses settings that would make the rest of the run a different experiment."""
    changed = {name: values for name, values in differences(old, new).items() if name not in CHANGEABLE}
    if changed:
        changes = "; ".join(f"{flag(name)} was {was}, is {now}" for name, (was, now) in changed.items())
        raise HydraError(f"{folder} holds a run with other settings: {changes}. Undo that, or give another --out.")


def write_json(path: Path, value: object) -> None:
    write_file(path, json.dumps(value, indent=2).encode() + b"\n")


def write_file(path: Path, content: bytes) -> None:
    """Writes so that a crash leaves the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
