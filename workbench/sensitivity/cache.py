"""Finished analyses in the cache, found again by their key."""

import re
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.runtime.cache import Cache
from workbench.runtime.settings import Runtime
from workbench.sensitivity.table import Sensitivity

_ANALYSED = "analyses"  # What `analyze` measured here.
_SEARCHED = "searched"  # What a search was given from elsewhere. `analyze` never takes it for its own.


def store_analysis(sensitivity: Sensitivity, cache: Cache) -> None:
    sensitivity.save(_path(cache, _ANALYSED, sensitivity.key))


def stored_analysis(key: str, cache: Cache) -> Sensitivity | None:
    return _load(cache, _ANALYSED, key)


def keep_for_recipes(sensitivity: Sensitivity, runtime: Runtime) -> None:
    """So that a saved recipe finds its analysis, even one that came from a file or was not cached."""
    if sensitivity.statistics.data_free or not runtime.ranks.first:
        return
    with suppress(OSError, WorkbenchError):  # A search needs no cache, and `quantize` says what it lacks.
        paths = [_path(runtime.cache, folder, sensitivity.key) for folder in (_ANALYSED, _SEARCHED)]
        if not any(path.exists() for path in paths):
            sensitivity.save(paths[-1])


def analysis_for_recipe(key: str, cache: Cache) -> Sensitivity | None:
    return _load(cache, _ANALYSED, key) or _load(cache, _SEARCHED, key)


def _path(cache: Cache, folder: str, key: str) -> Path:
    return cache.folder(folder) / f"{key}.npz"


def _load(cache: Cache, folder: str, key: str) -> Sensitivity | None:
    if re.fullmatch("[0-9a-f]{1,64}", key):  # Keys also come from recipe files.
        with suppress(OSError, WorkbenchError):  # Absent or damaged: it is measured again.
            return Sensitivity.load(cache.root / folder / f"{key}.npz")
    return None
