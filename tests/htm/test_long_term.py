import jax
import numpy as np
import pytest

from experiments.ngram_store import NgramStore
from hydra_jax.data import Tokenizer
from hydra_jax.htm import long_term
from hydra_jax.htm.long_readout import LongReadout
from hydra_jax.htm.long_term import HISTORY, ORDERS, VOTES, Votes
from hydra_jax.htm.spelling import first_spelt_alike
from hydra_jax.model.language_model import positions_in

BOS, WINDOW = 0, 10
# A synapse mistakes one token in 63 for its own. With this seed, that befalls none of the phrases.
CODES = np.random.default_rng(0).integers(64, size=(1000, 8), dtype=np.uint8)
read_on = jax.jit(long_term.read_on)


def phrases(seed, count):
    """Documents of a few phrases that recur, so that contexts match to every depth."""
    stock = np.random.default_rng(1).integers(1, 1000, (6, 5))
    rng = np.random.default_rng(seed)
    return np.concatenate([[BOS], *([BOS] if rng.random() < 0.02 else stock[rng.integers(6)] for _ in range(count))])


def inputs(tokens):
    return np.pad(tokens, (HISTORY, 0))[None], positions_in(tokens[None], tokens[None] == BOS, None)


@jax.jit(static_argnums=0)
def taught(capacity, tokens, positions, successors):
    return long_term.learn(long_term.empty_cells(capacity), CODES, tokens, positions, successors)


def as_sets(votes):
    """Each position's order, successor and permanence of each vote."""
    orders = np.repeat(ORDERS, VOTES // len(ORDERS))
    rows = np.stack([np.broadcast_to(orders, votes.depths[0].shape), votes.successors[0], votes.permanences[0]], -1)
    return [{tuple(vote) for vote in row.tolist() if vote[2]} for row in rows]


def test_with_room_to_spare_the_votes_are_those_of_an_exact_store():
    text, asked = phrases(2, 60), phrases(3, 40)
    votes = long_term.recall(taught(100_000, *inputs(text[:-1]), text[None, 1:]), CODES, *inputs(asked))
    exact = NgramStore(text, BOS).votes(asked)
    assert as_sets(votes) == as_sets(exact)
    assert set(np.unique(votes.depths)) == {0, *range(2, HISTORY + 2)}
    # A segment's synapses are those of its latest sight, so only one that has had no other knows its exact depth.
    ours, theirs = (np.asarray(each.depths * (each.permanences == 1)).max(-1) for each in (votes, exact))
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(votes.anomaly, jax.device_put(exact).anomaly)
    assert (votes.anomaly[0, 0], votes.anomaly[0, 17]) == (1, 0)


@pytest.mark.parametrize(("tokens", "least", "most"), [(2000, 0.999, 1), (20_000, 0, 0.01)])
def test_it_keeps_its_capacity_and_forgets_the_oldest_beyond(tokens, least, most):
    text = np.random.default_rng(0).integers(1, 1000, tokens + 1)
    votes = long_term.recall(taught(2000, *inputs(text[:-1]), text[None, 1:]), CODES, *inputs(text[:-1]))
    known = np.asarray(votes.successors[0] == text[1:, None]).any(-1)
    assert least <= known[HISTORY:1000].mean() <= most
    assert known[-500:].all()


def test_a_document_recalls_only_itself_and_only_beyond_the_window():
    text = phrases(4, 80)
    (votes,), _ = read_on(long_term.new_document(1, WINDOW, 100_000), CODES, None, text[None], inputs(text)[1])
    starts, found = np.flatnonzero(text == BOS), as_sets(votes)
    assert len(starts) > 1
    assert any(found)
    for at in range(0, len(text), 7):
        start = starts[starts <= at].max()
        known = text[start : max(at - WINDOW + 2, start + 1)]
        assert found[at] == as_sets(NgramStore(known, BOS).votes(text[start : at + 1]))[-1]


def test_a_crowded_document_gives_the_same_votes_in_pieces_and_after_any_other():
    text, other = (np.insert(row[row != BOS][:199], 0, BOS) for row in (phrases(5, 50), phrases(6, 50)))
    (whole,), _ = read_on(long_term.new_document(1, WINDOW, 12), CODES, None, text[None], np.arange(200)[None])
    document, parts = long_term.new_document(2, WINDOW, 12), []
    for rows in np.stack([other, text]), np.stack([text, other]):
        for first in range(0, 200, 25):
            positions = np.tile(np.arange(first, first + 25), (2, 1))
            (votes,), document = read_on(document, CODES, None, rows[:, first : first + 25], positions)
            parts.append(votes)
    both = np.concatenate(parts, axis=2)
    np.testing.assert_array_equal(both[:, 1:, :200], whole)
    np.testing.assert_array_equal(both[:, :1, 200:], whole)


def test_a_deep_match_outvotes_common_shallow_ones_and_no_vote_takes_nothing():
    votes = np.zeros((3, 1, 2, VOTES), np.int32)
    votes[0] = -1
    votes[:, 0, 0, [0, 8, 16, 24]] = [[5] * 4, [4, 6, 8, 8], [7] * 4]
    votes[:, 0, 0, 32] = 9, 10, 1
    mixture = LongReadout(4)(np.ones((1, 2, 4)), [Votes(*votes), Votes(*np.zeros_like(votes))])
    probabilities = np.exp(mixture.log_probabilities(np.zeros((1, 2, 10))))[0]
    np.testing.assert_allclose(probabilities.sum(-1), 1, rtol=1e-6)
    assert probabilities[0, 9] > 0.7
    np.testing.assert_allclose(probabilities[1], 0.1, rtol=1e-6)


def test_tokens_spelt_alike_share_an_id():
    tokenizer = Tokenizer.train(["law Law laws is i 1 1s\n" * 9], 270)
    firsts = first_spelt_alike(tokenizer, 300)
    law, *others = (firsts[tokenizer.encode(word)].item() for word in ("law", " Law", " laws", " is", " i", " ", "1"))
    assert [other == law for other in others] == [True, True, False, False, False, False]
    assert len(set(others)) == 5
    assert firsts[269:].tolist() == list(range(269, 300))
