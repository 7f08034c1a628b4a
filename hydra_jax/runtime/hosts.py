"""What the processes of one run tell each other. It goes through JAX's coordinator, and never waits for a device."""

import itertools
import json
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Self

import jax

from hydra_jax.base.errors import HydraError
from hydra_jax.runtime import patches

POLL_MS = 500

_conversations = itertools.count()


class OtherHostError(HydraError):
    """Another host has stopped, so this one cannot go on."""


class Hosts:
    """Every host must make the same calls in the same order, with values that JSON can hold.

    An error that leaves the `with` block on one host is raised on the others, at the next call that needs that host. A
    collective on the devices cannot hear of it, so call `barrier` after anything that may fail on one host alone.
    """

    def __init__(self) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()
        self._store = patches.coordinator_store()
        self._prefix, self._round = f"hydra/{next(_conversations)}", 0

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.count > 1 and error is not None and not isinstance(error, OtherHostError):
            cause = str(error) if isinstance(error, Exception) else "it was interrupted."
            self._store.key_value_set(f"{self._prefix}/stopped/{self.index}", f"Host {self.index} stopped: {cause}")

    def exchange(self, value: Any) -> list[Any]:
        """Every host's value, in order. It waits for all of them."""
        if self.count == 1:
            return [value]
        self._round += 1
        self._store.key_value_set(self._key(self._round, self.index), json.dumps(value))
        values = [json.loads(self._read(self._key(self._round, host))) for host in range(self.count)]
        # All have reached this round, so all have read the one before.
        self._store.key_value_delete(self._key(self._round - 1, self.index))
        return values

    def barrier(self) -> None:
        """Waits until every host has got this far."""
        self.exchange(None)

    def wait_for(self, work: Future[Any]) -> None:
        """Waits for a thread that needs the other hosts, unless one of them stops."""
        while self.count > 1 and wait([work], POLL_MS / 1000).not_done:
            if cause := self._why_stopped():
                raise OtherHostError(cause)
        work.result()

    def from_first(self, function: Callable[[], Any]) -> Any:
        """What the function returns on the first host, which alone calls it."""
        return self.exchange(function() if self.is_first else None)[0]

    def _key(self, number: int, host: int) -> str:
        return f"{self._prefix}/{number}/{host}"

    def _read(self, key: str) -> str:
        """Waits in short spells, between which Python can handle a signal."""
        cause = None
        while True:
            try:
                return str(self._store.blocking_key_value_get(key, POLL_MS))
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise _out_of_reach(error) from error
            if cause:  # Only after one more try, since a host may have written the key and then stopped.
                raise OtherHostError(cause)
            cause = self._why_stopped()

    def _why_stopped(self) -> str | None:
        try:
            return next((cause for _, cause in self._store.key_value_dir_get(f"{self._prefix}/stopped/")), None)
        except jax.errors.JaxRuntimeError as error:
            raise _out_of_reach(error) from error


def _out_of_reach(error: Exception) -> OtherHostError:
    return OtherHostError(f"The first host is out of reach: {str(error).splitlines()[0]}")
