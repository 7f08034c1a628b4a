import json
import logging
from pathlib import Path

import numpy as np
import pytest

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.cli import main
from hydra_jax.inference import generation, teaching
from hydra_jax.storage import reading, sealed_file
from hydra_jax.training.validation import validate

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXPORT, LONG_TERM = FIXTURES / "export_format_3" / "safetensors", FIXTURES / "long_term_format_1"
CUE, ANSWER = "Quix Vab 41", "7 owns Jub 93!"
FILLER = " the state carries what each token wrote and slowly forgets" * 8
STORED = CUE + ANSWER + FILLER


@pytest.fixture(scope="module")
def loaded():
    return hydra_jax.load(EXPORT)


@pytest.fixture
def model(loaded, monkeypatch):
    monkeypatch.setattr(teaching, "CHUNK", 64)
    monkeypatch.setattr(teaching, "CAPACITY", 3000)
    loaded.forget()
    return loaded


def logits(model, text=STORED):
    return np.asarray(model.logits([model.tokenizer.encode_documents([text])]))


def test_a_taught_text_is_completed_to_its_end_until_it_is_forgotten(model):
    before = logits(model)
    taught = model.remember([FILLER, CUE + ANSWER])
    assert (
        taught
        == model.taught
        == teaching.Taught(len(model.tokenizer.encode_documents([FILLER, CUE + ANSWER])) - 2, 3000)
    )
    cells = np.array(model.module.taught)
    assert model.generate([CUE, CUE.lower()], 40) == [ANSWER] * 2
    assert model.context().generate(CUE, 40) == ANSWER
    assert model.evaluate([CUE + ANSWER]).loss < 2
    np.testing.assert_array_equal(model.module.taught, cells)
    model.forget()
    np.testing.assert_array_equal(logits(model), before)


@pytest.mark.slow
def test_a_document_recalls_what_has_left_the_window_in_every_call(model):
    text = STORED + CUE
    ids = model.tokenizer.encode_documents([text + ANSWER])
    assert model.generate([text], 8) == [ANSWER[:8]]
    context = model.context()
    context.read(STORED)
    assert context.generate(CUE, 8) == ANSWER[:8]
    whole = logits(model, text + ANSWER)[0]
    losses = np.logaddexp.reduce(whole, axis=-1)[:-1] - whole[np.arange(len(ids) - 1), ids[1:]]
    assert model.evaluate([text + ANSWER] * 3, batch=2).loss == pytest.approx(losses.mean(), rel=1e-5)


@pytest.mark.slow
def test_the_trace_says_where_a_prediction_came_from(model):
    def sources(text):
        trace = model.trace_memory(text)
        assert len(trace) == 7
        np.testing.assert_array_equal(trace.recalled[-5:], trace.tokens[-5:])
        return set(trace.source[-5:]), trace.taught_gate[-5:].min() > 0.5, trace.long_term_anomaly[-5:].max()

    model.remember(["Zed Kyp 58 sold Wox 26?"])
    assert sources(STORED + CUE + ANSWER) == ({"document"}, False, 0)
    assert sources("Zed Kyp 58 sold Wox 26?") == ({"taught"}, True, 0)


def test_how_texts_are_cut_and_passed_changes_nothing(model, monkeypatch, tmp_path):
    texts = [STORED, "", "x", FILLER * 3]
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "val.txt").write_text("held out")
    model.remember(iter(texts))
    wanted = np.array(model.module.taught)
    monkeypatch.setattr(teaching, "PIECE_CHARS", 100)
    for calls in [texts], [texts[:1], texts[1:]], [tmp_path], [str(tmp_path)]:
        model.forget()
        for each in calls:
            model.remember(each)
        np.testing.assert_array_equal(model.module.taught, wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Some text to learn."], "put a text itself in a list"),
        (["word " * 1000], "put a text itself in a list"),
        ([[FILLER * 9, b"bytes"]], "item 1 is of type bytes"),
        ([["", ""]], "no text to remember"),
        ([{"title": "text"}], "not a mapping"),
        ([None], "must be a list of strings"),
        ([["a"], 0], "capacity must be a number of tokens between 1 and"),
        ([["a"], 9000], "has room for 3,000 tokens, which cannot change"),
    ],
)
def test_a_call_that_fails_teaches_nothing(model, arguments, message):
    taught, cells = model.remember([STORED]), np.array(model.module.taught)
    with pytest.raises(HydraError, match=message):
        model.remember(*arguments)
    assert model.taught == taught
    np.testing.assert_array_equal(model.module.taught, cells)


def test_teaching_past_the_capacity_warns(model, caplog):
    with caplog.at_level(logging.WARNING):
        model.remember([STORED], capacity=12)
    assert "has room for 12 tokens" in caplog.text


def test_the_stored_formats_open_and_teaching_still_gives_the_same_cells(model):
    opened = hydra_jax.load(EXPORT, memory=LONG_TERM / "memory.safetensors")
    assert opened.taught == model.remember([STORED])
    np.testing.assert_array_equal(opened.module.taught, model.module.taught)
    np.testing.assert_allclose(logits(opened, CUE + ANSWER), np.load(LONG_TERM / "logits.npy"), atol=1e-3)
    model.forget()
    assert model.context(LONG_TERM / "context.safetensors").generate(CUE, 8) == ANSWER[:8]


def test_a_memory_file_is_refused_with_the_cause(model, tmp_path):
    path = tmp_path / "memory"
    with pytest.raises(HydraError, match="nothing has been taught"):
        model.save_memory(path)
    header, tensors = sealed_file.MEMORY.read(LONG_TERM / "memory.safetensors")
    header.pop("format")
    for part in ("tokenizer", "pooler"):
        sealed_file.MEMORY.write(path, header | {"made_for": header["made_for"] | {part: "0"}}, tensors)
        with pytest.raises(HydraError, match=f"was made for another {part}"):
            model.load_memory(path)
    sealed_file.Kind("memory", 2).write(path, header, tensors)
    with pytest.raises(HydraError, match="format version 2"):
        model.load_memory(path)
    whole = (LONG_TERM / "memory.safetensors").read_bytes()
    for damaged in whole[:-9], whole[:1999] + bytes([whole[1999] ^ 1]) + whole[2000:], b"":
        path.write_bytes(damaged)
        with pytest.raises(HydraError, match="cut short, altered or not a memory"):
            model.load_memory(path)
    with pytest.raises(HydraError, match="holds a context, not a memory"):
        model.load_memory(LONG_TERM / "context.safetensors")
    assert model.taught is None


@pytest.mark.parametrize(
    ("path", "why"),
    [("export_format_2/safetensors", "trained before there was one"), ("export_format_2/import", "no HTM")],
)
def test_an_earlier_model_says_why_it_cannot_remember(path, why):
    for call in (
        lambda: hydra_jax.load(FIXTURES / path).remember(["a"]),
        lambda: hydra_jax.load(FIXTURES / path, capacity=9),
    ):
        with pytest.raises(HydraError, match=why):
            call()


def test_a_context_of_another_capacity_names_its_own():
    with pytest.raises(HydraError, match="Load the model with capacity=600"):
        hydra_jax.load(EXPORT, capacity=60).context(LONG_TERM / "context.safetensors")


def test_validation_scores_a_row_as_evaluation_does(model):
    text, stored = STORED[:70] + (CUE + ANSWER).lower() * 2, reading.read(EXPORT)
    config = hydra_jax.preset("tiny", model=stored.model, htm=stored.branch, memory=stored.memories, val_batch=1)
    validated = validate(config, stored.weights, stored.codes, model.tokenizer, [text])
    assert validated.loss == pytest.approx(model.evaluate([text]).loss, rel=1e-5)


def test_only_rows_that_can_outgrow_the_window_get_cells():
    module, ids = hydra_jax.load(EXPORT, capacity=2**20).module, [np.zeros(5, np.int32)]
    assert [generation.most_rows(module, ids, count) < 128 for count in (20, 21)] == [False, True]
    assert module.initial_state(1, 25).document.cells is None
    assert module.initial_state(1, 26).document.cells.nbytes == pytest.approx(68 * 2**20, rel=1e-5)


def test_the_commands_carry_a_memory_and_never_replace_one_unasked(model, tmp_path, capsys):
    (text := tmp_path / "fact.txt").write_text(CUE + ANSWER)
    flags, out = ["--checkpoint", str(EXPORT)], str(tmp_path / "new" / "fact.memory")
    remember = ["remember", *flags, "--data", str(text), "--out", out, "--json"]
    assert [main(remember), main(remember), main([*remember, "--memory", out])] == [0, 1, 0]
    printed = capsys.readouterr()
    once, twice = (json.loads(line)["tokens"] for line in printed.out.splitlines())
    assert (twice, "exists. Add to it" in printed.err) == (2 * once, True)
    assert main(["generate", *flags, "--memory", out, "--prompt", CUE, "--temperature", "0"]) == 0
    assert capsys.readouterr().out == ANSWER + "\n"
    assert main(["eval", *flags, "--memory", out, "--data", str(text), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] < 2


@pytest.mark.gpu
def test_a_gpu_teaches_the_stored_cells_and_decodes_from_both_memories(model):
    assert model.generate([STORED + CUE] * 3, 8) == [ANSWER[:8]] * 3
    context = model.context()
    context.read(STORED)
    assert context.generate(CUE, 8) == ANSWER[:8]
    model.remember([STORED])
    assert model.generate([CUE], 8) == [ANSWER[:8]]
    stored = hydra_jax.load(EXPORT, memory=LONG_TERM / "memory.safetensors")
    np.testing.assert_array_equal(model.module.taught, stored.module.taught)
