"""NF12: bfloat16 matrices in 12 bits a value, without loss. docs/formats.md gives the layout.

A value is a sign, a `top` (the exponent without its last bit) and a low byte. Weights occupy few exponents, so a top is
stored in three bits, as its distance from one `base` per matrix. A group of eight values in which that fails goes to
a side table, the escapes.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int16, UInt8, UInt16

TILE = (16, 64)
_WINDOW = 8
_TOPS = 128
_BASES = _TOPS - _WINDOW + 1
_STRIP_VALUES = 1 << 18  # Strips of this size keep the temporaries in the processor's cache.


class Packed(NamedTuple):
    """A matrix in NF12. In a file, each field is the tensor `<module>.nf12_<field>`."""

    packed: UInt8[np.ndarray, "outputs 3*inputs/2"]
    escapes: Int16[np.ndarray, "groups 8"]
    exp_base: UInt8[np.ndarray, "1"]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)


def pack(bits: UInt16[np.ndarray, "outputs inputs"]) -> Packed:
    """Encodes a matrix of bfloat16 bit patterns, first filling it up to whole tiles."""
    if any(missing := [-size % tile for size, tile in zip(bits.shape, TILE, strict=True)]):
        # Zeros would lie outside the window. The matrix's own values lie inside it.
        bits = np.pad(bits, [(0, count) for count in missing], mode="wrap")
    rows, columns = bits.shape
    strips = _strips(rows, columns)
    groups = [_to_groups(bits[strip]) for strip in strips]
    base = int(np.argmax(sum(map(_kept_at_each_base, groups))))

    packed = np.empty((rows, 3 * columns // 2), np.uint8)
    escapes, count = [], 0
    for strip, values in zip(strips, groups, strict=True):
        headers, lows, aside = _encode(values, base)
        escapes.append(values[aside])
        headers[aside], lows[aside] = 0, np.arange(count, count + len(aside))
        count += len(aside)
        for place, part in zip(_places(packed[strip]), (headers, lows), strict=True):
            place[...] = part.reshape(place.shape)
    return Packed(packed, np.concatenate(escapes).view(np.int16), np.array([base], np.uint8))


def unpack(matrix: Packed, shape: tuple[int, int]) -> UInt16[np.ndarray, "outputs inputs"]:
    """The bit patterns that `pack` was given, which had this shape."""
    rows, columns = (size + -size % tile for size, tile in zip(shape, TILE, strict=True))
    if matrix.packed.shape != (rows, 3 * columns // 2):
        raise ValueError(f"NF12 data of shape {matrix.packed.shape} does not hold a matrix of shape {shape}")
    bits = np.empty((rows, columns), np.uint16)
    for strip in _strips(rows, columns):
        headers, lows = (place.flatten() for place in _places(matrix.packed[strip]))
        values = _decode(headers, lows, matrix.exp_base.item())
        aside = np.flatnonzero(headers == 0)
        if (lows[aside] >= len(matrix.escapes)).any():
            raise ValueError(f"NF12 data points beyond its {len(matrix.escapes)} escapes")
        values[aside] = matrix.escapes.view(np.uint16)[lows[aside]]
        pairs = _pairs(bits[strip])
        pairs[...] = values.view(np.uint32).reshape(pairs.shape)
    return bits[: shape[0], : shape[1]]


def _strips(rows: int, columns: int) -> list[slice]:
    height = TILE[0] * max(1, _STRIP_VALUES // (TILE[0] * columns))
    return [slice(start, start + height) for start in range(0, rows, height)]


def _pairs(bits: np.ndarray) -> np.ndarray:
    """A view of the pairs of adjacent values, in the order of their groups."""
    # Axes: tile row, row / 8, row % 8, quarter of a tile, column / 8, column % 8 / 2.
    return bits.view(np.uint32).reshape(-1, 2, 8, bits.shape[1] // 16, 2, 4).transpose(0, 3, 2, 5, 4, 1)


def _to_groups(bits: np.ndarray) -> UInt16[np.ndarray, "groups 8"]:
    pairs = _pairs(np.ascontiguousarray(bits))
    groups = np.empty(pairs.shape, np.uint32)
    for index in np.ndindex(2, 2):  # One copy of the whole would take these two short axes as its inner loop.
        groups[..., *index] = pairs[..., *index]
    return groups.view(np.uint16).reshape(-1, 8)


def _places(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of each group's four header bytes and of its eight low bytes, each as one integer, in group order."""
    thirds = packed.reshape(-1, 3, 32, 16)
    return thirds[:, 0].view("<u4").swapaxes(-1, -2), thirds[:, 1:].view("<u8").swapaxes(-1, -2)


def _kept_at_each_base(groups: UInt16[np.ndarray, "groups 8"]) -> np.ndarray:
    highs = np.ascontiguousarray((groups >> 8).astype(np.uint8).T)
    tops = highs & 127
    least = tops.min(axis=0)
    spans = np.minimum(tops.max(axis=0) - least, _WINDOW)
    counts = np.bincount(least.astype(np.uint16) * (_WINDOW + 1) + spans, minlength=_TOPS * (_WINDOW + 1))
    up_to = counts.reshape(_TOPS, -1).cumsum(axis=1)  # Groups by their least top, and by a bound on their span.
    within: np.ndarray = np.sum([up_to[code : code + _BASES, _WINDOW - 1 - code] for code in range(_WINDOW)], axis=0)
    # Eight positive values at the base itself would have a header of zero, which marks an escape.
    within -= np.bincount(least[highs.max(axis=0) == least], minlength=_TOPS)[:_BASES]
    return within


def _encode(groups: UInt16[np.ndarray, "groups 8"], base: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's header and low bytes, and the numbers of the groups to set aside."""
    highs = (groups >> 8).astype(np.uint8)
    codes = (highs & 127) - np.uint8(base)  # A top below the base wraps round, to beyond the window.
    pairs = ((highs & 128) | (codes & 7)).view("<u2")
    headers = ((pairs & 0x87) | (pairs >> 9 & 0x40) | (pairs >> 5 & 0x38)).astype(np.uint8).view("<u4").ravel()
    outside = (codes >= _WINDOW).view(np.uint64).ravel() != 0
    return headers, groups.astype(np.uint8).view("<u8").ravel(), np.flatnonzero(outside | (headers == 0))


def _decode(headers: np.ndarray, lows: np.ndarray, base: int) -> UInt16[np.ndarray, "groups 8"]:
    pairs = headers.view(np.uint8).astype(np.uint16)
    highs = ((pairs & 0x87) | (pairs & 0x40) << 9 | (pairs & 0x38) << 5).view(np.uint8) + np.uint8(base)
    values: np.ndarray = highs.astype(np.uint16) << 8 | lows.view(np.uint8)
    return values.reshape(-1, 8)
