"""The language model and its one forward pass: an embedding, pre-norm blocks, a head and the memory's readout."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hydra_jax import htm
from hydra_jax.config import HtmConfig, ModelConfig, Precision, Remat, without_cudnn
from hydra_jax.data import TokenBatch
from hydra_jax.htm.branch import Codes
from hydra_jax.htm.switch import switch
from hydra_jax.model import loss
from hydra_jax.model.attend import ModelBackend
from hydra_jax.model.attention import Cache
from hydra_jax.model.block import Block, rowwise_backend
from hydra_jax.model.embedding import embed
from hydra_jax.model.layers import RMSNorm
from hydra_jax.model.loss import LossFn
from hydra_jax.model.roles import Role, weight
from pallas_kernels.mamba3 import ScanState
from pallas_kernels.temporal_memory import Regions

HEAD_STD = 0.02  # At 0.001, learning stalls with a vocabulary of 65,536.

type Weights = dict[str, Any]
"""A model's parameters as nested dicts of arrays, keyed by attribute name and layer number."""

type States = tuple[ScanState | Cache, ...]
"""What each layer keeps of earlier tokens."""


class State(NamedTuple):
    """All that the model keeps of earlier tokens. Every array has a fixed size, and rows as its first axis."""

    layers: States
    regions: Regions | None


class Output(NamedTuple):
    """What the model makes of each input. `logits`, `token_losses` and `loss` take the first two."""

    features: Float[Array, "rows length width"]
    mixture: htm.Mixture | None
    recalled: htm.Recall | None
    state: State | None

    @property
    def metrics(self) -> dict[str, Float[Array, "rows length"]]:
        """What training logs the means of, beside the loss."""
        if self.mixture is None or self.recalled is None:
            return {}
        return {"gate": self.mixture.gate, "anomaly": self.recalled.anomaly}


class LanguageModel(nnx.Module):
    """A language model with float32 weights, which computes in `dtype`.

    In every method, `starts` marks the first token of each packed document. Nothing earlier reaches that token.
    Without a `branch`, every recall, region and mixture is None.
    """

    codes: Codes | None = None
    """The frozen pooler, which `assemble` attaches. Training recalls ahead of the model, and needs none here."""

    def __init__(
        self,
        config: ModelConfig,
        branch: HtmConfig | None = None,
        *,
        dtype: Precision = "float32",
        backend: ModelBackend = "auto",
        remat: Remat = "none",
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.branch = branch
        self.dtype = dtype
        self.backend = without_cudnn(backend)
        self.htm = switch(branch, config.vocab_size, self.backend)
        shape = (config.vocab_size, config.width)
        std, role = (HEAD_STD, Role.HEAD) if config.tie_embeddings else (1.0, Role.EMBEDDING)
        self.embedding = weight(std * jax.random.normal(rngs.params(), shape, jnp.float32), role)
        self.blocks = nnx.List([Block(config, kind, backend, remat, rngs) for kind in config.mixers])
        self.final_norm = RMSNorm(config.width)
        if not config.tie_embeddings:
            self.head = weight(HEAD_STD * jax.random.normal(rngs.params(), shape, jnp.float32), Role.HEAD)
        if branch is not None:
            self.readout = htm.Readout(config.width)

    def forward(self, batch: TokenBatch, state: State | None = None, recalled: htm.Recall | None = None) -> Output:
        """The forward pass, for training, validation, scoring, tracing and generation.

        Args:
            batch: A negative input is padding: the memory skips it, and a start after it hides it from the layers.
            state: What to carry on from. With None, each row starts afresh, and the output has no state.
            recalled: The HTM's recall for this batch, if it was computed ahead.
        """
        layers, regions = state or (None, None)
        if recalled is None:
            recalled, regions = self.htm.recall(self.codes, batch.inputs, batch.starts, regions)
        features, layers = self.features(jnp.maximum(batch.inputs, 0), batch.starts, layers)
        return Output(features, self.mixture(features, recalled), recalled, state and State(layers, regions))

    def initial_state(self, rows: int) -> State:
        """The state before any token."""
        return State(self.initial_states(rows), self.initial_regions(rows))

    def __call__(
        self, tokens: Int[Array, "rows length"], starts: Bool[Array, "rows length"] | None = None
    ) -> Float[Array, "rows length vocab"]:
        """The float32 logits of the token after each position."""
        output = self.forward(prompt(tokens, starts))
        return self.logits(output.features, output.mixture)

    def features(
        self, tokens: Int[Array, "rows length"], starts: Bool[Array, "rows length"] | None, states: States | None = None
    ) -> tuple[Float[Array, "rows length width"], States]:
        """What the head reads. Given states, it carries on from them and returns the next ones; else none."""
        x = embed(self.embedding[...], tokens, self.dtype)
        following = []
        for layer, block in enumerate(self.blocks):
            x, state = block(x, starts, None if states is None else states[layer])
            if state is not None:
                following.append(state)
        return self.final_norm(x), tuple(following)

    def step(
        self, tokens: Int[Array, " rows"], starts: Bool[Array, " rows"], states: States
    ) -> tuple[Float[Array, "rows width"], States]:
        """`features` for one token per row. In a loop's carry, the states are updated in place."""
        features, states = self.features(tokens[:, None], starts[:, None], states)
        return features[:, 0], states

    def initial_states(self, rows: int) -> States:
        """The layers' part of `initial_state`."""
        return tuple(block.mixer.initial_state(rows, self.dtype) for block in self.blocks)

    def initial_regions(self, rows: int) -> Regions | None:
        """The HTM's part of `initial_state`."""
        return self.htm.initial_regions(rows)

    def recall(self, tokens: Int[Array, "rows length"], starts: Bool[Array, "rows length"] | None) -> htm.Recall | None:
        """The HTM's votes at each position, each row starting with an empty memory."""
        return self.htm.recall(self.codes, tokens, starts, None)[0]

    def recall_from(
        self, tokens: Int[Array, "rows length"], starts: Bool[Array, "rows length"], regions: Regions | None
    ) -> tuple[htm.Recall | None, Regions | None]:
        """`recall`, carrying on from the regions that an earlier call returned, or from `initial_regions`."""
        return self.htm.recall(self.codes, tokens, starts, regions)

    def mixture(self, features: Float[Array, "*tokens width"], recalled: htm.Recall | None) -> htm.Mixture | None:
        """How the gate splits each position's probability between the head and the votes."""
        return None if recalled is None else self.readout(features, recalled)

    def logits(
        self, features: Float[Array, "*tokens width"], mixture: htm.Mixture | None
    ) -> Float[Array, "*tokens vocab"]:
        """The float32 logits, whose softmax is the model's whole distribution."""
        backbone = loss.logits(self._head(), features).astype(jnp.float32)
        return backbone if mixture is None else mixture.log_probabilities(backbone)

    def token_losses(
        self,
        features: Float[Array, "*tokens width"],
        mixture: htm.Mixture | None,
        targets: Int[Array, "*tokens"],
        *,
        chunk: int,
    ) -> Float[Array, "*tokens"]:
        """Each target's cross-entropy in nats, holding the logits of at most `chunk` tokens at once."""
        flat = _flatten(features, mixture, targets)
        return loss.token_losses(self._loss_fn(), self._head(), *flat, chunk=chunk).reshape(targets.shape)

    def loss(
        self,
        features: Float[Array, "*tokens width"],
        mixture: htm.Mixture | None,
        targets: Int[Array, "*tokens"],
        shares: Float[Array, "*tokens"],
        *,
        chunk: int,
    ) -> Float[Array, ""]:
        """The sum of `shares * token_losses(...)`. Its gradient needs no second pass over the logits."""
        flat = _flatten(features, mixture, targets)
        return loss.total_loss(self._loss_fn(), self._head(), *flat, shares.reshape(-1), chunk=chunk)

    def _loss_fn(self) -> LossFn:
        return functools.partial(loss.mixed_cross_entropy, backend=rowwise_backend(self.backend))

    def _head(self) -> Array:
        head: Array = (self.embedding if self.config.tie_embeddings else self.head)[...]
        return head.astype(self.dtype)


def _flatten(features: Array, mixture: htm.Mixture | None, targets: Array) -> tuple[Any, Array]:
    """The inputs and labels of `loss.mixed_cross_entropy`."""
    memory = None if mixture is None else jax.tree.map(jnp.ravel, mixture.at(targets))
    return (features.reshape(targets.size, -1), memory), targets.reshape(-1)


def prompt(inputs: Int[Array, "rows length"], starts: Bool[Array, "rows length"] | None) -> TokenBatch:
    """A batch to read, with no target that counts."""
    return TokenBatch(jnp.pad(inputs, ((0, 0), (0, 1))), starts, jnp.zeros(inputs.shape))
