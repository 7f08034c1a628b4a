"""What the kernels accept, and how every layout is fitted to their tiles.

No tile is over 64 x 64, so the kernels need the same registers and shared memory however large the layout. A wider head
becomes several that share their terms, and the state's channels are padded to whole blocks. Only small arrays are
rearranged for that, and JAX differentiates it.
"""

import jax.numpy as jnp
from jax.experimental.pallas import cdiv
from jax.typing import DTypeLike
from jaxtyping import Array

from ...common import triton_launch
from .. import chunks
from ..gate import finish, is_plain, kernel_terms
from ..operands import Projection, ScanLayout, ScanOutput, ScanWeights, Ssm, Starts
from ..tables import CHUNK, make_tables
from ..terms import Terms, rotate
from .sizes import BLOCK, MAX_HEAD_TILE, MIN_HEAD_TILE, PAIRS, Sizes


def obstacle(layout: ScanLayout, dtype: DTypeLike) -> str | None:
    """What stops this backend from reading such a projection on the default device, or None."""
    if missing := triton_launch.triton_obstacle():
        return missing
    if layout.rank > 1:
        return f"has no MIMO kernels, so it needs rank 1, not {layout.rank}"
    if jnp.dtype(dtype) != jnp.bfloat16:
        return f"needs the projection in bfloat16, not {jnp.dtype(dtype)}"
    if layout.head_size % (parts := cdiv(layout.head_size, MAX_HEAD_TILE)):
        return f"cuts a head of {layout.head_size} channels into {parts} equal parts, so {parts} must divide head_size"
    return None


def attend(
    projection: Projection, terms: Terms, weights: ScanWeights, starts: Starts, ssm: Ssm | None, layout: ScanLayout
) -> tuple[ScanOutput, Ssm]:
    """Evaluates the sum in `terms`. Both states are turned so that the angle is zero where they stand."""
    from .derivative import scan

    rows, length, width = projection.shape
    parts = cdiv(layout.head_size, MAX_HEAD_TILE)
    head_size = layout.head_size // parts
    sizes = Sizes(
        rows=rows,
        length=length,
        width=width,
        chunks=cdiv(length, CHUNK),
        heads=layout.heads * parts,
        head_size=head_size,
        head_tile=max(MIN_HEAD_TILE, 1 << (head_size - 1).bit_length()),
        blocks=cdiv(layout.state_size, BLOCK),
        turning=max(1, cdiv(layout.angles, PAIRS)),  # No operand may be empty.
        groups=layout.groups,
        gates=is_plain(layout),
    )
    per_head = ("dt", "log_decay", "log_weight", "skip")
    fitted = kernel_terms(terms, layout)
    fitted = fitted._replace(
        vectors=_to_blocks(terms.vectors, layout),
        biases=jnp.repeat(_to_blocks(terms.biases, layout), parts, axis=0),
        speed=_pad(terms.speed, sizes.turning * PAIRS),
        **{name: jnp.repeat(getattr(fitted, name), parts, axis=2) for name in per_head},
    )
    if ssm is None:
        ssm = jnp.zeros((rows, layout.heads, layout.head_size, layout.state_size), jnp.float32)
    initial = _pad(_to_blocks(ssm, layout).reshape(rows, sizes.heads, head_size, -1), sizes.head_tile, axis=2)
    documents = chunks.document_numbers(starts, CHUNK)
    y, final, turns = scan(sizes, projection, make_tables(fitted, documents), documents, initial)
    if not sizes.gates:
        y = finish(y[:, None, None], projection, terms, weights, layout)
    final = _from_blocks(final[:, :, :head_size], layout).reshape(ssm.shape)
    return y, rotate(final, -turns[:, ::parts, None, : layout.angles])


def _pad(array: Array, size: int, axis: int = -1) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, padding)


def _to_blocks(channels: Array, layout: ScanLayout) -> Array:
    """Puts the two channels of each rotated pair side by side, and fills the last block with zeros."""
    real, imaginary, still = jnp.split(channels, [layout.angles, 2 * layout.angles], axis=-1)
    pairs = jnp.stack([real, imaginary], axis=-1).reshape(*channels.shape[:-1], 2 * layout.angles)
    return _pad(jnp.concatenate([pairs, still], axis=-1), cdiv(layout.state_size, BLOCK) * BLOCK)


def _from_blocks(channels: Array, layout: ScanLayout) -> Array:
    pairs, still, _ = jnp.split(channels, [2 * layout.angles, layout.state_size], axis=-1)
    return jnp.concatenate([pairs[..., 0::2], pairs[..., 1::2], still], axis=-1)
