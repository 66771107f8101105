"""Axes in a light or dark theme, and the parts that all plots share."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from workbench.display import palette
from workbench.display.figures import Placed, placed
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
    "light": Theme("#ffffff", "#1c2530", "#5b6672", "#e2e6ea", palette.BLUE),
    "dark": Theme("#14181d", "#e8ecf0", "#a3adb8", "#323a43", palette.SKY),
}
# Shape as well as colour tells baselines apart.
BASELINE_STYLES = [(palette.ORANGE, "s"), (palette.GREEN, "^"), (palette.PINK, "D"), (palette.RED, "v")]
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
    return (line if len(line) <= most else f"…{line[1 - most :]}").replace("$", r"\$")


def _layout() -> ConstrainedLayoutEngine:
    return ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08)


def prepare(ax: Axes | None, theme: str | None, height: float, width: float = WIDTH) -> tuple[Axes, Theme]:
    if theme is not None and theme not in THEMES:
        raise WorkbenchError(f"Unknown theme {theme!r}. Use light or dark.")
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout=_layout())[1]
    colours = THEMES[theme or ("dark" if palette.ink_on(to_hex(ax.get_facecolor())) == "#ffffff" else "light")]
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
    """Beside the axes, where it covers no data."""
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
    figure, stream = Figure(figsize=(WIDTH, height), layout=_layout()), io.BytesIO()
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
