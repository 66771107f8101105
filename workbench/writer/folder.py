"""An output folder that appears whole or not at all, and never replaces anyone's files."""

import itertools
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path, PurePosixPath

import pydantic
import xxhash

from workbench.checkpoint.repository import matches
from workbench.errors import TransientError, WorkbenchError, explaining_full_disk
from workbench.util.files import (
    DRAFTS,
    file_stamp,
    list_folder,
    lock_file,
    locked,
    read_json_object,
    require_writable,
    write_json,
)
from workbench.writer.plan import WORK

# The list of the files that we wrote into a folder. It tells them from a user's own files and edits.

MANIFEST = ".workbench-files.json"
# Larger files are known by their stamp, since reading them again would slow a conversion by its disk.
HASHED_BYTES = 2**28
# What file managers, Jupyter and our own cut-off writes leave behind.
_LITTER = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", DRAFTS)


class Manifest(pydantic.BaseModel):
    sizes: dict[str, int] = {}
    marks: dict[str, str] = {}  # A file without one is judged by its size.
    pending: dict[str, str] = {}  # The marks of files that are about to be written.
    job: str | None = None  # What the checkpoint was made from, if `run` made it.

    @classmethod
    def of(cls, folder: Path) -> "Manifest":
        """Read a folder's manifest. Without a sound one, no file is ours."""
        try:
            return cls.model_validate(read_json_object(folder / MANIFEST))
        except (WorkbenchError, pydantic.ValidationError):
            return cls()

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format": "workbench-files", "format_version": 1} | self.model_dump())

    def add(self, folder: Path, files: Iterable[str]) -> None:
        """Take files as ours, as they are now."""
        for file in (file for file in files if not _is_litter(file)):
            self.sizes[file], self.marks[file] = (folder / file).stat().st_size, _mark(folder / file)
            self.pending.pop(file, None)

    def remove(self, folder: Path, files: Iterable[str]) -> None:
        """Delete those of these files that are ours and unchanged."""
        for file in [file for file in files if self.has_unchanged(folder, file)]:
            for record in (self.sizes, self.marks, self.pending):
                record.pop(file, None)
            (folder / file).unlink()
        self.save(folder)

    def has_unchanged(self, folder: Path, file: str) -> bool:
        if not (path := folder / file).is_file():
            return False
        if file in self.pending and self.pending[file] == _mark(path):
            return True
        return self.sizes.get(file) == path.lstat().st_size and (
            file not in self.marks or self.marks[file] == _mark(path)
        )

    def foreign_files(self, folder: Path) -> Iterator[str]:
        """Those that would be lost if the folder were replaced."""
        files = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
        return (
            file for file in files if not (file == MANIFEST or _is_litter(file) or self.has_unchanged(folder, file))
        )

    def is_complete(self, folder: Path) -> bool:
        return all(self.has_unchanged(folder, file) for file in self.sizes.keys() - self.pending.keys())


@contextmanager
def recording(folder: Path, contents: Mapping[str, bytes]) -> Iterator[None]:
    """Record the files for a block that writes these files.

    They count as ours before it starts, so a kill makes none foreign.
    """
    for draft in folder.rglob(DRAFTS):
        draft.unlink(missing_ok=True)
    manifest = Manifest.of(folder)
    manifest.add(folder, [file for file in manifest.pending if manifest.has_unchanged(folder, file)])
    manifest.pending |= {file: xxhash.xxh3_128_hexdigest(content) for file, content in contents.items()}
    manifest.save(folder)
    yield
    manifest.add(folder, contents)
    manifest.save(folder)


def set_aside(path: Path) -> Path:
    """Rename a file that the user has edited, so that ours can take its place, and return its new path."""
    endings = itertools.chain(["edited"], (f"edited-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{ending}{path.suffix}") for ending in endings)
    return path.rename(next(name for name in names if not name.exists()))


def _mark(path: Path) -> str:
    if path.stat().st_size > HASHED_BYTES:
        return file_stamp(path)
    state = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while piece := stream.read(2**20):
            state.update(piece)
    return state.hexdigest()


def _is_litter(file: str) -> bool:
    return any(matches(part, _LITTER) for part in PurePosixPath(file).parts)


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
