"""The Mosaic GPU backend for Hopper: kernels joined by a hand-written derivative."""

from . import fused
from .attend import attend, obstacle

__all__ = ["attend", "fused", "obstacle"]
