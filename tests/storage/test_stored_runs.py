"""Runs written by earlier releases (fixtures/README.md), by later ones, and by a failing disk."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from micro_run import micro_config, read_metrics

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.config.earlier import first_preset, with_first_defaults
from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.model.abstract import abstract_model
from hydra_jax.storage import reading
from hydra_jax.storage.run_folder import FORMAT, read_record
from hydra_jax.training.job import open_job

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"run_format_{request.param}", tmp_path / "copy"))
    return Path("run")


def test_each_format_loads_from_its_weights_and_codes_alone(run):
    for unneeded in (Path("text"), run / "checkpoints/24/optimizer", run / "checkpoints/24/pooler"):
        shutil.rmtree(unneeded)
    (run / "retina.npz").unlink()
    model, expected = hydra_jax.load(run), np.load("expected.npz")
    assert model.tokenizer.encode("the state carries 記憶 the state") == list(expected["tokens"][0, 1:])
    np.testing.assert_allclose(model.logits(expected["tokens"]), expected["logits"], atol=1e-4)


def test_each_format_resumes(run):
    before = read_metrics(run)
    summary = hydra_jax.train(dataclasses.replace(read_record(run).config, steps=30))
    assert read_metrics(run)[: len(before)] == before
    assert summary.val_bpb < before[-1]["val_bpb"]


@pytest.mark.parametrize("run", [1], indirect=True)  # It has no checksums to bring up to date.
def test_a_run_that_the_first_release_left_unmerged_under_a_glob_opens_and_resumes(run):
    run = run.rename("lr[1e-3]")
    for manifest in run.glob("checkpoints/24/*/manifest.ocdbt"):
        manifest.unlink()
        shutil.rmtree(manifest.with_name("d"))
    expected = np.load("expected.npz")
    np.testing.assert_allclose(hydra_jax.load(run).logits(expected["tokens"]), expected["logits"], atol=1e-4)
    assert hydra_jax.train(dataclasses.replace(read_record(run).config, out=run, steps=30)).steps == 30


@pytest.mark.parametrize("run", [1, 2], indirect=True)
def test_the_program_that_began_a_run_under_earlier_defaults_resumes_it_with_them(run):
    stored, program = read_record(run).config, micro_config("text", run, keep_checkpoints=1, steps=26)
    program = dataclasses.replace(program, memory=hydra_jax.preset("tiny").memory)
    for steps in (26, 27):  # The second time, the record has today's format.
        hydra_jax.train(dataclasses.replace(program, steps=steps))
        assert read_record(run).config == dataclasses.replace(stored, steps=steps)
    with pytest.raises(HydraError, match=r"beta2 was 0\.95, is 0\.9\b"):
        hydra_jax.train(dataclasses.replace(program, optimizer=dataclasses.replace(program.optimizer, beta2=0.9)))


@pytest.mark.parametrize("run", [3], indirect=True)
def test_a_run_that_began_before_the_long_term_memory_resumes_without_it(run):
    stored = read_record(run).config
    with open_job(dataclasses.replace(stored, memory=dataclasses.replace(stored.memory, long_term=True))) as job:
        assert job.run.config == stored


def test_a_run_that_starts_from_another_may_raise_its_capacity(tmp_path, micro_corpus):
    settings = {"data": micro_corpus, "out": tmp_path / "run", "init_from": FIXTURES / "run_format_4/run", "steps": 1}
    memory = dataclasses.replace(hydra_jax.preset("tiny").memory, capacity=5000)
    with open_job(hydra_jax.preset("tiny", memory=memory, **settings)) as job:
        assert (job.run.config.memory.capacity, job.run.config.memory.table_rows) == (5000, 96)


@pytest.mark.parametrize("name", ["tiny", "440m"])
def test_a_config_that_only_named_its_preset_keeps_the_settings_of_base(name):
    stored = dataclasses.replace(first_preset("base"), preset=name, length=64)
    assert with_first_defaults(hydra_jax.Config(preset=name, length=64), stored) == stored
    assert with_first_defaults(hydra_jax.Config(preset=name, length=64, batch=2), stored).batch == 2


@pytest.mark.parametrize(
    "source", ["run_format_2/run", "export_format_1/safetensors", "export_format_2/safetensors", "run_format_3/run"]
)
def test_a_run_that_starts_from_a_stored_model_keeps_its_parts(source, tmp_path, micro_corpus):
    config = hydra_jax.preset("tiny", data=micro_corpus, out=tmp_path / "run", init_from=FIXTURES / source, steps=1)
    with open_job(config) as job:
        wanted = jax.tree.map(np.shape, reading.read(FIXTURES / source).weights)
        assert jax.tree.map(np.shape, abstract_model(job.run.config).shapes) == wanted


@pytest.mark.parametrize(
    ("name", "changes"), [("tiny", {"dtype": "bfloat16", "loss_chunk": 8192}), ("1.5b", {"micro_batch": 16})]
)
def test_a_setting_that_only_happens_to_be_bases_is_not_kept(name, changes):
    stored = dataclasses.replace(first_preset(name), **changes)
    assert with_first_defaults(hydra_jax.preset(name), stored) == first_preset(name)


def test_a_run_from_an_export_may_not_drop_its_input_memories(tmp_path, micro_corpus):
    source = FIXTURES / "export_format_2/safetensors"
    config = hydra_jax.preset("tiny", data=micro_corpus, out=tmp_path / "run", init_from=source, no_htm=True)
    with pytest.raises(HydraError, match="--no-htm is False there, not True"):
        hydra_jax.train(config)


def test_a_run_from_an_export_with_the_htm_alone_may_drop_it(tmp_path, micro_corpus):
    memory = dataclasses.replace(HTM_ONLY, table_rows=96)
    source = micro_config(micro_corpus, tmp_path / "source", steps=1, memory=memory)
    hydra_jax.train(source)
    export = hydra_jax.export(source.out, tmp_path / "export")
    config = hydra_jax.preset("tiny", data=micro_corpus, out=tmp_path / "run", init_from=export, no_htm=True, steps=1)
    with open_job(config) as job:
        assert job.run.config.no_htm


def test_a_newer_format_is_refused_by_name(run):
    path = run / "checkpoints/24/record/data.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    for call in (lambda: hydra_jax.load(run), lambda: hydra_jax.train(read_record(run).config)):
        with pytest.raises(HydraError, match=r"format version 99.*Upgrade"):
            call()


def test_a_damaged_checkpoint_is_named(run):
    for path in (run / "checkpoints/24/weights").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(
        HydraError, match=r"Cannot read the checkpoint run/checkpoints/24|run/checkpoints/24 is damaged"
    ):
        hydra_jax.load(run)


def test_a_half_written_checkpoint_does_not_count(run):
    (run / "checkpoints/24").rename(run / "checkpoints/24.orbax-checkpoint-tmp")
    with pytest.raises(HydraError, match="no checkpoint yet"):
        hydra_jax.load(run)
