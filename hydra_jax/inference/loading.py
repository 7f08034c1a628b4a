"""Opening a run for inference. It needs no training data and writes nothing."""

from pathlib import Path
from typing import get_args

from hydra_jax.config import Backend, Precision
from hydra_jax.data import Tokenizer
from hydra_jax.data.position import made_with
from hydra_jax.errors import HydraError
from hydra_jax.inference.trained_model import TrainedModel
from hydra_jax.model.language_model import assemble, outline, scan_layout
from hydra_jax.training import checkpoints, run_folder
from pallas_kernels.mamba3 import choose_backend


def load(folder: Path, dtype: Precision, backend: Backend) -> TrainedModel:
    if dtype not in get_args(Precision):
        raise HydraError(f"dtype must be one of {get_args(Precision)}, not {dtype!r}.")
    folder = folder.expanduser()
    step = checkpoints.newest_step(folder)
    if step is None:
        for run in folder.absolute().parents[:2]:
            if run / run_folder.CHECKPOINTS in (folder.absolute(), folder.absolute().parent) and folder.exists():
                raise HydraError(f"{folder} is only a part of a run. Give {run}, which opens at its newest checkpoint.")
        run_folder.read_record(folder)  # Says so if this is no run at all.
        raise HydraError(f"The run in {folder} has no checkpoint yet. Let it train until it saves one.")
    config = checkpoints.load_record(folder, step).config
    path = folder / run_folder.TOKENIZER
    tokenizer = Tokenizer.load(path)
    if not made_with(checkpoints.load_position(folder, step), tokenizer):
        raise HydraError(f"{path} is not the tokenizer that this run was trained with. Restore the run's own.")
    choose_backend(backend, scan_layout(config.model), dtype)
    graph, _ = outline(config.model, config.branch, dtype=dtype, backend=backend)
    module = assemble(graph, *checkpoints.load_model(folder, step, config))
    return TrainedModel(module, tokenizer, config.length)
