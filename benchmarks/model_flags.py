"""The flags with which our step's benchmark and the official one's get the same model."""

import argparse
import dataclasses

import hydra_jax

SIZES = "vocab_size", "width", "layers", "mlp_width"


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", default="base")
    for name in SIZES:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="default: the preset's")


def config(arguments: argparse.Namespace) -> hydra_jax.Config:
    preset = hydra_jax.preset(arguments.preset)
    return dataclasses.replace(preset, model=dataclasses.replace(preset.model, **_sizes(arguments)))


def given(arguments: argparse.Namespace) -> list[str]:
    """The same flags, for another process."""
    return [f"--preset={arguments.preset}", *(f"--{k.replace('_', '-')}={v}" for k, v in _sizes(arguments).items())]


def _sizes(arguments: argparse.Namespace) -> dict[str, int]:
    return {name: getattr(arguments, name) for name in SIZES if getattr(arguments, name) is not None}
