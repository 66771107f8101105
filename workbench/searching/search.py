"""`search`: the best recipe within a budget, or the smallest under a cap on KL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.model import AnyModel, Model, base_path
from workbench.recipe.baselines import Baselines
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Provenance, recorded_kl
from workbench.recipe.recipe import Recipe
from workbench.runtime.settings import Runtime
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, FULL, Assignment, Scheme
from workbench.searching.allocator import Allocator
from workbench.searching.pricing import priced, rounding_for, sized_layout
from workbench.searching.result import SearchResult
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.cache import keep_for_recipes
from workbench.sensitivity.table import Sensitivity
from workbench.targets.capability import OLDEST, Capability, capability_from
from workbench.util.docstrings import with_shared_options
from workbench.util.files import PathLike, digest

if TYPE_CHECKING:
    from workbench.searching.evaluator import TrialEvaluator
    from workbench.searching.studies import Storage
    from workbench.searching.trials import OnTrial

DEFAULT_TRIALS = 8


@dataclass(frozen=True)
class Goal:
    budget: str | float | None
    max_kl: float | None

    def __post_init__(self) -> None:
        if (self.budget is None) == (self.max_kl is None):
            raise WorkbenchError("Give either a budget (--budget 128MB) or a cap on KL (--max-kl 0.05).")
        if self.max_kl is not None and not self.max_kl > 0:
            raise WorkbenchError(f"The cap on KL is {self.max_kl}. Give a number of nats above zero.")


@dataclass(frozen=True)
class StudySettings:
    trials: int
    seed: int
    storage: "Storage" = None
    on_trial: "OnTrial | None" = None

    def __post_init__(self) -> None:
        if self.trials < 0:
            raise WorkbenchError(f"The number of trials is {self.trials}. Give 0 or more.")


@with_shared_options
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
    capability: Capability | None = None,
    head: bool = False,
    act_bits: int = 16,
    gguf_base: PathLike | None = None,
    start: Recipe | PathLike | None = None,
    storage: "Storage" = None,
    on_trial: "OnTrial | None" = None,
    model: AnyModel | None = None,
    tokenizer: Any = None,
    max_memory: str | int | None = None,
    device: str = "auto",
    seed: int = 0,
    trust_remote_code: bool = False,
) -> SearchResult:
    """Give each fused group a width and a group size, within `budget` or under `max_kl`.

    Trial 0 is the exact knapsack on predicted KL. Trials are measured on validation text, and the best replaces
    trial 0 only if it also wins on fresh text. Ctrl-C keeps the trials that have finished.

    Args:
        start: A recipe or another tool's config, to compare with and to try as trial 1. Its target, capability and
            size become the defaults; otherwise the target is autoround.
        on_trial: Called with the Optuna study and each finished trial. Returning True ends the search.
        model: The analysed model, if it is no longer where it was.

    Returns:
        A result with `.recipe`, `.size`, `.baselines`, `.study`, `.sensitivity`, and `.predicted_kl` and
        `.measured_kl` in nats per token.

    Raises:
        WorkbenchError: If the goal is out of reach, a pin matches no layer, or trials need a model that is not at
            hand or has other weights.

    Example:
        >>> found = wb.search(sens, "6bpw", pins={"layers.0.mlp": 8}, trials=0)
        >>> found.size.bpw <= 6
        True
    """
    sensitivity, given = Sensitivity.load(sensitivity), None
    settings: dict[str, Any] = {"fuse": fuse, "tensor_parallel": tensor_parallel}
    recipe = None if start is None else Recipe.load(start).changed(target=target, capability=capability, **settings)
    target, capability = (recipe.target, recipe.capability) if recipe else (target or "autoround", capability)
    if recipe and trials == 1:
        raise WorkbenchError("A starting recipe is tried as trial 1. Use at least 2 trials, or 0 to compare only.")
    study, base = StudySettings(trials, seed, storage, on_trial), base_path(gguf_base, target)
    with sensitivity.opened(model, tokenizer, Runtime.of(device, max_memory, trust_remote_code)) as analysed:
        layout = sized_layout(analysed, sensitivity, target, base)
        if recipe:
            given = recipe.fitted(layout, repair=True)
            act_bits = min(act_bits, given.target.rules.act_bits)
            budget = given.size.bytes if budget is None and max_kl is None else budget
        goal = Goal(budget, max_kl)
        constraints = Constraints(
            target=target, bits=bits, group_sizes=group_sizes, pins=pins or {}, head=head, act_bits=act_bits,
            capability=OLDEST if capability is None else capability_from(capability), **settings,
        )  # fmt: skip
        space = Space(layout, constraints, sensitivity.statistics.data_free)
        return search_space(analysed, sensitivity, space, goal, rounding, study, given)


def search_space(
    model: Model,
    sensitivity: Sensitivity,
    space: Space,
    goal: Goal,
    rounding: str | None,
    study: StudySettings,
    start: Fitted | None = None,
) -> SearchResult:
    """`search`, once its options are read. The model is opened only if scores are missing or trials are run."""
    constraints, rounding = space.constraints, rounding_for(rounding, sensitivity)
    limit = None if goal.budget is None else space.budget_bytes(goal.budget)
    if measuring := study.trials > 0 and not sensitivity.statistics.data_free:
        sensitivity.require_model(model)
    seeded = start.assignment if start else None
    allocator = Allocator(space, priced(model, sensitivity, space, seeded), rounding)
    if goal.budget is not None and allocator.space is not space:  # Options without a price are gone.
        limit = allocator.space.budget_bytes(goal.budget, quiet=True)
    menu = space.bits, constraints.group_sizes, constraints.fuse, constraints.tensor_parallel
    baselines = Baselines(space.layout, space.target, *menu, start, allocator.sensitivity.without_price)
    facts = Provenance(
        budget=None if limit is None else str(goal.budget), max_kl=goal.max_kl, seed=study.seed, trials=0
    )
    estimate = limit or allocator.smallest_under(goal.max_kl or 0.0)
    keep_for_recipes(allocator.sensitivity, model.runtime)
    if not measuring:
        return _result(
            allocator, allocator.solve(estimate), facts.updated(Provenance(budget_bytes=estimate)), None, baselines
        )

    from workbench.searching.evaluator import trial_evaluator
    from workbench.searching.studies import finished, open_storage, open_study, problem_of, quiet_optuna
    from workbench.searching.trials import run_trials

    # The baselines are rounded in the same pass, since the evaluation will want them.
    others = [baseline.assignment for baseline in (*baselines.at(estimate), *baselines.around(estimate))]
    with quiet_optuna():
        storage = open_storage(study.storage)
        with trial_evaluator(model, allocator, _options(allocator, limit, others, seeded)) as evaluator:
            limit = limit or _smallest_measured(evaluator, goal.max_kl or 0.0)
            problem = problem_of(sensitivity, constraints, rounding) | {
                "budget_bytes": limit,
                "start": seeded and digest(seeded),
            }
            trials = open_study(storage, problem, ["KL on validation text"], study.seed, model.runtime.ranks)
            winner = run_trials(trials, evaluator, limit, study.trials, seeded, study.on_trial)
    measured = Provenance(
        budget_bytes=limit,
        trials=len(finished(trials)),
        winning_trial=winner.trial,
        measured_kl=recorded_kl(winner.kl),
        knapsack_kl=recorded_kl(winner.knapsack_kl),
        predicted_kl=recorded_kl(evaluator.allocator.predict(winner.choice)),  # As it was before any KL was measured.
    )
    return _result(
        evaluator.corrected(winner.choice, winner.kl), winner.choice, facts.updated(measured), trials, baselines
    )


def _options(
    allocator: Allocator, budget: int | None, others: Sequence[Assignment], start: Assignment | None
) -> dict[Layer, set[Scheme]]:
    """What to round. Without a budget, any option may turn out to be needed."""
    if budget:  # Without what earlier searches measured, so that a resumed study has the options that it had.
        unmeasured = replace(allocator.sensitivity, kl_ratios={}, corrections={})
        options = Allocator(allocator.space, unmeasured, allocator.rounding).shortlist(budget)
    else:
        options = {layer: set(found) for layer, found in allocator.space.options().items()}
    for layer, schemes in options.items():
        schemes |= {assignment.get(layer.name, FULL) for assignment in others}
    if not start:
        return options
    for decision in allocator.space.decisions:
        wanted = max(start.get(layer.name, FULL) for layer in decision.layers)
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
    allocator: Allocator, choice: list[int], facts: Provenance, study: Any, baselines: Baselines
) -> SearchResult:
    space = allocator.space
    size = space.size(choice)
    predict = partial(allocator.sensitivity.total_kl, rounding=allocator.rounding)
    compared = [b._replace(predicted_kl=predict(b.assignment)) for b in baselines.at(size.bytes)]
    notes = space.notes + space.target.rules.advice(set(space.assignment(choice).values()), space.layout)
    if allocator.sensitivity.statistics.data_free:
        notes.append("Data-free: KL is a rough estimate from weight error and role priors, and no trial was run.")
    return SearchResult(allocator.recipe(choice, facts), study, compared, size, notes, allocator, choice)
