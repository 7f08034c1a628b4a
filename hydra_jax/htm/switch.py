"""The one place that asks whether a run has the HTM. Without it, its states, recalls and regions are all None."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jaxtyping import Array

from hydra_jax.config import Config, HtmConfig
from hydra_jax.data import Corpus, TokenBatch, Tokenizer
from hydra_jax.htm import branch, lookahead
from hydra_jax.htm.branch import Codes, HtmState, Recall
from hydra_jax.htm.retina import Retina, retina_for
from pallas_kernels.backends import Backend, Choice
from pallas_kernels.temporal_memory import Regions


@dataclasses.dataclass(frozen=True)
class Htm:
    """The branch's functions, with their settings."""

    config: HtmConfig
    vocab_size: int
    backend: Backend

    def backends(self, *, training: bool) -> dict[str, Choice]:
        """Each op's backend. Outside training the pooler is frozen, so only the temporal memory runs."""
        if training:
            return branch.backends(self.config, self.backend)
        return {"temporal memory": branch.recall_backend(self.config, self.backend)}

    def make_retina(self, corpus: Corpus, tokenizer: Tokenizer) -> Retina:
        return retina_for(corpus, tokenizer, self.config.retina, vocab_size=self.vocab_size)

    def initial_state(self, fingerprints: Any, seed: int) -> HtmState:
        state: HtmState = branch.initial_state(self.config, fingerprints, seed, backend=self.backend)
        return state

    def state_shapes(self) -> HtmState:
        return branch.state_shapes(self.config, self.vocab_size)

    def recall_shapes(self, rows: int, length: int) -> Recall:
        votes = rows, length, self.config.voters * self.config.cells
        shapes: Any = map(jax.ShapeDtypeStruct, [votes, votes, (rows, length)], ["int32", "uint8", "float32"])
        return Recall._make(shapes)

    def steps_ahead(self, rows: int) -> int:
        return self.config.steps_ahead(rows)

    def with_recall(
        self, batches: Iterable[TokenBatch], state: Any, fingerprints: Any, step: int
    ) -> Iterator[tuple[TokenBatch, Recall, HtmState, dict[str, Array]]]:
        """`lookahead.with_recall`, and the metrics of the pooler that made each recall."""
        usage = branch.column_usage(self.config, state.codes)
        recalls = lookahead.with_recall(batches, self.config, state, fingerprints, step=step, backend=self.backend)
        for done, (batch, recalled, state) in enumerate(recalls, step + 1):
            yield batch, recalled, state, {"column_usage": usage}
            if done % self.config.period == 0:
                usage = branch.column_usage(self.config, state.codes)

    def initial_regions(self, rows: int) -> Regions:
        return branch.empty_regions(self.config, rows)

    def recall(self, codes: Any, tokens: Array, starts: Array | None, regions: Regions | None) -> tuple[Recall, Any]:
        """Given regions, it carries on from them and returns the next ones. With None, each row starts empty."""
        if regions is None:
            return branch.recall(self.config, codes, tokens, starts, backend=self.backend), None
        return branch.recall_from(self.config, codes, regions, tokens, starts, backend=self.backend)


@dataclasses.dataclass(frozen=True)
class NoHtm:
    """`Htm` for a model without the branch."""

    def _nothing(self, *_: object) -> None:
        return None

    make_retina = initial_state = state_shapes = recall_shapes = initial_regions = _nothing

    def backends(self, *, training: bool) -> dict[str, Choice]:
        return {}

    def steps_ahead(self, rows: int) -> int:
        return 1

    def with_recall(
        self, batches: Iterable[TokenBatch], *_: object
    ) -> Iterator[tuple[TokenBatch, None, None, dict[str, Array]]]:
        return ((batch, None, None, {}) for batch in batches)

    def recall(self, *_: object) -> tuple[None, None]:
        return None, None


def switch(config: HtmConfig | None, vocab_size: int, backend: Backend = "auto") -> Htm | NoHtm:
    return NoHtm() if config is None else Htm(config, vocab_size, backend)


def htm_of(config: Config) -> Htm | NoHtm:
    return switch(config.branch, config.model.vocab_size, config.kernel_backend)


def codes_of(state: HtmState | None) -> Codes | None:
    return state and state.codes
