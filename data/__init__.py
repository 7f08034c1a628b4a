"""From files and Hub datasets to batches of tokens, losing and repeating nothing.

    corpus = open_corpus(DataConfig(data="sample"))  # on resume, also pass `identity=` as the run stored it
    print(*corpus.describe(), sep="\\n")  # what was taken and what was left out
    corpus.identity  # JSON: pinned revisions and file digests

    tokenizer = make_tokenizer(corpus, vocab_size=4096)  # trains one, or fetches `DataConfig.tokenizer`
    tokenizer.save(run / "tokenizer.json")  # later: Tokenizer.load(run / "tokenizer.json")
    corpus.sample(max_bytes=50_000_000)  # a list of training documents, the same at every call

    batches = iter(dataset(corpus, tokenizer, rows=16, length=256, steps=1000, seed=0))  # of a grain.IterDataset
    batch = next(batches)  # a TokenBatch. They never end: `steps` only places the phases of a blend
    batch.inputs, batch.targets, batch.starts, batch.weights  # NumPy, each [rows, length]
    position = batches.get_state()  # JSON; `set_state(position)` goes on with the batch after this one
    progress(position)  # {source: {"tokens": ..., "epochs": ...}}
    batches.close()  # ends its threads

    documents = corpus.validation(max_bytes=4_000_000)  # a list; no cap gives them all
    for tokens in validation_batches(documents, tokenizer, rows=8, length=256):  # NumPy, padded with BOS
        TokenBatch.of_text(tokens, tokenizer.bos_id)  # weights every byte of `documents` exactly once

    read_documents(DataConfig(data="held-out.jsonl"))  # what to evaluate on: the validation files, or else all
    inspect(DataConfig(data="texts/"))  # a dataclass: documents, bytes, skipped, files, ...

Mistakes and bad files raise `DataError`. Its subclass `OutageError` means that the Hub stayed out of reach: the last
position is still good, so save and exit. Warnings go to the `logging` module.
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
