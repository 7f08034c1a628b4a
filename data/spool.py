"""Where the text and the rows that are read ahead wait, so that a blend of any size fits in the same memory."""

import pickle
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from threading import RLock
from typing import Any

from hydra_jax.base.errors import DataError

MEMORY_BYTES = 256 << 20


class Spool:
    """Keeps `MEMORY_BYTES` in memory and the rest in a temporary SQLite file, which not even a kill leaves behind."""

    def __init__(self) -> None:
        self._lock, self._room = RLock(), MEMORY_BYTES
        self._database = sqlite3.connect("", check_same_thread=False, autocommit=True)
        self._database.executescript(
            "PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF;"
            "CREATE TABLE parts (content BLOB)"
        )

    def hold(self, values: Any, step: int | None = None) -> Iterator[Any]:
        """Stores a list of texts or an array now. The iterator brings back its items, from disk `step` at a time."""
        size = sum(map(sys.getsizeof, values)) if isinstance(values, list) else values.nbytes
        with self._lock:
            if size <= self._room:
                self._room -= size
                return self._from_memory(values, size)
        step = step or len(values)
        keys = [self._put(pickle.dumps(values[i : i + step], protocol=5)) for i in range(0, len(values), step)]
        return chain.from_iterable(map(self._take, keys))

    def close(self) -> None:
        self._database.close()

    def _from_memory(self, values: Any, size: int) -> Iterator[Any]:
        try:
            yield from values
        finally:
            with self._lock:
                self._room += size

    def _put(self, content: bytes) -> int | None:
        with self._on_disk():
            return self._database.execute("INSERT INTO parts VALUES (?)", [content]).lastrowid

    def _take(self, key: int | None) -> Any:
        with self._on_disk():
            (content,) = self._database.execute("SELECT content FROM parts WHERE rowid = ?", [key]).fetchone()
            self._database.execute("DELETE FROM parts WHERE rowid = ?", [key])
        return pickle.loads(content)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            raise DataError(
                f"Cannot keep the text that is read ahead in a temporary file ({error}). "
                "Set TMPDIR to a folder with free space."
            ) from error
