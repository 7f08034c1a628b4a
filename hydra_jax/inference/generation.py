"""Sampling: one pass over the prompts, then a loop of one-token steps, all in one program on the device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int
from numpy.typing import NDArray

from hydra_jax.compilation import REPEATABLE
from hydra_jax.model import LanguageModel
from hydra_jax.model.language_model import States
from pallas_kernels.temporal_memory import Regions

MIN_PREFILL = 64

type _Carry = tuple[Array, Array, States, Regions | None]


def generate(
    model: LanguageModel,
    prompts: Sequence[NDArray[np.int32]],
    bos: int,
    vocab: int,
    count: int,
    temperature: float,
    seed: int,
) -> list[list[int]]:
    """`count` new ids after each prompt, all below `vocab`."""
    # Prompts are padded on the left to a power of two, so few lengths compile. A start flag hides the padding.
    prefill = max(map(len, prompts)) - 1
    length = 1 + (max(MIN_PREFILL, 1 << (prefill - 1).bit_length()) if prefill else 0)
    tokens = np.stack([np.pad(prompt, (length - len(prompt), 0)) for prompt in prompts])
    starts = (tokens == bos) | (np.arange(length) == np.array([[length - len(prompt)] for prompt in prompts]))
    new: list[list[int]] = _sample(model, tokens, starts, bos, vocab, float(temperature), seed, count=count).tolist()
    return new


@jax.jit(static_argnames="count", compiler_options=REPEATABLE)
def _sample(
    model: LanguageModel,
    tokens: Int[Array, "rows length"],
    starts: Bool[Array, "rows length"],
    bos: int,
    vocab: int,
    temperature: float,
    seed: int,
    count: int,
) -> Int[Array, "rows count"]:
    states, regions = model.initial_states(len(tokens)), model.initial_regions(len(tokens))
    if tokens.shape[1] > 1:
        _, states = model.features(tokens[:, :-1], starts[:, :-1], states)
        _, regions = model.recall_from(tokens[:, :-1], starts[:, :-1], regions)

    def step(carry: _Carry, index: Array) -> tuple[_Carry, Array]:
        token, start, states, regions = carry
        features, states = model.features(token, start, states)
        recalled, regions = model.recall_from(token, start, regions)
        logits = model.logits(features, model.mixture(features, recalled))
        logits = jnp.where(jnp.arange(logits.shape[-1]) < vocab, logits, -jnp.inf)
        # The Gumbel-max rule, scaled so that a temperature of zero is greedy.
        noise = jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), index), logits.shape)
        token = jnp.argmax(logits + temperature * noise, axis=-1)
        return (token, token == bos, states, regions), token[:, 0]

    _, new = jax.lax.scan(step, (tokens[:, -1:], starts[:, -1:], states, regions), jnp.arange(count))
    return new.T
