"""Opening a run, an import or an export for inference. It needs no training data and writes nothing."""

import contextlib
import logging
from pathlib import Path

import jax
import numpy as np

from hydra_jax.config import Backend, Precision, without_cudnn
from hydra_jax.config_checks import check_choice
from hydra_jax.data import Tokenizer
from hydra_jax.data.files import expand
from hydra_jax.errors import HydraError
from hydra_jax.formats import model_folder
from hydra_jax.formats.model_folder import StoredModel
from hydra_jax.htm.branch import recall_backend
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model.language_model import assemble, backends, outline, scan_layout
from hydra_jax.training import checkpoint_folder, checkpoints, metrics, model_path, run_folder
from pallas_kernels import mamba3_step
from pallas_kernels.backends import Choice

log = logging.getLogger(__name__)


def load(
    path: str | Path, dtype: Precision, backend: Backend, tokenizer: str | Path | Tokenizer | None
) -> TrainedModel:
    check_choice("dtype", dtype, Precision)
    check_choice("backend", backend, Backend)
    stored = read(expand(path), tokenizer)
    backends(stored.model, backend, dtype)
    graph, _ = outline(stored.model, stored.branch, dtype=dtype, backend=backend)
    module = assemble(graph, *jax.device_put((stored.weights, stored.codes)))
    return TrainedModel(module, stored.tokenizer, stored.length, stored.step)


def choices(model: TrainedModel, backend: Backend, *, decodes: bool) -> dict[str, Choice]:
    """The backend of each op that scoring runs, or decoding too, and why."""
    module, kernels = model.module, without_cudnn(backend)
    found = backends(module.config, backend, module.dtype)
    if decodes and "scan" in found:
        found["step"] = mamba3_step.choose_backend(kernels, scan_layout(module.config), module.dtype)
    if module.branch is not None:
        found["temporal memory"] = recall_backend(module.branch, kernels)
    return found


def read(path: Path, tokenizer: str | Path | Tokenizer | None = None) -> StoredModel:
    """The model in any of our folders, with `tokenizer` attached."""
    attached = find_tokenizer(tokenizer)
    stored = model_folder.read(path) if model_folder.is_model_folder(path) else _read_run(path)
    return stored if attached is None else stored.with_tokenizer(attached)


def find_tokenizer(tokenizer: str | Path | Tokenizer | None) -> Tokenizer | None:
    return tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer.from_pretrained(tokenizer)


def _read_run(path: Path) -> StoredModel:
    with contextlib.ExitStack() as holds:
        folder, step = model_path.locate(path, checkpoints.TRAINING_ITEMS, holds)
        try:
            stored = _read_checkpoint(folder, step)
        except HydraError:
            if checkpoint_folder.path_of(folder, step).exists():
                raise
            return _read_run(path)  # A live run has deleted it, on a file system that shares no locks.
    if folder == path and (reached := metrics.last_line(folder / run_folder.METRICS).get("step", 0)) > step:
        log.warning("Loaded the checkpoint of step %d. The run in %s has logged step %d.", step, folder, reached)
    return stored


def _read_checkpoint(folder: Path, step: int) -> StoredModel:
    config, tokenizer = checkpoints.load_record(folder, step).config, checkpoints.load_tokenizer(folder, step)
    weights, codes = checkpoints.load_model(folder, step, config)
    host_codes = None if codes is None else np.asarray(codes)
    return StoredModel(config.model, config.branch, weights, host_codes, tokenizer, config.length, step)
