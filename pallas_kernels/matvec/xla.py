"""The product from the ops that a whole sequence takes, which also serves as its definition."""

from jax import Array

from pallas_kernels import rowwise
from pallas_kernels.matmul import matmul


def matvec(x: Array, weight: Array, scale: Array | None, residual: Array | None, gated: bool) -> Array:
    y = matmul(x if scale is None else rowwise.rms_norm(x, scale), weight, transposed=True)
    y = rowwise.swiglu(y, backend="xla") if gated else y
    return y if residual is None else residual + y
