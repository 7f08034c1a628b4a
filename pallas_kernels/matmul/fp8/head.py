"""The output head and its cross-entropy, with all three matmuls in FP8.

The exponentials are stored in the wide format, whose range holds a softmax's tail. That needs each row's logsumexp
roughly, before its logits are known: the target and the first tokens of the vocabulary give a lower bound, and rows
that then overflow are made again. The target's own logit stays out of the matmul, and is taken in float32.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.backends import Backend
from pallas_kernels.common import mosaic
from pallas_kernels.common.in_place import from_refs, to_refs
from pallas_kernels.common.mosaic import Ref, f32
from pallas_kernels.matmul.fp8.cast import rounded_both_ways
from pallas_kernels.matmul.fp8.scaled import FINE, MOST, WIDE, Scaled, largest, narrow, product, rounded, unit_for
from pallas_kernels.matmul.fp8.support import uses_kernels
from pallas_kernels.matmul.pipeline import COLUMNS, PIECE, ROWS, Block, Shape, piece

SAMPLED = 64  # One token in so many gives the bound. A byte-pair vocabulary begins with its commonest.
LIFT = math.log(64)  # A row sums to at least e^LIFT. So only probabilities under 1.2e-7 can round to zero.
LOG2_E = 1 / math.log(2)
REPEATED_TILES = 8  # In a run of the second launch, which must spread few rows over the whole GPU.


class Head(NamedTuple):
    """The head's weights, rounded once for all chunks of tokens."""

    weights: Float[Array, "vocab width"]
    """What takes the gradient, in float32 so that chunks add up in it."""
    stored: Float[Array, "vocab width"]
    plain: Scaled
    turned: Scaled

    @classmethod
    def of(cls, weights: Float[Array, "vocab width"], backend: Backend = "auto") -> Self:
        fixed = lax.stop_gradient(weights)
        unit = unit_for(largest(fixed))
        if uses_kernels("the FP8 head", backend, Shape(ROWS, *weights.shape), weights.dtype):
            return cls(weights.astype(f32), fixed, *rounded_both_ways(fixed, unit))
        return cls(weights.astype(f32), fixed, rounded(fixed, unit), rounded(fixed.T, unit))


class _Exponentials(NamedTuple):
    """`exp(logits - shift)`, with zero for the targets."""

    plain: Float[Array, "tokens vocab"]
    turned: Float[Array, "vocab tokens"]
    shift: Float[Array, " tokens"]
    total: Float[Array, " tokens"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def cross_entropy(
    head: Head,
    features: Float[Array, "tokens width"],
    targets: Int[Array, " tokens"],
    backend: Backend = "auto",
) -> Float[Array, " tokens"]:
    """Minus the log-probability of each target."""
    return _forward(head, features, targets, backend)[0]


def _forward(head: Head, features: Array, targets: Array, backend: Backend) -> tuple[Array, Any]:
    shape = Shape(len(features), *head.weights.shape)
    make = _pallas if uses_kernels("the FP8 head", backend, shape, features.dtype) else _xla
    x, target_rows = rounded(features), head.stored.at[targets].get(mode="fill")
    chosen = jnp.sum(features.astype(f32) * target_rows.astype(f32), axis=1)
    first = head.plain._replace(values=head.plain.values[: max(shape.columns // SAMPLED, COLUMNS)])
    # Without the barrier, JAX may widen these weights ahead of a loop over chunks, and XLA would see no FP8 product.
    sample = product(*lax.optimization_barrier((x, first)))
    guess = jnp.logaddexp(jax.nn.logsumexp(_without_targets(sample.astype(f32), targets), axis=1), chosen) - LIFT
    others = make(x, head.plain, targets, guess)
    total = others.total + jnp.exp(chosen - others.shift)
    errors = others.turned.at[targets, jnp.arange(len(targets))].set(narrow(-others.total, WIDE), unique_indices=True)
    saved = head.turned, features, target_rows, others._replace(turned=errors), total
    return jnp.log(total) - (chosen - others.shift), saved


def _backward(_: Backend, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    head, features, target_rows, others, total = saved
    factor, one = (cotangent / total)[:, None], jnp.ones((), f32)
    d_head = product(Scaled(others.turned, one), rounded((factor * features).T), f32, long=True)
    expected = product(Scaled(others.plain, one), head, f32, long=True)
    d_features = factor * (expected - others.total[:, None] * target_rows)
    return Head._make((d_head, None, None, None)), d_features.astype(features.dtype), None


cross_entropy.defvjp(_forward, _backward)


def _without_targets(logits: Array, targets: Array) -> Array:
    return jnp.where(targets[:, None] == jnp.arange(logits.shape[1])[None], -jnp.inf, logits)


def _better_shift(guess: Array, total: Array, maximum: Array) -> Array:
    """The guess, unless the row's sum does not fit the format. If not even float32 holds it, the maximum must do."""
    return jnp.where(total <= MOST[WIDE], guess, jnp.where(jnp.isfinite(total), guess + jnp.log(total), maximum) - LIFT)


def _xla(x: Scaled, head: Scaled, targets: Array, guess: Array) -> _Exponentials:
    logits = _without_targets(product(x, head, f32), targets)
    shift = _better_shift(guess, jnp.exp(logits - guess[:, None]).sum(axis=1), logits.max(axis=1))
    values = jnp.exp(logits - shift[:, None])
    stored = rounded(values, jnp.ones((), f32), WIDE).values
    return _Exponentials(stored, stored.T, shift, values.sum(axis=1))


def _pallas(x: Scaled, head: Scaled, targets: Array, guess: Array) -> _Exponentials:
    tokens, (vocab, width) = len(targets), head.values.shape
    first, second = Shape(tokens, vocab, width), Shape(tokens, vocab, width, REPEATED_TILES)
    # In a loop, XLA would slice the targets inside the kernels' calls. `in_place` says why it must not.
    unit, targets = x.unit * head.unit, lax.optimization_barrier(targets.astype(jnp.int32))
    has_target = (targets.reshape(-1, PIECE, 1) // COLUMNS == jnp.arange(vocab // COLUMNS)[None, None]).any(axis=1)
    operands = x.values, head.values, LOG2_E * unit[None], targets, has_target.astype(jnp.int32)

    def fp8_head(*refs: Ref, **smem: Ref) -> None:
        _write(Block(first, smem), *refs)

    write = [((tokens, vocab), WIDE), ((vocab, tokens), WIDE), *[((first.runs, tokens), f32)] * 2]
    *stored, totals, maxima = first.kernel(fp8_head, write, FINE, WIDE)(*operands, guess)
    total = totals.sum(axis=0)
    shift = _better_shift(guess, total, unit * maxima.max(axis=0))
    repeats = (shift != guess).reshape(-1, ROWS).any(axis=1)
    plain, turned = to_refs(stored)

    def fp8_head_again(repeats: Ref, *refs: Ref, **smem: Ref) -> None:
        block = Block(second, smem)
        pl.when(repeats[block.band] != 0)(lambda: _write(block, *refs[:-1], plain, turned, refs[-1], None))

    again = second.kernel(fp8_head_again, ((second.runs, tokens), f32), FINE, WIDE)
    totals = again(repeats.astype(jnp.int32), *operands, shift)
    return _Exponentials(*from_refs((plain, turned)), shift, jnp.where(shift != guess, totals.sum(axis=0), total))  # type: ignore[call-arg]


def _write(block: Block, *refs: Ref) -> None:
    x, head, factor, targets, has_target, shifts, plain, turned, totals, maxima = refs

    def begin() -> tuple[Array, ...]:
        zeros = mosaic.zeros(PIECE, 8)
        return factor[0], mosaic.per_row(shifts.at[block.rows], 8) * LOG2_E, zeros, zeros - jnp.inf

    def finish(carry: tuple[Array, ...], tile: Array, logits: Array, take: Any) -> tuple[Array, ...]:
        scale, shift, total, maximum = carry

        def without_targets() -> Array:
            place = mosaic.per_row(targets.at[block.rows], 8) - tile * COLUMNS - mosaic.index(1, (PIECE, 8))
            parts = [jnp.where(place == at, -jnp.inf, logits[:, at : at + 8]) for at in range(0, COLUMNS, 8)]
            return jnp.concatenate(parts, axis=1)

        others = lax.cond(has_target[lax.div(block.rows.start, PIECE), tile] != 0, without_targets, lambda: logits)
        for index in range(COLUMNS // PIECE):
            parts = [piece(others, index)[:, start : start + 8] for start in range(0, PIECE, 8)]
            values = [jnp.exp2(part * scale - shift) for part in parts]
            block.store_both_ways(plain, turned, tile * COLUMNS + index * PIECE, jnp.concatenate(values, axis=1))
            total = sum(values, total)
            maximum = functools.reduce(jnp.maximum, parts, maximum)
        return scale, shift, total, maximum

    def end(carry: tuple[Array, ...]) -> None:
        totals[block.run, block.rows] = carry[2].sum(axis=1)
        if maxima is not None:
            maxima[block.run, block.rows] = carry[3].max(axis=1)

    block.multiply(x, head, finish, begin=begin, end=end)
