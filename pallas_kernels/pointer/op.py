"""The pointer's public function, its choice of backend, and the derivative that all backends share."""

import functools
import importlib
import math
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.backends import Backend, Choice, choose, hopper_obstacle
from pallas_kernels.common import sight
from pallas_kernels.common.triton_launch import triton_obstacle
from pallas_kernels.pointer import xla
from pallas_kernels.pointer.reference import EMPTY
from pallas_kernels.pointer.tiles import TILE, Operands


def choose_backend(*, size: int, dtype: DTypeLike, backend: Backend = "auto") -> Choice:
    """The backend that `pointer` runs for queries and keys of this size and dtype, and why."""

    def obstacle(*sizes: int) -> str | None:
        if jnp.dtype(dtype) != jnp.bfloat16:
            return f"needs queries and keys in bfloat16, not {jnp.dtype(dtype)}"
        return None if size in sizes else f"needs queries and keys of a size in {sizes}, not {size}"

    pallas, triton = hopper_obstacle() or obstacle(64, 128), triton_obstacle() or obstacle(16, 32, 64, 128)
    obstacles: dict[Backend, str | None] = {"pallas": pallas, "triton": triton, "xla": None}
    return choose("the pointer", backend, obstacles)


@jax.named_scope("pointer")
def pointer(
    queries: Float[Array, "rows length size"],
    keys: Float[Array, "rows length size"],
    slope: Float[Array, ""] | float,
    labels: Int[Array, "rows length"],
    targets: Int[Array, "rows length"],
    starts: Bool[Array, "rows length"] | None = None,
    *,
    window: int,
    backend: Backend = "auto",
) -> tuple[Float[Array, "rows length"], Float[Array, "rows length"]]:
    """Each position's logsumexp of its scores, and that of the scores whose label is its target, in float32.

    Position t scores each s of its document with `0 < t - s <= window`, as `queries[t] . keys[s] + slope * log(t - s)`.
    A logsumexp of no scores is `EMPTY`, and passes no gradient. Scores and sums are float32. The kernels round the
    scores' gradients to bfloat16. Every backend has reverse-mode first derivatives only.

    Args:
        queries: In bfloat16 or float32, and already scaled.
        keys: Of the same shape and dtype.
        slope: The weight of the distance's logarithm.
        labels: What each position votes for.
        targets: What each position should predict.
        starts: True at the first token of each packed document.
        window: How far back a position sees.
        backend: A named backend runs or raises `UnsupportedError`. `choose_backend` tells what `auto` picks.
    """
    _check(queries, keys, slope, labels, targets, starts, window)
    rows, length, size = queries.shape
    name = choose_backend(size=size, dtype=queries.dtype, backend=backend).name
    if not rows * length:
        return jnp.zeros((rows, length), jnp.float32), jnp.zeros((rows, length), jnp.float32)
    tile = xla.tile_size(length) if name == "xla" else TILE

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, 0), (0, -length % tile), *[(0, 0)] * (array.ndim - 2)])
        return padded.reshape(rows, -1, tile, *array.shape[2:])

    reach = split(sight.reaches(starts, (rows, length), window))
    first = sight.first_seen(reach)
    last = sight.last_seeing(first)
    tokens = jnp.stack([split(labels), split(targets), reach], axis=2, dtype=jnp.int32)
    operands = Operands(split(queries), split(keys), jnp.asarray(slope, jnp.float32).reshape(1), tokens, first, last)

    logs = _miss_and_hit(name, operands)
    log_miss, log_hit = (logs[:, :, kind].reshape(rows, -1)[:, :length] for kind in range(2))
    return jnp.logaddexp(log_miss, log_hit), log_hit


def _check(
    queries: Array, keys: Array, slope: Array | float, labels: Array, targets: Array, starts: Array | None, window: int
) -> None:
    def refuse(name: str, expected: str, array: Array) -> ValueError:
        return ValueError(f"{name} must be {expected}, not {array.dtype}{list(array.shape)}")

    if queries.ndim != 3 or queries.dtype not in (jnp.bfloat16, jnp.float32):
        raise refuse("queries", "bfloat16 or float32 [rows, length, size]", queries)
    if (keys.shape, keys.dtype) != (queries.shape, queries.dtype):
        raise refuse("keys", f"{queries.dtype}{list(queries.shape)} like the queries", keys)
    for name, array, kind in (("labels", labels, "int"), ("targets", targets, "int"), ("starts", starts, "bool")):
        if array is not None and (array.shape != queries.shape[:2] or kind not in array.dtype.name):
            raise refuse(name, f"{kind}{list(queries.shape[:2])}", array)
    if jnp.ndim(slope):
        raise ValueError(f"slope must be a scalar, but has shape {jnp.shape(slope)}")
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}")


def _module(backend: Backend) -> ModuleType:
    """Imported on first use, since Triton is optional."""
    return importlib.import_module(f"pallas_kernels.pointer.{backend}")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _miss_and_hit(backend: Backend, operands: Operands) -> Float[Array, "rows tiles 2 tile"]:
    """Each query's natural logsumexp of its misses, and that of its hits."""
    return _forward(backend, operands)[0]


def _forward(backend: Backend, operands: Operands) -> tuple[Array, tuple[Operands, Array]]:
    logs = _module(backend).forward(operands)
    return jnp.where(logs == EMPTY, EMPTY, logs * math.log(2)), (operands, logs)


def _backward(backend: Backend, saved: tuple[Operands, Array], d_logs: Array) -> tuple[Operands]:
    operands, logs = saved
    softmax = jnp.concatenate([logs, jnp.where(logs == EMPTY, 0.0, d_logs)], axis=2)
    d_queries, d_keys, d_slopes = _module(backend).backward(operands, softmax)
    d_slope = math.log(2) * d_slopes.sum().reshape(1)
    return (Operands(d_queries, d_keys, d_slope, None, None, None),)  # type: ignore[arg-type]


_miss_and_hit.defvjp(_forward, _backward)
