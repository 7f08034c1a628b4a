"""A conversation that grows: what `TrainedModel.start_chat` returns."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from hydra_jax.base.errors import HydraError
from hydra_jax.data.chat import (
    Conversation,
    Message,
    Messages,
    conversation_of,
    encode_conversation,
    encode_prompt,
    reply_ends,
)
from hydra_jax.inference import generation
from hydra_jax.inference.context import shared_weights
from hydra_jax.inference.continuation import checked_stops, text_after
from hydra_jax.inference.sampling import Sampler, checked_count
from hydra_jax.model import LanguageModel

if TYPE_CHECKING:
    from hydra_jax.inference.trained_model import TrainedModel


class _History(NamedTuple):
    """Never changed, and its arrays never donated: a turn makes a new one, and keeps it only as its last act."""

    messages: Conversation
    read: int
    """How many of the messages `context` has read."""
    context: generation.Context


class Chat:
    """Messages and the model's state after them. A turn that fails or is left unfinished changes neither."""

    def __init__(self, model: "TrainedModel", messages: Messages = ()) -> None:
        self._model, self._tokenizer = model, model.require_tokenizer()
        self._ends = reply_ends(self._tokenizer)
        earlier = () if messages in ((), []) else conversation_of(messages)
        bos = self._tokenizer.bos_id
        self._history = _History(earlier, 0, generation.prefill(self._module(), [np.array([bos], np.int32)], bos))

    @property
    def messages(self) -> list[dict[str, str]]:
        """The conversation so far, as `TrainedModel.chat` and training take it."""
        return [message._asdict() for message in self._history.messages]

    def reply(self, text: str | None = None, max_tokens: int = 256, temperature: float = 0.0, **options: Any) -> str:
        """Adds a user's message, if one is given, and then adds and returns the reply. The options are `stream`'s."""
        return "".join(self.stream(text, max_tokens, temperature, **options))

    def stream(
        self,
        text: str | None = None,
        max_tokens: int = 256,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop: Sequence[str] = (),
    ) -> Iterator[str]:
        """`reply`, in pieces of whole characters. The other arguments are those of `TrainedModel.generate`."""
        if not isinstance(text, str | None):
            raise HydraError(f"text must be one string, not of type {type(text).__name__}. model.chat takes messages.")
        sampler = Sampler.checked(self._tokenizer.vocab_size, temperature, top_k, top_p, seed)
        asked = () if text is None else conversation_of([Message("user", text)])
        if not (messages := self._history.messages + asked) or messages[-1].role == "assistant":
            raise HydraError("There is nothing to reply to. End the conversation with a user's message.")
        return self._turn(asked, checked_count(max_tokens), sampler, checked_stops(stop))

    def _turn(self, asked: Conversation, count: int, sampler: Sampler, stop: list[str]) -> Iterator[str]:
        """The last reply is read only now, as text: the sampled ids need not be those that training gave for it."""
        tokenizer, bos, module = self._tokenizer, self._tokenizer.bos_id, self._module()
        earlier, read, context = self._history
        messages = earlier + asked
        context = generation.extended(module, context, encode_conversation(tokenizer, messages[read:])[0].tolist(), bos)
        opening, pieces = encode_prompt(tokenizer, ()), []
        for piece in text_after(module, tokenizer, context, opening, count, sampler, stop, self._ends, streaming=True):
            pieces.append(piece)
            yield piece
        reply = Message("assistant", "".join(pieces))
        self._history = _History((*messages, reply), len(messages), jax.block_until_ready(context))

    def _module(self) -> LanguageModel:
        self._held = shared_weights(self._model)
        return self._held.narrow
