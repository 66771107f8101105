"""Marking a folder as in use, by any number of processes at once. A mark ends with its process, however that ends."""

import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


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
