"""An output folder that appears whole or not at all, and never replaces anyone's files."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

from workbench.errors import TransientError, WorkbenchError, explaining_full_disk
from workbench.util.files import list_folder, require_writable
from workbench.util.locks import lock_file, locked
from workbench.writer.manifest import Manifest
from workbench.writer.partial import WORK

_lent: ContextVar[Path | None] = ContextVar("lent", default=None)


def require_free(out: Path, sources: Iterable[Path]) -> None:
    """`out` must be new, empty, or an unchanged checkpoint of ours, and apart from the `sources` folders."""
    resolved = out.resolve()
    if any(resolved.is_relative_to(s.resolve()) or s.resolve().is_relative_to(resolved) for s in sources):
        raise WorkbenchError(f"The output {out} overlaps the source model's folder. Choose another folder.")
    if out.is_file():
        raise WorkbenchError(f"The output {out} is a file. Give a new folder.")
    if Path.cwd().is_relative_to(resolved):
        raise WorkbenchError(f"The output {out} holds the working directory. Give a new folder inside it.")
    require_writable(lock_file(out))
    manifest = Manifest.of(out)
    for file in manifest.foreign_files(out):
        if file in manifest.sizes:
            raise WorkbenchError(
                f"The output {out} is kept, as its {file} may have been edited since it was written. "
                "Delete the folder, or give a new one."
            )
        raise WorkbenchError(f"The output {out} holds other files, such as {file}. Give a new or empty folder.")


@contextmanager
def reserved(out: Path) -> Iterator[None]:
    """Refuse other writers of `out` until the block ends."""
    refusal = f"Another run is writing {out}. Wait for it, or choose another folder."
    with nullcontext() if _lent.get() == out.resolve() else locked(out, refusal):
        yield


@contextmanager
def lending(out: Path) -> Iterator[None]:
    """Let the block's own calls write `out`, which the caller has reserved."""
    token = _lent.set(out.resolve())
    try:
        yield
    finally:
        _lent.reset(token)


def partial_folder(out: Path) -> Path:
    return _beside(out, "partial")


def partial_bytes(out: Path) -> int:
    """The disk that an unfinished run into `out` already holds. Its files have holes where nothing is written."""
    folders = partial_folder(out), _beside(out, "old")
    states = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum(512 * getattr(state, "st_blocks", state.st_size // 512) for state in states)


@contextmanager
def staged(out: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a hidden folder beside `out`, which becomes `out` if the block ends well. The caller has `reserved` it.

    If the block is cut off, the folder stays for the next run. If the input proves bad, it goes, unless it holds
    the work of an earlier run.
    """
    out, partial, old = out.resolve(), partial_folder(out), _beside(out, "old")
    worth_keeping = (partial / WORK).exists()
    try:
        with explaining_full_disk():
            shutil.rmtree(old, ignore_errors=True)
            partial.mkdir(exist_ok=True)
            yield partial
        worth_keeping = True
        manifest = Manifest()
        manifest.add(partial, list_folder(partial))
        manifest.save(partial)
        require_free(out, sources)
        _move_aside(out, old)
        shutil.rmtree(partial / WORK, ignore_errors=True)
        partial.replace(out)
        shutil.rmtree(old, ignore_errors=True)
    except WorkbenchError as error:
        if not ((worth_keeping or isinstance(error, TransientError)) and (partial / WORK).exists()):
            shutil.rmtree(partial, ignore_errors=True)
        raise
    finally:
        with suppress(OSError):
            partial.rmdir()


def _move_aside(out: Path, old: Path) -> None:
    try:
        if out.exists():
            out.replace(old)
    except PermissionError as error:  # Windows moves no folder in which a file is open.
        raise TransientError(
            f"Cannot replace {out}: {error.strerror}. Close any program that has it open, and run the same command "
            "again: finished work is kept."
        ) from error


def _beside(out: Path, ending: str) -> Path:
    return out.resolve().with_name(f".{out.resolve().name}.{ending}")
