"""The defaults of earlier releases, so that the command or program that began a run still resumes it."""

import dataclasses
from typing import Any

from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.config.optimizer import OptimizerConfig
from hydra_jax.config.settings import Config, Preset, preset

DEFAULTS = 3
"""The version of today's defaults. A run records the one under which it began."""

_NESTED = "model", "optimizer", "htm"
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
    budget = 0.8 if name == "tiny" else 20.0
    return preset(name, init="mamba", memory=HTM_ONLY, optimizer=optimizer, tokens_per_parameter=budget)


def with_defaults_of(version: int, config: Config, stored: Config) -> Config:
    """`config`, for resuming a run that began under that version. Version 2 had no long-term memory."""
    if version == 1:
        return with_first_defaults(config, stored)
    return dataclasses.replace(config, memory=dataclasses.replace(config.memory, long_term=stored.memory.long_term))


def with_first_defaults(config: Config, stored: Config) -> Config:
    """`config`, with the stored run's value wherever both have only the default of their release.

    A program that builds its own `OptimizerConfig` gets that class's defaults, which are `base`'s, in any preset.
    And `Config(preset=name)` then gave `base`'s settings, whatever the name: such a run has one of its
    nested configs.
    """
    name = config.preset
    for each in (name, "base"):
        config = _keep(config, stored, first_preset(each), preset(each))
    base = first_preset("base")
    if any(getattr(config, part) != getattr(stored, part) == getattr(base, part) for part in _NESTED):
        config = _keep(config, stored, base, preset(name))
    return config


def _keep(asked: Any, stored: Any, then: Any, today: Any) -> Any:
    if not dataclasses.is_dataclass(type(asked)):
        return stored if (stored, asked) == (then, today) else asked
    names = (field.name for field in dataclasses.fields(asked))
    kept = {name: _keep(*(getattr(each, name) for each in (asked, stored, then, today))) for name in names}
    return dataclasses.replace(asked, **kept)
