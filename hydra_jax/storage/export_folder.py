"""The folder of an export or an import: where one may go, and how it is written and verified."""

import contextlib
import errno
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from hydra_jax.base import atomic, checksums
from hydra_jax.base.errors import HydraError
from hydra_jax.base.paths import expand

_NEW_FOLDER_INSIDE = "Give --out a new folder inside it"
# The files of each layout, but for the tokenizers'. A folder of the user's may have checksums too.
_LAYOUTS = ({"model.json", "model.safetensors"}, {"config.json", "model.safetensors", "pytorch_model.bin"})
_TOKENIZERS = {"hydra_tokenizer.json", "tokenizer.json", "tokenizer_config.json"}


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
    stored = set(checksums.read(path))
    if stored - _TOKENIZERS not in _LAYOUTS:
        raise HydraError(f"{path} holds files, and is no earlier export or import. Give --out a new folder.")
    if names := [entry.name for entry in entries if entry.name not in {checksums.FILE, *stored} or entry.is_dir()]:
        raise HydraError(f"{path} holds {min(names)}, which no export or import wrote. Give --out a new folder.")
    if not overwrite:
        raise HydraError(f"{path} exists already. Give --out a new folder, or pass --overwrite to replace it.")


@contextlib.contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder to fill, which is checksummed and becomes `path` if the block ends without an error."""
    check_free(path, overwrite)
    try:
        with atomic.replacing_folder(path.resolve()) as partial:
            yield partial
            checksums.write(partial)
            check_free(path, overwrite)  # Writing may have taken minutes.
    except OSError as error:
        advice = _NEW_FOLDER_INSIDE if error.errno == errno.EBUSY else "Check its place and the disk"
        raise HydraError(f"Cannot write {path}: {error.strerror or error}. {advice}.") from error


def verify(path: Path, needed: Collection[str] = (), advice: str = "") -> None:
    """Refuses a folder whose files are not as they were written, or whose checksums leave out a `needed` one."""
    if damage := checksums.damage(path, needed):
        raise HydraError(f"{path}/{damage}. Copy the folder again, or make it again.{advice}")
