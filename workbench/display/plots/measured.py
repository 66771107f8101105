"""Measured KL of several checkpoints: by kind of text, by position, and as paired differences."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from workbench.display import palette
from workbench.display.plots.canvas import (
    TEXT_SIZE,
    decimal_ticks,
    label,
    legend,
    measured_on,
    plain,
    prepare,
    styles,
    unsupported,
)
from workbench.display.wording import counted, nats, with_interval
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.measurement import Interval
from workbench.evaluation.report import Report
from workbench.util.docstrings import with_shared_options

_WANTED = "the result of `evaluate` or `compare`"


def _entrants(result: Report | Comparison) -> list[Any]:
    return list(result.results if isinstance(result, Report) else result.entries)


def domains_height(result: Report | Comparison) -> float:
    return 1.3 + max(1.0, len(set(result.domains)) * (0.2 * len(_entrants(result)) + 0.16))


def difference_height(result: Report | Comparison) -> float:
    return 1.3 + 0.42 * max(2, len(_entrants(result)) - 1)


def position_height(comparison: Comparison) -> float:
    return max(3.4, 1 + 0.22 * len(comparison.entries))


@with_shared_options
def kl_by_domain(report: Report | Comparison, *, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Measured KL of each checkpoint and baseline on each kind of text, in nats per token, with 95% intervals.

    An interval that runs far past the longest bar ends in an arrowhead.

    Args:
        report: The result of `evaluate` or `compare`.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind.

    Example:
        >>> ax = wb.plots.kl_by_domain(report)
    """
    if not isinstance(report, Report | Comparison):
        raise unsupported("kl_by_domain", report, _WANTED)
    domains, entrants = list(dict.fromkeys(report.domains)), _entrants(report)
    ax, colours = prepare(ax, theme, domains_height(report))
    thickness, entries = 0.86 / len(entrants), []
    figures = np.array([[report.interval(entrant, domain) for domain in domains] for entrant in entrants])
    # The interval of two windows can be many times their mean, and would leave no room for the bars.
    limit = 1.5 * figures[..., 0].max()
    for number, (entrant, (fill, _)) in enumerate(zip(entrants, styles(colours), strict=False)):
        kl, low, high = figures[number].T
        low, high = (np.where(np.isfinite(high), end, kl) for end in (low, high))  # One window has no interval.
        rows = np.arange(len(domains)) - 0.43 + (number + 0.5) * thickness
        entries.append((ax.barh(rows, kl, 0.9 * thickness, color=fill), plain(entrant.name, 28)))
        beneath = rows + 0.35 * thickness  # So that the value can stand at the bar's own end.
        ax.hlines(beneath, low, np.minimum(high, limit), color=colours.text, linewidth=0.9)
        if (cut := high > limit).any():
            ax.scatter(np.full(cut.sum(), limit), beneath[cut], s=10, marker=">", color=colours.text)
        for row, value in zip(rows - 0.06 * thickness, kl, strict=True):
            ax.text(value, row, f" {nats(value)}", va="center", color=colours.text, fontsize=8)
    names = [f"{plain(domain, 22)}\n{counted(list(report.domains).count(domain), 'window')}" for domain in domains]
    ax.set_yticks(range(len(domains)), names)
    ax.set(xlim=(0, max(ax.get_xlim()[1], 0.77 * limit)), ylim=(len(domains) - 0.5, -0.5))
    ax.tick_params(axis="y", length=0)
    legend(ax, colours, entries)
    subtitle = f"Measured on {measured_on(report)}, with 95% intervals."
    label(ax, colours, "KL by kind of text", subtitle, "KL, nats per token")
    return ax


@with_shared_options
def kl_difference(
    result: Report | Comparison, *, against: str | None = None, ax: Axes | None = None, theme: str | None = None
) -> Axes:
    """Each one's KL minus that of one checkpoint, paired by window, in nats per token, with 95% intervals.

    Hard windows are hard for all, so these intervals can exclude zero where those of KL itself overlap.

    Args:
        result: The result of `evaluate` or `compare`.
        against: The name of the one to subtract. By default the evaluated checkpoint, or a comparison's best.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind, has only one checkpoint, or none of that name.

    Example:
        >>> ax = wb.plots.kl_difference(report)
    """
    if not isinstance(result, Report | Comparison):
        raise unsupported("kl_difference", result, _WANTED)
    others = {entrant.name: entrant for entrant in _entrants(result)}
    if (ours := others.pop(against or next(iter(others)), None)) is None:
        raise WorkbenchError(f"{against!r} was not measured. Use one of {', '.join(others)}.")
    if not others:
        raise WorkbenchError(f"Only {ours.name} was measured. A difference needs baselines or other checkpoints.")
    ax, colours = prepare(ax, theme, difference_height(result))
    for row, other in enumerate(others.values()):
        gap = Interval.weighted(np.subtract(other.kl, ours.kl), result.domains, result.domain_weights)
        colour = colours.accent if gap.low > 0 else palette.RED if gap.high < 0 else colours.muted
        reach = gap.high - gap.mean if np.isfinite(gap.high) else 0
        ax.errorbar(gap.mean, row, xerr=reach, fmt="o", color=colour, markersize=5, capsize=3, linewidth=1.4)
        verdict = "higher KL" if gap.low > 0 else "lower KL" if gap.high < 0 else "no measurable difference"
        words = f"{with_interval(gap, '+')}\n{verdict}"
        ax.text(1.02, row, words, transform=ax.get_yaxis_transform(), va="center", color=colours.text, fontsize=8)
    ax.axvline(0, color=colours.text, linewidth=1)
    names = [f"{plain(x.name, 26)}\n{_size_beside(x.bytes, ours.bytes)}" for x in others.values()]
    ax.set_yticks(range(len(others)), names, fontsize=TEXT_SIZE - 0.5)
    ax.set_ylim(len(others) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=6)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", color=colours.rule)
    subtitle = "Paired by window, with 95% intervals. Right of zero is further from the source."
    label(ax, colours, f"KL minus that of {plain(ours.name, 40)}", subtitle, "difference in KL, nats per token")
    return ax


def _size_beside(size: int, ours: int) -> str:
    return f"{abs(size / ours - 1):.1%} {'larger' if size > ours else 'smaller'}" if size != ours else "the same size"


@with_shared_options
def kl_by_position(comparison: Comparison, *, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Measured KL along the window, in nats per token. A line that rises is a file that suffers from long contexts.

    Args:
        comparison: The result of `compare`.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind.

    Example:
        >>> ax = wb.plots.kl_by_position(comparison)
    """
    if not isinstance(comparison, Comparison):
        raise unsupported("kl_by_position", comparison, "the result of `compare`")
    ax, colours = prepare(ax, theme, position_height(comparison))
    middles, entries = np.mean(comparison.positions, 1), []
    for entry, (colour, marker) in zip(comparison.entries, styles(colours), strict=False):
        (line,) = ax.plot(middles, entry.kl_by_position, marker=marker, color=colour, markersize=5, linewidth=1.4)
        entries.append((line, plain(entry.name, 28)))
    if min(min(entry.kl_by_position) for entry in comparison.entries) > 0:
        ax.set_yscale("log")
        decimal_ticks(ax.yaxis, *ax.get_ylim())
    ax.set_xlim(0, comparison.seq_len)
    ax.grid(color=colours.rule)
    legend(ax, colours, entries[::-1])  # In the order of the lines.
    subtitle = f"Measured on {measured_on(comparison)}."
    label(ax, colours, "KL by position", subtitle, "token of the window", "KL, nats per token")
    return ax
