"""Keeps what has moved since release 0.1.0 importable from its old place. A name is resolved when first asked for."""

import functools
import importlib
import pkgutil
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _moved(old: str, new: str, names: str) -> dict[str, str]:
    """The rows of a table for names that went from one prefix to another. `a=b` was also renamed, from a to b."""
    return {old + name.partition("=")[0]: new + name.rpartition("=")[2] for name in names.split()}


def _renamed(module: str, names: str) -> dict[str, str]:
    return _moved(f"{module}.", f"{module}:", names)


_H, _K = "hydra_jax.", "pallas_kernels."
MODULES = {
    **_moved(_H, _H, "errors=base.errors console=base.console compilation=runtime.compilation"),
    **_moved(_H, _H, "conversion=storage.conversion mesh.request=config.mesh training.loop=training.trainer"),
    **_moved(_H, f"{_H}config.", "config_checks=checks config_limits=limits model_config=model htm_config=htm"),
    **_moved(f"{_H}data.", f"{_H}base.", "atomic cache errors hub"),
    **_moved(f"{_H}formats.", f"{_H}storage.", "mamba_config mamba_folder mamba_ssm model_folder nf12 tensors"),
    **_moved(f"{_H}formats.", f"{_H}storage.", "sealed_folder=export_folder torch_file"),
    **_moved(f"{_H}mesh.", f"{_H}runtime.", "cluster devices hosts sharding"),
    **_moved(f"{_H}training.", f"{_H}reporting.", "display metrics monitor plot profiling trackers"),
    **_moved(f"{_H}training.", f"{_H}runtime.", "cache_sync cache_transfer hardware interrupts"),
    **_moved(f"{_H}training.", f"{_H}storage.", "checkpoint_folder checkpoints model_path run_folder"),
    **_moved(f"{_H}training.", f"{_H}training.", "lockstep=stopping"),
}
"""An old module, and the one that it now is."""

_TILES = f"{_K}mamba3.pallas.tiles."
NAMES = {
    **_moved(f"{_H}data.files.", f"{_H}data.names:", "FORMATS"),
    **_moved(f"{_H}inference.loading.", f"{_H}storage.reading:", "find_tokenizer read"),
    **_moved(f"{_H}model.language_model.", f"{_H}model.abstract:", "assemble weights_of"),
    **_moved(f"{_H}model.language_model.", f"{_H}model.block:", "Block backends scan_layout"),
    **_moved(f"{_H}reporting.metrics.", f"{_H}storage.metrics_file:", "Line Listener MetricsFile"),
    **_renamed(f"{_H}storage.checkpoint_folder", "TALLY=STATUS Tally=Status read_tally=read_status seal=complete"),
    **_moved(f"{_H}storage.export_folder.", f"{_H}base.", "CHECKSUMS=checksums:FILE checksum=checksums:checksum"),
    **_moved(f"{_H}storage.", f"{_H}base.atomic:", "export_folder.sync=sync run_folder.write_file=write"),
    **_moved(f"{_H}runtime.compilation.", f"{_H}runtime.patches:", "MOSAIC_DUMP_NAME"),
    f"{_H}runtime.cache_transfer.COMMIT_ATTEMPTS": f"{_H}base.hub:_COMMIT_ATTEMPTS",
    f"{_H}training.start.may_use_compile_cache": f"{_H}training.job:_may_use_compile_cache",
    **_moved(f"{_H}training.trainer.", f"{_H}training.ending:", "SAMPLE_TEMPERATURE SAMPLE_TOKENS"),
    **_moved(_TILES, f"{_K}common.mosaic:", "COMPILER_PARAMS PRECISE_PARAMS Sum TILE fetch load_direct load_wide"),
    **_moved(_TILES, f"{_K}common.mosaic:", "load_transposed multiply pinned silu store_transposed transposed"),
    **_moved(_TILES, f"{_K}common.", "across=mosaic:broadcast_per_row down=mosaic:broadcast_per_column"),
    **_moved(_TILES, f"{_K}common.patches:", "WARPS per_warp widen"),
    **_moved(_TILES, f"{_K}mamba3.tables:", "DT READ SCALARS SKIP WRITE"),
    **_moved(f"{_K}matmul.pipeline.", f"{_K}matmul.plain:", "precision"),
    **_renamed(f"{_K}mamba3.pallas.tiles", "turn=rotate"),
    **_renamed(f"{_K}mamba3.triton.tiles", "torque=angle_gradient turn=rotate"),
    **_renamed(f"{_K}matmul.head", "REACH=MAX_SHIFT_ERROR head_odds=head_exp_logits"),
}
"""A name that has left a module, by that module's present name, and where it is now."""

_PARENTS = {name.rpartition(".")[0] for name in MODULES | NAMES}
_DISSOLVED = {f"{_H}formats", f"{_H}mesh"}


def find(module: str, attribute: str) -> Any:
    """The `__getattr__` of every module that has lost a name or a submodule."""
    name = f"{module}.{attribute}"
    if name in NAMES:
        return pkgutil.resolve_name(NAMES[name])
    if name in MODULES or name in _DISSOLVED:
        return importlib.import_module(name)
    raise AttributeError(f"module {module!r} has no attribute {attribute!r}")


class _Importer(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        if name in MODULES or name in _DISSOLVED:
            return ModuleSpec(name, self, is_package=name in _DISSOLVED)
        if spec := PathFinder.find_spec(name, path) if name in _PARENTS else None:
            vars(spec.loader)["create_module"] = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = functools.partial(find, spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        if new := MODULES.get(module.__name__):  # An import gives whatever is in `sys.modules` after this.
            sys.modules[module.__name__] = importlib.import_module(new)


sys.meta_path.insert(0, _Importer())
vars(sys.modules["hydra_jax"])["__getattr__"] = functools.partial(find, "hydra_jax")
