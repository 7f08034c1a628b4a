"""The gated MLP, with its activation and that activation's gradient inside the matmuls next to them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic, patches
from pallas_kernels.common.mosaic import Ref, bf16
from pallas_kernels.matmul.fp8 import mlp as fp8_mlp
from pallas_kernels.matmul.fp8.scaled import Normed, checked
from pallas_kernels.matmul.gating import HALF, values_beside_gates
from pallas_kernels.matmul.pipeline import COLUMNS, PIECE, Block, Shape, piece
from pallas_kernels.matmul.plain import matmul
from pallas_kernels.rowwise import swiglu

LEAST_TOKENS, HALVED_SIZES = 2**14, range(768 * 1536, 768 * 3072 + 1)  # Where halving gained on an H200.


def gated_mlp(
    x: Float[Array, "*tokens width"],
    up: Float[Array, "width 2*hidden"],
    down: Float[Array, "hidden width"],
    *,
    backend: Backend = "auto",
    fp8: Normed | None = None,
) -> Float[Array, "*tokens width"]:
    """`swiglu(x @ up) @ down`. The kernels run when it is differentiated.

    `fp8` is as in `matmul`, but here the gradients' factors are rounded too.
    """
    if down.ndim != 2 or x.shape[-1:] != down.shape[1:] or up.shape != (down.shape[1], 2 * len(down)):
        shapes = f"{x.shape}, {up.shape} and {down.shape}"
        raise ValueError(f"x, up and down must be [..., width], [width, 2 * hidden] and [hidden, width], not {shapes}")
    if fp8 is not None:
        return fp8_mlp.gated_mlp(x.reshape(-1, x.shape[-1]), up, down, checked(fp8, x), backend).reshape(x.shape)
    if Shape(math.prod(x.shape[:-1]), *down.shape).uses_kernel("the gated MLP", backend, x, up, down):
        return _pallas(x.reshape(-1, x.shape[-1]), up, down).reshape(x.shape)
    return _plain(x, up, down, backend)


def _plain(x: Array, up: Array, down: Array, backend: Backend = "auto") -> Array:
    return matmul(swiglu(matmul(x, up), backend=backend), down)


@jax.custom_vjp
def _pallas(x: Array, up: Array, down: Array) -> Array:
    return _plain(x, up, down)


def _forward(x: Array, up: Array, down: Array) -> tuple[Array, tuple[Array, ...]]:
    projected, gated = _up_and_gate(x, up)
    return matmul(gated, down), (x, up, down, projected, gated)


def _backward(saved: tuple[Array, ...], d_y: Array) -> tuple[Array, Array, Array]:
    x, up, down, projected, gated = saved
    d_projected = _gate_gradient(d_y, down, projected)
    return matmul(d_projected, up.T), _weight_gradient(x, d_projected), _weight_gradient(gated, d_y)


_pallas.defvjp(_forward, _backward)


def _weight_gradient(
    x: Float[Array, "tokens inputs"], d_y: Float[Array, "tokens outputs"]
) -> Float[Array, "inputs outputs"]:
    """`x.T @ d_y`. A result of few tiles would leave cores idle, so each half of the tokens then gets its own."""
    if len(x) < LEAST_TOKENS or x.shape[1] * d_y.shape[1] not in HALVED_SIZES:
        return matmul(x.T, d_y)
    halves = (each.reshape(2, -1, each.shape[1]) for each in (x, d_y))
    sums = jnp.einsum("hti,hto->hio", *halves, preferred_element_type=jnp.float32)
    gradient: Array = jax.lax.optimization_barrier((sums[0] + sums[1]).astype(x.dtype))  # Or XLA keeps both halves.
    return gradient


def _up_and_gate(x: Float[Array, "tokens width"], up: Float[Array, "width 2*hidden"]) -> tuple[Array, Array]:
    """`x @ up`, and its SwiGLU."""
    (tokens, width), hidden = x.shape, up.shape[1] // 2
    shape = Shape(tokens, 2 * hidden, width)

    def up_swiglu(x: Ref, up: Ref, projected: Ref, gated: Ref, **smem: Ref) -> None:
        block = Block(shape, smem)

        def finish(_: None, tile: Array, product: Array, take: Any) -> None:
            for index in range(HALF // PIECE):
                column = tile * HALF + index * PIECE
                value, gate = (piece(product, first + index).astype(bf16) for first in (0, HALF // PIECE))
                block.store(projected, column, value)
                block.store(projected, hidden + column, gate)
                block.store(gated, column, patches.widen(value) * mosaic.silu(patches.widen(gate)))

        block.multiply(x, up, finish)

    write = [((tokens, columns), bf16) for columns in (2 * hidden, hidden)]
    projected, gated = shape.kernel(up_swiglu, write)(x, values_beside_gates(up))
    return projected, gated


def _gate_gradient(
    d_y: Float[Array, "tokens width"], down: Float[Array, "hidden width"], projected: Float[Array, "tokens 2*hidden"]
) -> Float[Array, "tokens 2*hidden"]:
    """The gradient of `projected`, from that of `swiglu(projected) @ down`."""
    hidden, width = down.shape
    # After short runs the blocks are out of step, so some use the memory while others multiply.
    shape = Shape(len(d_y), hidden, width, most_tiles=2)

    def down_swiglu_gradient(d_y: Ref, down: Ref, projected: Ref, d_projected: Ref, **smem: Ref) -> None:
        block = Block(shape, smem, beside=[(projected, 0), (projected, hidden)], shares_rows=True)

        def finish(_: None, tile: Array, product: Array, take: Any) -> None:
            for index in range(COLUMNS // PIECE):
                column, (value, gate) = tile * COLUMNS + index * PIECE, map(patches.widen, take(index))
                sigmoid = 0.5 + 0.5 * jnp.tanh(0.5 * gate)
                passed = piece(product, index) * sigmoid
                block.store(d_projected, column, passed * gate)
                block.store(d_projected, hidden + column, passed * value * (1 + gate - gate * sigmoid))

        block.multiply(d_y, down, finish)

    result: Array = shape.kernel(down_swiglu_gradient, (projected.shape, bf16))(d_y, down, projected)
    return result
