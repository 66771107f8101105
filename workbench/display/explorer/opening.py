"""`explore`: the explorer's first state, from whatever it was opened on."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.checkpoint.opening import ModelLike
from workbench.checkpoint.repository import RECIPE_FILE
from workbench.display.explorer.explorer import Explorer
from workbench.display.explorer.saving import Clicks, constraints_of, reopened
from workbench.display.explorer.solution import ExplorerSolution, ModelProvider, Problem, Worker
from workbench.display.explorer.state import ExplorerState, Message, StateStore, reworded
from workbench.errors import WorkbenchError, collected_notes, warn
from workbench.model.model import base_path
from workbench.recipe.recipe import Recipe
from workbench.runtime.cache import Cache
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import Bits
from workbench.schemes.scheme import Pin
from workbench.searching.options import SearchOptions
from workbench.searching.procedure import Search, run_searches
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.lookup import SENSITIVITY_FILE, find_analysis, keep_for_recipes
from workbench.sensitivity.metrics import recorded_metric
from workbench.sensitivity.table import Sensitivity
from workbench.targets.loading import Capability
from workbench.util.files import PathLike, as_path
from workbench.util.options import with_shared_options


class Opened(NamedTuple):
    sensitivity: Sensitivity
    recipe: Recipe | None = None
    study: Any = None


@with_shared_options
def explore(
    sensitivity: Sensitivity | SearchResult | Recipe | PathLike,
    budget: str | float | None = None,
    bits: Bits | None = None,
    target: str | None = None,
    *,
    gpu_memory: str | int | None = None,
    context: int | None = None,
    group_sizes: Sequence[int] | None = None,
    rounding: str | None = None,
    pins: Mapping[str, Pin] | None = None,
    fuse: bool | None = None,
    tensor_parallel: int | None = None,
    capability: Capability | None = None,
    runtime: str | None = None,
    head: bool | None = None,
    embedding: bool | None = None,
    act_bits: int | None = None,
    gguf_base: PathLike | None = None,
    llama_cpp: PathLike | None = None,
    resume: bool = False,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> Explorer:
    """Open the explorer, which shows as a widget in Jupyter. Only refining, measuring and writing need the model.

    Options that are left out are those of the given search, or else the defaults of `search`. The budget then
    starts a quarter of the way from the narrowest width to 8 bits.

    Args:
        sensitivity: An analysis or its file, a search result, a searched recipe or its file, or the folder of a
            `run`, of a checkpoint or of the Save recipe button.
        resume: Start from the last clicks on this analysis, as after a restart. Otherwise the widget only offers
            them, and the explorer is what these arguments say.
        model: The analysed model, if it is no longer where it was.

    Returns:
        An explorer. Each of its controls is a method, and `.recipe` is always the current one.

    Raises:
        WorkbenchError: If the budget is below the smallest size, or a pin matches no layer.

    Example:
        >>> wb.explore(sens, "6bpw").size.bpw <= 6
        True
    """
    given = dict(locals())
    hardware, base = Runtime.of(device, max_memory, trust_remote_code, llama_cpp), base_path(gguf_base, "gguf")
    opened = _contents_of(sensitivity, hardware.cache)
    access = ModelProvider(opened.sensitivity.reference(model, tokenizer), hardware, base)
    with collected_notes() as notes:
        if gpu_memory is None and context is None:
            solution = _first_solution(opened, given, access)
        else:
            solution = _for_machine(opened, given, access)
    keep_for_recipes(solution.sensitivity, access.runtime)
    clicks = Clicks(solution.sensitivity, hardware.cache)
    state = ExplorerState(solution, solution, message=Message(" ".join(map(reworded, notes))), offer=clicks.last())
    explorer = Explorer(StateStore(state), Worker(access, seed), clicks, _view)
    if resume and state.offer:
        explorer.restore()
    return explorer


def _view(explorer: Explorer, store: StateStore) -> Any:
    """Import the widgets only once an explorer is displayed."""
    from workbench.display.explorer.view import View

    return View(explorer, store)


def _first_solution(opened: Opened, given: Mapping[str, Any], access: ModelProvider) -> ExplorerSolution:
    """`given` holds the arguments of `explore`."""
    (sensitivity, recipe, study), budget = opened, given.get("budget")
    rounding = given.get("rounding") or (recipe.rounding if recipe else None)
    if recipe and all(given.get(name) is None for name in ("budget", "rounding", *Constraints.__dataclass_fields__)):
        return reopened(recipe, sensitivity, access, study)
    problem = Problem.of(sensitivity, constraints_of(recipe).changed(given), rounding, access)
    if budget is None:
        budget = recipe.facts.budget_bytes if recipe else None
    if (wider := problem.space.reaching(budget)) is not problem.space:
        problem = Problem.of(sensitivity, wider.constraints, rounding, access)
    return ExplorerSolution.solved(problem, _telling_budget(problem.space) if budget is None else budget)


def _for_machine(opened: Opened, given: Mapping[str, Any], access: ModelProvider) -> ExplorerSolution:
    """The KV cache is settled here, and the budget that can then be moved is that of the weights."""
    sensitivity, recipe, _ = opened
    rounding = given["rounding"] or (recipe.rounding if recipe else None)
    settled = {"rounding": rounding, "fp8_cache": (), "trials": 0, "seed": 0, "gguf_base": None}
    options = SearchOptions.of({**given, **settled}, constraints_of(recipe))
    layout = access.layout_for(sensitivity, options.constraints.target)
    space = Space(layout, options.constraints, sensitivity.metric)
    with access.opened() as model:
        [found] = run_searches(model, sensitivity, Search(space, options))
    problem = Problem.of(found.sensitivity, found.space.constraints, rounding, access)
    return ExplorerSolution.following(problem, found.recipe)


def _contents_of(subject: Sensitivity | SearchResult | Recipe | PathLike, cache: Cache) -> Opened:
    if isinstance(subject, Recipe):
        return _with_analysis(subject, None, cache)
    if isinstance(subject, SearchResult):
        return Opened(subject.sensitivity.as_analysed, subject.recipe, subject.study)
    if isinstance(subject, Sensitivity):
        return Opened(subject.as_analysed)
    if not isinstance(subject, str | os.PathLike):
        raise WorkbenchError(f"Cannot explore a {type(subject).__name__}. Give the result of `analyze` or `search`.")
    if (path := as_path(subject)).suffix.lower() == ".json" and not path.is_dir():
        return _with_analysis(Recipe.load(path), path.parent, cache)
    if not path.is_dir():
        return Opened(Sensitivity.load(path))
    if (path / RECIPE_FILE).is_file():
        return _with_analysis(Recipe.load(path), path, cache)
    recipe = Recipe.load(path / "recipe.json") if (path / "recipe.json").is_file() else None
    if recipe and not (path / SENSITIVITY_FILE).exists():
        return _with_analysis(recipe, path, cache)
    sensitivity = Sensitivity.load(path / SENSITIVITY_FILE)
    if recipe and (recipe.facts.analysis, recorded_metric(recipe.facts)) != (sensitivity.key, sensitivity.metric):
        warn(f"{path / 'recipe.json'} is not opened, since it was searched on another analysis than the one beside it.")
        return Opened(sensitivity)
    return Opened(sensitivity, recipe)


def _with_analysis(recipe: Recipe, near: Path | None, cache: Cache) -> Opened:
    if not recipe.facts.analysis or recipe.facts.bits is None:
        raise WorkbenchError("This recipe was not searched here, so it has no analysis. Open one, from `analyze`.")
    if (
        found := find_analysis(
            recipe.facts.analysis, cache, recipe.analysis, near=near, metric=recorded_metric(recipe.facts)
        )
    ) is None:
        raise WorkbenchError("The recipe's analysis is not in the cache. Put its sensitivity.npz beside the recipe.")
    return Opened(found.as_analysed, recipe)


def _telling_budget(space: Space) -> int:
    """A size at which the map shows a mix: a quarter of the way to the widest quantized recipe."""
    widest = [max(range(len(d.schemes)), key=lambda i: (d.schemes[i].quantized, d.sizes[i])) for d in space.decisions]
    low = space.smallest.bytes
    return low + max(0, space.size(widest).bytes - low) // 4
