"""Measuring choices on held-out text, with the weights that would really be written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from workbench.checkpoint.layout import Layer, runs_of
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.precision import float32_runner
from workbench.model.runner import Runner
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.searching.allocator import Allocator
from workbench.searching.space import Choice, LayerGroup
from workbench.text.sequences import Sequences

# The search space that Optuna sees: some tens of factors on predicted costs.
#
# The knapsack turns any setting of them into a recipe within the budget. One parameter a layer would not do:
# almost all such recipes miss the budget.

DEPTHS = ("early", "middle", "late")
CLOSE_CALLS = 8
FOLLOW = "follow the start"
STEEPNESS = "steepness"  # The power of each cost. Above 1, large errors count for more than their sum.
ROUTERS = "routers"  # The factor for a layer whose error reaches every router; for one that reaches half, its root.
_FACTOR = FloatDistribution(0.5, 2.0, log=True)
_DOMAIN = FloatDistribution(1 / 64, 1.0, log=True)
_CALLS = {"as predicted": 1.0, "narrower": 0.6, "wider": 1.6}
_NEUTRAL = {"call": "as predicted", "follow": 0.0}  # By a multiplier's first word. All others are neutral at 1.

Setting = dict[str, Any]


class CostMultipliers:
    def __init__(
        self,
        allocator: Allocator,
        budget: int | None,
        start: Assignment | None = None,
        stored: Mapping[str, BaseDistribution] | None = None,
        by_domain: bool = False,
    ) -> None:
        """Close calls belong to one `budget`. `start` is a recipe that trials may lean towards.

        `stored` are the multipliers of a study that is resumed, which keeps them. `by_domain` adds a weight for each.
        """
        self._allocator, self._start = allocator, start
        layers = allocator.space.layout.layers
        self._routed = np.array(sorted({layer.block or 0 for layer in layers if layer.kind == "expert"}))
        self.distributions = dict(stored or self._offered(budget, by_domain))
        self.neutral: Setting = {name: _NEUTRAL.get(name.split()[0], 1.0) for name in self.distributions}

    def _offered(self, budget: int | None, by_domain: bool) -> dict[str, BaseDistribution]:
        allocator, decisions = self._allocator, self._allocator.space.decisions
        widths = sorted({scheme.bits for decision in decisions for scheme in decision.schemes if scheme.bits < 8})
        groups = {name for decision in decisions if len(decision.schemes) > 1 for name in self._groups_of(decision)}
        multipliers: dict[str, BaseDistribution] = dict.fromkeys(sorted(groups), _FACTOR)
        multipliers |= {f"width {bits}": _FACTOR for bits in widths[:-1]}
        if widths and widths[0] < 4:
            multipliers[STEEPNESS] = FloatDistribution(0.7, 1.6, log=True)
        if len(self._routed):
            multipliers[ROUTERS] = FloatDistribution(0.5, 4.0, log=True)
        if by_domain and len(allocator.sensitivity.domains) > 1:
            multipliers |= {f"domain {domain}": _DOMAIN for domain in allocator.sensitivity.domains}
        if budget is not None:
            order, _, _ = allocator.knapsack.closeness(allocator.relax(budget))
            multipliers |= {
                f"call {decisions[i].name}": CategoricalDistribution(list(_CALLS)) for i in order[:CLOSE_CALLS]
            }
        if self._start is not None:
            multipliers[FOLLOW] = FloatDistribution(0.0, 1.0)
        return multipliers

    def _groups_of(self, decision: LayerGroup) -> list[str]:
        """The role and depth multipliers that act on a decision."""
        block, blocks = decision.layers[0].block, self._allocator.space.layout.blocks
        depth = [] if block is None else [f"depth {DEPTHS[len(DEPTHS) * min(block, blocks - 1) // blocks]}"]
        return [f"role {decision.role}", *depth]

    def members(self) -> dict[str, list[str]]:
        """Return, for each role and depth that has a multiplier, the names of its layers."""
        found: dict[str, list[str]] = {}
        for decision in self._allocator.space.decisions:
            for group in self._groups_of(decision):
                found.setdefault(group, []).extend(layer.name for layer in decision.layers)
        return {group: names for group, names in found.items() if group in self.distributions}

    def changed(self, setting: Setting, changes: Mapping[str, float]) -> Setting:
        """Return the setting with those of the changes that have a multiplier, as far as it turns."""
        limits = {name: own for name, own in self.distributions.items() if isinstance(own, FloatDistribution)}
        return setting | {
            k: float(np.clip(v, limits[k].low, limits[k].high)) for k, v in changes.items() if k in limits
        }

    def from_ratios(self, setting: Setting, ratios: Mapping[str, float]) -> Setting:
        """Each group is corrected by its measured over predicted KL."""
        for kind in ("role", "depth"):
            own = {name: ratio for name, ratio in ratios.items() if name.startswith(kind)}
            middle = np.median(list(own.values())) if own else 1.0
            setting = self.changed(setting, {name: ratio / middle for name, ratio in own.items()})
        return setting

    def towards_worst(self, setting: Setting, kl: Mapping[str, float], power: float) -> Setting:
        """Each domain counts by a power of its measured KL."""
        worst = max(kl.values(), default=0.0) or 1.0
        return self.changed(setting, {f"domain {name}": (max(own, 0) / worst) ** power for name, own in kl.items()})

    def costs(self, setting: Mapping[str, Any]) -> list[np.ndarray]:
        allocator, statistics, result = self._allocator, self._allocator.sensitivity.statistics, []
        weights = np.array([setting.get(f"domain {domain}", 1.0) for domain in statistics.fold_domains])
        shares = statistics.fold_shares * weights / np.average(weights, weights=statistics.fold_shares)
        for decision, folds in zip(allocator.space.decisions, allocator.fold_costs, strict=True):
            factor = np.prod([setting.get(name, 1.0) for name in self._groups_of(decision)])
            factor *= _CALLS[setting.get(f"call {decision.name}", "as predicted")]
            factor *= setting.get(ROUTERS, 1.0) ** self._routers_reached(decision)
            costs = (folds @ shares) ** setting.get(STEEPNESS, 1.0)
            result.append(costs * factor * [setting.get(f"width {s.bits}", 1.0) for s in decision.schemes])
        if self._start is not None and (follow := setting.get(FOLLOW)):
            # At 1 a departure costs more than any KL, so the start is kept wherever the budget allows.
            penalty = follow**8 * sum(float(costs.max()) for costs in result)
            for decision, costs in zip(allocator.space.decisions, result, strict=True):
                wanted = max(self._start.get(layer.name, FULL) for layer in decision.layers)
                costs += [penalty * ((s.bits != wanted.bits) + 0.1 * (s != wanted)) for s in decision.schemes]
        return result

    def _routers_reached(self, decision: LayerGroup) -> float:
        """Return the routers that a group feeds as a share.

        The probe follows gradients, and so cannot see a router change its choice.
        """
        layer = decision.layers[0]
        if not len(self._routed) or layer.block is None:
            return float(layer.kind == "embedding")
        after_own = layer.kind == "expert" or layer.role.startswith("shared_")
        return float(np.mean(self._routed >= layer.block + after_own))


_STAGE = 2  # Sequences between chances to prune.
_SPLITS = ("validation", "confirmation")


class TrialEvaluator:
    def __init__(self, allocator: Allocator, quantizer: Quantizer, runner: Runner) -> None:
        self.allocator, self._quantizer = allocator, quantizer
        self.runtime, self._runner = quantizer.model.runtime, runner
        self._references: dict[tuple[tuple[str, int], ...], Reference] = {}
        self._known: dict[tuple[object, ...], np.ndarray] = {}

    def release(self) -> None:
        """Free the source's answers."""
        for reference in self._references.values():
            reference.release()

    def text(self, split: str) -> Sequences:
        return self.allocator.sensitivity.text[split]

    def token_kl(self, assignment: Assignment, split: str, numbers: Sequence[int], cache: bool = True) -> np.ndarray:
        """KL [sequences, length] of some sequences. Without `cache`, no KV cache is rounded."""
        text, layout = self.text(split), self.allocator.space.layout if cache else None
        own = wanted = tuple((split, number) for number in numbers)
        if self._runner.streamed:  # Each pass reads the model anew, so it takes all sequences that a search looks at.
            own = tuple((name, number) for name in _SPLITS for number in range(len(self.text(name))))
        key = own, frozenset(assignment.items()), layout.fp8_cache if layout else ()
        if own not in self._references:
            text = Sequences.joined(*map(self.text, _SPLITS)) if own is not wanted else text.take(numbers)
            self._references[own] = Reference(self._runner, text)
        if key not in self._known:
            self._known[key] = self._references[own].compare(self._quantizer.weights(assignment, layout)).kl
        return self._known[key][[own.index(sequence) for sequence in wanted]]

    def sequences(self, assignment: Assignment, split: str = "validation", cache: bool = True) -> Iterator[float]:
        """KL of each sequence, times what it counts for by its domain's weight, measured only as it is asked for."""
        text = self.text(split)
        for numbers in runs_of(len(text), _STAGE):
            yield from (self.token_kl(assignment, split, numbers, cache).mean(1) * text.factors[numbers]).tolist()

    def kl(self, choice: Choice, split: str = "validation") -> float:
        return float(np.mean(list(self.sequences(self.allocator.space.assignment(choice), split))))

    @contextmanager
    def quantized_model(self, assignment: Assignment) -> Iterator[Any]:
        """The transformers model, with the weights and the KV cache that would be served."""
        with self._runner.using(self._quantizer.weights(assignment, self.allocator.space.layout)), torch.no_grad():
            yield self._runner.whole()

    def group_ratios(self, multipliers: CostMultipliers, choice: Choice, among_others: bool) -> dict[str, float]:
        """Measured over predicted KL of one role, or one third of the depth, at a time.

        That shows a group's bias far more clearly than a trial, in which it is a small change to a large sum. Its
        cost is that of rounding it alone, or `among_others` what its return to 16 bits saves. The two differ where
        errors do not add: at few bits, and where routers flip.
        """
        allocator, ratios = self.allocator, {}
        whole = allocator.space.assignment(choice)

        def measured(assignment: Assignment) -> float:
            return float(np.mean(list(islice(self.sequences(assignment, cache=False), 2 * _STAGE))))

        for group, members in multipliers.members().items():
            part = {name: whole[name] for name in members if name in whole}
            predicted = allocator.sensitivity.total_kl(part, allocator.rounding)
            if predicted > 0.02 * allocator.predict(choice):
                rest = {name: scheme for name, scheme in whole.items() if name not in part}
                cost = measured(whole) - measured(rest) if among_others else measured(part)
                ratios[group] = max(cost / predicted, 1e-3)
        return ratios

    def corrected(self, choice: Choice, measured: float) -> Allocator:
        """An allocator whose predictions pass through this measured point."""
        allocator, predicted = self.allocator, self.allocator.predict(choice)
        factor = measured / predicted if predicted > 0 and measured > 0 else 1.0
        return Allocator(
            allocator.space, allocator.sensitivity.with_correction(allocator.rounding, factor), allocator.rounding
        )


@contextmanager
def trial_evaluator(
    model: Model, allocator: Allocator, options: Mapping[Layer, set[Scheme]], later: Sequence[Assignment] = ()
) -> Iterator[TrialEvaluator]:
    """Round `options`. The evaluator's allocator chooses among those alone, at what they were found to cost.

    What the `later` assignments need is rounded in the same pass.
    """
    space, sensitivity, rounding = allocator.space, allocator.sensitivity, rounding_named(allocator.rounding)
    model = model.matching(space.layout)
    quantizer, ranks = Quantizer(model, space.target, rounding, sensitivity), model.runtime.ranks
    model.runner.prepare(sensitivity.text["validation"].tokens.shape[1])
    model.runner.require_blockwise()
    if rounding.needs_analysis:  # With a shared cache, each rank then finds the others' shares done.
        own = ranks.share(list(options))
        others = {x: {assignment.get(x.name, FULL) for assignment in later if rounding.needs_hessians} for x in own}
        quantizer.prepare(quantizer.grids({layer: options[layer] for layer in own}), quantizer.grids(others))
        ranks.wait()
    measured = sensitivity.with_kl_ratios(rounding.name, quantizer.kl_ratios(options)).with_correction(
        rounding.name, None
    )
    offered = space.restricted(options) if rounding.needs_analysis else space
    with float32_runner(model) as runner:
        runner.prepare(sensitivity.text["validation"].tokens.shape[1])
        evaluator = TrialEvaluator(Allocator(offered, measured, rounding.name), quantizer, runner)
        try:
            yield evaluator
        finally:
            evaluator.release()
