"""A text file's bytes as UTF-8, however it is compressed and encoded."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import BinaryIO, cast

import pyarrow as pa

from .files import DataFile

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_utf8(file: DataFile, stop: Event) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed and in UTF-8. The stream is seekable only if it needed neither."""
    with file.open(stop) as raw:
        stream = cast(io.BufferedReader, raw)
        head = stream.peek(4)[:4]
        if codec := next((codec for magic, codec in _MAGIC.items() if head.startswith(magic)), None):
            unpacked = pa.CompressedInputStream(stream, codec)
            stream = io.BufferedReader(_Pieces(iter(lambda: unpacked.read(1 << 16), b"")))
        elif file.compressed and not any(head):  # A failed download. Plain text under such a name is fine.
            raise OSError("it has no gzip or zstd header")
        if encoding := _wide_encoding(stream.peek(256)[:256]):
            wide = io.TextIOWrapper(stream, encoding, "surrogatepass", newline="")
            stream = io.BufferedReader(_Pieces(iter(lambda: wide.read(1 << 16).encode(errors="surrogatepass"), b"")))
        yield stream


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 by its mark; without one, UTF-16 shows as a zero in nearly every other byte.

    Outside Latin, only its spaces give a zero, and the letters of other alphabets give a control code.
    """
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    for encoding, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        controls = sum(byte < 32 for byte in high)
        wide = controls > 0.7 * len(high) and high.count(0) > 0.05 * len(high)
        if len(high) > 3 and wide and low.count(0) < 0.1 * len(low):
            return encoding
    return None


class _Pieces(io.RawIOBase):
    """An iterator of bytes as a stream."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def decoded_size(file: DataFile, stop: Event) -> int:
    with file.lock:
        if "size" not in file.learned:
            with open_utf8(file, stop) as stream:
                file.learned["size"] = sum(map(len, iter(lambda: stream.read(1 << 20), b"")))
    return file.learned["size"]


def line_at(file: DataFile, offset: int, stop: Event) -> int:
    with open_utf8(file, stop) as stream:
        return 1 + sum(stream.read(min(1 << 20, offset - done)).count(b"\n") for done in range(0, offset, 1 << 20))
