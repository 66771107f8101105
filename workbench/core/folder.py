"""An output folder that appears whole or not at all, and never replaces anyone's files."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from workbench.errors import WorkbenchError
from workbench.files import list_folder, read_json_object, require_writable, write_json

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


def require_free(out: Path, source: Path) -> None:
    """`out` must be new, empty, or an unchanged checkpoint of ours."""
    resolved = out.resolve()
    if resolved.is_relative_to(source.resolve()) or source.resolve().is_relative_to(resolved):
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


def require_disk(out: Path, needed: int) -> None:
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise WorkbenchError(f"The checkpoint needs {needed:,} bytes, and {existing} has {free:,} free. Make room.")


@contextmanager
def staged(out: Path, source: Path) -> Iterator[Path]:
    """Yield a hidden folder beside `out`, which becomes `out` if the block ends well."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    draft, old, lock = (out.with_name(f".{out.name}.{ending}") for ending in ("partial", "old", "lock"))
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise WorkbenchError(f"Another run is writing {out}. Wait for it, or choose another folder.") from None
    with held:
        try:
            for leftover in (draft, old):
                shutil.rmtree(leftover, ignore_errors=True)
            draft.mkdir()
            yield draft
            record_files(draft, list_folder(draft))
            require_free(out, source)
            if out.exists():
                out.replace(old)
            draft.replace(out)
        finally:
            for leftover in (draft, old):
                shutil.rmtree(leftover, ignore_errors=True)
            lock.unlink(missing_ok=True)
