"""Running a stage of the pipeline ahead of its consumer, on Grain's prefetch threads."""

from collections.abc import Generator
from typing import Any

import grain


def prefetch[T](elements: Generator[T], size: int) -> "grain.DatasetIterator[T]":
    """Starts a thread that stays up to `size` elements ahead. Its errors reach the consumer, in order."""
    iterator = Prefetch(_Stage(elements), prefetch_buffer_size=size)
    iterator.start_prefetch()
    return iterator


class Prefetch(grain.experimental.ThreadPrefetchDatasetIterator):  # type: ignore[misc]
    def __del__(self) -> None:
        """The owner closes it. Grain's own finalizer closes it again, which raises once the interpreter is exiting."""


class _Stage[T](grain.DatasetIterator[T]):  # type: ignore[misc]
    """Has no state for Grain to save: each element carries its own position, which suits any number of hosts."""

    def __init__(self, elements: Generator[T]) -> None:
        super().__init__()
        self._elements = elements

    def __next__(self) -> T:
        return next(self._elements)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise TypeError("A lane resumes from the state of the dataset's iterator.")

    def close(self) -> None:
        self._elements.close()
