"""The shape of the language model. It lives outside `model/` so that the command line can parse it without JAX."""

import dataclasses

from hydra_jax.config_checks import check_positive, check_share
from hydra_jax.errors import HydraError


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
    """Hidden channels of each MLP."""
    expand: int = 2
    """The mixer's inner channels, as a multiple of the width."""
    head_size: int = 64
    """Channels per head."""
    state_size: int = 128
    """Channels of the keys and queries, B and C."""
    rope_fraction: float = 0.5
    """Share of those channels that rotate."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head."""

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "width", "layers", "mlp_width", "expand", "head_size", "state_size")
        check_positive(self, "model.", *sizes)
        check_share(self, "model.", "rope_fraction")
        if self.expand * self.width % self.head_size:
            raise HydraError(
                f"--model.head-size ({self.head_size}) must divide --model.expand times --model.width "
                f"({self.expand * self.width})"
            )
