"""Unfinished work as a stream of named arrays: on disk to resume from, or as bytes for other ranks."""

import io
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from workbench.runtime.cache import Cache
from workbench.runtime.sealed import is_sound, writing_sealed

Arrays = Iterable[tuple[str, np.ndarray]]

INTERVAL_SECONDS = 20.0
_TIME_SHARE = 0.05  # Of a run, at most, goes to saving.


class Savepoint:
    """A file from which an interrupted pass resumes. If `key` is None, it saves and loads nothing."""

    def __init__(self, cache: Cache, key: str | None) -> None:
        self._path = cache.folder("unfinished") / key if key else None
        self._due = time.monotonic() + INTERVAL_SECONDS

    def load(self) -> Iterator[tuple[str, np.ndarray]]:
        if self._path and is_sound(self._path):
            with self._path.open("rb") as stream:
                yield from _read(stream)

    def save(self, arrays: Arrays) -> None:
        began = time.monotonic()
        if self._path:
            with writing_sealed(self._path, durable=True) as stream:
                _write(stream, arrays)
        self._due = time.monotonic() + max(INTERVAL_SECONDS, (time.monotonic() - began) / _TIME_SHARE)

    def save_if_due(self, arrays: Callable[[], Arrays]) -> None:
        if time.monotonic() >= self._due:
            self.save(arrays())


def discard_savepoints(cache: Cache, prefix: str) -> None:
    for path in cache.folder("unfinished").glob(f"{prefix}*"):
        path.unlink(missing_ok=True)


def to_bytes(arrays: Arrays) -> bytes:
    stream = io.BytesIO()
    _write(stream, arrays)
    return stream.getvalue()


def from_bytes(data: bytes) -> Iterator[tuple[str, np.ndarray]]:
    return _read(io.BytesIO(data))


def _write(stream: IO[bytes], arrays: Arrays) -> None:
    for name, array in arrays:
        np.save(stream, np.array(name))
        np.save(stream, array)
    np.save(stream, np.array(""))


def _read(stream: IO[bytes]) -> Iterator[tuple[str, np.ndarray]]:
    while name := str(np.load(stream, allow_pickle=False)):
        yield name, np.load(stream, allow_pickle=False)
