"""Reads a catalogue from a CSV, JSON Lines or Parquet file."""

import csv
import functools
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from llmserve.errors import RepositoryError

CATALOGUE = "catalog"
"""This file is in a version's folder. Its format is recognised from its content."""
PROMPT_TEMPLATE = "prompt.jinja"

_COLUMNS = ("semantic_id", "item_id", "partition")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_MAX_CHARS = 256
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")
_UNDECODED = re.compile(r"[\ufffd\ud800-\udfff]")
_decode_object = msgspec.json.Decoder(dict).decode

_Records = Iterable[tuple[int, Sequence[Any]]]
"""A record is its line or row number, and its values in the order of `_COLUMNS`."""


class Rows(NamedTuple):
    semantic_ids: list[str]
    item_ids: list[str]
    partitions: list[str]
    """Either every partition is the empty string, or none is."""


def read_catalogue(path: Path) -> Rows:
    try:
        with path.open("rb") as file:
            start = file.read(4)
            if start == b"PAR1":
                return _rows(_parquet(path), "row")
            if start.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf")):
                raise ValueError("it is a workbook or an archive: save it as CSV")
            file.seek(0)
            encoding = json.detect_encoding(start[:3])  # With three bytes, only a BOM counts.
            with io.TextIOWrapper(file, encoding, errors="replace", newline="") as text:
                is_json = text.read(4096).lstrip().startswith("{")
                text.seek(0)
                return _rows(_json_lines(text) if is_json else _csv(text), "line")
    except OSError as error:
        raise RepositoryError(f"cannot read {path.name}: {error.strerror or error}") from error
    except ValueError as error:
        raise RepositoryError(f"{path.name}: {error}") from error


def _rows(records: _Records, unit: str) -> Rows:
    rows, interned = Rows([], [], []), dict[str, str]()
    for number, values in records:
        try:
            semantic_id, item_id, partition = map(_text, values)
            if not (semantic_id and item_id):
                raise ValueError(f"it has no {'item_id' if semantic_id else 'semantic_id'}")
            if len(semantic_id) > _MAX_CHARS or not semantic_id.isprintable():
                raise ValueError(f"a semantic_id must be one line of up to {_MAX_CHARS} characters")
            if "\n" in item_id or "\r" in item_id or not partition.isprintable():
                raise ValueError("a cell has a line break or invisible character: check its quotes")
            if rows.partitions and bool(partition) != bool(rows.partitions[0]):
                raise ValueError("some rows have a partition, and some have none")
        except ValueError as error:
            raise ValueError(f"{unit} {number}: {error}") from error
        rows.semantic_ids.append(semantic_id)
        rows.item_ids.append(item_id)
        rows.partitions.append(interned.setdefault(partition, partition))
    if not rows.item_ids:
        raise ValueError("it has no items")
    return rows


def _text(value: Any) -> str:
    if type(value) is not str:
        if type(value) is int:
            return str(value)
        if value is None or (type(value) is float and math.isnan(value)):  # pandas leaves a NaN.
            return ""
        raise ValueError(f"{str(value)[:40]} is neither text nor a whole number")
    if not value.isascii() and _UNDECODED.search(value):
        raise ValueError("it is not UTF-8: save the file as UTF-8")
    if "+" in value and _ROUNDED_BY_A_SPREADSHEET.fullmatch(value):
        raise ValueError(f"{value} has lost its digits to a spreadsheet: format the column as text")
    return value.strip()


@functools.lru_cache(64)
def _indexes(header: tuple[str, ...]) -> tuple[int | None, ...]:
    names = [re.sub(r"[\W_]", "", name).lower() for name in header]
    expected = [column.replace("_", "") for column in _COLUMNS]
    for column, name in zip(_COLUMNS, expected, strict=True):
        if names.count(name) > 1:
            raise ValueError(f"{column} is given twice")
    return tuple(names.index(name) if name in names else None for name in expected)


def _is_header(cells: tuple[str, ...]) -> bool:
    return None not in _indexes(cells)[:2]


def _layout(header: tuple[str, ...]) -> tuple[tuple[int | None, ...], int]:
    """Returns the columns' indexes, and the fewest cells that a row can have."""
    indexes = _indexes(header)
    return indexes, 1 + max(index or 0 for index in indexes)


def _csv(text: io.TextIOWrapper) -> _Records:
    skipped, header, delimiter = _find_header(text)
    indexes, needed = _layout(header)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped
    try:
        for cells in reader:
            start, line = line + 1, skipped + reader.line_num
            if not (joined := "".join(cells).strip()):
                continue
            # Concatenated files repeat their header, and not always in the same order.
            if "semantic" in joined.lower() and _is_header(tuple(cells)):
                header = tuple(cells)
                indexes, needed = _layout(header)
                continue
            if line > start and _hides_rows(cells, header, delimiter):
                reason = "one quoted cell holds what look like rows: check its quotes"
                raise ValueError(f"line {start} to line {line}: {reason}")
            if delimiter == "\t" and len(cells) < len(header) and "\t" in "".join(cells[:needed]):
                raise ValueError(f"line {line}: one quoted cell holds several: check its quotes")
            if len(cells) < needed or "".join(cells[len(header) :]).strip():
                reason = f"it has {len(cells)} cells, but the header has {len(header)}"
                raise ValueError(f"line {line}: {reason}")
            yield line, [None if index is None else cells[index] for index in indexes]
    except csv.Error as error:
        # An open quote is noticed only lines later, so this names the line where the row starts.
        raise ValueError(f"line {line + 1}: {error}: check its quotes") from error


def _hides_rows(cells: list[str], header: tuple[str, ...], delimiter: str) -> bool:
    """Tells rows that lie between two stray quotes from a cell that really has several lines."""
    indexes, needed = _layout(header)
    column = indexes[0] or 0
    # Only a cell with a line break can have taken in the delimiters of other rows.
    parts = [cell if {"\r", "\n"} & set(cell) else cell.replace(delimiter, "") for cell in cells]
    if len(cells) < needed or "".join(parts).count(delimiter) < needed - 1:
        return False
    lines = [line.split(delimiter) for line in delimiter.join(parts).splitlines() if line.strip()]
    forms = [_form(line[column]) for line in lines if len(line) >= needed]
    if forms.count(_form(cells[column])) > 1:
        return True
    # Prose has commas too, but seldom a row's number of them on every line, and an ID in each.
    is_table = all(len(line) == len(header) for line in lines)
    return is_table and (
        delimiter == "\t" or all("0" in form and " " not in form for form in forms)
    )


def _form(semantic_id: str) -> set[str]:
    """Returns an ID's punctuation, with `0` for its digits. A catalogue's IDs tend to share it."""
    return {"0" if char.isdigit() else char for char in semantic_id.strip() if not char.isalpha()}


def _find_header(text: io.TextIOWrapper) -> tuple[int, tuple[str, ...], str]:
    """Returns the header's line number, cells and delimiter. It skips a title, or `sep=;`."""
    for number, line in zip(range(1, _HEADER_WITHIN_LINES + 1), text, strict=False):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            if _is_header(header := tuple(next(cells, ()))):
                return number, header, delimiter
    raise ValueError("line 1: expected a header with semantic_id and item_id, or a JSON object")


def _json_lines(text: io.TextIOWrapper) -> _Records:
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                record = _json_object(line)
                indexes, values = _indexes(tuple(record)), list(record.values())
            except (msgspec.MsgspecError, ValueError, RecursionError) as error:
                raise ValueError(f"line {number}: expected one JSON object ({error})") from error
            yield number, [None if index is None else values[index] for index in indexes]


def _json_object(line: str) -> dict[str, Any]:
    try:
        return _decode_object(line)
    except msgspec.MsgspecError:
        # Python's parser is slower, but reads all that Python writes, such as NaN and Infinity.
        return msgspec.convert(json.loads(line.lstrip("\ufeff")), dict)


def _parquet(path: Path) -> _Records:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ValueError('Parquet needs the parquet extra: pip install ".[parquet]"') from None

    def records() -> Iterator[Sequence[Any]]:
        with ParquetFile(path) as file:
            names = file.schema_arrow.names
            columns = [None if i is None else names[i] for i in _indexes(tuple(names))]
            if None in columns[:2]:
                raise ValueError("expected the columns semantic_id and item_id")
            for batch in file.iter_batches(16_384, columns=list(filter(None, columns))):
                values = [
                    batch[name].to_pylist() if name else [None] * len(batch) for name in columns
                ]
                yield from zip(*values, strict=True)

    try:
        yield from enumerate(records(), 1)
    except pyarrow.ArrowException as error:
        raise ValueError(str(error)) from error
