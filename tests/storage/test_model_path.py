"""A path that is no model gets the same advice from every command."""

import shutil
from pathlib import Path

import pytest

import hydra_jax
from hydra_jax.cli import main
from hydra_jax.storage.model_path import locate

FIXTURES = Path(__file__).parents[1] / "fixtures"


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


def test_a_checkpoint_is_found_through_a_link_and_from_beside_it(project, tmp_path, monkeypatch):
    run = (project / "runs" / "first").resolve()
    (tmp_path / "best").symlink_to(run / "checkpoints" / "24")
    monkeypatch.chdir(run / "checkpoints")
    assert locate(tmp_path / "best") == locate(Path("24")) == (run, 24)


def test_a_loaded_model_is_not_taken_for_a_path(project, tmp_path):
    with pytest.raises(hydra_jax.HydraError, match="path of a file or a folder, not a TrainedModel"):
        hydra_jax.export(hydra_jax.load(project / "exports" / "small"), tmp_path / "out")


@pytest.mark.parametrize("path", ["runs/first", "exports/small"])
def test_a_model_is_not_taken_for_data(project, capsys, path):
    assert main(["inspect-data", "--data", str(project / path)]) == 1
    assert "holds a model, not text" in capsys.readouterr().err
