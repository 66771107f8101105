"""Axes in a light or dark theme, and the parts that all plots share."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox, ScaledTranslation

from workbench.display.figures import Placed, placed
from workbench.display.style import BLUE, GREEN, ORANGE, PINK, RED, SKY, ink_on
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.report import Report
from workbench.recipe.recipe import Recipe

WIDTH = 8.0  # Inches. Shown at a model card's 700 pixels, 9-point text is 11 pixels high.
TEXT_SIZE = 9


class Theme(NamedTuple):
    background: str
    text: str
    muted: str
    rule: str
    accent: str


THEMES = {
    "light": Theme("#ffffff", "#1c2530", "#5b6672", "#e2e6ea", BLUE),
    "dark": Theme("#14181d", "#e8ecf0", "#a3adb8", "#323a43", SKY),
}
# Shape as well as colour tells baselines apart.
BASELINE_STYLES = [(ORANGE, "s"), (GREEN, "^"), (PINK, "D"), (RED, "v")]
BASELINE_STYLES += [("#8c8c8c", "P"), ("#b8a800", "X")]


def styles(theme: Theme) -> Iterator[tuple[str, str]]:
    """Endless colours and markers."""
    colours, markers = zip((theme.accent, "o"), *BASELINE_STYLES, strict=True)
    return zip(cycle((*colours, "#7a4fa3", "#7f5539")), cycle(markers))


def measured_on(result: Report | Comparison) -> str:
    text = plain(result.text, 30)
    return (
        replace(result, text=text) if isinstance(result, Report) else result.model_copy(update={"text": text})
    ).measured_on


def plain(text: object, most: int = 60) -> str:
    """Users' text, short enough to fit, and never read as mathtext."""
    line = " ".join(str(text).split())
    # Both ends stay, since names differ in their owner as often as in their type.
    return (line if len(line) <= most else f"{line[: most // 2 - 1]}…{line[-(most // 2) :]}").replace("$", r"\$")


def figure_layout() -> ConstrainedLayoutEngine:
    return ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08)


def prepare(ax: Axes | None, theme: str | None, height: float, width: float = WIDTH) -> tuple[Axes, Theme]:
    if theme is not None and theme not in THEMES:
        raise WorkbenchError(f"Unknown theme {theme!r}. Use light or dark.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout=figure_layout())[1]
    colours = THEMES[theme or ("dark" if ink_on(to_hex(ax.get_facecolor())) == "#ffffff" else "light")]
    if theme:
        ax.set_facecolor(colours.background)
        ax.figure.set_facecolor(colours.background)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(colours.muted)
    ax.tick_params(which="both", colors=colours.muted, labelcolor=colours.text, labelsize=TEXT_SIZE)
    ax.set_axisbelow(True)
    return ax, colours


def label(ax: Axes, theme: Theme, title: str, subtitle: str, x: str = "", y: str = "") -> None:
    ax.set_title(title, loc="left", color=theme.text, fontsize=11, fontweight="bold", pad=21)
    above = ax.transAxes + ScaledTranslation(0, 7 / 72, ax.figure.dpi_scale_trans)
    ax.text(0, 1, subtitle, transform=above, color=theme.muted, fontsize=TEXT_SIZE)
    ax.set_xlabel(x, color=theme.text, fontsize=TEXT_SIZE)
    ax.set_ylabel(y, color=theme.text, fontsize=TEXT_SIZE)


def legend(ax: Axes, theme: Theme, entries: Sequence[tuple[Artist | Any, str]]) -> None:
    """Put the legend beside the axes, where it covers no data."""
    handles, labels = zip(*entries, strict=True)
    style: dict[str, Any] = {"frameon": False, "fontsize": TEXT_SIZE, "labelcolor": theme.text, "handlelength": 1.2}
    ax.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, **style)


def decimal_ticks(axis: Axis, low: float, high: float) -> None:
    """Label a logarithmic axis in plain decimals, more densely when it spans little."""
    steps = (1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
    axis.set_major_locator(LogLocator(subs=tuple(steps)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def png(draw: Callable[[Figure], object], height: float, dpi: int = 160) -> bytes:
    """Drawn without pyplot, so that no window opens and nothing shows in a notebook."""
    figure, stream = Figure(figsize=(WIDTH, height), layout=figure_layout()), io.BytesIO()
    draw(figure)
    figure.savefig(stream, format="png", dpi=dpi, metadata={"Software": None})
    return stream.getvalue()


def light_png(plot: Callable[..., Axes], result: object, height: float, dpi: int = 160, **options: object) -> bytes:
    """One plot on its own white ground, so that it reads on a light or a dark page."""
    return png(lambda figure: plot(result, ax=figure.subplots(), theme="light", **options), height, dpi)


def placed_for(plot: str, subject: Any, model: Any) -> Placed:
    if not isinstance(getattr(subject, "recipe", subject), Recipe | str | os.PathLike):
        raise unsupported(plot, subject, "a recipe, a search result, an explorer or a report")
    return placed(subject, model)


def unsupported(plot: str, subject: object, wanted: str) -> WorkbenchError:
    return WorkbenchError(f"{plot} cannot draw a {type(subject).__name__}. Give {wanted}.")


_DIRECTIONS = ((1, 0), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1))
_DISTANCES = (7, 16, 28, 42)  # Points.
_RING = 4  # What the ring around a highlighted point takes.


def name_points(ax: Axes, theme: Theme, points: Sequence[tuple[str, float, float]], bold: str | None = None) -> None:
    """Put names beside points, where they cover least. Call it last, when the axes have their size."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()
    pixels, places = figure.dpi / 72, ax.transData.transform([point[1:] for point in points])
    taken = [Bbox([place - 5 * pixels, place + 5 * pixels]) for place in places]
    curves = [ax.transData.transform(np.asarray(x.get_xydata())) for x in ax.lines if x.get_linestyle() != "None"]
    bars = (bar for x in ax.collections if isinstance(x, LineCollection) for bar in x.get_segments() if len(bar))
    curves += map(ax.transData.transform, bars)
    along = np.concatenate([np.linspace(own[:-1], own[1:], 30).reshape(-1, 2) for own in curves] or [np.zeros((0, 2))])
    for (name, *point), place in zip(points, places, strict=True):
        style: dict[str, Any] = {"fontsize": 8, "color": theme.text, "fontweight": "bold" if name == bold else "normal"}
        text = ax.text(0, 0, plain(name, 32), style)
        size = text.get_window_extent().size
        text.remove()
        ring = _RING if name == bold else 0
        options: list[tuple[float, int, Bbox]] = []
        for distance in _DISTANCES:
            for direction in map(np.array, _DIRECTIONS):
                reach = direction * (distance + ring) * pixels / np.hypot(*direction)
                corner = place + reach + (direction - 1) * size / 2
                box = Bbox([corner, corner + size]).padded(pixels)
                outside = 4 - ax.bbox.count_contains(box.corners())
                cost = 1000 * outside + 300 * box.count_overlaps(taken) + 6 * min(5, box.count_contains(along))
                options.append((cost + distance + len(options) / 100, distance, box))
        _, distance, box = min(options, key=lambda option: option[0])
        taken.append(box)
        line = {"arrowstyle": "-", "color": theme.muted, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 4}
        ax.annotate(
            plain(name, 32), (point[0], point[1]), tuple(((box.p0 + box.p1) / 2 - place) / pixels),
            textcoords="offset points", ha="center", va="center", in_layout=False, zorder=6,
            arrowprops=line if distance > _DISTANCES[0] else None, **style,
        )  # fmt: skip
