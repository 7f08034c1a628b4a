"""The `config.json` of the official `mamba_ssm` package."""

import math
from typing import Any, NoReturn

from hydra_jax.base.errors import HydraError
from hydra_jax.config.model import Decay, ModelConfig
from pallas_kernels.mamba3.operands import MIN_DECAY_RATE

MLP_MULTIPLE = 128
ROPE_FRACTIONS = (0.5, 1.0)

# What the official classes take for a setting that is left out.
_DEFAULTS: dict[str, Any] = {
    "d_model": 2560,
    "d_intermediate": 0,
    "n_layer": 64,
    "vocab_size": 50277,
    "pad_vocab_size_multiple": 8,
    "tie_embeddings": True,
    "rms_norm": True,
    "attn_layer_idx": [],
    "ssm_cfg": {},
}
_MIXER_DEFAULTS: dict[str, Any] = {
    "layer": "Mamba1",
    "d_state": 128,
    "expand": 2,
    "headdim": 64,
    "ngroups": 1,
    "rope_fraction": 0.5,
    "A_floor": MIN_DECAY_RATE,
    "is_outproj_norm": False,
    "is_mimo": False,
    "mimo_rank": 4,
    "decay": "heavy_tail",  # Only we write this one. The official mixer ignores what it does not know.
}
# The mixer's settings that are fields of `ModelConfig` as they stand.
_MIXER_FIELDS = {"d_state": "state_size", "expand": "expand", "headdim": "head_size", "ngroups": "groups"}
_MIXER_FIELDS |= {"rope_fraction": "rope_fraction", "is_outproj_norm": "output_norm"}
# These choose initial values, kernels or roundings, or label the file. They leave the function as it is.
_IGNORED = {"residual_in_fp32", "fused_add_norm", "attn_cfg"}
_IGNORED |= {"architectures", "model_type", "dtype", "torch_dtype", "transformers_version", "_name_or_path"}
_MIXER_IGNORED = {"dt_min", "dt_max", "dt_init_floor", "chunk_size", "dropout", "fuse_pregate_headwise_norm"}


def to_model(stored: Any, decay: Decay | None, origin: object) -> ModelConfig:
    """The model that the official package builds from this config, with its padded vocabulary and MLP."""

    def refuse(name: str, value: object, wanted: str) -> NoReturn:
        raise HydraError(f"{origin} has {name} = {value!r}, which is not supported: it must be {wanted}.")

    def complete(given: dict[str, Any], defaults: dict[str, Any], ignored: set[str], prefix: str) -> dict[str, Any]:
        found = dict(defaults)
        for name, value in given.items():
            if name in ignored or (value is None and name in ("attn_layer_idx", "ssm_cfg")):
                continue
            if name not in defaults:
                refuse(prefix + name, value, "left out, since no such setting is known")
            kind = type(defaults[name])
            is_number = {kind, type(value)} == {int, float} and (kind is float or value.is_integer())
            if type(value) is not kind and not is_number:
                refuse(prefix + name, value, f"of type {kind.__name__}")
            if kind is int and value < (name != "d_intermediate"):
                refuse(prefix + name, value, "zero or more" if name == "d_intermediate" else "above zero")
            found[name] = kind(value)
        return found

    if not isinstance(stored, dict) or not isinstance(stored.get("ssm_cfg"), dict):
        raise HydraError(f"{origin} is not the config of a mamba_ssm Mamba-3 model: it has no ssm_cfg.")
    if (layer := stored["ssm_cfg"].get("layer", _MIXER_DEFAULTS["layer"])) != "Mamba3":
        refuse("ssm_cfg.layer", layer, "'Mamba3'")
    model = complete(stored, _DEFAULTS, _IGNORED, "")
    mixer = complete(model["ssm_cfg"], _MIXER_DEFAULTS, _MIXER_IGNORED, "ssm_cfg.")
    if model["attn_layer_idx"]:
        refuse("attn_layer_idx", model["attn_layer_idx"], "empty")
    if not model["rms_norm"]:
        refuse("rms_norm", False, "true")
    if mixer["A_floor"] != MIN_DECAY_RATE:
        refuse("ssm_cfg.A_floor", mixer["A_floor"], str(MIN_DECAY_RATE))
    if mixer["rope_fraction"] not in ROPE_FRACTIONS:
        refuse("ssm_cfg.rope_fraction", mixer["rope_fraction"], "0.5 or 1")
    if mixer["is_mimo"] and mixer["mimo_rank"] == 1:
        refuse("ssm_cfg.mimo_rank", 1, "2 or more with is_mimo")
    try:
        return ModelConfig(
            vocab_size=round_up(model["vocab_size"], model["pad_vocab_size_multiple"]),
            width=model["d_model"],
            layers=model["n_layer"],
            mlp_width=round_up(model["d_intermediate"], MLP_MULTIPLE),
            tie_embeddings=model["tie_embeddings"],
            rank=mixer["mimo_rank"] if mixer["is_mimo"] else 1,
            decay=decay or mixer["decay"],
            **{ours: mixer[theirs] for theirs, ours in _MIXER_FIELDS.items()},
        )
    except HydraError as error:
        raise HydraError(f"{origin} describes no possible model. In the terms of our flags: {error}.") from error


def from_model(config: ModelConfig) -> dict[str, Any]:
    """The config from which the official package builds this model. It refuses a model that the package lacks."""
    faults = {
        "pattern": set(config.pattern) != {"M"},
        "rope_fraction": config.rope_fraction not in ROPE_FRACTIONS or config.state_size * config.rope_fraction < 2,
    }
    for name in filter(faults.get, faults):
        raise HydraError(
            f"The mamba layout has no model with --model.{name.replace('_', '-')} {getattr(config, name)}: it takes "
            "only Mamba-3 mixers that rotate half or all of their channels. Export as safetensors or nf12."
        )
    mixer = {
        "layer": "Mamba3",
        **{theirs: getattr(config, ours) for theirs, ours in _MIXER_FIELDS.items()},
        **({"is_mimo": True, "mimo_rank": config.rank} if config.rank > 1 else {}),
        "chunk_size": max(1, 64 // config.rank),
        **({} if config.decay == _MIXER_DEFAULTS["decay"] else {"decay": config.decay}),
    }
    return {
        "d_model": config.width,
        "d_intermediate": round_up(config.mlp_width, MLP_MULTIPLE),
        "n_layer": config.layers,
        "vocab_size": config.vocab_size,
        "ssm_cfg": mixer,
        "attn_layer_idx": [],
        "attn_cfg": {},
        "rms_norm": True,
        "residual_in_fp32": True,
        "fused_add_norm": False,
        "pad_vocab_size_multiple": math.gcd(config.vocab_size, 16),  # A further id would take a share of the softmax.
        "tie_embeddings": config.tie_embeddings,
    }


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
