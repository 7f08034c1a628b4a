import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from micro_run import as_flags, micro_config, read_metrics

ROOT = Path(__file__).parents[1]
BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"
# The installed command, after a check that it is the wheel's and that the user's own `data` is still theirs.
COMMAND = """
import importlib.metadata, os, sys
import data, hydra_jax.data, pallas_kernels
site = os.environ["PYTHONPATH"]
assert data.OWNER == "user" and all(m.__file__.startswith(site) for m in (hydra_jax.data, pallas_kernels))
(distribution,) = importlib.metadata.distributions(path=[site])
assert distribution.version == hydra_jax.__version__
sys.exit(distribution.entry_points["hydra-jax"].load()())
"""


def test_the_wheel_is_complete_and_trains_beside_a_users_data_folder(tmp_path):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    for name in ("hydra_jax", "pallas_kernels", "data"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {
        (folder / name).relative_to(source).as_posix()
        for package in ("hydra_jax", "pallas_kernels")
        for folder, _, names in (source / package).walk(follow_symlinks=True)
        for name in names
    }

    subprocess.run([sys.executable, "-c", BUILD], cwd=source, check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        wheel.extractall(site)

    (project / "data").mkdir(parents=True)
    (project / "data" / "__init__.py").write_text("OWNER = 'user'\n")
    flags = as_flags(micro_config("sample", "run", steps=2, val_bytes=2000))
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", COMMAND, *flags], cwd=project, env=environment, check=True)
    assert "val_bpb" in read_metrics(project / "run")[-1]
