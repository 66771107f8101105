"""The one error type and the one warning type that users meet."""

import errno
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from string import Formatter

# safetensors and tokenizers quote the system's words, or its number on Windows. NumPy counts what it wrote.
_FULL_DISK = re.compile(
    r"No space left on device|Dis[ck] quota exceeded|File too large|os error 112\b|database or disk is full"
    r"|^\d+ requested and \d+ written"
)


class Wording(str):
    """A message that holds the names of its options as data, as in `Wording("Use {target:mlx}, or fewer {bits}.")`.

    As a string it has the command line's flags, and `spelled` gives it for another interface. Text that is not ours
    is joined on with `+`, so that its braces stay text.
    """

    template: str

    def __new__(cls, template: str) -> "Wording":
        self = super().__new__(cls, _spelled(template, _flag, " "))
        self.template = template
        return self

    def __getnewargs__(self) -> tuple[str]:
        return (self.template,)

    def __add__(self, other: str) -> "Wording":
        return Wording(self.template + _template_of(other))

    def __radd__(self, other: str) -> "Wording":
        return Wording(_template_of(other) + self.template)

    def join(self, texts: Iterable[str]) -> "Wording":
        return Wording(self.template.join(map(_template_of, texts)))


def spelled(text: str, spell: Callable[[str, str], str]) -> str:
    """Return a message with each option as `spell` writes its name and value."""
    return _spelled(_template_of(text), spell, ", ")


def _template_of(text: str) -> str:
    return text.template if isinstance(text, Wording) else text.replace("{", "{{").replace("}", "}}")


def _spelled(template: str, spell: Callable[[str, str], str], between_options: str) -> str:
    pieces, after_option = [], False
    for words, name, value, _ in Formatter().parse(template):
        pieces.append(between_options if after_option and name and words == " " else words)
        pieces.append(spell(name, value or "") if name else "")
        after_option = bool(name)
    return "".join(pieces)


def _flag(name: str, value: str) -> str:
    return f"--{'pin' if name == 'pins' else name.replace('_', '-')} {value}".rstrip()


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


# A flag, with its value if that is a number or follows a flag that takes a word. Commands stay as they are.
_FLAG = re.compile(
    r"`[^`]*`|vllm serve .*|(?<![^\s(])--(?:(target|rounding|runtime|device|bits) (?!(?:and|or|is)\b)([\w-]+)"
    r"|([a-z]+(?:-[a-z]+)*)(?: (\d(?:[\w.]*\w)?))?)(?: \(\w+=\w*\))?"
)
_OPPOSITES = {"no_fuse": "fuse=False", "no_baselines": "baselines=False", "no_cache": "cache=False", "pin": "pins="}


def as_argument(name: str, value: str) -> str:
    """Spell an option as in a Python call."""
    return _OPPOSITES.get(name) or f"{name}={value if not value or value.replace('.', '').isdecimal() else repr(value)}"


def for_python(text: str, spell: Callable[[str, str], str] = as_argument) -> str:
    """Return a message with arguments in place of the command line's flags."""

    def argument(found: re.Match[str]) -> str:
        name = found[1] or found[3]
        return spell(name.replace("-", "_"), found[2] or found[4] or "") if name else found[0]

    return spelled(text, spell) if isinstance(text, Wording) else _FLAG.sub(argument, text)


class WorkbenchError(Exception):
    """Bad input or an impossible request. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return for_python(self.message) if _in_notebook() else str(self.message)

    @property
    def message(self) -> str:
        """The message, which is a `Wording` if it holds the names of options."""
        return self.args[0] if self.args and isinstance(self.args[0], Wording) else super().__str__()


class PluginError(WorkbenchError):
    """A user's metric or quantizer failed. Nothing goes on without it, and its cause has the user's traceback."""


class TransientError(WorkbenchError):
    """The same command may succeed later, so unfinished work is kept."""


class DiskFullError(TransientError, OSError):
    """A write found no room."""


class WorkbenchWarning(UserWarning):
    """The work went on, but not quite as asked."""


_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def warn(message: str) -> None:
    if (notes := _collected.get()) is None:
        if _in_notebook():  # A cell's file has a temporary name, and the note shows beneath the cell anyway.
            warnings.warn_explicit(for_python(message), WorkbenchWarning, "workbench", 0, module="workbench")
        else:
            warnings.warn(message, WorkbenchWarning, stacklevel=_frames_to_caller())
    elif message not in notes:
        notes.append(message)


def _frames_to_caller() -> int:
    """Return how far the user's call is above `warn`, past our own frames and those of decorators."""
    ours = ("workbench", "contextlib", "functools")
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(
        1 for _ in takewhile(lambda frame: frame.f_globals.get("__name__", "").split(".")[0] in ours, frames)
    )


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
    """Return the first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


@contextmanager
def explaining_full_disk(place: object = None) -> Iterator[None]:
    """Give one error for a full disk, whichever library met it and however it was wrapped."""
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        chain = list(_chain(error))
        if ours := next((found for found in chain if isinstance(found, DiskFullError)), None):
            raise DiskFullError(str(ours)) from error
        if not (cause := next(filter(_means_full_disk, reversed(chain)), None)):
            raise
        place = place or getattr(cause, "filename", None) or "the output, or the cache that WORKBENCH_CACHE places"
        raise DiskFullError(
            f"There is no room to write {place} ({getattr(cause, 'strerror', None) or first_line(cause)}). "
            "Make room on that disk, and run the same command again: finished work is kept."
        ) from error


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _means_full_disk(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # SQLite reports a quota as a failed write.
    if getattr(error, "sqlite_errorname", None) in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
        return True
    return not isinstance(error, WorkbenchError) and bool(_FULL_DISK.search(str(error)))
