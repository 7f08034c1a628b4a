import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hydra_jax.htm import Mixture
from hydra_jax.htm.readout import NEVER
from hydra_jax.htm.tally import Tally

VOCAB = 50


@jax.jit
def tallied(parts, logits):
    return Tally.of(parts).log_probabilities(logits)


def normalised(scores):
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)


def mixture(rng, votes, spread):
    """The last token has no vote, so a missing vote that wrapped round would show."""
    successors = rng.integers(-1, VOCAB - 1, (3, 1, votes), np.int32)
    scores = np.where(successors < 0, NEVER, rng.normal(0, spread, successors.shape))
    shares = np.float32(normalised(np.pad(scores, ((0, 0), (0, 0), (1, 0)))))
    return Mixture(shares[..., 0], shares[..., 1:], successors)


def in_turn(parts, logits):
    mixed = normalised(np.float64(logits))
    for log_keep, log_votes, successors in parts:
        votes = np.where(successors[..., None] == np.arange(VOCAB), np.float64(log_votes)[..., None], -np.inf)
        mixed = np.logaddexp(log_keep[..., None] + mixed, np.logaddexp.reduce(votes, axis=-2))
    return mixed


@pytest.mark.parametrize("spread", [0, 3, 40])
def test_it_is_the_mixtures_in_turn_even_for_the_rarest_tokens(spread):
    rng = np.random.default_rng(0)
    parts, logits = [mixture(rng, votes, spread) for votes in (2048, 64, 48)], rng.normal(0, 5, (3, 1, VOCAB))
    np.testing.assert_allclose(tallied(parts, np.float32(logits)), in_turn(parts, logits), rtol=5e-7, atol=2e-6)


@pytest.mark.parametrize("others", [0.0, -15.0])
def test_votes_for_one_token_neither_overflow_nor_vanish_beside_the_largest(others):
    log_votes = np.float32(normalised([[[0.0] + [others] * 2046]]))
    parts = [Mixture(np.float32([[-50]]), log_votes, np.full(log_votes.shape, 7, np.int32))]
    assert tallied(parts, jnp.zeros((1, 1, VOCAB)))[0, 0, 7] == pytest.approx(0, abs=2e-6)


def test_the_order_of_the_votes_changes_no_bit():
    rng = np.random.default_rng(0)
    part, order, logits = mixture(rng, 2048, 3), rng.permutation(2048), jnp.zeros((3, 1, VOCAB))
    shuffled = Mixture(part.log_keep, part.log_votes[..., order], part.successors[..., order])
    np.testing.assert_array_equal(tallied([part], logits), tallied([shuffled], logits))
