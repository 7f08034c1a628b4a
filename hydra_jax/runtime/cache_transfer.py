"""One pull or push of cached files, as a program: it reads a job on stdin, and prints its warnings.

It has a process to itself because only a process can be stopped at any moment: the Hub's client uploads with no
timeout, on threads that Python waits for at exit, and a shared folder can hang. To start fast, it imports nothing
of ours.
"""

import contextlib
import json
import os
import random
import re
import signal
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LAYOUT = "v1"
REPLY_SECONDS = 10
COMMIT_ATTEMPTS = 5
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
            _place(self._root / name, source.read_bytes())
        for folder in {(self._root / name).parent for name in files}:
            _clear_stale(folder)

    def _is_linked(self, name: str) -> bool:
        return any(path.is_symlink() for path in (self._root, (self._root / name).parent, self._root / name))


class Repository:
    """A dataset repository on the Hub, made at the first push."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._exists = False

    def names(self) -> set[str]:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RepositoryNotFoundError

        try:
            info = HfApi().dataset_info(self._repo, revision="main", timeout=REPLY_SECONDS)
        except RepositoryNotFoundError:
            return set()
        self._exists = True
        if not info.private:
            print("the repository is public, so anyone can read what is pushed. Make it private in its settings.")
        paths = (file.rfilename.partition("/") for file in info.siblings or [])
        return {name for layout, _, name in paths if layout == LAYOUT}

    def read(self, name: str) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined, unused-ignore]
            build_hf_headers,
            hf_raise_for_status,
            http_backoff,
        )

        url = hf_hub_url(self._repo, f"{LAYOUT}/{name}", repo_type="dataset")
        response = http_backoff("GET", url, headers=build_hf_headers(), timeout=REPLY_SECONDS, max_retries=1)
        hf_raise_for_status(response)
        return response.content

    def write(self, files: dict[str, Path]) -> None:
        from huggingface_hub import CommitOperationAdd, HfApi
        from huggingface_hub.errors import HfHubHTTPError

        api = HfApi()
        if not self._exists:
            api.create_repo(self._repo, repo_type="dataset", private=True, exist_ok=True)
        additions = [CommitOperationAdd(f"{LAYOUT}/{name}", source) for name, source in files.items()]
        for attempt in range(1, COMMIT_ATTEMPTS + 1):
            try:
                api.create_commit(self._repo, additions, commit_message="Add to the cache", repo_type="dataset")
                return
            except HfHubHTTPError as error:
                if error.response.status_code not in (409, 412) or attempt == COMMIT_ATTEMPTS:
                    raise
            time.sleep(random.uniform(0, attempt))  # Another job was committing.


def pull(remote: Folder | Repository, folders: dict[str, str]) -> None:
    """Fetches what is missing from the local folder of each kind. One file's failure does not cost the others."""

    def fetch(name: str) -> None:
        kind, file = name.split("/")
        if kind in folders and not os.path.lexists(target := Path(folders[kind], file)):
            _place(target, remote.read(name))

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


def _place(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")  # Jobs in containers have equal process ids.
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _clear_stale(folder: Path) -> None:
    for partial in folder.glob("." + "[0-9a-f]" * 32):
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
        is_refusal = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = " Set HF_TOKEN to a token that may write there, or run `hf auth login`." if is_refusal else ""
        print(f"the {job['action']} failed ({type(error).__name__}: {' '.join(str(error).split())}).{advice}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
