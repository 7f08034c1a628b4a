"""Inhibition in NumPy. Every backend equals it bit for bit."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def inhibit(scores: ArrayLike, *, groups: int, k: int) -> NDArray[np.int32]:
    """The op's definition: a stable sort of each group, highest score first."""
    wide = np.asarray(scores, np.int64)
    grouped = wide.reshape(*wide.shape[:-1], groups, wide.shape[-1] // groups)
    return np.argsort(-grouped, axis=-1, kind="stable")[..., :k].astype(np.int32)
