"""The passes over memory between a model's matmuls, each made once where XLA makes it twice or in narrow loads."""

from pallas_kernels.rowwise.norm import branch_norm, rms_norm
from pallas_kernels.rowwise.odds import softmax_odds
from pallas_kernels.rowwise.swiglu import swiglu

__all__ = ["branch_norm", "rms_norm", "softmax_odds", "swiglu"]
