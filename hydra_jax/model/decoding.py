"""One token's way through a block, and through the head.

With few rows, a launch takes longer than its work. So `matvec` does each projection with the steps around it, and calls
the next matrix into the cache. It reads transposed copies, which `prepared` makes once for many tokens.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from hydra_jax.model.layers import Linear
from hydra_jax.model.mixer import Mamba3
from hydra_jax.model.roles import narrowed
from pallas_kernels.mamba3 import ScanWeights
from pallas_kernels.mamba3_step import mamba3_step
from pallas_kernels.matvec import choose_backend, matvec

if TYPE_CHECKING:
    from hydra_jax.model.block import Block
    from hydra_jax.model.language_model import LanguageModel

MAX_SIZE = 2**25  # Of layers x width x width. In a larger model launches matter less, and the copies more.

type Pair = tuple[Float[Array, "wide width"], Float[Array, "width hidden"]]


class Matrices(NamedTuple):
    """A block's matrices as [outputs, inputs]. A layer with none runs as it does for many rows."""

    mixer: Pair | None = None
    mlp: Pair | None = None
    following: Array | None = None
    """The first that the next block reads."""


def uses_matvec(model: "LanguageModel", rows: int) -> bool:
    """Whether this many rows of this model take the kernel, for each matrix whose shape allows."""
    width = model.config.width
    return model.config.layers * width**2 <= MAX_SIZE and _fits(model, rows, width, width)


def prepared(model: "LanguageModel", rows: int) -> "LanguageModel":
    """The model with its matrices narrowed and transposed, if `uses_matvec`. Call it under `jit`, before the loop."""
    if not uses_matvec(model, rows):
        return model

    def pair(first: Linear, second: Linear) -> Pair | None:
        fits = all(_fits(model, rows, *layer.kernel.shape) for layer in (first, second))
        return (first.kernel[...].T, second.kernel[...].T) if fits else None

    ready, following = narrowed(model, model.dtype), None
    # A token reads only a few rows of these.
    ready.tables = model.tables
    if not model.config.tie_embeddings:
        ready.embedding = model.embedding
    for block in reversed(ready.blocks):
        mixer = pair(block.mixer.in_proj, block.mixer.out_proj) if isinstance(block.mixer, Mamba3) else None
        mlp = pair(block.mlp.up, block.mlp.down) if hasattr(block, "mlp") else None
        block.transposed = nnx.data(Matrices(mixer, mlp, following))  # type: ignore[attr-defined]
        following = mixer[0] if mixer else None
    return ready


def step(
    block: "Block", x: Float[Array, "rows width"], starts: Bool[Array, " rows"], state: Any
) -> tuple[Float[Array, "rows width"], Any]:
    matrices, mixer = getattr(block, "transposed", Matrices()), block.mixer
    if matrices.mixer and isinstance(mixer, Mamba3):
        in_proj, out_proj = matrices.mixer
        projection = matvec(x, in_proj, scale=block.mixer_norm.scale[...], upcoming=out_proj)
        weights = ScanWeights(**{name: getattr(mixer, name)[...] for name in mixer.layout.weight_shapes})
        y, state = mamba3_step(projection, weights, mixer.layout, state, starts=starts, backend=mixer.backend)
        x = matvec(y, out_proj, residual=x, upcoming=matrices.mlp[0] if matrices.mlp else matrices.following)
    else:
        mixed, state = mixer.step(block.mixer_norm(x), starts, state)
        x += mixed
    if matrices.mlp:
        up, down = matrices.mlp
        hidden = matvec(x, up, scale=block.mlp_norm.scale[...], gated=True, upcoming=down)
        x = matvec(hidden, down, residual=x, upcoming=matrices.following)
    elif hasattr(block, "mlp"):
        x, normed = block.mlp_norm.branch(x, block.backend)
        x += block.mlp(normed)
    return x, state


def logits(model: "LanguageModel", features: Float[Array, "rows 1 width"]) -> Float[Array, "rows 1 vocab"]:
    """The backbone's logits. The kernel is no faster than cuBLAS here, but the pointer's can run beside it."""
    head = (model.embedding if model.config.tie_embeddings else model.head)[...]
    if uses_matvec(model, len(features)) and _fits(model, len(features), *head.shape[::-1]):
        return matvec(features[:, 0], head)[:, None].astype(jnp.float32)
    return model.logits(features, None)


def _fits(model: "LanguageModel", rows: int, inputs: int, outputs: int) -> bool:
    """Naming the scan's kernels should not refuse a model or a batch that only this one cannot take."""
    backend = choose_backend("auto", rows=rows, inputs=inputs, outputs=outputs, dtype=model.dtype)
    return model.backend != "xla" and backend.name != "xla"
