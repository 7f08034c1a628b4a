"""Puts off SIGTERM, SIGHUP and Ctrl-C until the run has saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


class Abandoned(BaseException):
    """A signal ended the wait for something that the run can save without."""


@contextlib.contextmanager
def handling(number: signal.Signals, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Sets a signal's handler for the block. Only the main thread can, so on any other this does nothing."""
    before = signal.getsignal(number)
    if before is None or threading.current_thread() is not threading.main_thread():  # None cannot be put back.
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


class Interrupts:
    """Notes the first signal. A second Ctrl-C acts as if this were not here; schedulers may repeat SIGTERM."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._is_waiting = False
        self._usual_ctrl_c = signal.getsignal(signal.SIGINT)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A signal in the block takes effect after it, as `KeyboardInterrupt` or as `SystemExit(128 + its number)`."""
        is_fatal = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # Under nohup it is not, and the run goes on.
        hang_up = handling(signal.SIGHUP, self._receive) if is_fatal else contextlib.nullcontext()
        with handling(signal.SIGINT, self._receive), handling(signal.SIGTERM, self._receive), hang_up:
            yield
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def abandonable[T](self, items: Iterator[T]) -> Iterator[T]:
        """The items, with a signal raising `Abandoned` instead of waiting for the next, which may take hours."""
        while True:
            try:
                self._is_waiting = True
                if self.received is not None:
                    raise Abandoned
                item = next(items)
            except StopIteration:
                return
            finally:
                self._is_waiting = False
            yield item

    def _receive(self, number: int, _: FrameType | None) -> None:
        self.received = self.received or signal.Signals(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._usual_ctrl_c)
        if self._is_waiting:
            self._is_waiting = False
            raise Abandoned
