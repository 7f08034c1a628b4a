"""Tokens that are spelt alike share their columns in the long-term memory, so a cue need not be exact."""

import numpy as np
from jaxtyping import Int32

from hydra_jax.data import Tokenizer


def first_spelt_alike(tokenizer: Tokenizer, vocab_size: int) -> Int32[np.ndarray, " vocab"]:
    """For each id, the lowest that differs only by a leading space, the case of ASCII letters or a plural's "s".

    Memory files depend on this rule, so it must never change.
    """
    firsts, seen = np.arange(vocab_size, dtype=np.int32), dict[bytes, int]()
    for index, piece in enumerate(tokenizer.pieces):
        if (word := piece.removeprefix(b" ").lower()).isalpha():
            firsts[index] = seen.setdefault(word.removesuffix(b"s") if len(word) > 3 else word, index)
    return firsts
