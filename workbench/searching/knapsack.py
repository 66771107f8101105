"""The exact multiple-choice knapsack: one option a decision, least total cost, within a capacity.

Dynamic programming outwards from the linear relaxation's solution, closest calls first, dropping states that
are dominated or bounded out (after Pisinger 1995). It is much faster on these problems than a general MILP solver.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Arrays = Sequence[np.ndarray]


class Step(NamedTuple):
    """One decision's move to its next option on the hull."""

    slope: float  # Cost saved a byte.
    growth: int
    decision: int
    before: int
    after: int


class Relaxation(NamedTuple):
    choice: list[int]  # Within the capacity.
    cut_off: float  # The cost saved per byte by the first step that did not fit.
    room: int  # The bytes that it leaves unspent.


class Knapsack:
    """All that does not depend on the capacity is worked out once, as a slider asks for many."""

    def __init__(self, sizes: Arrays, costs: Arrays) -> None:
        self._sizes, self._costs = sizes, costs
        self._size_table, self._cost_table = _table(sizes, np.int64), _table(costs, np.float64)
        if not np.isfinite(self._cost_table).all():
            raise ValueError("a cost is NaN or infinite")
        self.smallest: list[int] = []
        self.steps: list[Step] = []  # From `smallest` up, the best slope first.
        for decision, (size, cost) in enumerate(zip(sizes, costs, strict=True)):
            options = _hull(size, cost)
            self.smallest.append(options[0])
            for a, b in pairwise(options):
                growth = int(size[b] - size[a])
                self.steps.append(Step(float(cost[a] - cost[b]) / growth, growth, decision, a, b))
        self.steps.sort(key=lambda step: -step.slope)

    def relax(self, capacity: int) -> Relaxation:
        choice = list(self.smallest)
        if (room := capacity - int(_chosen(self._size_table, choice).sum())) < 0:
            raise ValueError("the smallest options exceed the capacity")
        for slope, growth, decision, _, option in self.steps:
            if growth > room:
                return Relaxation(choice, slope, room)
            room -= growth
            choice[decision] = option
        return Relaxation(choice, 0.0, room)

    def closeness(self, relaxation: Relaxation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Decisions in order of how near the cut-off they are, with each one's best slope a byte from growing and
        least loss a byte from shrinking."""
        growth = self._size_table - _chosen(self._size_table, relaxation.choice)[:, None]
        saving = _chosen(self._cost_table, relaxation.choice)[:, None] - self._cost_table
        rates = saving / np.where(growth, growth, 1)
        growing, shrinking = rates.max(1, initial=0, where=growth > 0), rates.min(1, initial=np.inf, where=growth < 0)
        cut_off = max(relaxation.cut_off, 1e-300)
        nearness = np.maximum(growing / cut_off, cut_off / np.maximum(shrinking, cut_off))
        return np.argsort(-nearness, kind="stable"), growing, shrinking

    def solve(self, capacity: int) -> list[int]:
        """The index of the option chosen for each decision."""
        sizes, costs, relaxation = self._sizes, self._costs, self.relax(capacity)
        choice = list(relaxation.choice)
        if relaxation.cut_off == 0:
            return choice
        order, growing, shrinking = self.closeness(relaxation)
        # What the decisions not yet opened can still do, at best, with a byte.
        best_slope = np.append(np.maximum.accumulate(growing[order][::-1])[::-1], 0.0)[1:]
        least_loss = np.append(np.minimum.accumulate(shrinking[order][::-1])[::-1], np.inf)[1:]

        # A state is the room left and the cost, relative to the relaxation's choice.
        room = np.array([capacity - _chosen(self._size_table, choice).sum()])
        cost = np.zeros(1)
        tolerance = 1e-12 * _chosen(self._cost_table, choice).sum()
        best, best_at = 0.0, (-1, 0)
        history: list[np.ndarray] = []  # For each step, which (state, option) pairs went on.
        for step, decision in enumerate(order):
            current = choice[decision]
            room = (room[:, None] - (sizes[decision] - sizes[decision][current])).ravel()
            cost = (cost[:, None] + (costs[decision] - costs[decision][current])).ravel()
            fitting = np.where(room >= 0, cost, np.inf)
            if fitting.min() < best:
                best, best_at = fitting.min(), (step, int(fitting.argmin()))
            bound = cost - room * np.where(room >= 0, best_slope[step], least_loss[step])
            alive = np.flatnonzero(bound < best - tolerance)
            if not len(alive):
                break
            alive = alive[np.lexsort((cost[alive], -room[alive]))]
            alive = alive[cost[alive] < np.append(np.inf, np.minimum.accumulate(cost[alive])[:-1])]
            history.append(alive)
            room, cost = room[alive], cost[alive]

        last, pair = best_at
        for step in range(last, -1, -1):
            state, choice[order[step]] = divmod(pair, len(sizes[order[step]]))
            pair = int(history[step - 1][state]) if step else 0
        return choice


def _hull(sizes: np.ndarray, costs: np.ndarray) -> list[int]:
    """The options that some cut-off makes best, smallest first."""
    size, cost = sizes.tolist(), costs.tolist()
    kept: list[int] = []
    for new in sorted(range(len(size)), key=lambda option: (size[option], cost[option])):
        if kept and cost[new] >= cost[kept[-1]]:
            continue
        while len(kept) > 1:
            a, b = kept[-2:]
            if (cost[a] - cost[b]) / (size[b] - size[a]) > (cost[b] - cost[new]) / (size[new] - size[b]):
                break
            kept.pop()
        kept.append(new)
    return kept


def _table(rows: Arrays, dtype: type) -> np.ndarray:
    """Short rows are filled up with their last option, which changes no answer."""
    table: np.ndarray = np.empty((len(rows), max(map(len, rows), default=0)), dtype)
    for filled, row in zip(table, rows, strict=True):
        filled[: len(row)], filled[len(row) :] = row, row[-1]
    return table


def _chosen(table: np.ndarray, choice: Sequence[int]) -> np.ndarray:
    return table[np.arange(len(table)), np.array(choice, np.intp)]
