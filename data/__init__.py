"""From files and Hub datasets to batches of tokens, losing and repeating nothing.

    corpus = open_corpus(DataConfig(data="sample"))  # on resume, also pass `identity=` as the run stored it
    print(*corpus.describe(), sep="\\n")  # what was taken and what was left out
    corpus.identity  # JSON: pinned revisions and file digests

    tokenizer = make_tokenizer(corpus, vocab_size=4096)  # trains one, or fetches `DataConfig.tokenizer`
    tokenizer.save(run / "tokenizer.json")  # later: Tokenizer.load(run / "tokenizer.json")
    corpus.sample(max_bytes=50_000_000)  # a list of training documents, the same at every call

    with Batches(corpus, tokenizer, rows=16, length=256, steps=1000, seed=0, position=None) as batches:
        for batch in batches:  # endless; `steps` only places the phases of a blend
            batch.tokens  # int32 [rows, length + 1] on the device: inputs [:, :-1], targets [:, 1:]
            batch.position  # JSON; `Batches(position=...)` goes on with the batch after this one
            batch.waited  # seconds that the loop waited for this batch
            progress(batch.position)  # {source: {"tokens": ..., "epochs": ...}}

    documents = corpus.validation(max_bytes=4_000_000)  # a list; no cap gives them all
    for tokens in validation_batches(documents, tokenizer, rows=8, length=256):  # NumPy, padded with BOS
        scored = tokens[:, 1:] != tokenizer.bos_id  # every byte of `documents` exactly once

    read_documents(DataConfig(data="held-out.jsonl"))  # what to evaluate on: the validation files, or else all
    inspect(DataConfig(data="texts/"))  # a dataclass: documents, bytes, skipped, files, ...

Mistakes and bad files raise `DataError`. Its subclass `OutageError` means that the Hub stayed out of reach: the last
position is still good, so save and exit. Warnings go to the `logging` module.
"""

from .batches import Batch, Batches
from .config import DataConfig
from .corpus import Corpus, make_tokenizer, open_corpus
from .errors import DataError, OutageError
from .inspection import Inspection, inspect, read_documents
from .packing import validation_batches
from .position import Position, merge_positions, progress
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
    "Tokenizer",
    "inspect",
    "make_tokenizer",
    "merge_positions",
    "open_corpus",
    "progress",
    "read_documents",
    "validation_batches",
]
