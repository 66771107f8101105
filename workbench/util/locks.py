"""Locks between processes. The system frees them when their holder dies, so a kill leaves none behind."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import TransientError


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
