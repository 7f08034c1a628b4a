"""The Mamba-3 scan: everything between a mixer's two projections."""

from .operands import ScanLayout, ScanState, ScanWeights
from .reference import mamba3_reference
from .scan import choose_backend, mamba3_scan

__all__ = ["ScanLayout", "ScanState", "ScanWeights", "choose_backend", "mamba3_reference", "mamba3_scan"]
