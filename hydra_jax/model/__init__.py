"""The language model and its layers, in Flax NNX."""

from hydra_jax.model.language_model import LanguageModel, Weights, backends
from hydra_jax.model.mixer import Mamba3

__all__ = ["LanguageModel", "Mamba3", "Weights", "backends"]
