"""The file that holds a retina, a pooler or a memory: a NumPy archive with a JSON header."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hydra_jax.base.atomic import replacing
from hydra_jax.base.errors import HydraError, check_format

FORMAT = 1

type PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, settings: Mapping[str, Any], arrays: Mapping[str, ArrayLike]) -> None:
    """Writes atomically: a crash leaves the old file or the new one."""
    header = json.dumps({"format": FORMAT, "kind": kind, "settings": settings})
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, header=header, **arrays)


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The settings and the arrays. The archive's checksums catch damage."""
    try:
        with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").item())
        version, found = header["format"], header["kind"]
    except OSError as error:
        raise HydraError(f"cannot read the {kind} {path}: {error.strerror or error}") from error
    except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise HydraError(f"{path} is damaged or is not a {kind} ({error}): restore it from a copy") from error
    check_format(path, version, FORMAT)
    if found != kind:
        raise HydraError(f"{path} holds a {found}, not a {kind}")
    return header["settings"], arrays
