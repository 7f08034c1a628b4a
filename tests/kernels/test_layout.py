"""Ops keep out of each other's backends, and earlier names still import."""

import ast
import importlib.util
import pkgutil
from pathlib import Path

import pytest

import pallas_kernels

ROOT = Path(pallas_kernels.__file__).parent


def imports(path):
    package = ".".join(path.relative_to(ROOT.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_only_an_ops_own_files_import_its_backends_and_only_patches_imports_private_parts():
    for path in ROOT.rglob("*.py"):
        op, place = (*path.relative_to(ROOT).with_suffix("").parts, None)[:2]
        for name in imports(path):
            top, *rest = name.split(".")
            if top != "pallas_kernels":
                is_private = top == "jaxlib" or any(part.startswith("_") for part in rest)
                assert not is_private or place == "patches", (path, name)
            elif rest[1:2] in (["pallas"], ["triton"]):
                assert rest[0] == op and place in (rest[1], "op", "scan"), (path, name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("in_place:thaw", "common.in_place:to_refs"),
        ("in_place:freeze", "common.in_place:from_refs"),
        ("reshaping:reshape", "common.reshaping:reshape"),
        ("triton_launch:launch", "common.triton_launch:launch"),
        ("matmul:head_odds", "matmul:head_exp_logits"),
        ("rowwise:softmax_odds", "rowwise:softmax_exp_logits"),
    ],
)
def test_an_earlier_name_still_imports(old, new):
    assert pkgutil.resolve_name(f"pallas_kernels.{old}") is pkgutil.resolve_name(f"pallas_kernels.{new}")
