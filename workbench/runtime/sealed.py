"""Files of the cache, which end in a checksum of their name and content. One that fails it counts as missing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import xxhash

from workbench.util.files import replacing

_SEAL_BYTES = 8


@contextmanager
def writing_sealed(path: Path, durable: bool = False) -> Iterator[IO[bytes]]:
    with replacing(path, durable) as draft, draft.open("w+b") as stream:
        yield stream
        stream.write(_seal(path, stream, stream.tell()))


def is_sound(path: Path) -> bool:
    """A damaged file is removed."""
    try:
        with path.open("rb") as stream:
            seal = _seal(path, stream, os.fstat(stream.fileno()).st_size - _SEAL_BYTES)
            sound = stream.read() == seal
    except FileNotFoundError:
        return False
    if not sound:
        path.unlink(missing_ok=True)
    return sound


def read_sealed(path: Path) -> bytes | None:
    return path.read_bytes()[:-_SEAL_BYTES] if is_sound(path) else None


def _seal(path: Path, stream: IO[bytes], size: int) -> bytes:
    """Of the first `size` bytes. The stream is left after them."""
    found = xxhash.xxh3_64(path.name.encode())
    stream.seek(0)
    for start in range(0, size, 2**20):
        found.update(stream.read(min(2**20, size - start)))
    stream.seek(max(size, 0))
    return found.digest()
