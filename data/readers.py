"""Parquet, JSON Lines and text files, all seen the same way.

A file is a list of segments, each of which can be reached without reading the others: a row group, a range of lines,
a whole compressed stream. A segment is read front to back in blocks of bounded size. Stored positions count segments
and blocks, so how a file is divided is part of their format.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Event
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from hydra_jax.base.errors import DataError

from .decoding import CORRUPT, decoded_size, line_at, open_utf8
from .files import DataFile, refuse_pointer
from .text import repair
from .wording import short, some

BLOCK_BYTES = 8 << 20
MAX_DOCUMENT_BYTES = 256 << 20
_NOT_UTF8 = "not UTF-8. It may be Latin-1, or UTF-16 with no byte-order mark. Save the file as UTF-8."
_UNWRAP = "If the file is one JSON array, `jq -c '.[]'` puts each item on a line."


class Segment(NamedTuple):
    weight: int  # in proportion to its text, within one file
    blocks: int


@dataclass
class Block:
    texts: list[str] = field(default_factory=list)
    skipped: int = 0  # null and empty texts
    repaired: int = 0  # texts whose lone surrogates became U+FFFD, which is also three bytes long

    def add(self, text: str | None) -> None:
        if text:
            self.texts.append(text)
        else:
            self.skipped += 1


class Reader(NamedTuple):
    segments: list[Segment]
    read: Callable[[int, int], Generator[Block]]  # (segment, first block) -> the blocks from there to its end


@contextmanager
def open_reader(file: DataFile, column: str, stop: Event) -> Iterator[Reader]:
    """Opens a file. Whatever goes wrong in reading it is a `DataError` that says where."""
    if file.remote:
        refuse_pointer(file, stop)
    if file.format == "parquet":
        with file.open(stop) as stream:
            yield _parquet(file, stream, column)
    elif file.format == "jsonl":
        yield _json_lines(file, column, stop)
    else:
        yield Reader([Segment(1, 1)], lambda segment, first: (_text(file, stop) for _ in range(first, 1)))


def read_blocks(file: DataFile, column: str) -> Iterator[Block]:
    """A whole file, in order."""
    with open_reader(file, column, Event()) as reader:
        for segment in range(len(reader.segments)):
            yield from reader.read(segment, 0)


def _parquet(file: DataFile, stream: BinaryIO, column: str) -> Reader:
    with _damage(f"{file.path}, as parquet,"):
        parquet = pq.ParquetFile(stream, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)
        schema, metadata = parquet.schema_arrow, parquet.metadata
    column = _find_column(schema.names, column, file.path)
    kind = schema.types[schema.names.index(column)]
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if not (str(kind) == "null" or str(kind).removeprefix("large_").removesuffix("_view") in ("string", "binary")):
        raise DataError(
            f"{file.path}: column '{column}' holds {short(kind, 60)}, not text. Choose another with --text-column."
        )
    leaf = [metadata.schema.column(i).path for i in range(metadata.num_columns)].index(column)
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    sizes = [group.column(leaf).total_uncompressed_size for group in groups]
    # Rows per block. The cap bounds dictionary-coded columns, whose stored size says little about their text.
    steps = [
        max(1, min(_ceil(g.num_rows, _ceil(size + 1, BLOCK_BYTES)), 1 << 16))
        for g, size in zip(groups, sizes, strict=True)
    ]

    def read(segment: int, first: int) -> Generator[Block]:
        where = f"{file.path}, row group {segment},"
        total, step, rows = groups[segment].num_rows, steps[segment], 0
        with _damage(where):
            batches = parquet.iter_batches(step, [segment], [column], use_threads=False)
            for index in range(_ceil(total, step)):
                block = Block()
                while rows < min(total, (index + 1) * step):  # Arrow may deliver a block in several batches.
                    if (batch := next(batches, None)) is None:
                        raise DataError(f"{where} is damaged: only {rows} of its {total} rows could be read.")
                    rows += batch.num_rows
                    if index >= first:
                        _add_column(block, batch.column(0), where)
                if index >= first:
                    yield block

    blocks = [_ceil(group.num_rows, step) for group, step in zip(groups, steps, strict=True)]
    return Reader([Segment(size * (n > 0), n) for size, n in zip(sizes, blocks, strict=True)], read)


def _add_column(block: Block, array: pa.Array, where: str) -> None:
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    for raw in array.cast(pa.large_binary()).to_pylist():
        if raw and len(raw) > MAX_DOCUMENT_BYTES:
            raise _too_large(where)
        try:
            block.add(raw and raw.decode())
        except UnicodeDecodeError:
            try:
                block.add(repair(raw.decode(errors="surrogatepass")))
                block.repaired += 1
            except UnicodeDecodeError as error:
                raise DataError(f"{where} holds bytes that are not UTF-8. Write the column as UTF-8 text.") from error


def _json_lines(file: DataFile, column: str, stop: Event) -> Reader:
    """A line belongs to the block in which it starts. Plain UTF-8 can be entered anywhere; the rest is one segment."""
    with _damage(file.path), open_utf8(file, stop) as stream:
        seekable = stream.seekable()
        size = file.size if seekable else decoded_size(file, stop)
    blocks = _ceil(size, BLOCK_BYTES)
    step = _ceil(size, blocks or 1)

    def read(segment: int, first: int) -> Generator[Block]:
        with _damage(file.path), open_utf8(file, stop) as stream:
            if offset := (segment + first) * step:
                if seekable:
                    stream.seek(offset - 1)
                else:
                    for done in range(0, offset - 1, 1 << 20):
                        stream.read(min(1 << 20, offset - 1 - done))
                offset -= 1
                while tail := stream.readline(1 << 20):  # of a line that began in an earlier block
                    offset += len(tail)
                    if tail.endswith(b"\n") or (seekable and offset >= (segment + 1) * step):
                        break
            for index in [segment] if seekable else range(first, blocks):
                block = Block()
                while offset < (index + 1) * step and (line := stream.readline(MAX_DOCUMENT_BYTES + 1)):
                    try:
                        _add_line(block, line, column)
                    except DataError as error:
                        raise DataError(f"{file.path}, line {line_at(file, offset, stop)}{error}") from None
                    offset += len(line)
                yield block

    return Reader([Segment(1, 1)] * blocks if seekable else [Segment(1, blocks)], read)


def _add_line(block: Block, line: bytes, column: str) -> None:
    """Its errors continue a sentence that begins with the file and the line."""
    if len(line) > MAX_DOCUMENT_BYTES:
        raise _too_large(",")
    try:
        if not (source := line.decode(errors="surrogatepass").lstrip("\ufeff").strip()):
            return
        record = json.loads(source, strict=False)
    except UnicodeDecodeError:
        raise DataError(f": {_NOT_UTF8}") from None
    except (ValueError, RecursionError) as error:
        if b"\r" in line.strip():  # lines that end in a carriage return alone
            for part in line.split(b"\r"):
                _add_line(block, part, column)
            return
        if source.startswith("["):
            raise DataError(f": not valid JSON Lines. {_UNWRAP}") from None
        why = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise DataError(f": not valid JSON ({why}). Each line must be one whole JSON object.") from None
    if not isinstance(record, dict):
        advice = f" {_UNWRAP}" if isinstance(record, list) else ""
        raise DataError(f': not a JSON object. Each line must look like {{"{column}": "..."}}.{advice}')
    text = record[column if column in record else _find_column(list(record), column, "")]
    if text is not None and not isinstance(text, str):
        raise DataError(f": '{column}' holds a {type(text).__name__}, not text. Fix the line, or set --text-column.")
    clean = text and repair(text)
    block.repaired += clean is not text
    block.add(clean)


def _text(file: DataFile, stop: Event) -> Block:
    with _damage(file.path), open_utf8(file, stop) as stream:
        if file.size > (MAX_DOCUMENT_BYTES if stream.seekable() else 4 * MAX_DOCUMENT_BYTES + 4):  # as UTF-32
            raise _too_large(file.path)
        raw = bytearray()
        while piece := stream.read(1 << 20):
            raw += piece
            if len(raw) > MAX_DOCUMENT_BYTES:
                raise _too_large(file.path)
        try:
            text = raw.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise DataError(f"{file.path}, line {line}: {_NOT_UTF8}") from None
        del raw
    if not file.legacy:
        _refuse_garbled(text, file)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    clean = repair(text)
    block = Block(repaired=int(clean is not text))
    block.add(clean)
    return block


def _refuse_garbled(text: str, file: DataFile) -> None:
    """Unmarked UTF-16 that begins outside ASCII can decode without an error.

    Taken for UTF-8, its spaces hold a NUL and its letters a control code. In the wrong byte order, a newline is U+0A00.
    """
    at = 0 if re.match(r".?[\x01-\x07\x0e-\x19]", text, re.DOTALL) else max(text.find("\0"), text.find("\u0a00"))
    if at >= 0:
        raise DataError(
            f"{file.path}, line {text.count('\n', 0, at) + 1}: NUL or other codes that are not text. The file may be "
            "UTF-16 with no byte-order mark, or binary. Save it as UTF-8, without NULs."
        )


def _find_column(names: Sequence[str], wanted: str, where: str) -> str:
    close = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    matches = [name for name in close if name == wanted] or close
    if len(matches) != 1:
        problem = "more than one column" if matches else "no column"
        found = some([short(repr(name), 40) for name in names], 12) or "none"
        raise DataError(
            f"{where}: {problem} named '{short(wanted, 60)}' (found {found}). Choose one with --text-column."
        )
    return matches[0]


@contextmanager
def _damage(where: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, *CORRUPT) as error:
        why = " ".join(str(error).split())
        if isinstance(error, UnicodeDecodeError) and error.encoding != "utf-8":
            raise DataError(
                f"{where} begins like {error.encoding.upper()} but is not ({error.reason}). "
                "It is cut short, or begins with a NUL. Save it as UTF-8, without NULs."
            ) from error
        raise DataError(f"{where} is damaged or cut short ({why}). Replace the file, or leave it out.") from error


def _too_large(where: str) -> DataError:
    return DataError(f"{where} holds a document over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Split it up.")


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
