"""Filling a run's folder from its mirror. A kill at any point leaves a folder from which the next start goes on."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from hydra_jax.base import atomic
from hydra_jax.base.errors import DataError, HydraError, OutageError
from hydra_jax.base.remote import patiently
from hydra_jax.data import Tokenizer
from hydra_jax.storage import checkpoint_folder
from hydra_jax.storage.checkpoint_folder import PARTIAL, STATUS, path_of
from hydra_jax.storage.mirror_folder import OWNER, MirrorFolder, Owner, path_in
from hydra_jax.storage.run_folder import CHECKPOINTS, RECORD, TOKENIZER, Record

log = logging.getLogger(__name__)


type Check = Callable[[Record, Tokenizer | None, int], None]
"""Raises if this command cannot resume the run with that record and tokenizer, whose budget must have so many steps."""


def check_run(mirror: MirrorFolder, check: Check, patience: float) -> None:
    """Refuses a mirror whose run this command would not resume, before anything reaches the run's folder."""
    entries, path = patiently(mirror.remote.entries, patience), f"{mirror.url}/{RECORD}"
    if RECORD not in entries:  # Its first start was cut short.
        return
    try:
        stored = json.loads(patiently(partial(mirror.remote.read, RECORD), patience))
    except ValueError as error:
        raise HydraError(f"{path} is not valid JSON. Every checkpoint has a copy under record/.") from error
    record, tokenizer = Record.from_json(stored, path), None
    if TOKENIZER in entries:
        with tempfile.TemporaryDirectory() as folder:
            patiently(partial(mirror.fetch_file, TOKENIZER, Path(folder)), patience)
            try:
                tokenizer = Tokenizer.load(Path(folder, TOKENIZER))
            except DataError as error:
                cause = str(error).replace(folder, mirror.url)
                raise DataError(f"{cause} Copy the run's own {TOKENIZER} to the mirror.") from None
    least = patiently(partial(_least_budget, mirror), patience)
    try:
        check(record, tokenizer, least)
    except OutageError:
        raise
    except HydraError as error:
        raise HydraError(
            f"This command does not resume the run in {mirror.url}, and a new run needs another --mirror. {error}"
        ) from error


def _least_budget(mirror: MirrorFolder) -> int:
    """A budget must go past the newest checkpoint, unless it ended there."""
    if not (done := max(mirror.steps(), default=0)):
        return 0
    saved = mirror.read(done, "record/data.json")
    with contextlib.suppress(ValueError, HydraError):  # `restore` deals with a damaged checkpoint.
        return done + (Record.from_json(json.loads(saved), mirror.url).steps != done)
    return done


def restore(mirror: MirrorFolder, folder: Path, owner: Owner, note: Callable[[str], None]) -> None:
    """Fetches the newest whole checkpoint, unless the folder has as much, and the older ones that a run keeps."""
    damaged: dict[int, str] = {}
    steps, local = mirror.steps(), checkpoint_folder.steps_in(folder)
    for step in reversed(steps):
        if any(checkpoint_folder.fault(path_of(folder, own), ()) is None for own in reversed(local) if own >= step):
            break
        note(f"mirror: fetching step {step:,} from {mirror.url}")
        if not damaged:
            mirror.fetch_file(RECORD, folder)  # First: it marks the folder as a run.
            atomic.write(folder / OWNER, owner.to_json())
        if damage := mirror.fetch_checked(path_in(step), _partial(folder, step)):
            damaged[step] = f"{mirror.url}/{path_in(step).rstrip('/')} is damaged ({damage})"
            continue
        for name in mirror.run_files():
            mirror.fetch_file(name, folder)
        _fetch_older(mirror, [old for old in steps if old <= step], folder)
        checkpoint_folder.set_aside_after(folder, step - 1)
        _publish(folder, step)
        break
    if damaged and not checkpoint_folder.steps_in(folder):
        raise HydraError(
            f"The mirror has no whole checkpoint: {'; '.join(damaged.values())}. Restore one from a copy, or give "
            "another --mirror to train from the start."
        )
    for step, damage in damaged.items():
        log.warning("%s. Using an earlier checkpoint.", damage)
        mirror.retract(step)  # Or it would count among the newest, and whole ones would be pruned in its place.


def _fetch_older(mirror: MirrorFolder, steps: list[int], folder: Path) -> None:
    """Such as the best one, which the run's summary names and which pruning goes by."""
    statuses = {step: checkpoint_folder.parse_status(mirror.read(step, STATUS)) for step in steps}
    for step in checkpoint_folder.worth_keeping(statuses, 1)[:-1]:
        if path_of(folder, step).exists():
            continue
        if damage := mirror.fetch_checked(path_in(step), _partial(folder, step)):
            log.warning("Step %d in %s is damaged (%s), and is left out.", step, mirror.url, damage)
        else:
            _publish(folder, step)


def _partial(folder: Path, step: int) -> Path:
    """The same at each start, so that what has been fetched is not fetched again."""
    return folder / CHECKPOINTS / f"{PARTIAL}{step}-0"


def _publish(folder: Path, step: int) -> None:
    _partial(folder, step).rename(path_of(folder, step))
    atomic.sync(folder / CHECKPOINTS)
