"""The exact multiple-choice knapsack: one option a decision, least total cost, within a capacity.

Dynamic programming outwards from the linear relaxation's solution, closest calls first, dropping states that
are dominated or bounded out (after Pisinger 1995). It is much faster on these problems than a general MILP solver.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

Arrays = Sequence[np.ndarray]


class Relaxation(NamedTuple):
    choice: list[int]  # Within the capacity.
    price: float  # The cut-off: cost saved a byte by the first step that did not fit.


def hull(sizes: np.ndarray, costs: np.ndarray) -> list[int]:
    """The options that some price makes best, smallest first."""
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


def relax(sizes: Arrays, costs: Arrays, capacity: int) -> Relaxation:
    hulls = [hull(size, cost) for size, cost in zip(sizes, costs, strict=True)]
    choice = [options[0] for options in hulls]
    room = capacity - sum(int(size[option]) for size, option in zip(sizes, choice, strict=True))
    if room < 0:
        raise ValueError("the smallest options exceed the capacity")
    steps = [
        (float(cost[a] - cost[b]) / int(size[b] - size[a]), int(size[b] - size[a]), decision, b)
        for decision, (size, cost, options) in enumerate(zip(sizes, costs, hulls, strict=True))
        for a, b in pairwise(options)
    ]
    for gain, growth, decision, option in sorted(steps, key=lambda step: -step[0]):
        if growth > room:
            return Relaxation(choice, gain)
        room -= growth
        choice[decision] = option
    return Relaxation(choice, 0.0)


def closeness(sizes: Arrays, costs: Arrays, relaxation: Relaxation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Decisions in order of how near the cut-off they are, with each one's best gain a byte from growing and
    least loss a byte from shrinking."""
    growing, shrinking = np.zeros(len(sizes)), np.full(len(sizes), np.inf)
    for decision, (size, cost, option) in enumerate(zip(sizes, costs, relaxation.choice, strict=True)):
        for growth, saving in zip((size - size[option]).tolist(), (cost[option] - cost).tolist(), strict=True):
            if growth > 0:
                growing[decision] = max(growing[decision], saving / growth)
            elif growth < 0:
                shrinking[decision] = min(shrinking[decision], saving / growth)
    price = max(relaxation.price, 1e-300)
    return (
        np.argsort(-np.maximum(growing / price, price / np.maximum(shrinking, price)), kind="stable"),
        growing,
        shrinking,
    )


def solve(sizes: Arrays, costs: Arrays, capacity: int) -> list[int]:
    """The index of the option chosen for each decision."""
    relaxation = relax(sizes, costs, capacity)
    choice = list(relaxation.choice)
    if relaxation.price == 0:
        return choice
    order, growing, shrinking = closeness(sizes, costs, relaxation)
    # What the decisions not yet opened can still do, at best, with a byte.
    best_gain = np.append(np.maximum.accumulate(growing[order][::-1])[::-1], 0.0)[1:]
    least_loss = np.append(np.minimum.accumulate(shrinking[order][::-1])[::-1], np.inf)[1:]

    # A state is the room left and the cost, relative to the relaxation's choice.
    room = np.array([capacity - sum(int(size[option]) for size, option in zip(sizes, choice, strict=True))])
    cost = np.zeros(1)
    tolerance = 1e-12 * sum(float(c[option]) for c, option in zip(costs, choice, strict=True))
    best, best_at = 0.0, (-1, 0)
    history: list[np.ndarray] = []  # For each step, which (state, option) pairs went on.
    for step, decision in enumerate(order):
        current = choice[decision]
        room = (room[:, None] - (sizes[decision] - sizes[decision][current])).ravel()
        cost = (cost[:, None] + (costs[decision] - costs[decision][current])).ravel()
        fitting = np.where(room >= 0, cost, np.inf)
        if fitting.min() < best:
            best, best_at = fitting.min(), (step, int(fitting.argmin()))
        bound = cost - room * np.where(room >= 0, best_gain[step], least_loss[step])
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
