"""The list of the files that we wrote into a folder. It tells them from a user's own files and edits."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import pydantic
import xxhash

from workbench.checkpoint.repository import matches
from workbench.errors import WorkbenchError
from workbench.util.files import DRAFTS, file_stamp, read_json_object, write_json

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
        """Without a sound one, no file is ours."""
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
    """For a block that writes these files. They count as ours before it starts, so a kill makes none foreign."""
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
