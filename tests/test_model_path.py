"""A path that is no model gets the same advice from every command."""

import shutil
from pathlib import Path

import pytest

from hydra_jax.cli import main

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    run = shutil.copytree(FIXTURES / "run_format_2" / "run", folder / "runs" / "first")
    shutil.copytree(run / "checkpoints" / "24", folder / "24")
    shutil.copytree(run, folder / "runs" / "young", ignore=shutil.ignore_patterns("24"))
    shutil.copytree(FIXTURES / "export_format_1" / "nf12", folder / "exports" / "small")
    shutil.copytree(FIXTURES / "mamba3_siso_options", folder / "official")
    return folder


@pytest.mark.parametrize("command", ["generate --checkpoint", "--init-from"])
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("runs", "such as runs/first or runs/young."),
        ("exports/smal", "such as exports/small."),
        ("runs/first/checkpoints", "Give runs/first, or one of the steps"),
        ("runs/first/checkpoints/latest", "Give runs/first, or one of the steps"),
        ("runs/first/checkpoints/24/weights", "Give runs/first, or one of the steps"),
        ("runs/young", "has no checkpoint yet"),
        ("24", "a checkpoint without its run"),
        ("exports/small/model.safetensors", "is a file"),
        ("official", "hydra-jax import --source official"),
        ("owner/model", "needs `hydra-jax import` first"),
    ],
)
def test_a_wrong_path_is_explained(project, monkeypatch, capsys, command, path, message):
    monkeypatch.chdir(project)
    assert main([*command.split(), path]) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]


@pytest.mark.parametrize("path", ["runs/first", "exports/small"])
def test_a_model_is_not_taken_for_data(project, capsys, path):
    assert main(["inspect-data", "--data", str(project / path)]) == 1
    assert "holds a model, not text" in capsys.readouterr().err
