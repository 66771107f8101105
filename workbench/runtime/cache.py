"""The cache on disk. When room is needed, the large files of the longest unused analysis are evicted."""

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.util.files import as_path, digest, require_disk, write_text

DEFAULT_LIMIT_GB = 20
_REMEMBERED_BYTES = 50_000_000  # Smaller files are hashed faster than a note of their hash is worth.


@dataclass(frozen=True)
class Cache:
    root: Path
    limit: float  # Bytes of gradients and rounded layers.

    @classmethod
    def from_environment(cls) -> "Cache":
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "mixed-precision-workbench"
        try:
            limit = 1e9 * float(os.environ.get("WORKBENCH_CACHE_GB") or DEFAULT_LIMIT_GB)
        except ValueError:
            raise WorkbenchError("WORKBENCH_CACHE_GB is not a number. Set it to a size in GB.") from None
        return cls(as_path(os.environ.get("WORKBENCH_CACHE") or default).absolute(), limit)

    def folder(self, *parts: str) -> Path:
        folder = self.root.joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def evictable_folder(self, analysis: str, name: str) -> Path:
        """For large files that belong to one analysis. Asking for it counts as a use."""
        folder = self.folder("bulk", digest(analysis), name)  # Hashed, since keys also come from users' files.
        folder.parent.touch()
        return folder

    def make_room(self, needed: int, analysis: str) -> None:
        """Evict other analyses' files until `needed` more bytes fit the limit."""
        root = self.folder("bulk")
        folders = sorted(root.iterdir(), key=lambda folder: folder.stat().st_mtime)
        # Hidden files are still being written, perhaps by another rank.
        sizes = {folder: sum(file.stat().st_size for file in folder.glob("*/[!.]*")) for folder in folders}
        for folder in folders:
            if folder.name != digest(analysis) and sum(sizes.values()) + needed > self.limit:
                shutil.rmtree(folder, ignore_errors=True)
                del sizes[folder]
        require_disk(root, needed, "The cache, whose place WORKBENCH_CACHE sets,")

    def remembered_hash(self, identity: str, size: int, compute: Callable[[], str]) -> str:
        """The hash of `size` bytes that `identity` stands for. Large ones are computed once."""
        memo = self.folder("hashes") / identity
        if memo.exists():
            return memo.read_text()
        value = compute()
        if size > _REMEMBERED_BYTES:
            write_text(memo, value)
        return value

    def file_hash(self, path: Path) -> str:
        """SHA-256, remembered until the file changes."""

        def compute() -> str:
            with path.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        status = path.stat()
        identity = digest(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return self.remembered_hash(identity, status.st_size, compute)
