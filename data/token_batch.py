"""The one batch type, which training, validation and scoring all take."""

from typing import Any, NamedTuple, Self

import numpy as np


class TokenBatch(NamedTuple):
    """Rows of tokens, in NumPy or JAX arrays. Padding, document ends and masks are all weights."""

    tokens: Any
    """int32 [rows, length + 1]."""
    starts: Any
    """bool [rows, length]: whether each input begins a document."""
    weights: Any
    """float32 [rows, length]: what each target counts for in the loss."""

    @classmethod
    def of_text(cls, tokens: Any, bos: int) -> Self:
        """The batch that counts the text alone, as bits per byte does: every target but BOS."""
        return cls(tokens, tokens[:, :-1] == bos, (tokens[:, 1:] != bos).astype(np.float32))

    @property
    def inputs(self) -> Any:
        """int32 [rows, length]."""
        return self.tokens[:, :-1]

    @property
    def targets(self) -> Any:
        """int32 [rows, length]."""
        return self.tokens[:, 1:]
