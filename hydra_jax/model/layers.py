"""Small layers. Each keeps float32 weights and computes in the dtype of its input."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from hydra_jax.model.roles import Role, weight
from pallas_kernels import rowwise
from pallas_kernels.backends import Backend
from pallas_kernels.matmul import Normed, gated_mlp, matmul

type Hidden = Float[Array, "rows length width"]
type Starts = Bool[Array, "rows length"]


class Linear(nnx.Module):
    """A hidden matrix."""

    def __init__(self, inputs: int, outputs: int, *, gain: float = 1.0, rngs: nnx.Rngs) -> None:
        bound = gain / math.sqrt(inputs)
        values = jax.random.uniform(rngs.params(), (inputs, outputs), jnp.float32, -bound, bound)
        self.kernel = weight(values, Role.MATRIX)

    def __call__(self, x: Float[Array, "*tokens inputs"], fp8: Normed | None = None) -> Float[Array, "*tokens outputs"]:
        return matmul(x, self.kernel[...], fp8=fp8)


class RMSNorm(nnx.Module):
    """Scales each token to a root mean square of one, then each channel by a learned factor."""

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        normed: Array = rowwise.rms_norm(x, self.scale[...])
        return normed

    def branch(self, x: Float[Array, "*tokens width"], backend: Backend) -> tuple[Array, Array]:
        """`x`, to add a residual branch to, and that branch's input."""
        return rowwise.branch_norm(x, self.scale[...], backend=backend, keep_output=True)

    def branch_in_fp8(self, x: Float[Array, "*tokens width"], backend: Backend) -> tuple[Array, Array, Normed]:
        """`branch`, and that input as an FP8 matmul takes it."""
        fp8 = Normed(self.scale[...])
        x, normed, values = rowwise.branch_norm_with_fp8(x, fp8.scale, fp8.unit, backend=backend)
        return x, normed, fp8._replace(values=values)


class GatedMLP(nnx.Module):
    """SwiGLU, with the value and the gate from one matrix, in that order."""

    def __init__(
        self, width: int, hidden: int, *, backend: Backend = "auto", output_gain: float = 1.0, rngs: nnx.Rngs
    ) -> None:
        self.backend = backend
        self.up = Linear(width, 2 * hidden, rngs=rngs)
        self.down = Linear(hidden, width, gain=output_gain, rngs=rngs)

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "*tokens width"], fp8: Normed | None = None) -> Float[Array, "*tokens width"]:
        up, down = (matrix.kernel[...].astype(x.dtype) for matrix in (self.up, self.down))
        return gated_mlp(x, up, down, backend=self.backend, fp8=fp8)
