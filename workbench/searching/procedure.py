"""The search driver: it scores the menu, solves the knapsack, rounds the options and runs the trials."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import Wording, WorkbenchError, warn
from workbench.model.memory import rounded_allowance, rounded_bytes
from workbench.model.model import Model
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Provenance
from workbench.schemes.roundings import GPTQ, RTN, TUNED, rounding_named, usual_rounding
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.searching.allocator import Allocator, Solution, largest_budget, memory_splits, why_cache_kept
from workbench.searching.objectives import MEAN
from workbench.searching.options import Goal, SearchOptions
from workbench.searching.result import AlternativeEstimates, SearchResult, wider_menu_words
from workbench.searching.space import Space
from workbench.sensitivity.lookup import keep_for_recipes
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.util.files import digest

if TYPE_CHECKING:
    from workbench.rounding.quantizer import Grids
    from workbench.searching.evaluator import TrialEvaluator


DEFAULT_ROUNDING = GPTQ.name


def rounding_for(asked: str | None, sensitivity: Sensitivity) -> str:
    """The rounding whose costs the search goes by."""
    rounding = rounding_named(asked or DEFAULT_ROUNDING)
    if not sensitivity.text:
        if asked and rounding.needs_analysis:
            raise WorkbenchError("A data-free analysis serves the rtn rounding only. Analyze with text.")
        return rounding.name if asked else RTN.name
    return rounding.name


def sized_layout(model: Model | None, sensitivity: Sensitivity, target: str, base: Path | None) -> Layout:
    """The analysed layers, with what makes the target's sizes exact. Without that they are estimated, with a note."""
    chosen, cause, sensitivity = target_named(target), "The model is not at hand.", sensitivity.as_analysed
    if not chosen.takes_template:
        return sensitivity.layout
    try:
        if model:
            sensitivity.require_model(model)
            return model.layout_for(chosen, base, sensitivity.layout)
    except WorkbenchError as error:
        if base:
            raise
        cause = error.message
    warn(f"The size of the {chosen.name} file is an estimate, which the written one may exceed. " + cause)
    return sensitivity.layout


def unscored(sensitivity: Sensitivity, options: Mapping[Layer, Sequence[Scheme]]) -> list[Scheme]:
    """The schemes for which a layer's weights or inputs have no score yet."""
    missing = {scheme for schemes in sensitivity.unscored(options).values() for scheme in schemes}
    return sorted(missing | {scheme for scheme in _schemes_of(options) if sensitivity.lacks_inputs([scheme])})


def can_be_estimated(sensitivity: Sensitivity, schemes: Sequence[Scheme]) -> bool:
    """Return whether their scores can be scaled from those of other schemes, without the weights."""
    return sensitivity.metric.in_nats and not any(scheme.custom for scheme in schemes)


def ensure_scores(model: Model, sensitivity: Sensitivity, space: Space, also: Assignment | None = None) -> Sensitivity:
    """Return the analysis with every option of `space`, and `also`, scored from the weights.

    If the user gave no model and the analysed one is not at hand, they are left to be estimated.
    """
    options, sensitivity = space.options(), sensitivity.matching(space.layout)
    for name, scheme in (also or {}).items():
        layer = space.layout.by_name[name]
        options[layer] = sorted({*options.get(layer, ()), scheme})
    if not (missing := unscored(sensitivity, options)):
        return sensitivity
    try:
        sensitivity.require_model(model)
    except WorkbenchError as error:
        if not (model.reference.implied and can_be_estimated(sensitivity, missing)):
            raise
        labels = ", ".join(scheme.label for scheme in missing)
        warn(
            f"The costs of {labels} are estimated from other schemes, as the weights are not at hand. " + error.message
        )
        return sensitivity

    from workbench.sensitivity.activations import score_inputs

    model = model.matching(space.layout)
    return score_inputs(model, sensitivity, _schemes_of(options)).scored(model, space.target, options)


def with_kv_cache_scores(model: Model, sensitivity: Sensitivity) -> Sensitivity:
    """This takes one pass of the model."""
    if sensitivity.kv_cache:
        return sensitivity

    from workbench.sensitivity.activations import score_kv_cache

    sensitivity.require_model(model)
    return score_kv_cache(model, sensitivity)


def _schemes_of(options: Mapping[Layer, Sequence[Scheme]]) -> set[Scheme]:
    lists = {id(schemes): schemes for schemes in options.values()}  # Tens of thousands of experts share a few.
    return {scheme for schemes in lists.values() for scheme in schemes}


class Search(NamedTuple):
    space: Space
    options: SearchOptions
    start: Fitted | None = None

    @property
    def is_tuned(self) -> bool:
        """Whether its recipe will get the steps of `tuned`, as far as that is known before the search."""
        space, asked, budget = self.space, self.options.rounding, self.options.goal.budget
        if not asked and budget is not None:
            added = 8 * (space.asked_bytes(budget) - space.smallest.bytes) / max(space.weights, 1)
            asked = usual_rounding(DEFAULT_ROUNDING, space.smallest.bpw + added)
        return rounding_named(asked or DEFAULT_ROUNDING) is TUNED


class RoundingPlan(NamedTuple):
    """What to round."""

    options: dict[Layer, set[Scheme]]  # For the search.
    later: Sequence[Assignment]  # For the evaluation's baselines.


def run_searches(model: Model, sensitivity: Sensitivity, *searches: Search) -> list[SearchResult]:
    """Run searches of one analysis. The model is opened only if scores are missing or something is to be rounded."""
    candidates = []
    for search in searches:
        candidates.append(_scored_candidates(model, sensitivity, search))
        sensitivity = candidates[-1][0].sensitivity  # With the scores of this target too.
    pairs = list(zip(searches, candidates, strict=True))
    ratios = [_wider_menu_ratio(model, search, own[0]) for search, own in pairs]
    if all(search.options.study.in_family for search in searches):
        results = _searched_as_family(model, pairs)
    else:
        results = [_searched(model, *pair) for pair in pairs]
    return [replace(found, wider_menu_ratio=ratio) for found, ratio in zip(results, ratios, strict=True)]


def _wider_menu_ratio(model: Model, search: Search, best: Solution) -> float | None:
    """`run` tells it before the rounding, while the user can still stop and lose nothing."""
    study = search.options.study
    ratio = AlternativeEstimates(best.allocator).wider_menu_ratio(best.budget) if study.in_run else None
    if ratio and not study.in_family:
        words = wider_menu_words(ratio, best.space.target.rules.needed_by_all or "")
        model.runtime.say(f"{words} To take it, stop now and run again with that option: the analysis is kept.")
    return ratio


def _scored_candidates(model: Model, sensitivity: Sensitivity, search: Search) -> list[Solution]:
    """Score every option, and return the candidates with the lowest predicted KL first."""
    (space, options, start), metric = search, sensitivity.metric
    rounding, goal, study = rounding_for(options.rounding, sensitivity), options.goal, options.study
    if goal.machine:
        largest_budget(space, goal.machine)
    elif goal.budget is not None:
        space.budget_bytes(goal.budget)
    if goal.max_kl and not metric.in_nats:
        raise WorkbenchError(
            f"The metric {metric.name} is not in nats. " + Wording("Give a {budget}, and no {max_kl}.")
        )
    if not sensitivity.text and (study.steered or study.trials):
        raise WorkbenchError(
            "Trials are measured on text, and this analysis is data-free. Analyze with text, or leave out --trials, "
            "the objective and the sampler."
        )
    if study.trials != 0 and sensitivity.text:
        held_out = (set(sensitivity.text[split].domains) for split in ("validation", "confirmation"))
        study.objective.require_domains(sensitivity.domains, set(sensitivity.domains) - set.intersection(*held_out))
        sensitivity.require_model(model)
    if not rounding_named(rounding).built_in:  # An earlier search may have measured other code under its name.
        ratios = {key: own for key, own in sensitivity.kl_ratios.items() if key[0] != rounding}
        sensitivity = replace(sensitivity, kl_ratios=ratios).with_correction(rounding, None)
    if (space.layout.fp8_cache and metric.is_probe) or (goal.machine and not why_cache_kept(space)):
        sensitivity = with_kv_cache_scores(model.matching(space.layout), sensitivity)
    sensitivity = ensure_scores(model, sensitivity, space, start.assignment if start else None)
    candidates = _candidates(Allocator(space, sensitivity, rounding), goal)
    if space.layout.untied and not (start and start.layout.untied):
        candidates = _unless_tied_is_better(candidates, goal)
    if not start:
        candidates = _without_needless_types(candidates, goal)
    keep_for_recipes(candidates[0].sensitivity, model.runtime)
    return candidates


def _searched(model: Model, search: Search, candidates: Sequence[Solution]) -> SearchResult:
    unmeasured = search.options.study.trials == 0 or not candidates[0].sensitivity.text
    return _result(search, candidates[0] if unmeasured else _measured(model, search, candidates))


def _searched_as_family(model: Model, members: Sequence[tuple[Search, list[Solution]]]) -> list[SearchResult]:
    """Round in one pass all that any member will read. Unless trials are asked for, each result is then trial 0's."""
    from workbench.rounding.quantizer import Quantizer

    planned: list[tuple[Quantizer, RoundingPlan]] = []
    passes: dict[Model, tuple[Quantizer, list[Grids]]] = {}
    for search, candidates in members:
        allocator, plan = candidates[0].allocator, _rounding_plan(model, search, candidates)
        rounding, shaped = rounding_named(allocator.rounding), model.matching(allocator.space.layout)
        quantizer = Quantizer(shaped, allocator.space.target, rounding, allocator.sensitivity)
        planned.append((quantizer, plan))
        if rounding.needs_hessians or (search.options.study.trials != 0 and rounding.needs_analysis):
            _, grids = passes.setdefault(shaped, (quantizer, []))
            grids.append(quantizer.grids(plan.options))
            if rounding.needs_hessians:
                grids.append(quantizer.grids({x: {own.get(x.name, FULL) for own in plan.later} for x in plan.options}))
    for quantizer, grids in passes.values():
        quantizer.prepare(*grids)
    results = []
    for (search, candidates), (quantizer, plan) in zip(members, planned, strict=True):
        best, options = candidates[0], search.options
        if options.study.open_ended and options.goal.budget is not None:
            ratios, name = quantizer.kl_ratios(plan.options), quantizer.rounding.name
            measured = best.sensitivity.with_kl_ratios(name, ratios).with_correction(name, None)
            best = Allocator(best.space.restricted(plan.options) if ratios else best.space, measured, name).best(
                best.budget
            )
            results.append(_result(search, replace(best, facts=Provenance(measured_prices=True))))
        else:
            study = replace(options.study, trials=1) if options.study.open_ended else options.study
            results.append(_searched(model, search._replace(options=replace(options, study=study)), candidates))
    return results


def _result(search: Search, found: Solution) -> SearchResult:
    goal, machine = search.options.goal, search.options.goal.machine
    budget = None if goal.budget is None else str(goal.budget)
    facts = Provenance(budget=budget, max_kl=goal.max_kl, seed=search.options.study.seed, trials=0)
    if machine:
        facts = facts.updated(Provenance(gpu_memory=machine.gpu_memory, context=machine.context))
    facts = facts.updated(found.facts)
    allocator = found.allocator if search.options.rounding else found.allocator.as_usual(found.choice)
    return SearchResult(allocator, found.budget, found.choice, facts, found.study, machine, search.start)


def _rounding_plan(model: Model, search: Search, candidates: Sequence[Solution]) -> RoundingPlan:
    """The baselines are rounded in the search's pass, since the evaluation will want them."""
    best, seeded = candidates[0], search.start.assignment if search.start else None
    baselines, chosen = best.allocator.baselines(best.choice, search.start), best.assignment
    if search.options.study.trials == 0:
        options = {x: {chosen.get(x.name, FULL)} for x in best.space.options()}
    else:
        options = _options(best.allocator, () if search.options.goal.max_kl else candidates, seeded)
    groups = {*best.space.group_sizes, *(scheme.group_size for scheme in chosen.values())}
    needs = best.space.target.rules.needs(chosen.values())
    later = baselines.rivals(best.size.bytes, groups, needs)
    if search.options.study.in_run:
        later.append(baselines.rule_of_thumb(best.budget))
        for choice in _with_other_heads(best, options):
            later += best.allocator.baselines(choice).rivals(best.budget, groups, needs)
    else:
        later += [*baselines.at(best.budget), *baselines.around(best.budget)]
        later += baselines.of_equal_size(best.size.bytes, groups)
    return RoundingPlan(_affordable(options, [chosen, seeded or {}], model), [own.assignment for own in later])


def _with_other_heads(best: Solution, options: Mapping[Layer, set[Scheme]]) -> Iterator[list[int]]:
    """Baselines share the head's scheme, so which ones are of the checkpoint's size depends on what it gets."""
    for number, decision in enumerate(best.space.decisions):
        for option, scheme in enumerate(decision.schemes):
            is_shared = not best.space.target.rules.searches(first := decision.layers[0])
            if is_shared and scheme.quantized and scheme in options[first] and option != best.choice[number]:
                yield [*best.choice[:number], option, *best.choice[number + 1 :]]


def _candidates(allocator: Allocator, goal: Goal) -> list[Solution]:
    """The best by prediction first. Only a machine gives more than one."""
    if goal.machine:
        return memory_splits(allocator, goal.machine)
    if goal.budget is None:
        budget = allocator.smallest_under(goal.max_kl or 0.0)
    else:  # Again, as options without a score are gone.
        budget = allocator.space.budget_bytes(goal.budget, quiet=True)
    return [allocator.best(budget)]


def _unless_tied_is_better(untied: list[Solution], goal: Goal) -> list[Solution]:
    """A second copy of the embedding can cost more than quantizing both saves."""
    allocator, budget, kl = untied[0].allocator, untied[0].budget, untied[0].score
    space = allocator.space
    with suppress(WorkbenchError):  # Tied, the goal or a pin may be out of reach.
        plain = Space(space.source, replace(space.constraints, embedding=False, head=False, fp8_cache=()), space.metric)
        plain = plain if goal.machine else plain.with_cache(space.layout.fp8_cache)
        same = goal if goal.budget is None else Goal(budget)
        tied = _candidates(Allocator(plain, allocator.sensitivity, allocator.rounding), same)
        if tied[0].budget <= budget if goal.max_kl else tied[0].score <= kl:
            for candidate in tied:
                note = "The embedding stays tied at 16 bits, which here beats untying and quantizing it."
                candidate.space.notes = [*candidate.space.notes, note]
            return tied
    return untied


def _without_needless_types(candidates: list[Solution], goal: Goal) -> list[Solution]:
    """Leave out each kind of costly types that does not earn its place. Their losses count together."""
    budget, kl = candidates[0].budget, candidates[0].score
    for costly in candidates[0].space.target.rules.costly_types:
        allocator, space, options = candidates[0].allocator, candidates[0].space, {}
        for decision in space.decisions:
            others = [scheme for scheme in decision.schemes if scheme.data_type not in costly.data_types]
            options[decision.layers[0]] = others if any(s.quantized for s in others) else decision.schemes
        plain = Allocator(space.restricted(options), allocator.sensitivity, allocator.rounding)
        if plain.space.smallest.bytes > budget or plain.best(budget).score > (1 + costly.least_gain) * kl:
            continue
        chosen = zip(space.decisions, candidates[0].choice, strict=True)
        if any(own.schemes[option] not in options[own.layers[0]] for own, option in chosen):
            gain = f"they would lower the {allocator.metric.label} by less than {costly.least_gain:.0%}"
            plain.space.notes = [*space.notes, f"{costly.words} are left out: {gain}."]
        with suppress(WorkbenchError):  # A cap on KL may be just out of their reach.
            candidates = _candidates(plain, goal)
    return candidates


def _measured(model: Model, search: Search, candidates: Sequence[Solution]) -> Solution:
    from workbench.searching.evaluator import trial_evaluator
    from workbench.searching.studies import open_storage, open_study, problem_of, quiet_optuna
    from workbench.searching.trials import Trials

    allocator, budget, start = candidates[0].allocator, candidates[0].budget, search.start
    goal, settings, seeded = search.options.goal, search.options.study, start.assignment if start else None
    (options, later), objective = _rounding_plan(model, search, candidates), settings.objective
    with quiet_optuna():
        storage = open_storage(settings.storage)  # Before the model is built.
    if settings.open_ended and not start and _is_streamed(model, allocator):
        settings = replace(settings, trials=1)
        model.runtime.say("One trial is run, since each reads a streamed model again. Ask for more with --trials.")
    with quiet_optuna(), trial_evaluator(model, allocator, options, later) as evaluator:
        if goal.machine:
            budget = _best_split(evaluator, memory_splits(evaluator.allocator, goal.machine))
        elif goal.max_kl:
            budget = _smallest_measured(evaluator, goal.max_kl)
        allocator = evaluator.allocator
        problem = problem_of(allocator.sensitivity, allocator.space.constraints, allocator.rounding)
        problem |= {"budget_bytes": budget, "start": seeded and digest(seeded)}
        problem |= {} if objective is MEAN else {"objective": objective.identity}
        ranks = model.runtime.ranks
        study = open_study(storage, problem, [objective.label], settings.seed, ranks, settings.sampler, settings.pruner)
        choice, facts = Trials(study, evaluator, budget, settings, seeded, goal.max_kl).run()
        corrected = evaluator.corrected(choice, evaluator.kl(choice, "confirmation"))
    # The prediction is recorded as it was before any KL was measured.
    facts = facts.updated(Provenance(predicted_kl=allocator.recorded_kl(choice)))
    return Solution(corrected, budget, choice, facts, study)


def _best_split(evaluator: "TrialEvaluator", candidates: Sequence[Solution]) -> int:
    """Give the evaluator the KV cache that measures best, and return its budget for weights."""

    def measured(candidate: Solution) -> float:
        evaluator.allocator = candidate.allocator
        return evaluator.kl(candidate.choice)

    best = min(candidates, key=measured)
    evaluator.allocator = best.allocator
    return best.budget


def _options(
    allocator: Allocator, candidates: Sequence[Solution], start: Assignment | None
) -> dict[Layer, set[Scheme]]:
    """What to round. Without the budgets of `candidates`, any option may turn out to be needed."""
    if candidates:  # Without what earlier searches measured, so that a resumed study has the options that it had.
        unmeasured = replace(allocator.sensitivity, kl_ratios={}, corrections={})
        plain = Allocator(allocator.space, unmeasured, allocator.rounding)
        lists = [plain.with_cache(own.space.layout.fp8_cache).shortlist(own.budget) for own in candidates]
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
    """Return whether the trials are, which run in float32."""
    from workbench.model.precision import float32_runner

    with float32_runner(model.matching(allocator.space.layout)) as runner:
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
        raise WorkbenchError(
            f"No recipe measured under a KL of {max_kl:.3g}. " + Wording("Raise the cap, or allow 16 in {bits}.")
        )
    return min(passing)
