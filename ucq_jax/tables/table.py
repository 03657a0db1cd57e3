"""The column-oriented `Table` that every file format is read into."""

import contextlib
import copy
import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ucq_jax.errors import InputError
from ucq_jax.limits import MAX_QUESTIONS
from ucq_jax.tables.cells import is_empty_cell, parse_list, parse_text
from ucq_jax.tables.columns import OPTION_COLUMN_PATTERNS, is_known_key, normalize_header

type Column = Any  # A list of cells, a NumPy array or an Arrow array.


class NamedColumn(NamedTuple):
    """A column under its original header."""

    header: str
    cells: Column


@dataclasses.dataclass(frozen=True)
class Table:
    """The N rows of a file, stored by column.

    Attributes:
        path: The source file.
        columns: N cells for each key from `normalize_header`. Cells from text files are unparsed,
            and arrays remain arrays, so that numbers are not boxed as Python objects.
        row_locations: [N] 1-based location of each row in the file, or its sample id in a log.
        location_unit: The unit of `row_locations`: "line", "sample", or "row" for a sheet, a
            Parquet file or a JSON array.
        headers: The original header of each key, for messages.
        headerless: Whether the file had no header and was read as question, options and letter.
        benchmark: The name of the benchmark whose layout the file matches, if any.
        integer_answer_format: The format of integer answers, if the layout determines it.
        answer_format: The format of all answers, if a log reader generated the answer column.
        notes: Sentences for the report on how the file was read.
        source_columns: Every column before any role or layout is applied, for output. It is empty
            for JSON: see `read.read_source_columns`.
    """

    path: Path
    columns: dict[str, Column]
    row_locations: Sequence[int | str]
    location_unit: str = "line"
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    headerless: bool = False
    benchmark: str = ""
    integer_answer_format: str = ""
    answer_format: str = ""
    notes: tuple[str, ...] = ()
    source_columns: Sequence[NamedColumn] = ()

    def __len__(self) -> int:
        return len(self.row_locations)

    @property
    def stem(self) -> str:
        """The file name without its format suffix and `.gz`."""
        return strip_gzip_suffix(self.path).stem

    def format_location(self, row: int) -> str:
        """Returns the path and location of the 0-based `row`, such as "q.csv, line 7"."""
        return f"{self.path}, {self.location_unit} {self.row_locations[row]}"

    def get_header(self, key: str) -> str:
        """Returns the original header of the column `key`."""
        return self.headers.get(key, key)

    def format_headers(self) -> str:
        """Returns the first 15 headers, truncated and comma-separated, for a message."""
        return ", ".join(self.get_header(key)[:30] for key in itertools.islice(self.columns, 15))

    def find_column(self, keys: Sequence[str]) -> str | None:
        """Returns the first of `keys` that is a column, preferring a nonempty column."""
        present = [key for key in keys if key in self.columns]
        if len(present) > 1:
            nonempty = (key for key in present if not all(map(is_empty_cell, self.get_cells(key))))
            return next(nonempty, present[0])
        return present[0] if present else None

    def get_cells(self, key: str) -> Sequence[Any]:
        """Returns the column `key` as Python values, or N times None if it is absent."""
        return to_python_values(self.columns[key]) if key in self.columns else [None] * len(self)

    def take_rows(self, rows: list[int]) -> Table:
        """Returns a table of the rows at the 0-based indices `rows`."""
        columns = {key: take_cells(column, rows) for key, column in self.columns.items()}
        row_locations = [self.row_locations[row] for row in rows]
        return copy.replace(self, columns=columns, row_locations=row_locations, source_columns=())

    def assign_columns(self, columns: dict[str, Any]) -> Table:
        """Returns a copy in which `columns` are added, or replace those with the same keys."""
        return copy.replace(self, columns=self.columns | columns)

    def add_notes(self, *notes: str) -> Table:
        """Returns a copy with `notes` appended."""
        return copy.replace(self, notes=(*self.notes, *notes))

    def convert_cells[T](
        self, key: str, cells: Iterable[Any], parse: Callable[[Any], T]
    ) -> list[T]:
        """Applies `parse` to `cells`, which has one element per row.

        Raises:
            InputError: If `parse` raises ValueError. The message names the row and column `key`.
        """
        values: list[T] = []
        try:
            for cell in cells:
                values.append(parse(cell))
        except ValueError as error:
            location = self.format_location(len(values))
            raise InputError(f"{location}, {self.get_header(key)}: {error}") from None
        return values

    def get_texts(self, keys: Sequence[str]) -> list[str]:
        """Returns the column `find_column(keys)` as strings, or N empty strings if it is absent."""
        key = self.find_column(keys)
        if key is None:
            return [""] * len(self)
        cells = self.get_cells(key)
        # Fast paths: ASCII needs no normalization, and each distinct integer is formatted once.
        with contextlib.suppress(TypeError):
            if all(map(str.isascii, cells)):
                return list(map(str.strip, cells))
        if set(map(type, cells)) == {int}:
            text_by_integer = {integer: str(integer) for integer in set(cells)}
            return list(map(text_by_integer.__getitem__, cells))
        return self.convert_cells(key, cells, parse_text)

    def find_list_column(self, keys: tuple[str, ...]) -> str | None:
        """Returns the one of `keys` that is a column of lists, if any."""
        # `logit_S` and `logits` have the same key. It is an option column if `logit_R` exists.
        return self.find_column([key for key in keys if f"{key[:-1]}r" not in self.columns])

    def find_option_columns(self, keys: tuple[str, ...]) -> list[str]:
        """Returns the per-option columns that replace the list column `keys`, in option order."""
        pattern = OPTION_COLUMN_PATTERNS.get(keys)
        matches = filter(None, map(pattern.fullmatch, self.columns)) if pattern else ()
        indexed_keys = sorted((int(m[2]) if m[2] else ord(m[1]) - ord("a"), m[0]) for m in matches)
        indices = [index for index, _ in indexed_keys]
        option_keys = [key for _, key in indexed_keys]
        # One-letter columns, such as `x` and `y`, are options only if several start at A or B.
        are_letters = all(len(key) == 1 for key in option_keys)
        if are_letters and (len(option_keys) < 2 or option_keys[0] > "b"):
            return []
        start = 1 if indices[0] and option_keys[0][-1].isdigit() else 0
        if indices != list(range(start, start + len(option_keys))):
            headers = ", ".join(map(self.get_header, option_keys))
            raise InputError(
                f"{self.path}: the columns for {keys[0]} ({headers}) skip or repeat an option. "
                "Add the missing column, or rename the extra one."
            )
        return option_keys

    def get_lists(self, keys: tuple[str, ...]) -> list[list[Any]] | None:
        """Returns one list per row, from a list column or per-option columns, or else None."""
        if key := self.find_list_column(keys):
            return self.convert_cells(key, self.get_cells(key), parse_list)
        option_columns = [self.get_cells(key) for key in self.find_option_columns(keys)]
        return list(map(list, zip(*option_columns, strict=True))) or None


def to_python_values(column: Column) -> Sequence[Any]:
    """Returns the cells of `column` as Python values."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist()
    return column.tolist() if hasattr(column, "tolist") else column


def take_cells(column: Column, rows: list[int]) -> Column:
    """Returns the cells of `column` at the 0-based indices `rows`."""
    if hasattr(column, "to_pylist"):
        try:
            return column.take(rows)
        except NotImplementedError:  # Arrow has no kernel for string views.
            return [column[row].as_py() for row in rows]
    return column[rows] if hasattr(column, "tolist") else [column[row] for row in rows]


def build_table_from_columns(
    path: Path,
    named_columns: Sequence[NamedColumn],
    row_locations: Sequence[int],
    location_unit: str,
    headerless: bool = False,
) -> Table:
    """Builds a table from columns of equal length. Of columns with one key, the first is read."""
    headers = map_header_keys(str(path), (column.header for column in named_columns))
    cells_by_header = dict(reversed(named_columns))
    columns = {key: cells_by_header[header] for key, header in headers.items()}
    return Table(
        path,
        columns,
        row_locations,
        location_unit,
        headers,
        headerless,
        source_columns=named_columns,
    )


def build_table_from_records(
    path: Path, records: Iterable[tuple[int | str, Any]], location_unit: str = "line"
) -> Table:
    """Builds a table from (location, JSON object) pairs. A missing field becomes None."""
    row_locations: list[int | str] = []
    columns: dict[str, list[Any]] = {}
    headers_by_schema: dict[tuple[str, ...], dict[str, str]] = {}
    for location, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {location_unit} {location}: {reprlib.repr(record)} is not a JSON object. "
                'Write each question as {"name": value, ...}.'
            )
        schema = tuple(record)
        if schema not in headers_by_schema:
            headers_by_schema[schema] = map_header_keys(
                f"{path}, {location_unit} {location}", schema
            )
        for key, header in headers_by_schema[schema].items():
            column = columns.setdefault(key, [])
            column += [None] * (len(row_locations) - len(column))
            column.append(record[header])
        row_locations.append(location)
        validate_row_count(path, len(row_locations))
    num_rows = len(row_locations)
    padded = {key: column + [None] * (num_rows - len(column)) for key, column in columns.items()}
    headers = {k: header for mapping in headers_by_schema.values() for k, header in mapping.items()}
    return Table(path, padded, row_locations, location_unit, headers)


def map_header_keys(location: str, headers: Iterable[str]) -> dict[str, str]:
    """Maps each column key to its first header. A known key must not occur twice."""
    header_by_key: dict[str, str] = {}
    for header in headers:
        key = normalize_header(header)
        if key in header_by_key and is_known_key(key):
            raise InputError(
                f"{location}: the columns {header_by_key[key]!r} and {header!r} are duplicates, "
                "ignoring case and punctuation. Remove or rename one."
            )
        header_by_key.setdefault(key, header)
    return header_by_key


def validate_row_count(path: Path, num_rows: int) -> None:
    """Raises InputError if `num_rows` exceeds `MAX_QUESTIONS`."""
    if num_rows > MAX_QUESTIONS:
        raise InputError(f"{path} exceeds the limit of {MAX_QUESTIONS:,} rows. Split the file.")


def strip_gzip_suffix(path: Path) -> Path:
    """Returns `path` without a final `.gz`."""
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path
