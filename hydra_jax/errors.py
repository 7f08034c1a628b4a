"""Errors and warnings for users. The errors are defined in `data`, which imports nothing else of ours."""

import logging

from hydra_jax.data.errors import HydraError as HydraError
from hydra_jax.data.errors import brief as brief
from hydra_jax.data.errors import check_format as check_format


class _BriefWarnings(logging.Handler):
    """Rewrites each of our warnings on its way to the program's handlers. A logger's filter would miss its children."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = brief(record.getMessage()), None
        if _log.handlers == [self] and not logging.root.handlers and logging.lastResort:
            logging.lastResort.handle(record)  # As Python does where it finds no handler.


_log = logging.getLogger("hydra_jax")
_log.addHandler(_BriefWarnings())
