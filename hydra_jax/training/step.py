"""The training state, and the compiled functions that create and advance it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from hydra_jax.compilation import REPEATABLE, without_collecting
from hydra_jax.config import Config
from hydra_jax.data import TokenBatch
from hydra_jax.htm import Recall
from hydra_jax.mesh import sharding
from hydra_jax.mesh.sharding import ONE_DEVICE, ROWS, WHOLE, Placement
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


def initial_state(config: Config, placement: Placement = ONE_DEVICE) -> TrainState:
    """Random weights and a fresh optimizer, made in place by one program. They do not depend on the mesh."""

    @functools.partial(jax.jit, out_shardings=jax.tree.map(lambda x: x.sharding, state_shapes(config, placement)))
    def initialize(seed: Array) -> TrainState:
        weights = weights_of(LanguageModel(config.model, config.branch, rngs=nnx.Rngs(jax.random.key(seed))))
        return TrainState(weights, make_optimizer(config).init(weights))

    state: TrainState = initialize(config.seed)
    return state


def state_shapes(config: Config, placement: Placement = ONE_DEVICE) -> TrainState:
    """The state's shapes, dtypes and shardings, with nothing allocated."""
    _, weights = outline(config.model, config.branch)
    # Making the optimizer is traced too: run, it would wait seconds for a GPU to claim its memory.
    state = TrainState(weights, jax.eval_shape(lambda weights: make_optimizer(config).init(weights), weights))
    return placement.shapes(state, placement.specs(state))


def compile_step(config: Config, bos: int, placement: Placement = ONE_DEVICE) -> jax.stages.Compiled:
    """`trace_step`, compiled."""
    return lower_step(config, bos, placement)()


def lower_step(config: Config, bos: int, placement: Placement = ONE_DEVICE) -> Callable[[], jax.stages.Compiled]:
    """Does Python's part of `compile_step`, and returns XLA's, which any thread may run."""
    with without_collecting():
        lowered: jax.stages.Lowered = trace_step(config, bos, placement).lower()
    return functools.partial(lowered.compile, {} if config.autotune else REPEATABLE)


def trace_step(config: Config, bos: int, placement: Placement = ONE_DEVICE) -> jax.stages.Traced:
    """Traces `step(state, batch, recalled, rate) -> (state, StepMetrics)`, which takes over the old state's memory.

    `recalled` is the memory's `Recall` for the batch's inputs, or None without the
    branch. `rate` is the schedule's share of the peak learning rate: as an argument, it lets one cached program serve
    every budget. If the loss or the gradient's norm is not finite, the state comes back unchanged.
    """
    shapes, passes = state_shapes(config, placement), config.passes_on(placement.devices)
    specs, loss_of_whole_weights = placement.specs(shapes), pass_loss(config, bos)

    def partial_loss(weights: Weights, *part: Any) -> tuple[Array, Array | None]:
        return loss_of_whole_weights(sharding.gather(weights, specs.weights, config.dtype), *part)

    def accumulate(weights: Weights, *batch: Any) -> Any:
        one_pass = jax.value_and_grad(partial_loss, has_aux=True)
        if passes == 1:
            return one_pass(weights, *batch)
        zeros = (jnp.zeros(()), None if config.no_htm else jnp.zeros(())), jax.tree.map(jnp.zeros_like, weights)
        parts = jax.tree.map(lambda x: x.reshape(passes, -1, *x.shape[1:]), batch)
        return jax.lax.scan(lambda sums, part: (optax.tree.add(sums, one_pass(weights, *part)), None), zeros, parts)[0]

    def train_step(
        state: TrainState, batch: TokenBatch, recalled: Recall | None, rate: Float[Array, ""]
    ) -> tuple[TrainState, StepMetrics]:
        # Shares of the whole batch's mean, so that passes and devices simply add up however many tokens each scores.
        shares = batch.weights / jnp.maximum(placement.total(batch.weights.sum()), 1)
        sums, gradients = accumulate(state.weights, batch.tokens, recalled, shares)
        loss, gate = placement.total(sums)
        with jax.named_scope("optimizer"):
            gradients = sharding.sum_gradients(placement, gradients, specs.weights)
            norm = sharding.global_norm(gradients, specs.weights)
            gradients = optax.tree.scale(jnp.minimum(1, config.optimizer.clip_norm / norm), gradients)
            finite = jnp.isfinite(loss) & jnp.isfinite(norm)
            state = TrainState(*apply_gradients(config, *state, gradients, rate, finite, specs.weights))
        anomaly = None if recalled is None else placement.total(jnp.sum(shares * recalled.anomaly))
        return state, StepMetrics(loss, norm, gate, anomaly)

    inputs = placement.shapes(input_shapes(config, config.batch), ROWS)
    rate = placement.shapes(jax.ShapeDtypeStruct((), jnp.float32), WHOLE)
    on_shards = placement.on_shards(train_step, (specs, ROWS, ROWS, WHOLE), (specs, WHOLE))
    return jax.jit(on_shards, donate_argnums=0).trace(shapes, *inputs, rate)


def pass_loss(config: Config, bos: int) -> Callable[[Weights, Array, Recall | None, Array], tuple[Array, Array | None]]:
    """One pass: from whole weights, tokens, their recall and each target's share, the sums of the loss and the gate."""
    graph, _ = outline(config.model, config.branch, dtype=config.dtype, backend=config.backend, remat=config.remat)

    def loss(weights: Weights, tokens: Array, recalled: Recall | None, shares: Array) -> tuple[Array, Array | None]:
        model = nnx.merge(graph, weights)
        features, _ = model.features(tokens[:, :-1], tokens[:, :-1] == bos)
        mixture = model.mixture(features, recalled)
        gate = None if mixture is None else jnp.sum(shares * mixture.gate)
        return model.loss(features, mixture, tokens[:, 1:], shares, chunk=config.loss_chunk), gate

    return loss


def input_shapes(config: Config, rows: int) -> tuple[TokenBatch, Recall | None]:
    """The batch and the recall of this many rows."""
    each, votes = (rows, config.length), config.htm.voters * config.htm.cells
    batch = TokenBatch(*map(jax.ShapeDtypeStruct, [(rows, config.length + 1), each, each], ["int32", bool, "float32"]))
    if config.no_htm:
        return batch, None
    shapes: Any = map(jax.ShapeDtypeStruct, [(*each, votes), (*each, votes), each], ["int32", "uint8", "float32"])
    return batch, Recall._make(shapes)
