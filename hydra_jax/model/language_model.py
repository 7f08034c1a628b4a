"""The language model: an embedding, pre-norm blocks and an output head."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from hydra_jax.config import ModelConfig, Precision
from hydra_jax.model import loss
from hydra_jax.model.embedding import embed
from hydra_jax.model.layers import GatedMLP, RMSNorm
from hydra_jax.model.mixer import Mamba3
from pallas_kernels.backends import Backend
from pallas_kernels.mamba3 import ScanLayout, ScanState

HEAD_STD = 0.02  # At 0.001, learning stalls with a vocabulary of 65,536.

type Weights = dict[str, Any]
"""A model's parameters as nested dicts of arrays, keyed by attribute name and layer number."""

type States = tuple[ScanState, ...]
"""One recurrent state per layer."""


def scan_layout(config: ModelConfig) -> ScanLayout:
    """The sizes of each mixer's scan."""
    return ScanLayout(
        heads=config.expand * config.width // config.head_size,
        head_size=config.head_size,
        state_size=config.state_size,
        angles=int(config.state_size * config.rope_fraction) // 2,
    )


class Block(nnx.Module):
    """A mixer and a gated MLP, each added to the residual stream."""

    def __init__(self, config: ModelConfig, backend: Backend, rngs: nnx.Rngs) -> None:
        gain = 1 / math.sqrt(2 * config.layers)
        self.mixer_norm = RMSNorm(config.width)
        self.mixer = Mamba3(config.width, scan_layout(config), backend=backend, output_gain=gain, rngs=rngs)
        self.mlp_norm = RMSNorm(config.width)
        self.mlp = GatedMLP(config.width, config.mlp_width, output_gain=gain, rngs=rngs)

    # Under jit all layers share one trace and one lowering. A lax.scan over layers would copy every saved activation.
    @jax.jit
    def __call__(self, x: Array, starts: Array | None, state: ScanState | None) -> tuple[Array, ScanState | None]:
        mixed, state = self.mixer(self.mixer_norm(x), starts, state)
        x += mixed
        return x + self.mlp(self.mlp_norm(x)), state


class LanguageModel(nnx.Module):
    """A Mamba-3 language model with float32 weights, which computes in `dtype`.

    In every method, `starts` marks the first token of each packed document. Nothing earlier reaches that token.
    """

    def __init__(
        self, config: ModelConfig, *, dtype: Precision = "float32", backend: Backend = "auto", rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.dtype = dtype
        shape = (config.vocab_size, config.width)
        embedding_std = HEAD_STD if config.tie_embeddings else 1.0
        self.embedding = nnx.Param(embedding_std * jax.random.normal(rngs.params(), shape, jnp.float32))
        self.blocks = nnx.List([Block(config, backend, rngs) for _ in range(config.layers)])
        self.final_norm = RMSNorm(config.width)
        if not config.tie_embeddings:
            self.head = nnx.Param(HEAD_STD * jax.random.normal(rngs.params(), shape, jnp.float32))

    def __call__(
        self, tokens: Int[Array, "rows length"], starts: Bool[Array, "rows length"] | None = None
    ) -> Float[Array, "rows length vocab"]:
        """The float32 logits of the token after each position."""
        return self.logits(self.features(tokens, starts)[0])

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

    def initial_states(self, rows: int) -> States:
        """The states before any token."""
        return tuple(ScanState.zeros(rows, block.mixer.layout) for block in self.blocks)

    def logits(self, features: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        """The float32 logits for `features`."""
        return loss.logits(self._head(), features).astype(jnp.float32)

    def token_losses(
        self, features: Float[Array, "*tokens width"], targets: Int[Array, "*tokens"], *, chunk: int
    ) -> Float[Array, "*tokens"]:
        """Each target's cross-entropy in nats, holding the logits of at most `chunk` tokens at once."""
        flat = features.reshape(targets.size, -1), targets.reshape(-1)
        return loss.token_losses(loss.cross_entropy, self._head(), *flat, chunk=chunk).reshape(targets.shape)

    def loss(
        self,
        features: Float[Array, "*tokens width"],
        targets: Int[Array, "*tokens"],
        shares: Float[Array, "*tokens"],
        *,
        chunk: int,
    ) -> Float[Array, ""]:
        """The sum of `shares * token_losses(...)`. Its gradient needs no second pass over the logits."""
        flat = features.reshape(targets.size, -1), targets.reshape(-1), shares.reshape(-1)
        return loss.total_loss(loss.cross_entropy, self._head(), *flat, chunk=chunk)

    def _head(self) -> Array:
        head: Array = (self.embedding if self.config.tie_embeddings else self.head)[...]
        return head.astype(self.dtype)


def weights_of(model: LanguageModel) -> Weights:
    """The model's parameters as plain nested dicts."""
    return nnx.to_pure_dict(nnx.state(model))


def outline(
    config: ModelConfig, *, dtype: Precision = "float32", backend: Backend = "auto"
) -> tuple[nnx.GraphDef[LanguageModel], Weights]:
    """A model's structure and the shapes of its weights, with nothing allocated. `nnx.merge` adds real weights."""
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: LanguageModel(config, dtype=dtype, backend=backend, rngs=nnx.Rngs(0)))
    )
    return graph, nnx.to_pure_dict(shapes)
