"""A folder of files that appears whole or not at all, with a checksum for each."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from hydra_jax.base.atomic import clear_leftovers, hidden_name, locking
from hydra_jax.base.errors import HydraError
from hydra_jax.data.files import expand

CHECKSUMS = "checksums.json"
_RESTORE = "Copy the folder again, or make it again"
_NEW_FOLDER_INSIDE = "Give --out a new folder inside it"
# The files of each layout, but for the tokenizers'. A folder of the user's may have checksums too.
_LAYOUTS = ({"model.json", "model.safetensors"}, {"config.json", "model.safetensors", "pytorch_model.bin"})
_TOKENIZERS = {"hydra_tokenizer.json", "tokenizer.json"}


def local_folder(out: str | Path) -> Path:
    """The folder that `--out` names. A URL is refused, even if `Path` has dropped one of its slashes."""
    folder = expand(out)
    if re.match(r"[A-Za-z][\w+.-]*://|(gs|s3|hf|https?):/", os.fspath(out)):
        raise HydraError(
            f"--out takes a folder, and {out} is a URL. Write to a disk or a mounted bucket, and copy it from there."
        )
    return folder


def check_free(path: Path, overwrite: bool) -> None:
    """Refuses a place where something would be lost. `overwrite` gives up only what `writing` itself has made."""
    if not path.exists():
        return
    if not path.is_dir():
        raise HydraError(f"{path} is a file. Give --out a new folder.")
    if path.samefile(os.curdir):
        raise HydraError(f"{path} is the current folder, which cannot be replaced. {_NEW_FOLDER_INSIDE}.")
    if not (entries := list(path.iterdir())):
        return
    try:
        stored = set(_stored_checksums(path))
    except HydraError:
        stored = set()
    if stored - _TOKENIZERS not in _LAYOUTS:
        raise HydraError(f"{path} holds files, and is no earlier export or import. Give --out a new folder.")
    if names := [entry.name for entry in entries if entry.name not in {CHECKSUMS, *stored} or entry.is_dir()]:
        raise HydraError(f"{path} holds {min(names)}, which no export or import wrote. Give --out a new folder.")
    if not overwrite:
        raise HydraError(f"{path} exists already. Give --out a new folder, or pass --overwrite to replace it.")


@contextlib.contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to fill, which is checksummed and becomes `path` if the block ends without an error."""
    check_free(path, overwrite)
    target = path.resolve()
    partial = target.with_name(f"{hidden_name(target)}.partial-{time.time_ns()}")
    earlier = re.escape(hidden_name(target)) + r"\.partial-\d{19}"
    clear_leftovers(target.parent, earlier)
    try:
        partial.mkdir(parents=True)
        with locking(partial, fcntl.LOCK_EX):
            yield partial
            checksums = {file.name: checksum(file) for file in sorted(partial.iterdir())}
            (partial / CHECKSUMS).write_text(json.dumps(checksums, indent=2) + "\n")
            for written in (*partial.iterdir(), partial):
                sync(written)
            check_free(path, overwrite)  # Writing may have taken minutes.
            _put_in_place(partial, target)
        clear_leftovers(target.parent, rf"{earlier}\.old")  # Until now, one of these may have been the only copy.
    except OSError as error:
        advice = _NEW_FOLDER_INSIDE if error.errno == errno.EBUSY else "Check its place and the disk"
        raise HydraError(f"Cannot write {path}: {error.strerror or error}. {advice}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def verify(path: Path, needed: Collection[str] = ()) -> None:
    """Refuses a folder whose files are not as they were written, or whose checksums leave out a `needed` one."""
    stored = _stored_checksums(path)
    if unlisted := set(needed) - set(stored):
        raise HydraError(f"{path / CHECKSUMS} is damaged: it has no checksum for {min(unlisted)}. {_RESTORE}.")
    for name, wanted in stored.items():
        if not (path / name).is_file():
            raise HydraError(f"{path / name} is missing. {_RESTORE}.")
        if checksum(path / name) != wanted:
            raise HydraError(f"{path / name} does not match its checksum: it is cut short or altered. {_RESTORE}.")


def checksum(path: Path) -> str:
    """The file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Waits until the disk has a file, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _stored_checksums(path: Path) -> dict[str, str]:
    try:
        stored = json.loads((path / CHECKSUMS).read_bytes())
    except (FileNotFoundError, ValueError):
        stored = None
    if not isinstance(stored, dict) or any(Path(name).name != name for name in stored):
        raise HydraError(f"{path / CHECKSUMS} is missing or damaged. {_RESTORE}.")
    return stored


def _put_in_place(partial: Path, target: Path) -> None:
    """A rename replaces only an empty folder, so a full one first steps aside."""
    old = partial.with_name(f"{partial.name}.old")
    try:
        if target.exists() and any(target.iterdir()):
            target.rename(old)
        partial.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)
