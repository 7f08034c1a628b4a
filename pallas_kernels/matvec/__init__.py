"""A few rows times a matrix, with the steps around it in the same launch. It is what decoding a small batch runs."""

from pallas_kernels.matvec.op import choose_backend, matvec

__all__ = ["choose_backend", "matvec"]
