"""What the ablation compares, and at which size."""

import dataclasses
from dataclasses import replace

from hydra_jax import Config, HtmConfig, ModelConfig, preset
from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.htm import RetinaConfig
from hydra_jax.model.abstract import Shape
from hydra_jax.model.size import parameter_count

NGRAM_CACHE = "N-gram cache"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """Everything that the runs share, but the data."""

    config: Config
    cudnn: bool = False
    train_bytes: int = 200_000_000
    distances: tuple[int, ...] = (64, 256, 1024, 2048, 4096, 8192)
    probe_rows: int = 16
    """Rows for each recall task and distance."""
    learning_rates: tuple[float, ...] = (0.003, 0.006, 0.012)
    tuning_share: float = 1.0
    """The share of a pass that a tuning run takes."""
    timed_seeds: int | None = None
    """Most seeds that run at equal time."""


GPU = Setup(
    config=preset(
        "tiny",
        model=ModelConfig(vocab_size=8192, width=256, layers=4, mlp_width=512),
        memory=HTM_ONLY,
        htm=HtmConfig(),
        dtype="bfloat16",
        batch=16,
        length=2048,
        loss_chunk=8192,
    )
)

CPU = Setup(
    config=preset(
        "tiny",
        model=ModelConfig(vocab_size=4096, width=64, layers=2, mlp_width=128, head_size=32, state_size=16),
        memory=HTM_ONLY,
        # With the cells of `base`, its votes are as good as those of `base`, from a quarter of the groups.
        htm=replace(HtmConfig.tiny(), cells=32),
        batch=2,
        length=1024,
        loss_chunk=256,
        val_bytes=800_000,
    ),
    train_bytes=2_400_000,
    distances=(64, 512, 2048, 8192),
    probe_rows=4,
    learning_rates=(0.006, 0.012, 0.024),
    tuning_share=1 / 3,
    timed_seeds=1,
)

TOY = Setup(
    config=preset(
        "tiny",
        model=ModelConfig(vocab_size=512, width=32, layers=2, mlp_width=64, head_size=32, state_size=16),
        memory=HTM_ONLY,
        htm=replace(
            HtmConfig.tiny(),
            period=16,
            retina=RetinaConfig(side=32, sample_bytes=200_000, dimensions=32, updates=4, batch=256),
        ),
        batch=4,
        length=128,
        val_bytes=10_000,
        streams=1,
    ),
    train_bytes=60_000,
    distances=(64, 256),
    probe_rows=4,
)


def arms_of(setup: Setup) -> dict[str, Config]:
    """The arms by name. The backbone is first."""
    htm, layers = setup.config, setup.config.model.layers
    random = replace(htm, htm=replace(htm.htm, retina=replace(htm.htm.retina, sample_bytes=0)))
    backbone = replace(htm, no_htm=True)
    attending = replace(backbone, backend="cudnn" if setup.cudnn else "auto")
    return {
        "Backbone": backbone,
        "HTM": htm,
        "HTM, random fingerprints": random,
        NGRAM_CACHE: random,  # It has the HTM's readout and number of votes. The retina goes unused.
        "One attention layer": with_attention(attending, ("M" * (layers // 2) + "A").ljust(layers, "M")),
        "Transformer": with_attention(attending, "A"),
    }


def with_attention(config: Config, pattern: str) -> Config:
    """Attention has fewer parameters than Mamba-3, so the MLPs widen, in steps of an eighth of the model's width."""
    model, step = config.model, config.model.width // 8
    other = replace(model, pattern=pattern, window=config.length)
    channels = (parameter_count(Shape(model)) - parameter_count(Shape(other))) / (3 * model.width * model.layers)
    return replace(config, model=replace(other, mlp_width=model.mlp_width + step * round(channels / step)))
