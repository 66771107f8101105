"""Heat maps of roles by blocks."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_hex
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from workbench.display.figures import Cell, LayerGrid, layout_of, pinned_layers
from workbench.display.plots.canvas import (
    TEXT_SIZE,
    Theme,
    decimal_ticks,
    label,
    legend,
    placed_for,
    plain,
    prepare,
    unsupported,
)
from workbench.display.style import HEAT, PIN, UNSCORED, counted, heat_colours, heat_range, ink_on, width_colour
from workbench.errors import WorkbenchError
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.table import Sensitivity
from workbench.util.options import with_shared_options

_CHANGES = {
    "more bits": "#2166ac",
    "finer groups": "#a6cee3",
    "other grid": "#b2abd2",
    "coarser groups": "#fdd49e",
    "fewer bits": "#c4510a",
}


def map_height(rows: int) -> float:
    return 1.15 + 0.31 * max(rows, 4)


@with_shared_options
def sensitivity_map(
    sensitivity: Sensitivity,
    *,
    against: Sensitivity | None = None,
    domain: str | None = None,
    rounding: str = "rtn",
    ax: Axes | None = None,
    theme: str | None = None,
) -> Axes:
    """Predicted KL of each layer alone at 4 bits, in nats per token, by role and block; or its score by another metric.

    Args:
        against: Another analysis of the same layers. The map then shows how many times its figure each layer has.
            Where the two are in different units, each layer's share of the total is compared.
        domain: One kind of text. By default, all of them.
        rounding: "rtn", "weighted" or "gptq": the rounding to predict for.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the domain or the rounding is unknown, or `against` is of other layers.

    Example:
        >>> ax = wb.plots.sensitivity_map(sens, theme="dark")
    """
    if not isinstance(sensitivity := getattr(sensitivity, "sensitivity", sensitivity), Sensitivity):
        raise unsupported("sensitivity_map", sensitivity, "the result of `analyze`")
    grid, scheme, metric = LayerGrid.of_decoder(sensitivity), sensitivity.headline_scheme, sensitivity.metric
    kl = grid.kl(sensitivity, scheme, rounding := rounding_named(rounding).name, domain)
    text = "" if domain is None else f", on {plain(domain, 24)}"
    if against is not None:
        return _ratio_map(sensitivity, getattr(against, "sensitivity", against), rounding, domain, ax, theme)
    ax, colours = prepare(ax, theme, map_height(len(grid.roles)))
    _paint(ax, grid, heat_colours(kl), colours)
    scale = ScalarMappable(LogNorm(*heat_range(kl)), LinearSegmentedColormap.from_list("heat", HEAT))
    decimal_ticks(_colour_bar(ax, scale, plain(metric.axis), colours).ax.yaxis, *heat_range(kl))
    text += ": a data-free estimate" * (metric.in_nats and not metric.is_probe)
    subtitle = f"Each layer alone at {plain(scheme.label)}, {rounding if metric.is_probe else 'rtn'} rounding{text}."
    title = f"Sensitivity of {plain(sensitivity.layout.name, 48)}"
    label(ax, colours, title, f"{subtitle} Darker is more fragile.", "block")
    return ax


def _ratio_map(
    ours: Sensitivity, theirs: Sensitivity, rounding: str, domain: str | None, ax: Axes | None, theme: str | None
) -> Axes:
    if not isinstance(theirs, Sensitivity):
        raise unsupported("sensitivity_map", theirs, "the result of `analyze` as against=")
    if ours.layout.architecture != theirs.layout.architecture:
        raise WorkbenchError("The two analyses are of different architectures. Compare analyses of the same layers.")
    grid, scheme = LayerGrid.of_decoder(ours), ours.headline_scheme
    if scheme not in theirs.scores and not theirs.metric.in_nats:
        raise WorkbenchError(f"The other analysis has no scores for {scheme.label}. Analyze both with the same menu.")
    figures = [grid.kl(own, scheme, rounding, domain) for own in (ours, theirs)]
    same_unit = ours.metric == theirs.metric or (ours.metric.in_nats and theirs.metric.in_nats)
    with np.errstate(divide="ignore", invalid="ignore"):
        above, below = figures if same_unit else (own / own[np.isfinite(own)].sum() for own in figures)
        ratios = above / below
        logs = np.abs(np.log(ratios))
    reach = max(1.25, float(np.exp(np.quantile(logs[np.isfinite(logs)], 0.98))) if np.isfinite(logs).any() else 1.0)
    scale = ScalarMappable(LogNorm(1 / reach, reach), "RdBu_r")
    shades = scale.to_rgba(np.nan_to_num(ratios, nan=1.0).clip(1 / reach, reach)).tolist()
    fills = [UNSCORED if np.isnan(ratio) else to_hex(shade) for ratio, shade in zip(ratios, shades, strict=True)]
    ax, colours = prepare(ax, theme, map_height(len(grid.roles)))
    _paint(ax, grid, fills, colours)
    bar = _colour_bar(ax, scale, "ratio" if same_unit else "ratio of the shares", colours)
    ticks = reach ** np.linspace(-1, 1, 5)
    bar.set_ticks(ticks.tolist(), labels=[f"{float(f'{tick:.2g}'):g}" for tick in ticks])
    bar.minorticks_off()
    settings = ours.facts.settings, theirs.facts.settings
    differing = [key for key in settings[0] if settings[0][key] != settings[1][key]][:2]
    names = [", ".join(f"{key.replace('_', ' ')} {own[key]}" for key in differing) for own in settings]
    first, second = (plain(name, 30) for name in (names if differing else ("this analysis", "the other")))
    what = ours.metric.label if ours.metric == theirs.metric else "figure" if same_unit else "share of the total"
    subtitle = f"Each layer's {plain(what)} at {plain(scheme.label)}. Red is more fragile by the first."
    label(ax, colours, f"Sensitivity by {first} against {second}", subtitle, "block")
    return ax


def _colour_bar(ax: Axes, scale: ScalarMappable, name: str, theme: Theme) -> Colorbar:
    bar = ax.figure.colorbar(scale, ax=ax, pad=0.015, aspect=16)
    bar.ax.tick_params(which="both", colors=theme.muted, labelcolor=theme.text, labelsize=TEXT_SIZE)
    bar.ax.spines[:].set_visible(False)
    bar.set_label(name, color=theme.text, fontsize=TEXT_SIZE)
    return bar


@with_shared_options
def bit_map(
    recipe: Any, *, model: Any = None, tokenizer: Any = None, ax: Axes | None = None, theme: str | None = None
) -> Axes:
    """The width and group size of each layer, by role and block.

    Args:
        recipe: A recipe, its file or a preset, or a search result, an explorer or a report.
        model: The model or its analysis, where the recipe does not hold its shapes.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the layers' shapes are not known, or an argument is of another kind.

    Example:
        >>> ax = wb.plots.bit_map(found)
    """
    layout, loaded, assignment = placed_for("bit_map", recipe, model)
    grid = LayerGrid.of_recipes(layout, assignment)
    schemes = [cell.scheme(assignment) for cell in grid.cells]
    fills = [width_colour(scheme.bits) for scheme in schemes]
    ax, colours = prepare(ax, theme, map_height(len(grid.roles)))
    _paint(ax, grid, fills, colours)
    subtitle = "Bits per weight, by role and block."
    if _has_room(ax, grid):
        subtitle = f"Bit width, with the {_group_name(schemes)} beneath."
        for cell, scheme, fill in zip(grid.cells, schemes, fills, strict=True):
            _write(ax, grid, cell, fill, str(scheme.bits), _group_text(scheme))
    widths = sorted({scheme.bits for scheme in schemes})
    entries = [(Patch(color=width_colour(bits)), f"{bits}-bit") for bits in widths]
    pinned = pinned_layers(loaded, layout)
    if boxes := [_box(grid, cell) for cell in grid.cells if any(layer.name in pinned for layer in cell.layers)]:
        ax.add_collection(PatchCollection(boxes, facecolors="none", edgecolors=PIN, linewidths=2, clip_on=False))
        entries.append((Patch(facecolor="none", edgecolor=PIN, linewidth=2), "pinned"))
    legend(ax, colours, entries)
    label(ax, colours, f"Widths in {plain(layout.name, 48)}", subtitle, "block")
    return ax


@with_shared_options
def recipe_difference(
    before: Any,
    after: Any,
    *,
    model: Any = None,
    tokenizer: Any = None,
    ax: Axes | None = None,
    theme: str | None = None,
) -> Axes:
    """The layers whose scheme differs between two recipes.

    Args:
        before: A recipe, in any form that `bit_map` takes.
        after: The other one.
        model: The model or its analysis, where the recipe does not hold its shapes.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the layers' shapes are not known, or an argument is of another kind.

    Example:
        >>> ax = wb.plots.recipe_difference("w8a16", found, model=sens)
    """
    model = layout_of(before) or layout_of(after) or model
    old, new = (placed_for("recipe_difference", recipe, model) for recipe in (before, after))
    if old.layout.architecture != new.layout.architecture:
        raise WorkbenchError("The two recipes are for different architectures. Compare recipes of one model.")
    grid = LayerGrid.of_recipes(old.layout, old.assignment, new.assignment)
    pairs = [(cell.scheme(old.assignment), cell.scheme(new.assignment)) for cell in grid.cells]
    changes = [change_between(*pair) for pair in pairs]
    ax, colours = prepare(ax, theme, map_height(len(grid.roles)))
    fills = _CHANGES | {"same": colours.rule}
    _paint(ax, grid, [fills[change] for change in changes], colours)
    differing = sum(old.assignment.get(x.name) != new.assignment.get(x.name) for x in old.layout.layers)
    subtitle = f"{counted(differing, 'layer')} changed."
    if differing and _has_room(ax, grid):
        subtitle += f" Cells give the new width or {_group_name(now for _, now in pairs)}, with the old beneath."
        for cell, (was, now), change in zip(grid.cells, pairs, changes, strict=True):
            if was.bits != now.bits:
                _write(ax, grid, cell, fills[change], str(now.bits), str(was.bits))
            elif was != now:
                _write(ax, grid, cell, fills[change], _group_text(now), _group_text(was), size=6.5)
    legend(ax, colours, [(Patch(color=fill), name) for name, fill in fills.items() if name in changes])
    label(ax, colours, "What changed between the recipes", subtitle, "block")
    return ax


def change_between(before: Scheme, after: Scheme) -> str:
    if before.bits != after.bits:
        return "more bits" if after.bits > before.bits else "fewer bits"
    if before.group_size != after.group_size:
        return "finer groups" if after.group(2**30) < before.group(2**30) else "coarser groups"
    return "same" if before == after else "other grid"


def _group_name(schemes: Iterable[Scheme]) -> str:
    schemes = list(schemes)
    if any(scheme.custom for scheme in schemes):
        return "custom scheme or group size"
    return "type (K in Q4_K)" if any(map(_type_ending, schemes)) else "group size"


def _type_ending(scheme: Scheme) -> str:
    """Such as the K of Q4_K. llama.cpp's types of one width differ in more than their groups."""
    return scheme.data_type.rpartition("_")[2].upper() if re.match(r"[it]?q\d_", scheme.data_type) else ""


def _group_text(scheme: Scheme) -> str:
    if ending := plain(scheme.label[:4]) if scheme.custom else _type_ending(scheme):
        return ending
    return "" if not scheme.quantized else "row" if scheme.group_size == -1 else str(scheme.group_size)


def _span(grid: LayerGrid, cell: Cell) -> tuple[float, int]:
    return (-0.5, grid.blocks) if cell.block is None else (cell.block - 0.5, 1)


def _box(grid: LayerGrid, cell: Cell) -> Rectangle:
    x, width = _span(grid, cell)
    return Rectangle((x, cell.row - 0.5), width, 1)


def _paint(ax: Axes, grid: LayerGrid, fills: Sequence[str], theme: Theme) -> None:
    boxes = [_box(grid, cell) for cell in grid.cells]
    gap = 1.0 if grid.blocks <= 48 else 0.4
    ax.add_collection(PatchCollection(boxes, facecolors=fills, edgecolors=theme.background, linewidths=gap))
    ax.set(xlim=(-0.5, grid.blocks - 0.5), ylim=(len(grid.roles) - 0.5, -0.5))
    ax.set_yticks(range(len(grid.roles)), [plain(role, 22) for role in grid.roles])
    ax.xaxis.set_major_locator(MaxNLocator(nbins=12, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)


def _has_room(ax: Axes, grid: LayerGrid) -> bool:
    """Whether a cell can hold two lines of digits."""
    return ax.bbox.width / ax.figure.dpi / grid.blocks >= 0.155


def _write(ax: Axes, grid: LayerGrid, cell: Cell, fill: str, main: str, beneath: str, size: float = 8) -> None:
    x, width = _span(grid, cell)
    style: dict[str, Any] = {"ha": "center", "va": "center", "color": ink_on(fill), "in_layout": False}
    ax.text(x + width / 2, cell.row - (0.14 if beneath else -0.03), main, fontsize=size, fontweight="bold", **style)
    if beneath:
        ax.text(x + width / 2, cell.row + 0.27, beneath, fontsize=6, **style)
