"""CSV and TSV, as programs and spreadsheets save them. Every cell is text."""

import csv
import io
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, repeat
from typing import NamedTuple, NoReturn

from hydra_jax.base.errors import DataError

from .blocks import NOT_UTF8, Request
from .decoding import open_utf8
from .records import Record, conversation_columns, find_column, has_documents

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a file of one column, a comma may stand unquoted: the spreadsheet's separator was another.
_HEADER_LINES = 100  # The header lies within these.


class _Row(NamedTuple):
    cells: list[str]
    separator: str
    line: int  # on which it ends

    @property
    def spaced(self) -> bool:
        """Whether a space follows each separator, as in prose and in some programs' output."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


class _Breaks:
    """Notices a row that is only a part of one, since a cell has a line break and no quotes."""

    def __init__(self, path: str, header: _Row, lines: list[str]) -> None:
        self._path, self._header, self._usual = path, header, _ending(lines[header.line - 1])
        self._named = max(index for index, name in enumerate(header.cells, 1) if name.strip())
        self._ending, self._odd_line = "", 0
        self._numbered: bool | None = None  # Whether all rows so far begin with a number.
        self._prose: bool | None = None  # Whether all have a space after their first separator.

    def watch(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self._ending = _ending(line)
            yield _with_newline(line)

    def check(self, cells: list[str], line: int) -> None:
        """Takes each row that is neither empty nor the header, as soon as `watch` has given its last line."""
        if len(cells) < self._named:
            self._refuse(line, f"it has {len(cells)} of the header's {self._named} cells")
        if len(self._header.cells) == 1:  # Only the line's ending can tell.
            if self._ending != self._usual:
                self._odd_line = self._odd_line or line
            elif self._odd_line:
                self._refuse(self._odd_line, "it has another line ending than the rows around it")
            return
        is_number = cells[0].strip().isdecimal()
        is_prose = len(cells) > 1 and cells[1].startswith(" ")  # As after a comma in a sentence.
        signs = {
            "it begins with text, and the rows above it with a number": self._numbered and not is_number,
            "a space follows its first separator, as in a sentence": is_prose and not self._prose,
            "the line above it has another ending than the header": self._odd_line and self._ending == self._usual,
        }
        if len(seen := [sign for sign, is_seen in signs.items() if is_seen]) > 1:  # Whole rows may show one.
            self._refuse(line, "; ".join(seen))
        self._numbered = is_number and self._numbered is not False
        self._prose = is_prose if self._prose is None else self._prose and is_prose
        self._odd_line = line if self._ending != self._usual else 0

    def _refuse(self, line: int, sign: str) -> NoReturn:
        raise DataError(
            f"{self._path}, line {line} looks like a part of a row: {sign}. Put each cell that holds a line break in "
            "double quotes. If none does, make this row like the others, or delete it."
        )


def csv_records(request: Request) -> Generator[Record]:
    path, offset = request.file.path, 0
    csv.field_size_limit(max(csv.field_size_limit(), request.max_bytes))  # The module has no other way to set it.

    def read_lines() -> Generator[str]:
        nonlocal offset
        with open_utf8(request.file, request.stop) as stream:
            text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
            for number, line in enumerate(iter(lambda: text.readline(request.max_bytes + 1), ""), 1):
                try:
                    offset += len(_with_newline(line).encode())
                except UnicodeEncodeError:
                    raise DataError(f"{path}, line {number}: {NOT_UTF8}") from None
                if len(line) > request.max_bytes:
                    raise request.too_large(f"{path}, line {number},")
                yield line.removeprefix("\ufeff")

    with closing(read_lines()) as lines:
        top = list(islice(lines, _HEADER_LINES))
        if (header := _find_header(request, [*map(_with_newline, top)])) is None:
            return
        names, width = header.cells, len(header.cells)
        separator = header.separator if width > 1 else _NO_SEPARATOR
        breaks = _Breaks(path, header, top)
        below = breaks.watch(chain(top[header.line :], lines))
        rows = csv.reader(below, delimiter=separator, skipinitialspace=header.spaced, strict=True)
        line, start = header.line + 1, 0
        try:
            for cells in rows:
                if sum(map(len, cells)) > request.max_bytes:
                    raise request.too_large(f"{path}, line {line},")
                if _filled(cells[width:]):
                    raise DataError(
                        f"{path}, line {line}: {len(cells)} cells, but the header has {width}. "
                        f"Put each cell that holds a {separator!r} or a line break in double quotes."
                    )
                if _filled(cells) and (width == 1 or cells != names):  # Files joined with `cat` repeat the header.
                    breaks.check(cells, line)
                    values = chain((cell or None for cell in cells), repeat(None))
                    yield Record(start, line, dict(zip(names, values, strict=False)))
                line, start = header.line + rows.line_num + 1, offset
        except csv.Error as error:
            if "limit" in str(error):
                raise request.too_large(f"{path}, line {line},") from None
            raise DataError(
                f"{path}, line {line}: a cell begins with a double quote, but does not end with one. The file is cut "
                'short, or not quoted: put such a cell in double quotes, and write each " inside it as "".'
            ) from None


def _find_header(request: Request, lines: list[str]) -> _Row | None:
    """The row that names the column. An empty file has none.

    By another separator, a title or a text such as "images, text, sound" names it too. So a spaced row comes last, and
    otherwise the first that has several cells is the header.
    """
    tables = [list(_rows(lines, separator)) for separator in _SEPARATORS]
    if not all(tables) and len(lines) < _HEADER_LINES:
        return None
    headers = [header for rows in tables if (header := _header_among(rows, request.column))]
    guesses = [next((row for row in rows if _filled(row.cells) > 1), rows[0]) for rows in tables if rows]
    header = min(
        headers or guesses or [_Row([], "", 1)],
        key=lambda row: (row.spaced and bool(headers), len(row.cells) == 1, row.line, -len(row.cells)),
    )
    try:
        if not conversation_columns(header.cells, request.column):
            find_column(header.cells, request.column)
    except DataError as error:
        lower = [row.line for rows in tables for row in rows if has_documents(row.cells, request.column)]
        hint = f" If line {min(lower)} is the header, delete the lines above it." if lower and not headers else ""
        raise DataError(f"{request.file.path}, line {header.line}{error}{hint}") from None
    return header


def _header_among(rows: list[_Row], column: str) -> _Row | None:
    """Only titles may stand above it, which are narrower. Otherwise a cell that says "text" would pass for it."""

    def is_header(row: _Row) -> bool:
        return has_documents(row.cells, column) and (row is rows[0] or not row.spaced)

    widest = 0
    for index, row in enumerate(rows):
        width = _filled(row.cells)
        if is_header(row) and widest < max(2, width):
            # A title may say "Text" too. A spreadsheet fills it up with empty cells, and may put more titles below it.
            below = rows[index + 1 : None if len(row.cells) > 1 else index + 2]
            wider = next((row for row in below if _filled(row.cells) > 1), None)
            return wider if width == 1 and wider and is_header(wider) else row
        widest = max(widest, width)
    return None


def _rows(lines: list[str], separator: str) -> Iterator[_Row]:
    rows = csv.reader(lines, delimiter=separator)
    return (_Row(cells, separator, rows.line_num) for cells in rows if _filled(cells))


def _ending(line: str) -> str:
    return "\r\n" if line.endswith("\r\n") else line[-1:]


def _with_newline(line: str) -> str:
    return line.replace("\r\n", "\n").replace("\r", "\n")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
