"""The cache on disk. When room is needed, the large files of the longest unused analysis are evicted.

Those of an analysis that any process is using stay.
"""

import hashlib
import os
import shutil
import tempfile
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import xxhash
from filelock import AcquireReturnProxy, BaseFileLock, FileLock, Timeout

from workbench.errors import TransientError, WorkbenchError
from workbench.util.files import as_path, digest, replacing, require_disk

# Marking a folder as in use, by any number of processes at once. A mark ends with its process, however that ends.


class Lease:
    """Holds until it is dropped."""

    def __init__(self, folder: Path) -> None:
        lock = FileLock(folder / f".{uuid.uuid4().hex}.lease", thread_local=False)
        lock.acquire()
        weakref.finalize(self, _end, lock)


def is_leased(folder: Path) -> bool:
    for path in folder.glob(".*.lease"):
        try:
            (lock := FileLock(path)).acquire(timeout=0)
        except Timeout:
            return True
        _end(lock)
    return False


def _end(lock: BaseFileLock) -> None:
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


# Files of the cache, which end in a checksum of their name and content. One that fails it counts as missing.

_CHECKSUM_BYTES, _QUEUED_BYTES = 8, 2**27


def _checksum_of(path: Path) -> xxhash.xxh3_64:
    """Start a file's checksum, to which its content is then added."""
    return xxhash.xxh3_64(path.name.encode())


def write_checksummed(path: Path, parts: Iterable[bytes | memoryview], durable: bool = False) -> None:
    found = _checksum_of(path)
    with replacing(path, durable) as draft, draft.open("wb") as stream:
        for part in parts:
            found.update(part)
            stream.write(part)
        stream.write(found.digest())


class BackgroundWriter:
    """Writes files of the cache on a thread, so that a GPU does not wait for the disk."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._pending = deque[tuple[Future[None], int]]()

    def write(self, path: Path, parts: Sequence[bytes]) -> None:
        self._pending.append((self._thread.submit(write_checksummed, path, parts), sum(map(len, parts))))
        while self._pending and (self._pending[0][0].done() or sum(n for _, n in self._pending) > _QUEUED_BYTES):
            self._pending.popleft()[0].result()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """Wait for all files, and raise what writing one of them raised."""
        while self._pending:
            self._pending.popleft()[0].result()


def is_sound(path: Path) -> bool:
    """A damaged file is removed."""
    try:
        with path.open("rb") as stream:
            seal = _seal(path, stream, os.fstat(stream.fileno()).st_size - _CHECKSUM_BYTES)
            sound = stream.read() == seal
    except FileNotFoundError:
        return False
    if not sound:
        path.unlink(missing_ok=True)
    return sound


def read_checksummed(path: Path) -> bytes | None:
    """A damaged file is removed."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    content, found = data[:-_CHECKSUM_BYTES], _checksum_of(path)
    found.update(content)
    if found.digest() == data[-_CHECKSUM_BYTES:]:
        return content
    path.unlink(missing_ok=True)
    return None


def _seal(path: Path, stream: IO[bytes], size: int) -> bytes:
    """Return the checksum of the first `size` bytes. The stream is left after them."""
    found = _checksum_of(path)
    stream.seek(0)
    for start in range(0, size, 2**20):
        found.update(stream.read(min(2**20, size - start)))
    stream.seek(max(size, 0))
    return found.digest()


DEFAULT_LIMIT_GB = 20
_CACHE = "The cache, whose place WORKBENCH_CACHE sets,"
_PARTS = ("analyses", "bulk", "unfinished")  # Those that long work cannot do without.
_REMEMBERED_BYTES = 50_000_000  # Smaller files are hashed faster than a note of their hash is worth.


@dataclass(frozen=True)
class Cache:
    root: Path
    limit: float  # Bytes of gradients and rounded layers.
    _leases: dict[Path, Lease] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_environment(cls) -> "Cache":
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mixed-precision-workbench"
        try:
            limit = 1e9 * float(os.environ.get("WORKBENCH_CACHE_GB") or DEFAULT_LIMIT_GB)
        except ValueError:
            raise WorkbenchError("WORKBENCH_CACHE_GB is not a number. Set it to a size in GB.") from None
        return cls(as_path(os.environ.get("WORKBENCH_CACHE") or default).absolute(), limit)

    def folder(self, *parts: str) -> Path:
        """Return a folder to write into. Reading needs only `root`."""
        folder = self.root.joinpath(*parts)
        with self._writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:  # Permissions do not show a full disk.
                trial.write(b"\0")
        return folder

    def require_writable(self) -> None:
        """Refuse, before long work, a cache that could not keep its results."""
        with self._eviction_lock():
            for part in _PARTS:
                self.folder(part)

    @contextmanager
    def _writing(self, place: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            in_the_way = isinstance(error, FileExistsError | NotADirectoryError)
            raise TransientError(
                f"The cache cannot be written at {place} ({'a file is in the way' if in_the_way else error.strerror}). "
                "Set WORKBENCH_CACHE to a folder that you can write, on a disk with room."
            ) from error

    def evictable_folder(self, key: str, name: str) -> Path:
        """Return a folder for large files that belong to one analysis.

        They are in use for as long as this object lives.
        """
        with self._eviction_lock():
            folder = self.folder("bulk", digest(key), name)  # Hashed, since keys also come from users' files.
            if folder.parent not in self._leases:
                self._leases[folder.parent] = Lease(folder.parent)
            folder.parent.touch()
        return folder

    def make_room(self, needed: int) -> None:
        """Evict what is not in use until `needed` more bytes fit the limit and the disk."""
        root = self.folder("bulk")
        with self._eviction_lock():
            sizes = {folder: _size(folder) for folder in sorted(root.glob("*/"), key=lambda x: x.stat().st_mtime)}
            for folder in list(sizes):
                short = sum(sizes.values()) + needed > self.limit or shutil.disk_usage(root).free < needed
                if short and not is_leased(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    del sizes[folder]
        require_disk(root, needed, _CACHE)

    def require_disk(self, needed: int, out: Path, needed_there: int) -> None:
        """Require room for a whole job, which also writes into `out`.

        What the cache holds is the job's own, or can be evicted.
        """
        root = self.folder("bulk")
        needed = max(0, needed - sum(map(_size, root.glob("*/"))))
        if root.stat().st_dev == next(x for x in (out, *out.absolute().parents) if x.exists()).stat().st_dev:
            require_disk(root, needed + needed_there, f"{_CACHE} together with {out}")
        require_disk(root, needed, _CACHE)

    def _eviction_lock(self) -> AcquireReturnProxy:
        with self._writing(path := self.folder() / ".eviction"):
            return FileLock(path).acquire()

    def remembered_hash(self, identity: str, size: int, compute: Callable[[], str]) -> str:
        """The hash of `size` bytes that `identity` stands for. Large ones are computed once, if the cache works."""
        memo = self.root / "hashes" / identity
        with suppress(OSError):
            if known := read_checksummed(memo):
                return known.decode()
        value = compute()
        if size > _REMEMBERED_BYTES:
            with suppress(OSError, WorkbenchError):
                write_checksummed(memo, [value.encode()])
        return value

    def file_hash(self, path: Path) -> str:
        """SHA-256, remembered until the file changes."""

        def compute() -> str:
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        status = path.stat()
        identity = digest(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return self.remembered_hash(identity, status.st_size, compute)


def _size(folder: Path) -> int:
    total = 0
    for file in folder.glob("*/*"):
        with suppress(FileNotFoundError):  # Another process has just finished writing it.
            total += file.stat().st_size
    return total
