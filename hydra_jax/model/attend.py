"""Causal softmax attention, on cuDNN's flash kernel or in plain JAX. Operands stay [rows, length, heads, size]."""

from typing import cast, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from hydra_jax import config
from pallas_kernels import backends
from pallas_kernels.backends import Backend, Choice, UnsupportedError
from pallas_kernels.common.reshaping import reshape
from pallas_kernels.matmul.plain import precision

BLOCK = 256

type Heads = Float[Array, "rows length heads size"]
type ModelBackend = config.Backend


def choose_backend(backend: ModelBackend, head_size: int, dtype: DTypeLike) -> Choice:
    """The backend that attention runs on the default device for a pass with no cache, with the reason."""
    if backend not in (names := get_args(config.Backend)):
        raise ValueError(f"unknown backend {backend!r}: choose from {', '.join(names)}")
    if backend == "xla":
        return Choice("xla", "asked for by name")
    obstacle = _cudnn_obstacle(head_size, dtype)
    if backend != "cudnn":
        return Choice("xla", f"cudnn {obstacle or 'does not repeat bit for bit, so it runs only when named'}")
    if obstacle:
        raise UnsupportedError(f"the cudnn backend of attention {obstacle}; use backend auto or xla")
    return Choice(cast(Backend, backend), "asked for by name")


def _cudnn_obstacle(head_size: int, dtype: DTypeLike) -> str | None:
    if (backends.compute_capability() or (0, 0)) < (8, 0):
        return "needs an NVIDIA GPU from Ampere on"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"needs bfloat16, not {jnp.dtype(dtype).name}"
    if head_size % 8 or head_size > 128:
        return f"needs a head size that is a multiple of 8 up to 128, not {head_size}"
    return None


def attend_cudnn(queries: Heads, keys: Heads, values: Heads, reach: Int[Array, "rows length"]) -> Heads:
    """`attend_xla` for as many keys as queries. The mask becomes one bias per row, which all heads share."""
    length = reach.shape[1]
    if length % 2:
        raise UnsupportedError(f"the cudnn backend of attention needs an even length, not {length}; use backend auto")
    index = jnp.arange(length)
    # cuDNN's own causal mask lets it skip the tiles above the diagonal, so the bias only has to hide what is too old.
    recent = index >= (index - reach)[:, None, :, None]
    return jax.nn.dot_product_attention(queries, keys, values, mask=recent, is_causal=True, implementation="cudnn")


def attend_xla(queries: Heads, keys: Heads, values: Heads, reach: Int[Array, "rows length"], window: int) -> Heads:
    """Each query sees its own key and the `reach` keys before that, where `reach` is less than `window`.

    The queries belong to the last keys. Only one block of them has scores at a time, in the backward pass too.
    """
    rows, length = reach.shape
    total = keys.shape[1]
    blocks = -(-length // BLOCK)
    size = -(-length // blocks)
    span = min(total, window + size - 1)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, blocks * size - length)] + [(0, 0)] * (x.ndim - 2))
        return reshape(padded, rows, blocks, size, *x.shape[2:]).swapaxes(0, 1)

    def one_block(block: tuple[Array, Array, Array]) -> Array:
        queries, reach, own = block
        first = jnp.clip(own[0] - window + 1, 0, total - span)
        age = own[:, None] - (first + jnp.arange(span))[None]
        near_keys, near_values = (jax.lax.dynamic_slice_in_dim(x, first, span, axis=1) for x in (keys, values))
        return weigh(queries, near_keys, near_values, (age[None] >= 0) & (age[None] <= reach[..., None]))

    # Padding repeats the last position, so that no query is left without a key.
    own = jnp.minimum(total - length + jnp.arange(blocks * size), total - 1).reshape(blocks, size)
    mixed: Array = jax.lax.map(jax.checkpoint(one_block), (split(queries), split(reach), own))
    return reshape(mixed.swapaxes(0, 1), rows, blocks * size, *queries.shape[2:])[:, :length]


def weigh(queries: Heads, keys: Heads, values: Heads, visible: Bool[Array, "rows queries keys"]) -> Heads:
    """Attention over the visible keys, with the softmax in float32."""
    exact = precision(queries)
    scores = jnp.einsum("rqhc,rkhc->rhqk", queries, keys, precision=exact, preferred_element_type=jnp.float32)
    shares = jax.nn.softmax(jnp.where(visible[:, None], scores * queries.shape[-1] ** -0.5, -jnp.inf))
    return jnp.einsum("rhqk,rkhc->rqhc", shares.astype(values.dtype), values, precision=exact)
