"""What the scan takes and returns, and the checks on it."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

NORM_EPSILON = 1e-5
MIN_DECAY_RATE = 1e-4
WIDTH_MULTIPLE = 64


@dataclasses.dataclass(frozen=True)
class ScanLayout:
    """The scan's sizes, which fix where each field lies in the fused in-projection.

    Attributes:
        heads: Number of heads.
        head_size: Channels of x and z per head.
        state_size: Channels of B and C, which all heads share.
        angles: Rotated pairs of B and C. Pair i is channels i and i + angles; later channels do not turn.
    """

    heads: int
    head_size: int = 64
    state_size: int = 128
    angles: int = 32

    def __post_init__(self) -> None:
        for name in ("heads", "head_size", "state_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if not 0 <= 2 * self.angles <= self.state_size:
            raise ValueError(f"angles must be between 0 and half of state_size ({self.state_size}), not {self.angles}")

    @property
    def columns(self) -> dict[str, slice]:
        """The projection's columns for z, x, B, C, dt, A, trap and angle, in that order."""
        inner, state, heads = self.heads * self.head_size, self.state_size, self.heads
        sizes = {"z": inner, "x": inner, "B": state, "C": state, "dt": heads, "A": heads, "trap": heads}
        sizes["angle"] = self.angles
        ends = itertools.accumulate(sizes.values())
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    @property
    def width(self) -> int:
        """A projection width that every backend reads in place. Columns past the last field are ignored."""
        used: int = self.columns["angle"].stop
        return -(-used // WIDTH_MULTIPLE) * WIDTH_MULTIPLE


class ScanWeights(NamedTuple):
    """The mixer's parameters other than its two projections."""

    dt_bias: Float[Array, " heads"]
    D: Float[Array, " heads"]
    B_bias: Float[Array, "heads state"]
    C_bias: Float[Array, "heads state"]
    B_norm: Float[Array, " state"]
    C_norm: Float[Array, " state"]


class ScanState(NamedTuple):
    """All that later tokens need from earlier ones.

    Attributes:
        ssm: The sum of decayed outer products of x and the key.
        angle: The running angle in radians, modulo 2 pi.
        key: The last token's rotated key, for the trapezoid's second term.
        x: The last token's x, likewise.
    """

    ssm: Float[Array, "rows heads head_size state"]
    angle: Float[Array, "rows heads angles"]
    key: Float[Array, "rows heads state"]
    x: Float[Array, "rows heads head_size"]

    @classmethod
    def zeros(cls, rows: int, layout: ScanLayout, dtype: DTypeLike = jnp.float32) -> "ScanState":
        """The state before any token."""
        return cls(*(jnp.zeros(shape, dtype) for shape in _state_shapes(rows, layout)))


def _state_shapes(rows: int, layout: ScanLayout) -> list[tuple[int, ...]]:
    per_head = [(layout.head_size, layout.state_size), (layout.angles,), (layout.state_size,), (layout.head_size,)]
    return [(rows, layout.heads, *shape) for shape in per_head]


def check_operands(
    projection: Float[Array, "rows length width"],
    weights: ScanWeights,
    layout: ScanLayout,
    starts: Bool[Array, "rows length"] | None,
    state: ScanState | None,
) -> None:
    """Raises a ValueError naming the first operand that does not fit the layout."""
    if projection.ndim != 3 or 0 in projection.shape:
        raise ValueError(f"projection must be [rows, length, width] and not empty, but has shape {projection.shape}")
    if not jnp.issubdtype(projection.dtype, jnp.floating):
        raise ValueError(f"projection must be floating point, not {projection.dtype}")
    rows, length, width = projection.shape
    if width < (needed := layout.columns["angle"].stop):
        raise ValueError(f"projection has {width} columns, but {layout} needs {needed}")
    heads, size = layout.heads, layout.state_size
    shapes: list[tuple[int, ...]] = [(heads,), (heads,), (heads, size), (heads, size), (size,), (size,)]
    operands = list(zip((f"weights.{name}" for name in ScanWeights._fields), weights, shapes, strict=True))
    if state is not None:
        names = (f"initial_state.{name}" for name in ScanState._fields)
        operands += zip(names, state, _state_shapes(rows, layout), strict=True)
    if starts is not None:
        if starts.dtype != bool:
            raise ValueError(f"starts must be boolean, true at each document's first token, not {starts.dtype}")
        operands.append(("starts", starts, (rows, length)))
    for name, operand, shape in operands:
        if operand.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, but has {operand.shape}")
