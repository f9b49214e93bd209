"""Reads rows from a file as people save it: JSONL, JSON, CSV, TSV or Parquet, plain or gzipped."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from . import extras

ROW_LIMIT = 1_000_000  # characters
DOCUMENT_LIMIT = 200_000_000  # characters of a JSON array, which unlike the other formats is read whole
HEADER_LINES = 20  # how far down a CSV's header may stand
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Numbers stay text: a float would round a long answer.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


@dataclass(frozen=True)
class Columns:
    """Each field, with the names that a file may give it; of several in one file the earliest here is taken."""

    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def find(self, names: Iterable[Any], where: str) -> dict[str, int]:
        """The place among `names` of each field that is there."""
        plain = [re.sub(r"[\s-]+", "_", str(name).strip()).casefold() for name in names]
        places = {}
        for name, aliases in {**self.required, **self.optional}.items():
            if (alias := next((alias for alias in aliases if alias in plain), None)) is not None:
                if plain.count(alias) > 1:
                    raise ValueError(f"{where}: two columns are named {alias!r}; remove or rename one")
                places[name] = plain.index(alias)
        return places

    def fit(self, names: Iterable[Any], where: str) -> bool:
        return self.required.keys() <= self.find(names, where).keys()

    def refuse(self, names: Iterable[Any], where: str) -> ValueError:
        names = list(names)
        lacking = next(name for name in self.required if name not in self.find(names, where))
        wanted = " or ".join(map(repr, self.required[lacking]))
        return ValueError(f"{where}: no column is named {wanted}; found {brief(', '.join(map(str, names)))}")


@dataclass(frozen=True)
class Record:
    where: str  # the file and the line
    fields: dict[str, Any]
    decimal_comma: bool = False  # saved by a spreadsheet whose locale may write 3.5 as 3,5

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.where}: {cause}")

    def optional(self, name: str) -> str:
        value = self.fields.get(name)
        if value is None or value != value:  # NaN is how pandas saves an empty cell
            return ""
        if isinstance(value, float):
            if abs(value) > 2**53:
                raise self.error(f"{name} is the floating-point number {value}, which has lost digits; save it as text")
            return str(int(value)) if value.is_integer() else repr(value)
        if not isinstance(value, str | int | Decimal):
            raise self.error(f"{name} must be text or a number, not a {type(value).__name__}")
        return str(value)

    def text(self, name: str) -> str:
        value = self.optional(name)
        if not value.strip():
            raise self.error(f"{name} is missing or empty")
        if _SURROGATE.search(value):
            raise self.error(f"{name} holds half of a Unicode surrogate pair")
        return value


def brief(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def read_text(path: str | os.PathLike[str]) -> str:
    """A small text file, in any encoding that `read_records` takes."""
    with _opened(path) as stream:
        return _whole(_lines(_decoded(stream), str(path), ROW_LIMIT), str(path), ROW_LIMIT)


def read_records(path: str | os.PathLike[str], columns: Columns) -> Iterator[Record]:
    """Streams the rows. Blank ones are no rows, and a file with none is refused."""
    empty = True
    with _opened(path) as stream:
        for record in _records(stream, str(path), columns):
            if sum(len(str(value)) for value in record.fields.values()) > ROW_LIMIT:
                raise _too_long(record.where, ROW_LIMIT)
            empty = False
            yield record
    if empty:
        raise ValueError(f"{path} has no rows")


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        try:
            stream: Any = stack.enter_context(open(os.path.expanduser(path), "rb"))
        except OSError as error:
            raise type(error)(f"{path} cannot be read: {error.strerror}") from None
        try:
            yield stack.enter_context(gzip.open(stream)) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is a damaged or truncated gzip file: {error}") from None


def _records(stream: Any, name: str, columns: Columns) -> Iterator[Record]:
    magic = stream.peek(4)[:4]
    if magic == b"PAR1":
        return _parquet(stream, name, columns)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{name} is a workbook or a zip archive; save the table as CSV")
    text = _decoded(stream)
    # The first line may be a whole JSON array, so it alone may be longer than a row.
    head = []
    for line in _lines(text, name, DOCUMENT_LIMIT):
        head.append(line)
        if line.strip():
            break
    else:
        return iter(())
    first, suffixes = head[-1].strip(), Path(name.lower()).suffixes[-2:]
    as_json = first[0] in "[{" if {".csv", ".tsv"}.isdisjoint(suffixes) else first.startswith('{"')
    if as_json and not _is_row(first, columns, name):
        rest = _lines(text, name, DOCUMENT_LIMIT, len(head))
        return _document(_whole(itertools.chain(head, rest), name, DOCUMENT_LIMIT), name, columns)
    lines = itertools.chain(head, _lines(text, name, ROW_LIMIT, len(head)))
    # What is named JSON and begins otherwise gets JSON's error, not a CSV's.
    return (_json_lines if as_json or {".json", ".jsonl"} & {*suffixes} else _delimited)(lines, name, columns)


def _decoded(stream: Any) -> IO[str]:
    # Bad bytes become surrogates, so that `_lines` can name their line.
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), "surrogateescape")


def _lines(text: IO[str], name: str, limit: int, skipped: int = 0) -> Iterator[str]:
    for number in itertools.count(skipped + 1):
        try:
            line = text.readline(limit + 1)
        except UnicodeError as error:
            raise ValueError(f"{name}, line {number} or later: the text is damaged ({error})") from None
        if not line:
            return
        if len(line) > limit:
            raise _too_long(f"{name}, line {number}", limit)
        if "\0" in line or _SURROGATE.search(line):
            raise ValueError(f"{name}, line {number}: this is not UTF-8 or UTF-16 text; save the file as UTF-8")
        # Files that were joined with `cat` keep their byte order marks.
        yield line.removeprefix("\ufeff")


def _whole(lines: Iterable[str], name: str, limit: int) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > limit:
            raise ValueError(f"{name} is read whole, and is longer than the limit of {limit:,} characters")
    return text.getvalue()


def _too_long(where: str, limit: int) -> ValueError:
    return ValueError(f"{where}: the row is longer than the limit of {limit:,} characters")


def _is_row(line: str, columns: Columns, name: str) -> bool:
    try:
        value = _JSON.decode(line) if line.startswith("{") else None
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and columns.fit(value, f"{name}, line 1")


def _json_lines(lines: Iterable[str], name: str, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{name}, line {number}"
            try:
                value = _JSON.decode(line.strip())
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{where}: not valid JSON ({getattr(error, 'msg', 'nested too deeply')})") from None
            yield _from_object(value, where, columns)


def _document(text: str, name: str, columns: Columns) -> Iterator[Record]:
    """An array of rows, an object that holds one such array, or rows that each spread over several lines."""
    at, line, start = 0, 1, re.compile(r"\S")
    while found := start.search(text, at):
        line += text.count("\n", at, found.start())
        try:
            value, at = _JSON.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise ValueError(f"{name}, line {getattr(error, 'lineno', line)}: not valid JSON ({cause})") from None
        where = f"{name}, line {line}"
        if isinstance(value, dict) and not columns.fit(value, where):
            tables = [key for key, rows in value.items() if isinstance(rows, list) and rows and type(rows[0]) is dict]
            if len(tables) > 1:
                raise ValueError(f"{where}: there are several tables ({', '.join(tables)}); keep one in the file")
            value = value[tables[0]] if tables else value
        if isinstance(value, list):
            for number, row in enumerate(value, 1):
                yield _from_object(row, f"{name}, record {number} of the array at line {line}", columns)
        else:
            yield _from_object(value, where, columns)
        line += text.count("\n", found.start(), at)


def _from_object(value: Any, where: str, columns: Columns) -> Record:
    if not isinstance(value, dict):
        raise ValueError(f"{where}: a row must be a JSON object with named fields")
    places, cells = columns.find(value, where), list(value.values())
    if not columns.required.keys() <= places.keys():
        raise columns.refuse(value, where)
    return Record(where, {name: cells[place] for name, place in places.items()})


def _delimited(lines: Iterator[str], name: str, columns: Columns) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    above, delimiter, header = _header(lines, name, columns)
    places = columns.find(header, name)
    width = max(place for place, cell in enumerate(header) if cell.strip()) + 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=_spaced(header), strict=True)
    while True:
        where = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise _too_long(where, ROW_LIMIT) from None
            raise ValueError(f"{where}: a quotation mark is not closed, or stands inside a cell ({error})") from None
        if cells is None:
            return
        if not any(map(str.strip, cells)) or list(map(str.strip, cells)) == list(map(str.strip, header)):
            continue
        if any(map(str.strip, cells[width:])):
            raise ValueError(
                f"{where}: the row has {len(cells)} cells and the header {width}; put a cell that holds "
                f"{delimiter!r} in quotation marks"
            )
        fields = {field: cells[place] for field, place in places.items() if place < len(cells)}
        yield Record(where, fields, decimal_comma=delimiter == ";")


def _spaced(header: list[str]) -> bool:
    """Whether a space follows each delimiter. Otherwise a cell's first spaces are its own, as a program's are."""
    return len(header) > 1 and header[1].startswith(" ")


def _header(lines: Iterator[str], name: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the columns: its number, its delimiter and its cells. Lines above it are a title."""
    nearest: tuple[tuple[int, int], list[str], str] = ((-1, 0), [], name)
    for number, line in enumerate(itertools.islice(lines, HEADER_LINES), 1):
        where = f"{name}, line {number}"
        if len(line) > ROW_LIMIT:
            raise _too_long(where, ROW_LIMIT)
        for delimiter in ",;\t|":
            cells = [re.sub(r'^( *)"(.*)"$', r"\1\2", cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if columns.fit(cells, where):
                return number, delimiter, cells
            rank = len(columns.find(cells, where)), -number if line.strip() else -HEADER_LINES
            nearest = max(nearest, (rank, cells, where), key=lambda each: each[0])
    raise columns.refuse(*nearest[1:])


def _parquet(stream: Any, name: str, columns: Columns) -> Iterator[Record]:
    extras.require("pyarrow", f"reading the Parquet file {name}")
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream)
        rows = (row for batch in table.iter_batches(batch_size=256, use_threads=False) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield _from_object(row, f"{name}, row {number}", columns)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is a damaged or truncated Parquet file: {error}") from None
