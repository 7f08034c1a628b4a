"""Writing a file so that a crash leaves the old one or the new one, never a part, and clearing what a kill leaves."""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

SUFFIX = r"\.[0-9a-f]{32}"
"""How the name of a file ends until `replacing` has finished it."""
_SECONDS_TO_LOCK = 60


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error. Missing folders are created."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_leftovers(path.parent, re.escape(hidden_name(path)) + SUFFIX)
    partial = path.with_name(f"{hidden_name(path)}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def hidden_name(path: Path) -> str:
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
