"""From predicted costs to recipes. The allocator sees costs and sizes, never a model."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from workbench.checkpoint.attention import attention_modules, cache_bytes
from workbench.checkpoint.layout import Layer
from workbench.errors import Wording, WorkbenchError
from workbench.model.machine import Machine
from workbench.recipe.baselines import Baselines
from workbench.recipe.fitting import Fitted
from workbench.recipe.provenance import Provenance, recorded_kl
from workbench.recipe.recipe import Recipe
from workbench.schemes.custom import definitions
from workbench.schemes.roundings import usual_rounding
from workbench.schemes.scheme import FULL, Scheme
from workbench.searching.knapsack import Arrays, Knapsack, Relaxation
from workbench.searching.space import Choice, Space
from workbench.sensitivity.metrics import Metric
from workbench.sensitivity.table import Sensitivity
from workbench.targets.layer_map import LayerMap
from workbench.targets.loading import OLDEST
from workbench.targets.target import Size
from workbench.util.console import size_text
from workbench.util.files import digest
from workbench.util.names import brief

if TYPE_CHECKING:
    import optuna
    import pandas as pd


_MOST_OPTIONS = 6
_DOUBT = 3.0
_FAR_CUT_OFFS = (0.04, 0.01, 0, 0.01, 0.04)
_NO_SCORE = "has no finite {} (its scales overflow, or it was never scored)"


class Allocator:
    def __init__(self, space: Space, sensitivity: Sensitivity, rounding: str) -> None:
        sensitivity = sensitivity.matching(space.layout)
        schemes = {scheme for decision in space.decisions for scheme in decision.schemes}
        tables = {scheme: sensitivity.fold_kl(scheme, rounding) for scheme in schemes}
        space = _with_finite_scores(space, sensitivity, tables)
        self.space, self.sensitivity, self.rounding = space, sensitivity, rounding
        self.fold_costs = []  # For each decision, [options, folds].
        for decision in space.decisions:
            # Text says nothing about a pinned tower: it costs nothing that we can measure.
            rows = [sensitivity.index[x.name] for x in decision.layers if x.name in sensitivity.index]
            self.fold_costs.append(np.array([tables[scheme][rows].sum(0) for scheme in decision.schemes]))
        self.costs = [costs @ sensitivity.statistics.fold_shares for costs in self.fold_costs]
        self.cache_costs = sensitivity.cache_kl(space.target.rules.cache_scales, rounding)  # [blocks, folds]

    @property
    def metric(self) -> Metric:
        return self.sensitivity.metric

    @property
    def fixed_folds(self) -> np.ndarray:
        """What the FP8 cache adds to every choice."""
        return self.cache_costs[list(self.space.layout.fp8_cache)].sum(0)

    @property
    def fixed_cost(self) -> float:
        return self.sensitivity.cache_total(self.space.layout, self.space.target.rules.cache_scales, self.rounding)

    def with_cache(self, blocks: Collection[int]) -> "Allocator":
        other = copy.copy(self)
        other.space = self.space.with_cache(blocks)
        return other

    def as_usual(self, choice: Choice) -> "Allocator":
        """Return a copy whose recipes have the rounding that this choice gets if the user has asked for none."""
        other = copy.copy(self)
        other.rounding = usual_rounding(self.rounding, self.space.size(choice).bpw)
        return other

    @cached_property
    def knapsack(self) -> Knapsack:
        return Knapsack(self.space.sizes, self.costs)

    def solve(self, budget: int, costs: Arrays | None = None) -> list[int]:
        """The exact best choice within `budget` bytes."""
        knapsack = self.knapsack if costs is None else Knapsack(self.space.sizes, costs)
        return knapsack.solve(budget - self.space.fixed_bytes)

    def best(self, budget: int) -> "Solution":
        return Solution(self, budget, self.solve(budget))

    def relax(self, budget: int) -> Relaxation:
        return self.knapsack.relax(budget - self.space.fixed_bytes)

    def estimate(self, budget: int) -> float:
        """Return a KL just below the predicted KL of the best choice, and much quicker: as if a part of a step could be
        taken.
        """
        choice, cut_off, room = self.relax(min(budget, self.space.largest.bytes))
        return self.predict(choice) - cut_off * room

    def predict(self, choice: Choice) -> float:
        return self.fixed_cost + float(sum(costs[option] for costs, option in zip(self.costs, choice, strict=True)))

    def solve_with_bandwidth_limit(self, budget: int, read: int, costs: Arrays | None = None) -> list[int]:
        """Solve within `budget`, at the lowest toll on each byte read that keeps a token's to `read`, or as near as
        any.
        """
        space, costs = self.space, self.costs if costs is None else costs
        if space.read_per_token(choice := self.solve(budget, costs)) <= read:
            return choice
        reads = [space.sizer.read_share(d.layers[0]) * d.data_sizes for d in space.decisions]
        unit = sum(float(own.max()) for own in costs) / sum(float(own.max()) for own in reads) or 1.0

        def tolled(power: float) -> list[int]:
            return self.solve(budget, [own + unit * 2**power * more for own, more in zip(costs, reads, strict=True)])

        low, high = -30.0, 20.0
        for _ in range(16):
            middle = (low + high) / 2
            low, high = (low, middle) if space.read_per_token(tolled(middle)) <= read else (middle, high)
        return tolled(high)

    def smallest_under(self, max_kl: float) -> int:
        """The fewest bytes at which predicted KL is at most `max_kl`."""
        low, high = self.space.smallest.bytes, self.space.largest.bytes
        if (least := self.predict(self.solve(high))) > max_kl:
            raise WorkbenchError(
                f"No recipe stays under a KL of {max_kl:.3g}: these widths and pins reach {least:.3g} at best. "
                + Wording("Raise the cap, or allow 16 in {bits}.")
            )
        while low < high:
            middle = (low + high) // 2
            choice = self.solve(middle)
            low, high = (low, self.space.size(choice).bytes) if self.predict(choice) <= max_kl else (middle + 1, high)
        return high

    def shortlist(self, budget: int) -> dict[Layer, set[Scheme]]:
        """Return the options that are worth rounding: those that win if a decision's costs are three times off.

        A cost far above the others' usually lies in a few tokens or inputs, such as attention sinks, and rounding can
        remove nearly all of that. So each decision also gets the options that it would take at an ordinary cost.
        """
        cut_off, decisions = self.relax(budget).cut_off, self.space.decisions
        # A bit quarters a cost, which lets decisions with different options be compared.
        fragility = [
            max(cost * 4.0 ** (scheme.bits - 4) for scheme, cost in zip(own.schemes, costs, strict=True))
            / sum(layer.weights for layer in own.layers)
            for own, costs in zip(decisions, self.costs, strict=True)
        ]
        excesses = np.array(fragility) / max(float(np.median(fragility or [1.0])), 1e-30)
        wanted: dict[Layer, set[Scheme]] = {}
        for decision, costs, chosen, excess in zip(decisions, self.costs, self.solve(budget), excesses, strict=True):
            beyond = _DOUBT * 2.0 ** np.arange(1, np.log2(max(excess, 1e-30) / _DOUBT) + 1)
            factors = np.array([*_DOUBT ** np.linspace(-1, 1, len(_FAR_CUT_OFFS)), *beyond])
            totals = costs + cut_off * factors[:, None] * decision.sizes
            near = (totals - 0.05 * costs <= totals.min(1, keepdims=True)).any(0)
            if self.space.target.rules.everything:  # Dozens are near. Each cut-off's best comes first.
                penalties = np.array([*_FAR_CUT_OFFS, *np.full(len(beyond), _FAR_CUT_OFFS[-1])])[:, None]
                distance = ((totals - totals.min(1, keepdims=True)) / (costs + 1e-30) + penalties).min(0)
                near[np.argsort(distance, kind="stable")[_MOST_OPTIONS + len(beyond) :]] = False
            elif len(set((widths := np.array(list(map(_size_class, decision.schemes))))[near]) - {str(FULL.bits)}) > 1:
                # Beside the choice of a width, that among its schemes is too small to be worth rounding them all.
                central = np.where(near, costs + cut_off * decision.sizes, np.inf)
                best = [np.where(widths == bits, central, np.inf).argmin() for bits in set(widths[near])]
                near = np.isin(np.arange(len(near)), best)
            near[chosen] = True
            schemes = {scheme for scheme, kept in zip(decision.schemes, near, strict=True) if kept}
            wanted |= {layer: schemes | {FULL} for layer in decision.layers}
        return wanted

    def stability(self, budget: int, choice: Choice, resamples: int = 30, seed: int = 0) -> "pd.DataFrame":
        """How often each decision's width differs from `choice` when the text's folds are drawn again."""
        import pandas as pd

        statistics, decisions = self.sensitivity.statistics, self.space.decisions
        chance, domains = np.random.default_rng(seed), np.array(statistics.fold_domains)
        widths = [decision.schemes[option].bits for decision, option in zip(decisions, choice, strict=True)]
        flips = np.zeros(len(decisions))
        for _ in range(resamples):
            drawn = [chance.choice(np.flatnonzero(domains == domain)) for domain in domains]
            other = self.solve(budget, [costs[:, drawn] @ statistics.fold_shares for costs in self.fold_costs])
            flips += [d.schemes[option].bits != bits for d, option, bits in zip(decisions, other, widths, strict=True)]
        frame = pd.DataFrame({"module": [d.name for d in decisions], "bits": widths, "flips": flips / resamples})
        return frame.sort_values("flips", ascending=False, kind="stable", ignore_index=True).assign(
            **self.sensitivity.facts.settings
        )

    def baselines(self, choice: Choice, start: Fitted | None = None) -> Baselines:
        """They get the choice's embedding and head, or the bytes that those save would count as a gain from mixing."""
        space, constraints = self.space, self.space.constraints
        layers, searches = space.layout.by_name, space.target.rules.searches
        shared = {name: s for name, s in space.assignment(choice).items() if not searches(layers[name])}
        menu = space.bits, space.group_sizes, constraints.fuse, constraints.tensor_parallel
        return Baselines(space.layout, space.target, *menu, start, self.sensitivity.without_score, shared)

    def recorded_kl(self, choice: Choice) -> float | None:
        """Return the predicted KL as a recipe records it. A metric that is not in nats gives none."""
        return self.metric.as_kl(recorded_kl(self.predict(choice)))

    def recipe(self, choice: Choice, facts: Provenance) -> Recipe:
        """`facts` are added to the provenance."""
        space, constraints, size = self.space, self.space.constraints, self.space.size(choice)
        layer_map = LayerMap.explicit(space.layout, space.assignment(choice))
        layer_map = layer_map.with_context(custom=definitions(constraints.custom))
        chosen = Provenance(
            bits=space.built_in_bits,
            group_sizes=list(space.group_sizes),
            pins=dict(constraints.pins),
            head=constraints.head,
            all_schemes=space.target.rules.everything or None,
            embedding=constraints.embedding or None,
            act_bits=constraints.act_bits if constraints.act_bits < 16 else None,
            capability=None if constraints.capability == OLDEST else constraints.capability,
            bytes=size.bytes,
            bpw=round(size.bpw, 4),
            predicted_kl=self.recorded_kl(choice),
            schemes_hash=digest(layer_map.entries),
        )
        provenance = self.sensitivity.facts.updated(chosen).updated(facts).for_sharing().to_json()
        settings = space.target.name, self.rounding, constraints.fuse, constraints.tensor_parallel
        return Recipe(layer_map, *settings, provenance, self.sensitivity.detached(), constraints.runtime)


def _size_class(scheme: Scheme) -> str:
    """The codebook types of one width lie as far apart in size as widths do elsewhere."""
    return scheme.data_type if scheme.has_codebook else str(scheme.bits)


def _with_finite_scores(space: Space, sensitivity: Sensitivity, tables: Mapping[Scheme, np.ndarray]) -> Space:
    """Return the space without the options whose predicted KL is not finite, which must never pass for cheap."""
    barred: dict[str, set[Scheme]] = {}
    for scheme, kl in tables.items():
        for row in np.flatnonzero(~np.isfinite(kl).all(1)):
            barred.setdefault(sensitivity.layers[row].name, set()).add(scheme)
    if not barred:
        return space
    options, faulty, no_score = {}, [], _NO_SCORE.format(sensitivity.metric.label)
    for decision in space.decisions:
        own = [x for x in decision.layers if not barred.get(x.name, set()).isdisjoint(decision.schemes)]
        options[decision.layers[0]] = set(decision.schemes).difference(*(barred[layer.name] for layer in own))
        faulty += [layer.tensor for layer in own]
        if not options[decision.layers[0]]:
            raise WorkbenchError(f"{own[0].tensor} {no_score} under any scheme that it may take. Allow it 16 bits.")
    if not faulty:
        return space
    scored = space.restricted(options)
    scored.notes = [*space.notes, f"{brief(faulty)} {no_score} under some schemes, which are left out for it."]
    return scored


@dataclass(frozen=True, repr=False)
class Solution:
    """A choice of schemes within a budget. A search's result and each state of the explorer are solutions."""

    allocator: Allocator
    budget: int  # In bytes.
    choice: list[int]
    facts: Provenance = field(default_factory=Provenance)  # What a search adds to the recipe's provenance.
    study: "optuna.Study | None" = None  # None if no trials were run.

    @property
    def space(self) -> Space:
        return self.allocator.space

    @property
    def sensitivity(self) -> Sensitivity:
        """The analysis, with what has been measured of its rounding."""
        return self.allocator.sensitivity

    @cached_property
    def assignment(self) -> dict[str, Scheme]:
        return self.space.assignment(self.choice)

    @cached_property
    def size(self) -> Size:
        return self.space.size(self.choice)

    @cached_property
    def bytes_per_token(self) -> int:
        """The bytes of weights that generating one token reads, which bounds its speed."""
        return self.space.read_per_token(self.choice)

    @cached_property
    def score(self) -> float:
        """The sum of the layers' scores by the analysis's metric."""
        return self.allocator.predict(self.choice)

    @property
    def predicted_kl(self) -> float | None:
        """None under a metric that is not in nats."""
        return self.allocator.metric.as_kl(self.score)

    @property
    def measured_kl(self) -> float | None:
        """The KL on the confirmation text."""
        return self.facts.measured_kl

    @cached_property
    def recipe(self) -> Recipe:
        return self.allocator.recipe(self.choice, Provenance(budget_bytes=self.budget).updated(self.facts))


# Sharing a machine's memory between weights and KV cache. A block's cache in FP8 frees bytes for wider weights.

_RIVAL = 1.5  # A plain cache is measured too, unless its predicted KL is this many times the best.


def why_cache_kept(space: Space) -> str | None:
    if not space.target.rules.fp8_cache:
        return f"there is no FP8 cache that can be set by block in {space.target.loading.runtimes}"
    if not space.metric.is_probe:
        return f"the metric {space.metric.name} cannot score it"
    return None if attention_modules(space.layout) else "we cannot round this kind of attention's cache"


def largest_budget(space: Space, machine: Machine, fp8: Collection[int] | None = None) -> int:
    """Return the most bytes for the weights, with all caches in FP8 that can be.

    Refuses a context that leaves too little.
    """
    if fp8 is None:
        fp8 = () if why_cache_kept(space) else tuple(attention_modules(space.layout))
    space = space.with_cache(fp8)
    if (budget := machine.weight_budget(space.layout, fp8)) < space.smallest.bytes:
        raise machine.too_small(space.layout, space.smallest.bytes, fp8)
    return min(budget, space.largest.bytes)


def memory_splits(allocator: Allocator, machine: Machine) -> list[Solution]:
    """Return splits of GPU memory between weights and KV cache, with the lowest predicted KL first.

    The 16-bit cache and the all-FP8 cache follow if they come near it.
    """
    layout = allocator.space.layout
    kl = allocator.cache_costs @ allocator.sensitivity.statistics.fold_shares
    freed = np.array(cache_bytes(layout, machine.context, machine.cards)[: len(kl)]) // 2
    offered = [] if why_cache_kept(allocator.space) else np.flatnonzero(np.isfinite(kl) & (freed > 0)).tolist()
    offered.sort(key=lambda block: kl[block] / freed[block])
    largest_budget(allocator.space, machine, offered)
    _ = allocator.knapsack  # Made once, for all the copies.
    found = {}
    for count in range(len(offered) + 1):
        own = allocator.with_cache(offered[:count])
        budget = min(machine.weight_budget(layout, offered[:count]), own.space.largest.bytes)
        if budget >= own.space.smallest.bytes:
            found[count] = own.best(budget)
    best = min(found, key=lambda count: found[count].score)
    near = (n for n in (0, len(offered)) if n in found and found[n].score < _RIVAL * found[best].score)
    return [found[count] for count in dict.fromkeys([best, *near])]


def sharing_note(space: Space, machine: Machine, weights: int) -> str:
    layout, reason = space.layout, why_cache_kept(space)
    kind = f"in FP8 in {len(layout.fp8_cache)} of {layout.blocks} blocks" if layout.fp8_cache else "at 16 bits"
    return (
        f"Of the {size_text(machine.usable)} that the runtime leaves free, weights take {size_text(weights)} and "
        f"{machine.context:,} tokens of KV cache take {size_text(machine.cache(layout, layout.fp8_cache))}, "
        f"{kind}{f', since {reason}' if reason else ''}. A token at the full context reads all of that cache."
    )
