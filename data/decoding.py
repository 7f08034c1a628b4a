"""A text file's bytes as UTF-8, however it is compressed and encoded."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event
from typing import BinaryIO, cast

from . import legacy
from .files import DataFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd -d --long=31`
_UNPACKERS: dict[bytes, Callable[[BinaryIO], Iterator[bytes]]] = {  # by a pattern of the first bytes
    rb"\x1f\x8b": lambda stream: _pieces(gzip.GzipFile(fileobj=stream, mode="rb")),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda stream: _pieces(zstd.ZstdFile(stream, options=_ANY_WINDOW)),
    rb"\xfd7zXZ\x00": lambda stream: _joined(stream, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ)),
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": lambda stream: _joined(stream, bz2.BZ2Decompressor),
}

CORRUPT = (EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError)


@contextmanager
def open_utf8(file: DataFile, stop: Event) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed and in UTF-8. The stream is seekable only if it needed neither."""
    with file.open(stop) as raw:
        stream = cast(io.BufferedReader, raw)
        head = stream.peek(10)[:10]
        if unpack := next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, head)), None):
            stream = io.BufferedReader(_Pieces(unpack(stream)))
        elif file.compressed and not any(head[:4]):  # A failed download. Plain text under such a name is fine.
            raise OSError("it has no header of gzip, zstd, xz or bzip2")
        encoding = (legacy if file.legacy else json).detect_encoding(stream.peek(256)[:256])
        if not encoding.startswith("utf-8"):
            wide = io.TextIOWrapper(stream, encoding, "surrogatepass", newline="")
            stream = io.BufferedReader(_Pieces(iter(lambda: wide.read(1 << 16).encode(errors="surrogatepass"), b"")))
        yield stream


def _pieces(stream: io.BufferedIOBase) -> Iterator[bytes]:
    return iter(lambda: stream.read(1 << 16), b"")


def _joined(stream: BinaryIO, start: Callable[[], lzma.LZMADecompressor | bz2.BZ2Decompressor]) -> Iterator[bytes]:
    """Every part of a joined file. `LZMAFile` and `BZ2File` end without a word at padding, or at a damaged part."""
    packed = b""
    while packed or (packed := stream.read(1 << 16)):
        if not (packed := packed.lstrip(b"\0")):
            continue
        part = start()
        while not part.eof:
            if part.needs_input and not (packed := packed or stream.read(1 << 16)):
                raise EOFError("it ends before its end-of-stream marker")
            piece, packed = part.decompress(packed, 1 << 16), b""
            if piece:
                yield piece
        packed = part.unused_data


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
