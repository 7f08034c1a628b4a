"""The spatial pooler: it turns any sparse binary input into a fixed number of active columns.

All of its arithmetic is in integers, so every device, backend and order of the inputs gives the same bits.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32, Integer, UInt16

from hydra_jax.base.errors import HydraError
from hydra_jax.config.htm import PoolerConfig
from hydra_jax.htm import storage
from pallas_kernels.backends import Backend
from pallas_kernels.inhibition import inhibit

MAX_PERMANENCE, CONNECTED = 2**16 - 1, 2**15
SCORE_UNIT = 256  # Boosts, thresholds and scores are in 256ths.
SHARE_UNIT = 4096  # Duty cycles and other fractions are in 4096ths, which leaves an int32 room for MAX_BATCH inputs.
MAX_BATCH = 2**19 - 2**10
MAX_THRESHOLD = 2**12 * SCORE_UNIT
DUTY_UPDATES = 4  # A duty is a moving average over about this many updates.
CHUNK = 4096  # Inputs are made dense this many at a time.

type Sdrs = Integer[Array | np.ndarray, "count bits"]
"""Sparse inputs: each lists its bits that are on. Negative entries are padding."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SpatialPooler:
    """An immutable pooler, and a pytree. `learn` returns the next one."""

    config: PoolerConfig = dataclasses.field(metadata={"static": True})
    permanences: UInt16[Array, "columns inputs"]
    """0 for an input outside the column's pool."""
    duties: Int32[Array, " columns"]
    """The duty cycle: the fraction of recent inputs that the column won, in 4096ths."""
    boosts: Int32[Array, " columns"]
    """What a column's overlap is multiplied by, in 256ths."""
    thresholds: Int32[Array, " columns"]
    """What is subtracted from the boosted overlap, in 256ths."""

    @classmethod
    def create(cls, config: PoolerConfig, *, inputs: int, seed: int | Array = 0) -> Self:
        """A pooler for inputs of `inputs` bits. Each column pools a random half, and half of those start connected."""
        columns = config.groups * config.columns
        bits = jax.random.bits(jax.random.key(seed), (columns, inputs), jnp.uint32)
        return cls(
            config,
            permanences=jnp.where(bits >> 31 == 1, jnp.maximum(bits.astype(jnp.uint16), 1), 0),
            duties=jnp.full(columns, _target_duty(config), jnp.int32),
            boosts=jnp.full(columns, SCORE_UNIT, jnp.int32),
            thresholds=jnp.zeros(columns, jnp.int32),
        )

    def __call__(self, sdrs: Sdrs, *, backend: Backend = "auto") -> Int32[Array, "count groups winners"]:
        """The active columns for each input, counted within their group. The pooler does not change."""
        self._check(sdrs)
        winners: Array = self._compete(sdrs, backend)
        return winners

    @functools.partial(jax.jit, static_argnames="backend")
    def _compete(self, sdrs: Array, backend: Backend) -> Array:
        connected = (self.permanences >= CONNECTED).astype(jnp.int8)

        def compete(chunk: Array) -> Any:
            dense = _dense(chunk, connected.shape[1])
            overlaps = jnp.einsum("ni,ci->nc", dense, connected, preferred_element_type=jnp.int32)
            scores = overlaps * self.boosts[None] - self.thresholds[None]
            return inhibit(scores, groups=self.config.groups, k=self.config.winners, backend=backend)

        winners: Array = lax.map(compete, _chunks(sdrs))
        return winners.reshape(-1, *winners.shape[2:])[: len(sdrs)]

    def learn(
        self, sdrs: Sdrs, winners: Integer[Array, "count groups winners"], present: Bool[Array, " count"] | None = None
    ) -> Self:
        """One update from a batch of inputs and the columns that they activated.

        A column moves by the mean of the Hebbian steps of its wins, so the size of the batch does not set the rate.
        `present` leaves some inputs out.
        """
        self._check(sdrs)
        if winners.shape != (len(sdrs), self.config.groups, self.config.winners):
            raise HydraError(f"winners must be what the pooler gave for these {len(sdrs)} inputs, not {winners.shape}")
        if len(sdrs) > MAX_BATCH:
            raise HydraError(f"the pooler learns from at most {MAX_BATCH} inputs at once, not {len(sdrs)}")
        learned: Self = self._adapt(sdrs, winners, jnp.ones(len(sdrs), bool) if present is None else present)
        return learned

    @jax.jit
    def _adapt(self, sdrs: Array, winners: Array, present: Array) -> Self:
        config, (columns, inputs) = self.config, self.permanences.shape
        active = winners.astype(jnp.int32) + config.columns * jnp.arange(config.groups)[None, :, None]
        active = jnp.where(present[:, None], active.reshape(len(sdrs), config.groups * config.winners), -1)

        def count(sums: tuple[Array, Array], chunk: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            won, on = _dense(chunk[0], columns, transposed=True), _dense(chunk[1], inputs, transposed=True)
            coactive = jnp.einsum("cn,in->ci", won, on, preferred_element_type=jnp.int32)
            return (sums[0] + won.sum(1, dtype=jnp.int32), sums[1] + coactive), None

        zeros = jnp.zeros(columns, jnp.int32), jnp.zeros((columns, inputs), jnp.int32)
        (wins, coactive), _ = lax.scan(count, zeros, (_chunks(active), _chunks(sdrs)))

        increment, decrement = (round(rate * MAX_PERMANENCE) for rate in (config.increment, config.decrement))
        change = _divide((increment + decrement) * _fraction(coactive, wins[:, None]), SHARE_UNIT) - decrement
        adapted = jnp.clip(self.permanences.astype(jnp.int32) + change, 1, MAX_PERMANENCE).astype(jnp.uint16)
        permanences = jnp.where((self.permanences > 0) & (wins[:, None] > 0), adapted, self.permanences)

        target, seen = _target_duty(config), present.any()
        rates = _fraction(wins, present.sum())
        duties = jnp.where(seen, self.duties + _divide(rates - self.duties, DUTY_UPDATES), self.duties)
        boosts = np.round(SCORE_UNIT * np.exp(config.boost * (1 - np.arange(SHARE_UNIT + 1) / target))).astype(np.int32)
        rise = _divide(round(config.adaptation * SCORE_UNIT) * (jnp.minimum(rates, 4 * target) - target), target)
        thresholds = jnp.clip(self.thresholds + jnp.where(seen, rise, 0), -MAX_THRESHOLD, MAX_THRESHOLD)
        return type(self)(config, permanences, duties, jnp.asarray(boosts)[duties], thresholds)

    def save(self, path: storage.PathLike) -> None:
        arrays = {name: value for name, value in vars(self).items() if name != "config"}
        storage.write(path, "spatial pooler", dataclasses.asdict(self.config), arrays)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        settings, arrays = storage.read(path, "spatial pooler")
        return cls(PoolerConfig(**settings), **jax.device_put(arrays))

    def _check(self, sdrs: Sdrs) -> None:
        if not hasattr(sdrs, "ndim"):
            raise HydraError(f"inputs must be a NumPy or JAX array, not a {type(sdrs).__name__}")
        if sdrs.ndim != 2 or not jnp.issubdtype(sdrs.dtype, jnp.integer):
            found = f"{sdrs.dtype}{list(sdrs.shape)}"
            raise HydraError(f"inputs must be [count, bits] indices of the bits that are on, not {found}")
        if isinstance(sdrs, jax.core.Tracer):
            return
        inputs, bits = self.permanences.shape[1], np.asarray(sdrs)
        if (highest := int(bits.max(initial=0))) >= inputs:
            raise HydraError(f"bit {highest} is outside this pooler's {inputs} inputs")
        if bits.shape[1] == inputs > 2 and highest == 1 and bits.min() == 0:
            raise HydraError(
                "these inputs are dense 0s and 1s: give the indices of the bits that are on, padded with -1"
            )


def _target_duty(config: PoolerConfig) -> int:
    return max(1, round(SHARE_UNIT * config.winners / config.columns))


def _divide(numerator: Array, denominator: Array | int) -> Array:
    """Rounds to the nearest integer."""
    return (numerator + denominator // 2) // denominator


def _fraction(part: Array, whole: Array) -> Array:
    return _divide(part * SHARE_UNIT, jnp.maximum(whole, 1))


def _chunks(sdrs: Sdrs) -> Int32[Array, "chunks chunk bits"]:
    size = min(CHUNK, max(1, len(sdrs)))
    padded = jnp.pad(sdrs.astype(jnp.int32), ((0, -len(sdrs) % size), (0, 0)), constant_values=-1)
    return padded.reshape(len(padded) // size, size, sdrs.shape[1])


def _dense(sdrs: Array, size: int, *, transposed: bool = False) -> Array:
    """0s and 1s, [count, size] or its transpose: int8 matmuls are fast only along the last axis of both operands."""
    rows = jnp.arange(len(sdrs))[:, None]
    shape, index = ((size, len(sdrs)), (sdrs, rows)) if transposed else ((len(sdrs), size), (rows, sdrs))
    return jnp.zeros(shape, jnp.int8).at[index].set(1, mode="drop", wrap_negative_indices=False)
