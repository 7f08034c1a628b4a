"""Writing a file or a folder so that a crash leaves the old one or the new one, and clearing what a kill leaves."""

import errno
import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SUFFIX = r"\.[0-9a-f]{32}"
"""How the name of a file ends until `replacing` has finished it."""
_SECONDS_TO_LOCK = 60


def write(path: str | os.PathLike[str], content: bytes, *, tidy: bool = True) -> None:
    with replacing(path, tidy=tidy) as file:
        file.write(content)


def create(path: Path, content: bytes) -> None:
    """`write`, but it raises `FileExistsError` if the file exists or another writer comes first."""
    with replacing(path, publish=_link) as file:
        file.write(content)


def _link(partial: Path, path: Path) -> None:
    try:
        path.hardlink_to(partial)
    except OSError:  # It exists, or the file system has no hard links.
        if path.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path) from None
        partial.replace(path)


@contextmanager
def replacing(
    path: str | os.PathLike[str], *, tidy: bool = True, publish: Callable[[Path, Path], object] | None = None
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error. Missing folders are created.

    With `tidy`, it first searches the folder for what killed writers of `path` left.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if tidy:
        clear_leftovers(path.parent, re.escape(_hidden_name(path)) + SUFFIX)
    partial = path.with_name(f"{_hidden_name(path)}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            (publish or Path.replace)(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """A hidden folder that takes the place of `path` if the block, which must fill and `sync` it, ends well."""
    partial = path.with_name(f"{_hidden_name(path)}.partial-{time.time_ns()}")
    old, earlier = partial.with_name(f"{partial.name}.old"), re.escape(_hidden_name(path)) + r"\.partial-\d{19}"
    clear_leftovers(path.parent, earlier)
    partial.mkdir(parents=True)
    try:
        with locking(partial, fcntl.LOCK_EX):
            yield partial
            if path.exists() and any(path.iterdir()):  # A rename replaces only an empty folder.
                path.rename(old)
            partial.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(partial, ignore_errors=True)
    sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)
    clear_leftovers(path.parent, rf"{earlier}\.old")  # Until now, one of these may have been the only copy.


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


def _hidden_name(path: Path) -> str:
    """The name after a dot, cut to leave room for a suffix within a file system's 255 bytes."""
    return "." + os.fsencode(path.name)[:200].decode(errors="ignore")


@contextmanager
def locking(path: Path, operation: int) -> Iterator[bool | None]:
    """Holds a `flock` on a file or a folder. Gives False if another holds it, and None if it cannot be locked."""
    with ExitStack() as stack:
        locked: bool | None = True
        try:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            fcntl.flock(descriptor, operation)
        except OSError as error:
            locked = False if isinstance(error, BlockingIOError) else None
        yield locked


def clear_leftovers(folder: Path, pattern: str) -> None:
    """Deletes the files and folders whose names match and whose writers are dead: a live one holds a lock."""
    with suppress(OSError):
        for path in [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]:
            with suppress(OSError), locking(path, fcntl.LOCK_SH | fcntl.LOCK_NB) as locked:
                # A writer locks before it writes, so only an empty one can be a live writer's that is not locked yet.
                has_content = any(path.iterdir()) if path.is_dir() else path.stat().st_size
                if locked and (has_content or time.time() - path.stat().st_mtime > _SECONDS_TO_LOCK):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
