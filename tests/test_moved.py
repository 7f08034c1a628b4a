"""Programs and pickles of release 0.1.0 find every module and public name where it was."""

import importlib
import inspect
import json
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import hydra_jax
from hydra_jax import moved

RELEASE = json.loads((Path(__file__).parent / "fixtures" / "release_names.json").read_text())
# The stored signatures do not mark a function's *args or **kwargs.
VARIADIC = {
    "hydra_jax:preset": {"changes"},
    "pallas_kernels.reshaping:fence": {"sizes"},
    "pallas_kernels.reshaping:reshape": {"shape"},
}
PROGRAM = """
import sys, hydra_jax
assert hydra_jax.errors.HydraError is hydra_jax.HydraError
from hydra_jax.data.errors import DataError
from hydra_jax.mesh.request import Request
assert DataError is hydra_jax.data.DataError and Request is hydra_jax.config.mesh.Request
assert "jax" not in sys.modules
import hydra_jax.training.metrics
from hydra_jax.formats import sealed_folder
assert hydra_jax.training.metrics is hydra_jax.reporting.metrics and sealed_folder is hydra_jax.storage.export_folder
assert sealed_folder.__spec__.name == "hydra_jax.storage.export_folder"
"""


def test_a_new_process_finds_old_places_and_imports_jax_only_for_those_that_need_it():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_every_module_of_the_release_imports():
    for name in RELEASE["modules"]:
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            assert error.name in ("triton", "lm_eval"), name  # These are extras.
        else:
            assert module.__name__ == moved.MODULES.get(name, name)


def test_every_row_of_the_table_leads_to_the_same_object():
    for old, new in moved.NAMES.items():
        if "triton" not in old or importlib.util.find_spec("triton"):
            module, _, name = old.rpartition(".")
            assert getattr(importlib.import_module(module), name) is pkgutil.resolve_name(new), old


def check_signature(name):
    """A stored parameter begins with * if it is keyword-only, and ends with = if it has a default."""
    found, stored = pkgutil.resolve_name(name), RELEASE["signatures"][name]
    if stored is not None:
        signature = inspect.signature(found)
        variadic = {p.name for p in signature.parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        assert variadic >= VARIADIC.get(name, set()), name
        stored = [parameter for parameter in stored if parameter not in VARIADIC.get(name, ())]
        positional = [parameter.rstrip("=") for parameter in stored if parameter[0] != "*"]
        signature.bind(*positional, **{p.strip("*="): None for p in stored if p[0] == "*"})
        signature.bind(**{p.strip("*"): None for p in stored if p[-1] != "="})
        assert list(signature.parameters)[: len(positional)] == positional, name


def test_what_the_release_documented_takes_the_same_arguments():
    for name in RELEASE["signatures"]:
        if not name.startswith("hydra_jax.inference.") or importlib.util.find_spec("lm_eval"):
            check_signature(name)


def test_an_old_pickle_of_a_config_loads():
    config = hydra_jax.preset("tiny")
    stored = pickle.dumps(config, protocol=0)
    for new, old in {"settings": "config", "model": "model_config", "htm": "htm_config"}.items():
        line = f"hydra_jax.config.{new}\n".encode()
        assert line in stored
        stored = stored.replace(line, f"hydra_jax.{old}\n".encode())
    assert pickle.loads(stored) == config


def test_a_name_that_never_was_is_refused_as_usual():
    with pytest.raises(ImportError, match="cannot import name 'nothing'"):
        from hydra_jax.formats import nothing  # noqa: F401
    with pytest.raises(AttributeError, match="module 'hydra_jax' has no attribute 'nothing'"):
        hydra_jax.nothing  # noqa: B018
