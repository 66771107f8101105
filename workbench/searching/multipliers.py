"""The search space that Optuna sees: some tens of factors on predicted costs.

The knapsack turns any setting of them into a recipe within the budget. One parameter a layer would not do: almost all
such recipes miss the budget. Names are short, since Optuna's plots cut them off at 20 characters.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from workbench.schemes.scheme import FULL, Assignment
from workbench.searching.allocator import Allocator
from workbench.searching.space import LayerGroup

DEPTHS = ("early", "middle", "late")
CLOSE_CALLS = 8
FOLLOW = "follow the start"
STEEPNESS = "cost exponent"  # Above 1, large errors count for more than their sum.
ROUTERS = "cost before routers"  # For a layer whose error reaches every router; for one that reaches half, its root.
_FACTOR = FloatDistribution(0.5, 2.0, log=True)
_DOMAIN = FloatDistribution(1 / 64, 1.0, log=True)
_AS_PREDICTED = "as predicted"
_CALLS = {_AS_PREDICTED: 1.0, "narrower": 0.6, "wider": 1.6}

Setting = dict[str, Any]  # Under the names that the study has.


def width_name(bits: int | str) -> str:
    return f"{bits}-bit cost"


def _role_name(role: str) -> str:
    return f"{_short(role)} cost"


def _depth_name(depth: str) -> str:
    return f"{depth} blocks cost"


def _domain_name(domain: str) -> str:
    return f"{domain} weight"


def _short(role: str) -> str:
    return role.replace("+shared_", "+").replace("_", " ")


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
        self._calls = _call_names(allocator.space.decisions)
        self.distributions = dict(stored or self._offered(budget, by_domain))
        self._in_study = {self._from_version_1(name): name for name in self.distributions}
        self.neutral: Setting = {
            name: _AS_PREDICTED if isinstance(own, CategoricalDistribution) else float(name != FOLLOW)
            for name, own in self.distributions.items()
        }

    def _from_version_1(self, name: str) -> str:
        """Return today's name for a parameter of a stored study."""
        if name.endswith((" cost", " weight")):
            return name
        kind, _, rest = name.partition(" ")
        renames = {"role": _role_name, "depth": _depth_name, "width": width_name, "domain": _domain_name}
        if kind == "call":
            return self._calls.get(rest, name)
        return renames[kind](rest) if kind in renames else {"steepness": STEEPNESS, "routers": ROUTERS}.get(name, name)

    def has(self, name: str) -> bool:
        return name in self._in_study

    def _offered(self, budget: int | None, by_domain: bool) -> dict[str, BaseDistribution]:
        allocator, decisions = self._allocator, self._allocator.space.decisions
        widths = sorted({scheme.bits for decision in decisions for scheme in decision.schemes if scheme.bits < 8})
        groups = {name for decision in decisions if len(decision.schemes) > 1 for name in self._groups_of(decision)}
        multipliers: dict[str, BaseDistribution] = dict.fromkeys(sorted(groups), _FACTOR)
        multipliers |= {width_name(bits): _FACTOR for bits in widths[:-1]}
        if widths and widths[0] < 4:
            multipliers[STEEPNESS] = FloatDistribution(0.7, 1.6, log=True)
        if len(self._routed):
            multipliers[ROUTERS] = FloatDistribution(0.5, 4.0, log=True)
        if by_domain and len(allocator.sensitivity.domains) > 1 and allocator.metric.is_probe:
            multipliers |= {_domain_name(domain): _DOMAIN for domain in allocator.sensitivity.domains}
        if budget is not None:
            order, _, _ = allocator.knapsack.closeness(allocator.relax(budget))
            for number in order[:CLOSE_CALLS]:
                multipliers[self._calls[decisions[number].name]] = CategoricalDistribution(list(_CALLS))
        if self._start is not None:
            multipliers[FOLLOW] = FloatDistribution(0.0, 1.0)
        return multipliers

    def _groups_of(self, decision: LayerGroup) -> list[str]:
        """The role and depth multipliers that act on a decision."""
        block, blocks = decision.layers[0].block, self._allocator.space.layout.blocks
        depth = [] if block is None else [_depth_name(DEPTHS[len(DEPTHS) * min(block, blocks - 1) // blocks])]
        return [_role_name(decision.role), *depth]

    def members(self) -> dict[str, list[str]]:
        """Return, for each role and depth that has a multiplier, the names of its layers."""
        found: dict[str, list[str]] = {}
        for decision in self._allocator.space.decisions:
            for group in self._groups_of(decision):
                found.setdefault(group, []).extend(layer.name for layer in decision.layers)
        return {group: names for group, names in found.items() if self.has(group)}

    def changed(self, setting: Setting, changes: Mapping[str, float]) -> Setting:
        """Return the setting with those of the changes that have a multiplier, within its limits."""
        found = dict(setting)
        for name in filter(self.has, changes):
            if isinstance(limits := self.distributions[self._in_study[name]], FloatDistribution):
                found[self._in_study[name]] = float(np.clip(changes[name], limits.low, limits.high))
        return found

    def from_ratios(self, setting: Setting, ratios: Mapping[str, float]) -> Setting:
        """Each group is corrected by its measured over predicted KL."""
        depths = set(map(_depth_name, DEPTHS))
        for is_depth in (False, True):
            own = {name: ratio for name, ratio in ratios.items() if (name in depths) == is_depth}
            middle = np.median(list(own.values())) if own else 1.0
            setting = self.changed(setting, {name: ratio / middle for name, ratio in own.items()})
        return setting

    def towards_worst(self, setting: Setting, kl: Mapping[str, float], power: float) -> Setting:
        """Each domain counts by a power of its measured KL."""
        worst = max(kl.values(), default=0.0) or 1.0
        return self.changed(setting, {_domain_name(name): (max(own, 0) / worst) ** power for name, own in kl.items()})

    def costs(self, in_study: Mapping[str, Any]) -> list[np.ndarray]:
        allocator, statistics, result = self._allocator, self._allocator.sensitivity.statistics, []
        setting = {name: in_study[own] for name, own in self._in_study.items() if own in in_study}
        weights = np.array([setting.get(_domain_name(domain), 1.0) for domain in statistics.fold_domains])
        shares = statistics.fold_shares * weights / np.average(weights, weights=statistics.fold_shares)
        for decision, folds in zip(allocator.space.decisions, allocator.fold_costs, strict=True):
            factor = np.prod([setting.get(name, 1.0) for name in self._groups_of(decision)])
            factor *= _CALLS[setting.get(self._calls[decision.name], _AS_PREDICTED)]
            factor *= setting.get(ROUTERS, 1.0) ** self._routers_reached(decision)
            costs = (folds @ shares) ** setting.get(STEEPNESS, 1.0)
            result.append(costs * factor * [setting.get(width_name(s.bits), 1.0) for s in decision.schemes])
        if self._start is not None and (follow := setting.get(FOLLOW)):
            # At 1 a departure costs more than any KL, so the start is kept wherever the budget allows.
            penalty = follow**8 * sum(float(costs.max()) for costs in result)
            for decision, costs in zip(allocator.space.decisions, result, strict=True):
                wanted = max(self._start.get(layer.name, FULL) for layer in decision.layers)
                costs += [penalty * ((s.bits != wanted.bits) + 0.1 * (s != wanted)) for s in decision.schemes]
        return result

    def _routers_reached(self, decision: LayerGroup) -> float:
        """Return the share of the routers that a group feeds.

        The probe follows gradients, and so cannot see a router change its choice.
        """
        layer = decision.layers[0]
        if not len(self._routed) or layer.block is None:
            return float(layer.kind == "embedding")
        after_own = layer.kind == "expert" or layer.role.startswith("shared_")
        return float(np.mean(self._routed >= layer.block + after_own))


def _call_names(decisions: list[LayerGroup]) -> dict[str, str]:
    """Name each decision by its block and role, or by its module where those do not tell it apart."""
    places = ((own.name, own.layers[0].block, _short(own.role)) for own in decisions)
    names = {module: role if block is None else f"block {block} {role}" for module, block, role in places}
    counts = Counter(names.values())
    return {module: name if counts[name] == 1 else module for module, name in names.items()}
