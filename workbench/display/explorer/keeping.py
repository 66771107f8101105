"""Keeping what was clicked together, so that it is still there after the kernel restarts."""

import os
import threading
from contextlib import suppress

from workbench.display.explorer.solution import Solution
from workbench.display.explorer.state import ExplorerState
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.util.files import digest

_QUIET_SECONDS = 0.3  # So that a drag is saved once.


class Keeper:
    """A recipe in the cache for each notebook and opening state. Python's calls alone are not kept: they run again."""

    def __init__(self, first: Solution, cache: Cache) -> None:
        # Jupyter's server sets this. nbconvert and papermill do not, so their runs never depend on clicks.
        self.notebook = os.environ.get("JPY_SESSION_NAME")
        self._name = f"{digest(self.notebook, first.sensitivity.key, first.arguments)}.json"
        self._cache, self._first, self._kept = cache, first, first
        self._timer: threading.Timer | None = None
        self._saving = threading.Lock()

    def recipe(self) -> Recipe | None:
        with suppress(OSError):
            if (path := self._cache.root / "explorer" / self._name).is_file():
                return Recipe.load(path)
        return None

    def follow(self, state: ExplorerState) -> None:
        if state.clicked and state.solution is not self._kept:
            if self._timer:
                self._timer.cancel()
            self._kept, self._timer = state.solution, threading.Timer(_QUIET_SECONDS, self._save)
            self._timer.start()

    def resume_from(self, solution: Solution) -> None:
        self._kept = solution

    def _save(self) -> None:
        with self._saving, suppress(OSError, WorkbenchError):  # The explorer works without a cache.
            path, solution = self._cache.folder("explorer") / self._name, self._kept
            if solution is self._first:
                path.unlink(missing_ok=True)
            else:
                solution.recipe.save(path)
