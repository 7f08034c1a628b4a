"""Makes all hosts stop at the same step. One that went on alone would wait for the others for ever."""

import contextlib
import signal
from collections.abc import Iterator

import jax

from hydra_jax.base.errors import HydraError
from hydra_jax.data import DataError
from hydra_jax.reporting.monitor import DivergedError
from hydra_jax.runtime.devices import in_thread
from hydra_jax.runtime.hosts import Hosts
from hydra_jax.runtime.interrupts import Abandoned, Interrupts
from hydra_jax.training.step import TrainState

PATIENCE = 120.0
"""The most seconds that a host with an error waits for the others, which may be waiting for it in a collective."""


def shared_batches[Batch](batches: Iterator[Batch], interrupts: Interrupts, hosts: Hosts) -> Iterator[Batch]:
    """A batch once every host has its part. Otherwise all raise: `DataError` for any host's data, or `Abandoned`."""
    items = interrupts.abandonable(batches)
    while True:
        failure = None
        try:
            batch = next(items)
        except DataError as error:
            failure = error
        except Abandoned:
            pass  # `interrupts` has noted the signal.
        reports = hosts.exchange([interrupts.received, None if failure is None else str(failure)])
        for host, (_, message) in enumerate(reports):
            if message is not None:
                raise failure or DataError(f"Host {host} cannot read its data. {message}")
        _heed([number for number, _ in reports], interrupts)
        yield batch


class Stops:
    """Puts off an error of the work beside the steps, such as validating or logging, until all hosts can save."""

    def __init__(self, interrupts: Interrupts, hosts: Hosts) -> None:
        self._interrupts, self._hosts = interrupts, hosts
        self.error: BaseException | None = None  # The first one, to be raised once the run has saved.

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Keeps the block's error for `check`, be it even `sys.exit`. A second Ctrl-C and divergence act at once."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, DivergedError) or (isinstance(error, KeyboardInterrupt) and self._interrupts.received):
                raise
            self.error = self.error or error

    def check(self) -> None:
        """Raises `Abandoned` on every host if any has had an error or a signal."""
        if self.error is None:
            reports = self._hosts.exchange([self._interrupts.received, None])
        else:
            report = [self._interrupts.received, str(self.error) or type(self.error).__name__]
            try:
                reports = in_thread("stop", lambda: self._hosts.exchange(report)).result(PATIENCE)
            except TimeoutError:
                raise HydraError(f"The other hosts do not answer, so nothing is saved. {report[1]}") from self.error
        for host, (_, message) in enumerate(reports):
            if message is not None:
                self.error = self.error or HydraError(f"Host {host} stopped: {message}")
                raise Abandoned
        _heed([number for number, _ in reports], self._interrupts)

    def can_save_after(self, error: BaseException, state: TrainState) -> bool:
        """Whether every host has stopped for this error, with a sound state. If so, the error is kept for later."""
        is_shared = self._hosts.count == 1 or isinstance(error, Abandoned | DataError)
        is_lost = any(leaf.is_deleted() for leaf in jax.tree.leaves(state))  # A step that failed has used it up.
        if is_lost or not is_shared or isinstance(error, DivergedError):
            return False
        if not isinstance(error, Abandoned):
            self.error = self.error or error
        return True


def _heed(numbers: list[int | None], interrupts: Interrupts) -> None:
    if number := next(filter(None, numbers), None):
        interrupts.received = interrupts.received or signal.Signals(number)
        raise Abandoned
