"""The passes over memory between a model's matmuls, each made once where XLA makes it twice or in narrow loads."""

from pallas_kernels.rowwise.norm import branch_norm, branch_norm_with_fp8, rms_norm
from pallas_kernels.rowwise.softmax import softmax_exp_logits
from pallas_kernels.rowwise.swiglu import swiglu

softmax_odds = softmax_exp_logits  # Its earlier name.
__all__ = ["branch_norm", "branch_norm_with_fp8", "rms_norm", "softmax_exp_logits", "softmax_odds", "swiglu"]
