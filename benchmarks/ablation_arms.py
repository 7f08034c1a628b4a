"""What the ablation compares, and at which size."""

import dataclasses
from typing import NamedTuple

from hydra_jax import HtmConfig, ModelConfig
from hydra_jax.htm import RetinaConfig
from hydra_jax.model.size import parameter_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """Everything that the runs share, but the data. Its heads and states are those that the Pallas scan takes."""

    model: ModelConfig = dataclasses.field(default=ModelConfig(vocab_size=8192, width=256, layers=4, mlp_width=512))
    htm: HtmConfig = dataclasses.field(default_factory=HtmConfig)
    dtype: str = "bfloat16"
    cudnn: bool = False
    rows: int = 16
    length: int = 2048
    loss_chunk: int = 8192
    train_bytes: int = 200_000_000
    val_bytes: int = 4_000_000
    distances: tuple[int, ...] = (64, 256, 1024, 2048, 4096, 8192)
    probe_rows: int = 16
    """Rows for each recall task and distance. It is a multiple of `rows`."""
    learning_rates: tuple[float, ...] = (0.003, 0.006, 0.012)
    tuning_share: float = 1.0
    """The share of a pass that a tuning run takes."""
    timed_seeds: int | None = None
    """Most seeds that run at equal time."""


CPU = Setup(
    model=ModelConfig(vocab_size=4096, width=64, layers=2, mlp_width=128, head_size=32, state_size=16),
    # With the cells of `base`, its votes are as good as those of `base`, from a quarter of the groups.
    htm=dataclasses.replace(HtmConfig.tiny(), cells=32),
    dtype="float32",
    rows=2,
    length=1024,
    loss_chunk=256,
    train_bytes=2_400_000,
    val_bytes=800_000,
    distances=(64, 512, 2048, 8192),
    probe_rows=4,
    learning_rates=(0.006, 0.012, 0.024),
    tuning_share=1 / 3,
    timed_seeds=1,
)

TOY = Setup(
    model=ModelConfig(vocab_size=512, width=32, layers=2, mlp_width=64, head_size=32, state_size=16),
    htm=dataclasses.replace(
        HtmConfig.tiny(),
        period=16,
        retina=RetinaConfig(side=32, sample_bytes=200_000, dimensions=32, updates=4, batch=256),
    ),
    dtype="float32",
    rows=4,
    length=128,
    train_bytes=60_000,
    val_bytes=10_000,
    distances=(64, 256),
    probe_rows=4,
)


class Arm(NamedTuple):
    model: ModelConfig
    memory: HtmConfig | None = None
    """The memory's settings. They also give the n-gram cache its number of votes."""
    ngram: bool = False


def arms_of(setup):
    """The arms by name. The backbone is first."""
    model, middle = dataclasses.replace(setup.model, window=setup.length), setup.model.layers // 2
    random = dataclasses.replace(setup.htm, retina=dataclasses.replace(setup.htm.retina, sample_bytes=0))
    return {
        "Backbone": Arm(model),
        "HTM": Arm(model, setup.htm),
        "HTM, random fingerprints": Arm(model, random),
        "N-gram cache": Arm(model, setup.htm, ngram=True),
        "One attention layer": Arm(_of_equal_size(model, "M" * middle + "A" + "M" * (model.layers - middle - 1))),
        "Transformer": Arm(_of_equal_size(model, "A")),
    }


def _of_equal_size(model, pattern):
    """Attention has fewer parameters than Mamba-3, so the MLPs widen, in steps of an eighth of the model's width."""
    other, step = dataclasses.replace(model, pattern=pattern), model.width // 8
    channels = (parameter_count(model) - parameter_count(other)) / (3 * model.width * model.layers)
    return dataclasses.replace(other, mlp_width=model.mlp_width + step * round(channels / step))
