"""Attention as Mosaic GPU kernels for Hopper."""

from .mix import mix, obstacle

__all__ = ["mix", "obstacle"]
