"""The defaults of earlier releases, so that the command or program that began a run still resumes it."""

import dataclasses
import operator
from typing import Any

from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.config.optimizer import OptimizerConfig
from hydra_jax.config.settings import Config, Preset, differences, preset

DEFAULTS = 2
"""The version of today's defaults. A run records the one under which it began."""

_FIRST_RATES = {"tiny": 6e-3, "base": 3e-3, "440m": 2e-3, "880m": 1.5e-3, "1.5b": 1e-3}


def first_preset(name: Preset) -> Config:
    """A preset as version 1 of the defaults had it: the HTM as the only memory, and plain Muon."""
    optimizer = OptimizerConfig(
        name="muon",
        learning_rate=_FIRST_RATES[name],
        embedding_learning_rate=0.2 if name == "tiny" else 0.1,
        scalar_rate_factor=1.0,
        beta1=0.9,
        beta2=0.95,
        decay=0.6 if name == "tiny" else 0.4,
        final_rate=0.0,
    )
    return preset(name, init="mamba", memory=HTM_ONLY, optimizer=optimizer)


def with_first_defaults(config: Config, stored: Config) -> Config:
    """`config`, with the stored run's value wherever both have only the default of their release.

    A program that builds its own `OptimizerConfig` gets that class's defaults, which are `base`'s, in any preset.
    """
    for name in (config.preset, "base"):
        for field, (was, now) in differences(first_preset(name), preset(name)).items():
            if list(map(operator.attrgetter(field), (stored, config))) == [was, now]:
                config = _replace(config, field, was)
    return config


def _replace(config: Any, field: str, value: object) -> Any:
    name, _, rest = field.partition(".")
    return dataclasses.replace(config, **{name: _replace(getattr(config, name), rest, value) if rest else value})
