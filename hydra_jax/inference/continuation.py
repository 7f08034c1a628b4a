"""Turning new ids into text as they arrive."""

import codecs
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hydra_jax.base.errors import HydraError
from hydra_jax.data import Tokenizer
from hydra_jax.data.text import strings
from hydra_jax.inference import generation
from hydra_jax.inference.sampling import Sampler
from hydra_jax.model import LanguageModel


def checked_stops(stop: Sequence[str]) -> list[str]:
    if "" in (stops := list(strings(stop, "stop"))):
        raise HydraError("A stop string must not be empty, or it would end every text at once. Leave it out.")
    return stops


def continuations(
    blocks: Iterable[NDArray[np.int32]], rows: int, tokenizer: Tokenizer, stop: Sequence[str], ends: Sequence[int] = ()
) -> Iterator[list[str]]:
    """Each row's next piece of text, for each block of ids. It takes no more blocks once every row has ended.

    A row ends with its document, at a stop string, or at one of the ids in `ends`.
    """
    texts = [_Continuation(tokenizer, stop, (tokenizer.bos_id, tokenizer.eos_id, *ends)) for _ in range(rows)]
    for block in blocks:
        yield [text.extend(ids) for text, ids in zip(texts, block.tolist(), strict=True)]
        if all(text.ended for text in texts):
            return
    yield [text.extend([], last=True) for text in texts]


def text_after(
    model: LanguageModel,
    tokenizer: Tokenizer,
    context: generation.Context,
    ids: Sequence[int],
    count: int,
    sampler: Sampler,
    stop: Sequence[str],
    ends: Sequence[int] = (),
    *,
    streaming: bool = False,
) -> Iterator[str]:
    """The text that follows a context of one row and then `ids`, in pieces. The context stays as it is."""
    bos = tokenizer.bos_id
    blocks = generation.decode(
        model,
        generation.extended(model, context, ids, bos),
        count,
        sampler._replace(rows=np.zeros(1, np.int32)),  # As for one prompt, whose program it then shares.
        bos=bos,
        ends=(bos, tokenizer.eos_id, *ends),
        block=generation.WATCHED_BLOCK if streaming or stop else generation.MAX_BLOCK,
    )
    return (piece for (piece,) in continuations(blocks, 1, tokenizer, stop, ends) if piece)


class _Continuation:
    """One row's text, up to an id that ends it or a stop string. How the ids are split does not change it."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], ends: Sequence[int]) -> None:
        self.ended = False  # Whether later ids add nothing.
        self._tokenizer = tokenizer
        self._stop, self._ends = stop, ends
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""

    def extend(self, ids: list[int], *, last: bool = False) -> str:
        """The new text that is final. An incomplete character, or a prefix of a stop string, waits for more ids."""
        if self.ended:
            return ""
        for end in self._ends:
            if end in ids:
                ids, last = ids[: ids.index(end)], True
        text = self._pending + self._decoder.decode(self._tokenizer.decode_bytes(ids), final=last)
        matches = [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]
        if matches or last:
            self.ended = True
            return text[: min(matches)[1]] if matches else text
        prefixes = (size for stop in self._stop for size in range(len(stop)) if text.endswith(stop[:size]))
        final = len(text) - max(prefixes, default=0)
        self._pending = text[final:]
        return text[:final]
