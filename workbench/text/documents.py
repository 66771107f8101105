"""Users' text, wherever they keep it."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import TransientError, WorkbenchError, warn
from workbench.recipe.provenance import Calibration, shared_names
from workbench.text.rows import FIELDS, TABLES, Document, document_of, read_rows, suffix_of
from workbench.text.turns import IMAGE_SUFFIXES, Chat, Origin, field_name, is_chat
from workbench.util.files import NotTextError, PathLike, as_path, list_folder, parse_json_values, read_text
from workbench.util.names import brief

# Data sets on the Hugging Face Hub, named `OWNER/NAME[:CONFIG[:SPLIT]]`.

MAX_ROWS = 10_000  # Streamed from the start, since data sets can be terabytes.
MAX_FILE_BYTES = 10**9  # Of images and the like in those rows.


def is_data_set(path: Path) -> bool:
    """A Hub id that cannot be meant as a path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", path.as_posix())) and not path.parent.exists()


def data_set_rows(spec: str) -> list[Any]:
    name, config, split = (*spec.split(":"), "", "")[:3]
    try:
        import datasets
    except ImportError:
        raise WorkbenchError(
            f"{spec} is no file or folder. Check the path; for a data set on the Hub, install the `datasets` extra."
        ) from None
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        split = split or min(splits, key=lambda known: not known.startswith("train"))
        if split in splits:
            # Undecoded: an image is opened only if its row is drawn, and sound never is.
            rest = iter(splits[split].decode(False) if splits[split].features else splits[split])
            rows = list(_within_bytes(itertools.islice(rest, MAX_ROWS)))
            has_more = next(rest, None) is not None
    except Exception as error:  # Each file format and HTTP client behind `datasets` has errors of its own.
        reason = " ".join(str(error).split()).partition(" Example of usage")[0][:400]
        raise TransientError(
            f"{spec} is no file or folder, and reading it from the Hub failed ({reason}). Check the name, written "
            "OWNER/NAME[:CONFIG[:SPLIT]], and the connection; for a gated data set, run `hf auth login`."
        ) from error
    if split not in splits:
        raise WorkbenchError(f"{name} has no split {split!r}. Use one of {', '.join(splits)}.")
    if has_more:
        warn(f"Sequences are drawn from the first {len(rows):,} rows of {spec}. For others, save those to a file.")
    return rows


def _within_bytes(rows: Iterable[Any]) -> Iterator[Any]:
    total = 0
    for row in rows:
        yield row
        if (total := total + _file_bytes(row)) > MAX_FILE_BYTES:
            return


def _file_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_file_bytes, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 0


Text = PathLike | Iterable[PathLike | Sequence[Mapping[str, Any]] | Mapping[str, Any]] | Mapping[str, Any]

MAX_WEIGHT = 1e6
POOLING = "pool files in one domain: give their folder, or one name to several (--text NAME=PATH)"  # A remedy.

_SUFFIXES = (".txt", ".raw", ".md", *TABLES)
# What a data set's folder holds about itself.
_DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_LONGEST_NAME = 250
_NAME = re.compile(r"[^:=/\\\x00-\x1f]{1,100}")
_LABELLED = re.compile(rf"(?P<name>{_NAME.pattern})(:(?P<weight>[^=/\\]{{0,30}}))?=(?P<path>.+)")
_BARE_PATH = re.compile(r"([A-Za-z]:)?[\w./\\~+=-]+", re.ASCII)  # No spaces, and no script that does without them.


class Domain(NamedTuple):
    """One file, folder or data set, all the strings and rows, or what was given one name. Each has its own figures."""

    name: str
    documents: list[Document]
    weight: float | None = None
    private: bool = False  # Its name is that of a local file or folder, so it stays out of whatever is shared.
    built_in: bool = False  # The user did not ask for it, so a small sample may leave it out.


class _Item(NamedTuple):
    """A path or a data set's name, or else the text itself: a string, a row or a conversation."""

    value: Any
    place: str
    is_path: bool
    name: str | None = None
    weight: float | None = None


def read_domains(text: Text) -> list[Domain]:
    """`text` is an item or several, or a mapping from each domain's name to those or to (those, weight)."""
    domains: dict[str, Domain] = {}
    items, in_memory = list(_items(text)), Origin()
    named = {item.name for item in items}
    taken = {item.name or (not item.is_path and "text") for item in items}
    for item in items:
        local = False
        if item.is_path:
            name, documents, local = _read_place(as_path(item.value))
            if not documents:
                raise WorkbenchError(f"{item.value} holds no text. Give a file with text in it.")
            numbered = (f"{name} ({number})" for number in itertools.count(len(domains) + 1))
            free = (own for own in itertools.chain([name], numbered) if own not in domains and own not in taken)
            name = item.name or next(free)
        else:
            name, documents = item.name or "text", list(filter(None, [document_of(item.value, item.place, in_memory)]))
        if documents:
            domain = domains.setdefault(name, Domain(name, [], private=local and not item.name))
            if None not in (domain.weight, item.weight) and domain.weight != item.weight:
                raise WorkbenchError(
                    f"The domain {name} has the weights {domain.weight:g} and {item.weight:g}. Give one."
                )
            domain.documents.extend(documents)
            domains[name] = domain._replace(weight=domain.weight or item.weight)
    given = [item.value for item in items if not item.is_path]
    if given and all(map(_ends_in_file_name, given)):  # Beside no other sentence, it may well be a misspelt name.
        warn(f"There is no file {given[0]!r}, so those words are taken as text. Pass a Path if a file is meant.")
    if empty := [name for name in named if name and name not in domains]:
        raise WorkbenchError(f"The domain {min(empty)} has no text. Give it some, or leave it out.")
    if not domains:
        raise WorkbenchError("No text was given. Pass files or strings, or None for the model's own text.")
    _warn_of_left_out(in_memory, "the rows given")
    return list(domains.values())


def readable_twice(text: Any) -> Any:
    """Return the text with lists in place of iterators."""
    if isinstance(text, Mapping):
        return {name: readable_twice(own) for name, own in text.items()}
    if isinstance(text, tuple) and _is_weighted(text):
        return readable_twice(text[0]), text[1]
    return list(text) if isinstance(text, Iterator) else text


def weights_of(domains: Iterable[Domain]) -> dict[str, float]:
    """Return the domains' weights, or nothing unless one has a weight. Those without then have 1."""
    given = {domain.name: domain.weight for domain in domains}
    return {name: weight or 1.0 for name, weight in given.items()} if any(given.values()) else {}


def required_names(domains: Iterable[Domain]) -> list[str]:
    return [domain.name for domain in domains if not domain.built_in]


def public_names(domains: Iterable[Domain]) -> list[str]:
    return [domain.name for domain in domains if not domain.private]


def with_weights(domains: Sequence[Domain], recorded: Calibration) -> list[Domain]:
    """Give the recorded weights to the domains, unless they have any.

    A domain is known by its name, or by its place where a shared recipe has a placeholder.
    """
    weights, public = recorded.weights or {}, recorded.public or ()
    if weights_of(domains) or not weights:
        return list(domains)
    placeholders = shared_names((domain.name for domain in domains), public)
    keys = [domain.name if domain.name in weights else placeholders[domain.name] for domain in domains]
    if sorted(keys) != sorted(weights):
        warn(f"The recorded weights are not used, since the domains are no longer {', '.join(weights)}.")
        return list(domains)
    return [
        domain._replace(weight=weights[key], private=domain.private and domain.name not in public)
        for domain, key in zip(domains, keys, strict=True)
    ]


def without_label(item: PathLike) -> PathLike:
    """The path in `NAME[:WEIGHT]=PATH`."""
    return found["path"] if (found := _label(item)) else item


def _items(text: Any) -> Iterator[_Item]:
    if not isinstance(text, Mapping) or _is_row(text):
        for number, (value, alone) in enumerate(_listed(text), 1):
            if found := _label(value, alone):
                name, weight = _name(found["name"]), found["weight"]
                path, _, number_after = found["path"].rpartition(":")
                if number_after.replace(".", "").isdecimal() and os.path.exists(as_path(path)) and path:  # noqa: PTH110
                    raise WorkbenchError(
                        f"A weight follows the name of its domain. Write {name}:{number_after}={path}."
                    )
                yield _Item(found["path"], "", True, name, None if weight is None else _weight(weight, name))
            else:
                yield _Item(value, f"Item {number} of the text", _means_path(value, alone))
        return
    for key, own in text.items():
        name = _name(key)
        own, weight = (own[0], _weight(own[1], name)) if _is_weighted(own) else (own, None)
        for number, (value, alone) in enumerate(_listed(own) or [(None, True)], 1):
            yield _Item(value, f"Item {number} of {name}", _means_path(value, alone), name, weight)


def _listed(text: Any) -> list[tuple[Any, bool]]:
    """Each item, and whether it is the only one."""
    items = [text] if isinstance(text, str | Mapping) or not isinstance(text, Iterable) else list(text)
    return [(item, len(items) == 1) for item in items]


def _is_weighted(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], Real)


def _is_row(text: Mapping[Any, Any]) -> bool:
    """A domain may be called `code` or `text` too, but then holds more than a conversation or the words themselves."""
    if any(isinstance(value, tuple) and _is_weighted(value) for value in text.values()):
        return False
    values = (value for key, value in text.items() if field_name(key) in FIELDS)
    return any(
        (is_chat(value) and value) or (isinstance(value, str) and not _means_path(value, True)) for value in values
    )


def _label(item: object, alone: bool = True) -> re.Match[str] | None:
    if not isinstance(item, str | os.PathLike) or os.path.exists(words := os.fspath(item)):  # noqa: PTH110
        return None
    found = _LABELLED.fullmatch(words)
    if not found or isinstance(item, os.PathLike):
        return found
    # A string may be a line of code, such as `root=/tmp`.
    is_path = _means_path(found["path"], alone) and (alone or _ends_in_file_name(found["path"]) or found["weight"])
    return found if is_path else None


def _name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or not name.strip():
        raise WorkbenchError(f"{name!r} cannot name a domain. Use up to 100 characters, without `:`, `=` or slashes.")
    return name.strip()


def _weight(given: Any, name: str) -> float:
    try:
        weight = float(given)
    except (ValueError, OverflowError):
        weight = math.nan
    if not 1 / MAX_WEIGHT <= weight <= MAX_WEIGHT:
        raise WorkbenchError(
            f"The domain {name} has the weight {given!r}. Give a number from 0.000001 to 1000000, such as 3 or 0.25."
        )
    return weight


def _warn_of_left_out(origin: Origin, place: object) -> None:
    if names := list(origin.left_out):
        more = f" and {len(names) - 10} more" if names[10:] else ""
        warn(f"Left out of {place}: {', '.join(names[:10])}{more}. For the model to read it, put it in `messages`.")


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


def _read_place(path: Path) -> tuple[str, list[Document], bool]:
    """Return its name, its documents, and whether it is on this machine."""
    origin, local = Origin(path.parent), True
    if path.is_dir():
        name, documents = path.resolve().name, _folder_documents(path, origin)
    elif suffix_of(path) not in _SUFFIXES and is_data_set(path):
        origin.folder, local = None, False
        name, documents = path.name, _documents(data_set_rows(path.as_posix()), path, origin)
    else:
        name, documents = Path(path.name.removesuffix(".gz")).stem, _documents(read_rows(path), path, origin)
    _warn_of_left_out(origin, path)
    return name, documents, local


def _folder_documents(folder: Path, origin: Origin) -> list[Document]:
    files = [folder / file for file in list_folder(folder) if not Path(file).name.startswith(".")]
    if any(suffix_of(file) in TABLES for file in files):
        files = [file for file in files if not _DESCRIPTION.fullmatch(file.name)] or files
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    documents, passed_over = [], []
    for file in (file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES):
        origin.folder = file.parent
        try:
            documents += _documents(read_rows(file), file, origin)
        except NotTextError:
            if suffix_of(file) in _SUFFIXES:
                raise
            passed_over.append(file.name)
    if not any(isinstance(document, Chat) and document.images for document in documents):
        passed_over += [file.name for file in images]
    if passed_over:
        warn(f"Files in {folder} that are not text are passed over: {brief(passed_over)}.")
    if links := [str(path) for path in folder.rglob("[!.]*") if path.is_symlink() and not path.is_file()]:
        warn(f"Links that lead to no file are not followed: {brief(links)}. Give a linked folder its own --text.")
    return documents


def _documents(rows: Iterable[Any], file: Path, origin: Origin) -> list[Document]:
    return list(filter(None, (document_of(row, f"{file}, row {n}", origin) for n, row in enumerate(rows, 1))))


# Calibration text for a model that is too large to write its own. benchmarks/make_built_in_text.py made it.

_FILE = Path(__file__).with_name("built_in.jsonl")


def built_in_domains(tokenizer: Any) -> list[Domain]:
    """Return the built-in text. For a model without a chat template, a conversation is its turns in a row."""
    rows: dict[str, list[Any]] = {}
    for row in parse_json_values(read_text(_FILE), _FILE):
        domain = row.pop("domain")
        if "messages" in row and not getattr(tokenizer, "chat_template", None):
            row = {"text": "\n\n".join(turn["content"] for turn in row["messages"])}
        rows.setdefault(domain, []).append(row)
    return [domain._replace(built_in=True) for domain in read_domains(rows)]
