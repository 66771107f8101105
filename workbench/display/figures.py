"""The numbers behind the images. Plots, explorer and card all take them from here, so they agree."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError, collected_notes
from workbench.evaluation.report import Report
from workbench.recipe.baselines import Baselines
from workbench.recipe.recipe import Recipe
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.searching.allocator import Allocator
from workbench.searching.space import Choice, Constraints, Space
from workbench.sensitivity.table import Sensitivity
from workbench.targets import TARGETS, target_named
from workbench.targets.target import Sizer
from workbench.util.names import brief

# Layers arranged by role and block: the shape of every heat map.


class Cell(NamedTuple):
    row: int
    block: int | None  # None: outside the blocks, as the embedding is. Such a cell fills its row.
    layers: list[Layer]

    @property
    def experts(self) -> int:
        return len({layer.expert for layer in self.layers} - {None})

    @property
    def name(self) -> str:
        first = self.layers[0]
        if first.container:
            one_role = all(layer.role == first.role for layer in self.layers)
            return (one_role and first.projection) or first.container
        return brief((layer.name for layer in self.layers), 1)

    def scheme(self, assignment: Assignment) -> Scheme:
        """The commonest among its layers. They differ only in maps that no runtime loads."""
        return Counter(assignment.get(layer.name, FULL) for layer in self.layers).most_common(1)[0][0]


class LayerGrid(NamedTuple):
    roles: list[str]
    blocks: int
    cells: list[Cell]

    @classmethod
    def of(cls, layers: Iterable[Layer], blocks: int, groups: Mapping[str, object] | None = None) -> "LayerGrid":
        """A block's experts fold into one cell, or into one per projection if `groups` tells them apart."""
        layers = list(layers)
        kinds = {(x.container, (groups or {}).get(x.name)) for x in layers if x.container}
        folded = len(kinds) == len({container for container, _ in kinds})
        repeats = Counter((x.block, x.role) for x in layers if not x.container)
        places: dict[tuple[str, int | None], list[Layer]] = {}
        for layer in layers:
            role = layer.role.replace("expert_", "experts ").replace("shared_", "shared ")
            if layer.container and folded:
                role = "experts"
            elif layer.block is not None and repeats[layer.block, layer.role] > 1:
                role = ".".join(layer.name.split(".")[-2:])
            places.setdefault((role, layer.block), []).append(layer)
        roles = list(dict.fromkeys(role for role, _ in places))
        return cls(roles, blocks, [Cell(roles.index(role), block, own) for (role, block), own in places.items()])

    @classmethod
    def of_decoder(cls, sensitivity: Sensitivity) -> "LayerGrid":
        return cls.of((layer for layer in sensitivity.layers if layer.in_decoder), sensitivity.layout.blocks)

    @classmethod
    def of_recipes(cls, layout: Layout, *assignments: Assignment) -> "LayerGrid":
        """The decoder's Linears, the embedding, the head, and whatever else is quantized."""
        layers = [
            x
            for x in layout.layers
            if x.in_decoder or x.is_input_embedding or x.kind == "head" or any(x.name in own for own in assignments)
        ]
        return cls.of(layers, layout.blocks, {x.name: tuple(a.get(x.name) for a in assignments) for x in layers})

    def fold_kl(self, sensitivity: Sensitivity, scheme: Scheme, rounding: str = "rtn") -> np.ndarray:
        """Predicted KL [cells, folds], summed over each cell's layers."""
        table, index = sensitivity.fold_kl(scheme, rounding), sensitivity.index
        return np.array([table[[index[x.name] for x in c.layers if x.name in index]].sum(0) for c in self.cells])

    def kl(
        self, sensitivity: Sensitivity, scheme: Scheme, rounding: str = "rtn", domain: str | None = None
    ) -> np.ndarray:
        if domain is not None and not sensitivity.metric.is_probe:
            raise WorkbenchError(f"The metric {sensitivity.metric.name} has no figures by domain. Leave out domain=.")
        if domain not in (None, *sensitivity.domains):
            raise WorkbenchError(f"The analysis has no domain {domain!r}. Use one of {', '.join(sensitivity.domains)}.")
        statistics = sensitivity.statistics
        shares = statistics.fold_shares * [domain in (None, own) for own in statistics.fold_domains]
        return self.fold_kl(sensitivity, scheme, rounding)[:, shares > 0] @ (shares[shares > 0] / shares.sum())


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
    known = recipe.analysis if model is None else model
    layout = layout_of(subject) or layout_of(known) or recipe.layout_for(model)
    own = next(filter(None, (target.config.layout_in(recipe.layer_map) for target in TARGETS.values())), None)
    if (layout := layout or own) is None:
        raise WorkbenchError("A recipe alone has no layer shapes. Pass model=, a model or its sensitivities.")
    with collected_notes():  # They are for those who write the recipe, not for those who draw it.
        if (
            own and recipe.target == recipe.layer_map.matching
        ):  # A file is drawn as it is, with the types that we do not write.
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
    """Return, for each role, bytes by width. They add up to the size of the files."""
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
    baselines = Baselines(space.layout, space.target, *menu, unfit=sensitivity.without_score)
    points = []
    for bits in (bits for bits in space.bits if bits < 16):
        baseline = baselines.uniform(bits)
        tables = {s: sensitivity.fold_kl(s, allocator.rounding) for s in set(baseline.assignment.values())}
        rows = [tables[s][sensitivity.index[x]] for x, s in baseline.assignment.items() if x in sensitivity.index]
        if rows and any(scheme.bits == bits for scheme in tables):  # A width may fit no layer.
            folds = np.sum(rows, axis=0) + allocator.fixed_folds
            points.append(predicted_point(baseline.name, baseline.size.bytes, sensitivity, folds))
    return [point for point in points if np.isfinite(point.kl)]


def visible(curve: list[Point], marks: list[Point]) -> list[Point]:
    """The part of a curve worth a logarithmic axis: KL plunges to zero as the last layers reach 16 bits."""
    if not (marks := [mark for mark in marks if mark.kl > 0]):
        return [point for point in curve if point.kl > 1e-3 * curve[0].kl]
    floor = min(mark.kl for mark in marks) / 3
    return [point for point in curve if point.kl >= floor]


def measured_points(report: Report, domain: str | None = None) -> list[Point]:
    return [Point(result.name, result.bytes, *report.interval(result, domain)) for result in report.results]
