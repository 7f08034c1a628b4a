"""Chooses between the attention op and cuDNN's flash kernel. Operands stay [rows, length, heads, size]."""

from typing import cast, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from hydra_jax import config
from pallas_kernels import attention, backends
from pallas_kernels.attention import xla
from pallas_kernels.backends import Backend, Choice, UnsupportedError

BLOCK, attend_xla, weigh = xla.BLOCK, xla.attend, xla.weigh

type Heads = Float[Array, "rows length heads size"]
type ModelBackend = config.Backend


def choose_backend(backend: ModelBackend, head_size: int, dtype: DTypeLike) -> Choice:
    """The backend that attention runs on the default device for a pass with no cache, with the reason."""
    if backend not in (names := get_args(config.Backend)):
        raise ValueError(f"unknown backend {backend!r}: choose from {', '.join(names)}")
    if backend != "cudnn":
        # Naming the scan's kernels never refused a model for its attention, so stored runs may rely on that.
        choice = attention.choose_backend(size=head_size, dtype=dtype, backend="xla" if backend == "xla" else "auto")
        if choice.name == "xla" != backend and not _cudnn_obstacle(head_size, dtype):
            return Choice("xla", f"{choice.reason}; cudnn does not repeat bit for bit, so it runs only when named")
        return choice
    if obstacle := _cudnn_obstacle(head_size, dtype):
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
