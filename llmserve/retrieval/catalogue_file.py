"""A catalogue's file: CSV, JSON Lines or Parquet, as people and their programs save them."""

import codecs
import csv
import functools
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from llmserve.repository.errors import RepositoryError

CATALOGUE = "catalog"
"""In a version's folder. Its format is told from its content."""
PROMPT_TEMPLATE = "prompt.jinja"

_COLUMNS = ("semantic_id", "item_id", "partition")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_LONGEST_ID = 256
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d([.,]\d+)?[Ee]\+\d\d")

_Records = Iterable[tuple[int, Sequence[Any]]]
"""Each one's line, and its values in the order of `_COLUMNS`."""


class Rows(NamedTuple):
    semantic_ids: list[str]
    item_ids: list[str]
    partitions: list[str]
    """All empty, or none."""


def read_catalogue(path: Path) -> Rows:
    try:
        with path.open("rb") as file:
            start = file.read(4)
            if start == b"PAR1":
                return _rows(_parquet(path), "row")
            if start.startswith((b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf")):
                raise ValueError("it is a workbook or an archive: save it as CSV")
            file.seek(0)
            encoding = (
                "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
            )
            with io.TextIOWrapper(file, encoding, errors="replace", newline="") as text:
                is_json = text.read(4096).lstrip().startswith("{")
                text.seek(0)
                return _rows(_json_lines(text) if is_json else _csv(text), "line")
    except OSError as error:
        raise RepositoryError(f"cannot read {path.name}: {error.strerror or error}") from error
    except ValueError as error:
        raise RepositoryError(f"{path.name}: {error}") from error


def _rows(records: _Records, unit: str) -> Rows:
    rows, shared = Rows([], [], []), dict[str, str]()
    for place, values in records:
        try:
            semantic_id, item_id, partition = map(_text, values)
            if not (semantic_id and item_id):
                raise ValueError(f"it has no {'item_id' if semantic_id else 'semantic_id'}")
            if len(semantic_id) > _LONGEST_ID or not semantic_id.isprintable():
                raise ValueError(f"a semantic_id is one line of up to {_LONGEST_ID} characters")
            if "\n" in item_id or "\r" in item_id or not partition.isprintable():
                raise ValueError(
                    "a cell has a line break or an invisible character: check its quotes"
                )
            if rows.partitions and bool(partition) != bool(rows.partitions[0]):
                raise ValueError("some rows have a partition, and some have none")
        except ValueError as error:
            raise ValueError(f"{unit} {place}: {error}") from error
        rows.semantic_ids.append(semantic_id)
        rows.item_ids.append(item_id)
        rows.partitions.append(shared.setdefault(partition, partition))
    if not rows.item_ids:
        raise ValueError("it has no items")
    return rows


def _text(value: Any) -> str:
    if type(value) is not str:
        if value is not None and type(value) is not int:
            raise ValueError(f"{str(value)[:40]} is neither text nor a whole number")
        return "" if value is None else str(value)
    if "\ufffd" in value:
        raise ValueError("it is not UTF-8: save the file as UTF-8")
    if "+" in value and _ROUNDED_BY_A_SPREADSHEET.fullmatch(value):
        raise ValueError(f"{value} has lost its digits to a spreadsheet: format the column as text")
    return value.strip()


@functools.lru_cache(64)
def _places(header: tuple[str, ...]) -> tuple[int | None, ...]:
    names = [re.sub(r"[\W_]", "", name).lower() for name in header]
    wanted = [column.replace("_", "") for column in _COLUMNS]
    for column, name in zip(_COLUMNS, wanted, strict=True):
        if names.count(name) > 1:
            raise ValueError(f"{column} is given twice")
    return tuple(names.index(name) if name in names else None for name in wanted)


def _is_header(cells: tuple[str, ...]) -> bool:
    return None not in _places(cells)[:2]


def _layout(header: tuple[str, ...]) -> tuple[tuple[int | None, ...], int]:
    """With the fewest cells that a row can have."""
    places = _places(header)
    return places, 1 + max(place or 0 for place in places)


def _csv(text: io.TextIOWrapper) -> _Records:
    skipped, header, delimiter = _find_header(text)
    places, needed = _layout(header)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = skipped + reader.line_num
            if not (joined := "".join(cells).strip()):
                continue
            # Files that were joined repeat their header, and not always in the same order.
            if "semantic" in joined.lower() and _is_header(tuple(cells)):
                header = tuple(cells)
                places, needed = _layout(header)
                continue
            if len(cells) < needed or "".join(cells[len(header) :]).strip():
                raise ValueError(
                    f"line {line}: it has {len(cells)} cells, for {len(header)} columns"
                )
            yield line, [None if place is None else cells[place] for place in places]
    except csv.Error as error:
        raise ValueError(f"line {skipped + reader.line_num}: {error}") from error


def _find_header(text: io.TextIOWrapper) -> tuple[int, tuple[str, ...], str]:
    """Below any title, or Excel's `sep=;`."""
    for number, line in zip(range(1, _HEADER_WITHIN_LINES + 1), text, strict=False):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            if _is_header(header := tuple(next(cells, ()))):
                return number, header, delimiter
    raise ValueError("line 1: expected a header with semantic_id and item_id, or a JSON object")


def _json_lines(text: io.TextIOWrapper) -> _Records:
    decode = msgspec.json.Decoder(dict).decode
    for number, line in enumerate(text, 1):
        if line.strip():
            try:
                record = decode(line)
                places, values = _places(tuple(record)), list(record.values())
            except (msgspec.MsgspecError, ValueError, RecursionError) as error:
                raise ValueError(f"line {number}: expected one JSON object ({error})") from error
            yield number, [None if place is None else values[place] for place in places]


def _parquet(path: Path) -> _Records:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise ValueError('Parquet needs the parquet extra: pip install ".[parquet]"') from None

    def records() -> Iterator[Sequence[Any]]:
        with ParquetFile(path) as file:
            names = file.schema_arrow.names
            columns = [None if place is None else names[place] for place in _places(tuple(names))]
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
