"""Validation documents as weighted batches, in which each target knows its source."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hydra_jax.base import checksums

from .documents import Document, Tokens, Transcript
from .packing import conversation_tokens, fit_rows, in_batches, training_batch, uncut_tokens
from .text import repair
from .token_batch import TokenBatch
from .tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    """What is scored of one source."""

    documents: int
    bytes: int
    """The UTF-8 size of the texts and of the replies."""
    too_long: int
    """The conversations that do not fit a row. They count in neither of the others."""


class ValidationSet(NamedTuple):
    batches: list[TokenBatch]
    origins: list[Tokens]
    """For each batch, int32 [rows, length]: the index in `sources` of each target that has a weight."""
    sources: dict[str, Scored]


def validation_set(
    sources: Mapping[str, Sequence[str]], tokenizer: Tokenizer, *, rows: int, length: int
) -> ValidationSet:
    """Packs what `Corpus.validation_by_source` gives.

    The texts come first, as in `validation_batches`, and every token of theirs but BOS is a target. The conversations
    are packed and weighted as in training.
    """
    bos, scored = tokenizer.bos_id, {}
    pieces: list[tuple[Tokens, int]] = []
    chats: list[tuple[Tokens, int]] = []
    for index, (name, documents) in enumerate(sources.items()):
        texts = [text for text in documents if not isinstance(text, Transcript)]
        conversations = [text for text in documents if isinstance(text, Transcript)]
        fitting = [each for each in conversations if _fits(each, tokenizer, length)]
        pieces += ((tokens, index) for tokens in uncut_tokens(texts, tokenizer))
        chats += ((row, index) for row in fit_rows(list[Document](fitting), tokenizer=tokenizer, length=length)[0])
        size = sum(len(repair(text).encode()) for text in texts) + sum(each.reply_bytes for each in fitting)
        scored[name] = Scored(len(texts) + len(fitting), size, len(conversations) - len(fitting))
    if too_long := sum(each.too_long for each in scored.values()):
        log.warning("Validation leaves out %s of its conversations: they do not fit a row of %d.", too_long, length)

    batches = [TokenBatch.of_text(ids, bos) for ids in in_batches((ids for ids, _ in pieces), bos, rows, length)]
    labels = (np.full_like(ids, index) for ids, index in pieces)
    origins = [batch[:, 1:] for batch in in_batches(labels, 0, rows, length)]
    chats += [(np.full(length + 1, ~bos, np.int32), 0)] * (-len(chats) % rows)
    for first in range(0, len(chats), rows):
        marked, indices = zip(*chats[first : first + rows], strict=True)
        batches.append(training_batch(np.stack(marked), bos))
        origins.append(np.repeat(np.array(indices, np.int32)[:, None], length, axis=1))
    return ValidationSet(batches, origins, scored)


def scored_digest(documents: Iterable[str], tokenizer: Tokenizer, length: int) -> str:
    """Equal for the same documents in any order and from any files, leaving out those that `validation_set` does."""
    scored = (each for each in documents if not isinstance(each, Transcript) or _fits(each, tokenizer, length))
    return checksums.of_json(sorted(scored))[:16]


def _fits(conversation: Transcript, tokenizer: Tokenizer, length: int) -> bool:
    return len(conversation_tokens(conversation, tokenizer)) <= length + 1
