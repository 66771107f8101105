"""The one error type and the one warning type that users meet."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class WorkbenchError(Exception):
    """Bad input or an impossible request. The message names the cause and the remedy."""


class TransientError(WorkbenchError):
    """The same command may succeed later, so unfinished work is kept."""


class WorkbenchWarning(UserWarning):
    """The work went on, but not quite as asked."""


_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def warn(message: str) -> None:
    if (notes := _collected.get()) is None:
        warnings.warn(message, WorkbenchWarning, stacklevel=3)
    elif message not in notes:
        notes.append(message)


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Yield a list that takes this thread's notes in place of warnings. Other threads are not affected."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)


def first_line(error: BaseException) -> str:
    """Of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]
