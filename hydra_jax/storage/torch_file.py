"""A state dict as `torch.save` stores it, without PyTorch: a zip archive of one pickle and the tensors' memory."""

import collections
import io
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hydra_jax.base.errors import HydraError
from hydra_jax.storage.tensors import Tensors

_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
}
# What the zip and pickle readers raise, between them, on a file that is cut short or altered.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, OSError, RuntimeError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)


class _View(NamedTuple):
    """Where a tensor lies, in elements."""

    storage: tuple[str, str]
    """Its dtype and its name in the archive."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Reader(pickle.Unpickler):
    """A pickle can call only what `find_class` hands it. This one imports nothing, and hands out only plain data."""

    def __init__(self, content: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(content))
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        # The functions are made anew each time, since a pickle can set attributes on what it is handed.
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _DTYPES:
                return _DTYPES[name]
        raise HydraError(
            f"{self._path} asks for {module}.{name}, and only floating-point tensors are read: code in a pickle is "
            "never run. Save the model's state_dict() alone, or give its weights as model.safetensors."
        )

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, dtype, name, *_ = pid
        if dtype not in _DTYPES.values():
            raise ValueError("a tensor has no known dtype")
        return dtype, name


def load(path: Path) -> Tensors:
    """The tensors, as read-only arrays."""
    file = path.open("rb")  # A lack of permission, say, is no damage.
    try:
        with file, zipfile.ZipFile(file) as archive:
            root = archive.namelist()[0].partition("/")[0]
            if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
                raise ValueError("it is big-endian")
            views = _Reader(archive.read(f"{root}/data.pkl"), path).load()
            if not isinstance(views, dict) or not all(isinstance(view, _View) for view in views.values()):
                raise HydraError(f"{path} holds more than named tensors. Save the model's state_dict() alone.")
            memory = {name: archive.read(f"{root}/data/{name}") for _, name in {v.storage for v in views.values()}}
        return {str(name): _array(view, memory) for name, view in views.items()}
    except _DAMAGE as error:
        raise HydraError(
            f"Cannot read {path} as a file of PyTorch 1.6 or later ({error}). Copy or download it again."
        ) from error


def _array(view: _View, memory: dict[str, bytes]) -> NDArray[Any]:
    dtype, name = view.storage
    size = np.dtype(dtype).itemsize
    last = view.offset + sum((count - 1) * step for count, step in zip(view.shape, view.strides, strict=True))
    if min(view.offset, *view.strides, 0) < 0 or last >= len(memory[name]) // size:
        raise ValueError(f"a tensor reaches outside storage {name}")
    return np.ndarray(view.shape, dtype, memory[name], view.offset * size, [step * size for step in view.strides])


def save(path: Path, tensors: Tensors) -> None:
    """Writes what `torch.load` reads. An array that has two names is stored once."""
    kinds = {dtype: kind for kind, dtype in _DTYPES.items()}
    numbers: dict[int, int] = {}
    items = []
    with zipfile.ZipFile(path, "w") as archive:

        def add(name: str, content: Any) -> None:
            archive.writestr(zipfile.ZipInfo(f"{path.stem}/{name}"), content)  # Undated, so the bytes repeat.

        for name, tensor in tensors.items():
            if id(tensor) not in numbers:
                numbers[id(tensor)] = len(numbers)
                add(f"data/{numbers[id(tensor)]}", tensor.tobytes())
            kind, number = _named("torch", kinds[tensor.dtype.name]), str(numbers[id(tensor)])
            storage = _tuple(_plain("storage"), kind, *map(_plain, (number, "cpu", tensor.size))) + pickle.BINPERSID
            strides = tuple(int(np.prod(tensor.shape[axis + 1 :])) for axis in range(tensor.ndim))
            hooks = _named("collections", "OrderedDict") + _tuple() + pickle.REDUCE
            arguments = _tuple(storage, *map(_plain, (0, tensor.shape, strides, False)), hooks)
            items += [_plain(name), _named("torch._utils", "_rebuild_tensor_v2"), arguments, pickle.REDUCE]
        state_dict = [pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS]
        add("data.pkl", b"".join([pickle.PROTO, bytes([2]), *state_dict, pickle.STOP]))
        add("byteorder", "little")
        add("version", "3\n")


# The pickle is put together by hand, because a Pickler names only what it can import.
def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _plain(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]


def _tuple(*items: bytes) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])
