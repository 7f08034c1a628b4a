"""Small layers. Each keeps float32 weights and computes in the dtype of its input."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

NORM_EPSILON = 1e-5


def precision(x: Array) -> jax.lax.Precision | None:
    """The matmul precision for `x`. Left alone, a GPU would round float32 operands to 10 bits."""
    return jax.lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


class Linear(nnx.Module):
    """A hidden matrix. The optimizer knows these by the name `kernel`."""

    def __init__(self, inputs: int, outputs: int, *, gain: float = 1.0, rngs: nnx.Rngs) -> None:
        bound = gain / math.sqrt(inputs)
        self.kernel = nnx.Param(jax.random.uniform(rngs.params(), (inputs, outputs), jnp.float32, -bound, bound))

    def __call__(self, x: Float[Array, "*tokens inputs"]) -> Float[Array, "*tokens outputs"]:
        return jnp.matmul(x, self.kernel[...].astype(x.dtype), precision=precision(x))


class RMSNorm(nnx.Module):
    """Scales each token to a root mean square of one, then each channel by a learned factor."""

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        normed: Array = jax.checkpoint(_rms_norm)(x, self.scale[...])
        return normed


class GatedMLP(nnx.Module):
    """SwiGLU, with the value and the gate from one matrix, in that order."""

    def __init__(self, width: int, hidden: int, *, output_gain: float = 1.0, rngs: nnx.Rngs) -> None:
        self.up = Linear(width, 2 * hidden, rngs=rngs)
        self.down = Linear(hidden, width, gain=output_gain, rngs=rngs)

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return self.down(jax.checkpoint(_swiglu)(self.up(x)))


# These two run under jax.checkpoint, so the backward pass keeps their input and none of their float32 intermediates.
def _rms_norm(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + NORM_EPSILON) * scale).astype(x.dtype)


def _swiglu(x: Array) -> Array:
    value, gate = (half.astype(jnp.float32) for half in jnp.split(x, 2, axis=-1))
    return (value * jax.nn.silu(gate)).astype(x.dtype)
