"""Heat maps of roles by blocks."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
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
from workbench.display.style import HEAT, PIN, counted, heat_colours, heat_range, ink_on, width_colour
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
    domain: str | None = None,
    rounding: str = "rtn",
    ax: Axes | None = None,
    theme: str | None = None,
) -> Axes:
    """Predicted KL of each layer alone at 4 bits, in nats per token, by role and block.

    Args:
        domain: One kind of text. By default, all of them.
        rounding: "rtn", "weighted" or "gptq": the rounding to predict for.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the domain or the rounding is unknown.

    Example:
        >>> ax = wb.plots.sensitivity_map(sens, theme="dark")
    """
    if not isinstance(sensitivity := getattr(sensitivity, "sensitivity", sensitivity), Sensitivity):
        raise unsupported("sensitivity_map", sensitivity, "the result of `analyze`")
    grid, scheme, rounding = (
        LayerGrid.of_decoder(sensitivity),
        sensitivity.headline_scheme,
        rounding_named(rounding).name,
    )
    kl = grid.kl(sensitivity, scheme, rounding, domain)
    ax, colours = prepare(ax, theme, map_height(len(grid.roles)))
    _paint(ax, grid, heat_colours(kl), colours)
    scale = ScalarMappable(LogNorm(*heat_range(kl)), LinearSegmentedColormap.from_list("heat", HEAT))
    bar = ax.figure.colorbar(scale, ax=ax, pad=0.015, aspect=16)
    decimal_ticks(bar.ax.yaxis, *heat_range(kl))
    bar.ax.tick_params(which="both", colors=colours.muted, labelcolor=colours.text, labelsize=TEXT_SIZE)
    bar.ax.spines[:].set_visible(False)
    bar.set_label(f"{sensitivity.kl_name}, nats per token", color=colours.text, fontsize=TEXT_SIZE)
    text = "" if domain is None else f", on {plain(domain, 24)}"
    text += ": a data-free estimate" * sensitivity.statistics.data_free
    subtitle = f"Each layer alone at {scheme.label}, {rounding} rounding{text}. Darker is more fragile."
    label(ax, colours, f"Sensitivity of {plain(sensitivity.layout.name, 48)}", subtitle, "block")
    return ax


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
    return "type (K in Q4_K)" if any(map(_type_ending, schemes)) else "group size"


def _type_ending(scheme: Scheme) -> str:
    """Such as the K of Q4_K. llama.cpp's types of one width differ in more than their groups."""
    return scheme.data_type.rpartition("_")[2].upper() if re.match(r"[it]?q\d_", scheme.data_type) else ""


def _group_text(scheme: Scheme) -> str:
    if ending := _type_ending(scheme):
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
