"""The Mosaic GPU backend for Hopper: four kernels, joined by a hand-written derivative."""

from .attend import attend, obstacle, small_fields

__all__ = ["attend", "obstacle", "small_fields"]
