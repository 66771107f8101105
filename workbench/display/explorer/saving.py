"""Keeping an explorer's state, and opening it again as it was on the screen.

A state is its recipe and its predictions. Refining changes those, so they are kept in the cache beside the recipe.
"""

import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pydantic

from workbench.display.explorer.solution import ExplorerSolution, ModelProvider, Problem
from workbench.errors import WorkbenchError
from workbench.recipe.provenance import without
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.schemes.custom import stored_schemes
from workbench.schemes.scheme import ALL, DEFAULT_GROUP_SIZES, Scheme
from workbench.searching.procedure import rounding_for
from workbench.searching.space import Constraints
from workbench.sensitivity.metrics import recorded_metric
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import digest, read_json_object, write_json

_FOLDER = "explorer"
_PREDICTIONS = "predictions"  # A key of the provenance of the last clicks.
_QUIET_SECONDS = 0.3  # So that a drag is saved once.


class _Predictions(pydantic.BaseModel):
    ratios: list[tuple[str, Scheme, dict[str, pydantic.FiniteFloat]]]  # As `Sensitivity.kl_ratios`, by layer.
    measured_by: tuple[str, ...]

    @classmethod
    def of(cls, solution: ExplorerSolution) -> "_Predictions":
        layers = solution.sensitivity.layers
        ratios = [
            (rounding, scheme, {layers[row].name: float(own[row]) for row in np.flatnonzero(np.isfinite(own))})
            for (rounding, scheme), own in solution.sensitivity.kl_ratios.items()
        ]
        return cls(ratios=ratios, measured_by=solution.problem.measured_by)

    def put_into(self, sensitivity: Sensitivity) -> Sensitivity:
        sensitivity = replace(sensitivity, kl_ratios={})
        for rounding, scheme, own in self.ratios:
            sensitivity = sensitivity.with_kl_ratios(rounding, {(name, scheme): x for name, x in own.items()})
        return sensitivity


def _place(recipe: Recipe, cache: Cache) -> Path:
    """It is named after what a recipe keeps when it is written into a checkpoint."""
    facts = recipe.facts.model_dump(include={"analysis", "metric", "schemes_hash", "budget_bytes", "predicted_kl"})
    return cache.root / _FOLDER / _PREDICTIONS / f"{digest(facts)}.json"


def keep_predictions(solution: ExplorerSolution, cache: Cache) -> None:
    with suppress(OSError, WorkbenchError):  # The explorer works without a cache.
        write_json(_place(solution.recipe, cache), _Predictions.of(solution).model_dump())


def reopened(recipe: Recipe, sensitivity: Sensitivity, access: ModelProvider, study: Any = None) -> ExplorerSolution:
    """Return the state of a recipe. A result that comes with its `study` has its own predictions."""
    kept = None
    with suppress(OSError, WorkbenchError, pydantic.ValidationError):  # Then they are the analysis's.
        stored = recipe.provenance.get(_PREDICTIONS) or read_json_object(_place(recipe, access.runtime.cache))
        kept = None if study else _Predictions.model_validate(stored)
    if kept:
        sensitivity = kept.put_into(sensitivity.matching(recipe.as_written(sensitivity.layout)))
    rounding = None if recipe.rounding == rounding_for(None, sensitivity) else recipe.rounding
    problem = Problem.of(sensitivity, constraints_of(recipe), rounding, access)
    solution = ExplorerSolution.following(problem, recipe, study)
    if kept:
        return replace(solution, problem=replace(problem, measured_by=kept.measured_by))
    is_measured = recipe.facts.trials or recipe.facts.measured_prices
    return replace(solution, problem=problem.measured_at(solution)) if is_measured else solution


def constraints_of(recipe: Recipe | None) -> Constraints:
    """A menu that is the target's usual one counts as not chosen, so that another target brings its own."""
    if recipe is None:
        return Constraints()
    keys = {"bits", "group_sizes", "pins", "act_bits", "embedding"}
    menu, rules = recipe.facts.model_dump(include=keys, exclude_none=True), recipe.configured_target.rules
    custom = tuple(stored_schemes(recipe.layer_map.context.custom))
    if menu.get("group_sizes") == list(rules.group_sizes if recipe.facts.all_schemes else DEFAULT_GROUP_SIZES):
        del menu["group_sizes"]
    if recipe.facts.all_schemes:
        menu["bits"] = ALL
    elif not custom and menu.get("bits") == [bits for bits in rules.default_bits if bits in (*rules.widths, 16)]:
        del menu["bits"]
    menu |= {"fp8_cache": tuple(recipe.layer_map.context.fp8_cache), "runtime": recipe.runtime, "custom": custom}
    menu["head"] = recipe.head_option
    return Constraints(
        recipe.target, fuse=recipe.fuse, tensor_parallel=recipe.tensor_parallel, capability=recipe.capability, **menu
    )


def is_same_state(kept: Recipe, shown: Recipe) -> bool:
    return replace(kept, provenance=without(kept.provenance, _PREDICTIONS)) == shown


class Clicks:
    """Where the widget was last left on one analysis, whichever notebook and arguments opened it."""

    _unsaved: ClassVar[dict[Path, ExplorerSolution]] = {}
    _saving: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, sensitivity: Sensitivity, cache: Cache) -> None:
        self._analysis, self._metric = sensitivity.key, sensitivity.metric
        self._path = cache.root / _FOLDER / f"{digest(self._analysis, self._metric.name)}.json"

    def last(self) -> Recipe | None:
        """The folder is searched, since release cfeaaba named its files after the notebook."""
        self._save()
        with suppress(OSError):
            for path in sorted(self._path.parent.glob("*.json"), key=lambda own: -own.stat().st_mtime_ns):
                with suppress(WorkbenchError):
                    if self._analysis in path.read_text(encoding="utf-8"):
                        recipe = Recipe.load(path)
                        if (recipe.facts.analysis, recorded_metric(recipe.facts)) == (self._analysis, self._metric):
                            return recipe
        return None

    def keep(self, solution: ExplorerSolution) -> None:
        is_due, self._unsaved[self._path] = self._path in self._unsaved, solution
        if not is_due:
            threading.Timer(_QUIET_SECONDS, self._save).start()

    def _save(self) -> None:
        with self._saving, suppress(OSError, WorkbenchError):  # The explorer works without a cache.
            if solution := self._unsaved.pop(self._path, None):
                provenance = {**solution.recipe.provenance, _PREDICTIONS: _Predictions.of(solution).model_dump()}
                replace(solution.recipe, provenance=provenance).save(self._path)
