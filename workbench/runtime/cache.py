"""The cache's large files, by analysis. When room is needed, those of the longest unused analysis go."""

import os
import shutil
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.util.files import cache_folder, digest, require_disk

DEFAULT_LIMIT_GB = 20


def bulk_folder(analysis: str, name: str) -> Path:
    folder = cache_folder("bulk", digest(analysis), name)  # Hashed, since keys also come from users' files.
    folder.parent.touch()
    return folder


def make_room(needed: int, analysis: str) -> None:
    try:
        limit = 1e9 * float(os.environ.get("WORKBENCH_CACHE_GB") or DEFAULT_LIMIT_GB)
    except ValueError:
        raise WorkbenchError("WORKBENCH_CACHE_GB is not a number. Set it to a size in GB.") from None
    root = cache_folder("bulk")
    folders = sorted(root.iterdir(), key=lambda folder: folder.stat().st_mtime)
    # Hidden files are still being written, perhaps by another rank.
    sizes = {folder: sum(file.stat().st_size for file in folder.glob("*/[!.]*")) for folder in folders}
    for folder in folders:
        if folder.name != digest(analysis) and sum(sizes.values()) + needed > limit:
            shutil.rmtree(folder, ignore_errors=True)
            del sizes[folder]
    require_disk(root, needed, "The cache, whose place WORKBENCH_CACHE sets,")
