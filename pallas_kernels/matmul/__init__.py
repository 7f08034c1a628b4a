"""Matmuls that finish their tiles in registers, which saves the pass over memory that would follow."""

from pallas_kernels.matmul.head import head_exp_logits
from pallas_kernels.matmul.mlp import gated_mlp

head_odds = head_exp_logits  # Its earlier name.
__all__ = ["gated_mlp", "head_exp_logits", "head_odds"]
