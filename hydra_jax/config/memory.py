"""Which memories a model has beside its backbone."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from hydra_jax.config.checks import check, check_types

MAX_TABLE_ROWS, MAX_POINTER_WINDOW, MAX_CAPACITY = 2**28, 2**14, 2**26


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryConfig:
    """A switch for each memory. --no-htm turns them all off."""

    tables: bool = True
    """Learned vectors for the last two and three tokens, found by hashing and added to the residual stream."""
    table_rows: int = 2**17
    """Rows in each of the four tables. Together they have this many times --model.width parameters."""
    shortcuts: bool = True
    """Adds the embedding to the residual stream again, further up."""
    previous_token: bool = True
    """Adds the embedding of the token before."""
    pointer: bool = True
    """Lets the model repeat an earlier token of the document, by a learned match of hidden states."""
    pointer_window: int = 2048
    """How many tokens back the pointer sees, and so the size of its cache."""
    htm: bool = True
    """The hierarchical temporal memory, whose votes are mixed into the output."""
    vote_input: bool = True
    """Also adds the embedding of the HTM's best vote to the input."""
    long_term: bool = True
    """The HTM's long-term memory, for a document's tokens beyond the pointer's window, and for taught text."""
    capacity: int = 2**18
    """Tokens of a document that it has room for, at 68 bytes each. A trained model can be loaded with more."""

    def __post_init__(self) -> None:
        check_types(self, "memory.")
        limits = {"table_rows": MAX_TABLE_ROWS, "pointer_window": MAX_POINTER_WINDOW, "capacity": MAX_CAPACITY}
        for name, most in limits.items():
            check(self, "memory.", name, 1 <= getattr(self, name) <= most, f"between 1 and {most:,}")

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`. A memory added since then is off."""
        return cls(**{"long_term": False, **fields})


HTM_ONLY = MemoryConfig(
    tables=False, shortcuts=False, previous_token=False, pointer=False, vote_input=False, long_term=False
)
"""The HTM's short-term memory alone, as in every model of format 1 and every run before format 3."""
