"""Users' paths, and a second name for a folder whose own name a library would misread.

Orbax reads a path as a glob, a backslash as a slash and `gs:` as a bucket. TensorStore reserves `.__lock`, and neither
it nor JAX's profiler takes a name that is not UTF-8.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from hydra_jax.base.errors import DataError


class PlainFolder:
    """A folder by a name in letters and digits: its own, or a link's.

    With `is_shared` the link has the same name on every host, as Orbax demands of a save, and at every start, which so
    takes over what a kill left.
    """

    def __init__(self, folder: Path, *, is_shared: bool = False) -> None:
        self._folder = folder.resolve()
        name = hashlib.sha256(bytes(self._folder)).hexdigest()[:32] if is_shared else secrets.token_hex(16)
        self._links = Path(f"/tmp/hydra-jax-{name}")  # $TMPDIR differs between hosts, and may be no plainer.

    def path(self) -> Path:
        """Makes the link if it is needed and missing."""
        if re.fullmatch(r"[\w/.-]+", str(self._folder), re.ASCII) and ".__lock" not in str(self._folder):
            return self._folder
        self._links.mkdir(0o700, exist_ok=True)
        if self._links.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self._links} is in the way, and belongs to another user")
        # An abandoned save may have made a folder in place of the link. A link is left alone.
        shutil.rmtree(self._links / "link", ignore_errors=True)
        with contextlib.suppress(FileExistsError):
            (self._links / "link").symlink_to(self._folder)
        return self._links / "link"

    def close(self) -> None:
        shutil.rmtree(self._links, ignore_errors=True)


@contextlib.contextmanager
def plain_path(path: Path) -> Iterator[Path]:
    """`path` in a plainly named parent, for the block."""
    with contextlib.closing(PlainFolder(path.parent)) as parent:
        yield parent.path() / path.name


def expand(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"Expected the path of a file or a folder, not a {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
