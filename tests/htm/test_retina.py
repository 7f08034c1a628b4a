import dataclasses
import itertools
import json

import numpy as np
import pytest

from hydra_jax.base.errors import HydraError
from hydra_jax.data import DataConfig, Tokenizer, open_corpus
from hydra_jax.htm import Retina, RetinaConfig, folding, retina_for

CONFIG = RetinaConfig(side=32, dimensions=64, updates=16, batch=256, snippet=16)
TOPICS, WORDS, VOCAB, BOS = 8, 20, 200, 199


def topical_tokens():
    """Each document draws on one topic's words. Token 160 occurs once, and those after it never."""
    rng = np.random.default_rng(0)
    documents = [[BOS, *(rng.integers(WORDS, size=20) + WORDS * (n % TOPICS))] for n in range(1000)]
    return np.concatenate([*documents, [160]])


@pytest.fixture(scope="module")
def retina():
    return Retina.build(topical_tokens(), vocab_size=VOCAB, bos=BOS, config=CONFIG)


def test_the_default_fingerprint_is_two_percent_of_128_by_128():
    assert (RetinaConfig().cells, RetinaConfig().bits) == (16_384, 327)


def test_every_token_has_a_full_fingerprint(retina):
    assert retina.picture(0).shape == (32, 32)
    assert {int(retina.picture(token).sum()) for token in range(VOCAB)} == {CONFIG.bits}
    assert np.mean([retina.overlap(*pair) for pair in itertools.combinations(range(160, VOCAB), 2)]) < 1


def test_related_tokens_overlap_more_than_others(retina):
    pairs = np.array(list(itertools.combinations(range(TOPICS * WORDS), 2)))
    overlaps = np.array([retina.overlap(*pair) for pair in pairs])
    related = pairs[:, 0] // WORDS == pairs[:, 1] // WORDS
    assert overlaps[related].mean() > 0.2 * CONFIG.bits
    assert overlaps[~related].mean() < CONFIG.density * CONFIG.bits
    nearest = retina.nearest(45, 3)
    assert all(token // WORDS == 2 and token != 45 and shared == retina.overlap(45, token) for token, shared in nearest)


def test_the_result_does_not_depend_on_the_chunk_of_tokens(retina, monkeypatch):
    monkeypatch.setattr(folding, "TOKENS_PER_CHUNK", 48)
    again = Retina.build(topical_tokens(), vocab_size=VOCAB, bos=BOS, config=CONFIG)
    np.testing.assert_array_equal(again.fingerprints, retina.fingerprints)


def test_snippets_stay_within_documents():
    snippets = folding._snippets(np.array([1, 9, 2, 2, 3, 4, 9, 9, 5]), 10, 9, 3, np.random.default_rng(0))
    assert sorted([t for t in row if t != 10] for row in snippets.tolist()) == [[1], [2, 3], [4], [5]]


@pytest.mark.parametrize("tokens", [[], [BOS], [3], [3] * 100])
def test_next_to_no_text_still_gives_full_fingerprints(tokens):
    retina = Retina.build(tokens, vocab_size=VOCAB, bos=BOS, config=CONFIG)
    assert (np.diff(retina.fingerprints.astype(int)) > 0).all()


def test_bad_tokens_and_settings_are_named(retina):
    with pytest.raises(HydraError, match="outside 0 to 199"):
        Retina.build([1, 200], vocab_size=VOCAB, bos=BOS, config=CONFIG)
    with pytest.raises(HydraError, match="flat array"):
        Retina.build([[1, 2]], vocab_size=VOCAB, bos=BOS, config=CONFIG)
    with pytest.raises(HydraError, match="outside the vocabulary"):
        retina.nearest(-1)
    with pytest.raises(HydraError, match=r"--htm.retina.side must be between 2 and 256"):
        RetinaConfig(side=300)


def corpus_in(folder, word):
    folder.mkdir()
    for name in ("train", "val"):
        lines = (json.dumps({"text": f"{word} {name} number {n}"}) for n in range(50))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    return open_corpus(DataConfig(data=str(folder)))


def test_a_retina_is_built_once_and_a_mismatch_is_refused(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    corpus, other = corpus_in(tmp_path / "a", "apple"), corpus_in(tmp_path / "b", "pear")
    tokenizer, path = Tokenizer.train(["apple apple"], 260), tmp_path / "run" / "retina.npz"

    built = retina_for(corpus, tokenizer, CONFIG, path)
    assert "Retina" in capsys.readouterr().err
    for place in (path, tmp_path / "another run" / "retina.npz"):
        np.testing.assert_array_equal(retina_for(corpus, tokenizer, CONFIG, place).fingerprints, built.fingerprints)
        assert place.exists() and "Retina" not in capsys.readouterr().err

    with pytest.raises(HydraError, match="another tokenizer"):
        retina_for(corpus, Tokenizer.train(["pear pear"], 260), CONFIG, path)
    with pytest.raises(HydraError, match="other data"):
        retina_for(other, tokenizer, CONFIG, path)
    with pytest.raises(HydraError, match="other settings"):
        retina_for(corpus, tokenizer, dataclasses.replace(CONFIG, seed=1), path)

    (cached,) = (tmp_path / "cache").rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:100])
    np.testing.assert_array_equal(retina_for(corpus, tokenizer, CONFIG).fingerprints, built.fingerprints)
    assert "cached one is unusable" in caplog.text

    random = retina_for(corpus, tokenizer, dataclasses.replace(CONFIG, sample_bytes=0))
    unseen = Retina.build([], vocab_size=260, bos=259, config=CONFIG)
    np.testing.assert_array_equal(random.fingerprints, unseen.fingerprints)


@pytest.mark.gpu
def test_building_repeats_bit_for_bit_on_the_gpu(retina):
    again = Retina.build(topical_tokens(), vocab_size=VOCAB, bos=BOS, config=CONFIG)
    np.testing.assert_array_equal(again.fingerprints, retina.fingerprints)
