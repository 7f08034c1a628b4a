"""The Mosaic GPU backend for Hopper: four kernels, joined by a hand-written derivative."""

from .attend import attend, obstacle

__all__ = ["attend", "obstacle"]
