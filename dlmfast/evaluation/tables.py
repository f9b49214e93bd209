"""Reads rows from a file as people save it: JSONL, JSON, CSV, TSV or Parquet, plain or gzipped."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from ..utils import files
from ..utils.limits import MAX_DOCUMENT_LENGTH, MAX_TEXT_LENGTH
from . import extras

HEADER_LINES = 20  # how far down a CSV's header may stand
# Numbers stay text, since a float would round a long answer. NaN is how pandas saves an empty cell.
_NUMBERS_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}


@dataclass(frozen=True)
class Columns:
    """Maps each field to the column names that may hold it, in order of preference."""

    required: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        return {**self.required, **self.optional}

    def renamed(self, name: str, column: str) -> Columns:
        """Requires the field `name`, and reads it from `column`, which then serves no other field."""
        key = column_key(column)
        names = {each: tuple(alias for alias in aliases if alias != key) for each, aliases in self.names.items()}
        if taken := [each for each in self.required if each != name and not names[each]]:
            raise ValueError(f"the column {column!r} cannot hold both the {taken[0]} and the {name}")
        required = {each: names[each] for each in self.required} | {name: (key,)}
        return Columns(required, {each: aliases for each, aliases in names.items() if each not in required})

    def find(self, header: Iterable[Any], where: str) -> dict[str, int]:
        """The place in `header` of each field that is there."""
        keys, places = list(map(column_key, header)), {}
        for name, aliases in self.names.items():
            if (alias := next((alias for alias in aliases if alias in keys), None)) is not None:
                if keys.count(alias) > 1:
                    raise ValueError(f"{where}: two columns are named {alias!r}; remove or rename one")
                places[name] = keys.index(alias)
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

    def parse_json(self, cell: str) -> Any:
        return files.parse_json(cell, self.where, **_NUMBERS_AS_TEXT)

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
        if re.search(r"[\ud800-\udfff]", value):
            raise self.error(f"{name} holds half of a Unicode surrogate pair")
        return value


def column_key(name: Any) -> str:
    """A column's name as it is compared: "Gold Answer" is gold_answer."""
    return re.sub(r"[\s-]+", "_", str(name).strip()).casefold()


def brief(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def read_records(path: files.StrPath, columns: Columns) -> Iterator[Record]:
    """Streams the rows. Blank rows are skipped, and a file with no rows is refused."""
    empty = True
    with files.open_binary(path) as stream:
        for record in _records(stream, str(path), columns):
            if sum(len(str(value)) for value in record.fields.values()) > MAX_TEXT_LENGTH:
                raise _too_long(record.where)
            empty = False
            yield record
    if empty:
        raise ValueError(f"{path} has no rows")


def _records(stream: Any, name: str, columns: Columns) -> Iterator[Record]:
    magic = stream.peek(4)[:4]
    if magic == b"PAR1":
        return _parquet(stream, name, columns)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{name} is a workbook or a zip archive; save the table as CSV")
    lines, ahead = itertools.tee(files.decode_lines(stream, name))
    if not (first := next(filter(None, map(str.strip, ahead)), "")):
        return iter(())
    suffixes = set(Path(name.lower()).suffixes[-2:])
    as_json = first.startswith('{"' if suffixes & {".csv", ".tsv"} else ("[", "{"))
    if as_json and not _is_row(first, columns, name):
        return _document(files.join_lines(lines, name, MAX_DOCUMENT_LENGTH), name, columns)
    # A file that is named as JSON gets JSON's error, not CSV's, however it begins.
    read = _json_lines if as_json or suffixes & {".json", ".jsonl"} else _delimited
    return read(_short_lines(lines, name), name, columns)


def _short_lines(lines: Iterable[str], name: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_TEXT_LENGTH:
            raise _too_long(f"{name}, line {number}")
        yield line


def _too_long(where: str) -> ValueError:
    return ValueError(f"{where}: the row is longer than the limit of {MAX_TEXT_LENGTH:,} characters")


def _is_row(line: str, columns: Columns, name: str) -> bool:
    try:
        value = files.parse_json(line, name, **_NUMBERS_AS_TEXT)
    except ValueError:
        return False
    return isinstance(value, dict) and columns.fit(value, f"{name}, line 1")


def _json_lines(lines: Iterable[str], name: str, columns: Columns) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{name}, line {number}"
            yield _from_object(files.parse_json(line.strip(), where, **_NUMBERS_AS_TEXT), where, columns)


def _document(text: str, name: str, columns: Columns) -> Iterator[Record]:
    """An array of rows, an object that holds one such array, or rows that each spread over several lines."""
    at, line, start, decoder = 0, 1, re.compile(r"\S"), json.JSONDecoder(**_NUMBERS_AS_TEXT)
    while found := start.search(text, at):
        line += text.count("\n", at, found.start())
        where = f"{name}, line {line}"
        try:
            value, at = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{name}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except RecursionError:
            raise files.too_deep(where) from None
        files.check_nesting(value, where)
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
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_LENGTH))
    above, delimiter, header = _header(lines, name, columns)
    places = columns.find(header, name)
    width = max(place for place, cell in enumerate(header) if cell.strip()) + 1
    # Unless the header has a space after its delimiters, a cell's first spaces are its own, as a program's are.
    spaced = len(header) > 1 and header[1].startswith(" ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        where = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise _too_long(where) from None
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


def _header(lines: Iterator[str], name: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the columns: its number, its delimiter and its cells. Lines above it are a title."""
    nearest: tuple[tuple[int, int], list[str], str] = ((-1, 0), [], name)
    for number, line in enumerate(itertools.islice(lines, HEADER_LINES), 1):
        where = f"{name}, line {number}"
        for delimiter in ",;\t|":
            cells = [re.sub(r'^( *)"(.*)"$', r"\1\2", cell) for cell in next(csv.reader([line], delimiter=delimiter))]
            if columns.fit(cells, where):
                return number, delimiter, cells
            rank = len(columns.find(cells, where)), -number if line.strip() else -HEADER_LINES
            nearest = max(nearest, (rank, cells, where), key=lambda each: each[0])
    refusal = columns.refuse(*nearest[1:])
    if columns.required.keys().isdisjoint(columns.find(*nearest[1:])):
        raise ValueError(f"{refusal}. If the file has no header, add a first line that names its columns")
    raise refusal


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
