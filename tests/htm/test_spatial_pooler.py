import dataclasses

import jax
import numpy as np
import pytest
from memory_cases import assert_identical

from hydra_jax.base.errors import HydraError
from hydra_jax.htm import PoolerConfig, SpatialPooler
from hydra_jax.htm import pooler as pooler_module
from pallas_kernels.inhibition import reference

INPUTS, BITS = 1024, 20
GROUPED = PoolerConfig(groups=4, columns=32, boost=0.5)


def random_sdrs(count, seed=0, inputs=INPUTS, bits=BITS):
    return np.random.default_rng(seed).random((count, inputs)).argsort(1)[:, :bits]


def dense(sdrs, size):
    return np.stack([np.isin(np.arange(size), sdr) for sdr in sdrs]).astype(np.float64)


def nearest(numerator, denominator):
    return np.floor(numerator / denominator + 0.5).astype(np.int64)


def check_against_numpy(config, count):
    """Two rounds, so that the second meets boosts and thresholds."""
    pooler = SpatialPooler.create(config, inputs=INPUTS)
    sdrs = random_sdrs(count)
    sdrs[0, 5:], sdrs[1, 1] = -1, sdrs[1, 0]
    present = np.arange(count) % 5 > 0
    on, fair = dense(sdrs, INPUTS), round(4096 * config.winners / config.columns)
    for _ in range(2):
        old = jax.tree.map(lambda array: np.asarray(array, np.int64), pooler)
        scores = (on @ (old.permanences >= 2**15).T) * old.boosts - old.thresholds
        winners = pooler(sdrs)
        np.testing.assert_array_equal(winners, reference.inhibit(scores, groups=config.groups, k=config.winners))

        pooler = pooler.learn(sdrs, winners, present)
        active = np.asarray(winners) + config.columns * np.arange(config.groups)[:, None]
        won = dense(active.reshape(count, -1), len(old.duties))[present]
        wins = won.sum(0)[:, None]
        share = nearest(4096 * won.T @ on[present], np.maximum(wins, 1))
        change = nearest((3277 + 66) * share, 4096) - 66
        learns = (old.permanences > 0) & (wins > 0)
        expected = np.where(learns, np.clip(old.permanences + change, 1, 65_535), old.permanences)
        np.testing.assert_array_equal(pooler.permanences, expected)
        rates = nearest(4096 * wins[:, 0], present.sum())
        duties = old.duties + nearest(rates - old.duties, 4)
        np.testing.assert_array_equal(pooler.duties, duties)
        np.testing.assert_array_equal(pooler.boosts, np.round(256 * np.exp(config.boost * (1 - duties / fair))))
        rise = nearest(256 * (np.minimum(rates, 4 * fair) - fair), fair)
        np.testing.assert_array_equal(pooler.thresholds, old.thresholds + rise)


@pytest.mark.parametrize("config", [GROUPED, PoolerConfig(groups=1, columns=2048, winners=40)])
def test_pooling_and_learning_equal_numpy(config, monkeypatch):
    monkeypatch.setattr(pooler_module, "CHUNK", 32)
    check_against_numpy(config, count=75)


@pytest.mark.gpu
def test_pooling_and_learning_equal_numpy_on_the_gpu():
    check_against_numpy(GROUPED, count=301)


def train(pooler, sdrs, updates):
    for _ in range(updates):
        pooler = pooler.learn(sdrs, pooler(sdrs))
    return pooler


def test_learning_makes_codes_robust_to_noise():
    sdrs, noise = (random_sdrs(32, seed, inputs=4096, bits=80) for seed in range(2))
    noisy = np.concatenate([sdrs[:, :56], noise[:, :24]], axis=1)
    before = SpatialPooler.create(PoolerConfig(groups=4, columns=32, adaptation=0), inputs=4096)
    after = train(before, sdrs, 12)
    assert (before(sdrs) == before(noisy)).mean() < 0.6
    assert (after(sdrs) == after(noisy)).mean() > 0.85


@pytest.mark.parametrize("rule", [{"adaptation": 0.25}, {"adaptation": 0, "boost": 0.2}])
def test_thresholds_and_boosts_each_share_out_the_wins(rule):
    sdrs = random_sdrs(1000)
    sdrs[:, :8] = np.arange(8)  # Columns that happen to be connected to these bits win too often.
    before = SpatialPooler.create(PoolerConfig(groups=1, columns=32, increment=0, decrement=0, **rule), inputs=INPUTS)
    busiest = [np.bincount(np.ravel(pooler(sdrs))).max() for pooler in (before, train(before, sdrs, 15))]
    assert busiest[1] < 0.7 * busiest[0]


def test_learning_from_nothing_changes_nothing():
    pooler, sdrs = SpatialPooler.create(GROUPED, inputs=INPUTS), random_sdrs(4)
    assert_identical(pooler.learn(sdrs, pooler(sdrs), np.zeros(4, bool)), pooler)
    assert_identical(pooler.learn(sdrs[:0], pooler(sdrs[:0])), pooler)


def test_bad_inputs_are_named():
    pooler = SpatialPooler.create(GROUPED, inputs=INPUTS)
    with pytest.raises(HydraError, match="indices of the bits"):
        pooler(np.zeros((3, INPUTS), bool))
    with pytest.raises(HydraError, match="bit 1024 is outside"):
        pooler(np.array([[0, INPUTS]]))
    with pytest.raises(HydraError, match="these 4 inputs"):
        pooler.learn(random_sdrs(4), np.zeros((3, 4, 1), int))
    with pytest.raises(HydraError, match="winners must be between 1 and 32"):
        dataclasses.replace(GROUPED, winners=33)


def test_dense_inputs_are_not_taken_for_indices():
    pooler = SpatialPooler.create(PoolerConfig(groups=2, columns=4), inputs=16)
    with pytest.raises(HydraError, match="dense 0s and 1s"):
        pooler(np.eye(16, dtype=int))
    with pytest.raises(HydraError, match="not a list"):
        pooler([[1, 2]])
