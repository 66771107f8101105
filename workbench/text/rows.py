"""One row of a data set as a text or a conversation."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError, first_line
from workbench.text.turns import (
    IMAGE_SUFFIXES,
    REASONING,
    Chat,
    Origin,
    chat_of,
    field_name,
    fields_of,
    is_blank,
    is_chat,
    words,
)
from workbench.util.files import NotTextError, decode_text, parse_json, parse_json_values, read_bytes

Document = str | Chat

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "question", "prompt", "problem", "query", "input")
_ANSWERS = ("output", "response", "solution", "answer", "completion", "chosen", "answers")
_TEXT_FIELDS = ("text", "content", "document", "body", "code", "caption")
FIELDS = (*_CHAT_FIELDS, *_TEXT_FIELDS, *_QUESTIONS, *_ANSWERS)
_IMAGES = ("images", "image", "image_path", "image_url", "file_name")
# What a row says about itself, which nobody expects the model to read.
_ABOUT = re.compile(
    r"(.*_)?(id|uuid|idx|index|hash|sha|url|path|file|name|source|dataset|split|type|category|tags?|labels?|level"
    r"|lang|language|licen[cs]e|date|time|timestamp|at|model|meta|metadata|score|version)|unnamed: \d+|"
)


class _Row:
    """The fields that have a value. Those that are never taken are left out."""

    def __init__(self, row: Mapping[Any, Any]) -> None:
        self.fields = {key: value for key, value in fields_of(row).items() if not is_blank(value)}

    def has(self, *names: str) -> bool:
        return any(name in self.fields for name in names)

    def take(self, *names: str) -> Any:
        return next((self.fields.pop(name) for name in names if name in self.fields), None)


def document_of(given: Any, place: str, origin: Origin | None = None) -> Document | None:
    """Return a row's document, or None for a blank row. `origin` is told of what is left out."""
    origin = origin or Origin()
    row = _Row(given if isinstance(given, Mapping) else {"text": given})
    known = not isinstance(given, Mapping) or fields_of(given).keys() & FIELDS
    if row.fields and not known and not _is_exchanges(row.fields.get("texts")):
        raise WorkbenchError(
            f"{place} has only the fields {', '.join(list(row.fields)[:10])}. "
            "Give each row `text`, `messages`, `conversations`, or `instruction` and `output`."
        )
    images, content = _images(row, place), _content(row, place)
    if is_caption := bool(images) and isinstance(content, str):
        content = [_turn("user", ""), _turn("assistant", content)]
    document: Document
    if content is None or isinstance(content, str) or (isinstance(given, Mapping) and isinstance(content, int | float)):
        document = words(content)
    elif is_chat(content):
        document = chat_of(content, row.take("tools", "functions"), images, place, origin)
        document.is_caption = is_caption
        if not any(turn["role"] == "system" for turn in document) and row.has("system", "system_prompt"):
            document[:0] = chat_of([_turn("system", row.take("system", "system_prompt"))], None, [], place, origin)
    else:
        raise WorkbenchError(f"{place} is neither text nor a conversation. Give each row a string as its `text`.")
    kept = [document] if isinstance(document, str) else document.texts()
    rest = (key for key in row.fields if f"`{key}`" not in origin.left_out and not _ABOUT.fullmatch(key))
    origin.leave_out(*[f"`{key}`" for key in rest if _adds_to(row.fields[key], kept)])
    return document if any(map(str.strip, kept)) or (isinstance(document, Chat) and document.images) else None


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _content(row: _Row, place: str) -> Any:
    if row.has(*_CHAT_FIELDS):
        turns = row.take(*_CHAT_FIELDS)
        turns = parse_json(turns, f"The conversation in {place}") if isinstance(turns, str) else turns
        unanswered = is_chat(turns) and turns and _role(turns[-1]) in ("user", "human")
        return _answered(turns, row) if unanswered and row.has(*_ANSWERS) else turns
    if _is_exchanges(row.fields.get("texts")):
        return [_turn(role, pair[role]) for pair in row.take("texts") for role in ("user", "assistant")]
    if row.has(*_QUESTIONS) and row.has(*_ANSWERS):
        asked = row.take(*_QUESTIONS)
        if is_chat(asked):
            return _answered(asked, row)
        more = [row.take(name) for name in (*_QUESTIONS, "context") if row.has(name)]
        return _answered([*_history(row), _turn("user", "\n\n".join(map(words, [asked, *more])))], row)
    texts = [name for name in _TEXT_FIELDS if isinstance(row.fields.get(name), str)]
    if texts == ["text", "code"] and len(row.fields["code"].split()) > 1:  # A task and its program.
        return [_turn("user", row.take("text")), _turn("assistant", row.take("code"))]
    if texts:
        return row.take(max(texts, key=lambda name: len(row.fields[name])))
    text = row.take(*FIELDS)
    return f"{words(row.take('context'))}\n\n{text}" if isinstance(text, str) and row.has("context") else text


def _answered(turns: list[Any], row: _Row) -> list[Any]:
    answer = row.take(*_ANSWERS)
    if is_chat([answer]):
        answer = [answer]
    if is_chat(answer):  # Preference sets often give the question again.
        if _role(answer[0]) in ("assistant", "gpt"):
            return [*turns, *answer]
        own_system = _role(answer[0]) == "system"
        return [*(turn for turn in turns if _role(turn) == "system" and not own_system), *answer]
    if isinstance(answer, Mapping) and isinstance(answer.get("text"), list):  # SQuAD's.
        answer = answer["text"] or ""
    if isinstance(answer, list) and all(isinstance(item, str) for item in answer):  # Several ways to say it.
        answer = answer[0]
    return [*turns, _turn("assistant", answer) | {"reasoning_content": row.take(*REASONING)}]


def _role(turn: Mapping[str, Any]) -> str:
    fields = fields_of(turn)
    return words(fields.get("role") or fields.get("from")).strip().lower()


def _history(row: _Row) -> list[Any]:
    """Alpaca's earlier questions and answers, in pairs."""
    pairs = row.fields.get("history")
    if not (isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)):
        return []
    return [turn for pair in row.take("history") for turn in map(_turn, ("user", "assistant"), pair)]


def _is_exchanges(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, Mapping) and {"user", "assistant"} <= x.keys() for x in value)


def _images(row: _Row, place: str) -> list[Any]:
    """Return a row's images. Beside plain text, a link or a file name only says where that text came from."""
    names = [name for name in _IMAGES if row.has(name)]
    if not row.has(*_CHAT_FIELDS, *_QUESTIONS, "caption"):
        names = [name for name in names if "://" not in str(row.fields[name])[:12]]
    if not str(row.fields.get("file_name")).lower().endswith(IMAGE_SUFFIXES):
        names = [name for name in names if name != "file_name"]
    found = row.take(*names)
    if isinstance(found, str) and found.lstrip().startswith('["'):  # A list in a CSV cell.
        found = parse_json(found, f"The list of images in {place}")
    return [image for image in (found if isinstance(found, list) else [found]) if not is_blank(image)]


def _adds_to(value: Any, kept: list[str]) -> bool:
    """Whether it has words that the document lacks."""
    if isinstance(value, Mapping):
        return any(_adds_to(item, kept) for key, item in value.items() if key not in ("role", "from"))
    if isinstance(value, list):
        return any(_adds_to(item, kept) for item in value)
    if isinstance(value, str):
        return any(map(str.isalpha, value)) and not any(value.strip() in text for text in kept)
    return isinstance(value, bytes)


# The rows of a file, by its format.

_JSON, _CSV, _COLUMNAR = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
TABLES = (*_JSON, *_CSV, *_COLUMNAR)
_HEADER_LINES = 10  # Titles and blank lines may stand above a header.


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path) -> Iterable[Any]:
    data, suffix = read_bytes(path), suffix_of(path)
    if path.suffix.lower() == ".gz":
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise WorkbenchError(f"{path} is a damaged gzip file ({error}). Download or copy it again.") from None
    if suffix in _COLUMNAR:
        return _columnar_rows(data, path)
    text = decode_text(data, path)
    if suffix in _JSON:
        return (row for value in parse_json_values(text, path) for row in _unwrapped(value))
    if "\0" in text:
        raise NotTextError(f"{path} has zero bytes, so it is not plain text. Save it as UTF-8, without them.")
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
