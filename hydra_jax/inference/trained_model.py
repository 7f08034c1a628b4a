"""A model together with its tokenizer: what `hydra_jax.load` returns."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import SupportsFloat, SupportsIndex

import jax
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike, NDArray

from hydra_jax.compilation import REPEATABLE
from hydra_jax.data import Tokenizer
from hydra_jax.errors import HydraError
from hydra_jax.inference import evaluation, generation
from hydra_jax.model import LanguageModel


class TrainedModel:
    """Scores and continues text. Wherever `tokenizer.bos_id` occurs, a new document starts with no context.

    Attributes:
        module: The Flax NNX model.
        tokenizer: The model's tokenizer. An import may have none: it then takes only ids, and none starts a document.
        length: The length of the rows that the model was trained on.
    """

    def __init__(self, module: LanguageModel, tokenizer: Tokenizer | None, length: int) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.length = length

    def logits(self, tokens: ArrayLike) -> Float[Array, "rows length vocab"]:
        """The float32 logits of the token after each position of `tokens`, which is [rows, length]."""
        ids = self._ids(tokens, "tokens", ["rows", "length"])
        logits: Array = _logits(self.module, ids, ids == self._bos)
        return logits

    def evaluate(self, documents: Iterable[str], batch: int = 8) -> evaluation.Evaluation:
        """Scores every byte of the documents once, in `batch` rows of the training length at a time."""
        tokenizer = self.require_tokenizer()
        return evaluation.evaluate(self.module, tokenizer, _strings(documents, "documents"), batch, self.length)

    def generate(
        self, prompts: Sequence[str], max_tokens: int = 32, temperature: float = 0.0, *, seed: int = 0
    ) -> list[str]:
        """Continues each prompt as the start of a document, for `max_tokens` or until the model starts another."""
        tokenizer = self.require_tokenizer()
        bos = tokenizer.bos_id
        ids = [[bos, *tokenizer.encode(prompt)] for prompt in _strings(prompts, "prompts")]
        rows = self._generate(ids, max_tokens, temperature, seed, tokenizer.vocab_size)
        return [tokenizer.decode(itertools.takewhile(lambda token: token != bos, row)) for row in rows]

    def generate_tokens(
        self, prompts: Sequence[Sequence[int]], max_tokens: int = 32, temperature: float = 0.0, *, seed: int = 0
    ) -> list[list[int]]:
        """Exactly `max_tokens` new ids after each prompt. No BOS is added, and a temperature of zero is greedy."""
        return self._generate(prompts, max_tokens, temperature, seed, self.module.config.vocab_size)

    def require_tokenizer(self) -> Tokenizer:
        """The tokenizer, or an error that says how to attach one."""
        if self.tokenizer is None:
            raise HydraError(
                "This model has no tokenizer, so it takes only ids. Attach one with --tokenizer on the command line, "
                "or tokenizer= in hydra_jax.load."
            )
        return self.tokenizer

    @property
    def _bos(self) -> int:
        return -1 if self.tokenizer is None else self.tokenizer.bos_id

    def _generate(
        self, prompts: Sequence[Sequence[int]], max_tokens: int, temperature: float, seed: int, vocab: int
    ) -> list[list[int]]:
        if not isinstance(max_tokens, SupportsIndex) or max_tokens < 0:
            raise HydraError(f"max_tokens must be an integer, zero or more, not {max_tokens!r}.")
        if not isinstance(temperature, SupportsFloat) or not 0 <= temperature < math.inf:
            raise HydraError(f"temperature must be a number, zero or more, not {temperature!r}.")
        if not isinstance(seed, SupportsIndex) or not 0 <= seed < 2**31:
            raise HydraError(f"seed must be an integer between 0 and {2**31 - 1}, not {seed!r}.")
        ids = [self._ids(prompt, "Each prompt", ["length"]) for prompt in prompts]
        if not ids or not max_tokens:
            return [[] for _ in ids]
        return generation.generate(self.module, ids, self._bos, vocab, max_tokens, temperature, seed)

    def _ids(self, tokens: ArrayLike, name: str, axes: list[str]) -> NDArray[np.int32]:
        """Checks ids on the host, since a device would silently clamp one that is out of range."""
        expected = f"{name} must be integer ids of shape [{', '.join(axes)}], and not empty"
        try:
            ids = np.asarray(tokens)
        except ValueError:
            raise HydraError(f"{expected}, but the rows differ in length. Pad them on the right.") from None
        if ids.ndim != len(axes) or not ids.size or ids.dtype.kind not in "iu":
            raise HydraError(f"{expected}, but got {ids.dtype} of shape {list(ids.shape)}.")
        vocab = self.module.config.vocab_size
        if (outside := ids[(ids < 0) | (ids >= vocab)]).size:
            raise HydraError(f"Token id {outside[0]} is outside the vocabulary: ids run from 0 to {vocab - 1}.")
        return ids.astype(np.int32)


def _strings(texts: Iterable[str], name: str) -> Iterator[str]:
    if isinstance(texts, str):
        raise HydraError(f"{name} must be a list of strings. Put the one string in a list.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise HydraError(f"{name} must be a list of strings, but item {index} is of type {type(text).__name__}.")
        yield text


_logits = jax.jit(LanguageModel.__call__, compiler_options=REPEATABLE)
