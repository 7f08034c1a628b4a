"""The sizes that the kernels are compiled for."""

import dataclasses

BLOCK = 64  # State channels to a tile. Pair i of a block is its channels 2i and 2i + 1, which one thread holds.
PAIRS = BLOCK // 2
MIN_HEAD_TILE, MAX_HEAD_TILE = 16, 64


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Every kernel takes this as its one constant. The first three are the projection's shape."""

    rows: int
    length: int
    width: int
    chunks: int  # In a row.
    heads: int  # A head too wide for one tile counts as several.
    head_size: int  # Channels of x in each of those.
    head_tile: int  # `head_size`, rounded up to a size that a tile can have.
    blocks: int  # Of state channels.
    turning: int  # How many of the blocks, from the first, hold rotated pairs.
    groups: int  # Sets of B and C.
    gates: bool  # Whether the kernels multiply by silu(z). If not, they give z a gradient of zero.
