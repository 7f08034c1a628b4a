"""The update rule and its learning-rate schedule."""

import collections
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from hydra_jax.config import Config, OptimizerConfig
from hydra_jax.model import Role, Weights
from hydra_jax.runtime.sharding import Specs, on_whole_matrices, split_axis, whole_shape

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic, which takes singular values to about 0.7-1.2.
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2
ADAM_EPSILON = 1e-10  # Gradients of a mean over 262,144 tokens are small enough for 1e-8 to damp them.
GROUPS = {Role.MATRIX: "hidden", Role.HEAD: "head", Role.EMBEDDING: "embedding", Role.SCALAR: "other"}
"""Each role's update rule, by the name under which checkpoints hold its state."""


def schedule(config: OptimizerConfig, step: int, steps: int) -> float:
    """The learning rate of `step`, counted from 1, as a share of the peak: warm-up, hold, and decay to zero."""
    rising = step / max(config.warmup * steps, 1)
    falling = (steps + 1 - step) / max(config.decay * steps, 1)
    return min(rising, 1.0, falling)


def apply_gradients(
    config: Config,
    roles: Any,
    weights: Weights,
    state: optax.OptState,
    gradients: Weights,
    rate: Array,
    applies: Bool[Array, ""],
    specs: Specs = None,
) -> tuple[Weights, optax.OptState]:
    """One update at `rate` times the peak learning rate, or, unless `applies`, the weights and state as they were.

    The moments are held by a zero gradient and a decay of one. Selecting between their old and new values would make
    XLA copy them, and a GPU would take a `cond`'s predicate to the host.
    """
    gradients = jax.tree.map(lambda gradient: jnp.where(applies, gradient, 0), gradients)
    updates, after = make_optimizer(config, roles, applies, specs).update(gradients, state, weights)
    # The state's scalars are Adam's step counts.
    state = jax.tree.map(lambda new, old: new if new.ndim else jnp.where(applies, new, old), after, state)
    return optax.tree.where(applies, optax.tree.add_scale(weights, rate, updates), weights), state


def make_optimizer(
    config: Config, roles: Any, decays: Bool[Array, ""] | bool = True, specs: Specs = None
) -> optax.GradientTransformation:
    """The updates at the peak learning rate, from clipped gradients. `roles` and `specs` describe each weight."""
    options = config.optimizer
    beta1, beta2, momentum = (jnp.where(decays, rate, 1) for rate in (options.beta1, options.beta2, options.momentum))

    def descend(direction: optax.GradientTransformation, rate: float, decay: float) -> optax.GradientTransformation:
        return optax.chain(direction, optax.add_decayed_weights(decay), optax.scale(-rate))

    adam = optax.scale_by_adam(beta1, beta2, ADAM_EPSILON)
    muon = optax.chain(optax.trace(momentum, nesterov=True), _scale_by_orthogonalizing(config.dtype, specs))
    rules = {
        "hidden": descend(muon if options.name == "muon" else adam, options.learning_rate, options.weight_decay),
        "head": descend(adam, options.learning_rate, options.weight_decay),
        "embedding": descend(adam, options.embedding_learning_rate, 0.0),
        "other": descend(adam, options.learning_rate, 0.0),
    }
    return optax.partition(rules, jax.tree.map(GROUPS.__getitem__, roles))


def orthogonalize(matrices: Float[Array, "count m n"], dtype: DTypeLike) -> Float[Array, "count m n"]:
    """Moves each matrix's singular values close to one, by Newton-Schulz iterations in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    a, b, c = NEWTON_SCHULZ
    x: Array = (matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-12)).astype(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x


def _scale_by_orthogonalizing(dtype: DTypeLike, specs: Specs) -> optax.GradientTransformation:
    """Muon's direction, at the size of an AdamW update. Matrices of one shape share their matmuls."""
    axes = {path: split_axis(spec) for path, spec in jax.tree.leaves_with_path(specs)}

    @jax.named_scope("muon")
    def update(updates: Any, _: Any) -> Any:
        matrices, structure = jax.tree.flatten(updates)
        by_shape = collections.defaultdict(list)
        for index, (path, matrix) in enumerate(jax.tree.leaves_with_path(updates)):
            by_shape[matrix.shape, axes.get(path)].append(index)
        for (shape, axis), indices in by_shape.items():
            stack = jnp.stack([matrices[index] for index in indices])
            directions = on_whole_matrices(functools.partial(orthogonalize, dtype=dtype), stack, axis)
            size = ADAMW_UPDATE_RMS * math.sqrt(max(whole_shape(shape, axis)))
            for index, direction in zip(indices, directions, strict=True):
                matrices[index] = direction.astype(jnp.float32) * size
        return jax.tree.unflatten(structure, matrices)

    return optax.stateless(update)
