"""The programs of a model shape. The seed, the learning rate and the votes are arguments, so runs share them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import hydra_jax
from benchmarks.recall_tasks import SPAN
from hydra_jax.htm import Recall
from hydra_jax.model.language_model import LanguageModel, outline, weights_of
from hydra_jax.training.optimizer import apply_gradients, make_optimizer

RECIPE = hydra_jax.preset("tiny").optimizer


class Programs(NamedTuple):
    initialize: Any
    """seed -> state"""
    step: Any
    """state, tokens, recall, learning rate -> state"""
    score: Any
    """weights, validation rows, recall -> each token's loss"""
    guess: Any
    """weights, probe rows, recall -> the most likely tokens at the rows' ends"""


def backend_of(setup, model):
    return "cudnn" if setup.cudnn and "A" in model.pattern else "auto"


def lower_programs(setup, model, branch, bos, validation, probes):
    """Yields each of `Programs` as soon as it is lowered, for these validation and probe rows."""
    graph, _ = outline(model, branch, dtype=setup.dtype, backend=backend_of(setup, model))
    config = hydra_jax.Config(dtype=setup.dtype, optimizer=RECIPE)

    def read(weights, tokens, recalled, last=0):
        network = nnx.merge(graph, weights)
        features, _ = network.features(tokens[:, :-1], tokens[:, :-1] == bos)
        features, recalled = jax.tree.map(lambda x: x[:, -last:], (features, recalled))
        return network, features, network.mixture(features, recalled)

    def initialize(seed):
        weights = weights_of(LanguageModel(model, branch, rngs=nnx.Rngs(jax.random.key(seed))))
        return weights, make_optimizer(config).init(weights)

    def step(state, tokens, recalled, learning_rate):
        def mean_loss(weights):
            network, features, mixture = read(weights, tokens, recalled)
            scored = tokens[:, 1:] != bos
            shares = scored / jnp.maximum(scored.sum(), 1)
            return network.loss(features, mixture, tokens[:, 1:], shares, chunk=setup.loss_chunk)

        gradients = jax.grad(mean_loss)(state[0])
        norm = optax.tree.norm(gradients)
        gradients = optax.tree.scale(jnp.minimum(1, RECIPE.clip_norm / norm), gradients)
        return apply_gradients(config, *state, gradients, learning_rate / RECIPE.learning_rate, jnp.isfinite(norm))

    def score(weights, tokens, recalled):
        network, features, mixture = read(weights, tokens, recalled)
        return network.token_losses(features, mixture, tokens[:, 1:], chunk=setup.loss_chunk)

    def guess(weights, tokens, recalled):
        network, features, mixture = read(weights, tokens, recalled, SPAN)
        return network.logits(features, mixture).argmax(-1)

    def in_batches(function, weights, *inputs):
        batches = jax.tree.map(lambda x: x.reshape(-1, setup.rows, *x.shape[1:]), inputs)
        return jax.lax.collapse(jax.lax.map(lambda batch: function(weights, *batch), batches), 0, 2)

    def inputs(rows, columns):
        tokens, each = jax.ShapeDtypeStruct((rows, columns), jnp.int32), (rows, columns - 1)
        if branch is None:
            return tokens, None
        votes = (*each, branch.voters * branch.cells)
        return tokens, Recall(*map(jax.ShapeDtypeStruct, (votes, votes, each), ("int32", "uint8", "float32")))

    first = jax.jit(initialize).lower(jax.ShapeDtypeStruct((), jnp.int32))
    yield first
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first.out_info)
    rate = jax.ShapeDtypeStruct((), jnp.float32)
    yield jax.jit(step, donate_argnums=0).lower(state, *inputs(setup.rows, setup.length + 1), rate)
    for function, rows in ((score, validation), (guess, probes)):
        yield jax.jit(functools.partial(in_batches, function)).lower(state[0], *inputs(*rows.shape))
