"""Who runs in the race, and at which size."""

import dataclasses
from dataclasses import replace

from experiments import ablation_arms
from hydra_jax import Config, HtmConfig, MemoryConfig, ModelConfig, OptimizerConfig, preset
from hydra_jax.config.earlier import first_preset
from hydra_jax.config.optimizer import learning_rate_for

HYDRA, MAMBA, TRANSFORMER, FIRST = "HYDRA", "Mamba-3 alone", "Transformer", "HYDRA with the HTM alone"
RIVALS = MAMBA, TRANSFORMER, FIRST
BACKBONE_EXPORT = "Exported with `--no-htm`"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Size:
    """All that the runs share, but the data."""

    config: Config
    """HYDRA's. The rivals take its backbone."""
    rival_batch: int
    """A whole pass has enough steps for a larger batch, whose tokens cost less."""
    share: float = 0.25
    """The share of a pass on which HYDRA is tuned and its parts are removed."""
    train_bytes: int = 10**10


MEDIUM = Size(
    config=preset(
        "base",
        model=ModelConfig(vocab_size=8192, width=512, layers=8, mlp_width=1024),
        optimizer=OptimizerConfig(learning_rate=learning_rate_for(512), momentum=0.85, decay=0.6),
        htm=HtmConfig(),
        batch=8,
        loss_chunk=16384,
    ),
    rival_batch=16,
)

TOY = Size(
    config=replace(ablation_arms.TOY.config, memory=MemoryConfig(table_rows=1024, pointer_window=128)),
    rival_batch=4,
    train_bytes=ablation_arms.TOY.train_bytes,
)


def racers(size: Size) -> dict[str, Config]:
    """HYDRA and its rivals. The Transformer does better with the first recipe than with HYDRA's."""
    mamba, first = replace(size.config, no_htm=True, batch=size.rival_batch), first_preset("tiny")
    earlier = replace(mamba, init=first.init, optimizer=first.optimizer)
    return {
        HYDRA: size.config,
        MAMBA: mamba,
        TRANSFORMER: _transformer(earlier),
        FIRST: replace(earlier, no_htm=False, memory=first.memory),
    }


def removals(size: Size) -> dict[str, Config]:
    """HYDRA without one part."""
    config = size.config

    def without(*parts: str) -> Config:
        return replace(config, memory=replace(config.memory, **dict.fromkeys(parts, False)))

    return {
        "No pointer": without("pointer"),
        "No tables": without("tables"),
        "No HTM": without("htm"),
        "No vote as input": without("vote_input"),
        "No previous token": without("previous_token"),
        "No shortcuts": without("shortcuts"),
    }


def variants(size: Size) -> dict[str, Config]:
    """HYDRA with one thing changed."""
    return removals(size) | {"A Transformer as backbone": _transformer(size.config), BACKBONE_EXPORT: size.config}


def _transformer(config: Config) -> Config:
    return ablation_arms.with_attention(config, "A")
