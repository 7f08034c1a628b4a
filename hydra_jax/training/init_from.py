"""What `--init-from` brings to a new run: a model's shape, its tokenizer and its weights."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from hydra_jax import htm
from hydra_jax.base.errors import HydraError
from hydra_jax.config import Config, own
from hydra_jax.data import Corpus, Tokenizer, make_tokenizer
from hydra_jax.model import Weights
from hydra_jax.model.abstract import abstract_model
from hydra_jax.model.language_model import INPUT_MEMORIES
from hydra_jax.runtime.sharding import WHOLE, Placement
from hydra_jax.storage import checkpoint_folder, checkpoints, model_folder, model_path, run_folder
from hydra_jax.training import growth


class Source(NamedTuple):
    """A checkpoint, an import or an export."""

    path: Path
    config: Config
    """The new run's settings, with this model's shape."""
    tokenizer: Tokenizer | None
    retina: htm.Retina | None = None
    stored: model_folder.StoredModel | None = None

    def tokenizer_for(self, corpus: Corpus) -> Tokenizer | None:
        """Its own, or the one that `--tokenizer` names, if that fits."""
        if self.stored is None or self.config.tokenizer is None:
            return self.tokenizer
        return self.stored.with_tokenizer(make_tokenizer(corpus, self.stored.model.vocab_size)).tokenizer


def open_source(config: Config, folder: Path, holds: ExitStack) -> Source:
    """`holds` keeps a checkpoint from being pruned."""
    assert config.init_from is not None
    path = model_path.fetch_for_run(config.init_from, folder, holds)
    if model_folder.is_model_folder(path):
        return _open_model_folder(config, path)
    if config.tokenizer is not None:
        raise HydraError("--init-from brings that run's tokenizer, so leave out --tokenizer")
    run, step = model_path.locate(path, ["optimizer"], holds)
    earlier = checkpoints.load_record(run, step)
    config, tokenizer = run_folder.inherit(earlier.config, config, run), checkpoints.load_tokenizer(run, step)
    return Source(checkpoint_folder.path_of(run, step), config, tokenizer, stored_retina(run, earlier, tokenizer))


def _open_model_folder(config: Config, path: Path) -> Source:
    stored = read_model_folder(path, config)
    shape = dataclasses.replace(config, model=stored.model, htm=stored.branch or config.htm)
    if stored.has_memory:
        shape = dataclasses.replace(shape, memory=dataclasses.replace(stored.memories, htm=bool(stored.branch)))
    if stored.weights.keys() & (INPUT_MEMORIES | {"pointer"}):  # Only the HTM can go at no cost to the rest.
        shape = dataclasses.replace(shape, no_htm=False)
    config = run_folder.inherit(shape, config, path)
    if stored.tokenizer is None and config.tokenizer is None:
        raise HydraError(f"{path} has no tokenizer. Name the one that it was trained with in --tokenizer.")
    return Source(path, config, stored.tokenizer, stored=stored)


def read_model_folder(path: Path, config: Config) -> model_folder.StoredModel:
    return model_folder.read(path, own.code_of(config.model.mixer))


def load(
    path: Path, config: Config, new: Weights, retina: htm.Retina | None, placement: Placement
) -> tuple[Weights, htm.HtmState | None]:
    """The source's weights and its pooler, if it has one, on the mesh. Memories that it lacks come from `new`."""
    if model_folder.is_model_folder(path):
        given = {name: part for name, part in read_model_folder(path, config).weights.items() if name in new}
        memory = None
    else:
        source = path.parents[1], int(path.name)
        earlier = growth.with_vocabulary(config, checkpoints.load_record(*source).config.model.vocab_size)
        memory = checkpoints.load_memory(*source, earlier, placement)
        if earlier.model.vocab_size == config.model.vocab_size:
            return checkpoints.load_model(*source, config, placement)[0], memory
        shapes = placement.shapes(abstract_model(earlier).shapes, WHOLE)
        given = checkpoints.load(*source, {"weights": shapes})["weights"]
        if memory is not None and retina is not None:
            memory = placement.put(growth.grown_memory(memory, memory.codes, retina))
    given = growth.grown_weights(given, config)
    return new | placement.put(given, placement.specs(given, abstract_model(config).large)), memory


def stored_retina(folder: Path, record: run_folder.Record, tokenizer: Tokenizer) -> htm.Retina | None:
    """The one that the run in `folder` learnt from."""
    if record.retina is None:
        return None
    path = folder / run_folder.RETINA
    retina = htm.Retina.load(path, tokenizer=tokenizer) if path.exists() else None
    if retina is None or retina.digest != record.retina:
        raise HydraError(f"{path} is missing, or is not the retina that this run learnt from. Restore the run's own.")
    return retina
