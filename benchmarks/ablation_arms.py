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
    train_bytes: int = 200_000_000
    val_bytes: int = 4_000_000
    distances: tuple[int, ...] = (64, 256, 1024, 2048, 4096, 8192)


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
