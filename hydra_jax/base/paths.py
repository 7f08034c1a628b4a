"""A second name for a folder whose own name a library would misread."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def plain_path(path: Path) -> Iterator[Path]:
    """An absolute name for `path`, in letters and digits but for its last part, that lasts for the block.

    Orbax reads a path as a glob, a backslash as a slash and `gs:` as a bucket. TensorStore reserves `.__lock`, and
    neither it nor JAX's profiler takes a name that is not UTF-8.
    """
    parent = path.parent.resolve()
    if re.fullmatch(r"[\w/.-]+", str(parent), re.ASCII) and ".__lock" not in str(parent):
        yield parent / path.name
        return
    # Not in $TMPDIR, which has brackets in a PBS array job.
    with tempfile.TemporaryDirectory(prefix="hydra-jax-", dir="/tmp") as links:
        (link := Path(links, "link")).symlink_to(parent)
        yield link / path.name
