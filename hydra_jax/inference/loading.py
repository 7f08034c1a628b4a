"""Opening a run, an import or an export for inference. It needs no training data and writes nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import jax
import numpy as np

from hydra_jax.config import Backend, Precision
from hydra_jax.data import Tokenizer
from hydra_jax.data.files import expand
from hydra_jax.data.position import made_with
from hydra_jax.errors import HydraError
from hydra_jax.formats import mamba_folder, model_folder
from hydra_jax.formats.model_folder import StoredModel
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model.language_model import assemble, backends, outline
from hydra_jax.training import checkpoint_folder, checkpoints, run_folder


def load(
    path: str | Path, dtype: Precision, backend: Backend, tokenizer: str | Path | Tokenizer | None
) -> TrainedModel:
    check_choice("dtype", dtype, get_args(Precision))
    stored = read(expand(path), tokenizer)
    backends(stored.model, backend, dtype)
    graph, _ = outline(stored.model, stored.branch, dtype=dtype, backend=backend)
    module = assemble(graph, *jax.device_put((stored.weights, stored.codes)))
    return TrainedModel(module, stored.tokenizer, stored.length)


def read(path: Path, tokenizer: str | Path | Tokenizer | None = None) -> StoredModel:
    """The model in any of our folders, with `tokenizer` attached."""
    attached = find_tokenizer(tokenizer)
    if path.is_file():
        raise HydraError(f"{path} is a file. Give the folder of a run, an import or an export.")
    if model_folder.is_model_folder(path):
        stored = model_folder.read(path)
    elif mamba_folder.is_mamba_folder(path):
        raise HydraError(f"{path} is in the mamba_ssm layout. First run: hydra-jax import --source {path} --out DIR")
    else:
        stored = _read_run(path)
    return stored if attached is None else stored.with_tokenizer(attached)


def find_tokenizer(tokenizer: str | Path | Tokenizer | None) -> Tokenizer | None:
    return tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer.from_pretrained(tokenizer)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise HydraError(f"{name} must be one of {choices}, not {value!r}.")


def _read_run(path: Path) -> StoredModel:
    if path.name == run_folder.CHECKPOINTS and (path.parent / run_folder.RECORD).exists():
        raise HydraError(f"{path} is only a part of a run. Give {path.parent}, or one of the steps in {path}.")
    folder, step = checkpoint_folder.locate(path, unneeded=checkpoints.TRAINING_ITEMS)
    config = checkpoints.load_record(folder, step).config
    tokenizer = Tokenizer.load(file := folder / run_folder.TOKENIZER)
    if not made_with(checkpoints.load_position(folder, step), tokenizer):
        raise HydraError(f"{file} is not the tokenizer that this run was trained with. Restore the run's own.")
    weights, codes = checkpoints.load_model(folder, step, config)
    host_codes = None if codes is None else np.asarray(codes)
    return StoredModel(config.model, config.branch, weights, host_codes, tokenizer, config.length)
