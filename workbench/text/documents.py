"""Users' text, wherever they keep it."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError, warn
from workbench.text.formats import TABLES, read_rows, suffix_of
from workbench.text.hub import data_set_rows, is_data_set
from workbench.text.rows import Chat, Document, document_of
from workbench.util.files import NotTextError, PathLike, as_path, list_folder
from workbench.util.names import brief

Text = PathLike | Iterable[PathLike | Chat | Mapping[str, Any]]

_SUFFIXES = (".txt", ".raw", ".md", *TABLES)
# What a data set's folder holds about itself.
_DESCRIPTIONS = ("readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state")
_LONGEST_NAME = 250
_BARE_PATH = re.compile(r"([A-Za-z]:)?[\w./\\~+=-]+", re.ASCII)  # No spaces, and no script that does without them.


class Domain(NamedTuple):
    """One file, folder or data set, or all the strings and rows. Results are reported for each."""

    name: str
    documents: list[Document]


def read_domains(text: Text) -> list[Domain]:
    """Each item is a path or a data set's name, or else the text itself: a string, a row or a conversation."""
    items: list[Any] = [text] if isinstance(text, str | Mapping) or not isinstance(text, Iterable) else list(text)
    domains: dict[str, list[Document]] = {}
    given = []
    for number, item in enumerate(items, 1):
        if not _means_path(item, alone=len(items) == 1):
            given.append(item)
            if document := document_of(item, f"Item {number} of the text"):
                domains.setdefault("text", []).append(document)
            continue
        name, documents = _read_place(as_path(item))
        if not documents:
            raise WorkbenchError(f"{item} holds no text. Give a file with text in it.")
        domains[name if name not in domains else f"{name} ({len(domains) + 1})"] = documents
    if given and all(map(_ends_in_file_name, given)):  # Beside no other sentence, it may well be a misspelt name.
        warn(f"There is no file {given[0]!r}, so those words are taken as text. Pass a Path if a file is meant.")
    if not domains:
        raise WorkbenchError("No text was given. Pass files or strings, or None for the model's own text.")
    return [Domain(name, documents) for name, documents in domains.items()]


def _means_path(item: object, alone: bool) -> bool:
    """A misspelt file name must be reported as one, and a sentence that ends in a file name is text."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if "\n" in item or "\0" in item or not item.strip():
        return False
    path = as_path(item)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        return alone or any(map(str.isalnum, item))  # Among many lines of text, "." and "/" are text.
    if not _ends_in_file_name(item):
        return alone and len(item) < _LONGEST_NAME and is_data_set(path)
    in_a_folder = len(path.parts) > 1 and os.path.isdir(path.parent)  # noqa: PTH112
    return in_a_folder or bool(_BARE_PATH.fullmatch(item))


def _ends_in_file_name(item: object) -> bool:
    return (
        isinstance(item, str) and len(item) < _LONGEST_NAME and "\n" not in item and suffix_of(Path(item)) in _SUFFIXES
    )


def _read_place(path: Path) -> tuple[str, list[Document]]:
    if path.is_dir():
        return path.resolve().name, _folder_documents(path)
    if suffix_of(path) not in _SUFFIXES and is_data_set(path):
        return path.name, _documents(data_set_rows(path.as_posix()), path)
    return Path(path.name.removesuffix(".gz")).stem, _documents(read_rows(path), path)


def _folder_documents(folder: Path) -> list[Document]:
    files = [folder / file for file in list_folder(folder) if not Path(file).name.startswith(".")]
    if any(suffix_of(file) in TABLES for file in files):
        files = [file for file in files if file.stem.lower() not in _DESCRIPTIONS] or files
    documents, passed_over = [], []
    for file in files:
        try:
            documents += _documents(read_rows(file), file)
        except NotTextError:
            if suffix_of(file) in _SUFFIXES:
                raise
            passed_over.append(file.name)
    if passed_over:
        warn(f"Files in {folder} that are not text are passed over: {brief(passed_over)}.")
    return documents


def _documents(rows: Iterable[Any], origin: Path) -> list[Document]:
    return list(filter(None, (document_of(row, f"{origin}, row {number}") for number, row in enumerate(rows, 1))))
