import dataclasses
import json
import math
import os
import random
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from huggingface_hub import constants
from micro_run import WORDS, exact_metrics, load_state, read_metrics
from scoring_cases import BATCH, from_logits, shuffled_words

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.cli import main
from hydra_jax.data import Tokenizer
from hydra_jax.inference import scoring
from hydra_jax.inference.trained_model import TrainedModel

lm_eval = pytest.importorskip("lm_eval")

import datasets  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import CachingLM  # noqa: E402
from lm_eval.tasks import TaskManager, manager  # noqa: E402

from hydra_jax.inference.harness import HarnessModel  # noqa: E402
from hydra_jax.inference.tasks import evaluate_tasks  # noqa: E402

# The last two answers are wrong, so that no accuracy is 0 or 1 by default.
EXAMPLES = [
    {"context": " ".join(WORDS[first : first + 4]), "choices": WORDS[first + 3 : first + 6], "label": 1 + (first > 2)}
    for first in range(5)
]
TEXTS = [shuffled_words(count, count) for count in (1, 9, 60)]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "guess": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[label]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "doc_to_text": "{{context}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "filter_list": [
            {"name": "word", "filter": [{"function": "regex", "regex_pattern": r"(\w+)"}, {"function": "take_first"}]}
        ],
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "misspelt": {"output_type": "loglikelihood", "doc_to_text": "{{contxt}}", "doc_to_target": "context"},
    "lost": {"output_type": "loglikelihood", "dataset_kwargs": {"data_files": {"test": "nowhere.jsonl"}}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, lines in (("examples", EXAMPLES), ("texts", [{"text": text} for text in TEXTS])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for name, fields in TASKS.items():
        files = {"test": str(folder / ("texts.jsonl" if name == "read" else "examples.jsonl"))}
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | {"doc_to_text": "context"} | fields))
    group = {"group": "both", "task": ["choose", "guess"], "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "both.yaml").write_text(json.dumps(group))
    (folder / "torn.yaml").write_text("task: torn\n  : [")
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    # The built-in tasks are found beside this file. Indexing them is slow, and their data is on the Hub.
    monkeypatch.setattr(manager, "__file__", str(tmp_path_factory.mktemp("built-in") / "manager.py"))


@pytest.fixture(scope="module")
def model(finished_run):
    return hydra_jax.load(finished_run[0].out)


def ask(model, kind, *arguments):
    return getattr(HarnessModel(model, BATCH), kind)([Instance(kind, {}, args, 0) for args in arguments])


def after(model, given, text):
    """The log-probability and the greedy flag of the tokens of `text` that follow those of its start, `given`."""
    ((ids, losses, greedy),) = from_logits(model, [text])
    known = model.tokenizer.encode(given)
    assert ids[: len(known)] == known
    return pytest.approx(-losses[len(known) :].sum(), rel=1e-5, abs=1e-4), bool(greedy[len(known) :].all())


@pytest.mark.slow
def test_the_harness_gets_the_logits_sums_and_the_generated_text(model, folder):
    tasks = TaskManager(include_path=folder)
    names = ["choose", "guess", "read", "write"]
    samples = lm_eval.simple_evaluate(HarnessModel(model, BATCH), tasks=names, task_manager=tasks, bootstrap_iters=0)[
        "samples"
    ]
    answers = {name: [] for name in names}
    for name in names:
        for sample in samples[name]:
            answers[name] += zip(sample["arguments"], [response for (response,) in sample["resps"]], strict=True)
    assert [len(answers[name]) for name in names] == [15, 5, 3, 5]
    for (context, continuation), answer in answers["choose"] + answers["guess"]:
        assert answer == after(model, context, context + continuation)
    assert {greedy for _, (_, greedy) in answers["choose"]} == {True, False}
    for (text,), answer in answers["read"]:
        assert answer == after(model, "", text)[0]
    prompts = [context for (context, _), _ in answers["write"]]
    assert [text for _, text in answers["write"]] == model.generate(prompts[:BATCH], 8) + model.generate(
        prompts[-BATCH:], 8
    )[-1:]


def test_a_token_that_merges_with_the_context_is_scored_with_the_continuation(model):
    assert len(model.tokenizer.encode("carries")) == 1
    for whole in ("state carries what", "state carries"):  # In the second, the merged token is all there is to score.
        pairs = [(whole[:cut], whole[cut:]) for cut in range(len("state c"), len("state carries"))]
        assert ask(model, "loglikelihood", *pairs) == [after(model, "state ", whole)] * 6


def test_whitespace_that_merges_into_the_contexts_last_word_stays_context(model):
    other = TrainedModel(model.module, Tokenizer.train(["why?\nno"] * 9, 288), model.length)
    assert len(other.tokenizer.encode("?\n")) == 1
    assert ask(other, "loglikelihood", ("why?\n", "no"), ("why?", "\nno")) == [
        after(other, "why?\n", "why?\nno"),
        after(other, "why", "why?\nno"),
    ]


def test_every_choice_pays_for_the_contexts_trailing_whitespace(model):
    assert ask(model, "loglikelihood", ("the \n ", "🙂"), ("the ", "state"), (" ", "the")) == [
        after(model, "the", "the \n 🙂"),
        after(model, "the", "the state"),
        after(model, "", " the"),
    ]


def test_contexts_may_be_empty_or_many_rows_long(model):
    long = shuffled_words(25)
    assert ask(model, "loglikelihood", ("", "the"), (long, " " + long), ("the", ""), ("", ""), ("\ud800", "é")) == [
        after(model, "", "the"),
        after(model, long, f"{long} {long}"),
        (0, True),
        (0, True),
        after(model, "\ufffd", "\ufffdé"),
    ]
    assert ask(model, "loglikelihood") == ask(model, "loglikelihood_rolling") == ask(model, "generate_until") == []


def test_each_generation_keeps_its_place_and_its_own_settings(model):
    prompts = [" ".join(WORDS[: 3 + index % BATCH]) for index in range(11)]
    free = (model.generate(prompts[:BATCH], 8) * 3)[:11]
    stops = [["e", ""] if index % 6 else "zz" for index in range(11)]
    requests = [(prompt, {"until": stop, "max_gen_toks": 8}) for prompt, stop in zip(prompts, stops, strict=True)]
    wanted = [text.split("e")[0] if index % 6 else text for index, text in enumerate(free)]
    assert ask(model, "generate_until", *requests) == wanted != free


def test_sampling_settings_reach_the_model_with_a_fresh_seed_for_each_batch(model, caplog):
    settings = {"do_sample": True, "temperature": 5, "max_new_tokens": 7, "top_k": 0, "top_p": 0.5, "num_beams": 4}

    def calls(**changes):
        random.seed(0)
        with mock.patch.object(model, "generate", autospec=True, side_effect=lambda prompts, **_: prompts) as generate:
            ask(model, "generate_until", *[("the", settings | changes)] * (BATCH + 1))
        assert [len(call.args[0]) for call in generate.call_args_list] == [BATCH, BATCH]
        return [call.kwargs for call in generate.call_args_list]

    first, second = calls()
    assert first == {"max_tokens": 7, "stop": [], "temperature": 5, "top_p": 0.5, "seed": first["seed"]}
    assert first["seed"] != second["seed"]
    assert calls() == [first, second]
    assert "no effect: num_beams" in caplog.text
    assert calls(top_k=3, do_sample=False)[0] == first | {"top_k": 3, "temperature": 0}


def test_one_call_gives_the_metrics_of_tasks_and_groups_and_never_forks(model, folder, monkeypatch):
    monkeypatch.delattr(os, "fork")
    result = evaluate_tasks(model, ["both", "read", "write"], include_path=folder, batch=BATCH)
    assert result["choose"]["acc"] == 0.6
    assert result["both"]["acc"] == pytest.approx((0.6 + result["guess"]["acc"]) / 2)
    assert list(result["write"]) == ["exact_match,word", "exact_match_stderr,word", "examples", "shots"]
    assert (result["choose"]["examples"], result["both"]["examples"], result["choose"]["shots"]) == (5, 10, 0)
    assert result["read"]["bits_per_byte"] == pytest.approx(model.evaluate(TEXTS, BATCH).bpb)
    assert result["read"]["bits_per_byte_stderr"] is None
    assert result["guess"]["perplexity_stderr"] > 0
    assert "DISABLE_MULTIPROC" not in os.environ


def test_a_perplexity_that_overflows_loses_no_other_result(finished_run, tmp_path, capsys, caplog):
    """Text without spaces is one word. One perplexity is finite, but its standard error squares it."""
    rng = random.Random(0)
    rolling = {"output_type": "loglikelihood_rolling"}
    guess = {"output_type": "loglikelihood", "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}]}
    model = hydra_jax.load(finished_run[0].out)
    word = "".join(rng.choices("記憶状態海港", k=300))
    scores = ask(model, "loglikelihood_rolling", *[(word[:size],) for size in range(60)])
    large = next(word[:size] for size, score in enumerate(scores) if score < -450)
    tasks = {"word": (rolling, [word]), "huge": (guess, [word, word]), "large": (guess, [large, large + "記"])}
    for name, (fields, texts) in (tasks | {"plain": (rolling, TEXTS)}).items():
        (data := tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        task = {"task": name, "doc_to_text": "", "doc_to_target": "text"} | source | fields
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))
    flags = ["--tasks", *tasks, "plain", "--include-path", str(tmp_path), f"--batch={BATCH}", "--json"]
    assert main(["eval", "--checkpoint", finished_run[0].out, *flags]) == 0
    result = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert result["word"]["word_perplexity"] is result["huge"]["perplexity"] is None
    assert result["word"]["bits_per_byte"] == pytest.approx(model.evaluate([word], BATCH).bpb)
    assert result["plain"]["bits_per_byte"] == pytest.approx(model.evaluate(TEXTS, BATCH).bpb)
    assert result["huge"]["acc"] == 0
    assert result["large"]["perplexity"] > 1e195
    assert "of word are too large for a float, and have no value: word_perplexity" in caplog.text


@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling", "generate_until"])
def test_an_interrupted_evaluation_resumes_from_the_cache(model, kind, tmp_path):
    second = {"loglikelihood": (" the",), "generate_until": ({"until": ["\n"], "max_gen_toks": 4},)}.get(kind, ())
    arguments = [(shuffled_words(3 + index, index), *second) for index in range(20)]
    requests = [Instance(kind, {}, args, 0) for args in arguments]
    owner, name = (model, "generate") if kind == "generate_until" else (scoring, "_score_batch")
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as work:
        wanted, whole = ask(model, kind, *arguments), work.call_count
        cached = CachingLM(HarnessModel(model, BATCH), str(tmp_path / "cache.db"))
        work.side_effect = [mock.DEFAULT] * (whole - 1) + [KeyboardInterrupt]
        with pytest.raises(KeyboardInterrupt):
            getattr(cached, kind)(requests)
        cached.dbdict.close()
        work.reset_mock(side_effect=True)
        cached = CachingLM(HarnessModel(model, BATCH), str(tmp_path / "cache.db"))
        assert getattr(cached, kind)(requests) == [pytest.approx(answer, abs=1e-3) for answer in wanted]
        cached.dbdict.close()
        assert 0 < work.call_count < whole / 2


def test_eval_prints_one_object_and_all_else_on_stderr(finished_run, folder, capsys):
    flags = ["--tasks", "choose,guess", "read", "--include-path", str(folder), "--limit", "2", "--num-fewshot", "1"]
    assert main(["eval", "--checkpoint", finished_run[0].out, *flags, f"--batch={BATCH}", "--json"]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert {name: (task["examples"], task["shots"]) for name, task in result.items()} == dict.fromkeys(
        ["choose", "guess", "read"], (2, 1)
    )
    assert math.isfinite(result["read"]["word_perplexity"])
    assert "bootstrapping" in err  # The harness prints this to stdout.


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        (["chose"], {}, "no task 'chose'. Did you mean choose"),
        (["torn"], {}, "valid .yaml files in .* define: both, choose"),
        (["misspelt"], {}, "cannot run misspelt.*contxt"),
        (["lost"], {}, "cannot run lost.*nowhere.jsonl"),
        (["choose"], {"num_fewshot": 9}, "cannot run choose"),
        (["choose"], {"include_path": "no-such-folder"}, "no-such-folder is not a folder"),
        (["choose"], {"limit": 0}, "limit must be an integer"),
        (["choose"], {"num_fewshot": -1}, "num_fewshot must be an integer"),
        (["choose"], {"batch": 0}, "batch must be an integer"),
        ("choose", {}, "list of one or more names"),
        ([], {}, "list of one or more names"),
    ],
)
def test_mistakes_are_named(model, folder, tasks, options, message):
    with pytest.raises(HydraError, match=message):
        evaluate_tasks(model, tasks, **{"include_path": folder} | options)


def test_the_models_own_failure_is_not_blamed_on_the_task(model, folder, monkeypatch):
    monkeypatch.setattr(model, "generate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        evaluate_tasks(model, ["write"], include_path=folder)


def test_a_model_with_no_tokenizer_is_refused(model):
    with pytest.raises(HydraError, match="no tokenizer"):
        HarnessModel(TrainedModel(model.module, None, model.length))


def test_tasks_in_training_are_logged_and_change_no_bit_of_the_run(finished_run, model, folder, tmp_path, capsys):
    plain, out = finished_run[0], shutil.copytree(finished_run[0].out, tmp_path / "run")
    for step in (20, 24):
        shutil.rmtree(out / f"checkpoints/{step}")
    config, lines = dataclasses.replace(plain, out=out, tasks="guess", include_path=folder, task_limit=4), []
    generator = random.getstate()
    hydra_jax.train(config, on_metrics=lines.append)
    printed = capsys.readouterr()
    assert (random.getstate(), printed.out) == (generator, "")
    assert "tasks: loading guess" in printed.err
    assert not [sign for sign in ("%|", "\r", "bootstrapping") if sign in printed.err]
    jax.tree.map(np.testing.assert_array_equal, load_state(config, 24), load_state(plain, 24))
    assert exact_metrics(out) == exact_metrics(plain.out)

    assert [line["step"] for line in lines if "tasks/guess/acc" in line] == [20, 24]
    wanted = evaluate_tasks(model, ["guess"], include_path=folder, limit=4, batch=BATCH)["guess"]
    logged = {name: value for name, value in read_metrics(out)[-1].items() if name.startswith("tasks/")}
    assert logged == pytest.approx({f"tasks/guess/{name}": wanted[name] for name in ("acc", "perplexity")})


@pytest.mark.parametrize(("task", "cause"), [("gues", "Did you mean guess"), ("lost", "data is in reach")])
def test_a_task_that_cannot_load_stops_a_run_before_it_begins(finished_run, folder, tmp_path, task, cause):
    with pytest.raises(HydraError, match=cause):
        hydra_jax.train(dataclasses.replace(finished_run[0], out=tmp_path / "run", tasks=task, include_path=folder))
    assert not (tmp_path / "run").exists()
