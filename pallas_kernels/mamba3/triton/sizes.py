"""The sizes that the kernels are compiled for."""

import dataclasses

BLOCK = 64  # State channels to a tile. Pair i of a block is its channels 2i and 2i + 1, which one thread holds.
PAIRS = BLOCK // 2
MIN_HEAD_TILE, MAX_HEAD_TILE = 16, 64


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Every kernel takes this as its one constant.

    Attributes:
        rows: Of the projection.
        length: Of the projection.
        width: Of the projection.
        chunks: In a row.
        heads: A head too wide for one tile counts as several.
        head_size: Channels of x in each of those.
        head_tile: `head_size`, rounded up to a size that a tile can have.
        blocks: Blocks of state channels.
        turning: How many of the blocks, from the first, hold rotated pairs.
        groups: Sets of B and C.
        gates: Whether the kernels multiply by silu(z). If not, they give z a gradient of zero.
    """

    rows: int
    length: int
    width: int
    chunks: int
    heads: int
    head_size: int
    head_tile: int
    blocks: int
    turning: int
    groups: int
    gates: bool
