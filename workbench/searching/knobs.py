"""The search space that Optuna sees: some tens of factors on predicted costs.

The knapsack turns any setting of them into a recipe within the budget. One parameter a layer would not do:
almost all such recipes miss the budget.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from workbench.schemes.scheme import FULL, Assignment
from workbench.searching.allocator import Allocator
from workbench.searching.space import Decision

DEPTHS = ("early", "middle", "late")
CLOSE_CALLS = 8
FOLLOW = "follow the start"
_FACTOR = FloatDistribution(0.5, 2.0, log=True)
_CALLS = {"as predicted": 1.0, "narrower": 0.6, "wider": 1.6}


class Knobs:
    def __init__(
        self, allocator: Allocator, budget: int | None, start: Assignment | None = None, stored: Iterable[str] = ()
    ) -> None:
        """Close calls belong to one `budget`. `start` is a recipe that trials may lean towards.

        `stored` are the knobs of a study that is resumed. It keeps its calls, even if others are now the closest.
        """
        self._allocator, self._start = allocator, start
        decisions = allocator.space.decisions
        widths = sorted({scheme.bits for decision in decisions for scheme in decision.schemes if scheme.bits < 8})
        names = [name for decision in decisions if len(decision.schemes) > 1 for name in self.groups_of(decision)]
        self.groups = sorted(set(names))
        names = self.groups + [f"width {bits}" for bits in widths[:-1]]
        self.distributions: dict[str, BaseDistribution] = dict.fromkeys(names, _FACTOR)
        self.neutral: dict[str, Any] = dict.fromkeys(names, 1.0)
        if budget is not None:
            order, _, _ = allocator.knapsack.closeness(allocator.relax(budget))
            closest = [f"call {decisions[index].name}" for index in order[:CLOSE_CALLS]]
            for name in [name for name in stored if name.startswith("call ")] or closest:
                self.distributions[name], self.neutral[name] = CategoricalDistribution(list(_CALLS)), "as predicted"
        if start is not None:
            self.distributions[FOLLOW], self.neutral[FOLLOW] = FloatDistribution(0.0, 1.0), 0.0

    def groups_of(self, decision: Decision) -> list[str]:
        """The role and depth knobs that act on a decision."""
        block, blocks = decision.layers[0].block, self._allocator.space.layout.blocks
        depth = [] if block is None else [f"depth {DEPTHS[len(DEPTHS) * block // blocks]}"]
        return [f"role {decision.role}", *depth]

    def from_ratios(self, ratios: Mapping[str, float]) -> dict[str, Any]:
        """The setting that corrects each group by its measured over predicted KL."""
        setting = dict(self.neutral)
        for kind in ("role", "depth"):
            own = {name: ratio for name, ratio in ratios.items() if name.startswith(kind)}
            middle = np.exp(np.mean(np.log(list(own.values())))) if own else 1.0
            setting |= {name: float(np.clip(ratio / middle, _FACTOR.low, _FACTOR.high)) for name, ratio in own.items()}
        return setting

    def costs(self, setting: Mapping[str, Any]) -> list[np.ndarray]:
        allocator, result = self._allocator, []
        for decision, costs in zip(allocator.space.decisions, allocator.costs, strict=True):
            factor = np.prod([setting.get(name, 1.0) for name in self.groups_of(decision)])
            factor *= _CALLS[setting.get(f"call {decision.name}", "as predicted")]
            result.append(costs * factor * [setting.get(f"width {s.bits}", 1.0) for s in decision.schemes])
        if self._start is not None and (follow := setting.get(FOLLOW)):
            # At 1 a departure costs more than any KL, so the start is kept wherever the budget allows.
            penalty = follow**8 * sum(float(costs.max()) for costs in result)
            for decision, costs in zip(allocator.space.decisions, result, strict=True):
                wanted = max(self._start.get(layer.name, FULL) for layer in decision.layers)
                costs += [penalty * ((s.bits != wanted.bits) + 0.1 * (s != wanted)) for s in decision.schemes]
        return result
