"""Runs written by earlier releases (fixtures/README.md), by later ones, and by a failing disk."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from micro_run import read_metrics

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.storage.run_folder import FORMAT, read_record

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
