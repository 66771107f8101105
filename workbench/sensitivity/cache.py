"""Finished analyses, found again by the content of model, text and settings."""

import re
from contextlib import suppress
from weakref import WeakValueDictionary

from workbench.errors import WorkbenchError
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import cache_folder

# So that a recipe finds the analysis it came from, even one that was loaded from a file or never cached.
_in_memory: WeakValueDictionary[str, Sensitivity] = WeakValueDictionary()


def remember(sensitivity: Sensitivity, on_disk: bool = False) -> None:
    key = sensitivity.provenance["analysis"]
    _in_memory[key] = sensitivity
    if on_disk:
        sensitivity.save(cache_folder("analyses") / f"{key}.npz")


def stored(key: str) -> Sensitivity | None:
    if re.fullmatch("[0-9a-f]{1,64}", key):  # Keys also come from recipe files.
        with suppress(WorkbenchError):  # Absent or damaged: it is measured again.
            return Sensitivity.load(cache_folder("analyses") / f"{key}.npz")
    return None


def recall(key: str) -> Sensitivity | None:
    return _in_memory.get(key) or stored(key)
