"""One document that grows: what `TrainedModel.context` returns."""

import os
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from hydra_jax.base.errors import HydraError
from hydra_jax.base.paths import expand
from hydra_jax.htm.long_term import capacity_of
from hydra_jax.inference import generation
from hydra_jax.inference.continuation import checked_stops, text_after
from hydra_jax.inference.sampling import Sampler, checked_count
from hydra_jax.inference.settling import settle
from hydra_jax.model import LanguageModel
from hydra_jax.model.abstract import weights_of
from hydra_jax.model.roles import narrowed
from hydra_jax.storage import sealed_file

if TYPE_CHECKING:
    from hydra_jax.inference.trained_model import TrainedModel


CELLS = "state.document.cells"


class _Document(NamedTuple):
    """Never changed, and its arrays never donated: a call makes a new one, and keeps it only as its last act."""

    settled: generation.Context
    tail: str
    """The text after the settled tokens, which is tokenized again with what follows it."""


class Context:
    """A document and the model's state after it. A call that fails or is interrupted leaves both as they were."""

    def __init__(self, model: "TrainedModel", path: str | os.PathLike[str] | None = None) -> None:
        self._model, self._tokenizer = model, model.require_tokenizer()
        bos = self._tokenizer.bos_id
        empty = generation.prefill(self._weights().narrow, [np.array([bos], np.int32)], bos)
        self._document = _Document(empty, "") if path is None else self._open(expand(path), empty)

    def read(self, text: str) -> None:
        """Adds text to the document."""
        self._document = self._after(self._document, _one_string(text, "text"))

    def generate(
        self,
        prompt: str = "",
        max_tokens: int = 32,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop: Sequence[str] = (),
    ) -> str:
        """Adds the prompt, and then adds and returns what `TrainedModel.generate` gives for the whole document."""
        tokenizer, stop, count = self._tokenizer, checked_stops(stop), checked_count(max_tokens)
        sampler = Sampler.checked(tokenizer.vocab_size, temperature, top_k, top_p, seed)
        document, module = self._after(self._document, _one_string(prompt, "prompt")), self._weights().narrow
        tail = tokenizer.encode(document.tail)
        text = "".join(text_after(module, tokenizer, document.settled, tail, count, sampler, stop))
        # The sampled ids may run past the text, and need not be those that the tokenizer gives for it.
        self._document = self._after(document, text)
        return text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, for `model.context(path)`. The text can be recovered from it."""
        settled, tail = self._document
        tensors = _named(jax.device_get(settled))
        tensors |= sealed_file.pack(CELLS, tensors[CELLS]) if CELLS in tensors else {}
        sealed_file.CONTEXT.write(expand(path), {"model": self._fingerprint(), "tail": tail}, tensors)

    def _after(self, document: _Document, text: str) -> _Document:
        ids, tail = settle(self._tokenizer, document.tail + text)
        if not ids:
            return document._replace(tail=tail)
        settled = generation.extended(self._weights().narrow, document.settled, ids, self._tokenizer.bos_id)
        return _Document(jax.block_until_ready(settled), tail)  # So that a device's failure is this call's.

    def _open(self, path: Path, empty: generation.Context) -> _Document:
        header, tensors = sealed_file.CONTEXT.read(path)
        wanted, stored = _named(empty), header["model"]
        other = [part for part, own in self._fingerprint().items() if stored[part] != own]
        if other == ["dtype"]:
            raise HydraError(f"The context {path} was saved in {stored['dtype']}. Load the model with that dtype.")
        if not other and CELLS in tensors:
            tensors = sealed_file.unpack(CELLS, tensors)
            if (capacity := capacity_of(tensors[CELLS])) != capacity_of(wanted[CELLS]):
                raise HydraError(f"The context {path} has another size. Load the model with capacity={capacity}.")
        if other or _layout(tensors) != _layout(wanted):
            parts = " and ".join(other or ["state"])
            raise HydraError(
                f"The context {path} was saved by another model: it differs in its {parts}. "
                "Open it with that model, or read the text again with this one."
            )
        settled = jax.tree.unflatten(jax.tree.structure(empty), [tensors[name] for name in wanted])
        return _Document(jax.device_put(settled), header["tail"])

    def _fingerprint(self) -> dict[str, str]:
        weights = self._weights()
        return {"weights": weights.digest, "tokenizer": self._tokenizer.digest, "dtype": weights.module.dtype}

    def _weights(self) -> "_Weights":
        self._held = shared_weights(self._model)
        return self._held


class _Weights:
    """What takes a pass over all of a module's weights, and so is not repeated at every turn."""

    def __init__(self, module: LanguageModel) -> None:
        self.module, self.narrow = module, narrowed(module, module.dtype)
        self._leaves = jax.tree.leaves(module)

    def are_of(self, module: LanguageModel) -> bool:
        return module is self.module and [*map(id, jax.tree.leaves(module))] == [*map(id, self._leaves)]

    @cached_property
    def digest(self) -> str:
        arrays = {"weights": weights_of(self.module), "codes": self.module.codes}
        return sealed_file.digest(_named(arrays))


_SHARED: "weakref.WeakValueDictionary[TrainedModel, _Weights]" = weakref.WeakValueDictionary()
"""A model's contexts and chats share one copy, which goes when the last of them does."""


def shared_weights(model: "TrainedModel") -> _Weights:
    """Those of the model's module as it is now. Hold on to them, or the next call makes them again."""
    weights = _SHARED.get(model)
    if weights is None or not weights.are_of(model.module):
        weights = _SHARED[model] = _Weights(model.module)
    return weights


def _named(tree: object) -> dict[str, Any]:
    """The arrays by their paths, in the tree's order. None is no array."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def _layout(arrays: dict[str, Any]) -> dict[str, object]:
    return {name: (x.shape, x.dtype) for name, x in arrays.items()}


def _one_string(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise HydraError(f"{name} must be one string, not of type {type(text).__name__}.")
    return text
