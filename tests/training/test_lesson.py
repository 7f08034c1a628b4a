import dataclasses

import jax
import numpy as np
from micro_run import MICRO_MEMORY, micro_config

from hydra_jax import htm
from hydra_jax.data import TokenBatch
from hydra_jax.model.abstract import abstract_model, assemble
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.training import lesson, synthetic
from hydra_jax.training.step import initial_state, weighted_loss

CONFIG = micro_config("", "", memory=dataclasses.replace(MICRO_MEMORY, capacity=100_000))
show = jax.jit(lambda stream, batch: lesson.recall_and_learn(stream, batch, CONFIG, ONE_DEVICE))


def random_batch(length):
    return TokenBatch.of_text(np.random.default_rng(0).permutation(280)[: 4 * (length + 1)].reshape(4, -1), 287)


def test_a_batch_recalls_only_its_quotes_until_it_has_been_learned():
    batch = random_batch(CONFIG.length)
    first, stream = show(lesson.empty_stream(CONFIG), batch)
    second, _ = show(stream, batch)
    for votes, known in (first, range(1, lesson.QUOTE)), (second, range(1, CONFIG.length)):
        right = np.asarray(votes.successors == batch.targets[..., None]).any(-1)
        assert [np.flatnonzero(row).tolist() for row in right] == [list(known)] * 4


def test_only_the_readout_learns_from_the_stream_and_the_loss_leaves_it_out():
    batch, graph, state = random_batch(CONFIG.length), abstract_model(CONFIG).graph, initial_state(CONFIG)
    codes = htm.initial_state(CONFIG.htm, synthetic.fingerprints(CONFIG)).codes
    recalled, (votes, _) = htm.recall(CONFIG.htm, codes, batch.inputs), show(state.stream, batch)

    @jax.jit
    @jax.value_and_grad
    def loss(weights, votes):
        return weighted_loss(assemble(graph, weights), batch, recalled, 32, votes)[0]

    silent = jax.tree.map(np.zeros_like, votes)
    (value, gradients), (plain_value, plain) = (loss(state.weights, each) for each in (votes, silent))
    assert gradients.pop("long_readout")["gate_signals"][0] < 0  # Every vote is right, so it should trust them more.
    assert not np.any(plain.pop("long_readout")["gate_signals"])
    jax.tree.map(np.testing.assert_array_equal, (value, gradients), (plain_value, plain))
