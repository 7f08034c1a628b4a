"""The Triton backend, for NVIDIA GPUs from Ampere on. Triton itself is imported only when it runs."""

from .attend import attend, obstacle

__all__ = ["attend", "obstacle"]
