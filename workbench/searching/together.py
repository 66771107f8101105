"""Several searches of one analysis, whose roundings take one pass of the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.recipe.provenance import Provenance
from workbench.rounding.quantizer import Grids, Quantizer
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FULL
from workbench.searching.allocator import Allocator
from workbench.searching.procedure import Wanted, candidates_for, search_among, unmeasured_result, wanted_for
from workbench.searching.result import SearchResult
from workbench.searching.settings import Goal, StudySettings
from workbench.searching.sharing import Share
from workbench.searching.space import Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.util.units import parse_budget

MOST_MEMBERS = 24
Budget = str | float | None


class Member(NamedTuple):
    space: Space
    goal: Goal


def named_members(targets: Sequence[str], budgets: Sequence[Budget]) -> dict[str, tuple[str, Budget]]:
    """Each target at each budget, under a name that serves for a folder and as the end of a Hub id."""
    if not 1 <= (count := len(targets) * len(budgets)) <= MOST_MEMBERS:
        raise WorkbenchError(f"These targets and budgets make {count} checkpoints. Give 1 to {MOST_MEMBERS}.")
    members: dict[str, tuple[str, Budget]] = {}
    seen: set[object] = set()
    for target, budget in product((target_named(target).name for target in targets), budgets):
        parsed = None if budget is None else parse_budget(budget)
        size = re.sub(r"[^\w.]", "", str(budget).replace("%", "pct").replace(",", "."), flags=re.ASCII).rstrip(".")
        name = target if budget is None else f"{target}-{size}"
        if not seen.isdisjoint(keys := {name.lower(), (target, parsed)}):
            raise WorkbenchError(f"{name} is asked for twice. Give each budget and each target once.")
        seen |= keys
        members[name] = target, budget
    return members


def search_together(
    model: Model, sensitivity: Sensitivity, members: Mapping[str, Member], rounding: str | None, study: StudySettings
) -> dict[str, SearchResult]:
    """Unless trials are asked for, each result is what trial 0 would be: the knapsack on measured prices."""
    plans: dict[str, tuple[list[Share], Wanted]] = {}
    for name, (space, goal) in members.items():
        candidates = candidates_for(model, sensitivity, space, goal, rounding, study)
        sensitivity = candidates[0].allocator.sensitivity  # With the prices of this target too.
        plans[name] = candidates, wanted_for(model, candidates, goal, measuring=study.trials != 0)
    quantizers = _rounded(model, plans, measuring=study.trials != 0)
    results = {}
    for name, (candidates, wanted) in plans.items():
        (allocator, budget, _), goal = candidates[0], members[name].goal
        if study.trials is None and not study.steered and goal.budget is not None:
            ratios = quantizers[name].kl_ratios(wanted.options)
            priced = allocator.sensitivity.with_kl_ratios(allocator.rounding, ratios)
            offered = allocator.space.restricted(wanted.options) if ratios else allocator.space
            allocator = Allocator(offered, priced.with_correction(allocator.rounding, None), allocator.rounding)
            results[name] = unmeasured_result(allocator, budget, goal, study, Provenance(measured_prices=True))
        else:
            own = replace(study, trials=1) if study.trials is None and not study.steered else study
            results[name] = search_among(model, candidates, goal, own)
    return results


def _rounded(model: Model, plans: Mapping[str, tuple[list[Share], Wanted]], measuring: bool) -> dict[str, Quantizer]:
    """Round all that any member's search, checkpoint or evaluation will read."""
    quantizers: dict[str, Quantizer] = {}
    passes: dict[Model, tuple[Quantizer, list[Grids]]] = {}
    for name, (candidates, wanted) in plans.items():
        allocator = candidates[0].allocator
        rounding, shaped = rounding_named(allocator.rounding), model.matching(allocator.space.layout)
        quantizer = quantizers[name] = Quantizer(shaped, allocator.space.target, rounding, allocator.sensitivity)
        if not (rounding.needs_hessians or (measuring and rounding.needs_analysis)):
            continue
        _, grids = passes.setdefault(shaped, (quantizer, []))
        grids.append(quantizer.grids(wanted.options))
        if rounding.needs_hessians:
            later = {x: {assignment.get(x.name, FULL) for assignment in wanted.later} for x in wanted.options}
            grids.append(quantizer.grids(later))
    for quantizer, grids in passes.values():
        quantizer.prepare(*grids)
    return quantizers
