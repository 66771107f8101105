"""Where finished analyses are kept, and the one way to find one again by its key."""

import re
from contextlib import suppress
from itertools import chain
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.runtime.cache import Cache
from workbench.runtime.settings import Runtime
from workbench.sensitivity.metrics import Metric
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import digest

SENSITIVITY_FILE = "sensitivity.npz"  # Where `run` leaves it.
_ANALYSED = "analyses"  # What `analyze` measured here.
_SEARCHED = "searched"  # What a search was given from elsewhere. `analyze` never takes it for its own.


def store_analysis(sensitivity: Sensitivity, cache: Cache) -> None:
    sensitivity.save(_path(cache, _ANALYSED, sensitivity.key))


def stored_analysis(key: str, cache: Cache) -> Sensitivity | None:
    return _load(cache, _ANALYSED, key)


def keep_for_recipes(sensitivity: Sensitivity, runtime: Runtime) -> None:
    """Store an analysis, so that a saved recipe finds its analysis, even one that came from a file or was
    not cached.
    """
    if not sensitivity.text or not runtime.ranks.first:
        return
    with suppress(OSError, WorkbenchError):  # A search needs no cache, and `quantize` says what it lacks.
        paths = [_path(runtime.cache, folder, sensitivity.key) for folder in (_ANALYSED, _SEARCHED)]
        if not sensitivity.metric.is_probe:  # Beside ours, and in place of an earlier function of that name.
            sensitivity.save(paths[-1].with_stem(f"{sensitivity.key}-{digest(sensitivity.metric.name)}"))
        elif not any(path.exists() for path in paths):
            sensitivity.save(paths[-1])


def find_analysis(
    key: str | None,
    cache: Cache | None,
    *at_hand: Sensitivity | None,
    near: Path | None = None,
    metric: Metric | None = None,
) -> Sensitivity | None:
    """Return the analysis that a recipe names: one of those `at_hand`, or else from a file, or else from the cache.

    Files are looked for in the folder `near` and the two above it, which is where `run` leaves the analysis of a
    recipe, of a checkpoint, and of a family's checkpoint. Without `metric`, the scores may be by any.
    """
    if not key:
        return None
    folders = [near.resolve(), *near.resolve().parents[:2]] if near else []
    files = (_read(folder / SENSITIVITY_FILE) for folder in folders)
    cached = (_load(cache, folder, key) for folder in (_ANALYSED, _SEARCHED) if cache)
    rescored = map(_read, sorted((cache.root / _SEARCHED).glob(f"{key}-*.npz")) if cache and _is_key(key) else ())
    found = (own for own in chain(at_hand, files, cached, rescored) if own and own.key == key)
    return next((own for own in found if metric in (None, own.metric)), None)


def _path(cache: Cache, folder: str, key: str) -> Path:
    return cache.folder(folder) / f"{key}.npz"


def _load(cache: Cache, folder: str, key: str) -> Sensitivity | None:
    return _read(cache.root / folder / f"{key}.npz") if _is_key(key) else None


def _is_key(key: str) -> bool:
    """Keys also come from recipe files."""
    return bool(re.fullmatch("[0-9a-f]{1,64}", key))


def _read(path: Path) -> Sensitivity | None:
    with suppress(OSError, WorkbenchError):  # It is absent or damaged, and so is measured again.
        return Sensitivity.load(path)
    return None
