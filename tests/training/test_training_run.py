import dataclasses
import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from micro_run import WORDS, before_batches, exact_metrics, load_state, micro_config, read_metrics, saved_steps

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.data import OutageError, Tokenizer, open_corpus
from hydra_jax.htm import Retina
from hydra_jax.model.abstract import weights_of
from hydra_jax.model.language_model import INPUT_MEMORIES
from hydra_jax.model.size import parameter_count
from hydra_jax.runtime.hosts import Hosts
from hydra_jax.runtime.sharding import ONE_DEVICE
from hydra_jax.storage import reading, run_folder
from hydra_jax.training import budget, trainer
from hydra_jax.training.job import open_job
from hydra_jax.training.validation import validate


@pytest.fixture
def copied_run(finished_run, tmp_path):
    config, _ = finished_run
    return dataclasses.replace(config, out=str(shutil.copytree(config.out, tmp_path / "copy")))


def assert_same_end(*configs):
    states = [load_state(config, 24) for config in configs]
    jax.tree.map(np.testing.assert_array_equal, *states)


def test_a_run_learns_and_leaves_its_files(finished_run):
    config, summary = finished_run
    lines = read_metrics(config.out)
    training, validation = ([line for line in lines if key in line] for key in ("loss", "val_bpb"))
    assert [line["step"] for line in training] == [1, *range(2, 25, 2)]
    assert [line["step"] for line in validation] == [10, 20, 24]
    assert training[0]["loss"] == pytest.approx(math.log(config.model.vocab_size), abs=0.05)
    assert training[-1]["loss"] < 0.5 * training[0]["loss"]
    assert all(line["ppl"] == math.exp(line["loss"]) for line in training)
    assert all(min(line[key] for key in ("tokens_per_s", "mfu", "peak_memory_gib")) > 0 for line in training)

    assert (summary.steps, summary.tokens, summary.val_bpb) == (24, 24 * 4 * 32, validation[-1]["val_bpb"])
    assert summary.seconds_to_first_step == training[0]["seconds_to_first_step"] > 0
    assert summary.sample
    assert summary.sources["data"]["tokens"] == summary.tokens
    assert all(0 < line[key] < 1 for line in training[3:] for key in ("gate", "column_usage"))
    assert all(0.5 < line["anomaly"] <= 1 for line in training)
    usage = {line["step"]: line["column_usage"] for line in training}
    assert usage[1] == usage[8] != usage[10] == usage[16] != usage[18]
    assert json.loads(Path(config.out, "summary.json").read_text()) == dataclasses.asdict(summary)
    assert Path(config.out, "loss.png").read_bytes().startswith(b"\x89PNG")
    assert saved_steps(config) == [15, 20, 24]


def test_stepping_the_trainer_by_hand_equals_train(finished_run, tmp_path):
    unbroken, _ = finished_run
    config = dataclasses.replace(unbroken, out=str(tmp_path / "run"))
    with open_job(config) as job, trainer.Trainer(job).started() as running:
        for inputs in running.batches():
            running.record(running.step(inputs))
            if running.done in (10, 20, 24):
                running.validate()
    assert saved_steps(config) == [24]  # Leaving the block saves.
    assert exact_metrics(config.out) == exact_metrics(unbroken.out)
    assert_same_end(config, unbroken)


def test_a_model_trained_on_short_documents_ends_them_by_itself(tmp_path):
    documents = ["state carries what each token wrote", "naïve 記憶 slowly forgets"]
    for name, copies in (("train", 100), ("val", 1)):
        lines = (json.dumps({"text": text}) + "\n" for text in documents * copies)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    config = micro_config(tmp_path / "train.jsonl", tmp_path / "run", steps=60, val_every=60, checkpoint_every=60)
    hydra_jax.train(dataclasses.replace(config, val_data=tmp_path / "val.jsonl"))
    texts = hydra_jax.load(config.out).generate(["state", "naïve"], max_tokens=64)
    assert texts == [" carries what each token wrote", " 記憶 slowly forgets"]


@pytest.mark.slow
def test_outages_inside_and_at_the_edges_of_spans_and_periods_lose_no_step(finished_run, tmp_path):
    def fail(step):
        if step > last:
            raise OutageError("The Hub is out of reach.")

    unbroken, _ = finished_run
    config = dataclasses.replace(unbroken, out=str(tmp_path / "run"))
    with before_batches(fail):
        # A span has three steps from each start, and periods end at 8 and 16. The second 8 trains nothing.
        for last in (2, 5, 7, 8, 8, 9, 17):
            with pytest.raises(OutageError):
                hydra_jax.train(config)
            assert saved_steps(config)[-1] == last
    hydra_jax.train(dataclasses.replace(config, htm=dataclasses.replace(config.htm, regions=4)))
    assert exact_metrics(config.out) == exact_metrics(unbroken.out)
    assert_same_end(config, unbroken)


def test_validating_leaves_training_as_it_was_and_a_checkpoint_inside_a_span_resumes(finished_run, tmp_path):
    unbroken, _ = finished_run
    config = dataclasses.replace(unbroken, out=str(tmp_path / "run"), val_every=1, checkpoint_every=18)
    hydra_jax.train(config)
    assert_same_end(config, unbroken)
    shutil.rmtree(tmp_path / "run/checkpoints/24")
    hydra_jax.train(config)  # Step 19 had been read and recalled when step 18 was saved.
    assert_same_end(config, unbroken)


def test_a_run_without_the_branch_has_none_of_it(finished_run, tmp_path):
    config = dataclasses.replace(finished_run[0], out=str(tmp_path), no_htm=True, steps=2)
    heard = []
    hydra_jax.train(config, on_metrics=heard.append)
    summary = hydra_jax.train(dataclasses.replace(config, steps=4), on_metrics=heard.append)
    assert heard == read_metrics(tmp_path)
    assert summary.parameters == parameter_count(config) < finished_run[1].parameters
    assert not {"retina.npz", "codes", "pooler"} & {path.name for path in tmp_path.rglob("*")}
    assert not {"gate", "anomaly", "column_usage"} & read_metrics(tmp_path)[0].keys()
    validation = open_corpus(config).validation(config.val_bytes)
    model = hydra_jax.load(tmp_path)
    assert validate(config, weights_of(model.module), None, model.tokenizer, validation).bpb == summary.val_bpb
    with pytest.raises(HydraError, match="--no-htm was True, is False"):
        hydra_jax.train(dataclasses.replace(config, no_htm=False))


def test_a_lost_retina_is_put_back_and_any_other_is_refused(copied_run):
    path = Path(copied_run.out, "retina.npz")
    retina = Retina.load(path)
    path.unlink()
    hydra_jax.train(copied_run)
    assert Retina.load(path).digest == retina.digest
    for changes, message in (
        ({"fingerprints": retina.fingerprints[::-1]}, "not the retina that this run learnt from"),
        ({"origin": retina.origin | {"tokenizer": "other"}}, "another tokenizer"),
    ):
        dataclasses.replace(retina, **changes).save(path)
        with pytest.raises(HydraError, match=message):
            hydra_jax.train(copied_run)


def test_a_run_with_no_checkpoint_starts_over_with_a_new_retina(copied_run):
    shutil.rmtree(Path(copied_run.out, "checkpoints"))
    retina = dataclasses.replace(copied_run.htm.retina, seed=1)
    hydra_jax.train(dataclasses.replace(copied_run, steps=1, htm=dataclasses.replace(copied_run.htm, retina=retina)))
    assert Retina.load(Path(copied_run.out, "retina.npz")).config == retina


def test_a_finished_run_is_summarised_again_and_not_retrained(finished_run, copied_run):
    config, summary = finished_run
    assert hydra_jax.train(copied_run) == dataclasses.replace(summary, out=copied_run.out)
    assert read_metrics(copied_run.out) == read_metrics(config.out)


def test_a_budget_in_seconds_extends_a_run_and_is_timed_once(copied_run, monkeypatch):
    config = dataclasses.replace(copied_run, steps=None, seconds=15.0)
    monkeypatch.setattr(budget, "_seconds_per_step", lambda *_: 0.5)
    assert hydra_jax.train(config).steps == 30
    assert [line["step"] for line in read_metrics(config.out) if "loss" in line] == [1, *range(2, 31, 2)]
    monkeypatch.setattr(budget, "_seconds_per_step", lambda *_: 0.1)
    assert hydra_jax.train(config).steps == 30


def test_budgets_become_steps(finished_run, monkeypatch):
    config = dataclasses.replace(finished_run[0], steps=None)
    rest = ONE_DEVICE, Hosts()
    assert budget.steps_for(dataclasses.replace(config, tokens=10 * 128 + 1), *rest) == 11
    parameters = parameter_count(config.model)  # The backbone's.
    assert budget.steps_for(dataclasses.replace(config, tokens_per_parameter=128), *rest) == parameters
    monkeypatch.setattr(budget, "TIMING_SECONDS", 0)
    assert budget.steps_for(dataclasses.replace(config, seconds=1e-9), *rest) == 1
    assert budget.steps_for(dataclasses.replace(config, seconds=3600), *rest) > 1
    monkeypatch.setattr(budget, "_time_htm", lambda *both, real=budget._time_htm: (real(*both)[0], 1200.0))
    assert budget.steps_for(dataclasses.replace(config, seconds=3600), *rest) == 3


@pytest.mark.parametrize(("passes", "tables", "said"), [(1, True, ""), (2, True, "About 50% of"), (2, False, "")])
def test_a_run_whose_tables_would_see_repeats_is_warned_of(finished_run, caplog, passes, tables, said):
    config = dataclasses.replace(finished_run[0], memory=hydra_jax.MemoryConfig(tables=tables))
    corpus, tokenizer = hydra_jax.data.open_corpus(config), hydra_jax.load(config.out).tokenizer
    steps = passes * len(tokenizer.encode_documents(corpus.sample(10**9))) // config.tokens_per_step
    budget.warn_if_tables_see_repeats(config, corpus, tokenizer, steps)
    assert "".join(caplog.messages)[:12] == said


def test_other_settings_are_refused_by_name_and_nothing_changes(copied_run):
    def contents():
        return {path: path.read_bytes() for path in Path(copied_run.out).rglob("*") if path.is_file()}

    before = contents()
    wider = dataclasses.replace(copied_run.model, width=32)
    with pytest.raises(HydraError, match=r"--seed was 0, is 1; --model\.width was 16, is 32"):
        hydra_jax.train(dataclasses.replace(copied_run, model=wider, seed=1))
    with pytest.raises(HydraError, match="is at step 24, so it cannot be given a budget of 10"):
        hydra_jax.train(dataclasses.replace(copied_run, steps=10))
    with pytest.raises(hydra_jax.data.DataError, match="Use the same data"):
        hydra_jax.train(dataclasses.replace(copied_run, data=f"{copied_run.data}/train.jsonl"))
    with run_folder.claim(Path(copied_run.out)), pytest.raises(HydraError, match="Another run is using"):
        hydra_jax.train(copied_run)
    assert contents() == before


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_folder_of_other_files_is_not_overwritten(micro_corpus, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(HydraError, match=r"holds files but no run|is not the record of a run"):
        hydra_jax.train(micro_config(micro_corpus, tmp_path))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.parametrize(
    ("data", "folder"),
    [("sample", "tiny-sample"), ("../my books/", "tiny-my-books"), ("web/**/*.jsonl", "tiny-web"), (".", "tiny-data")],
)
def test_the_default_folder_is_named_for_the_preset_and_the_data(data, folder):
    assert run_folder.path_of(hydra_jax.preset("tiny", data=data)) == Path("runs", folder)


@pytest.mark.slow
def test_an_import_starts_a_run_and_gains_the_memory(finished_run, tmp_path, monkeypatch):
    source, tiny = finished_run[0], hydra_jax.preset("tiny")
    official = hydra_jax.export(source.out, tmp_path / "official", "mamba", no_htm=True)
    for name in ("tokenizer.json", "checksums.json"):
        (official / name).replace(tmp_path / name)
    imported = hydra_jax.import_checkpoint(official, tmp_path / "imported")
    config = dataclasses.replace(source, out=tmp_path / "run", init_from=imported, model=tiny.model, steps=1)
    with pytest.raises(HydraError, match=r"has no tokenizer.*--tokenizer"):
        hydra_jax.train(config)

    Tokenizer.train(WORDS * 9, 280).save(tmp_path / "tokenizer.json")  # The official vocabularies are padded too.
    config = dataclasses.replace(config, tokenizer=tmp_path / "tokenizer.json")
    monkeypatch.setattr(trainer, "schedule", lambda options, step, steps: 0.0)
    hydra_jax.train(config)
    weights = reading.read(tmp_path / "run").weights
    assert all(weights.pop(name) is not None for name in ("readout", "long_readout", "pointer", *INPUT_MEMORIES))
    jax.tree.map(np.testing.assert_array_equal, weights, reading.read(imported).weights)
    gained, alone = (jax.nn.softmax(hydra_jax.load(path).logits([[5, 9] * 8])) for path in (config.out, imported))
    np.testing.assert_allclose(gained, alone, atol=1e-3)
    shutil.rmtree(imported)
    assert hydra_jax.train(config).steps == 1
