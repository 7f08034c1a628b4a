import dataclasses
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from memory_cases import assert_identical

from hydra_jax import htm
from hydra_jax.base.errors import HydraError

VOCAB, BOS, WIDTH = 300, 299, 16
CONFIG = htm.HtmConfig(
    cells=8, period=5, regions=24, pooler=htm.PoolerConfig(groups=8), retina=htm.RetinaConfig(side=32)
)
FINGERPRINTS = np.random.default_rng(0).random((VOCAB, 1024)).argsort(1)[:, :20].astype(np.uint16)


class Batch(NamedTuple):
    tokens: jax.Array


@pytest.fixture(scope="module")
def state():
    return htm.initial_state(CONFIG, FINGERPRINTS)


def some_tokens(rows, length, seed=0, distinct=6):
    rng = np.random.default_rng(seed)
    return np.where(rng.random((rows, length)) < 0.03, BOS, rng.integers(distinct, size=(rows, length))).astype("i4")


def recall(state, tokens, config=CONFIG):
    return htm.recall(config, state.codes, tokens, tokens == BOS)


def take(tree, *index):
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def test_later_tokens_change_nothing_earlier(state):
    tokens = some_tokens(4, 40)
    before = recall(state, tokens)
    for cut in (1, 17, 39):
        after = recall(state, np.concatenate([tokens[:, :cut], (tokens[:, cut:] + 1) % 6], axis=1))
        assert_identical(take(after, *np.s_[:, :cut]), take(before, *np.s_[:, :cut]))
        assert (after.successors != before.successors).any()


def test_nothing_crosses_a_document_boundary(state):
    first, second = np.random.default_rng(0).integers(4, size=(2, 4, 40), dtype="i4")
    second[:, 0] = BOS
    packed = recall(state, np.concatenate([first, second], axis=1))
    assert_identical(take(packed, *np.s_[:, 40:]), recall(state, second))


def test_rows_are_independent_at_any_batch_size(state):
    tokens = some_tokens(7, 40)
    whole = recall(state, tokens)
    assert_identical(recall(state, tokens, dataclasses.replace(CONFIG, regions=3)), whole)
    assert_identical(recall(state, tokens[3:]), take(whole, slice(3, None)))


def test_decoding_token_by_token_equals_one_call(state):
    tokens = some_tokens(4, 40)
    regions, steps = htm.empty_regions(CONFIG, 4), []
    for t in range(40):
        step, regions = htm.recall_from(CONFIG, state.codes, regions, tokens[:, [t]], tokens[:, [t]] == BOS)
        steps.append(step)
    assert_identical(jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *steps), recall(state, tokens))


def train(state, step, config=CONFIG, place=jax.device_put):
    batches = [Batch(place(some_tokens(8, 21, seed, distinct=20 + 20 * seed))) for seed in range(step, 12)]
    return list(htm.with_recall(batches, config, state, FINGERPRINTS, step=step, bos=BOS))


def test_the_pooler_is_frozen_within_a_period_and_learns_at_its_end(state):
    counts = np.zeros(VOCAB, int)
    for step, (batch, recalled, after) in enumerate(train(state, 0), 1):
        inputs = np.asarray(batch.tokens[:, :-1])
        assert_identical(recalled, recall(state, inputs))
        counts += np.bincount(inputs.ravel(), minlength=VOCAB)
        if step % CONFIG.period:
            assert_identical((after.pooler, after.codes), (state.pooler, state.codes))
        else:
            assert_identical(after.pooler, state.pooler.learn(FINGERPRINTS, state.codes[..., None], counts > 0))
            assert (after.codes != state.codes).any()
            counts[:] = 0
        np.testing.assert_array_equal(after.counts, counts)
        state = after
    assert step == 12


def test_resuming_is_exact_however_far_ahead_the_branch_ran(state):
    whole = train(state, 0)
    for step in range(1, 12):
        assert_identical(train(jax.device_get(whole[step - 1][2]), step), whole[step:])
    assert_identical(train(state, 0, dataclasses.replace(CONFIG, regions=1)), whole)


def test_a_mesh_changes_nothing():
    paths = os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[2])])
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", "import test_branch; test_branch.on_a_mesh()"], env=env, check=True)


def on_a_mesh():
    expected = jax.device_get(train(htm.initial_state(CONFIG, FINGERPRINTS), 6))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "fsdp"))):
        state = htm.initial_state(CONFIG, FINGERPRINTS)
        got = train(state, 6, place=lambda tokens: jax.device_put(tokens, jax.P(("data", "fsdp"))))
        assert got[0][1].levels.sharding.shard_shape(got[0][1].levels.shape)[0] == 2
        assert_identical(jax.device_get(got), expected)


def test_state_shapes_and_config_describe_a_stored_run(state):
    assert htm.HtmConfig.from_dict(dataclasses.asdict(CONFIG)) == CONFIG
    described = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(htm.state_shapes(CONFIG, VOCAB))]
    assert described == [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)]
    with pytest.raises(HydraError, match=r"--htm.pooler.winners must be 1, not 2"):
        htm.HtmConfig(pooler=htm.PoolerConfig(winners=2))


def test_column_usage_is_the_share_of_columns_in_even_use():
    codes = np.tile(np.arange(16, dtype=np.uint8)[:, None], (3, 8))
    assert htm.column_usage(CONFIG, codes) == pytest.approx(16 / 64)


def noisy_readout():
    readout = htm.Readout(WIDTH)
    readout.gate_hidden[...] = jax.random.normal(jax.random.key(0), (WIDTH,))
    return readout


def test_the_loss_and_the_whole_distribution_agree(state):
    tokens = some_tokens(4, 41)
    recalled, targets = recall(state, tokens[:, :-1]), tokens[:, 1:]
    rng = np.random.default_rng(0)
    hidden, logits = rng.standard_normal((4, 40, WIDTH), "f4"), 3 * rng.standard_normal((4, 40, VOCAB), "f4")

    def at_targets(values):
        return jnp.take_along_axis(values, targets[..., None], -1)[..., 0]

    def cheap(readout, hidden, logits):
        return readout(hidden, recalled).at(targets).losses(-at_targets(jax.nn.log_softmax(logits))).sum()

    def whole(readout, hidden, logits):
        return -at_targets(readout(hidden, recalled).log_probabilities(logits)).sum()

    results = [jax.jit(jax.value_and_grad(f, (0, 1, 2)))(noisy_readout(), hidden, logits) for f in (cheap, whole)]
    for left, right in zip(*map(jax.tree.leaves, results), strict=True):
        assert np.isfinite(left).all() and np.any(left)
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-5)

    mixture = noisy_readout()(hidden, recalled)
    expected = (1 - np.asarray(mixture.gate))[..., None] * np.asarray(jax.nn.softmax(logits))
    expected += np.einsum(
        "rtn,rtnv->rtv", np.exp(mixture.log_votes), np.asarray(jax.nn.one_hot(mixture.successors, VOCAB))
    )
    np.testing.assert_allclose(np.exp(mixture.log_probabilities(logits)), expected, rtol=1e-4)
    np.testing.assert_allclose(expected.sum(-1), 1, rtol=1e-5)
    np.testing.assert_array_equal(mixture.gate > 0, recalled.levels.any(-1))


@pytest.mark.parametrize("opinion", [0, -1e6])
def test_a_repeat_is_trusted_whatever_the_hidden_state_says(state, opinion):
    tokens = np.tile(np.random.default_rng(0).integers(BOS, size=(4, 64), dtype="i4"), 2)
    readout = htm.Readout(WIDTH)
    readout.gate_hidden[...] = jnp.full(WIDTH, opinion, jnp.float32)
    mixture = nnx.jit(htm.Readout.__call__)(readout, jnp.ones((4, 127, WIDTH)), recall(state, tokens[:, :-1]))
    losses = mixture.at(tokens[:, 1:]).losses(jnp.full((4, 127), np.log(4096)))
    assert losses[:, 63:].mean() < 0.5 * losses[:, :63].mean()


@pytest.mark.gpu
def test_training_on_the_gpu_kernels_equals_xla(state):
    batches = [Batch(jax.device_put(some_tokens(8, 21, seed))) for seed in range(7)]
    runs = (htm.with_recall(batches, CONFIG, state, FINGERPRINTS, step=0, bos=BOS, backend=b) for b in ("auto", "xla"))
    assert_identical(*map(list, runs))
