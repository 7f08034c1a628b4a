import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from micro_run import MICRO_HTM, MICRO_MODEL

from hydra_jax import MemoryConfig, preset
from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.data import TokenBatch
from hydra_jax.htm import Recall
from hydra_jax.model import LanguageModel, initialization, pointer
from hydra_jax.model.abstract import Shape, abstract_model, assemble, weights_of
from hydra_jax.model.input_memories import addresses, best_vote, sites
from hydra_jax.model.language_model import prompt
from hydra_jax.model.size import parameter_count, table_parameters

MODEL = dataclasses.replace(MICRO_MODEL, layers=2)
MEMORY = MemoryConfig(table_rows=64, pointer_window=12)
BOS = MODEL.vocab_size - 1
CODES = np.random.default_rng(0).integers(32, size=(MODEL.vocab_size, 8), dtype=np.uint8)
TOKENS = np.random.default_rng(1).integers(4, size=(2, 41), dtype=np.int32)
TOKENS[0, [0, 17, 18]] = TOKENS[1, 30] = BOS
BATCH = TokenBatch.of_text(TOKENS, BOS)
logits_of = jax.jit(LanguageModel.__call__)


@pytest.fixture(scope="module")
def model():
    """Every weight is random, so that every memory has a say."""
    graph, shapes, _ = abstract_model(Shape(MODEL, MICRO_HTM, MEMORY))
    rng = np.random.default_rng(2)
    return assemble(graph, jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.4, x.shape), "f4"), shapes), CODES)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(pointer, "BLOCK", 16)


def test_the_fused_loss_and_its_gradient_are_those_of_the_logits(model):
    def fused(weights):
        model_ = assemble(nnx.graphdef(bare), weights, CODES)
        return model_.loss(*model_.forward(BATCH)[:2], BATCH.targets, BATCH.weights, chunk=32)

    def plain(weights):
        logits = assemble(nnx.graphdef(bare), weights, CODES)(BATCH.inputs, BATCH.starts)
        return jnp.sum(BATCH.weights * optax.softmax_cross_entropy_with_integer_labels(logits, BATCH.targets))

    bare = nnx.merge(*abstract_model(Shape(MODEL, MICRO_HTM, MEMORY))[:2])
    found, wanted = (jax.jit(jax.value_and_grad(loss))(weights_of(model)) for loss in (fused, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), found, wanted)
    for path, gradient in jax.tree.leaves_with_path(found[1]):
        assert np.abs(gradient).max() > 1e-6, path


def test_the_distribution_sums_to_one_and_sees_only_earlier_tokens_of_its_document(model):
    logits = logits_of(model, BATCH.inputs, BATCH.starts)
    np.testing.assert_allclose(np.exp(logits).sum(-1), 1, rtol=1e-5)
    other = BATCH.inputs.copy()
    other[0, 1:17], other[0, 33:] = 7, 9
    changed = logits_of(model, other, BATCH.starts)
    np.testing.assert_allclose(changed[0, 17:33], logits[0, 17:33], atol=1e-5)
    assert np.abs(changed[0, 33] - logits[0, 33]).max() > 0.01


def test_pieces_and_single_tokens_carry_on_as_one_pass_would(model):
    @jax.jit
    def read(model, tokens, starts, state):
        output = model.forward(prompt(tokens, starts), state)
        return model.logits(output.features, output.mixture), output.state

    state, pieces = model.initial_state(2), []
    for first, stop in [(0, 1), (1, 2), (2, 19), (19, 20), (20, 37), (37, 38), (38, 39), (39, 40)]:
        logits, state = read(model, BATCH.inputs[:, first:stop], BATCH.starts[:, first:stop], state)
        pieces.append(logits)
    np.testing.assert_allclose(np.hstack(pieces), logits_of(model, BATCH.inputs, BATCH.starts), atol=2e-5)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, model.initial_state(2))


def test_features_carries_the_input_memories_in_its_states(model):
    features, states = jax.jit(LanguageModel.features), model.initial_states(2)
    first, states = features(model, BATCH.inputs[:, :20], BATCH.starts[:, :20], states)
    second, _ = features(model, BATCH.inputs[:, 20:], BATCH.starts[:, 20:], states)
    np.testing.assert_allclose(np.hstack([first, second]), features(model, BATCH.inputs, BATCH.starts)[0], atol=2e-5)


def test_a_mixture_without_the_pointer_is_warned_of(model):
    with pytest.warns(UserWarning, match="leaves out this model's pointer"):
        model.mixture(np.zeros((1, MODEL.width)), None)


def test_the_pointer_votes_for_what_followed_the_matching_position_within_its_window():
    layer = pointer.Pointer(8, 4, rngs=nnx.Rngs(0))
    layer.key.kernel[...] *= 0
    layer.scalars[...] = jnp.array([20.0, 0.0, 4.0])
    tokens = np.array([[1, 2, 3, 1, 4, 5, 6, 2]])
    pointing, _ = layer(jax.nn.one_hot(tokens, 8), tokens, np.arange(8)[None])
    shares = np.exp(pointing.log_probabilities(jnp.zeros((1, 8, 8))))[0]
    assert shares[3, 2] > 0.99
    np.testing.assert_allclose(shares[7], 1 / 8, atol=0.01)  # The first 2 is six tokens back.


def test_memories_added_to_a_backbone_start_by_changing_nothing():
    whole = LanguageModel(MODEL, MICRO_HTM, memories=MEMORY, rngs=nnx.Rngs(0))
    graph, shapes, _ = abstract_model(Shape(MODEL))
    backbone = assemble(graph, {name: weights_of(whole)[name] for name in shapes})
    wanted = jax.nn.softmax(logits_of(backbone, BATCH.inputs, BATCH.starts))

    def distance():
        model = assemble(nnx.graphdef(whole), weights_of(whole), CODES)
        return np.abs(np.exp(logits_of(model, BATCH.inputs, BATCH.starts)) - wanted).sum(-1).max() / 2

    assert distance() > 0.1
    initialization.silence_memories(whole)
    assert distance() < 1e-3


@pytest.mark.parametrize(
    ("switch", "parts"),
    [
        ("tables", {"tables"}),
        ("shortcuts", {"shortcuts"}),
        ("previous_token", {"previous"}),
        ("pointer", {"pointer"}),
        ("vote_input", {"vote_input"}),
        ("htm", {"readout", "vote_input", "long_readout"}),
        ("long_term", {"long_readout"}),
    ],
)
def test_each_memory_has_its_own_switch(switch, parts):
    without = preset("tiny", memory=MemoryConfig(**{switch: False}))
    assert abstract_model(preset("tiny")).shapes.keys() - abstract_model(without).shapes.keys() == parts


def test_no_htm_leaves_the_backbone_alone_and_the_tables_are_counted_apart():
    config = preset("tiny")
    assert set(abstract_model(preset("tiny", no_htm=True)).shapes) == {"embedding", "blocks", "final_norm", "head"}
    assert table_parameters(config) == config.memory.table_rows * config.model.width
    assert 1 < parameter_count(config) / parameter_count(Shape(config.model)) < 1.05
    assert table_parameters(Shape(config.model, config.htm, HTM_ONLY)) == 0


def test_addresses_are_fixed_and_forget_what_came_before_the_document():
    def hashed(table, *phrase):
        key = table + 1
        for token in phrase:
            key = ((key ^ key >> 15) * 0x9E3779B1 + (token + 1) * 0x85EBCA6B) % 2**32
        return (key ^ key >> 16) % 1000 + 1000 * table

    found = addresses(jnp.array([[8, 9, 5, 6, 7]]), jnp.array([[0, 1, 2]]), 1000)[0].tolist()
    assert found[2] == [hashed(0, 7, 6), hashed(1, 7, 6), hashed(2, 7, 6, 5), hashed(3, 7, 6, 5)]
    assert found[0] == [hashed(0, 5, -1), hashed(1, 5, -1), hashed(2, 5, -1, -1), hashed(3, 5, -1, -1)]
    assert [list(sites(layers)) for layers in (1, 8, 12)] == [[0], [0, 2, 4, 6], [0, 3, 6, 9]]


def test_the_best_vote_weighs_numbers_against_context():
    successors = jnp.array([[[5, 5, 7, -1], [5, 5, 7, -1], [-1, -1, -1, -1]]])
    levels = jnp.array([[[1, 1, 1, 0], [1, 1, 33, 0], [0, 0, 0, 0]]], "u1")
    assert best_vote(Recall(successors, levels, jnp.zeros((1, 3)))).tolist() == [[5, 7, 0]]
