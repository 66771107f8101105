"""The explorer's problem, and its solution at one budget. Solutions are immutable, so undo is a stack of them."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.layout import Layer, Layout
from workbench.display.figures import LayerGrid, Point, best_curve, uniform_points
from workbench.display.style import counted
from workbench.errors import Wording, WorkbenchError, warn
from workbench.evaluation.measurement import Interval
from workbench.model.model import Model, ModelReference, opened
from workbench.recipe.provenance import LOCAL_MODEL, Provenance, recorded_kl
from workbench.recipe.recipe import Recipe, serve_line
from workbench.runtime.settings import Runtime
from workbench.schemes.custom import CustomScheme, definition_of
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FULL, Pin, Scheme, pin_words
from workbench.searching.allocator import Allocator, Solution
from workbench.searching.objectives import OBJECTIVES
from workbench.searching.options import Goal, SearchOptions, StudySettings
from workbench.searching.procedure import (
    Search,
    can_be_estimated,
    ensure_scores,
    rounding_for,
    run_searches,
    sized_layout,
    unscored,
    with_kv_cache_scores,
)
from workbench.searching.result import AlternativeEstimates
from workbench.searching.space import Constraints, Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.targets.layer_map import selected
from workbench.targets.target import Target
from workbench.util.console import nats, size_text
from workbench.util.files import PathLike, digest
from workbench.util.names import brief, no_match_error

if TYPE_CHECKING:
    import optuna


# How the explorer reaches the model, which it needs only for new schemes and for the slow actions.

# Told what is happening, and how far along it is from 0 to 1 (None: unknown).
Tell = Callable[[str, float | None], None]


@dataclass(frozen=True)
class ModelProvider:
    """The model is opened for each action, so that it takes no memory while the user only looks."""

    reference: ModelReference
    runtime: Runtime
    gguf_base: Path | None = None
    _layouts: dict[str, Layout] = field(default_factory=dict)  # By target. Comparing a template reads every weight.

    def opened(self) -> AbstractContextManager[Model]:
        return opened(self.reference, None, self.runtime)

    def layout_for(self, sensitivity: Sensitivity, target: str) -> Layout:
        if not target_named(target).takes_template:
            return sensitivity.as_analysed.layout
        if target not in self._layouts:
            model = self.at_hand(sensitivity) or (Model(self.reference, self.runtime) if self.gguf_base else None)
            with closing(model) if model else nullcontext():
                self._layouts[target] = sized_layout(model, sensitivity, target, self.gguf_base)
        return self._layouts[target]

    def at_hand(self, sensitivity: Sensitivity) -> Model | None:
        """The given model, or the analysed one if it is on this machine. Ticking a width never starts a download."""
        from workbench.checkpoint.hub import cached_snapshot

        if not self.reference.implied:
            return Model(self.reference, self.runtime)
        with suppress(WorkbenchError, ValueError, OSError):
            place: Any = self.reference.model
            if isinstance(place, str) and not Path(place).is_absolute() and not (place := cached_snapshot(place)):
                return None
            model = Model(self.reference._replace(model=place), self.runtime)
            if not model.source.unfetched:
                sensitivity.require_model(model)
                return model
        return None


@dataclass(frozen=True)
class Problem:
    """All that does not depend on the budget, so that moving the slider only solves a knapsack."""

    allocator: Allocator
    free: Allocator  # The same without the pins.
    rounding: str | None  # As asked for.
    uniform: list[Point]
    outlook: AlternativeEstimates
    # The arguments, as code, of each search whose measurements of the rounding are in the predictions.
    measured_by: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        sensitivity: Sensitivity,
        constraints: Constraints,
        rounding: str | None,
        access: ModelProvider,
        tell: Tell | None = None,
    ) -> "Problem":
        if sensitivity.corrections:  # A search scales its predictions to its measurement, which would then show twice.
            sensitivity = replace(sensitivity, corrections={})
        layout = access.layout_for(sensitivity, constraints.target)
        space = Space(layout, replace(constraints, pins={}), sensitivity.metric)
        used = rounding_for(rounding, sensitivity)
        if not space.decisions:
            raise WorkbenchError(f"{space.target.name} can quantize no layer of this model. Choose another target.")
        if constraints.fp8_cache and sensitivity.metric.is_probe and not sensitivity.kv_cache:
            with access.opened() as model:
                sensitivity = with_kv_cache_scores(model, sensitivity.as_analysed)
        free = Allocator(space, _scored(sensitivity, space, access, tell), used)
        return cls(free, free, rounding, uniform_points(free), AlternativeEstimates(free)).repinned(
            constraints.pins, access, tell
        )

    def repinned(self, pins: Mapping[str, Pin], access: ModelProvider, tell: Tell | None) -> "Problem":
        free = self.free
        if not pins:
            return replace(self, allocator=free)
        space = Space(free.space.source, replace(free.space.constraints, pins=pins), free.metric)
        sensitivity = _scored(self.allocator.sensitivity, space, access, tell)
        return replace(self, allocator=Allocator(space, sensitivity, free.rounding))

    def measured_at(self, solution: "ExplorerSolution") -> "Problem":
        """Return a copy that knows that its predictions hold what a search with these arguments measured."""
        added = [solution.arguments_code] if self.allocator.sensitivity.kl_ratios else []
        return replace(self, measured_by=tuple(dict.fromkeys([*self.measured_by, *added])))

    @property
    def space(self) -> Space:
        return self.allocator.space

    @cached_property
    def owners(self) -> dict[str, int]:
        """Map each layer to the number of its group."""
        return {layer.name: i for i, decision in enumerate(self.space.decisions) for layer in decision.layers}

    @cached_property
    def free_numbers(self) -> dict[str, int]:
        return {decision.name: i for i, decision in enumerate(self.free.space.decisions)}

    @cached_property
    def grid(self) -> LayerGrid:
        layout = self.space.layout
        drawn = (x for x in layout.layers if x.name in self.owners and x.kind not in ("tower", "extra"))
        return LayerGrid.of(drawn, layout.blocks, self.owners)

    @cached_property
    def curve(self) -> list[Point]:
        return best_curve(self.allocator)

    @cached_property
    def off_menu(self) -> dict[str, list[Scheme]]:
        """What only a pin offers, by decision."""
        menus = {decision.name: decision.schemes for decision in self.free.space.decisions}
        pinned = (decision for decision in self.space.decisions if decision.pinned)
        return {d.name: d.schemes for d in pinned if not set(d.schemes) <= set(menus.get(d.name, ()))}

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The sizes that the menu reaches, with the pins or without: the slider keeps its ends as pins change."""
        spaces = (self.space, self.free.space)
        return min(space.smallest.bytes for space in spaces), max(space.largest.bytes for space in spaces)

    def dropped_under(self, target: Target) -> dict[str, Any]:
        """The constraints that go back to their defaults under another target, which lacks them."""
        asked, rules, source = self.space.constraints, target.rules, self.space.source
        if asked.custom and rules.written:
            warn(f"{target.name} holds no custom schemes, so they are off the menu.")
        dropped: dict[str, Any] = {"bits": None, "custom": ()} if asked.custom and rules.written else {}
        dropped |= Constraints.idle_under(target) | ({} if asked.act_bits in rules.input_widths else {"act_bits": 16})
        if asked.runtime not in rules.runtimes:
            dropped["runtime"] = None
        if source.tied and rules.why_embedding_kept(source):
            dropped["embedding"] = False
        if asked.fp8_cache and not rules.fp8_cache:
            warn(f"{target.name} has no FP8 cache, so all of the KV cache is now at 16 bits.")
            dropped["fp8_cache"] = ()
        return dropped

    def pins_under(self, other: "Problem") -> Mapping[str, Pin]:
        """Return the pins without those on layers that the other problem's map no longer shows."""
        pins, searched = self.pinned_layers(), {x.name for d in self.free.space.decisions for x in d.layers}
        if lost := [name for name in pins if name in searched and name not in other.owners]:
            warn(f"The pin on {brief(lost)} is released, since that is no longer searched.")
        kept, target = {name: bits for name, bits in pins.items() if name not in lost}, other.space.target
        if lacking := [name for name, bits in kept.items() if bits not in target.rules.pins]:
            raise WorkbenchError(
                f"{lacking[0]} is pinned at {pin_words(kept[lacking[0]])}, which {target.name} lacks. Release it first."
            )
        return as_patterns(kept, self.space.layout) if lost else self.space.constraints.pins

    def offers(self, number: int) -> list[tuple[Allocator, int, int]]:
        """A decision's options from the smallest up, those that its pin rules out among them.

        Each is an allocator, the decision's number in it, and the option's.
        """
        decision = self.space.decisions[number]
        found: dict[Scheme, tuple[int, Scheme, tuple[Allocator, int, int]]] = {}
        for allocator, index in ((self.free, self.free_numbers.get(decision.name)), (self.allocator, number)):
            if index is not None:
                own = allocator.space.decisions[index]
                found |= {s: (int(own.sizes[i]), s, (allocator, index, i)) for i, s in enumerate(own.schemes)}
        return [place for _, _, place in sorted(found.values())]

    def numbers_of(self, pattern: str) -> list[int]:
        layers = layers_named(pattern, self.space.layout)
        if not (numbers := list(dict.fromkeys(self.owners[x.name] for x in layers if x.name in self.owners))):
            raise WorkbenchError(f"{pattern} is not searched, so it stays at 16 bits. Name a layer of the map.")
        return numbers

    def pinned_layers(self) -> dict[str, Pin]:
        """Fused partners included."""
        return {layer.name: own.pin for own in self.space.decisions if own.pin is not None for layer in own.layers}


@dataclass(frozen=True, repr=False, kw_only=True)
class ExplorerSolution(Solution):
    problem: Problem
    measured: Interval | None = None
    changed: frozenset[str] = frozenset()  # The decisions that refining has just moved.

    @classmethod
    def solved(cls, problem: Problem, budget: str | float) -> "ExplorerSolution":
        """A budget above the largest size is kept, for when the menu grows or a pin is released."""
        space = problem.space
        if (asked := min(space.asked_bytes(budget), 2**53)) < space.smallest.bytes:
            raise WorkbenchError(
                f"That budget is below the smallest size, which with these widths and pins is {at_least(space)}. "
                f"Raise it, or allow a narrower width{' or release a pin' * bool(space.constraints.pins)}."
            )
        return cls(problem.allocator, asked, problem.allocator.solve(min(asked, space.largest.bytes)), problem=problem)

    @classmethod
    def following(cls, problem: Problem, recipe: Recipe, study: "optuna.Study | None" = None) -> "ExplorerSolution":
        """The very choice of a search, which its trials may have moved away from the plain knapsack."""
        requested, choice = recipe.requested(problem.space.layout), []
        for decision in problem.space.decisions:
            if (scheme := requested.get(decision.layers[0].name, FULL)) not in decision.schemes:
                raise WorkbenchError(
                    f"The recipe gives {decision.name} {scheme.label}, which its own menu lacks. "
                    "Open the sensitivity file instead."
                )
            choice.append(decision.schemes.index(scheme))
        size = problem.space.size(choice).bytes
        facts = recipe.facts
        if facts.bytes not in (None, size):  # It has been edited, and its figures are of another choice.
            facts = Provenance(gpu_memory=facts.gpu_memory, context=facts.context)
        return cls(problem.allocator, max(size, recipe.facts.budget_bytes or 0), choice, facts, study, problem=problem)

    @property
    def measured_kl(self) -> float | None:
        return self.measured.mean if self.measured else self.facts.measured_kl

    @cached_property
    def notes(self) -> list[str]:
        space, free = self.space, self.problem.free
        schemes = {self.scheme(number) for number in range(len(self.choice))}
        size = min(max(self.size.bytes, free.space.smallest.bytes), free.space.largest.bytes)
        outlook = self.problem.outlook.note(
            size, free.estimate(size), "Without the pins, at this size" if space.constraints.pins else "At this size"
        )
        serve = serve_line(self.recipe, space.source) if space.layout.fp8_cache or self.facts.context else None
        more = [outlook, serve]
        if self.budget > space.largest.bytes:
            more.insert(0, f"These widths and pins use at most {size_text(space.largest.bytes)} of the budget.")
        return [*space.notes, *space.target.rules.advice(schemes, space.layout), *filter(None, more)]

    @cached_property
    def cut_off(self) -> float:
        """Nats saved per byte by the first widening that the budget could not pay for."""
        return self.allocator.relax(min(self.budget, self.space.largest.bytes)).cut_off

    def scheme(self, number: int) -> Scheme:
        return self.space.decisions[number].schemes[self.choice[number]]

    @cached_property
    def recipe(self) -> Recipe:
        facts = Provenance(budget=str(self.budget), budget_bytes=self.budget, trials=0).updated(self.facts)
        if self.measured:
            facts = facts.updated(Provenance(measured_kl=recorded_kl(self.measured.mean)))
        return self._as_written.recipe(self.choice, facts)

    @property
    def rounding(self) -> str:
        """The recipe's, which may have more steps than the one that is predicted."""
        return self._as_written.rounding

    @property
    def _as_written(self) -> Allocator:
        return self.allocator if self.problem.rounding else self.allocator.as_usual(self.choice)

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `explore` and `search` that differ from the defaults."""
        asked, usual = vars(self.space.constraints), vars(Constraints())
        own = {key: value for key, value in asked.items() if value != usual[key] and key not in ("fp8_cache", "custom")}
        if custom := self.space.constraints.custom:
            own["bits"] = [*map(definition_of, custom), *asked["bits"]]
        own = {key: list(value) if isinstance(value, tuple) else value for key, value in own.items()}
        rounding = {"rounding": self.problem.rounding} if self.problem.rounding else {}
        if asked["fp8_cache"] and self.facts.gpu_memory:
            return {"gpu_memory": self.facts.gpu_memory, "context": self.facts.context} | own | rounding
        return {"budget": self.budget} | own | rounding

    @cached_property
    def arguments_code(self) -> str:
        def shown(value: object) -> str:
            if isinstance(value, CustomScheme):  # Its variable is most likely named after it.
                return re.sub(r"\W|^(?=\d)", "_", value.name.lower())
            return f"[{', '.join(map(shown, value))}]" if isinstance(value, list) else repr(value)

        return ", ".join(f"{key}={shown(value)}" for key, value in self.arguments.items())

    @cached_property
    def code(self) -> str:
        """Refining changes the predictions, so the line repeats each search that they rest on."""
        facts, analysis, arguments = self.facts, "sens", self.arguments_code
        trials = facts.trials or int(bool(facts.measured_prices))
        for earlier in self.problem.measured_by:
            if not (trials and earlier == arguments):
                analysis = f"wb.search({analysis}, {earlier}, trials=1).sensitivity"
        line = f"wb.explore({analysis}, {arguments})"
        if trials:
            more = f", seed={facts.seed}" * bool(facts.seed)
            more += f", objective={facts.objective!r}" * (facts.objective in OBJECTIVES)
            line = f"wb.explore(wb.search({analysis}, {arguments}, trials={trials}{more}))"
        if facts.max_kl or facts.objective not in (None, *OBJECTIVES):
            return (
                f"{line}  # Without that search's {'cap' if facts.max_kl else 'objective'}. Save the recipe to keep it."
            )
        lost = self.space.layout.fp8_cache and not facts.gpu_memory
        return f"{line}  # Without the FP8 cache. Save the recipe to keep that too." if lost else line

    @property
    def model_name(self) -> str:
        """Name the model only if it is from the Hub, since a saved notebook keeps what the explorer shows."""
        return self.sensitivity.facts.for_sharing().model or LOCAL_MODEL

    @property
    def summary(self) -> str:
        measured = "" if self.measured_kl is None else f", measured KL {nats(self.measured_kl)}"
        pins = counted(len(self.space.constraints.pins), "pin")
        return (
            f"Explorer of {self.model_name}: {self.size}, within {size_text(self.budget)}; "
            f"{self.sensitivity.metric.label} {nats(self.score)}{measured}; {pins}"
        )


def at_least(space: Space) -> str:
    """The smallest size, rounded up so that it can be typed as a budget."""
    size = space.smallest.bytes
    step = 10 ** max(0, (len(str(size)) - 1) // 3 * 3 - 2)
    return size_text(-(-size // step) * step)


def layers_named(pattern: str, layout: Layout) -> list[Layer]:
    """A layer, a fused module, or a pattern as `search` reads pins."""
    if pattern in layout.by_name:
        return [layout.by_name[pattern]]
    layers = layout.fused.get(pattern) or selected(pattern, layout)
    if not layers and pattern == "lm_head" and layout.tied:
        layers = [layer for layer in layout.layers if layer.is_input_embedding]
    if not layers:
        raise no_match_error(pattern, layout.by_name)
    return layers


def as_patterns(pins: Mapping[str, Pin], layout: Layout) -> dict[str, Pin]:
    """Pins by layer, with each block's experts under one key."""
    patterns = {}
    whole = {m: len({pins.get(x.name) for x in members}) == 1 for m, members in layout.fused.items()}
    for name, bits in pins.items():
        if (layer := layout.by_name[name]).container and layer.projection:
            name = layer.container if whole[layer.container] else layer.projection
        patterns[name] = bits
    return patterns


def _scored(sensitivity: Sensitivity, space: Space, access: ModelProvider, tell: Tell | None) -> Sensitivity:
    sensitivity = sensitivity.matching(space.layout)
    if not (missing := unscored(sensitivity, space.options())):
        return sensitivity
    labels = ", ".join(dict.fromkeys(f"{scheme.bits}-bit" for scheme in missing))
    if (model := access.at_hand(sensitivity)) is None:
        if not can_be_estimated(sensitivity, missing):
            raise WorkbenchError(Wording("Scoring ") + labels + Wording(" needs the model's weights. Pass {model}."))
        warn(f"Some {labels} costs are estimated from other schemes, as the weights are not at hand.")
        return sensitivity
    if tell:
        tell(f"Scoring the new {labels} schemes from the weights…", None)
    with closing(model):
        return ensure_scores(model, sensitivity, space)


# The explorer's slow actions: those that run the model.


class Worker:
    def __init__(self, access: ModelProvider, seed: int) -> None:
        self.access, self._seed = access, seed
        self.stopping = threading.Event()
        self._storage: Any = None
        self._trials = Counter[str]()  # Finished, by problem.

    def refine(self, solution: ExplorerSolution, trials: int, tell: Tell) -> ExplorerSolution:
        """Add `trials` to the study of this budget, menu and pins."""
        import optuna

        if trials < 1:
            raise WorkbenchError(f"The number of trials is {trials}. Give 1 or more.")
        allocator, constraints = solution.allocator, solution.space.constraints
        _require_text(allocator.sensitivity)
        budget = min(solution.budget, allocator.space.largest.bytes)
        key = digest(vars(constraints), allocator.rounding, budget)
        earlier = self._trials[key]
        self._storage = self._storage or optuna.storages.InMemoryStorage()

        def on_trial(study: optuna.Study, _: object) -> bool:
            total = self._trials[key] = self._trials[key] + 1
            words = f"Trial {total} of {earlier + trials}: the best KL on validation text is {study.best_value:.4g}."
            ending = self.stopping.is_set() or total == earlier + trials
            tell(f"{words} Confirming it on fresh text…" if ending else words, (total - earlier) / trials)
            return self.stopping.is_set()

        tell("Loading the model and rounding the candidates…", None)
        study = StudySettings(earlier + trials, self._seed, self._storage, on_trial)
        search = Search(allocator.space, SearchOptions(constraints, Goal(budget), allocator.rounding, study))
        with self.access.opened() as model:
            [found] = run_searches(model, allocator.sensitivity, search)
        problem = Problem.of(found.sensitivity, found.space.constraints, solution.problem.rounding, self.access)
        problem = replace(problem, measured_by=solution.problem.measured_by).measured_at(solution)
        refined = ExplorerSolution.following(problem, found.recipe, found.study)
        machine = Provenance(gpu_memory=solution.facts.gpu_memory, context=solution.facts.context)
        facts = refined.facts.updated(machine).updated(
            Provenance(budget=str(solution.budget), budget_bytes=solution.budget)
        )
        changed = (d.name for i, d in enumerate(problem.space.decisions) if refined.scheme(i) != solution.scheme(i))
        return replace(refined, budget=solution.budget, facts=facts, changed=frozenset(changed))

    def measure(self, solution: ExplorerSolution, tell: Tell) -> Interval:
        """Measure KL on the confirmation text, as a search's own figure is. The test text is left for the report."""
        from workbench.model.divergence import Reference
        from workbench.model.precision import float32_runner
        from workbench.rounding.quantizer import Quantizer

        sensitivity, allocator = solution.sensitivity, solution.allocator
        _require_text(sensitivity)
        tell("Loading the model and rounding the layers…", None)
        text = sensitivity.text["confirmation"]
        with self.access.opened() as stored:
            sensitivity.require_model(stored)
            model = stored.matching(allocator.space.layout)
            model.runner.require_blockwise()
            quantizer = Quantizer(model, allocator.space.target, rounding_named(allocator.rounding), sensitivity)
            weights = quantizer.weights(solution.assignment, allocator.space.layout)
            tell(f"Measuring on {len(text)} x {text.tokens.shape[1]} tokens of the confirmation text…", None)
            with float32_runner(model) as runner:
                return Interval.of(Reference(runner, text).compare(weights).kl.mean(1), text.factors).from_zero()

    def write(self, solution: ExplorerSolution, out: PathLike, tell: Tell) -> Any:
        from workbench.writer.quantization import quantize

        tell("Rounding and writing the checkpoint…", None)
        with self.access.opened() as model:
            solution.sensitivity.require_model(model)
            base = self.access.gguf_base if solution.space.target.takes_template else None
            return quantize(model, solution.recipe, out, sensitivity=solution.sensitivity, gguf_base=base)


def _require_text(sensitivity: Sensitivity) -> None:
    if not sensitivity.text:
        raise WorkbenchError("A data-free analysis has no text to measure on. Analyze with text, or use `evaluate`.")
