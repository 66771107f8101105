"""The steps of a search, once its options are read."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError, warn
from workbench.model.memory import rounded_allowance, rounded_bytes
from workbench.model.model import Model
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Provenance, recorded_kl
from workbench.schemes.roundings import GPTQ, RTN, rounding_named
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.searching.allocator import Allocator, MemorySplit, largest_budget, memory_splits, why_cache_kept
from workbench.searching.objectives import MEAN, Goal, StudySettings
from workbench.searching.result import SearchResult
from workbench.searching.space import Space
from workbench.sensitivity.table import Sensitivity, keep_for_recipes
from workbench.targets import target_named
from workbench.util.console import parse_budget
from workbench.util.files import digest

if TYPE_CHECKING:
    from workbench.rounding.quantizer import Grids, Quantizer
    from workbench.searching.evaluator import TrialEvaluator


# Bringing an analysis up to the menu of a search.

DEFAULT_ROUNDING = GPTQ.name


def rounding_for(asked: str | None, sensitivity: Sensitivity) -> str:
    """The rounding whose costs the search goes by."""
    rounding = rounding_named(asked or DEFAULT_ROUNDING)
    if sensitivity.statistics.data_free:
        if asked and rounding.needs_analysis:
            raise WorkbenchError("A data-free analysis serves the rtn rounding only. Analyze with text.")
        return rounding.name if asked else RTN.name
    return rounding.name


def sized_layout(model: Model | None, sensitivity: Sensitivity, target: str, base: Path | None) -> Layout:
    """The analysed layers, with what makes the target's sizes exact. Without that they are estimated, with a note."""
    chosen, cause, sensitivity = target_named(target), "The model is not at hand.", sensitivity.as_analysed
    if not chosen.codec.needs_source_metadata:
        return sensitivity.layout
    try:
        if model:
            sensitivity.require_model(model)
            return model.layout_for(chosen, base, sensitivity.layout)
    except WorkbenchError as error:
        if base:
            raise
        cause = str(error)
    warn(f"The size of the {chosen.name} file is an estimate, which the written one may exceed. {cause}")
    return sensitivity.layout


def unpriced(sensitivity: Sensitivity, options: Mapping[Layer, Sequence[Scheme]]) -> list[Scheme]:
    """The schemes for which a layer's weights or inputs have no score yet."""
    missing = {scheme for schemes in sensitivity.unscored(options).values() for scheme in schemes}
    return sorted(missing | {scheme for scheme in _schemes_of(options) if sensitivity.lacks_inputs([scheme])})


def ensure_scores(model: Model, sensitivity: Sensitivity, space: Space, also: Assignment | None = None) -> Sensitivity:
    """Return the analysis with every option of `space`, and `also`, scored from the weights.

    If the user gave no model and the analysed one is not at hand, they are left to be estimated.
    """
    options, sensitivity = space.options(), sensitivity.matching(space.layout)
    for name, scheme in (also or {}).items():
        layer = space.layout.by_name[name]
        options[layer] = sorted({*options.get(layer, ()), scheme})
    if not (missing := unpriced(sensitivity, options)):
        return sensitivity
    try:
        sensitivity.require_model(model)
    except WorkbenchError as error:
        if not model.reference.implied:
            raise
        labels = ", ".join(scheme.label for scheme in missing)
        warn(f"The costs of {labels} are estimated from other schemes, as the weights are not at hand. {error}")
        return sensitivity

    from workbench.sensitivity.activations import price_inputs

    model = model.matching(space.layout)
    return price_inputs(model, sensitivity, _schemes_of(options)).scored(model, space.target, options)


def with_cache_prices(model: Model, sensitivity: Sensitivity) -> Sensitivity:
    """This takes one pass of the model."""
    if sensitivity.kv_cache:
        return sensitivity

    from workbench.sensitivity.activations import price_cache

    sensitivity.require_model(model)
    return price_cache(model, sensitivity)


def _schemes_of(options: Mapping[Layer, Sequence[Scheme]]) -> set[Scheme]:
    lists = {id(schemes): schemes for schemes in options.values()}  # Tens of thousands of experts share a few.
    return {scheme for schemes in lists.values() for scheme in schemes}


_FLOAT_GAIN = 0.02  # Less is within the error of the prediction.


class RoundingPlan(NamedTuple):
    """What to round."""

    options: dict[Layer, set[Scheme]]  # For the search.
    later: Sequence[Assignment]  # For the evaluation's baselines.


def search_space(
    model: Model,
    sensitivity: Sensitivity,
    space: Space,
    goal: Goal,
    rounding: str | None,
    study: StudySettings,
    start: Fitted | None = None,
) -> SearchResult:
    """The model is opened only if prices are missing or trials are run."""
    candidates = candidates_for(model, sensitivity, space, goal, rounding, study, start)
    return search_among(model, candidates, goal, study, start)


def candidates_for(
    model: Model,
    sensitivity: Sensitivity,
    space: Space,
    goal: Goal,
    rounding: str | None,
    study: StudySettings,
    start: Fitted | None = None,
) -> list[MemorySplit]:
    """Return the candidates with every option priced, and the best by prediction first."""
    rounding, data_free = rounding_for(rounding, sensitivity), sensitivity.statistics.data_free
    if goal.machine:
        largest_budget(space, goal.machine)
    elif goal.budget is not None:
        space.budget_bytes(goal.budget)
    if data_free and (study.steered or study.trials):
        raise WorkbenchError(
            "Trials are measured on text, and this analysis is data-free. Analyze with text, or leave out --trials, "
            "the objective and the sampler."
        )
    if study.trials != 0 and not data_free:
        held_out = (set(sensitivity.text[split].domains) for split in ("validation", "confirmation"))
        study.objective.require_domains(sensitivity.domains, set(sensitivity.domains) - set.intersection(*held_out))
        sensitivity.require_model(model)
    if not rounding_named(rounding).built_in:  # An earlier search may have measured other code under its name.
        ratios = {key: own for key, own in sensitivity.kl_ratios.items() if key[0] != rounding}
        sensitivity = replace(sensitivity, kl_ratios=ratios).with_correction(rounding, None)
    if space.layout.fp8_cache or (goal.machine and not why_cache_kept(space)):
        sensitivity = with_cache_prices(model.matching(space.layout), sensitivity)
    sensitivity = ensure_scores(model, sensitivity, space, start.assignment if start else None)
    candidates = _candidates(Allocator(space, sensitivity, rounding), goal)
    if space.layout.untied and not (start and start.layout.untied):
        candidates = _unless_tied_is_better(candidates, goal)
    if space.target.rules.everything and space.constraints.act_bits == 16 and not start:
        candidates = _without_needless_floats(candidates, goal)
    keep_for_recipes(candidates[0].allocator.sensitivity, model.runtime)
    return candidates


def search_among(
    model: Model, candidates: Sequence[MemorySplit], goal: Goal, study: StudySettings, start: Fitted | None = None
) -> SearchResult:
    allocator, budget, _ = candidates[0]
    if study.trials == 0 or allocator.sensitivity.statistics.data_free:
        return unmeasured_result(allocator, budget, goal, study, Provenance(), start)
    allocator, choice, measured, trials = _measured(model, candidates, goal, study, start)
    return _result(allocator, choice, _asked(goal, study).updated(measured), trials, goal, start)


def unmeasured_result(
    allocator: Allocator, budget: int, goal: Goal, study: StudySettings, facts: Provenance, start: Fitted | None = None
) -> SearchResult:
    facts = _asked(goal, study).updated(facts).updated(Provenance(budget_bytes=budget))
    return _result(allocator, allocator.solve(budget), facts, None, goal, start)


def rounding_plan(
    model: Model, candidates: Sequence[MemorySplit], goal: Goal, start: Fitted | None = None, measuring: bool = True
) -> RoundingPlan:
    """The baselines are rounded in the search's pass, since the evaluation will want them."""
    (allocator, budget, _), seeded = candidates[0], start.assignment if start else None
    space, plain = allocator.space, allocator.solve(budget)
    baselines, chosen = allocator.baselines(plain, start), space.assignment(plain)
    others = [baseline.assignment for baseline in (*baselines.at(budget), *baselines.around(budget))]
    if measuring:
        options = _options(allocator, () if goal.max_kl else candidates, seeded)
    else:
        options = {x: {chosen.get(x.name, FULL)} for x in space.options()}
    groups = {*space.group_sizes, *(scheme.group_size for scheme in chosen.values())}
    later = others + [baseline.assignment for baseline in baselines.of_equal_size(space.size(plain).bytes, groups)]
    return RoundingPlan(_affordable(options, [chosen, seeded or {}], model), later)


def _asked(goal: Goal, study: StudySettings) -> Provenance:
    facts = Provenance(
        budget=None if goal.budget is None else str(goal.budget), max_kl=goal.max_kl, seed=study.seed, trials=0
    )
    machine = goal.machine
    return facts.updated(Provenance(gpu_memory=machine.gpu_memory, context=machine.context)) if machine else facts


def _candidates(allocator: Allocator, goal: Goal) -> list[MemorySplit]:
    """The best by prediction first. Only a machine gives more than one."""
    if goal.machine:
        return memory_splits(allocator, goal.machine)
    if goal.budget is None:
        budget = allocator.smallest_under(goal.max_kl or 0.0)
    else:  # Again, as options without a price are gone.
        budget = allocator.space.budget_bytes(goal.budget, quiet=True)
    return [MemorySplit(allocator, budget, allocator.predict(allocator.solve(budget)))]


def _unless_tied_is_better(untied: list[MemorySplit], goal: Goal) -> list[MemorySplit]:
    """A second copy of the embedding can cost more than quantizing both saves."""
    allocator, budget, kl = untied[0]
    space = allocator.space
    with suppress(WorkbenchError):  # Tied, the goal or a pin may be out of reach.
        plain = Space(
            space.source, replace(space.constraints, embedding=False, head=False, fp8_cache=()), space.data_free
        )
        plain = plain if goal.machine else plain.with_cache(space.layout.fp8_cache)
        same = goal if goal.budget is None else Goal(budget, None)
        tied = _candidates(Allocator(plain, allocator.sensitivity, allocator.rounding), same)
        if tied[0].budget <= budget if goal.max_kl else tied[0].predicted_kl <= kl:
            for share in tied:
                note = "The embedding stays tied at 16 bits, which here beats untying and quantizing it."
                share.allocator.space.notes = [*share.allocator.space.notes, note]
            return tied
    return untied


def _without_needless_floats(mixed: list[MemorySplit], goal: Goal) -> list[MemorySplit]:
    """Each further format is another family of kernels, and fewer tools read the file. So it has to earn its place."""
    allocator, budget, kl = mixed[0]
    space, options = allocator.space, {}
    for decision in space.decisions:
        integers = [scheme for scheme in decision.schemes if scheme.data_type == "int"]
        options[decision.layers[0]] = integers if any(s.quantized for s in integers) else decision.schemes
    plain = Allocator(space.restricted(options), allocator.sensitivity, allocator.rounding)
    if plain.space.smallest.bytes > budget or plain.predict(plain.solve(budget)) > (1 + _FLOAT_GAIN) * kl:
        return mixed
    if any(scheme.data_type != "int" for scheme in space.assignment(allocator.solve(budget)).values()):
        note = f"NVFP4 and FP8 are left out: they would lower the predicted KL by less than {_FLOAT_GAIN:.0%}."
        plain.space.notes = [*space.notes, note]
    return _candidates(plain, goal)


def _measured(
    model: Model, candidates: Sequence[MemorySplit], goal: Goal, settings: StudySettings, start: Fitted | None
) -> tuple[Allocator, list[int], Provenance, Any]:
    from workbench.searching.evaluator import trial_evaluator
    from workbench.searching.studies import open_storage, open_study, problem_of, quiet_optuna
    from workbench.searching.trials import Trials

    (allocator, budget, _), seeded, objective = candidates[0], start.assignment if start else None, settings.objective
    options, later = rounding_plan(model, candidates, goal, start)
    with quiet_optuna():
        storage = open_storage(settings.storage)  # Before the model is built.
    if settings.trials is None and not settings.steered and not start and _is_streamed(model, allocator):
        settings = replace(settings, trials=1)
        model.runtime.say("One trial is run, since each reads a streamed model again. Ask for more with --trials.")
    with quiet_optuna(), trial_evaluator(model, allocator, options, later) as evaluator:
        if goal.machine:
            budget = _best_share(evaluator, memory_splits(evaluator.allocator, goal.machine))
        elif goal.max_kl:
            budget = _smallest_measured(evaluator, goal.max_kl)
        allocator = evaluator.allocator
        problem = problem_of(allocator.sensitivity, allocator.space.constraints, allocator.rounding)
        problem |= {"budget_bytes": budget, "start": seeded and digest(seeded)}
        problem |= {} if objective is MEAN else {"objective": objective.identity}
        ranks = model.runtime.ranks
        study = open_study(storage, problem, [objective.label], settings.seed, ranks, settings.sampler)
        choice, facts = Trials(study, evaluator, budget, settings, seeded, goal.max_kl).run()
        corrected = evaluator.corrected(choice, evaluator.kl(choice, "confirmation"))
    # The prediction is recorded as it was before any KL was measured.
    facts = facts.updated(Provenance(budget_bytes=budget, predicted_kl=recorded_kl(allocator.predict(choice))))
    return corrected, choice, facts, study


def _best_share(evaluator: "TrialEvaluator", candidates: Sequence[MemorySplit]) -> int:
    """Give the evaluator the cache that measures best, and return its budget for weights."""

    def measured(share: MemorySplit) -> float:
        evaluator.allocator = share.allocator
        return evaluator.kl(share.allocator.solve(share.budget))

    evaluator.allocator, budget, _ = min(candidates, key=measured)
    return budget


def _options(
    allocator: Allocator, candidates: Sequence[MemorySplit], start: Assignment | None
) -> dict[Layer, set[Scheme]]:
    """What to round. Without the budgets of `candidates`, any option may turn out to be needed."""
    if candidates:  # Without what earlier searches measured, so that a resumed study has the options that it had.
        unmeasured = replace(allocator.sensitivity, kl_ratios={}, corrections={})
        plain = Allocator(allocator.space, unmeasured, allocator.rounding)
        lists = [plain.with_cache(own.space.layout.fp8_cache).shortlist(budget) for own, budget, _ in candidates]
        options = {layer: set().union(*(own[layer] for own in lists)) for layer in lists[0]}
    else:
        options = {layer: set(found) for layer, found in allocator.space.options().items()}
    if not start:
        return options
    for decision in allocator.space.decisions:
        wanted = max(start.get(layer.name, FULL) for layer in decision.layers)
        for layer in decision.layers:
            options[layer] |= {scheme for scheme in decision.schemes if scheme.bits == wanted.bits}
    return options


def _is_streamed(model: Model, allocator: Allocator) -> bool:
    runner = model.matching(allocator.space.layout).runner
    runner.prepare(allocator.sensitivity.text["validation"].tokens.shape[1])
    return runner.streamed


def _affordable(
    options: dict[Layer, set[Scheme]], needed: Sequence[Assignment], model: Model
) -> dict[Layer, set[Scheme]]:
    """Keep the options within what the cache allows.

    Widths furthest from those of the first `needed` assignment are left out first.
    """
    allowed = rounded_allowance(model.layout, model.runtime.cache.limit)

    def within(reach: float) -> dict[Layer, set[Scheme]]:
        def stays(layer: Layer, scheme: Scheme) -> bool:
            chosen = [assignment.get(layer.name, FULL) for assignment in needed]
            return scheme in (FULL, *chosen) or abs(scheme.bits - chosen[0].bits) <= reach

        return {layer: {scheme for scheme in schemes if stays(layer, scheme)} for layer, schemes in options.items()}

    for reach in (16, 4, 2, 1, 0, -1):
        kept = options if reach == 16 else within(reach)
        if sum(rounded_bytes(layer, scheme) for layer, schemes in kept.items() for scheme in schemes) <= allowed:
            break
    if kept != options:
        warn("Some options are left out, since rounding all would outgrow the cache. WORKBENCH_CACHE_GB makes room.")
    return kept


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
    allocator: Allocator, choice: list[int], facts: Provenance, study: Any, goal: Goal, start: Fitted | None
) -> SearchResult:
    space, sensitivity = allocator.space, allocator.sensitivity
    size, assignment = space.size(choice), space.assignment(choice)
    compared = [
        baseline._replace(
            predicted_kl=sensitivity.total_kl(baseline.assignment, allocator.rounding) + allocator.fixed_cost
        )
        for baseline in allocator.baselines(choice, start).at(size.bytes)
    ]
    notes = space.notes + space.target.rules.advice(set(assignment.values()), space.layout)
    notes += filter(None, [space.target.rules.why_only_vllm(assignment, space.layout)])
    if sensitivity.statistics.data_free:
        notes.append("Data-free: KL is a rough estimate from weight error and role priors, and no trial was run.")
    return SearchResult(allocator.recipe(choice, facts), study, compared, size, notes, allocator, choice, goal.machine)


# Several searches of one analysis, whose roundings take one pass of the model.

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
    """Search for all members.

    Unless trials are asked for, each result is what trial 0 would be: the knapsack on measured prices.
    """
    plans: dict[str, tuple[list[MemorySplit], RoundingPlan]] = {}
    for name, (space, goal) in members.items():
        candidates = candidates_for(model, sensitivity, space, goal, rounding, study)
        sensitivity = candidates[0].allocator.sensitivity  # With the prices of this target too.
        plans[name] = candidates, rounding_plan(model, candidates, goal, measuring=study.trials != 0)
    quantizers = _rounded(model, plans, measuring=study.trials != 0)
    results = {}
    for name, (candidates, wanted) in plans.items():
        (allocator, budget, _), goal = candidates[0], members[name].goal
        if study.trials is None and not study.steered and goal.budget is not None:
            ratios = quantizers[name].kl_ratios(wanted.options)
            measured = allocator.sensitivity.with_kl_ratios(allocator.rounding, ratios)
            offered = allocator.space.restricted(wanted.options) if ratios else allocator.space
            allocator = Allocator(offered, measured.with_correction(allocator.rounding, None), allocator.rounding)
            results[name] = unmeasured_result(allocator, budget, goal, study, Provenance(measured_prices=True))
        else:
            own = replace(study, trials=1) if study.trials is None and not study.steered else study
            results[name] = search_among(model, candidates, goal, own)
    return results


def _rounded(
    model: Model, plans: Mapping[str, tuple[list[MemorySplit], RoundingPlan]], measuring: bool
) -> dict[str, "Quantizer"]:
    """Round all that any member's search, checkpoint or evaluation will read."""
    from workbench.rounding.quantizer import Quantizer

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
