"""From files and Hub datasets to batches of tokens, losing and repeating nothing. docs/batches.md shows the calls.

Mistakes and bad files raise `DataError`, and warnings go to the `logging` module.
"""

from hydra_jax.base.errors import DataError, OutageError

from .batches import Batch, Batches, dataset
from .config import DataConfig
from .corpus import Corpus, make_tokenizer, open_corpus
from .inspection import Inspection, inspect, read_documents
from .packing import validation_batches
from .position import Position, merge_positions, progress
from .token_batch import TokenBatch
from .tokenizer import Tokenizer

__all__ = [
    "Batch",
    "Batches",
    "Corpus",
    "DataConfig",
    "DataError",
    "Inspection",
    "OutageError",
    "Position",
    "TokenBatch",
    "Tokenizer",
    "dataset",
    "inspect",
    "make_tokenizer",
    "merge_positions",
    "open_corpus",
    "progress",
    "read_documents",
    "validation_batches",
]
