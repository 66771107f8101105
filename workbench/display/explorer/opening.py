"""The explorer's first state, from whatever it was opened on."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.display.explorer.access import Access
from workbench.display.explorer.solution import Problem, Solution
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.util.files import PathLike, as_path


class Opened(NamedTuple):
    sensitivity: Sensitivity
    recipe: Recipe | None = None
    study: Any = None


def first_solution(
    opened: Opened, budget: str | float | None, given: Mapping[str, Any], rounding: str | None, access: Access
) -> Solution:
    """`given` holds the constraints that the user set."""
    sensitivity, recipe, study = opened
    constraints = replace(_constraints_of(recipe), **given)
    problem = Problem.of(sensitivity, constraints, rounding or (recipe.rounding if recipe else None), access)
    if recipe and not given and rounding is None and budget is None:
        return Solution.following(problem, recipe, study)
    if budget is None:
        budget = recipe.facts.budget_bytes if recipe else None
    return Solution.solved(problem, _telling_budget(problem.space) if budget is None else budget)


def contents_of(subject: Sensitivity | SearchResult | PathLike) -> Opened:
    if isinstance(subject, SearchResult):
        return Opened(subject.sensitivity, subject.recipe, subject.study)
    if isinstance(subject, Sensitivity):
        return Opened(subject)
    if not isinstance(subject, str | os.PathLike):
        raise WorkbenchError(f"Cannot explore a {type(subject).__name__}. Give the result of `analyze` or `search`.")
    if not (path := as_path(subject)).is_dir():
        return Opened(Sensitivity.load(path))
    sensitivity = Sensitivity.load(path / SENSITIVITY_FILE)
    recipe = Recipe.load(path / "recipe.json") if (path / "recipe.json").is_file() else None
    return Opened(sensitivity, recipe if recipe and recipe.facts.analysis == sensitivity.key else None)


def _constraints_of(recipe: Recipe | None) -> Constraints:
    if recipe is None:
        return Constraints()
    menu = recipe.facts.model_dump(include={"bits", "group_sizes", "pins", "head", "act_bits"}, exclude_none=True)
    return Constraints(recipe.target, fuse=recipe.fuse, tensor_parallel=recipe.tensor_parallel, **menu)


def _telling_budget(space: Space) -> int:
    """A size at which the map shows a mix: a quarter of the way to the widest quantized recipe."""
    widest = [max(range(len(d.schemes)), key=lambda i: (d.schemes[i].quantized, d.sizes[i])) for d in space.decisions]
    low = space.smallest.bytes
    return low + max(0, space.size(widest).bytes - low) // 4
