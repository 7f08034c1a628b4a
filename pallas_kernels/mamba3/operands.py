"""What the scan takes and returns, and the checks on it."""

import dataclasses
import itertools
import numbers
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

NORM_EPSILON = 1e-5
MIN_DECAY_RATE = 1e-4
WIDTH_MULTIPLE = 64

Decay = Literal["heavy_tail", "softplus"]
type Projection = Float[Array, "rows length width"]
type ScanOutput = Float[Array, "rows length inner"]
type Starts = Bool[Array, "rows length"]
type TokenProjection = Float[Array, "rows width"]
type TokenStarts = Bool[Array, " rows"]
type Ssm = Float[Array, "rows heads head_size state"]


@dataclasses.dataclass(frozen=True)
class ScanLayout:
    """The scan's sizes and options, which fix where each field lies in the fused in-projection.

    Attributes:
        head_size: Channels of x and z per head.
        state_size: Channels of one B or C.
        angles: Rotated pairs of B and C. Pair i is channels i and i + angles; later channels do not turn.
        groups: Sets of B and C. Each is shared by `heads / groups` heads in a row.
        rank: Keys and queries per head and token. 1 is SISO, and more is MIMO.
        decay: The decay rate for a raw value a. `heavy_tail` is 1 + a from zero up, and 1 / (1 - a) below.
        output_norm: Whether each head's output is RMS-normalised before the gate.
    """

    heads: int
    head_size: int = 64
    state_size: int = 128
    angles: int = 32
    groups: int = 1
    rank: int = 1
    decay: Decay = "heavy_tail"
    output_norm: bool = False

    def __post_init__(self) -> None:
        for name in ("heads", "head_size", "state_size", "angles", "groups", "rank"):
            if not isinstance(size := getattr(self, name), numbers.Integral):
                raise ValueError(f"{name} must be an integer, not {size!r}")
            if int(size) < 1 and name != "angles":
                raise ValueError(f"{name} must be at least 1, not {size}")
        if not 0 <= 2 * self.angles <= self.state_size:
            raise ValueError(f"angles must be between 0 and half of state_size ({self.state_size}), not {self.angles}")
        if self.heads % self.groups:
            raise ValueError(f"groups must divide heads ({self.heads}), and {self.groups} does not")
        if self.decay not in get_args(Decay):
            raise ValueError(f"decay must be {' or '.join(get_args(Decay))}, not {self.decay!r}")

    @property
    def columns(self) -> dict[str, slice]:
        """The projection's columns for z, x, B, C, dt, A, trap and angle, in that order.

        B and C are each [rank, groups, state_size], flattened.
        """
        inner, vectors, heads = self.heads * self.head_size, self.rank * self.groups * self.state_size, self.heads
        sizes = {"z": inner, "x": inner, "B": vectors, "C": vectors, "dt": heads, "A": heads, "trap": heads}
        sizes["angle"] = self.angles
        ends = itertools.accumulate(sizes.values())
        return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}

    @property
    def width(self) -> int:
        """A projection width that every backend reads in place. Columns past the last field are ignored."""
        used: int = self.columns["angle"].stop
        return -(-used // WIDTH_MULTIPLE) * WIDTH_MULTIPLE

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each field of `ScanWeights` that this layout uses. The others must be None."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("dt_bias", "D"), (self.heads,))
        shapes |= dict.fromkeys(("B_bias", "C_bias"), _key_shape(self))
        shapes |= dict.fromkeys(("B_norm", "C_norm"), (self.state_size,))
        if self.rank > 1:
            shapes |= dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (self.heads, self.rank, self.head_size))
        if self.output_norm:
            shapes["out_norm"] = (self.heads * self.head_size,)
        return shapes


class ScanWeights(NamedTuple):
    """The mixer's parameters other than its two projections. `ScanLayout.weight_shapes` says which a layout takes.

    Only MIMO has the rank axis. `mimo_x` and `mimo_z` scale x and z for each rank, and `mimo_o` weighs its output.
    """

    dt_bias: Float[Array, " heads"]
    D: Float[Array, " heads"]
    B_bias: Float[Array, "heads *rank state"]
    C_bias: Float[Array, "heads *rank state"]
    B_norm: Float[Array, " state"]
    C_norm: Float[Array, " state"]
    mimo_x: Float[Array, "heads rank head_size"] | None = None
    mimo_z: Float[Array, "heads rank head_size"] | None = None
    mimo_o: Float[Array, "heads rank head_size"] | None = None
    out_norm: Float[Array, " inner"] | None = None


class ScanState(NamedTuple):
    """All that later tokens need from earlier ones. The last two are for the trapezoid's second term."""

    ssm: Float[Array, "rows heads head_size state"]  # The sum of decayed outer products of x and the key.
    angle: Float[Array, "rows heads angles"]  # The running angle in radians, modulo 2 pi.
    key: Float[Array, "rows heads *rank state"]  # The last token's rotated key. MIMO has one per rank.
    x: Float[Array, "rows heads head_size"]  # The last token's x, before `mimo_x` scales it.

    @classmethod
    def zeros(cls, rows: int, layout: ScanLayout, dtype: DTypeLike = jnp.float32) -> "ScanState":
        """The state before any token."""
        return cls(*(jnp.zeros(shape, dtype) for shape in _state_shapes(rows, layout)))


def _key_shape(layout: ScanLayout) -> tuple[int, ...]:
    return (layout.heads, layout.rank, layout.state_size) if layout.rank > 1 else (layout.heads, layout.state_size)


def _state_shapes(rows: int, layout: ScanLayout) -> list[tuple[int, ...]]:
    x = (rows, layout.heads, layout.head_size)
    return [(*x, layout.state_size), (rows, layout.heads, layout.angles), (rows, *_key_shape(layout)), x]


def check_types(projection: object, weights: object, starts: object, state: object) -> None:
    """Raises a ValueError naming the first operand that is of the wrong kind. The last two may be None."""
    for name, operand in (("projection", projection), *([] if starts is None else [("starts", starts)])):
        if not hasattr(operand, "shape"):
            raise ValueError(f"{name} must be an array, not of type {type(operand).__name__}")
    if not isinstance(weights, ScanWeights):
        raise ValueError(f"weights must be a ScanWeights, not of type {type(weights).__name__}")
    if not isinstance(state, ScanState | None):
        raise ValueError(f"the state must be a ScanState, not of type {type(state).__name__}")


def check_operands(
    projection: Projection, weights: ScanWeights, layout: ScanLayout, starts: Starts | None, state: ScanState | None
) -> None:
    """Raises a ValueError naming the first operand that does not fit the layout."""
    check_types(projection, weights, starts, state)
    if projection.ndim != 3 or 0 in projection.shape:
        raise ValueError(f"projection must be [rows, length, width] and not empty, but has shape {projection.shape}")
    if not jnp.issubdtype(projection.dtype, jnp.floating):
        raise ValueError(f"projection must be floating point, not {projection.dtype}")
    rows, length, width = projection.shape
    if width < (needed := layout.columns["angle"].stop):
        raise ValueError(f"projection has {width} columns, but {layout} needs {needed}")
    shapes = layout.weight_shapes
    for name, weight in weights._asdict().items():
        if weight is None and name in shapes:
            raise ValueError(f"weights.{name} is missing: {layout} needs one of shape {shapes[name]}")
        if weight is not None and name not in shapes:
            raise ValueError(f"weights.{name} must be None, since {layout} does not use it")
    operands = [(f"weights.{name}", getattr(weights, name), shape) for name, shape in shapes.items()]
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
