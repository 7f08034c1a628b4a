"""The files that hold a context or a taught memory: safetensors, with a JSON header among the tensors."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from hydra_jax.base import atomic, checksums
from hydra_jax.base.errors import HydraError, check_format
from hydra_jax.storage.tensors import Tensors


class Kind(NamedTuple):
    name: str
    format: int

    def write(self, path: Path, header: dict[str, Any], tensors: Tensors) -> None:
        """A crash leaves the old file or the new one."""
        self._refuse_folder(path)
        header = {"format": self.format, "kind": self.name, **header}
        encoded = json.dumps(header | {"checksum": _checksum(header, tensors)}).encode()
        tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
        try:
            atomic.write(path, safetensors.numpy.save(tensors | {"header": np.frombuffer(encoded, np.uint8)}))
        except OSError as error:
            raise HydraError(f"Cannot write the {self.name} {path}: {error.strerror or error}.") from error

    def read(self, path: Path) -> tuple[dict[str, Any], Tensors]:
        """The header and the tensors, as they were written."""
        self._refuse_folder(path)
        damaged = f"{path} is cut short, altered or not a {self.name}. Restore it from a copy, or make it again."
        try:
            path.open("rb").close()  # The library's own errors do not say why.
            tensors = safetensors.numpy.load_file(path)
            header = json.loads(tensors.pop("header").tobytes())
            if header["kind"] in {CONTEXT.name, MEMORY.name} - {self.name}:
                raise HydraError(f"{path} holds a {header['kind']}, not a {self.name}.")
            check_format(f"The {self.name} {path}", header["format"], self.format)
            checksum = header.pop("checksum")
        except HydraError:
            raise
        except OSError as error:
            raise HydraError(f"Cannot read the {self.name} {path}: {error.strerror or error}.") from error
        except (SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise HydraError(damaged) from error
        if checksum != _checksum(header, tensors):
            raise HydraError(damaged)
        return header, tensors

    def _refuse_folder(self, path: Path) -> None:
        if path.is_dir():
            raise HydraError(f"{path} is a folder, and a {self.name} is one file. Give the file's path.")


CONTEXT, MEMORY = Kind("context", 1), Kind("memory", 1)


def pack(name: str, cells: Any) -> Tensors:
    """Only the buckets in use, so that a file's size follows its text."""
    used = np.asarray(cells).any(-1)
    return {f"{name}.shape": np.array(cells.shape), f"{name}.used": np.packbits(used), name: np.asarray(cells)[used]}


def unpack(name: str, tensors: Tensors) -> Tensors:
    """`tensors`, with the whole cells in place of what `pack` made of them."""
    rest = dict(tensors)
    cells = np.zeros(rest.pop(f"{name}.shape"), np.int32)
    used = np.unpackbits(rest.pop(f"{name}.used"), count=cells[..., 0].size).reshape(cells.shape[:-1])
    cells[used.view(bool)] = rest[name]
    return rest | {name: cells}


def digest(tensors: Tensors) -> str:
    """A SHA-256 of the names, dtypes, shapes and values."""
    parts = {name: [x.dtype.name, x.shape, hashlib.sha256(x.tobytes()).hexdigest()] for name, x in tensors.items()}
    return checksums.of_json(parts)


def _checksum(header: dict[str, Any], tensors: Tensors) -> str:
    return checksums.of_json([header, digest(tensors)])
