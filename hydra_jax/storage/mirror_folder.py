"""A mirror's layout: that of the run's folder, with mirror.json to say whose it is.

A bucket cannot rename a folder, so a checkpoint is copied under its own name, and checksums.json makes it whole: that
file arrives last, and is the first to go. This module imports only `base`, for the sake of `mirror_worker`.
"""

import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

from hydra_jax.base import atomic, checksums
from hydra_jax.base.errors import HydraError, OutageError, check_format
from hydra_jax.base.remote import Remote

FORMAT = 1
OWNER = "mirror.json"
# Nothing else leaves the machine: a user may keep anything in the folder, and W&B's logs hold the environment.
_RUN_FILE = re.compile(
    r"(config|tokenizer|summary)\.json|retina\.npz|metrics\.jsonl|settings\.toml|loss\.png|wandb/id"
    r"|(tensorboard|profile)(/[^./\0][^/\0]*)+"
)
_RUN_FOLDERS = ("tensorboard", "profile", "wandb")

type Sizes = dict[str, int]


class TakenError(HydraError):
    """The mirror is not this process's to write to, and waiting will not change that."""


class Owner(NamedTuple):
    """mirror.json, which both the run's folder and its mirror have."""

    run: str
    """Drawn at random when the run is first mirrored."""
    start: int
    """Counts the starts of the run. Only the latest may write."""

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **self._asdict()}).encode() + b"\n"

    @classmethod
    def from_json(cls, content: bytes, origin: object) -> Self:
        try:
            stored = json.loads(content)
            check_format(origin, stored.get("format"), FORMAT)
            return cls(str(stored["run"]), int(stored["start"]))
        except (ValueError, AttributeError, KeyError, TypeError, OverflowError, RecursionError):
            raise HydraError(f"{origin} is damaged, or is not HYDRA's. Restore it, or check the path.") from None


class MirrorFolder:
    def __init__(self, remote: Remote) -> None:
        self.remote, self.url = remote, remote.url

    def owner(self) -> Owner | None:
        """None if the place is free. A new repository on the Hub has hidden files and a README."""
        entries = self.remote.entries()
        if OWNER in entries:
            return Owner.from_json(self.remote.read(OWNER), f"{self.url}/{OWNER}")
        if any(not name.startswith(".") and name != "README.md" for name in entries):
            raise TakenError(f"{self.url} holds files but no mirror. Give --mirror a new or empty place.")
        return None

    def claim(self, owner: Owner) -> None:
        self.remote.put({OWNER: owner.to_json()})

    def claim_if_free(self, owner: Owner) -> Owner:
        """Returns the owner from now on, who is another if that one came first."""
        try:
            self.remote.create(OWNER, owner.to_json())
        except OutageError:  # Each store has its own way to say that the file is there.
            if (first := self.owner()) is None:
                raise
            return first
        return owner

    def copies(self) -> dict[int, Sizes]:
        """The files of each checkpoint, whole or not."""
        found: dict[int, Sizes] = defaultdict(dict)
        for path, size in self.remote.sizes("checkpoints").items():
            if match := re.fullmatch(r"([1-9][0-9]*)/(.+)", path):
                found[int(match[1])][match[2]] = size
        return dict(found)

    def steps(self) -> list[int]:
        """Those whose copy was finished, oldest first."""
        return finished(self.copies())

    def read(self, step: int, name: str) -> bytes:
        """A small file of a checkpoint. It is empty if it is missing."""
        try:
            return self.remote.read(path_in(step, name))
        except FileNotFoundError:
            return b""

    def retract(self, step: int) -> None:
        """Makes a copy count as unfinished."""
        self.remote.remove([path_in(step, checksums.FILE)])

    def remove(self, step: int, files: Collection[str]) -> None:
        if checksums.FILE in files:
            self.retract(step)
        self.remote.remove([path_in(step, name) for name in files if name != checksums.FILE])

    def run_files(self) -> list[str]:
        """The names of the files beside the checkpoints."""
        entries = self.remote.entries()
        nested = [f"{top}/{name}" for top in _RUN_FOLDERS if top in entries for name in self.remote.sizes(top)]
        return sorted(filter(_RUN_FILE.fullmatch, [*entries, *nested]))

    def fetch_file(self, name: str, folder: Path) -> None:
        try:
            content = self.remote.read(name)
        except FileNotFoundError:
            raise HydraError(f"{self.url} has lost the run's {name}. Restore it from a copy.") from None
        atomic.write(folder / name, content)

    def fetch_checked(self, source: str, target: Path, unneeded: Collection[str] = ()) -> str | None:
        """Fills `target` with the files that the checksums in the folder `source` list. Returns the damage, if any.

        Files that `target` has whole are kept, so a call after an outage goes on where the last one stopped.
        """
        try:
            listed = checksums.parse(content := self.remote.read(f"{source}{checksums.FILE}"))
        except FileNotFoundError:
            listed = {}
        if not listed:
            return f"{checksums.FILE} is missing or damaged"
        if checksums.read(target) != listed:
            shutil.rmtree(target, ignore_errors=True)
            atomic.write(target / checksums.FILE, content)
        wanted = _differing(target, {n: sha for n, sha in listed.items() if n.partition("/")[0] not in unneeded})
        if wanted and (absent := wanted.keys() - self.remote.sizes(source.rstrip("/")).keys()):
            return f"{min(absent)} is missing"
        for _ in range(2):  # The fault may be the download's.
            try:
                self.remote.get({source + name: target / name for name in wanted})
            except FileNotFoundError:
                raise OutageError(f"{self.url}/{source} changed while it was being read.") from None
            wanted = _differing(target, wanted)
        for path in [*target.rglob("*"), target]:
            atomic.sync(path)
        return f"{min(wanted)} does not match its checksum: it is cut short or altered" if wanted else None


def path_in(step: int, name: str = "") -> str:
    return f"checkpoints/{step}/{name}"


def finished(copies: Mapping[int, Sizes]) -> list[int]:
    return sorted(step for step, files in copies.items() if checksums.FILE in files)


def run_files(folder: Path) -> dict[str, os.stat_result]:
    """The files of a run's folder that are mirrored beside its checkpoints."""
    paths = [*folder.iterdir(), *folder.glob("tensorboard/**/*"), *folder.glob("profile/**/*"), folder / "wandb/id"]
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.stat() for name, path in named.items() if _RUN_FILE.fullmatch(name) and path.is_file()}


def another_run(url: str, folder: Path) -> TakenError:
    return TakenError(
        f"{url} is the mirror of another run than the one in {folder}. Give this run another --mirror, or resume that "
        "one with an empty --out."
    )


def _differing(folder: Path, listed: dict[str, str]) -> dict[str, str]:
    def differs(name: str) -> bool:
        return not (folder / name).is_file() or checksums.checksum(folder / name) != listed[name]

    with ThreadPoolExecutor(8) as pool:
        return dict(itertools.compress(listed.items(), pool.map(differs, listed)))
