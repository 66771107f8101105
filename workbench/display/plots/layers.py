"""Where the error comes from: within one layer, and through the depth of the model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workbench.display.plots.canvas import (
    WIDTH,
    decimal_ticks,
    figure_layout,
    label,
    legend,
    measured_on,
    plain,
    prepare,
    styles,
    unsupported,
)
from workbench.display.style import ORANGE
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.locating import as_recipe
from workbench.evaluation.report import Report
from workbench.sensitivity.explanation import Explanation, carriers
from workbench.util.options import with_shared_options

EXPLANATION_HEIGHT = 3.1
_PARTS = ("channels", "rows", "weights")
_NAMED, _WORTH_NAMING = 3, 0.05


@with_shared_options
def explanation(
    found: Explanation, part: str | None = None, *, ax: Axes | None = None, theme: str | None = None
) -> Axes:
    """Plot what carries a layer's predicted KL.

    Args:
        found: The result of `Sensitivity.explain`.
        part: "channels", "rows" or "weights". By default a new figure has all, and a given Axes has the first.

    Returns:
        The Axes, or the first of them.

    Raises:
        WorkbenchError: If an argument is of another kind, or the weights are asked for and were not at hand.

    Example:
        >>> ax = wb.plots.explanation(sens.explain("layers.0.mlp.down_proj"), "weights")
    """
    if not isinstance(found, Explanation):
        raise unsupported("explanation", found, "the result of `Sensitivity.explain`")
    if part not in (None, *_PARTS):
        raise WorkbenchError(f"An explanation has no part {part!r}. Use one of {', '.join(_PARTS)}.")
    if part is None and ax is None:
        from matplotlib import pyplot

        return draw_explanation(
            found, pyplot.figure(figsize=(WIDTH, EXPLANATION_HEIGHT), layout=figure_layout()), theme
        )
    return _part(found, part or _PARTS[0], ax, theme)


def draw_explanation(found: Explanation, figure: Figure, theme: str | None) -> Axes:
    parts = _PARTS if found.histogram else _PARTS[:2]
    first, *_ = [_part(found, part, ax, theme) for part, ax in zip(parts, figure.subplots(1, len(parts)), strict=True)]
    colour = prepare(first, theme, 0)[1].text
    figure.suptitle(f"{plain(found.layer)} at {found.scheme.label}", x=0.01, ha="left", fontsize=10, color=colour)
    return first


def _part(found: Explanation, part: str, ax: Axes | None, theme: str | None) -> Axes:
    if part == "weights":
        return _weights(found, ax, theme)
    frame, kind = (found.channels, "channel") if part == "channels" else (found.rows, "row")
    ax, colours = prepare(ax, theme, EXPLANATION_HEIGHT, WIDTH / 2)
    numbers, shares = frame[kind].to_numpy(), frame["share"].to_numpy()
    ax.vlines(numbers, 0, shares, color=colours.accent, linewidth=0.8, rasterized=len(frame) > 5000)
    ax.scatter(numbers[:_NAMED], shares[:_NAMED], s=12, color=colours.accent, zorder=3)
    for rank in np.flatnonzero(shares[:_NAMED] >= _WORTH_NAMING):
        # The second name goes to the other side, since the two may be neighbours of one height.
        is_left = numbers[rank] < numbers[1 - rank] if rank < 2 and len(frame) > 1 else numbers[rank] > len(frame) / 2
        style: dict[str, Any] = {"ha": "right" if is_left else "left", "va": "center", "color": colours.text}
        ax.text(numbers[rank], shares[rank], f"  {numbers[rank]}  ", fontsize=8, **style)
    ax.set(ylim=(0, 1.08 * shares[0]), xlim=(-0.12 * len(frame), 1.12 * len(frame)))
    ax.yaxis.set_major_formatter(PercentFormatter(1.0))
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    ax.grid(axis="y", color=colours.rule)
    title = "Input channels" if part == "channels" else "Output rows"
    label(ax, colours, title, f"{carriers(shares):,} of {len(frame):,} carry 90%.", kind, "share of the predicted KL")
    return ax


def _weights(found: Explanation, ax: Axes | None, theme: str | None) -> Axes:
    if found.histogram is None:
        raise WorkbenchError("The layer's weights were not at hand. Pass model= to `explain`.")
    (counts, edges), half = found.histogram, 2 ** (found.scheme.bits - 1)
    ax, colours = prepare(ax, theme, EXPLANATION_HEIGHT, WIDTH / 2)
    ax.axvspan(-half, half, color=ORANGE, alpha=0.25, linewidth=0)
    ax.stairs(counts, edges, fill=True, color=colours.accent, baseline=0.5)
    ax.set(yscale="log", ylim=(0.5, None))
    ax.grid(axis="y", color=colours.rule)
    label(
        ax, colours, "Weights", "Shaded: a median group's grid.", "weight, in steps of that grid", "number of weights"
    )
    return ax


@with_shared_options
def error_by_block(result: Any, *, model: Any = None, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Plot how far the hidden state is from the source's after each block. A step up is where error is added.

    The figure is the norm of the difference over that of the source's hidden state, averaged over about 128 tokens.

    Args:
        result: The result of `evaluate` or `compare`. A recipe or a search result is first evaluated in memory.
        model: The model of a recipe, if it is no longer where it was analysed.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind, or holds no figures by block.

    Example:
        >>> ax = wb.plots.error_by_block(report)
    """
    if not isinstance(result, Report | Comparison):
        result = _evaluated(result, model)
    entrants = [x for x in (result.results if isinstance(result, Report) else result.entries) if x.error_by_block]
    if not entrants:
        raise WorkbenchError(
            "This has no figures by block: it is from an earlier release, or transformers ran the checkpoint."
        )
    ax, colours = prepare(ax, theme, max(3.4, 1 + 0.22 * len(entrants)))
    entries = []
    for entrant, (colour, marker) in zip(entrants, styles(colours), strict=False):
        (line,) = ax.plot(100 * np.array(entrant.error_by_block), marker=marker, color=colour, markersize=3.5)
        entries.append((line, plain(entrant.name, 28)))
    if min(min(entrant.error_by_block) for entrant in entrants) > 0:
        ax.set_yscale("log")
        decimal_ticks(ax.yaxis, *ax.get_ylim())
    ax.xaxis.set_major_locator(MaxNLocator(nbins=12, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    ax.grid(color=colours.rule)
    legend(ax, colours, entries)
    subtitle = f"Measured on a sample of {measured_on(result)}."
    label(ax, colours, "Error through the depth", subtitle, "after block", "relative error of the hidden state, %")
    return ax


def _evaluated(subject: Any, model: Any) -> Report:
    from workbench.evaluation.evaluate import evaluate

    if (recipe := as_recipe(subject)) is None:
        raise unsupported("error_by_block", subject, "the result of `evaluate` or `compare`, or a recipe")
    known = getattr(subject, "sensitivity", recipe.analysis)
    if model is None and (known is None or (model := known.reference().model) == ""):
        raise WorkbenchError("A recipe is measured on its model. Pass model=.")
    return evaluate(model, recipe, baselines=False)
