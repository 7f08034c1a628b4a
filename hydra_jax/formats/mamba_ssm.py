"""Weights in the layout of the official `mamba_ssm` package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hydra_jax.config import ModelConfig
from hydra_jax.model import Weights
from hydra_jax.model.language_model import scan_layout
from pallas_kernels.mamba3 import ScanLayout


def from_state_dict(tensors: Mapping[str, NDArray[Any]], config: ModelConfig) -> Weights:
    """Our float32 weights from the state dict of an official SISO language model."""

    def read(name: str) -> NDArray[np.float32]:
        return np.asarray(tensors[name], np.float32)

    layout = scan_layout(config)
    channels, columns = _channel_order(layout), _column_order(layout)

    def block(prefix: str) -> Weights:
        in_proj = read(f"{prefix}.mixer.in_proj.weight").T[:, columns]
        return {
            "mixer_norm": {"scale": read(f"{prefix}.norm.weight")},
            "mixer": {
                "in_proj": {"kernel": np.pad(in_proj, ((0, 0), (0, layout.width - len(columns))))},
                "out_proj": {"kernel": read(f"{prefix}.mixer.out_proj.weight").T},
                "dt_bias": read(f"{prefix}.mixer.dt_bias"),
                "D": read(f"{prefix}.mixer.D"),
                "B_bias": read(f"{prefix}.mixer.B_bias").squeeze(1)[:, channels],
                "C_bias": read(f"{prefix}.mixer.C_bias").squeeze(1)[:, channels],
                "B_norm": read(f"{prefix}.mixer.B_norm.weight")[channels],
                "C_norm": read(f"{prefix}.mixer.C_norm.weight")[channels],
            },
            "mlp_norm": {"scale": read(f"{prefix}.norm2.weight")},
            "mlp": {
                "up": {"kernel": read(f"{prefix}.mlp.fc1.weight").T},
                "down": {"kernel": read(f"{prefix}.mlp.fc2.weight").T},
            },
        }

    return {
        "embedding": read("backbone.embedding.weight"),
        "blocks": {layer: block(f"backbone.layers.{layer}") for layer in range(config.layers)},
        "final_norm": {"scale": read("backbone.norm_f.weight")},
        **({} if config.tie_embeddings else {"head": read("lm_head.weight")}),
    }


def _channel_order(layout: ScanLayout) -> NDArray[np.int64]:
    """The official channel of B or C behind each of ours. They turn channels (2i, 2i + 1); we turn (i, i + angles)."""
    order = np.arange(layout.state_size)
    turning = 2 * layout.angles
    return np.concatenate([order[:turning:2], order[1:turning:2], order[turning:]])


def _column_order(layout: ScanLayout) -> NDArray[np.int64]:
    order = np.arange(layout.columns["angle"].stop)
    for name in "BC":
        order[layout.columns[name]] = layout.columns[name].start + _channel_order(layout)
    return order
