"""The pointer: each earlier position of the document votes for the token that followed it.

One softmax spans those positions and a sentinel, whose share goes to the head. A position's key also sees the token
that it votes for, so here a key and its label are kept at that token's position, one later.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hydra_jax.htm import Mixture, TargetTerms
from hydra_jax.htm.readout import NEVER
from hydra_jax.model.layers import Linear
from pallas_kernels.backends import Backend
from pallas_kernels.matmul.plain import precision
from pallas_kernels.pointer import pointer

SIZE = 64
BLOCK = 256


class PointerCache(NamedTuple):
    """The latest keys and labels, oldest first, and the latest query before its norm."""

    keys: Float[Array, "rows window size"]
    labels: Int[Array, "rows window"]
    query: Float[Array, "rows 1 size"]


class Candidates(Mixture):
    """A `Mixture` in which no token has two votes."""

    def merged_votes(self) -> Float[Array, "*tokens votes"]:
        return self.log_votes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pointing:
    """The pointer's operands, from which the loss needs only two numbers per token. The queries' keys are the last."""

    queries: Float[Array, "rows length size"]
    keys: Float[Array, "rows keys size"]
    labels: Int[Array, "rows keys"]
    positions: Int[Array, "rows length"]
    sentinel: Float[Array, "rows length"]
    slope: Float[Array, ""]
    window: int = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})

    def at(self, targets: Int[Array, "rows length"]) -> TargetTerms:
        """Through the fused op, which takes whole rows and no cache."""
        keys, labels = (jnp.roll(x, -1, axis=1) for x in (self.keys, self.labels))
        operands = self.queries, keys, self.slope, labels, targets, self.positions == 0
        log_total, log_match = pointer(*operands, window=self.window, backend=self.backend)
        log_total = jnp.logaddexp(log_total, self.sentinel)
        return TargetTerms(self.sentinel - log_total, log_match - log_total)

    def log_probabilities(self, logits: Float[Array, "rows length vocab"]) -> Float[Array, "rows length vocab"]:
        return self.candidates().log_probabilities(logits)

    def votes(self) -> Mixture:
        """For one query a row: a vote from each key. Merging them, as `candidates` does, compares every pair."""
        distance = jnp.arange(self.keys.shape[1], 0, -1)[None, None]
        visible = distance <= jnp.minimum(self.positions, self.window)[..., None]
        scores = jnp.sum(self.queries.astype(jnp.float32) * self.keys.astype(jnp.float32), axis=-1)[:, None]
        scores = jnp.where(visible, scores + self.slope * jnp.log(distance), NEVER)
        log_total = jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), self.sentinel)
        successors = jnp.where(visible, self.labels[:, None], -1)
        return Mixture(self.sentinel - log_total, scores - log_total[..., None], successors)

    def candidates(self) -> Candidates:
        """Every token that each position can point to, and its probability. One block of queries has scores at once."""
        length, total = self.queries.shape[1], self.keys.shape[1]
        blocks = -(-length // BLOCK)
        size = -(-length // blocks)
        reach, span = jnp.minimum(self.positions, self.window), min(total, self.window + size - 1)

        def one_block(index: Int[Array, " size"]) -> Candidates:
            own = total - length + index
            first = jnp.clip(own[0] - self.window + 1, 0, total - span)
            keys, labels = (jax.lax.dynamic_slice_in_dim(x, first, span, axis=1) for x in (self.keys, self.labels))
            distance = (own[:, None] - (first + jnp.arange(span))[None] + 1)[None]
            visible = (distance >= 1) & (distance <= reach[:, index, None])
            scores = _product("rtc,rsc->rts", self.queries[:, index], keys)
            scores = jnp.where(visible, scores + self.slope * jnp.log(jnp.maximum(distance, 1)), NEVER)
            log_total = jnp.logaddexp(jax.nn.logsumexp(scores, axis=-1), self.sentinel[:, index])
            votes = _sum_by_label(jnp.exp(scores - log_total[..., None]), labels)
            log_votes = jnp.where(votes > 0, jnp.log(jnp.where(votes > 0, votes, 1)), NEVER)
            return Candidates(self.sentinel[:, index] - log_total, log_votes, jnp.where(votes > 0, labels[:, None], -1))

        indices = jnp.minimum(jnp.arange(blocks * size), length - 1).reshape(blocks, size)
        parts = jax.lax.map(one_block, indices)
        return Candidates(*(jax.lax.collapse(part.swapaxes(0, 1), 1, 3)[:, :length] for part in parts))


class Pointer(nnx.Module):
    """Queries and keys have unit size, so that the scores cannot run away."""

    def __init__(self, width: int, window: int, *, backend: Backend = "auto", rngs: nnx.Rngs) -> None:
        self.window, self.backend = window, backend
        self.query = Linear(width, SIZE, rngs=rngs)
        self.key = Linear(width, SIZE, gain=0.1, rngs=rngs)
        self.sentinel = nnx.Param(jnp.zeros(width))
        self.scalars = nnx.Param(jnp.array([8.0, -0.5, 1.0], jnp.float32))
        """The sentinel's bias, the weight of the log of the distance, and the sharpness of the match."""

    def initial_state(self, rows: int, dtype: DTypeLike) -> PointerCache:
        keys, query = (jnp.zeros((rows, count, SIZE), dtype) for count in (self.window, 1))
        return PointerCache(keys, jnp.zeros((rows, self.window), jnp.int32), query)

    @jax.named_scope("pointer")
    def __call__(
        self,
        features: Float[Array, "rows length width"],
        tokens: Int[Array, "rows length"],
        positions: Int[Array, "rows length"],
        cache: PointerCache | None = None,
    ) -> tuple[Pointing | Mixture, PointerCache | None]:
        """Given a cache, it carries on from there and returns the next one."""
        bias, slope, sharpness = self.scalars[...]
        queries, width = self.query(features), features.shape[-1]
        earlier = jnp.concatenate([queries[:, :1] if cache is None else cache.query, queries[:, :-1]], axis=1)
        keys, labels = _unit(earlier + self.key(features), 1.0), tokens
        if cache is not None:
            keys, labels = jnp.concatenate([cache.keys, keys], axis=1), jnp.concatenate([cache.labels, labels], axis=1)
            cache = PointerCache(keys[:, -self.window :], labels[:, -self.window :], queries[:, -1:])
        sentinel = bias + jnp.sum(features.astype(jnp.float32) * self.sentinel[None, None], axis=-1) * width**-0.5
        queries = _unit(queries, sharpness * SIZE**-0.5)
        pointing = Pointing(queries, keys, labels, positions, sentinel, slope, self.window, self.backend)
        if cache is not None and tokens.shape[1] == 1:
            return dataclasses.replace(pointing, keys=cache.keys, labels=cache.labels).votes(), cache
        return pointing if cache is None else pointing.candidates(), cache


def _unit(x: Array, scale: Array | float) -> Array:
    wide = x.astype(jnp.float32)
    return (scale * wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _sum_by_label(shares: Float[Array, "rows queries keys"], labels: Int[Array, "rows keys"]) -> Array:
    """Gives the first key of each label the sum of that label's shares, in a fixed order, and the others zero."""
    same, index = labels[:, :, None] == labels[:, None, :], jnp.arange(labels.shape[1])
    is_first = ~(same & (index[:, None] > index[None])[None]).any(-1)
    sums = _product("rts,rks->rtk", shares, same.astype(shares.dtype))
    return jnp.where(is_first[:, None], sums, 0)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, precision=precision(left), preferred_element_type=jnp.float32)
