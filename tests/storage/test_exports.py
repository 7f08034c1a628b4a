import errno
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from format_cases import EXPORTS, FIXTURES, OFFICIAL, RUN, assert_same_weights, change_json, contents

import hydra_jax
from hydra_jax import HydraError
from hydra_jax.cli import main
from hydra_jax.data import Tokenizer
from hydra_jax.inference import loading
from hydra_jax.storage import model_folder, tensors

ROOT = FIXTURES.parents[1]


@pytest.fixture(scope="module")
def run():
    return loading.read(RUN)


@pytest.fixture
def export(tmp_path):
    return shutil.copytree(EXPORTS / "nf12", tmp_path / "export")


@pytest.mark.parametrize("version", range(1, model_folder.FORMAT + 1))
def test_each_format_opens_and_nf12_gives_the_very_same_logits(version):
    folder = FIXTURES / f"export_format_{version}"
    expected = np.load(folder / "expected.npz")
    plain, packed = (hydra_jax.load(folder / name) for name in ("safetensors", "nf12"))
    np.testing.assert_allclose(plain.logits(expected["tokens"]), expected["logits"], rtol=0, atol=1e-4)
    np.testing.assert_array_equal(packed.logits(expected["tokens"]), plain.logits(expected["tokens"]))
    assert packed.tokenizer.decode(expected["tokens"][0]) == "the state carries 記憶 the state"


def test_converting_between_the_formats_loses_nothing(tmp_path):
    for source, to in (("safetensors", "nf12"), ("nf12", "safetensors")):
        found = tensors.load(hydra_jax.export(EXPORTS / source, tmp_path / to, to) / "model.safetensors")
        assert_same_weights(found, tensors.load(EXPORTS / to / "model.safetensors"))
        assert ("embedding.nf12_packed" in found) == (to == "nf12")


def test_a_float32_export_is_the_run_and_a_default_one_rounds_only_matrices(run, tmp_path, capsys):
    flags = ["--checkpoint", str(RUN / "checkpoints" / "24"), "--out", str(tmp_path / "a"), "--dtype", "float32"]
    assert main(["export", *flags]) == 0
    assert "tokenizer.json" in capsys.readouterr().out
    assert len({file.stat().st_mode for file in (tmp_path / "a").iterdir()}) == 1
    exact = model_folder.read(tmp_path / "a")
    assert_same_weights((exact.weights, exact.codes), (run.weights, run.codes))
    assert (exact.model, exact.branch, exact.length) == (run.model, run.branch, run.length)
    assert exact.tokenizer.digest == run.tokenizer.digest

    rounded = model_folder.read(hydra_jax.export(tmp_path / "a", tmp_path / "b", no_htm=True))
    assert (rounded.branch, rounded.codes) == (None, None)
    wanted = jax.tree.map_with_path(
        lambda keys, x: (
            x.astype(tensors.BFLOAT16).astype(np.float32) if x.ndim == 2 and "_bias" not in str(keys) else x
        ),
        exact.without_branch().weights,
    )
    assert_same_weights(rounded.weights, wanted)


def test_an_export_keeps_every_memory_or_warns_that_the_backbone_loses_its_inputs(tmp_path, caplog):
    source = FIXTURES / "run_format_3" / "run"
    run, whole = loading.read(source), model_folder.read(hydra_jax.export(source, tmp_path / "a", dtype="float32"))
    assert_same_weights(whole.weights, run.weights)
    assert whole.memories == run.memories
    with pytest.raises(HydraError, match="no place for this model's memories"):
        hydra_jax.export(source, tmp_path / "b", "mamba")
    hydra_jax.export(RUN, tmp_path / "c", no_htm=True)
    assert not caplog.text
    backbone = model_folder.read(hydra_jax.export(source, tmp_path / "d", no_htm=True))
    assert set(backbone.weights) == {"embedding", "blocks", "final_norm", "head"}
    assert "trained with its memories as inputs" in caplog.text


def test_any_change_to_any_file_is_refused_by_name(export):
    files = sorted(export.iterdir())
    assert len(files) == 5
    for file in files:
        whole = file.read_bytes()
        middle = len(whole) // 2
        for content in (whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], None):
            file.unlink() if content is None else file.write_bytes(content)
            blamed = "Copy the folder again" if file.name == "checksums.json" else re.escape(str(file))
            with pytest.raises(HydraError, match=blamed):
                hydra_jax.load(export)
        file.write_bytes(whole)


def test_a_file_that_the_checksums_leave_out_is_refused(export):
    checksums = json.loads((export / "checksums.json").read_text())
    for name in ("model.json", "model.safetensors", "hydra_tokenizer.json"):
        (export / "checksums.json").write_text(json.dumps({k: v for k, v in checksums.items() if k != name}))
        with pytest.raises(HydraError, match=f"no checksum for {name}"):
            hydra_jax.load(export)


def test_a_newer_format_is_refused_by_name(export):
    change_json(export / "model.json", format=model_folder.FORMAT + 1)
    with pytest.raises(HydraError, match=f"format version {model_folder.FORMAT + 1}"):
        hydra_jax.load(export)


def test_only_an_earlier_export_is_replaced_and_only_when_asked(export, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    noted = shutil.copytree(export, tmp_path / "noted")
    (noted / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, overwrite, message in [
        (export, False, "pass --overwrite"),
        (noted, True, "holds notes.txt"),
        (noted / "notes.txt", True, "is a file"),
        (noted / "notes.txt" / "inside", True, "Cannot write"),
        (run, True, "no earlier export"),
        (run / "checkpoints" / "24", True, "no earlier export"),
        (shutil.copytree(OFFICIAL, tmp_path / "official"), True, "no earlier export"),
    ]:
        with pytest.raises(HydraError, match=message):
            hydra_jax.export(EXPORTS / "import", out, overwrite=overwrite)
    with pytest.raises(HydraError, match="the folder to read from"):
        hydra_jax.export(export, export / ".." / "export", overwrite=True)
    shutil.rmtree(tmp_path / "official")
    assert contents(tmp_path) == before

    (tmp_path / "empty").mkdir()
    hydra_jax.export(EXPORTS / "import", tmp_path / "empty")
    hydra_jax.export(EXPORTS / "import", export, overwrite=True)
    assert contents(export) == contents(tmp_path / "empty")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "export", "noted", "run"]


@pytest.mark.parametrize(
    "names", [["train.jsonl"], ["model.safetensors"], ["model.json", "model.safetensors", "a.txt"]]
)
def test_checksums_do_not_make_a_folder_an_export(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("mine")
    (tmp_path / "checksums.json").write_text(json.dumps(dict.fromkeys(names, hashlib.sha256(b"mine").hexdigest())))
    before = contents(tmp_path)
    with pytest.raises(HydraError, match="no earlier export"):
        hydra_jax.export(EXPORTS / "import", tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_each_layout_replaces_the_others(tmp_path):
    for layout, weights in (("mamba", "pytorch_model.bin"), ("nf12", "model.json"), ("mamba", "pytorch_model.bin")):
        hydra_jax.export(RUN, tmp_path, layout, no_htm=True, overwrite=True)
        assert {"pytorch_model.bin", "model.json"} & {path.name for path in tmp_path.iterdir()} == {weights}


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out in (".", tmp_path):
        with pytest.raises(HydraError, match="is the current folder"):
            hydra_jax.export(EXPORTS / "import", out)
    assert tmp_path.samefile(".")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize(("call", "skipped"), [("fsync", 0), ("fsync", 4), ("rename", 0), ("rename", 1)])
def test_a_failed_export_leaves_the_old_one_and_nothing_else(run, export, monkeypatch, call, skipped, error):
    before, real, calls = contents(export.parent), getattr(os, call), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == skipped + 1:
            raise error
        real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(HydraError if isinstance(error, OSError) else KeyboardInterrupt):
        model_folder.write(run, export, "bfloat16", overwrite=True)
    assert contents(export.parent) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf"}, "format must be one of"),
        ({"dtype": "float16"}, "dtype must be one of"),
        ({"format": "nf12", "dtype": "float32"}, "NF12 stores bfloat16"),
        ({"format": "mamba"}, "--no-htm"),
        ({"checkpoint": OFFICIAL}, "First run: hydra-jax import"),
        ({"checkpoint": EXPORTS / "nf12" / "model.safetensors"}, "is a file"),
        ({"checkpoint": RUN / "checkpoints" / "7"}, r"has the steps \[24\]"),
        ({"checkpoint": EXPORTS / "import", "tokenizer": RUN}, "288 ids, and the model only 32"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(tmp_path, options, message):
    with pytest.raises(HydraError, match=message):
        hydra_jax.export(**{"checkpoint": EXPORTS / "nf12", "out": tmp_path / "out"} | options)
    assert not any(tmp_path.iterdir())


def test_a_model_keeps_its_own_tokenizer(run):
    assert run.with_tokenizer(Tokenizer.load(EXPORTS / "nf12" / "tokenizer.json")) is run
    with pytest.raises(HydraError, match="has its own tokenizer"):
        run.with_tokenizer(Tokenizer.train(["other text"], 288))


def test_the_manuals_snippets_read_a_checkpoint_and_a_tokenizer(run, tmp_path, monkeypatch):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "formats.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RUN, "runs/tiny-sample")
    shutil.copytree(EXPORTS / "nf12", Path("exports/tiny-weights"))
    found = {}
    for library in ("orbax", "safetensors.numpy", "tokenizers"):
        (snippet,) = (text for text in snippets if f"from {library}" in text)
        exec(snippet, found)
    assert_same_weights(jax.tree.leaves(found["weights"]), jax.tree.leaves(run.weights))
    assert found["tensors"]["final_norm.scale"].shape == (56,)
    assert list(found["ids"]) == list(run.tokenizer.encode("The state of the Union"))


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as pipe:
        result = subprocess.run([sys.executable, ROOT / "run.py", "export", "-h"], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (141, b"")
