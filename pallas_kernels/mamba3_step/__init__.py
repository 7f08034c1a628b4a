"""The Mamba-3 scan for a single token, which is what decoding runs."""

from .op import choose_backend, mamba3_step

__all__ = ["choose_backend", "mamba3_step"]
