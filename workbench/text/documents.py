"""Users' text, in the forms that people keep it."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.files import PathLike, as_path, list_folder, parse_json, read_text

Chat = list[dict[str, str]]
Document = str | Chat
Text = PathLike | Sequence[PathLike]

_TEXT_KEYS = ("text", "content", "document", "body", "code")
_TURN_KEYS = [("instruction", "output"), ("instruction", "response"), ("question", "answer")]
_TURN_KEYS += [("prompt", "completion"), ("prompt", "response")]
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_SUFFIXES = (".txt", ".raw", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


class Domain(NamedTuple):
    """One file or folder, or all the strings. Results are reported for each."""

    name: str
    documents: list[Document]


def read_domains(text: Text) -> list[Domain]:
    """Each item is a path, or else the text itself."""
    items = [text] if isinstance(text, str) or not isinstance(text, Iterable) else list(text)
    domains: dict[str, list[Document]] = {}
    for item in items:
        if isinstance(item, str) and not _means_path(item):
            domains.setdefault("text", []).extend([item] if item.strip() else [])
            continue
        path = as_path(item)
        files = [path / file for file in list_folder(path) if file[0] != "."] if path.is_dir() else [path]
        documents = [document for file in files for document in read_documents(file)]
        if not documents:
            raise WorkbenchError(f"{path} holds no text. Give a file with text in it.")
        name = path.stem if path.stem not in domains else f"{path.stem} ({len(domains) + 1})"
        domains[name] = documents
    if not any(domains.values()):
        raise WorkbenchError("No text was given. Pass files or strings, or None for the model's own text.")
    return [Domain(name, documents) for name, documents in domains.items() if documents]


def _means_path(item: str) -> bool:
    """A misspelt file name must be reported as one, not taken for a very short text."""
    if "\n" in item or "\0" in item or not item.strip() or len(item.encode(errors="replace")) > 250:
        return False
    return as_path(item).exists() or item.lower().endswith(_SUFFIXES)


def read_documents(path: Path) -> list[Document]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        rows: Iterable[Any] = _parquet_rows(path)
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _json_rows(read_text(path), path)
    elif suffix in (".csv", ".tsv"):
        rows = _csv_rows(read_text(path), path)
    else:
        rows = [read_text(path)]
    found = (_document(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
    return [document for document in found if document and (isinstance(document, list) or document.strip())]


def _json_rows(text: str, path: Path) -> Iterator[Any]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else '""'
    if (first[0], first[-1]) in (("{", "}"), ('"', '"')) or (len(lines) > 1 and first[0] + first[-1] == "[]"):
        values = [parse_json(line, f"{path}, line {number},") for number, line in lines]
    else:
        values = [parse_json(text, path)]
    for value in values:
        if isinstance(value, dict) and isinstance(rows := value.get("data", value.get("rows")), list):
            value = rows
        yield from value if isinstance(value, list) and not _is_chat(value) else [value]


def _csv_rows(text: str, path: Path) -> list[dict[str, str]]:
    known = {*_TEXT_KEYS, *(key for pair in _TURN_KEYS for key in pair)}
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for separator in ",;\t|":
            rows = csv.reader(io.StringIO(text), delimiter=separator)
            # Titles and blank lines may stand above the header.
            for _, header in zip(range(10), rows, strict=False):
                if known.intersection(names := [name.strip().lower() for name in header]):
                    last = len(names) - 1  # In a last column, people leave separators unquoted.
                    return [dict(zip(names, [*r[:last], separator.join(r[last:])], strict=False)) for r in rows if r]
    except csv.Error as error:
        raise WorkbenchError(f"{path} is not valid CSV ({error}). Save it again.") from None
    finally:
        csv.field_size_limit(limit)
    raise WorkbenchError(f"{path} has no column of text. Name that column `text` in the header row.")


def _parquet_rows(path: Path) -> list[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise WorkbenchError(f"Reading {path} needs pyarrow. Install the `datasets` extra.") from None
    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise WorkbenchError(f"Cannot read {path} as Parquet ({error}). Check the file.") from None


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(t, dict) and ("role" in t or "from" in t) for t in value)


def _document(row: Any, place: str) -> Document | None:
    if row is None or isinstance(row, str):
        return row
    if _is_chat(row):
        return [_turn(turn) for turn in row]
    if not isinstance(row, dict):
        raise WorkbenchError(f"{place} is neither text nor an object. Give each row a `text` field.")
    fields = {str(key).lower(): value for key, value in row.items() if value not in (None, "", [])}
    if _is_chat(turns := fields.get("messages", fields.get("conversations"))):
        return [_turn(turn) for turn in turns or ()]
    for ask, answer in _TURN_KEYS:
        if ask in fields and answer in fields:
            question = "\n\n".join(str(fields[key]) for key in (ask, "input") if key in fields)
            return [{"role": "user", "content": question}, {"role": "assistant", "content": str(fields[answer])}]
    for key in (*_TEXT_KEYS, *(key for pair in _TURN_KEYS for key in pair)):
        if isinstance(fields.get(key), str):
            return fields[key]
    if not fields or any(str(key).lower() in _TEXT_KEYS and not row[key] for key in row):
        return None  # A blank row.
    raise WorkbenchError(
        f"{place} has only the fields {', '.join(fields)}. "
        "Give each row `text`, `messages`, `conversations`, or `instruction` and `output`."
    )


def _turn(turn: Mapping[str, Any]) -> dict[str, str]:
    speaker = str(turn.get("role", turn.get("from"))).lower()
    content = turn.get("content", turn.get("value")) or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in content)
    return {"role": _SPEAKERS.get(speaker, speaker), "content": str(content)}
