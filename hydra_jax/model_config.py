"""The shape of the language model. It lives outside `model/` so that the command line can parse it without JAX."""

import dataclasses
from typing import Literal, get_args

from hydra_jax.config_checks import check, check_positive, check_share
from hydra_jax.errors import HydraError

Decay = Literal["heavy_tail", "softplus"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The shape of the language model."""

    vocab_size: int = 65_536
    """Number of token ids, special tokens included. With --tokenizer, that tokenizer decides."""
    width: int = 768
    """Channels of the residual stream."""
    layers: int = 12
    """Number of blocks, each a Mamba-3 mixer and a gated MLP."""
    mlp_width: int = 1536
    """Hidden channels of each MLP. With 0, the blocks have none."""
    expand: int = 2
    """The mixer's inner channels, as a multiple of the width."""
    head_size: int = 64
    """Channels per head."""
    state_size: int = 128
    """Channels of the keys and queries, B and C."""
    rope_fraction: float = 0.5
    """Share of those channels that rotate."""
    groups: int = 1
    """Sets of B and C. Each serves an equal share of the heads."""
    rank: int = 1
    """Keys and queries per token and head: 1 is SISO, and more is MIMO."""
    decay: Decay = "heavy_tail"
    """The activation of the decay rate. mamba_ssm used softplus up to release 2.3.2."""
    output_norm: bool = False
    """RMS-normalise each head's output before its gate."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head."""

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "width", "layers", "expand", "head_size", "state_size", "groups", "rank")
        check_positive(self, "model.", *sizes)
        check_share(self, "model.", "rope_fraction")
        check(self, "model.", "mlp_width", self.mlp_width >= 0, "zero or more")
        check(self, "model.", "decay", self.decay in get_args(Decay), " or ".join(get_args(Decay)))
        if self.expand * self.width % self.head_size:
            raise HydraError(
                f"--model.head-size ({self.head_size}) must divide --model.expand times --model.width "
                f"({self.expand * self.width})"
            )
        check(self, "model.", "groups", self.heads % self.groups == 0, f"a divisor of the {self.heads} heads")

    @property
    def heads(self) -> int:
        """Heads of each Mamba-3 mixer."""
        return self.expand * self.width // self.head_size
