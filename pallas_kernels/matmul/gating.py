"""What the gated MLP's kernels share, whatever their precision."""

from jaxtyping import Array, Float

from pallas_kernels.matmul.pipeline import COLUMNS

HALF = COLUMNS // 2


def values_beside_gates(up: Float[Array, "width 2*hidden"]) -> Float[Array, "2*hidden width"]:
    """`up.T`, in the order that gives each tile its values and their gates."""
    return up.reshape(len(up), 2, -1, HALF).transpose(2, 1, 3, 0).reshape(-1, len(up))
