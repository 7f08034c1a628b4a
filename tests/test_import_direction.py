"""Imports point one way: docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SETTINGS = {"config", "config_checks", "model_config", "htm_config", "errors", "console", "mesh.request"}
# What each part may import of ours, besides itself.
MAY_IMPORT = {"pallas_kernels": set(), "data": set(), "settings": {"data", "pallas_kernels"}, "compilation": {"data"}}
MAY_IMPORT["mesh"] = {"settings"}
MAY_IMPORT["htm"] = {"settings", "data", "pallas_kernels"}
MAY_IMPORT["model"] = {"settings", "htm", "pallas_kernels"}
MAY_IMPORT["formats"] = {"settings", "data", "model", "pallas_kernels"}
# Training validates and samples, and inference opens training's checkpoints.
MAY_IMPORT["training"] = MAY_IMPORT["inference"] = {*MAY_IMPORT, "training", "inference"}
MAY_IMPORT["conversion"] = set(MAY_IMPORT)
MAY_IMPORT["hydra_jax"] = set(MAY_IMPORT)
MAY_IMPORT["cli"] = set(MAY_IMPORT) - {"model", "htm", "formats", "mesh"}


def part_of(module):
    top, _, rest = module.partition(".")
    if top != "hydra_jax":
        return top if top in ("pallas_kernels", "data") else None
    if any(f"{rest}.".startswith(f"{name}.") for name in SETTINGS):
        return "settings"
    name = rest.partition(".")[0]
    return name if name and any((ROOT / top).glob(f"{name}*")) else "hydra_jax"


def imported_by(path, module):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = module.split(".")[: -node.level] if node.level else []
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("package", ["pallas_kernels", "data", "hydra_jax"])
def test_no_module_imports_from_above(package):
    seen = set()
    for path in (ROOT / package).rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        part = part_of(module.removesuffix(".__init__"))
        parts = {part_of(name) for name in imported_by(path, module)} - {None}
        assert parts <= MAY_IMPORT[part] | {part}, path
        seen |= parts
    assert package in seen
