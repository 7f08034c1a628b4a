"""The training state, and the compiled functions that create and advance it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from hydra_jax.compilation import REPEATABLE
from hydra_jax.config import Config
from hydra_jax.model import LanguageModel, Weights
from hydra_jax.model.language_model import outline, weights_of
from hydra_jax.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    """Everything on the device that a step changes. Each field is a separate item of a checkpoint."""

    weights: Weights
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    """The mean loss in nats per scored token, and the gradient's global norm before clipping."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]


def initial_state(config: Config) -> TrainState:
    """Random weights and a fresh optimizer, made on the device by one program."""

    @jax.jit
    def initialize(seed: Array) -> TrainState:
        weights = weights_of(LanguageModel(config.model, rngs=nnx.Rngs(jax.random.key(seed))))
        return TrainState(weights, make_optimizer(config).init(weights))

    state: TrainState = initialize(config.seed)
    return state


def state_shapes(config: Config) -> TrainState:
    """The state's shapes and dtypes, with nothing allocated."""
    _, weights = outline(config.model)
    return TrainState(weights, jax.eval_shape(make_optimizer(config).init, weights))


def compile_step(config: Config, bos: int) -> jax.stages.Compiled:
    """`trace_step`, compiled for the default device."""
    lowered: jax.stages.Lowered = trace_step(config, bos).lower()
    return lowered.compile({} if config.autotune else REPEATABLE)


def trace_step(config: Config, bos: int) -> jax.stages.Traced:
    """Traces `step(state, tokens, rate) -> (state, StepMetrics)`, which takes over the old state's memory.

    `tokens` is int32 [batch, length + 1]. `rate` is the schedule's share of the peak learning rate: as an argument, it
    lets one cached program serve every budget.
    """
    graph, _ = outline(config.model, dtype=config.dtype, backend=config.backend)
    optimizer = make_optimizer(config)

    def partial_loss(weights: Weights, tokens: Array, shares: Array) -> Array:
        model = nnx.merge(graph, weights)
        features, _ = model.features(tokens[:, :-1], tokens[:, :-1] == bos)
        return model.loss(features, tokens[:, 1:], shares, chunk=config.loss_chunk)

    def loss_and_gradients(weights: Weights, tokens: Array) -> tuple[Array, Weights]:
        # Shares of the whole batch's mean, so that the passes simply add up however many tokens each one scores.
        scored = tokens[:, 1:] != bos
        shares = scored / jnp.maximum(scored.sum(), 1)
        one_pass = jax.value_and_grad(partial_loss)
        total: tuple[Array, Weights]
        if config.passes == 1:
            total = one_pass(weights, tokens, shares)
        else:
            total, _ = jax.lax.scan(
                lambda total, part: (jax.tree.map(jnp.add, total, one_pass(weights, *part)), None),
                (jnp.zeros(()), jax.tree.map(jnp.zeros_like, weights)),
                tuple(x.reshape(config.passes, -1, x.shape[1]) for x in (tokens, shares)),
            )
        return total

    def train_step(
        state: TrainState, tokens: Int[Array, "batch length+1"], rate: Float[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        loss, gradients = loss_and_gradients(state.weights, tokens)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(gradients)
            gradients = optax.tree.scale(jnp.minimum(1, config.optimizer.clip_norm / norm), gradients)
            updates, moments = optimizer.update(gradients, state.optimizer, state.weights)
            weights = optax.tree.add_scale(state.weights, rate, updates)
        return TrainState(weights, moments), StepMetrics(loss, norm)

    tokens = jax.ShapeDtypeStruct((config.batch, config.length + 1), jnp.int32)
    return jax.jit(train_step, donate_argnums=0).trace(state_shapes(config), tokens, jax.ShapeDtypeStruct((), "f4"))
