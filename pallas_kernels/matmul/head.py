"""The output head, which stores the exponentials of its logits and never the logits."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic
from pallas_kernels.common.in_place import from_refs, to_refs
from pallas_kernels.common.mosaic import Ref, bf16, f32
from pallas_kernels.matmul.pipeline import COLUMNS, PIECE, ROWS, Block, Shape, piece
from pallas_kernels.matmul.plain import matmul
from pallas_kernels.rowwise import softmax_exp_logits

MAX_SHIFT_ERROR = 40.0  # e^40, and a gradient divided by it, are well inside bfloat16's range.
LOG2_E = 1 / math.log(2)


def head_exp_logits(
    features: Float[Array, "tokens width"],
    head: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    *,
    backend: Backend = "auto",
) -> tuple[Float[Array, "tokens vocab"], Float[Array, " tokens"], Float[Array, " tokens"]]:
    """`exp(logits - shift)` in the features' dtype, then the target's `logit - shift` and each row's float32 sum.

    Each token's shift is some number within 40 of its highest logit. Like `softmax_exp_logits`, it has no gradient.
    """
    if head.ndim != 2 or targets.ndim != 1 or features.shape != (len(targets), head.shape[1]):
        shapes = f"{features.shape}, {head.shape} and {targets.shape}"
        raise ValueError(
            f"features, head and targets must be [tokens, width], [vocab, width] and [tokens], not {shapes}"
        )
    if Shape(len(features), *head.shape).uses_kernel("the output head", backend, features, head):
        features, head = jnp.asarray(features), jnp.asarray(head)
        target_logit = jnp.sum(_as_stored(features) * _as_stored(head.at[targets].get(mode="fill")), axis=1)
        # Pallas cannot map a kernel that updates an array in place.
        exp_logits, shift, total = jax.custom_batching.sequential_vmap(_pallas)(features, head, target_logit)
    else:
        logits = matmul(features, head, transposed=True)
        exp_logits, shift, total = softmax_exp_logits(logits, backend=backend)
        target_logit = logits.at[jnp.arange(len(targets)), targets].get(mode="fill")
    return exp_logits, target_logit - shift, total


def _as_stored(values: Array) -> Array:
    """In float32. After a plain cast, XLA may skip their rounding to bfloat16, and disagree with the kernel."""
    wide: Array = jax.lax.reduce_precision(values.astype(f32), exponent_bits=8, mantissa_bits=7)
    return wide


def _pallas(features: Array, head: Array, guess: Array) -> tuple[Array, Array, Array]:
    """A first launch shifts by `guess` and finds the maxima. A second redoes the rows where it was far off."""
    shape = Shape(len(features), *head.shape)

    def write(block: Block, features: Ref, head: Ref, shifts: Ref, exp_logits: Ref, totals: Ref, maxima: Ref) -> None:
        def begin() -> tuple[Array, ...]:
            zeros = mosaic.zeros(PIECE, 8)
            return mosaic.per_row(shifts.at[block.rows], 8) * LOG2_E, zeros, zeros - jnp.inf

        def finish(carry: tuple[Array, ...], tile: Array, product: Array, take: Any) -> tuple[Array, ...]:
            shift, total, maximum = carry
            for index in range(COLUMNS // PIECE):
                logits = [piece(product, index)[:, start : start + 8] for start in range(0, PIECE, 8)]
                values = [jnp.exp2(part * LOG2_E - shift) for part in logits]
                block.store(exp_logits, tile * COLUMNS + index * PIECE, jnp.concatenate(values, axis=1))
                total = sum(values, total)
                for part in logits:
                    maximum = jnp.maximum(maximum, part)
            return shift, total, maximum

        def end(carry: tuple[Array, ...]) -> None:
            totals[block.run, block.rows] = carry[1].sum(axis=1)
            if maxima is not None:
                maxima[block.run, block.rows] = carry[2].max(axis=1)

        block.multiply(features, head, finish, begin=begin, end=end)

    def head_odds(*refs: Ref, **smem: Ref) -> None:
        write(Block(shape, smem), *refs)

    by_run = ((shape.runs, shape.rows), f32)
    first_launch = shape.kernel(head_odds, [((shape.rows, shape.columns), bf16), by_run, by_run])
    *written, maxima = first_launch(features, head, guess)
    maximum = maxima.max(axis=0)
    is_near = jnp.abs(maximum - guess) < MAX_SHIFT_ERROR
    shift, repeats = jnp.where(is_near, guess, maximum), ~is_near.reshape(-1, ROWS).all(axis=1)
    exp_logits, totals = to_refs(written)

    def head_exp_logits_again(repeats: Ref, features: Ref, head: Ref, shifts: Ref, **smem: Ref) -> None:
        block = Block(shape, smem)
        pl.when(repeats[block.band] != 0)(lambda: write(block, features, head, shifts, exp_logits, totals, None))

    shape.kernel(head_exp_logits_again, [])(repeats.astype(jnp.int32), features, head, shift)
    exp_logits, totals = from_refs((exp_logits, totals))
    return exp_logits, shift, totals.sum(axis=0)
