import math

import jax
import numpy as np
import pytest

import hydra_jax
from hydra_jax import HydraError

DOCUMENTS = ["the state carries", "記憶 🙂 naïve", "<|bos|> stays text", "Привет\x00"]


@pytest.fixture(scope="module")
def model(finished_run):
    return hydra_jax.load(finished_run[0].out)


def test_bits_per_byte_follow_from_the_logits_and_the_utf8_size(model):
    text = "記憶 🙂 the naïve"
    ids = [model.tokenizer.bos_id, *model.tokenizer.encode(text)]
    log_probabilities = np.asarray(jax.nn.log_softmax(model.logits([ids])))[0]
    nats = -sum(float(log_probabilities[position, token]) for position, token in enumerate(ids[1:]))
    result = model.evaluate([text])
    assert (result.tokens, result.bytes, result.documents) == (len(ids) - 1, 22, 1)
    assert result.bpb == pytest.approx(nats / math.log(2) / 22, rel=1e-5)
    assert result.ppl == pytest.approx(math.exp(nats / result.tokens), rel=1e-4)


def test_evaluation_counts_every_byte_at_any_batch_size(model):
    documents = DOCUMENTS * 9
    large, small = (model.evaluate(iter(documents), batch) for batch in (8, 3))
    assert large.bytes == small.bytes == len("".join(documents).encode())
    assert large.documents == 36
    assert large.bpb == pytest.approx(small.bpb, rel=1e-6)


def test_greedy_tokens_are_the_argmax_of_the_logits_whatever_else_is_in_the_batch(model):
    bos, encode = model.tokenizer.bos_id, model.tokenizer.encode
    prompts = [[5], encode("記憶 🙂"), [*encode("wrote and"), bos], encode("the state carries what each token")]
    rows = model.generate_tokens(prompts, max_tokens=6)
    whole = [prompt + new for prompt, new in zip(prompts, rows, strict=True)]
    likeliest = np.argmax(model.logits([row + [0] * (48 - len(row)) for row in whole]), axis=-1)
    assert rows == [list(best[len(p) - 1 :][:6]) for p, best in zip(prompts, likeliest, strict=True)]


def test_generate_continues_the_pattern_that_it_learnt(model):
    assert model.generate(["the state carries what each"] * 4, max_tokens=6)[0].startswith(" token")


def test_samples_follow_the_seed_and_the_distribution(model):
    prompts = [[model.tokenizer.bos_id]] * 4000
    first, again, other = (model.generate_tokens(prompts, 1, temperature=0.7, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    wanted = jax.nn.softmax(model.logits(prompts[:1])[0, 0] / 0.7)
    np.testing.assert_allclose(np.bincount(np.ravel(first), minlength=len(wanted)) / 4000, wanted, atol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([1, 2]), r"shape \[rows, length\]"),
        (lambda model: model.logits([[1.5]]), "integer ids"),
        (lambda model: model.logits([[1], [2, 3]]), "differ in length"),
        (lambda model: model.logits([[288]]), "id 288 is outside the vocabulary"),
        (lambda model: model.generate_tokens([[-1]]), "id -1 is outside the vocabulary"),
        (lambda model: model.generate_tokens([[]]), "not empty"),
        (lambda model: model.generate("text"), "list of strings"),
        (lambda model: model.generate(["text"], temperature=-1), "temperature"),
        (lambda model: model.generate(["text"], max_tokens=-1), "max_tokens"),
        (lambda model: model.evaluate([""]), "no text"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(HydraError, match=message):
        call(model)


def test_nothing_asked_gives_nothing(model):
    assert model.generate([]) == []
    assert model.generate(["text"], max_tokens=0) == [""]
