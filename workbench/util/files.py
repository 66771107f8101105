"""Reading files as people save them, and writing them whole or not at all."""

import hashlib
import io
import json
import os
import re
import shutil
import sys
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from workbench.errors import TransientError, WorkbenchError, explaining_full_disk

PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 100_000_000
MAX_JSON_DEPTH = 64
_NESTING = (dict, list)
_JSON_VALUE = re.compile(r"\S")
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*+"|Infinity|NaN')
_CONSTANTS = {"Infinity": "1e999", "NaN": "null"}
LFS_POINTER = b"version https://git-lfs"
DRAFTS = f".{'[0-9a-f]' * 32}.partial"  # Matches the files that a kill in `replacing` leaves.
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class NotTextError(WorkbenchError):
    """A binary file, or text in an encoding that we would have to guess."""


def as_path(path: PathLike, wanted: str = "a path") -> Path:
    """`wanted` is what the error asks for, if `path` is of another type."""
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"Expected {wanted}, and got an object of type {type(path).__name__}.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown ~user)


def digest(*values: object) -> str:
    """A short content key for JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def file_stamp(path: Path) -> str:
    """Changes whenever the file may have. Unlike a hash, it reads next to nothing.

    Archives and images restore or fix the time of modification, but cannot set that of the last change. Windows has
    no such time, so pieces of the content count too. Inodes do not: many mounts number them anew each time.
    """
    state, pieces = path.stat(), hashlib.sha256()
    with path.open("rb", buffering=0) as stream:
        for number in range(_SAMPLES):
            stream.seek(state.st_size * number // _SAMPLES)
            pieces.update(stream.read(_SAMPLE_BYTES))
    return digest(state.st_size, state.st_mtime_ns, state.st_ctime_ns, pieces.hexdigest())


def require_real_file(opening: bytes, origin: object) -> None:
    if opening.startswith(LFS_POINTER):
        raise WorkbenchError(f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def decode_text(data: bytes, origin: object) -> str:
    """Unicode in any of the forms that the standard library tells apart. Line ends become LF."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise NotTextError(f"{origin} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        if limit is not None and path.stat().st_size > limit:
            raise WorkbenchError(f"{path} is larger than {limit:,} bytes. Check that it is the right file.")
        data = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    require_real_file(data, path)
    return data


def read_text(path: Path, limit: int | None = None) -> str:
    return decode_text(read_bytes(path, limit), path)


def parse_json(text: str, origin: object) -> Any:
    with _json_errors(origin):
        return _within_depth(_json_decoder(origin).decode(text), origin)


def parse_json_values(text: str, origin: object) -> Iterator[Any]:
    """One value or several in a row, so that JSON and JSON Lines need not be told apart."""
    decoder, end = _json_decoder(origin), 0
    while start := _JSON_VALUE.search(text, end):
        with _json_errors(origin):
            value, end = decoder.raw_decode(text, start.start())
        yield _within_depth(value, origin)


def _json_decoder(origin: object) -> json.JSONDecoder:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise WorkbenchError(f"{origin} has the key {key!r} twice. Keep one of them.")
        return result

    return json.JSONDecoder(object_pairs_hook=without_duplicates)


@contextmanager
def _json_errors(origin: object) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise WorkbenchError(f"{origin} is not valid JSON: {error}. Fix or replace it.") from None


def _within_depth(value: Any, origin: object) -> Any:
    level = [value] if type(value) in _NESTING else []
    for _ in range(MAX_JSON_DEPTH):
        children = chain.from_iterable(item.values() if type(item) is dict else item for item in level)
        if not (level := [child for child in children if type(child) in _NESTING]):
            return value
    raise _too_deep(origin)


def _too_deep(origin: object) -> WorkbenchError:
    return WorkbenchError(f"{origin} nests deeper than {MAX_JSON_DEPTH} levels. Check the file.")


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path, MAX_JSON_BYTES), path)
    if not isinstance(value, dict):
        raise WorkbenchError(f"{path} must hold a JSON object ({{...}}). Check that it is the right file.")
    return value


def require_format(data: Mapping[str, Any], name: str, newest: int, origin: object) -> None:
    if data.get("format") != name:
        raise WorkbenchError(f"{origin} is not a {name} file. Check that it is the right file.")
    version = str(data.get("format_version"))
    if not version.isdecimal() or len(version) > 9 or int(version) < 1:
        raise WorkbenchError(f"{origin} has no valid format_version. Restore it, or write the file again.")
    if int(version) > newest:
        raise WorkbenchError(
            f"{origin} has format version {version}, and this release reads up to {newest}. "
            "Upgrade mixed-precision-workbench."
        )


def require_writable(path: Path) -> None:
    """Refuse, before long work, a path at which no file could be saved."""
    if path.is_dir():
        raise WorkbenchError(f"{path} is a folder. Give a file name.")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise WorkbenchError(f"Cannot write {path}: {parent} is not a writable folder. Choose another path.")


def require_disk(folder: Path, needed: int, purpose: str = "The checkpoint") -> None:
    existing = next(place for place in (folder.absolute(), *folder.absolute().parents) if place.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise TransientError(f"{purpose} needs {needed:,} bytes, and {existing} has {free:,} free. Make room.")


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a path beside `path` that takes its place only if the block ends well; if `durable`, once on disk."""
    require_writable(path)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with explaining_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if durable:
                with draft.open("r+b") as stream:
                    os.fsync(stream.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def strict_json(value: object, indent: int | None = None) -> str:
    """Return JSON without Python's `Infinity` and `NaN`, which other parsers reject.

    An infinity has to survive, as in Mamba's `time_step_limit`. It becomes 1e999, which overflows to it when read.
    """
    return _STRING_OR_CONSTANT.sub(lambda found: _CONSTANTS.get(found[0], found[0]), json.dumps(value, indent=indent))


def write_json(path: Path, value: object) -> None:
    write_text(path, strict_json(value, indent=2) + "\n")


def list_folder(folder: Path) -> list[str]:
    """Every file below `folder`, except those in hidden folders such as .git."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in found if not any(p.startswith(".") for p in path.parts[:-1]))


# Locks between processes. The system frees them when their holder dies, so a kill leaves none behind.


def lock_file(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.lock")


@contextmanager
def locked(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Keep others from `path`. If one has it, raise the `refusal`, or without one wait.

    The lock file goes afterwards, and so do folders that were made for it and are still empty.
    """
    file = lock_file(path)
    made = [folder for folder in file.parents if not folder.exists()]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(file).acquire(timeout=0 if refusal else -1)
    except Timeout:
        raise TransientError(refusal) from None
    except OSError as error:
        raise TransientError(
            f"Cannot write {path}: {file.parent} is not a writable folder ({error.strerror}). Choose another path."
        ) from error
    try:
        with held:
            try:
                yield
            finally:
                if sys.platform != "win32":  # Once released, the file could be the next holder's.
                    file.unlink(missing_ok=True)
    finally:
        with suppress(OSError):
            if sys.platform == "win32":  # It deletes no file that is open, so neither the next holder's.
                file.unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()
