"""Cutting long texts where it changes no token."""

import re
from collections.abc import Iterator

# Greedy prefixes: each finds the last line start, or else the last word end, in the range that it is given.
_BREAKS = (re.compile(r".*\S\n\n?(?=\w)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL))


def cut(text: str, limit: int) -> Iterator[str]:
    """Pieces of at most `limit` characters that join up to `text`, cut between lines or words where there are any."""
    start = 0
    while len(text) - start > limit:
        end = start + limit
        near = end - min(limit // 4, 4096)
        end = next((found.end() for pattern in _BREAKS if (found := pattern.match(text, near, end))), end)
        yield text[start:end]
        start = end
    yield text[start:]
