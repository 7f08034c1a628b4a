"""The model's matmuls. Two of them finish their tiles in registers, which saves the pass that would follow."""

from pallas_kernels.matmul.fp8.scaled import Normed
from pallas_kernels.matmul.head import head_exp_logits
from pallas_kernels.matmul.mlp import gated_mlp
from pallas_kernels.matmul.plain import matmul

head_odds = head_exp_logits  # Its earlier name.
__all__ = ["Normed", "gated_mlp", "head_exp_logits", "head_odds", "matmul"]
