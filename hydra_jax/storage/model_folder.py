"""The folder that an import and the `safetensors` and `nf12` exports write: all that inference needs."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any, Literal, Self

import jax
import numpy as np
from numpy.typing import NDArray

from hydra_jax.base.errors import HydraError, check_format
from hydra_jax.config import HtmConfig, MemoryConfig, ModelConfig
from hydra_jax.config.memory import HTM_ONLY
from hydra_jax.data import Tokenizer
from hydra_jax.model import Role, Weights
from hydra_jax.model.abstract import Shape, abstract_model
from hydra_jax.storage import export_folder, nf12, tensors
from hydra_jax.storage.tensors import BFLOAT16, Tensors

log = logging.getLogger(__name__)

FORMAT = 3
SETTINGS = "model.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "hydra_tokenizer.json"
LIBRARY_TOKENIZER = "tokenizer.json"
CODES = "htm.codes"
_MOST_PADDING = 256  # Vocabularies are padded to a multiple of 8 to 256.

type Storage = Literal["float32", "bfloat16", "nf12"]


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model without its training state."""

    model: ModelConfig
    branch: HtmConfig | None
    weights: Weights
    """In float32, however they were stored."""
    codes: NDArray[np.uint8] | None
    """The frozen pooler, if there is a branch."""
    tokenizer: Tokenizer | None
    """It has fewer ids than the model if the vocabulary is padded."""
    length: int
    """Tokens per row in training."""
    step: int | None = None
    """The step of the run's checkpoint that it was read from, if it was."""
    memories: MemoryConfig = HTM_ONLY

    @property
    def has_memory(self) -> bool:
        return set(self.weights) != set(abstract_model(Shape(self.model)).shapes)

    def without_branch(self) -> Self:
        """The backbone alone."""
        backbone = dataclasses.replace(self, branch=None, codes=None, memories=HTM_ONLY)
        weights = {name: self.weights[name] for name in abstract_model(backbone).shapes}
        return dataclasses.replace(backbone, weights=weights)

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        """Attaches a tokenizer to a model that has none."""
        own, ids, vocab = self.tokenizer, tokenizer.vocab_size, self.model.vocab_size
        if ids > vocab:
            raise HydraError(f"The tokenizer has {ids:,} ids, and the model only {vocab:,}. Give the model's own.")
        if own is not None:
            if not own.spells_like(tokenizer):
                raise HydraError("This model has its own tokenizer, and it is another. Leave out --tokenizer.")
            return self
        if vocab - ids >= _MOST_PADDING:
            log.warning("The tokenizer has %d ids, and the model %d. It may be another model's.", ids, vocab)
        return dataclasses.replace(self, tokenizer=tokenizer)


def is_model_folder(path: Path) -> bool:
    """Whether `path` is an import or an export, whole or not."""
    return (path / SETTINGS).is_file() or (path / TOKENIZER).is_file()


def write(stored: StoredModel, path: Path, matrices: Storage, *, overwrite: bool = False) -> None:
    """Stores the matrices as `matrices` says, and the other weights in float32."""
    named: Tensors = {} if stored.codes is None else {CODES: stored.codes}
    roles = jax.tree.leaves(abstract_model(stored).roles)
    for (keys, weight), role in zip(jax.tree.leaves_with_path(stored.weights), roles, strict=True):
        named |= to_tensors(_name(keys), np.asarray(weight), role, matrices)
    settings = {
        "format": FORMAT,
        "matrices": matrices,
        "length": stored.length,
        "model": dataclasses.asdict(stored.model),
        "memory": dataclasses.asdict(stored.memories),
        "htm": None if stored.branch is None else dataclasses.asdict(stored.branch),
    }
    with export_folder.writing(path, overwrite) as folder:
        (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
        tensors.save(folder / WEIGHTS, named)
        if stored.tokenizer is not None:
            stored.tokenizer.save(folder / TOKENIZER)
            stored.tokenizer.save_for_library(folder / LIBRARY_TOKENIZER)


def read(path: Path) -> StoredModel:
    """Opens what `write` wrote, into NumPy arrays. It refuses a newer format, and any file that has changed."""
    _check_format(path)
    has_tokenizer = (path / TOKENIZER).exists()
    export_folder.verify(path, needed=[SETTINGS, WEIGHTS, *[TOKENIZER] * has_tokenizer])
    try:
        settings = json.loads((path / SETTINGS).read_bytes())
        model, length = ModelConfig(**settings["model"]), settings["length"]
        branch = None if settings["htm"] is None else HtmConfig.from_dict(settings["htm"])
        memories = MemoryConfig.from_dict(settings["memory"]) if settings["format"] > 1 else HTM_ONLY
    except (ValueError, KeyError, TypeError) as error:
        raise HydraError(f"This release cannot read {path / SETTINGS} ({error}). Upgrade hydra-jax.") from error

    _, tree, roles = abstract_model(Shape(model, branch, memories))
    shapes = {_name(keys): weight.shape for keys, weight in jax.tree.leaves_with_path(tree)}
    named = tensors.load(path / WEIGHTS)
    try:
        for (name, shape), role in zip(shapes.items(), jax.tree.leaves(roles), strict=True):
            _unpack(named, name, shape, role)
    except (ValueError, KeyError) as error:
        raise HydraError(f"{path / WEIGHTS} is not valid NF12 ({error}). Export the model again.") from error
    if branch is not None:
        shapes[CODES] = (model.vocab_size, branch.pooler.groups)
    tensors.check_shapes(named, shapes, path)
    weights = jax.tree.map_with_path(lambda keys, _: np.asarray(named.pop(_name(keys)), np.float32, order="C"), tree)
    tokenizer = Tokenizer.load(path / TOKENIZER) if has_tokenizer else None
    return StoredModel(model, branch, weights, named.get(CODES), tokenizer, length, memories=memories)


def to_tensors(name: str, weight: NDArray[np.float32], role: Role, matrices: Storage) -> Tensors:
    """The tensors that stand for one weight. A matrix that NF12 would not shrink stays bfloat16."""
    if matrices == "float32" or not role.is_large:
        return {name: weight}
    rounded = weight.astype(BFLOAT16)
    if matrices == "nf12":
        packed = nf12.pack((rounded.T if role is Role.MATRIX else rounded).view(np.uint16))
        if packed.nbytes < rounded.nbytes:
            return dict(zip(_packed_names(name), packed, strict=True))
    return {name: rounded}


def _unpack(named: Tensors, name: str, shape: tuple[int, ...], role: Role) -> None:
    """Puts a weight in the place of its NF12 tensors, if it has any."""
    if (names := _packed_names(name))[0] in named:
        is_kernel = role is Role.MATRIX  # It is [inputs, outputs], and NF12 wants it the other way.
        outputs, inputs = shape[::-1] if is_kernel else shape
        matrix = nf12.unpack(nf12.Packed(*map(named.pop, names)), (outputs, inputs)).view(BFLOAT16)
        named[name] = matrix.T if is_kernel else matrix


def _packed_names(name: str) -> list[str]:
    return [f"{name.removesuffix('.kernel')}.nf12_{field}" for field in nf12.Packed._fields]


def _name(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _check_format(path: Path) -> None:
    """This comes before the checksums, which a newer format may keep in another way."""
    try:
        version = int(json.loads((path / SETTINGS).read_bytes())["format"])
    except (FileNotFoundError, ValueError, KeyError, TypeError, OverflowError):
        return  # The checksums will name the file.
    check_format(path, version, FORMAT)
