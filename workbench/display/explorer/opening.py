"""The explorer's first state, from whatever it was opened on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workbench.display.explorer.access import Access
from workbench.display.explorer.solution import Problem, Solution
from workbench.errors import WorkbenchError
from workbench.recipe.recipe import Recipe
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.table import SENSITIVITY_FILE, Sensitivity
from workbench.util.files import PathLike, as_path


def first_solution(
    opened: Sensitivity | SearchResult | PathLike,
    budget: str | float | None,
    given: Mapping[str, Any],
    rounding: str | None,
    access: Access,
) -> Solution:
    """`given` holds the rules that the user set."""
    sensitivity, recipe = _contents(opened)
    constraints = replace(_constraints_of(recipe), **given)
    problem = Problem.of(sensitivity, constraints, rounding or (recipe.rounding if recipe else None), access)
    if recipe and not given and rounding is None and budget is None:
        return Solution.following(problem, recipe, getattr(opened, "study", None))
    if budget is None:
        budget = recipe.provenance.get("budget_bytes") if recipe else None
    return Solution.solved(problem, _telling_budget(problem.space) if budget is None else budget)


def _contents(opened: Sensitivity | SearchResult | PathLike) -> tuple[Sensitivity, Recipe | None]:
    if isinstance(opened, SearchResult):
        return opened.sensitivity, opened.recipe
    if isinstance(opened, Sensitivity):
        return opened, None
    if not (isinstance(opened, str) or hasattr(opened, "__fspath__")):
        raise WorkbenchError(f"Cannot explore a {type(opened).__name__}. Give the result of `analyze` or `search`.")
    if not (path := as_path(opened)).is_dir():
        return Sensitivity.load(path), None
    sensitivity = Sensitivity.load(path / SENSITIVITY_FILE)
    recipe = Recipe.load(path / "recipe.json") if (path / "recipe.json").is_file() else None
    from_here = recipe and recipe.provenance.get("analysis") == sensitivity.provenance["analysis"]
    return sensitivity, recipe if from_here else None


def _constraints_of(recipe: Recipe | None) -> Constraints:
    if recipe is None:
        return Constraints()
    recorded = ("bits", "group_sizes", "pins", "head", "act_bits")
    menu = {key: recipe.provenance[key] for key in recorded if key in recipe.provenance}
    return Constraints(recipe.target, fuse=recipe.fuse, tensor_parallel=recipe.tensor_parallel, **menu)


def _telling_budget(space: Space) -> int:
    """A size at which the map shows a mix: a quarter of the way to the widest quantized recipe."""
    widest = [max(range(len(d.schemes)), key=lambda i: (d.schemes[i].quantized, d.sizes[i])) for d in space.decisions]
    low = space.smallest.bytes
    return low + max(0, space.size(widest).bytes - low) // 4
