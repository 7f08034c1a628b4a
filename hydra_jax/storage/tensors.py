"""Named tensors: safetensors files, and the check that they are the ones a model needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from hydra_jax.base.errors import HydraError

BFLOAT16 = np.dtype(jnp.bfloat16)  # Importing JAX also teaches NumPy the name, which safetensors relies on.

type Tensors = dict[str, NDArray[Any]]


def save(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        # The library copies an array's memory as it lies, whatever its strides.
        safetensors.numpy.save_file({name: np.asarray(x, order="C") for name, x in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # It also makes the file private, whatever the umask.


def load(path: Path) -> Tensors:
    try:
        return safetensors.numpy.load_file(path)
    except (SafetensorError, TypeError, AttributeError) as error:  # The last two: a dtype that NumPy lacks.
        raise HydraError(f"Cannot read {path} as safetensors ({error}). Copy or download it again.") from error


def check_shapes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]], origin: object) -> None:
    """Refuses tensors that are not exactly the wanted ones, naming the first that is wrong."""
    faults = [f"{name} is missing" for name in shapes if name not in tensors]
    for name, tensor in tensors.items():
        if name not in shapes:
            faults.append(f"{name} is not a weight of that model")
        elif tensor.shape != shapes[name]:
            faults.append(f"{name} has shape {list(tensor.shape)}, not {list(shapes[name])}")
    if faults:
        others = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise HydraError(
            f"The weights in {origin} do not fit its config: {faults[0]}{others}. Take both from the same model."
        )
