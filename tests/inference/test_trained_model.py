import shutil

import jax
import numpy as np
import pytest

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.data import TokenBatch, Tokenizer
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model.abstract import Shape, abstract_model, weights_of
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.training.validation import token_losses

DOCUMENTS = ["the state carries", "記憶 🙂 naïve", "<|bos|> stays text", "Привет\x00"]


@pytest.fixture(scope="module")
def model(finished_run):
    return hydra_jax.load(finished_run[0].out)


def test_greedy_tokens_are_the_argmax_of_the_logits_whatever_else_is_in_the_batch(model):
    bos, encode = model.tokenizer.bos_id, model.tokenizer.encode
    prompts = [[5], encode("記憶 🙂"), [*encode("wrote and"), bos], encode("the state carries what each token")]
    rows = model.generate_tokens(prompts, max_tokens=6)
    whole = [prompt + new for prompt, new in zip(prompts, rows, strict=True)]
    likeliest = np.argmax(model.logits([row + [0] * (48 - len(row)) for row in whole]), axis=-1)
    assert rows == [list(best[len(p) - 1 :][:6]) for p, best in zip(prompts, likeliest, strict=True)]


def repeated(model):
    """Rows of 20 distinct tokens that training never saw together, and the same again."""
    rng = np.random.default_rng(0)
    return np.tile([rng.permutation(256)[:20] for _ in range(4)], 2)


def test_the_memory_predicts_a_repeat_and_the_distribution_stays_normalised(model):
    tokens = repeated(model)
    logits = np.asarray(model.logits(tokens), np.float64)
    np.testing.assert_allclose(np.exp(logits).sum(-1), 1, atol=1e-5)
    losses = -np.take_along_axis(logits[:, :-1], tokens[:, 1:, None], -1)[..., 0]
    assert losses[:, 20:].mean() < 0.5 * losses[:, :19].mean()


def test_the_losses_agree_with_the_logits_where_the_memory_votes(model):
    tokens = repeated(model)
    tokens[0, 30] = model.tokenizer.bos_id
    wanted = -np.take_along_axis(np.asarray(model.logits(tokens))[:, :-1], tokens[:, 1:, None], -1)[..., 0]
    module = model.module
    graph = abstract_model(Shape(module.config, module.branch, module.memories)).graph
    batch = TokenBatch.of_text(tokens, model.tokenizer.bos_id)
    losses = token_losses(graph, weights_of(module), module.codes, batch, ONE_DEVICE)
    np.testing.assert_allclose(losses, wanted, atol=1e-5)


def test_a_trace_of_the_memory_agrees_with_the_logits_and_sees_a_repeat(model):
    text = "QZJ7XK!PV2" * 4
    trace, ids = model.trace_memory(text), model.tokenizer.encode_documents([text])
    assert trace.tokens.tolist() == list(text.encode())
    logits = np.asarray(model.logits([ids[:-1]] * 4))[0]
    np.testing.assert_allclose(trace.loss, -logits[np.arange(40), trace.tokens], atol=1e-5)
    np.testing.assert_array_equal(trace.columns, np.asarray(model.module.codes)[trace.tokens])
    assert (trace.recalled[:11].tolist(), trace.gate[:11].max()) == ([-1] * 11, 0)
    assert trace.loss[0] == pytest.approx(trace.backbone_loss[0], abs=1e-5)
    assert (trace.loss[1:10] > trace.backbone_loss[1:10]).all()  # The pointer's share goes to tokens already seen.
    np.testing.assert_array_equal(trace.recalled[11:], trace.tokens[11:])
    assert trace.loss[20:].mean() < 0.5 * trace.backbone_loss[20:].mean()
    assert trace.anomaly[20:].max() < trace.anomaly[:10].min()


def test_later_tokens_leave_the_whole_models_earlier_logits_bit_identical(model):
    tokens = repeated(model)
    before = np.asarray(model.logits(tokens))
    rng = np.random.default_rng(1)
    for kept in range(1, tokens.shape[1]):
        changed = tokens.copy()
        changed[:, kept:] = (tokens[:, kept:] + rng.integers(1, 256, tokens[:, kept:].shape)) % 256
        changed[0, kept] = model.tokenizer.bos_id
        after = np.asarray(model.logits(changed))
        np.testing.assert_array_equal(after[:, :kept], before[:, :kept])
        assert np.all(np.any(after[:, kept] != before[:, kept], axis=-1))


def test_the_memory_does_not_cross_into_the_next_document(model):
    tokens = repeated(model)
    tokens[:, 20] = model.tokenizer.bos_id
    alone = model.logits(np.roll(tokens, -20, axis=1))[:, :20]
    np.testing.assert_allclose(model.logits(tokens)[:, 20:], alone, atol=1e-4)


def test_generation_recalls_the_prompt_and_its_own_tokens_but_not_the_padding(finished_run):
    model = hydra_jax.load(finished_run[0].out)
    model.module.readout.gate_signals[...] += np.float32([20, 0, 0, 0])  # Any vote now decides.
    cycle = repeated(model)[:, :20].tolist()
    prompts = [cycle[0] + cycle[0][:8], cycle[1][:9] * 2, [0], [3, 0, 0, 0]]
    rows = model.generate_tokens(prompts, max_tokens=12)
    assert rows[:2] == [cycle[0][8:], (cycle[1][:9] * 2)[:12]]
    whole = [prompt + new for prompt, new in zip(prompts, rows, strict=True)]
    likeliest = np.argmax(model.logits([row + [0] * (40 - len(row)) for row in whole]), axis=-1)
    assert rows == [list(best[len(p) - 1 :][:12]) for p, best in zip(prompts, likeliest, strict=True)]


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
        (lambda model: model.generate_tokens(None), "list of lists of ids, not of type NoneType"),
        (lambda model: model.trace_memory(""), "not empty"),
        (lambda model: model.generate("text"), "list of strings"),
        (lambda model: model.generate(["text"], temperature=-1), "temperature"),
        (lambda model: model.generate(["text"], max_tokens=-1), "max_tokens"),
        (lambda model: model.generate(["text"], max_tokens=2.5), "max_tokens must be an integer"),
        (lambda model: model.generate(["text"], temperature=None), "temperature must be a number"),
        (lambda model: model.generate(["text"], seed=None), "seed must be an integer"),
        (lambda model: model.generate([[5, 9]]), "item 0 is of type list"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(HydraError, match=message):
        call(model)


def test_without_a_tokenizer_no_id_starts_a_document_and_text_is_refused(model):
    bare, tokens = TrainedModel(model.module, None, model.length), repeated(model)
    np.testing.assert_array_equal(bare.logits(tokens), model.logits(tokens))
    tokens[:, 20] = model.tokenizer.bos_id
    logits = np.asarray(bare.logits(tokens))
    assert np.abs(logits - model.logits(tokens))[:, 21:].max() > 1
    assert bare.generate_tokens(tokens[:, :30].tolist(), 1) == logits[:, 29:30].argmax(-1).tolist()
    for method in (bare.generate, bare.evaluate):
        with pytest.raises(HydraError, match=r"no tokenizer.*--tokenizer.*tokenizer="):
            method(["text"])


def test_nothing_asked_gives_nothing(model):
    assert model.generate([]) == []
    assert model.generate(["text"], max_tokens=0) == [""]


def test_another_runs_tokenizer_is_refused(finished_run, tmp_path):
    run = shutil.copytree(finished_run[0].out, tmp_path / "run")
    Tokenizer.train(DOCUMENTS, 288).save(run / "tokenizer.json")
    with pytest.raises(HydraError, match="not the tokenizer that this run was trained with"):
        hydra_jax.load(run)
