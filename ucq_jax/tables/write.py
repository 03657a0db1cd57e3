"""Writes columns to a CSV, TSV, Excel, JSON, JSON Lines or Parquet file."""

import csv
import datetime
import decimal
import functools
import gzip
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

lazy import openpyxl
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from ucq_jax.errors import InputError
from ucq_jax.tables.cells import FormattedCell
from ucq_jax.tables.read import get_file_format
from ucq_jax.tables.table import Column, NamedColumn, strip_gzip_suffix, to_python_values

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
_ROWS_PER_BATCH = 50_000  # Bounds the number of Python objects that exist at once.
_MAX_EXCEL_ROWS = 1_048_575  # Excluding the header.
_MAX_EXCEL_CHARACTERS = 32_767
_MAX_EXCEL_INTEGER = 10**15  # Excel keeps 15 significant digits.
# The characters that XML cannot contain, and an underscore that would start an escape.
_EXCEL_ESCAPED_CHARACTER = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)"
)
_FORMULA = re.compile(
    r"\s*(?:[=@]|[+-](?!\s*$|(?:[\d.,]+(?:e[+-]?\d+)?%?|inf)\s*$))", re.IGNORECASE
)
_FORMULA_PREFIX = re.compile(r"\0\s*[=@+-]")
_LINE_SEPARATOR = re.compile("[\x85\u2028\u2029]")  # Valid in JSON, but `splitlines` splits there.
_SCALAR_TYPES = {int, float, bool, type(None)}
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str)


def validate_output_format(path: Path, columns: Sequence[NamedColumn] = ()) -> None:
    """Raises `InputError` unless the suffix of `path` names a format that can hold `columns`."""
    file_format = get_file_format(path)
    if file_format not in _WRITERS:
        raise InputError(
            f"--out={path} has the unsupported extension {file_format!r}. "
            f"Use one of {', '.join(_WRITERS)}."
        )
    if file_format != ".xlsx":
        return
    for header, cells in columns:
        if len(cells) > _MAX_EXCEL_ROWS:
            raise InputError(
                f"--out={path}: a sheet holds {_MAX_EXCEL_ROWS:,} rows, but the input has "
                f"{len(cells):,}. Use .csv or .parquet."
            )
        for row, cell in enumerate(to_python_values(cells), 1):
            if len(_format_text(cell)) > _MAX_EXCEL_CHARACTERS:
                raise InputError(
                    f"--out={path}: a cell holds {_MAX_EXCEL_CHARACTERS:,} characters, but "
                    f"{header!r} has more in data row {row}. Use .csv or .parquet."
                )


def write_table(file: BinaryIO, path: Path, columns: Sequence[NamedColumn]) -> None:
    """Writes `columns` to `file`, in the format that the suffix of `path` names."""
    write_columns = _WRITERS[get_file_format(path)]
    if strip_gzip_suffix(path) == path:
        write_columns(file, columns)
    else:
        with gzip.GzipFile("", "wb", fileobj=file) as compressed_file:
            write_columns(compressed_file, columns)


def _iter_batches(
    columns: Sequence[NamedColumn], convert_cells: Callable[[Sequence[Any]], Sequence[Any]]
) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Yields batches of rows, with `convert_cells` applied to each column's Python values."""
    for start in range(0, len(columns[0].cells), _ROWS_PER_BATCH):
        batch = (to_python_values(cells[start : start + _ROWS_PER_BATCH]) for _, cells in columns)
        yield zip(*map(convert_cells, batch), strict=True)


def _make_unique_headers(columns: Sequence[NamedColumn]) -> list[str]:
    """Returns the headers, with underscores appended to each repeated one."""
    headers: list[str] = []
    for header, _ in columns:
        while header in headers:
            header += "_"
        headers.append(header)
    return headers


def _write_delimited(file: BinaryIO, columns: Sequence[NamedColumn], delimiter: str) -> None:
    text_file = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text_file, delimiter=delimiter)
    writer.writerow(_convert_to_csv([header for header, _ in columns]))
    for rows in _iter_batches(columns, _convert_to_csv):
        writer.writerows(rows)
    text_file.detach()  # Flushes it, and leaves `file` open.


def _convert_to_csv(cells: Sequence[Any]) -> Sequence[Any]:
    """Prefixes an apostrophe to each text that a spreadsheet would evaluate as a formula."""
    cell_types = set(map(type, cells))
    if cell_types <= _SCALAR_TYPES:
        return cells
    if cell_types == {list}:
        return _encode_json_cells(cells)
    texts = cells if cell_types == {str} else list(map(_format_text, cells))
    if not _FORMULA_PREFIX.search("\0" + "\0".join(texts)):
        return texts
    return [
        f"'{text}" if isinstance(cell, str) and _FORMULA.match(text) else text
        for cell, text in zip(cells, texts, strict=True)
    ]


def _format_text(cell: Any) -> str:
    """Returns `cell` as text: empty for null, and JSON for a list or an object."""
    if isinstance(cell, list | dict):
        return _encode_json(cell)
    return "" if cell is None else str(cell)


def _write_json_lines(file: BinaryIO, columns: Sequence[NamedColumn]) -> None:
    for lines in _iter_json_batches(columns):
        file.write(("\n".join(lines) + "\n").encode(errors="backslashreplace"))


def _write_json_array(file: BinaryIO, columns: Sequence[NamedColumn]) -> None:
    for index, lines in enumerate(_iter_json_batches(columns)):
        file.write(b",\n" if index else b"[\n")
        file.write(",\n".join(lines).encode(errors="backslashreplace"))
    file.write(b"\n]\n")


def _iter_json_batches(columns: Sequence[NamedColumn]) -> Iterator[Iterator[str]]:
    """Yields batches of JSON objects. Encoding by column is faster than by row."""
    keys = _encode_json_cells(_make_unique_headers(columns))
    template = "{" + ", ".join(f"{key.replace('%', '%%')}: %s" for key in keys) + "}"
    for rows in _iter_batches(columns, _encode_json_cells):
        yield map(template.__mod__, rows)


def _encode_json_cells(cells: Sequence[Any]) -> list[str]:
    cells = _unwrap_formatted_cells(cells)
    cell_types = set(map(type, cells))
    if cell_types <= _SCALAR_TYPES:
        return _encode_json(cells)[1:-1].split(", ")
    if cell_types == {list} and set(map(type, itertools.chain.from_iterable(cells))) == {str}:
        # Few prediction sets are distinct.
        texts = list(map(functools.cache(_encode_json), map(tuple, cells)))
    else:
        texts = ["null" if cell is None else _encode_json(cell) for cell in cells]
    if all(map(str.isascii, texts)):
        return texts
    return [_LINE_SEPARATOR.sub(lambda match: f"\\u{ord(match[0]):04x}", text) for text in texts]


def _encode_json(value: Any) -> str:
    """Returns `value` as JSON, with null for NaN and a string for an infinity."""
    try:
        return _JSON_ENCODER.encode(value)
    except ValueError:
        constants = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
        text = json.dumps(value, default=str)
        return _JSON_ENCODER.encode(json.loads(text, parse_constant=constants.get))


def _unwrap_formatted_cells(cells: Sequence[Any]) -> Sequence[Any]:
    """Replaces workbook cells by their values, or by their text if it has leading zeros."""
    if FormattedCell not in set(map(type, cells)):
        return cells

    def unwrap_cell(cell: Any) -> Any:
        if not isinstance(cell, FormattedCell):
            return cell or None
        return cell.text if re.fullmatch(r"0\d+", cell.text) else cell.value

    return list(map(unwrap_cell, cells))


def _write_parquet(file: BinaryIO, columns: Sequence[NamedColumn]) -> None:
    arrays = [_convert_to_arrow(cells) for _, cells in columns]
    pq.write_table(pa.table(arrays, names=_make_unique_headers(columns)), file)


def _convert_to_arrow(cells: Column) -> pa.Array | pa.ChunkedArray:
    """Returns `cells` with one Arrow type, which is string if their types are mixed."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    try:
        array = pa.array(_unwrap_formatted_cells(cells))
        pq.write_table(pa.table([array[:0]], names=[""]), io.BytesIO())  # Rejects an empty struct.
    except pa.ArrowException, OverflowError, UnicodeEncodeError:
        texts = (None if cell is None else _format_text(cell) for cell in cells)
        return pa.array(
            [text and text.encode(errors="backslashreplace").decode() for text in texts]
        )
    return array


def _write_workbook(file: BinaryIO, columns: Sequence[NamedColumn]) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Predictions")
    sheet.freeze_panes = "A2"

    def convert_cells(cells: Sequence[Any]) -> list[Any]:
        return [_convert_to_excel(sheet, cell) for cell in cells]

    sheet.append(convert_cells([header for header, _ in columns]))
    for rows in _iter_batches(columns, convert_cells):
        for row in rows:
            sheet.append(row)
    workbook.save(file)


def _convert_to_excel(sheet: Any, cell: Any) -> Any:
    """Returns a value that Excel stores exactly, or else a cell of type text."""
    match cell:
        case None | "":
            return None
        case FormattedCell():
            formatted_cell = openpyxl.cell.WriteOnlyCell(sheet, cell.value)
            formatted_cell.number_format = cell.number_format
            return formatted_cell
        case int() if abs(cell) < _MAX_EXCEL_INTEGER:
            return cell
        case float() if not math.isinf(cell):
            return None if math.isnan(cell) else cell
        case decimal.Decimal() if decimal.Decimal(f"{cell:.15g}") == cell:
            return cell
        case datetime.date() | datetime.time() if not getattr(cell, "tzinfo", None):
            return cell
    text = _EXCEL_ESCAPED_CHARACTER.sub(lambda match: f"_x{ord(match[0]):04X}_", _format_text(cell))
    if not text.startswith(("=", "#")):
        return text
    text_cell = openpyxl.cell.WriteOnlyCell(sheet, text)
    text_cell.data_type = "s"  # openpyxl would infer a formula or an error value.
    text_cell.quotePrefix = True  # It then also stays text when the user edits it.
    return text_cell


_WRITERS: dict[str, Callable[[Any, Sequence[NamedColumn]], None]] = {
    ".csv": lambda file, columns: _write_delimited(file, columns, ","),
    ".tsv": lambda file, columns: _write_delimited(file, columns, "\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
    ".json": _write_json_array,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
