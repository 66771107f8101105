"""`search`: the best recipe within a budget, or the smallest under a cap on KL."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError, warn
from workbench.model.memory import memory_limit
from workbench.recipe.baselines import Baselines
from workbench.recipe.recipe import Recipe
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, FULL, Assignment, Scheme, rounding_named
from workbench.searching.allocator import Allocator
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity import cache
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import PathLike, digest

if TYPE_CHECKING:
    from workbench.searching.evaluator import TrialEvaluator
    from workbench.searching.studies import Storage
    from workbench.searching.trials import OnTrial

DEFAULT_TRIALS = 8
DEFAULT_ROUNDING = "gptq"


def search(
    sensitivity: Sensitivity | PathLike,
    budget: str | float | None = None,
    bits: Sequence[int] | None = None,
    target: str | None = None,
    *,
    max_kl: float | None = None,
    group_sizes: Sequence[int] = DEFAULT_GROUP_SIZES,
    rounding: str | None = None,
    trials: int = DEFAULT_TRIALS,
    pins: Mapping[str, int] | None = None,
    fuse: bool = True,
    tensor_parallel: int = 1,
    head: bool = False,
    act_bits: int = 16,
    start: Recipe | PathLike | None = None,
    storage: "Storage" = None,
    on_trial: "OnTrial | None" = None,
    model: PathLike | None = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> SearchResult:
    """Give each fused group a width and a group size, within `budget` or under `max_kl` nats.

    Trial 0 is the exact knapsack on predicted KL; with `trials=0` that is the answer, and no model is run.
    Trials are measured on validation text, and the best replaces trial 0 only if it also wins on fresh text.
    `pins` maps patterns to bits, `head` also searches an untied head, and `act_bits=4` rounds NVFP4's inputs too.
    `start` is a recipe or another tool's config to compare with and to try as a trial; its target and size are
    the defaults. Otherwise the target is autoround, and `bits` are the target's usual widths.
    `storage` is a file or URL for the study: the same search resumes it, up to `trials` in all.
    """
    sensitivity, given = Sensitivity.load(sensitivity), None
    if start is not None:
        recipe = Recipe.load(start).changed(target=target, fuse=fuse, tensor_parallel=tensor_parallel)
        target, given = recipe.target, recipe.fitted(sensitivity.layout, repair=True)
        act_bits = min(act_bits, given.target.act_bits)
        budget = given.size.bytes if budget is None and max_kl is None else budget
        if trials == 1:
            raise WorkbenchError("A starting recipe is tried as trial 1. Use at least 2 trials, or 0 to compare only.")
    require_goal(budget, max_kl, trials)
    constraints = Constraints(
        target or "autoround", bits, group_sizes, pins or {}, fuse, tensor_parallel, head, act_bits
    )
    space = Space(sensitivity.layout, constraints)
    rounding, memory = rounding_for(space, rounding, sensitivity), memory_limit(max_memory)
    trials = 0 if sensitivity.statistics.data_free else trials
    limit = None if budget is None else space.budget_bytes(budget)
    seeded = given.assignment if given else None
    sensitivity = scored(sensitivity, space, model, device, trials > 0, trust_remote_code, seeded, memory)
    allocator = Allocator(space, sensitivity, rounding)
    baselines = Baselines(space.layout, space.target, space.bits, group_sizes, fuse, tensor_parallel, given)
    facts: dict[str, Any] = {"budget": str(budget)} if max_kl is None else {"max_kl": max_kl}
    facts |= {"seed": seed, "trials": 0}
    estimate = limit or allocator.smallest_under(max_kl or 0.0)
    if not trials:
        return _result(allocator, allocator.solve(estimate), facts | {"budget_bytes": estimate}, None, baselines)

    from workbench.rounding.quantizer import Quantizer
    from workbench.searching.evaluator import TrialEvaluator
    from workbench.searching.studies import finished, open_storage, open_study, quiet_optuna
    from workbench.searching.trials import run_trials

    with quiet_optuna():
        opened = open_storage(storage)
        source = sensitivity.source(model)
        quantizer = Quantizer(source, space.target, rounding, sensitivity, device, trust_remote_code, memory)
        # The baselines are rounded in the same pass, since the evaluation will want them.
        others = [baseline.assignment for baseline in (*baselines.at(estimate), *baselines.around(estimate))]
        evaluator = TrialEvaluator(allocator, quantizer, _options(allocator, limit, others, seeded))
        limit = limit or _smallest_measured(evaluator, max_kl or 0.0)
        problem = {**sensitivity.origin, **asdict(space.constraints), "rounding": rounding, "budget_bytes": limit}
        problem["start"] = seeded and digest(seeded)
        study = open_study(opened, problem, ["KL on validation text"], seed)
        winner = run_trials(study, evaluator, limit, trials, seeded, on_trial)
    facts |= {"budget_bytes": limit, "trials": len(finished(study)), "winning_trial": winner.trial}
    figures = {"measured_kl": winner.kl, "knapsack_kl": winner.knapsack_kl}
    figures["predicted_kl"] = evaluator.allocator.predict(winner.choice)  # As it was before any KL was measured.
    facts |= {name: float(f"{value:.4g}") for name, value in figures.items()}
    calibrated = evaluator.calibrated(winner.choice, winner.kl)
    return _result(calibrated, winner.choice, facts, study, baselines)


def require_goal(budget: object, max_kl: float | None, trials: int) -> None:
    if (budget is None) == (max_kl is None):
        raise WorkbenchError("Give either a budget (--budget 128MB) or a cap on KL (--max-kl 0.05).")
    if max_kl is not None and not max_kl > 0:
        raise WorkbenchError(f"The cap on KL is {max_kl}. Give a number of nats above zero.")
    if trials < 0:
        raise WorkbenchError(f"The number of trials is {trials}. Give 0 or more.")


def rounding_for(space: Space, asked: str | None, sensitivity: Sensitivity) -> str:
    rounding = rounding_named(asked or DEFAULT_ROUNDING)
    if sensitivity.statistics.data_free:
        if asked and rounding != "rtn":
            raise WorkbenchError("A data-free analysis serves the rtn rounding only. Analyze with text.")
        return "rtn"
    if space.target.writes_weights:
        return rounding
    if asked and rounding != "rtn":
        warn(f"The {space.target.name} weights are rounded by its own tool, so rtn is priced in place of {rounding}.")
    return "rtn"


def scored(
    sensitivity: Sensitivity,
    space: Space,
    model: PathLike | None,
    device: str,
    needs_model: bool = False,
    trust_remote_code: bool = False,
    also: Assignment | None = None,
    max_memory: int | None = None,
) -> Sensitivity:
    """With every option of `space`, and `also`, scored from the weights, or estimated if those are not at hand."""
    wanted = space.options()
    for name, scheme in (also or {}).items():
        layer = space.layout.by_name[name]
        wanted[layer] = sorted({*wanted.get(layer, ()), scheme})
    missing = sensitivity.unscored(wanted)
    schemes = {*(s for decision in space.decisions for s in decision.schemes), *(also or {}).values()}
    unpriced = {s for found in missing.values() for s in found} | {s for s in schemes if sensitivity.lacks_inputs([s])}
    if not unpriced:
        return sensitivity
    try:
        source = sensitivity.source(model)
    except WorkbenchError as error:
        if needs_model or model is not None:
            raise
        labels = ", ".join(scheme.label for scheme in sorted(unpriced))
        warn(f"The costs of {labels} are estimated from other schemes, as the weights are not at hand. {error}")
        return sensitivity
    sensitivity = sensitivity.with_inputs(schemes, source, device, trust_remote_code, max_memory)
    return sensitivity.with_scores(space.target, missing, source, device)


def _options(
    allocator: Allocator, budget: int | None, others: Sequence[Assignment], start: Assignment | None
) -> dict[Layer, set[Scheme]]:
    """What to round. Without a budget, any option may turn out to be needed."""
    offered = allocator.space.options()
    options = allocator.shortlist(budget) if budget else {layer: set(found) for layer, found in offered.items()}
    for layer, schemes in options.items():
        schemes |= {assignment.get(layer.name, FULL) for assignment in others}
    for decision in allocator.space.decisions if start else ():
        wanted = max((start or {}).get(layer.name, FULL) for layer in decision.layers)
        for layer in decision.layers:
            options[layer] |= {scheme for scheme in decision.schemes if scheme.bits == wanted.bits}
    return options


def _smallest_measured(evaluator: "TrialEvaluator", max_kl: float) -> int:
    """Scale predictions by measurements until the smallest size that really stays under the cap is found."""
    allocator, passing = evaluator.allocator, []
    largest = allocator.space.largest.bytes
    least, aim = allocator.predict(allocator.solve(largest)), max_kl
    for attempt in range(12):
        size = allocator.smallest_under(max(aim, least))
        choice = allocator.solve(size)
        measured = max(evaluator.kl(choice), evaluator.kl(choice, "confirmation"), 1e-12)
        if measured <= max_kl:
            passing.append(size)
        if passing and (attempt >= 3 or 0.95 * max_kl < measured <= max_kl):
            break
        aim *= 0.98 ** (attempt + 1) * max_kl / measured
    if not passing:
        raise WorkbenchError(f"No recipe measured under a KL of {max_kl:.3g}. Raise the cap, or allow 16 in --bits.")
    return min(passing)


def _result(
    allocator: Allocator, choice: list[int], facts: Mapping[str, Any], study: Any, baselines: Baselines
) -> SearchResult:
    space = allocator.space
    cache.remember(allocator.sensitivity)
    size = space.size(choice)
    predict = partial(allocator.sensitivity.total_kl, rounding=allocator.rounding)
    compared = [b._replace(predicted_kl=predict(b.assignment)) for b in baselines.at(size.bytes)]
    notes = space.notes + space.target.advice(set(space.assignment(choice).values()), space.layout)
    if allocator.sensitivity.statistics.data_free:
        notes.append("Data-free: KL is a rough estimate from weight error and role priors, and no trial was run.")
    return SearchResult(allocator.recipe(choice, facts), study, compared, size, notes, allocator, choice)
