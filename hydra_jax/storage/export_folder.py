"""The folder of an export or an import: where one may go, and how it is written and verified."""

import contextlib
import errno
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from hydra_jax.base import atomic, checksums
from hydra_jax.base.errors import HydraError
from hydra_jax.base.paths import expand
from hydra_jax.base.urls import is_url

CARD = "README.md"
"""The model card. It is there to be edited, so it has no checksum."""
PROVENANCE = "training.json"

type Notes = Mapping[str, str]
"""The text of the files that describe an export, by name."""
NO_NOTES: Notes = MappingProxyType({})

_NEW_FOLDER_INSIDE = "Give --out a new folder inside it"
# The files of each layout, but for the tokenizers'. A folder of the user's may have checksums too.
_LAYOUTS = ({"model.json", "model.safetensors"}, {"config.json", "model.safetensors", "pytorch_model.bin"})
_TRANSFORMERS = {"config.json", "model.safetensors", "modeling_hydra.py"}
_TOKENIZERS = {"hydra_tokenizer.json", "tokenizer.json", "tokenizer_config.json"}


def local_folder(out: str | Path) -> Path:
    """The folder that `--out` names. A URL is refused."""
    folder = expand(out)
    if is_url(os.fspath(out)):
        raise HydraError(
            f"--out takes a folder, and {out} is a URL. Write to a disk or a mounted bucket, and copy it from there."
        )
    return folder


def own_files(listed: Collection[str]) -> set[str]:
    """The files of the export or import whose checksums list these, or none if the list is not of one."""
    names = {*listed} - _TOKENIZERS - {PROVENANCE}
    if names not in _LAYOUTS and not names >= _TRANSFORMERS:
        return set()
    return {*listed, checksums.FILE, *[CARD] * (PROVENANCE in listed)}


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
    if not (stored := own_files(checksums.read(path))):
        raise HydraError(f"{path} holds files, and is no earlier export or import. Give --out a new folder.")
    if names := [entry.name for entry in entries if entry.name not in stored or entry.is_dir()]:
        raise HydraError(f"{path} holds {min(names)}, which no export or import wrote. Give --out a new folder.")
    if not overwrite:
        raise HydraError(f"{path} exists already. Give --out a new folder, or pass --overwrite to replace it.")


@contextlib.contextmanager
def writing(path: Path, overwrite: bool, notes: Notes = NO_NOTES) -> Iterator[Path]:
    """A hidden folder to fill, which is checksummed and becomes `path` if the block ends without an error."""
    check_free(path, overwrite)
    try:
        with atomic.replacing_folder(path.resolve()) as partial:
            yield partial
            for name in notes.keys() - {CARD}:
                atomic.write(partial / name, notes[name].encode())
            checksums.write(partial)
            if CARD in notes:
                atomic.write(partial / CARD, notes[CARD].encode())
            check_free(path, overwrite)  # Writing may have taken minutes.
    except OSError as error:
        advice = _NEW_FOLDER_INSIDE if error.errno == errno.EBUSY else "Check its place and the disk"
        raise HydraError(f"Cannot write {path}: {error.strerror or error}. {advice}.") from error


def verify(path: Path, needed: Collection[str] = (), advice: str = "") -> None:
    """Refuses a folder whose files are not as they were written, or whose checksums leave out a `needed` one."""
    if damage := checksums.damage(path, needed):
        raise HydraError(f"{path}/{damage}. Copy the folder again, or make it again.{advice}")
