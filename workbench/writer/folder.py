"""An output folder that appears whole or not at all, and never replaces anyone's files."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import TransientError, WorkbenchError
from workbench.util.files import list_folder, read_json_object, require_writable, write_json
from workbench.writer.partial import WORK

MANIFEST = ".workbench-files.json"


def record_files(folder: Path, files: Iterable[str]) -> None:
    """Note files as ours, so that a later run into this folder may replace them."""
    sizes = _recorded(folder) | {file: (folder / file).stat().st_size for file in files}
    write_json(folder / MANIFEST, {"format": "workbench-files", "format_version": 1, "sizes": sizes})


def _recorded(folder: Path) -> dict[str, int]:
    with suppress(WorkbenchError):
        if isinstance(sizes := read_json_object(folder / MANIFEST).get("sizes"), dict):
            return sizes
    return {}


def require_free(out: Path, sources: Iterable[Path]) -> None:
    """`out` must be new, empty, or an unchanged checkpoint of ours, and apart from the `sources` folders."""
    resolved = out.resolve()
    if any(resolved.is_relative_to(s.resolve()) or s.resolve().is_relative_to(resolved) for s in sources):
        raise WorkbenchError(f"The output {out} overlaps the source model's folder. Choose another folder.")
    if out.is_file():
        raise WorkbenchError(f"The output {out} is a file. Give a new folder.")
    if Path.cwd().is_relative_to(resolved):
        raise WorkbenchError(f"The output {out} holds the working directory. Give a new folder inside it.")
    require_writable(resolved.with_name(f".{resolved.name}.lock"))
    ours = _recorded(out)
    for path in (path for path in out.rglob("*") if not path.is_dir()):
        file = path.relative_to(out).as_posix()
        if file != MANIFEST and ours.get(file) != path.lstat().st_size:
            raise WorkbenchError(f"The output {out} holds other files, such as {file}. Give a new or empty folder.")


def partial_folder(out: Path) -> Path:
    return out.resolve().with_name(f".{out.resolve().name}.partial")


def partial_bytes(out: Path) -> int:
    """The disk that an unfinished run into `out` already holds. Its files have holes where nothing is written."""
    states = (path.stat() for path in partial_folder(out).rglob("*") if path.is_file())
    return sum(512 * getattr(state, "st_blocks", state.st_size // 512) for state in states)


@contextmanager
def staged(out: Path, sources: Sequence[Path]) -> Iterator[Path]:
    """Yield a hidden folder beside `out`, which becomes `out` if the block ends well.

    If the block is cut off, the folder stays for the next run. If the input proves bad, it goes, unless it holds
    the work of an earlier run.
    """
    out, partial = out.resolve(), partial_folder(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    old, lock = (out.with_name(f".{out.name}.{ending}") for ending in ("old", "lock"))
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise WorkbenchError(f"Another run is writing {out}. Wait for it, or choose another folder.") from None
    with held:
        worth_keeping = (partial / WORK).exists()
        try:
            shutil.rmtree(old, ignore_errors=True)
            partial.mkdir(exist_ok=True)
            yield partial
            worth_keeping = True
            require_free(out, sources)
            shutil.rmtree(partial / WORK, ignore_errors=True)
            record_files(partial, list_folder(partial))
            if out.exists():
                out.replace(old)
            partial.replace(out)
            shutil.rmtree(old, ignore_errors=True)
        except WorkbenchError as error:
            if not ((worth_keeping or isinstance(error, TransientError)) and (partial / WORK).exists()):
                shutil.rmtree(partial, ignore_errors=True)
            raise
        finally:
            with suppress(OSError):
                partial.rmdir()
            lock.unlink(missing_ok=True)
