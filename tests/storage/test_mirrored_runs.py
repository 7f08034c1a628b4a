"""Real runs and models through a mirror."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from micro_run import before_batches, exact_metrics, load_state
from s3_server import s3 as s3

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.base import remote
from hydra_jax.storage import reading
from hydra_jax.storage.mirror_folder import MirrorFolder
from hydra_jax.storage.model_path import fetch
from hydra_jax.storage.run_folder import read_record
from hydra_jax.training.job import open_job

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_same(found, wanted):
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


def test_a_run_resumes_from_s3_on_an_empty_machine_bit_for_bit_and_through_an_outage(
    finished_run, s3, tmp_path, caplog
):
    whole, summary = finished_run
    out, there = tmp_path / "run", MirrorFolder(remote.connect(f"{s3.url}/run"))
    config = dataclasses.replace(whole, out=shutil.copytree(whole.out, out), mirror=there.url, checkpoint_every=2)
    for later in (20, 24):
        shutil.rmtree(out / f"checkpoints/{later}")
    with open_job(config):
        pass
    shutil.rmtree(out)

    def fail(step):
        s3.fault = lambda method, path: None if (out / "checkpoints/24").exists() and "goes on" in caplog.text else 500

    lines = []
    with before_batches(fail):
        resumed = hydra_jax.train(config, on_metrics=lines.append)
    assert lines[0]["step"] == 16
    assert exact_metrics(out) == exact_metrics(whole.out)
    assert_same(load_state(config, 24), load_state(whole, 24))
    assert (resumed.sample, resumed.best_step) == (summary.sample, summary.best_step)
    assert "the mirror catches up" in caplog.text
    assert sorted(there.copies()) == there.steps() == [20, 22, 24]
    assert there.remote.read("summary.json") == (out / "summary.json").read_bytes()
    assert not any(b"dummy-" in path.read_bytes() for path in out.iterdir() if path.is_file())
    assert_same(hydra_jax.load(there.url).module.embedding, hydra_jax.load(whole.out).module.embedding)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The config of the run in the stored mirror, for an empty folder. The mirror has half a copy of step 30."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "run_format_4", tmp_path / "copy"))
    mirror = shutil.copytree(FIXTURES / "mirror_format_1", Path("run").rename("mirror"), dirs_exist_ok=True)
    return dataclasses.replace(read_record(mirror).config, mirror=mirror.absolute().as_uri())


def test_the_first_format_of_mirror_resumes(stored):
    with open_job(stored) as job:
        assert job.run.done == 24
    assert '"start": 3' in Path("mirror/mirror.json").read_text()


def test_a_new_run_starts_from_a_mirrors_weights_in_a_place_that_all_hosts_see(stored):
    with open_job(dataclasses.replace(stored, init_from=stored.mirror, mirror=None, out="new")) as job:
        assert job.run.source == Path("new/.init-from/checkpoints/24")
        assert_same(reading.read(job.run.source).weights, reading.read(Path("mirror/checkpoints/24")).weights)
    assert not Path("new/.init-from").exists()


def test_another_runs_mirror_is_refused_before_anything_is_fetched_or_written(stored):
    before = {path: path.read_bytes() for path in Path("mirror").rglob("*") if path.is_file()}
    for changes, cause in (({"seed": 1}, "--seed was 0, is 1"), ({"data": "text/train.jsonl"}, "data differs")):
        with pytest.raises(HydraError, match=f"a new run needs another --mirror.*{cause}"):
            hydra_jax.train(dataclasses.replace(stored, **changes))
        assert not Path("run").exists()
    assert {path: path.read_bytes() for path in Path("mirror").rglob("*") if path.is_file()} == before


def test_a_budget_that_the_mirror_has_passed_is_refused_before_anything_is_fetched(stored):
    with pytest.raises(HydraError, match="at least 24 steps, not 23"):
        hydra_jax.train(dataclasses.replace(stored, steps=23))
    saved = Path("mirror/checkpoints/24/record/data.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"steps": 40}))
    with pytest.raises(HydraError, match="at least 25 steps, not 23"):
        hydra_jax.train(dataclasses.replace(stored, steps=23))
    assert not Path("run").exists()


def test_a_damaged_tokenizer_is_named_by_its_place_in_the_mirror(stored):
    Path("mirror/tokenizer.json").write_text("{")
    with pytest.raises(HydraError, match=f"{stored.mirror}/tokenizer.json is not a usable tokenizer"):
        hydra_jax.train(stored)


@pytest.mark.parametrize(
    "quoted",
    [
        "Credential=hunter2hunter2/20260101/s3",
        "token hunter2+hunter2=",
        "Bearer ya29.hunter2-x",
        "ASIAhunter2123456789",
    ],
)
def test_keys_that_are_in_no_variable_are_blanked_too(quoted):
    text = remote._words(OSError(f"The token has expired: {quoted}, so try again"))
    assert "hunter2" not in text
    assert text.startswith("The token has expired: ") and text.endswith("***, so try again")


def test_a_checkpoint_from_before_checksums_gets_them_in_the_mirror(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "run_format_1", tmp_path / "copy"))
    config = dataclasses.replace(read_record(Path("run")).config, mirror="mirror")
    for out in ("run", "new"):
        with open_job(dataclasses.replace(config, out=out)) as job:
            assert job.run.done == 24


def test_an_export_is_fetched_by_its_checksums(s3):
    folder, bucket = FIXTURES / "export_format_3/safetensors", remote.connect(s3.url)
    bucket.put({path.name: path for path in folder.iterdir()} | {"notes.txt": b"mine"})
    assert {path.name: path.read_bytes() for path in fetch(s3.url).iterdir()} == {
        path.name: path.read_bytes() for path in folder.iterdir()
    }
    assert fetch(folder.as_uri()) == folder
    with pytest.raises(HydraError, match="There is no model at"):
        hydra_jax.load(f"{s3.url}/elsewhere")
