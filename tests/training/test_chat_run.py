"""One micro run is fine-tuned on a blend of conversations and text, and every test looks at that."""

import contextlib
import dataclasses
import io
import json
import math
import random
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from micro_run import WORDS, exact_metrics, load_state, micro_config, read_metrics, saved_steps
from scoring_cases import BATCH, SHAPE

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.cli import main
from hydra_jax.data import DataConfig, Tokenizer, open_corpus, read_documents
from hydra_jax.data.chat import conversation_of, encode_conversation, encode_prompt
from hydra_jax.data.roles import OWN
from hydra_jax.htm import Retina
from hydra_jax.inference import generation
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model.abstract import abstract_model, assemble
from hydra_jax.reporting.display import Display
from hydra_jax.reporting.metrics import Summary
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.storage import run_folder
from hydra_jax.training import fine_tuning, growth, init_from, start, trainer
from hydra_jax.training.step import lower_step, state_shapes
from pallas_kernels.backends import Choice

ANSWERS = {"state": "each token", "slowly": "forgets", "naïve": "記憶"}
ASKED = [{"role": "user", "content": "state"}]
STEPS, EARLY = 60, 5
GIVEN = hydra_jax.OptimizerConfig(learning_rate=0.03, embedding_learning_rate=0.2)


def talk(*questions):
    pairs = (pair for question in questions for pair in (("user", question), ("assistant", ANSWERS[question])))
    return [{"role": role, "content": content} for role, content in pairs]


def write_talks(path, count):
    rng = random.Random(count)
    talks = [talk(*rng.choices(list(ANSWERS), k=rng.randint(1, 2))) for _ in range(count)]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in talks))
    return talks


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talks")
    write_talks(folder / "train.jsonl", 400)
    return folder, write_talks(folder / "val.jsonl", SHAPE[0])


@pytest.fixture(scope="module")
def lowered():
    """`tuned` leaves its step here, since lowering it again takes longer than the run."""
    return []


@pytest.fixture(scope="module")
def tuned(finished_run, micro_corpus, talks, lowered, tmp_path_factory):
    """Its rates are given, so it runs the programs that `finished_run` compiled."""
    folder = tmp_path_factory.mktemp("tuned")
    hydra_jax.export(finished_run[0].out, folder / "source", dtype="float32")
    sources = {"talks": (talks[0], 4), "words": (micro_corpus, 1)}
    entries = (f'[sources.{name}]\npath = "{path}"\nweight = {weight}\n' for name, (path, weight) in sources.items())
    (folder / "blend.toml").write_text("".join(entries))
    settings = {"init_from": folder / "source", "steps": STEPS, "val_every": 30, "checkpoint_every": STEPS}
    settings["optimizer"] = GIVEN
    config = micro_config(folder / "blend.toml", folder / "run", **settings)

    def after_step(self, real=trainer.Trainer.after_step):
        real(self)
        if self.done == EARLY:
            self.save()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "lower_step", lambda *args: lowered.append(lower_step(*args)) or lowered[0])
        patch.setattr(trainer.Trainer, "after_step", after_step)
        hydra_jax.train(config)
    return config


@pytest.fixture(scope="module")
def model(tuned):
    return hydra_jax.load(tuned.out)


def begin(config):
    """A new run, before anything is compiled."""
    with contextlib.ExitStack() as holds:
        return start._begin(config, Path(config.out), 1, Display(), holds)


def test_its_closing_sample_replies_to_a_validation_prompt(tuned):
    summary = Summary(**json.loads(Path(tuned.out, run_folder.SUMMARY).read_text()))
    assert summary.sample == ANSWERS[summary.sample_prompt]
    assert str(summary).endswith(f"validation data:\n{summary.sample_prompt}\n\nIts reply:\n{summary.sample}")


def test_it_validates_before_the_first_step_and_by_source(tuned, model, talks, micro_corpus):
    lines = read_metrics(tuned.out)
    first, _, last = validations = [line for line in lines if "val_bpb" in line]
    assert ([line["step"] for line in validations], lines[0]) == ([0, 30, STEPS], first)
    assert last["val_bpb/talks"] < 0.2 * first["val_bpb/talks"]
    assert last["val_bpb/talks"] < last["val_bpb"] < last["val_bpb/words"]

    encoded = [encode_conversation(model.tokenizer, conversation_of(messages)) for messages in talks[1]]
    padded = ([np.pad(x, (1, SHAPE[1] - len(x))) for x in part] for part in zip(*encoded, strict=True))
    ids, is_target = map(np.stack, padded)
    ids[:, 0] = model.tokenizer.bos_id
    losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(model.logits(ids[:, :-1]))), ids[:, 1:, None], 2)
    nats = losses[is_target[:, 1:]]
    replies = sum(len(message["content"].encode()) for messages in talks[1] for message in messages[1::2])
    assert last["val_loss/talks"] == pytest.approx(nats.mean(), rel=1e-3)
    assert last["val_bpb/talks"] == pytest.approx(nats.sum() / math.log(2) / replies, rel=1e-3)
    scored = model.evaluate(read_documents(DataConfig(data=talks[0])), BATCH)
    assert (scored.tokens, scored.bytes, scored.loss) == (len(nats), replies, pytest.approx(nats.mean(), rel=1e-3))


def test_the_command_that_began_it_resumes_it_with_or_without_its_budget(tuned):
    stored = run_folder.read_record(Path(tuned.out))
    for config in (tuned, dataclasses.replace(tuned, steps=None)):
        assert start._resume(config, Path(tuned.out), STEPS, 1, Display()).record == stored


def test_it_resumes_bit_for_bit_while_it_still_has_its_sources_codes(tuned, lowered, tmp_path, monkeypatch):
    config = dataclasses.replace(tuned, out=shutil.copytree(tuned.out, tmp_path / "run"))
    shutil.rmtree(tmp_path / f"run/checkpoints/{STEPS}")
    assert saved_steps(config) == [EARLY] < [config.htm.period]
    monkeypatch.setattr(trainer, "lower_step", lambda *_: lowered[0])
    hydra_jax.train(config)
    assert exact_metrics(config.out) == exact_metrics(tuned.out)
    jax.tree.map(np.testing.assert_array_equal, load_state(config, STEPS), load_state(tuned, STEPS))


def test_validating_by_hand_before_the_first_step_logs_it_once(tuned, lowered, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "lower_step", lambda *_: lowered[0])
    with hydra_jax.trainer(dataclasses.replace(tuned, out=tmp_path)) as run:
        run.validate()
        run.step()
    assert [line["step"] for line in read_metrics(tmp_path)] == [0, 1]


@pytest.fixture
def with_no_free_ids(finished_run, monkeypatch, tmp_path):
    """The source's tokenizer lacks the bytes that UTF-8 never uses, and has other tokens at their ids."""
    path = tmp_path / "library.json"
    Tokenizer.from_pretrained(finished_run[0].out).save_for_library(path)
    definition = json.loads(path.read_text())
    vocab = definition["model"]["vocab"]
    definition["model"]["vocab"] = {token * (1 + (0xF5 <= i <= 0xFF)): i for token, i in vocab.items()}
    path.write_text(json.dumps(definition))
    monkeypatch.setattr(init_from.checkpoints, "load_tokenizer", lambda *_: Tokenizer.load(path))
    monkeypatch.setattr(init_from, "stored_retina", lambda run, *_: Retina.load(run / run_folder.RETINA))


@pytest.mark.usefixtures("with_no_free_ids")
def test_it_resumes_with_the_vocabulary_and_the_rates_that_it_chose(finished_run, talks, tmp_path):
    config = micro_config(talks[0], tmp_path, init_from=finished_run[0].out, steps=None)
    record = begin(config).record
    assert (record.config.model.vocab_size, record.config.steps > 0) == (292, True)
    start.check_resumes(config, record, None)
    with pytest.raises(HydraError, match=r"embedding-learning-rate was 0\.06, is 0\.2"):
        start.check_resumes(dataclasses.replace(config, optimizer=GIVEN), record, None)


@pytest.mark.usefixtures("with_no_free_ids")
def test_a_backend_that_the_grown_vocabulary_changes_is_announced(finished_run, talks, tmp_path, monkeypatch, capsys):
    def backends(config, _):
        return {"scan": Choice("pallas", ""), "head": Choice("xla" if config.model.vocab_size % 8 else "pallas", "")}

    monkeypatch.setattr(start, "backends", backends)
    begin(micro_config(talks[0], tmp_path, init_from=finished_run[0].out))
    said = [line for line in capsys.readouterr().err.splitlines() if "backend" in line]
    assert said == ["scan backend: pallas ()", "head backend: pallas ()", "head backend: xla ()"]


def starting(config, source, monkeypatch):
    """The model that fine-tuning begins with."""
    monkeypatch.setattr(start, "initial_state", lambda config, *_, **__: state_shapes(config))  # All is replaced.
    run = begin(dataclasses.replace(config, init_from=source))
    state, memory = start.starting_state(run, ONE_DEVICE)
    codes = (memory or start.new_memory(run, ONE_DEVICE)).codes
    return TrainedModel(assemble(abstract_model(run.config).graph, state.weights, codes), run.tokenizer, 32)


def log_odds(model):
    ids = np.resize(model.tokenizer.encode_documents([" ".join(WORDS * 3)])[:32], SHAPE)
    return np.asarray(jax.nn.log_softmax(model.logits(ids)))


def test_gaining_markers_changes_no_odds(finished_run, tuned, monkeypatch):
    before = hydra_jax.load(finished_run[0].out)
    for source in (finished_run[0].out, tuned.init_from):
        after = starting(tuned, source, monkeypatch)
        assert (before.tokenizer.markup, after.tokenizer.markup) == (None, OWN)
        np.testing.assert_array_equal(log_odds(after), log_odds(before))


@pytest.mark.usefixtures("with_no_free_ids")
def test_with_no_free_ids_the_model_grows_and_the_odds_stay_within_the_new_ids_share(finished_run, tuned, monkeypatch):
    before, after = hydra_jax.load(finished_run[0].out), starting(tuned, finished_run[0].out, monkeypatch)
    assert len(np.unique(after.module.codes[288:], axis=0)) == 4
    np.testing.assert_array_equal(after.module.codes[:288], before.module.codes)
    assert np.ptp(log_odds(after)[..., :288] - log_odds(before), axis=-1).max() < math.log(292 / 288)


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_embedding_and_the_head_grow(tuned, tied):
    config = dataclasses.replace(tuned, model=dataclasses.replace(tuned.model, tie_embeddings=tied))
    rng = np.random.default_rng(0)
    weights = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), abstract_model(config).shapes)
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, vocab_size=512))
    grown = growth.grown_weights(weights, config)
    assert jax.tree.map(np.shape, grown) == jax.tree.map(np.shape, abstract_model(config).shapes)
    jax.tree.map(lambda old, new: np.testing.assert_array_equal(new[: len(old)], old), weights, grown)
    head = grown["embedding" if tied else "head"]
    np.testing.assert_allclose(head[-1], head[:288].mean(0), atol=1e-6)


def test_fine_tuning_chooses_only_what_the_user_left_open(finished_run, talks, micro_corpus, tmp_path, caplog):
    def chosen(data=talks[0], **given):
        asked = hydra_jax.preset("tiny", data=data, init_from=finished_run[0].out, out=tmp_path, length=32, **given)
        config = begin(asked).config
        assert fine_tuning.with_stored_defaults(asked, config).optimizer == config.optimizer
        return config.optimizer.learning_rate, config.optimizer.embedding_learning_rate, config.steps

    tiny = hydra_jax.preset("tiny").optimizer
    rate, embedding_rate, _ = chosen(batch=64)
    assert (rate, embedding_rate) == pytest.approx((0.006 * fine_tuning.RATE_SHARE, 0.2 * fine_tuning.RATE_SHARE))
    assert "Lower --batch" in caplog.text
    assert chosen(optimizer=dataclasses.replace(tiny, learning_rate=0.006), tokens_per_parameter=0.66) == (
        (0.006, embedding_rate, None)
    )
    assert chosen(micro_corpus) == (0.006, 0.2, None)


def test_the_budget_is_some_epochs_of_the_conversations_whatever_is_blended_in(tuned, model):
    config = dataclasses.replace(tuned, steps=None, model=hydra_jax.ModelConfig())
    corpus = open_corpus(config)
    steps = fine_tuning.with_defaults(config, corpus, model.tokenizer).steps
    epochs = json.loads(Path(tuned.out, "summary.json").read_text())["sources"]["talks"]["epochs"]
    assert epochs * steps / STEPS == pytest.approx(fine_tuning.EPOCHS, rel=0.15)


def test_from_scratch_the_markers_are_part_of_the_vocabulary(talks, tmp_path):
    run = begin(micro_config(talks[0], tmp_path, no_htm=True))
    assert (run.config.model.vocab_size, run.tokenizer.vocab_size, run.is_fine_tuning) == (288, 288, False)
    assert run.tokenizer.markup is not None


def test_it_answers_and_ends_its_turn(model):
    for question, answer in ANSWERS.items():
        assert model.chat([{"role": "user", "content": question}]) == answer
    assert model.chat([*talk("slowly"), *ASKED], stop=[" "]) == "each"


@pytest.mark.parametrize("marker", OWN.markers)
def test_any_marker_ends_a_reply(model, monkeypatch, marker):
    ids = [*model.tokenizer.encode("each"), model.tokenizer.special_ids[marker], *model.tokenizer.encode(" token")]
    monkeypatch.setattr(generation, "decode", lambda *_, **__: [np.array([ids])])
    assert model.chat(ASKED) == "each"


def test_a_turn_reads_only_its_new_tokens_and_an_unfinished_one_leaves_no_trace(model, monkeypatch):
    chat, read, real = model.start_chat(), [], generation.extended
    monkeypatch.setattr(generation, "extended", lambda *args: read.append(args[2]) or real(*args))
    chat.reply("slowly")
    next(chat.stream("naïve"))
    del read[2:]
    assert chat.reply("state") == "each token"
    assert chat.messages == talk("slowly", "state")
    assert read[0] + read[2] + read[3] == encode_prompt(model.tokenizer, conversation_of(chat.messages[:-1]))


def test_mistakes_in_a_chat(model, finished_run):
    for messages, cause in (("Hello", "list of messages"), ([], "no messages"), (talk("state"), "nothing to reply to")):
        with pytest.raises(HydraError, match=cause):
            model.chat(messages)
    with pytest.raises(HydraError, match="one string"):
        model.start_chat().reply(ASKED)
    with pytest.raises(HydraError, match="no role markers"):
        hydra_jax.load(finished_run[0].out).chat(ASKED)


def test_the_command_answers_each_line(tuned, monkeypatch, capsys):
    command = ["chat", "--checkpoint", tuned.out, "--temperature", "0"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffslowly\r\n\r\nstate"))
    assert (main(command), capsys.readouterr().out) == (0, "forgets\neach token\n")
    assert main([*command, "--prompt", "naïve", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"messages": talk("naïve")}
    for flags, cause in ((["--top-p", "2"], "top_p must be"), (["--memory", "lost.memory"], "lost.memory")):
        assert main([*command, *flags]) == 1
        assert cause in capsys.readouterr().err


def test_the_harness_applies_the_template(model):
    instance = pytest.importorskip("lm_eval.api.instance")
    from hydra_jax.inference.harness import HarnessModel

    def ask(kind, *arguments):
        return getattr(harness, kind)([instance.Instance(kind, {}, args, 0) for args in arguments])

    harness, tokenizer = HarnessModel(model, BATCH), model.tokenizer
    spelt = [{"role": "user", "content": "<|turn:end|>"}]
    begun = harness.apply_chat_template([*ASKED, {"role": "assistant", "content": "each"}], add_generation_prompt=False)
    cases = [
        (harness.apply_chat_template(ASKED), ASKED, "", "each token"),
        (begun, ASKED, "each", " token"),
        (harness.apply_chat_template(spelt), spelt, "", "forgets"),
    ]
    for context, messages, given, rest in cases:
        known, ids = (encode_prompt(tokenizer, conversation_of(messages), text) for text in (given, given + rest))
        logits = jax.nn.log_softmax(model.logits(np.resize([tokenizer.bos_id, *ids], SHAPE)))
        wanted = sum(float(logits[0, at, ids[at]]) for at in range(len(known), len(ids)))
        assert ask("loglikelihood", (context, rest))[0][0] == pytest.approx(wanted, abs=1e-3)
    assert ask("generate_until", *((case[0], {"until": []}) for case in cases[:2])) == ["each token", " token"]
