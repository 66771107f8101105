"""Size against KL."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from workbench.display.figures import Point, best_curve, chosen_point, measured_points, uniform_points, visible
from workbench.display.plots.canvas import (
    BASELINE_STYLES,
    THEMES,
    Theme,
    decimal_ticks,
    label,
    legend,
    measured_on,
    name_points,
    plain,
    prepare,
    styles,
    unsupported,
)
from workbench.display.style import size_unit
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.family import Family
from workbench.evaluation.report import Report
from workbench.searching.allocator import Allocator, Solution
from workbench.util.options import with_shared_options

HEIGHT, NAMED_HEIGHT = 3.7, 4.4


@with_shared_options
def frontier(result: Any, *, highlight: str | None = None, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Size against KL in nats per token, beside the baselines, with 95% intervals.

    Args:
        result: A report, a comparison or a family gives measured points, and a series a line. A search result, an
            explorer or a frontier study gives the predicted curve, and whatever has been measured along it.
        highlight: The name of a comparison's or a family's file to ring.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind.

    Example:
        >>> ax = wb.plots.frontier(found)
    """
    if isinstance(result, Report):
        return _measured(result, *prepare(ax, theme, HEIGHT))
    if isinstance(result, Comparison | Family):
        return _named(result, highlight, *prepare(ax, theme, NAMED_HEIGHT))
    if isinstance(solution := getattr(result, "solution", result), Solution):
        ours, kl = chosen_point(solution.allocator, solution.choice), solution.recipe.facts.measured_kl
        measured = [] if kl is None or not solution.allocator.metric.in_nats else [Point("", ours.bytes, kl, kl, kl)]
        return _predicted(solution.allocator, [ours], measured, *prepare(ax, theme, HEIGHT))
    if not isinstance(getattr(result, "allocator", None), Allocator):
        raise unsupported(
            "frontier", result, "a report, a comparison, a family, a search result, an explorer or a frontier study"
        )
    if result.file_budget or not result.allocator.metric.in_nats:
        return _trials(result.to_frame(), result.axis, *prepare(ax, theme, HEIGHT))
    measured = [Point("", p.bytes, *[p.measured_kl] * 3) for p in result.to_frame().itertuples()]
    return _predicted(result.allocator, [], measured, *prepare(ax, theme, HEIGHT))


def _measured(report: Report, ax: Axes, theme: Theme) -> Axes:
    points = measured_points(report)
    unit, scale = size_unit(max(point.bytes for point in points))
    legend(ax, theme, _marks(ax, theme, points[:1], points[1:], scale))
    top = max(point.high for point in points) or 1
    ax.set_ylim(-0.04 * top, 1.08 * top)  # Below zero, or the axis would cut the 8-bit mark in half.
    ax.margins(x=0.08)
    ax.grid(color=theme.rule)
    subtitle = f"Measured on {measured_on(report)}, with 95% intervals."
    label(ax, theme, "Size against distance from the source", subtitle, f"size, {unit}", "KL, nats per token")
    return ax


def _named(result: Comparison | Family, highlight: str | None, ax: Axes, theme: Theme) -> Axes:
    is_family, formats = isinstance(result, Family), dict[str, list[Point]]()
    series = {} if isinstance(result, Family) else {x.name: x.series for x in result.entries if x.series}
    lines: dict[str, list[Point]] = {}  # Each is named in the legend, and its points are not.
    for row in sorted(result.rows(), key=lambda row: row["bytes"]) if series else result.rows():
        point = Point(row["name"], row["bytes"], row["kl"], row["kl_low"], row["kl_high"])
        if point.name in series:
            lines.setdefault(series[point.name], []).append(point)
        else:
            formats.setdefault(row["target" if is_family else "format"], []).append(point)
    groups = [(*pair, True) for pair in lines.items()] + [(*pair, is_family) for pair in formats.items()]
    points = [point for _, own, _ in groups for point in own]
    if highlight not in (None, *(point.name for point in points)):
        raise WorkbenchError(f"{highlight!r} was not measured. Use one of {', '.join(p.name for p in points)}.")
    (unit, scale), entries = size_unit(max(point.bytes for point in points)), []
    for (name, own, joined), (colour, marker) in zip(groups, styles(theme), strict=False):
        sizes, kl, low, high = np.array([point[1:] for point in own]).T
        reach = (kl - np.maximum(low, kl / 3)).clip(0), np.nan_to_num(high - kl, posinf=0)
        style: dict[str, Any] = {"color": colour, "markeredgecolor": theme.background, "markersize": 7.5}
        bars = ax.errorbar(sizes / scale, kl, reach, fmt=marker + "-" * joined, linewidth=1.2, **style)
        entries.append((bars.lines[0], plain(name, 20)))
    for point in (point for point in points if point.name == highlight):
        ax.scatter(point.bytes / scale, point.kl, s=190, facecolors="none", edgecolors=theme.text, zorder=5)
    if (least := min(point.kl for point in points)) > 0 and max(point.kl for point in points) > 4 * least:
        ax.set_yscale("log")
    ax.margins(x=0.12, y=0.08)
    if ax.get_yscale() == "log":
        decimal_ticks(ax.yaxis, *ax.get_ylim())
    ax.grid(color=theme.rule)
    legend(ax, theme, entries)
    subtitle = f"Measured on {measured_on(result.first if isinstance(result, Family) else result)}, with 95% intervals."
    label(ax, theme, "Size against distance from the source", subtitle, f"size, {unit}", "KL, nats per token")
    if named := [point for point in points if point.name not in series or point.name == highlight]:
        name_points(ax, theme, [(point.name, point.bytes / scale, point.kl) for point in named], highlight)
    return ax


def lay_over(ax: Axes, files: Sequence[Point], scale: float) -> None:
    """Measured files, on a light plot of the predicted frontier."""
    places, theme = [(point.name, point.bytes / scale, point.kl) for point in files], THEMES["light"]
    _, sizes, kl = zip(*places, strict=True)
    marks = ax.scatter(sizes, kl, s=44, marker="D", facecolors="none", edgecolors=theme.text, zorder=5)
    shown = ax.get_legend()
    assert shown is not None
    entries = zip(shown.legend_handles, (name.get_text() for name in shown.texts), strict=True)
    legend(ax, theme, [*entries, (marks, "on other text")])
    name_points(ax, theme, places)


def _trials(trials: Any, axis: str, ax: Axes, theme: Theme) -> Axes:
    unit, scale = size_unit(trials[axis].max())
    best, beaten = trials[trials["best"]], trials[~trials["best"]]
    (line,) = ax.plot(best[axis] / scale, best["measured_kl"], "o-", color=theme.accent, linewidth=1.6)
    entries: list[tuple[Any, str]] = [(line, "unbeaten")]
    if len(beaten):
        marks = ax.scatter(beaten[axis] / scale, beaten["measured_kl"], marker="x", color=theme.muted)
        entries.append((marks, "other trials"))
    ax.set_ylim(bottom=0)
    ax.grid(color=theme.rule)
    legend(ax, theme, entries)
    title, x = ("Size", "size") if axis == "bytes" else ("Bytes read", "weights read per generated token")
    axes = f"{x}, {unit}", "KL, nats per token"
    label(ax, theme, f"{title} against distance from the source", "Measured on validation text.", *axes)
    return ax


def _predicted(allocator: Allocator, ours: list[Point], measured: list[Point], ax: Axes, theme: Theme) -> Axes:
    uniform = uniform_points(allocator)
    curve = visible(best_curve(allocator), [*ours, *measured, *uniform])
    unit, scale = size_unit(allocator.space.largest.bytes)
    sizes = [point.bytes / scale for point in curve]
    (line,) = ax.plot(sizes, [point.kl for point in curve], color=theme.accent, linewidth=1.6)
    lows, highs = [max(point.low, point.kl / 3) for point in curve], [point.high for point in curve]
    ax.fill_between(sizes, lows, highs, color=theme.accent, alpha=0.18, linewidth=0)
    entries = [(line, "best mix"), *_marks(ax, theme, [point for point in ours if point.kl > 0], uniform, scale)]
    if measured := [point for point in measured if point.kl > 0]:
        places = [point.bytes / scale for point in measured], [point.kl for point in measured]
        entries.append((ax.scatter(*places, s=42, marker="x", color=theme.text, zorder=5), "measured"))
    if any(point.kl > 0 for point in (*curve, *uniform)):
        ax.set_yscale("log")
        decimal_ticks(ax.yaxis, *ax.get_ylim())
    ax.grid(color=theme.rule)
    legend(ax, theme, entries)
    subtitle = f"Predicted for {allocator.rounding} rounding, with 95% intervals over the calibration text."
    title, y = "Size against distance from the source", "KL, nats per token"
    if not (metric := allocator.metric).in_nats:
        title, subtitle, y = f"Size against {plain(metric.label)}", "The sum of the layers' scores.", plain(metric.axis)
    elif not metric.is_probe:
        subtitle = "A data-free estimate, from weight error and role priors."
    label(ax, theme, title, subtitle, f"size, {unit}", y)
    return ax


def _marks(
    ax: Axes, theme: Theme, ours: Sequence[Point], baselines: Sequence[Point], scale: float
) -> list[tuple[Any, str]]:
    styled = [(point, (theme.accent, "o")) for point in ours] + list(zip(baselines, cycle(BASELINE_STYLES)))
    entries = []
    for point, (colour, marker) in styled:
        reach = [[point.kl - max(point.low, point.kl / 100)], [point.high - point.kl]]
        style: dict[str, Any] = {"color": colour, "markeredgecolor": theme.background, "markersize": 8}
        bars = ax.errorbar(point.bytes / scale, point.kl, reach, fmt=marker, zorder=4 if point in ours else 3, **style)
        entries.append((bars.lines[0], plain(point.name, 28)))
    return entries
