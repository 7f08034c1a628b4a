"""What scoring must agree with: `logits` of whole documents."""

import random

import numpy as np
from micro_run import WORDS

BATCH = 4  # As in the tests of generation, whose programs the harness's tests share.
SHAPE = (8, 320)  # One shape, so that `logits` compiles once.


def from_logits(model, texts):
    """Each text's tokens, their losses, and whether each is the likeliest."""
    bos, (rows, length) = model.tokenizer.bos_id, SHAPE
    results = []
    for first in range(0, len(texts), rows):
        documents = [model.tokenizer.encode(text) for text in texts[first : first + rows]]
        tokens = np.zeros((rows, length), np.int32)
        for row, ids in zip(tokens, documents, strict=False):
            row[: len(ids) + 1] = [bos, *ids]
        for ids, logits in zip(documents, np.asarray(model.logits(tokens), np.float64), strict=False):
            losses = np.log(np.exp(logits[: len(ids)]).sum(-1)) - logits[np.arange(len(ids)), ids]
            results.append((ids, losses, logits[: len(ids)].argmax(-1) == ids))
    return results


def shuffled_words(count, seed=0):
    """Text that the micro run cannot predict, except by remembering it."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))
