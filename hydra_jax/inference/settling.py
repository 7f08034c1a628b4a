"""Splitting a growing text into the tokens that are final and a tail that later text may tokenize differently."""

import re

from hydra_jax.data import Tokenizer

MAX_TAIL = 256  # In characters.
MIN_TAIL = 16  # A few tokenizers from elsewhere have tokens that span a space.
_BREAK = re.compile(r"(?<=\S)(?= \S)|(?<=\n)(?=\w)")  # A word's end, or a line's start.


def settle(tokenizer: Tokenizer, text: str) -> tuple[list[int], str]:
    """The ids of a text's beginning, and its rest of at most `MAX_TAIL` characters.

    It cuts at a break, which no token crosses. With none in reach it cuts between two tokens far from the end.
    """
    ids, first = tokenizer.encode(text), max(len(text) - MAX_TAIL, 0)
    places = [found.start() for found in _BREAK.finditer(text, first, len(text) - MIN_TAIL)][::-1]
    places += range(len(text) - MAX_TAIL // 2, first, -1) if first else [0]
    for place in places:
        rest = tokenizer.encode(text[place:])
        if ids[(count := len(ids) - len(rest)) :] == rest:
            return ids[:count], text[place:]
    return tokenizer.encode(text[:first]), text[first:]
