"""The earlier name of `softmax`."""

from pallas_kernels.rowwise.softmax import MAX_SLABS, SLAB, softmax_exp_logits  # noqa: F401

softmax_odds = softmax_exp_logits
