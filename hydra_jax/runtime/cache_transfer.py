"""One pull or push of cached files, as a program: it reads a job on stdin, and prints its warnings.

It has a process to itself because only a process can be stopped at any moment: the Hub's client uploads with no
timeout, on threads that Python waits for at exit, and a shared folder can hang. To start fast, it imports nothing
of ours but `base`.
"""

import contextlib
import json
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hydra_jax.base import atomic

LAYOUT = "v1"
RETRY_SECONDS = 1
STALE_SECONDS = 3600
"""No transfer lives this long, so an older partial file is that of one that was killed."""
# No other name is ever fetched, so none can lead out of its folder.
_NAME = re.compile(r"xla/\w[\w.-]*-cache|tokenizers/[0-9a-f]+\.json|retinas/[0-9a-f]+\.npz")


class Folder:
    """A shared folder. Others may write to it, so links inside it are not followed."""

    def __init__(self, path: str) -> None:
        self._root = Path(path, LAYOUT)

    def names(self) -> set[str]:
        found = (path.relative_to(self._root).as_posix() for path in self._root.glob("*/*") if path.is_file())
        return {name for name in found if not self._is_linked(name)}

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, files: dict[str, Path]) -> None:
        for name, source in files.items():
            if self._is_linked(name):
                raise OSError(f"{self._root / name} is a link, or lies behind one")
            atomic.write(self._root / name, source.read_bytes(), tidy=False)
        for folder in {(self._root / name).parent for name in files}:
            _clear_stale(folder)

    def _is_linked(self, name: str) -> bool:
        return any(path.is_symlink() for path in (self._root, (self._root / name).parent, self._root / name))


class Repository:
    """A dataset repository on the Hub, made at the first push."""

    def __init__(self, repo: str) -> None:
        from hydra_jax.base import hub  # A folder does without the Hub's library, which is slow to import.

        self._hub, self._client = hub, hub.Hub(RETRY_SECONDS)
        self._repo, self._exists = repo, False

    def names(self) -> set[str]:
        try:
            info = self._client.dataset_info(self._repo, "main", self._repo, dict)
        except self._hub.NotFoundError:
            return set()
        self._exists = True
        if not info.get("private"):
            print("the repository is public, so anyone can read what is pushed. Make it private in its settings.")
        paths = (file["rfilename"].partition("/") for file in info.get("siblings") or [])
        return {name for layout, _, name in paths if layout == LAYOUT}

    def read(self, name: str) -> bytes:
        return self._client.read_dataset_file(self._repo, f"{LAYOUT}/{name}")

    def write(self, files: dict[str, Path]) -> None:
        named = {f"{LAYOUT}/{name}": source for name, source in files.items()}
        self._hub.upload(self._repo, named, "Add to the cache", create=not self._exists)


def pull(remote: Folder | Repository, folders: dict[str, str]) -> None:
    """Fetches what is missing from the local folder of each kind. One file's failure does not cost the others."""

    def fetch(name: str) -> None:
        kind, file = name.split("/")
        if kind in folders and not os.path.lexists(target := Path(folders[kind], file)):
            atomic.write(target, remote.read(name), tidy=False)

    for folder in folders.values():
        _clear_stale(Path(folder))
    with ThreadPoolExecutor(8) as pool:
        fetches = [pool.submit(fetch, name) for name in sorted(filter(_NAME.fullmatch, remote.names()))]
    for fetched in fetches:
        fetched.result()


def push(remote: Folder | Repository, files: dict[str, str], replace: list[str]) -> None:
    """Sends those of the files that the remote lacks, or that are named in `replace`."""
    good = remote.names().difference(replace)
    if wanted := {name: Path(path) for name, path in files.items() if name not in good}:
        remote.write(wanted)


def _clear_stale(folder: Path) -> None:
    """Goes by age, since machines that share a folder may not see each other's locks."""
    for partial in folder.glob(".*" + "[0-9a-f]" * 32):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > STALE_SECONDS:
                partial.unlink()


def main() -> int:
    job = json.load(sys.stdin)
    signal.alarm(job["lifetime"])  # The run may be killed, and then nothing else would end this.
    place = job["remote"]
    remote = Repository(place.removeprefix("hf://")) if place.startswith("hf://") else Folder(place)
    try:
        if job["action"] == "pull":
            pull(remote, job["folders"])
        else:
            push(remote, job["files"], job["replace"])
    except Exception as error:
        print(f"the {job['action']} failed ({type(error).__name__}: {' '.join(str(error).split())}).")
        return 1
    return 0
