"""The rows of a file, by its format."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, first_line
from workbench.text.rows import FIELDS
from workbench.text.turns import field_name, is_chat
from workbench.util.files import NotTextError, decode_text, parse_json_values, read_bytes

_JSON, _CSV, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
TABLES = (*_JSON, *_CSV, *_COLUMNAR)
_HEADER_LINES = 10  # Titles and blank lines may stand above a header.


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path) -> Iterable[Any]:
    data, suffix = read_bytes(path), suffix_of(path)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise WorkbenchError(f"{path} is a damaged gzip file ({error}). Download or copy it again.") from None
    if suffix in _COLUMNAR:
        return _columnar_rows(data, path)
    text = decode_text(data, path).removesuffix("\x1a")  # Windows' `copy` ends joined files with that mark.
    if suffix in _JSON:
        return (row for value in parse_json_values(text, path) for row in _unwrapped(value))
    if 20 * text.count("\0") > len(text):  # Scraped text can have a few.
        raise NotTextError(f"{path} is full of zero bytes, so it holds no words to calibrate on. Save it as UTF-8.")
    return _csv_rows(text, path) if suffix in _CSV else [text]


def _unwrapped(value: Any) -> list[Any]:
    """The rows in a list, in `{"data": [...]}` or the like, or in columns, as pandas writes them."""
    if isinstance(value, dict):
        columns = {key: _column(item) for key, item in value.items() if field_name(key) in FIELDS}
        if columns and all(columns.values()):
            count = max(map(len, columns.values()))
            columns |= {key: found for key, item in value.items() if len(found := _column(item)) == count}
            return [dict(zip(columns, row, strict=True)) for row in itertools.zip_longest(*columns.values())]
        lists = {key: item for key, item in value.items() if isinstance(item, list)}
        if not columns and (wrapped := [key for key in lists if key in ("data", "rows") or len(value) == 1]):
            kept = (item for key, item in lists.items() if key in wrapped or any(map(_has_text, item)))
            return [row for item in kept for row in _unwrapped(item)]
    return value if isinstance(value, list) and not is_chat(value) else [value]


def _has_text(row: Any) -> bool:
    return isinstance(row, dict) and any(field_name(key) in FIELDS for key in row)


def _column(value: Any) -> list[Any]:
    if isinstance(value, dict) and all(key.isdecimal() for key in value):
        return list(value.values())
    return value if isinstance(value, list) and not is_chat(value) else []


def _csv_rows(text: str, path: Path) -> list[dict[str, str]]:
    separator, skipped, header = _csv_header(text, path)
    names = [field_name(cell.strip().strip('"')) for cell in header]
    if twice := [name for name in FIELDS if names.count(name) > 1]:
        raise WorkbenchError(f"{path} has the column `{twice[0]}` twice. Rename one of them.")
    options: dict[str, Any] = {"delimiter": separator, "strict": True}
    options["skipinitialspace"] = any(cell.startswith(" ") for cell in header)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        # Tab-separated files and single columns are often written without any quoting.
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 2 if separator == "\t" or not names[1:] else 1]:
            options["quoting"] = quoting
            reader = csv.reader(itertools.islice(io.StringIO(text), skipped, None), **options)
            try:
                return [_by_name(names, row, separator, f"{path}, line {skipped + reader.line_num},") for row in reader]
            except csv.Error as error:
                reason = f"line {skipped + reader.line_num}: {error}"
    finally:
        csv.field_size_limit(limit)
    raise WorkbenchError(f"{path} is not valid CSV ({reason}). Check its quotes, and that it is whole.")


def _csv_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The separator, the number of lines down to the header, and its cells."""
    for number, line in enumerate(itertools.islice(io.StringIO(text), _HEADER_LINES), 1):
        for separator in sorted(",;\t|", key=re.sub(r'"[^"]*"', "", line).count, reverse=True):
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator))
            if any(field_name(cell.strip().strip('"')) in FIELDS for cell in cells):
                return separator, number, cells
    raise WorkbenchError(f"{path} has no column of text. Name that column `text` in the header row.")


def _by_name(names: list[str], cells: list[str], separator: str, place: str) -> dict[str, str]:
    last = len(names) - 1
    if any(cells[len(names) :]):
        if names[last] not in FIELDS:
            raise WorkbenchError(f"{place} has more cells than the header. Put quotes around text with {separator!r}.")
        cells = [*cells[:last], separator.join(cells[last:])]  # In a last column, people leave separators unquoted.
    if [field_name(cell) for cell in cells] == names:
        return {}  # The header again, where two files were joined.
    return dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _columnar_rows(data: bytes, path: Path) -> list[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise WorkbenchError(f"Reading {path} needs pyarrow. Install the `datasets` extra.") from None
    try:
        if suffix_of(path) == ".parquet":
            return pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False).to_pylist()
        table = pyarrow.ipc.open_stream(data).read_all()
        table.validate(full=True)  # Arrow trusts a stream's offsets.
        return table.to_pylist()
    except (OSError, ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise WorkbenchError(f"{path} is damaged ({first_line(error)}). Download or copy it again.") from None
