"""k-winners inhibition: the best k columns of each group."""

from pallas_kernels.inhibition.op import choose_backend, inhibit

__all__ = ["choose_backend", "inhibit"]
