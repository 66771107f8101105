"""The numbers behind the pictures. Plots, explorer and card all take them from here, so they agree."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, collected_notes
from workbench.evaluation.report import Report
from workbench.recipe.baselines import Baselines
from workbench.recipe.recipe import Recipe
from workbench.schemes.scheme import FULL, Assignment
from workbench.searching.allocator import Allocator
from workbench.searching.space import Choice, Constraints, Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.targets.gguf import GGUF
from workbench.targets.gguf.shapes import layout_of_file
from workbench.targets.sizes import Sizer

_CURVE_POINTS = 160


class Point(NamedTuple):
    name: str
    bytes: int
    kl: float
    low: float  # Of a 95% interval, as is the next.
    high: float


class Placed(NamedTuple):
    """A recipe on one model's layers."""

    layout: Layout
    recipe: Recipe
    assignment: Assignment


def placed(subject: Any, model: Any = None) -> Placed:
    """`subject` is a recipe or has one; `model` gives the layers where the subject does not know them."""
    recipe = Recipe.load(getattr(subject, "recipe", subject))
    layout = layout_of(subject) or layout_of(model) or recipe.layout_for(model)
    own = layout_of_file(recipe.layer_map.context.shapes)
    if (layout := layout or own) is None:
        raise WorkbenchError("A recipe alone has no layer shapes. Pass model=, a model or its sensitivities.")
    with collected_notes():  # They are for those who write the recipe, not for those who draw it.
        if own and recipe.target == GGUF.name:  # A file is drawn as it is, with the types that we do not write.
            return Placed(layout, recipe, {name: s for name, s in recipe.requested(layout).items() if s.quantized})
        fitted = recipe.fitted(layout)
        return Placed(fitted.layout, recipe, fitted.assignment)


def layout_of(subject: Any) -> Layout | None:
    return subject if isinstance(subject, Layout) else getattr(getattr(subject, "sensitivity", subject), "layout", None)


def pinned_layers(recipe: Recipe, layout: Layout) -> set[str]:
    """Those that the recipe's search was not free to choose, fused partners included."""
    if not (pins := recipe.facts.pins):
        return set()
    try:
        space = Space(layout, Constraints(recipe.target, pins=pins, fuse=recipe.fuse, runtime=recipe.runtime))
    except WorkbenchError:  # The recipe is being replayed on a model or target to which its pins do not apply.
        return set()
    return {layer.name for decision in space.decisions if decision.pinned for layer in decision.layers}


def bytes_by_role(subject: Placed) -> dict[str, Counter[int]]:
    """For each role, bytes by width. They add up to the size of the files."""
    sizer = Sizer(subject.layout, target_named(subject.recipe.target))
    roles: dict[str, Counter[int]] = {}
    for layer in subject.layout.layers:
        scheme = subject.assignment.get(layer.name, FULL)
        role = "experts" if layer.container else layer.role.replace("shared_", "shared ")
        roles.setdefault(role, Counter())[scheme.bits] += sizer.bytes([layer], scheme)
    return roles | {"norms, other": Counter({16: sizer.fixed})}


def predicted_point(name: str, size: int, sensitivity: Sensitivity, folds: np.ndarray) -> Point:
    """The interval covers the choice of calibration text, not the error of the prediction itself."""
    kl, reach = float(folds @ sensitivity.statistics.fold_shares), 1.96 * float(sensitivity.standard_error(folds))
    return Point(name, size, kl, max(kl - reach, 0.0), kl + reach)


def chosen_point(allocator: Allocator, choice: Choice, name: str = "this recipe") -> Point:
    folds = np.sum([costs[option] for costs, option in zip(allocator.fold_costs, choice, strict=True)], axis=0)
    return predicted_point(
        name, allocator.space.size(choice).bytes, allocator.sensitivity, folds + allocator.fixed_folds
    )


def best_curve(allocator: Allocator) -> list[Point]:
    """Least predicted KL against size: the corners of the knapsack's convex hull, each a recipe in itself."""
    knapsack, fold_costs = allocator.knapsack, allocator.fold_costs
    size = allocator.space.size(knapsack.smallest).bytes
    folds = allocator.fixed_folds.astype(float)
    folds += np.sum([costs[option] for costs, option in zip(fold_costs, knapsack.smallest, strict=True)], axis=0)
    changes = (fold_costs[s.decision][s.after] - fold_costs[s.decision][s.before] for s in knapsack.steps)
    all_sizes = np.cumsum([size, *(step.growth for step in knapsack.steps)])
    all_folds = np.cumsum([folds, *changes], axis=0).clip(0)
    kept = np.unique(np.searchsorted(all_sizes, np.linspace(size, all_sizes[-1], _CURVE_POINTS).astype(np.int64)))
    return [predicted_point("", int(all_sizes[i]), allocator.sensitivity, all_folds[i]) for i in kept]


def uniform_points(allocator: Allocator) -> list[Point]:
    """Every searched layer at one width, for each width on the menu."""
    space, constraints, sensitivity = allocator.space, allocator.space.constraints, allocator.sensitivity
    menu = space.bits, space.group_sizes, constraints.fuse, constraints.tensor_parallel
    baselines = Baselines(space.layout, space.target, *menu, unfit=sensitivity.without_price)
    points = []
    for bits in (bits for bits in space.bits if bits < 16):
        baseline = baselines.uniform(bits)
        tables = {s: sensitivity.fold_kl(s, allocator.rounding) for s in set(baseline.assignment.values())}
        rows = [tables[s][sensitivity.index[x]] for x, s in baseline.assignment.items() if x in sensitivity.index]
        if rows and any(scheme.bits == bits for scheme in tables):  # A width may fit no layer.
            folds = np.sum(rows, axis=0) + allocator.fixed_folds
            points.append(predicted_point(baseline.name, baseline.size.bytes, sensitivity, folds))
    return points


def visible(curve: list[Point], marks: list[Point]) -> list[Point]:
    """The part of a curve worth a logarithmic axis: KL plunges to zero as the last layers reach 16 bits."""
    if not (marks := [mark for mark in marks if mark.kl > 0]):
        return [point for point in curve if point.kl > 1e-3 * curve[0].kl]
    floor = min(mark.kl for mark in marks) / 3
    return [point for point in curve if point.kl >= floor]


def measured_points(report: Report, domain: str | None = None) -> list[Point]:
    return [Point(result.name, result.bytes, *report.interval(result, domain)) for result in report.results]
