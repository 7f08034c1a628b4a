"""The file that holds a taught memory."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hydra_jax.base.errors import HydraError
from hydra_jax.data import Tokenizer
from hydra_jax.storage.sealed_file import MEMORY, digest, pack, unpack


def write(path: Path, cells: ArrayLike, tokens: int, tokenizer: Tokenizer, codes: ArrayLike) -> None:
    MEMORY.write(path, {"tokens": tokens, "made_for": _made_for(tokenizer, codes)}, pack("cells", cells))


def read(path: Path, tokenizer: Tokenizer, codes: ArrayLike) -> tuple[NDArray[np.int32], int]:
    """The cells, and how many tokens they were taught."""
    header, tensors = MEMORY.read(path)
    for part, own in _made_for(tokenizer, codes).items():
        if header["made_for"][part] != own:
            raise HydraError(
                f"The memory {path} was made for another {part}. Open it with the checkpoint that it was taught to, "
                "or an export of that, or teach this model the text again."
            )
    return unpack("cells", tensors)["cells"], header["tokens"]


def _made_for(tokenizer: Tokenizer, codes: ArrayLike) -> dict[str, str]:
    return {"tokenizer": tokenizer.digest, "pooler": digest({"codes": np.asarray(codes)})}
