"""Makes all hosts stop at the same step. One that went on alone would wait for the others for ever."""

import signal
from collections.abc import Iterator

from hydra_jax.data import Batch, DataError
from hydra_jax.mesh.hosts import Hosts
from hydra_jax.training.interrupts import Abandoned, Interrupts


def shared_batches(batches: Iterator[Batch], interrupts: Interrupts, hosts: Hosts) -> Iterator[Batch]:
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


def stop_if_signalled(interrupts: Interrupts, hosts: Hosts) -> None:
    """Raises `Abandoned` on every host if any has had a signal."""
    _heed(hosts.exchange(interrupts.received), interrupts)


def _heed(numbers: list[int | None], interrupts: Interrupts) -> None:
    if number := next(filter(None, numbers), None):
        interrupts.received = interrupts.received or signal.Signals(number)
        raise Abandoned
