"""The training state, and the compiled functions that create and advance it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

from hydra_jax.compilation import REPEATABLE
from hydra_jax.config import Config
from hydra_jax.htm import Recall
from hydra_jax.model import LanguageModel, Weights
from hydra_jax.model.language_model import outline, weights_of
from hydra_jax.training.optimizer import apply_gradients, make_optimizer


class TrainState(NamedTuple):
    """Everything on the device that a step changes. Each field is a separate item of a checkpoint."""

    weights: Weights
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    """Means are over the scored tokens. The last two are None without the memory branch."""

    loss: Float[Array, ""]
    grad_norm: Float[Array, ""]
    """Before clipping."""
    gate: Float[Array, ""] | None
    anomaly: Float[Array, ""] | None


def initial_state(config: Config) -> TrainState:
    """Random weights and a fresh optimizer, made on the device by one program."""

    @jax.jit
    def initialize(seed: Array) -> TrainState:
        weights = weights_of(LanguageModel(config.model, config.branch, rngs=nnx.Rngs(jax.random.key(seed))))
        return TrainState(weights, make_optimizer(config).init(weights))

    state: TrainState = initialize(config.seed)
    return state


def state_shapes(config: Config) -> TrainState:
    """The state's shapes and dtypes, with nothing allocated."""
    _, weights = outline(config.model, config.branch)
    return TrainState(weights, jax.eval_shape(make_optimizer(config).init, weights))


def compile_step(config: Config, bos: int) -> jax.stages.Compiled:
    """`trace_step`, compiled for the default device."""
    lowered: jax.stages.Lowered = trace_step(config, bos).lower()
    return lowered.compile({} if config.autotune else REPEATABLE)


def trace_step(config: Config, bos: int) -> jax.stages.Traced:
    """Traces `step(state, tokens, recalled, rate) -> (state, StepMetrics)`, which takes over the old state's memory.

    `tokens` is int32 [batch, length + 1]. `recalled` is the memory's `Recall` for its inputs, or None without the
    branch. `rate` is the schedule's share of the peak learning rate: as an argument, it lets one cached program serve
    every budget. If the loss or the gradient's norm is not finite, the state comes back unchanged.
    """
    graph, _ = outline(config.model, config.branch, dtype=config.dtype, backend=config.backend, remat=config.remat)

    def partial_loss(
        weights: Weights, tokens: Array, recalled: Recall | None, shares: Array
    ) -> tuple[Array, Array | None]:
        model = nnx.merge(graph, weights)
        features, _ = model.features(tokens[:, :-1], tokens[:, :-1] == bos)
        mixture = model.mixture(features, recalled)
        gate = None if mixture is None else jnp.sum(shares * mixture.gate)
        return model.loss(features, mixture, tokens[:, 1:], shares, chunk=config.loss_chunk), gate

    def accumulate(weights: Weights, *batch: Any) -> Any:
        one_pass = jax.value_and_grad(partial_loss, has_aux=True)
        if config.passes == 1:
            return one_pass(weights, *batch)
        zeros = (jnp.zeros(()), None if config.no_htm else jnp.zeros(())), jax.tree.map(jnp.zeros_like, weights)
        parts = jax.tree.map(lambda x: x.reshape(config.passes, -1, *x.shape[1:]), batch)
        return jax.lax.scan(lambda sums, part: (optax.tree.add(sums, one_pass(weights, *part)), None), zeros, parts)[0]

    def train_step(
        state: TrainState, tokens: Int[Array, "batch length+1"], recalled: Recall | None, rate: Float[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        # Shares of the whole batch's mean, so that the passes simply add up however many tokens each one scores.
        scored = tokens[:, 1:] != bos
        shares = scored / jnp.maximum(scored.sum(), 1)
        (loss, gate), gradients = accumulate(state.weights, tokens, recalled, shares)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(gradients)
            gradients = optax.tree.scale(jnp.minimum(1, config.optimizer.clip_norm / norm), gradients)
            finite = jnp.isfinite(loss) & jnp.isfinite(norm)
            state = TrainState(*apply_gradients(config, *state, gradients, rate, finite))
        anomaly = None if recalled is None else jnp.sum(shares * recalled.anomaly)
        return state, StepMetrics(loss, norm, gate, anomaly)

    tokens = jax.ShapeDtypeStruct((config.batch, config.length + 1), jnp.int32)
    operands = state_shapes(config), tokens, _recall_shapes(config), jax.ShapeDtypeStruct((), jnp.float32)
    return jax.jit(train_step, donate_argnums=0).trace(*operands)


def _recall_shapes(config: Config) -> Recall | None:
    if config.no_htm:
        return None
    tokens, votes = (config.batch, config.length), config.htm.voters * config.htm.cells
    shapes: Any = map(jax.ShapeDtypeStruct, [(*tokens, votes), (*tokens, votes), tokens], ["int32", "uint8", "float32"])
    return Recall._make(shapes)
