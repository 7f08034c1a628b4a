"""Copying and key-value recall across a stretch of ordinary text, as rows of tokens that all have one length."""

from typing import NamedTuple

import numpy as np

TASKS = ("copying", "key-value")
SPAN = 32
"""Tokens that are shown first and asked for last."""
CUE = 4
"""Tokens of a copied passage that are given before its score counts."""
KEY = 3
"""Tokens per key. A value is one."""


class Probes(NamedTuple):
    tokens: np.ndarray
    """[tasks, distances, rows, length + 1]: BOS as padding, the span, the filler, and the span again."""
    scored: np.ndarray
    """[tasks, SPAN]: which of a row's last tokens have to be predicted."""


def make_probes(text, ordinary, bos, distances, rows):
    """The span comes again `distance` tokens after it began: whole for copying, or as shuffled key-value pairs.

    The filler is cut from the tokens `text`, and the span's tokens are drawn from `ordinary` with no repeats.
    """
    rng, text = np.random.default_rng(0), text[text != bos]
    length = -(-(max(distances) + SPAN) // 64) * 64
    tokens = np.full((len(TASKS), len(distances), rows, length + 1), bos, np.int32)
    for task, place, row in np.ndindex(tokens.shape[:-1]):
        shown = rng.choice(ordinary, SPAN, replace=False)
        asked = shown if TASKS[task] == "copying" else rng.permutation(shown.reshape(-1, KEY + 1)).ravel()
        filler = text.take(rng.integers(len(text)) + np.arange(distances[place] - SPAN), mode="wrap")
        tokens[task, place, row, -distances[place] - SPAN :] = np.concatenate([shown, filler, asked])
    index = np.arange(SPAN)
    return Probes(tokens, np.stack([index >= CUE, index % (KEY + 1) == KEY]))


def accuracies(probes, guesses):
    """Each task's share of right guesses at each distance, from a guess for each of every row's last `SPAN` tokens."""
    answers = probes.tokens[..., -SPAN:]
    right = guesses.reshape(answers.shape) == answers
    return {name: right[task][..., probes.scored[task]].mean((1, 2)).tolist() for task, name in enumerate(TASKS)}
