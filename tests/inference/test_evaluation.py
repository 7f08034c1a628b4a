import dataclasses
import itertools
import json
import math
import string
import sys
import tracemalloc

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from micro_run import MICRO_MODEL
from scoring_cases import BATCH, from_logits, shuffled_words

import hydra_jax
from hydra_jax import HydraError, htm
from hydra_jax.cli import main
from hydra_jax.data import Tokenizer
from hydra_jax.inference import rows, scoring
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model import LanguageModel
from hydra_jax.model.abstract import Shape, abstract_model, assemble, weights_of
from hydra_jax.training.validation import validate
from pallas_kernels import backends

# Each half is longer than a row of 32 and than the pointer's window, so only a carried HTM sees the repeat.
REPEATED = (string.ascii_uppercase + string.digits + "!?") * 2
DOCUMENTS = [
    *["the state carries", "記憶 🙂 naïve", "", "<|bos|> stays text", "Привет\x00", "a"],
    *[REPEATED, shuffled_words(60, 1), "q" * 31, "q" * 32, "q" * 33, "z" * 64],
]


@pytest.fixture(scope="module")
def model(finished_run):
    return hydra_jax.load(finished_run[0].out)


@pytest.fixture(scope="module")
def tokenizer(model):
    return model.tokenizer


@pytest.fixture(scope="module")
def transformer(tokenizer):
    """A model that compiles quickly, with its weights on a device as `load` leaves them."""
    graph, shapes, _ = abstract_model(Shape(dataclasses.replace(MICRO_MODEL, pattern="A", window=48, mlp_width=0)))
    rng = np.random.default_rng(0)
    weights = jax.device_put(jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape), shapes), jax.devices()[0])
    return TrainedModel(assemble(graph, weights, None), tokenizer, 32)


def assert_scores_follow_the_logits(model, documents):
    parts = list(scoring.score(model.module, model.tokenizer, documents, BATCH, model.length))
    for index, (ids, losses, greedy) in enumerate(from_logits(model, documents)):
        own = [part for part in parts if part.document == index]
        assert [token for part in own for token in part.tokens] == ids
        np.testing.assert_allclose([loss for part in own for loss in part.losses], losses, atol=1e-4)
        assert [part.last for part in own] == [part is own[-1] for part in own]
        assert [flag for part in own for flag in part.greedy] == list(greedy)


def lay_out(tokenizer, documents, count, length, until=math.inf):
    return rows.lay_out(rows.Backlog(documents, count), tokenizer, count, length, until=until)


def test_each_tokens_loss_is_that_of_its_whole_documents_logits(model):
    assert_scores_follow_the_logits(model, DOCUMENTS)
    ((ids, losses, _),) = from_logits(model, [REPEATED])
    half = len(ids) // 2
    assert half > model.length
    assert losses[half:].mean() < losses[:half].mean() - 0.5, "the text must reward a carried memory"


def test_attention_carries_its_cache_too_and_no_memory_is_needed(transformer):
    assert_scores_follow_the_logits(transformer, DOCUMENTS)


def test_rows_that_start_afresh_lose_nothing(model, monkeypatch):
    monkeypatch.setattr(scoring, "RESTART_TOKENS", 1)
    assert_scores_follow_the_logits(model, DOCUMENTS * 3)
    taken = {span.document for batch in lay_out(model.tokenizer, ["q" * 5] * 9, 2, 8, until=8) for span in batch.spans}
    assert len(taken) == 4


def test_bits_per_byte_follow_from_the_logits_and_the_utf8_size(model):
    losses = np.concatenate([losses for _, losses, _ in from_logits(model, DOCUMENTS)])
    size = len("".join(DOCUMENTS).encode())
    result = model.evaluate(DOCUMENTS, BATCH)
    assert (result.tokens, result.bytes, result.documents) == (len(losses), size, len(DOCUMENTS))
    assert result.bpb == pytest.approx(losses.sum() / math.log(2) / size, rel=1e-5)
    assert (result.loss, result.ppl) == pytest.approx((losses.mean(), math.exp(losses.mean())), rel=1e-5)


def test_bits_per_byte_divide_by_the_texts_own_bytes_whatever_a_normaliser_does(model, finished_run, tmp_path):
    model.tokenizer.save_for_library(path := tmp_path / "tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"normalizer": {"type": "NFKC"}}))
    tokenizer, text, module = Tokenizer.load(path), "a ½ cup ™", model.module
    assert tokenizer.token_bytes[tokenizer.encode(text)].sum() == 14
    for result in (
        TrainedModel(module, tokenizer, model.length).evaluate([text], BATCH),
        validate(finished_run[0], weights_of(module), module.codes, tokenizer, [text]),
    ):
        assert result.bytes == 12
        assert result.bpb == pytest.approx(result.loss * result.tokens / math.log(2) / 12)


def test_a_batch_far_larger_than_the_job_is_cut_down():
    assert rows.Backlog(["q"] * 100, 10**9).useful_rows(32) == 100


def test_the_order_changes_only_rounding(model):
    documents = DOCUMENTS * 4
    first, other = (dataclasses.astuple(model.evaluate(texts, BATCH)) for texts in (documents, reversed(documents)))
    assert first == pytest.approx(other, rel=1e-6)


def test_the_batch_size_changes_only_rounding_and_one_program_serves_any_documents(transformer):
    wanted = dataclasses.astuple(transformer.evaluate(DOCUMENTS * 4, BATCH))
    compiled = []

    def note(event, seconds, fun_name="", **_):
        compiled.append((event.rpartition("/")[2], fun_name))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        assert dataclasses.astuple(transformer.evaluate(DOCUMENTS * 4, 3)) == pytest.approx(wanted, rel=1e-6)
        transformer.evaluate(["a"], 3)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert compiled.count(("backend_compile_duration", "jit(_score_batch)")) == 1


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("the sar記🙂", max_size=40), max_size=12), st.integers(1, 4), st.integers(1, 9))
def test_a_document_runs_unbroken_along_one_row(tokenizer, documents, count, length):
    batches = list(lay_out(tokenizer, documents, count, length))
    found = {}
    for number, batch in enumerate(batches):
        for document, row, columns in batch.spans:
            places = [(row, number * length + column) for column in range(length)[columns]]
            cells = zip(places, batch.inputs[row, columns], batch.targets[row, columns], strict=True)
            found.setdefault(document, []).extend(cells)
    assert set(found) == {index for index, text in enumerate(documents) if text}
    for index, cells in found.items():
        ids = tokenizer.encode_documents([documents[index]])
        row, first = cells[0][0]
        assert cells == [((row, first + at), *pair) for at, pair in enumerate(itertools.pairwise(ids))]


def test_a_document_tokenized_in_pieces_has_the_ids_of_the_whole(tokenizer):
    text = shuffled_words(20_000) + "the" * 50_000
    batches = list(lay_out(tokenizer, [text], 1, 4096))
    ids = tokenizer.encode_documents([text])
    np.testing.assert_array_equal(np.hstack([batch.inputs for batch in batches])[0, : len(ids) - 1], ids[:-1])
    np.testing.assert_array_equal(np.hstack([batch.targets for batch in batches])[0, : len(ids) - 1], ids[1:])


@pytest.mark.parametrize("place", [0, 150, 300])
def test_rows_stay_full_wherever_a_huge_document_comes(tokenizer, place):
    documents = ["q" * (1 + index % 19) for index in range(300)]
    documents.insert(place, "q" * 900)
    needed = math.ceil(sum(map(len, documents)) / (4 * 32))
    assert len(list(lay_out(tokenizer, documents, 4, 32))) == needed


@pytest.mark.parametrize(
    ("sizes", "useful"), [([10_000], 1), ([10_000, 9_000, 50], 2), ([10_000] * 20, 8), ([100], 8), ([], 8)]
)
def test_a_long_document_alone_takes_no_empty_rows_along(sizes, useful):
    assert rows.Backlog(["q" * size for size in sizes], 8).useful_rows(32) == useful


@pytest.mark.parametrize("text", ["q", "q" * 5000])
def test_an_endless_source_is_read_only_a_bounded_way_ahead(model, monkeypatch, text):
    monkeypatch.setattr(rows, "LOOKAHEAD_CHARS", 10_000)
    read = itertools.count()
    parts = scoring.score(model.module, model.tokenizer, (text for _ in read), BATCH, model.length)
    seen = {part.document for part in itertools.islice(parts, 400)}
    assert next(read) - len(seen) <= (2 * BATCH * 32 + 10_000 // rows.DOCUMENT_CHARS if text == "q" else BATCH)


def test_a_huge_document_is_never_tokenized_all_at_once(tokenizer):
    text = "qz " * 4_000_000
    tracemalloc.start()
    try:
        next(lay_out(tokenizer, [text], 1, 32))
        assert tracemalloc.get_traced_memory()[1] < len(text) / 4
    finally:
        tracemalloc.stop()


def test_scoring_lowers_for_cuda_on_the_pallas_kernels_without_all_the_logits(monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: (9, 0))
    config = hydra_jax.preset("base")
    shape = dataclasses.replace(config.model, layers=1)
    codes = htm.state_shapes(config.htm, shape.vocab_size).codes
    graph, shapes, _ = abstract_model(Shape(shape, config.htm), dtype="bfloat16", backend="pallas")
    module = assemble(graph, shapes, codes)
    carry = jax.eval_shape(lambda module: module.initial_state(8), module)
    ids = np.zeros((8, config.length), np.int32)
    text = scoring._score_batch.trace(module, carry, ids, ids == 0, ids).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in text
    assert f"<{scoring.LOGITS_CHUNK}x65536xf32>" in text
    assert "2048x65536" not in text and "16384x65536" not in text


@pytest.mark.gpu
def test_the_kernels_carry_state_as_a_whole_document_does(model):
    config = dataclasses.replace(hydra_jax.preset("base").model, layers=2, vocab_size=MICRO_MODEL.vocab_size)
    with jax.default_device(jax.devices("cpu")[0]):  # A GPU would compile a kernel for each initialiser.
        module = LanguageModel(config, model.module.branch, dtype="bfloat16", rngs=nnx.Rngs(0))
    module = jax.device_put(module, jax.devices()[0])
    module.codes = nnx.data(model.module.codes)
    large = TrainedModel(module, model.tokenizer, 64)
    parts = sorted(scoring.score(module, model.tokenizer, DOCUMENTS, 4, 64), key=lambda part: part.document)
    wanted = np.concatenate([losses for _, losses, _ in from_logits(large, DOCUMENTS)])
    assert np.abs(np.concatenate([part.losses for part in parts]) - wanted).mean() < 0.01


def test_eval_prints_one_object_and_names_the_files_left_out(model, finished_run, tmp_path, capsys):
    documents = [text for text in DOCUMENTS if text]
    (tmp_path / "held-out.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in documents))
    (tmp_path / "test.txt").write_text("unread")
    source = ["--data", str(tmp_path), "--text-column", "body"]
    assert main(["eval", "--checkpoint", finished_run[0].out, *source, f"--batch={BATCH}", "--json"]) == 0
    printed = capsys.readouterr()
    assert f"left out (named test*): {tmp_path / 'test.txt'}" in printed.err
    result = json.loads(printed.out)
    assert list(result) == ["bpb", "loss", "ppl", "tokens", "bytes", "documents"]
    assert result == dataclasses.asdict(model.evaluate(documents, BATCH))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "either --data"),
        (["--data", "sample", "--tasks", "piqa"], "either --data"),
        (["--data", "sample", "--limit", "3"], "--limit applies only to --tasks"),
        (["--data", "sample", "--num-fewshot", "0"], "--num-fewshot applies only to --tasks"),
    ],
)
def test_eval_names_a_wrong_mix_of_flags(flags, message, capsys):
    assert main(["eval", "--checkpoint", "unread", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("documents", "batch", "message"),
    [
        (["text", {"text": "a"}], BATCH, "item 1 is of type dict"),
        ("text", BATCH, "list of strings"),
        ([""], BATCH, "no text"),
        ([], BATCH, "no text"),
        (["text"], 0, "batch must be an integer"),
        (["text"], 2.0, "batch must be an integer"),
    ],
)
def test_bad_input_is_named(model, documents, batch, message):
    with pytest.raises(HydraError, match=message):
        model.evaluate(documents, batch)


def test_tasks_say_how_to_install_the_harness(finished_run, monkeypatch, capsys):
    for name in ("harness", "tasks"):
        monkeypatch.delitem(sys.modules, f"hydra_jax.inference.{name}", raising=False)
        monkeypatch.delattr(hydra_jax.inference, name, raising=False)
    for name in ["lm_eval", *(name for name in sys.modules if name.startswith("lm_eval."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["eval", "--checkpoint", finished_run[0].out, "--tasks", "piqa"]) == 1
    assert "pip install '.[eval]'" in capsys.readouterr().err
