"""Opens a checkpoint whose hosts' stores Orbax never merged.

Release 0.1.0 left such checkpoints under a folder name that reads as a glob, such as `lr[1e-3]`.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tensorstore

MANIFEST = "manifest.ocdbt"


@contextlib.contextmanager
def merged(checkpoint: Path) -> Iterator[Path]:
    """The checkpoint itself, or a folder of links to its files with the missing indexes added. It is left as it was."""
    stores = [part for part in checkpoint.glob("*/ocdbt.process_*") if not (part.parent / MANIFEST).exists()]
    if not stores:
        yield checkpoint
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # $TMPDIR may be no plain name.
        links = Path(folder, checkpoint.name)
        shutil.copytree(checkpoint, links, copy_function=lambda file, link: Path(link).symlink_to(file))
        context = tensorstore.Context()  # Stores can refer to each other's files only within one.
        for store in stores:
            store = links / store.relative_to(checkpoint)
            _open(store, context).experimental_copy_range_to(_open(store.parent, context)).result()
        yield links


def _open(folder: Path, context: tensorstore.Context) -> tensorstore.KvStore:
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}, context=context).result()
