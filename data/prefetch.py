"""Running a stage of the pipeline ahead of its consumer, on Grain's prefetch threads."""

from collections.abc import Callable
from typing import Any

import grain


def prefetch[T](produce: Callable[[], T], size: int) -> "grain.DatasetIterator[T]":
    """Starts a thread that stays up to `size` calls of `produce` ahead. Its errors reach the consumer, in order."""
    iterator = Prefetch(_Stage(produce), prefetch_buffer_size=size)
    iterator.start_prefetch()
    return iterator


class Prefetch(grain.experimental.ThreadPrefetchDatasetIterator):  # type: ignore[misc]
    def __del__(self) -> None:
        """The owner closes it. Grain's own finalizer closes it again, which raises once the interpreter is exiting."""


class _Stage[T]:
    """Has no state for Grain to save: each element carries its own cursor, which suits any number of hosts."""

    def __init__(self, produce: Callable[[], T]) -> None:
        self._produce = produce

    def __next__(self) -> T:
        return self._produce()

    def get_state(self) -> dict[str, Any]:
        return {}
