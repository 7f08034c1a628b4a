"""Range checks whose messages name the flag."""

import math

from hydra_jax.errors import HydraError


def flag(field: str) -> str:
    """The command-line spelling of a dotted field name."""
    return "--" + field.replace("_", "-")


def check(config: object, prefix: str, name: str, holds: bool, expected: str) -> None:
    if not holds:
        raise HydraError(f"{flag(prefix + name)} must be {expected}, not {getattr(config, name)}")


def check_positive(config: object, prefix: str, *names: str) -> None:
    for name in names:
        check(config, prefix, name, 0 < getattr(config, name) < math.inf, "above zero")


def check_share(config: object, prefix: str, *names: str) -> None:
    for name in names:
        check(config, prefix, name, 0 <= getattr(config, name) <= 1, "between 0 and 1")
