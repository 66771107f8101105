"""Bars and scatter plots."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench.display import figures
from workbench.display.plots.canvas import (
    BASELINE_STYLES,
    TEXT_SIZE,
    decimal_ticks,
    label,
    legend,
    measured_on,
    placed_for,
    plain,
    prepare,
    styles,
    unsupported,
)
from workbench.display.style import ORANGE, RED, counted, size_unit, width_colour
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.measurement import Interval
from workbench.evaluation.report import Report
from workbench.searching.objectives import BY_DOMAIN, MEAN
from workbench.util.console import nats
from workbench.util.options import with_shared_options

_AUDIT_COLUMNS = ("role", "predicted_kl", "predicted_se", "measured_kl", "measured_se")


@with_shared_options
def bytes_by_role(
    recipe: Any, *, model: Any = None, tokenizer: Any = None, ax: Axes | None = None, theme: str | None = None
) -> Axes:
    """Plot where the bytes of the written files go.

    Args:
        recipe: A recipe, its file or a preset, or a search result, an explorer or a report.
        model: The model or its analysis, where the recipe does not hold its shapes.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the layers' shapes are not known, or an argument is of another kind.

    Example:
        >>> ax = wb.plots.bytes_by_role("w8a16", model=model)
    """
    roles = figures.bytes_by_role(placed_for("bytes_by_role", recipe, model))
    totals = np.array([widths.total() for widths in roles.values()])
    unit, scale = size_unit(totals.sum())
    ax, colours = prepare(ax, theme, 1.2 + 0.26 * len(roles))
    left, entries = np.zeros(len(roles)), []
    for bits in sorted({bits for widths in roles.values() for bits in widths}):
        sizes = np.array([widths[bits] for widths in roles.values()]) / scale
        entries.append((ax.barh(range(len(roles)), sizes, 0.72, left, color=width_colour(bits)), f"{bits}-bit"))
        left += sizes
    for row, total in enumerate(totals):
        share = total / totals.sum()
        text = f" {share:.0%}" if share >= 0.01 else " <1%"
        ax.text(total / scale, row, text, va="center", color=colours.muted, fontsize=TEXT_SIZE)
    ax.set_yticks(range(len(roles)), [plain(role, 22) for role in roles])
    ax.set(xlim=(0, 1.09 * left.max()), ylim=(len(roles) - 0.4, -0.6))
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", color=colours.rule)
    legend(ax, colours, entries)
    subtitle = f"{totals.sum() / scale:,.2f} {unit} in all, with scales and file headers."
    label(ax, colours, "Bytes by role", subtitle, f"size, {unit}")
    return ax


@with_shared_options
def predicted_vs_measured(result: Any, *, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Predicted against measured KL, in nats per token.

    Args:
        result: The table from `Sensitivity.audit` for single layers, or a report for whole recipes.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind, or no KL was both predicted and measured.

    Example:
        >>> ax = wb.plots.predicted_vs_measured(report)
    """
    groups, subtitle = _paired(result)
    values = [value for rows in groups.values() for row in rows for value in (row[0], row[2]) if value > 0]
    if not values:
        raise WorkbenchError("No KL was both predicted and measured. Evaluate with the analysis (sensitivity=).")
    ax, colours = prepare(ax, theme, 4.6, 6.6)
    ends = min(values) / 1.8, max(values) * 1.8
    (diagonal,) = ax.plot(ends, ends, color=colours.muted, linewidth=1, linestyle=":")
    entries = []
    for (name, rows), (colour, marker) in zip(groups.items(), cycle([(colours.accent, "o"), *BASELINE_STYLES])):
        x, x_error, y, y_error = np.array(rows).T
        bars = ax.errorbar(x, y, y_error, x_error, fmt=marker, color=colour, markersize=6, linewidth=1)
        entries.append((bars.lines[0], plain(name, 24)))
    ax.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    for axis in (ax.xaxis, ax.yaxis):
        decimal_ticks(axis, *ends)
    ax.grid(color=colours.rule)
    legend(ax, colours, [*entries, (diagonal, "equal")])
    label(
        ax,
        colours,
        "Predicted against measured",
        subtitle,
        "predicted KL, nats per token",
        "measured KL, nats per token",
    )
    return ax


def _paired(result: Any) -> tuple[dict[str, list[tuple[float, ...]]], str]:
    """Return by name: predicted KL, its error bar, measured KL and its error bar."""
    groups: dict[str, list[tuple[float, ...]]] = {}
    if isinstance(result, Report):
        for quality, point in zip(result.results, figures.measured_points(result), strict=True):
            if quality.predicted_kl is not None:
                groups[point.name] = [(quality.predicted_kl, 0.0, point.kl, point.high - point.kl)]
        return groups, "Whole recipes. Bars are 95% intervals."
    if "score" in getattr(result, "columns", ()):
        raise WorkbenchError("This audit's metric is not in nats, so it predicts no KL. Plot its columns yourself.")
    if not set(_AUDIT_COLUMNS) <= set(getattr(result, "columns", ())):
        raise unsupported("predicted_vs_measured", result, "a report, or the table from `Sensitivity.audit`")
    for role, *row in result[list(_AUDIT_COLUMNS)].itertuples(index=False):
        groups.setdefault(role, []).append(tuple(row))
    return groups, f"{counted(len(result), 'layer')}, each rounded alone. Bars are one standard error."


@with_shared_options
def trial_history(result: Any, *, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Each trial's measured KL in nats per token, or its value of another objective.

    Args:
        result: A search result, an explorer or an Optuna study.

    Returns:
        The Axes.

    Raises:
        WorkbenchError: If the argument is of another kind, or no trial has been measured.

    Example:
        >>> ax = wb.plots.trial_history(found)
    """
    study = getattr(result, "study", result)
    if study is not None and not hasattr(study, "get_trials"):
        raise unsupported("trial_history", result, "a search result, an explorer or an Optuna study")
    trials = [] if study is None else study.get_trials(deepcopy=False)
    complete = [(t.number, t.values[-1]) for t in trials if t.state.name == "COMPLETE"]
    if not complete:
        raise WorkbenchError("No trial has been measured. Search with trials=1 or more.")
    ax, colours = prepare(ax, theme, 3.3)
    numbers, kl = np.array(complete).T
    entries: list[tuple[Any, str]] = [(ax.scatter(numbers, kl, color=colours.accent, zorder=3), "finished")]
    # A pruned trial saw only the first sequences, which may be easier than the rest. Its gap to the first
    # trial on those same sequences is what can be compared.
    first = trials[int(numbers[0])].intermediate_values
    by_sequence = BY_DOMAIN not in trials[int(numbers[0])].user_attrs  # Else what it saw is a lower bound.

    def gap(seen: dict[int, float]) -> float:
        # A user's pruner is told the mean so far, whose last value is the trial's own.
        steps = [max(seen)] if np.isclose(first[max(first)], kl[0], rtol=1e-9, atol=0) else list(seen)
        return float(np.mean([seen[step] - first[step] for step in steps]))

    pruned = [
        (t.number, kl[0] + gap(seen) if by_sequence else max(seen.values()))
        for t in trials
        if t.state.name == "PRUNED" and (seen := t.intermediate_values) and seen.keys() <= first.keys()
    ]
    if pruned:
        marks = ax.scatter(*np.array(pruned).T, marker="x", color=ORANGE, zorder=3)
        entries.append((marks, "pruned (estimate)"))
    if len(study.directions) == 1:
        best = np.minimum.accumulate(kl)
        (steps,) = ax.step([*numbers, trials[-1].number], [*best, best[-1]], where="post", color=colours.accent)
        knapsack = ax.axhline(kl[0], color=colours.muted, linewidth=1, linestyle=":")
        entries += [(steps, "best so far"), (knapsack, "plain knapsack")]
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", style="plain", useOffset=False)
    ax.grid(axis="y", color=colours.rule)
    legend(ax, colours, entries)
    measure = "Measured on validation text.", "KL, nats per token"
    if (name := (study.metric_names or [MEAN.label])[-1]) != MEAN.label:
        measure = plain(f"{name}. Lower is better.", 90), "objective"
    label(ax, colours, "Trials of the search", measure[0], "trial", measure[1])
    return ax


# Measured KL of several checkpoints: by kind of text, by position, and as paired differences.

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
    # The interval of two sequences can be many times their mean, and would leave no room for the bars.
    limit = 1.5 * figures[..., 0].max()
    for number, (entrant, (fill, _)) in enumerate(zip(entrants, styles(colours), strict=False)):
        kl, low, high = figures[number].T
        low, high = (np.where(np.isfinite(high), end, kl) for end in (low, high))  # One sequence has no interval.
        rows = np.arange(len(domains)) - 0.43 + (number + 0.5) * thickness
        entries.append((ax.barh(rows, kl, 0.9 * thickness, color=fill), plain(entrant.name, 28)))
        beneath = rows + 0.35 * thickness  # So that the value can stand at the bar's own end.
        ax.hlines(beneath, low, np.minimum(high, limit), color=colours.text, linewidth=0.9)
        if (cut := high > limit).any():
            ax.scatter(np.full(cut.sum(), limit), beneath[cut], s=10, marker=">", color=colours.text)
        for row, value in zip(rows - 0.06 * thickness, kl, strict=True):
            ax.text(value, row, f" {nats(value)}", va="center", color=colours.text, fontsize=8)
    names = [f"{plain(domain, 22)}\n{counted(list(report.domains).count(domain), 'sequence')}" for domain in domains]
    ax.set_yticks(range(len(domains)), names)
    ax.set(xlim=(0, max(ax.get_xlim()[1], 0.77 * limit)), ylim=(len(domains) - 0.5, -0.5))
    ax.tick_params(axis="y", length=0)
    legend(ax, colours, entries)
    subtitle = (
        f"Measured on {measured_on(report)}{', with 95% intervals' if np.isfinite(figures[..., 2]).any() else ''}."
    )
    label(ax, colours, "KL by kind of text", subtitle, "KL, nats per token")
    return ax


@with_shared_options
def kl_difference(
    result: Report | Comparison, *, against: str | None = None, ax: Axes | None = None, theme: str | None = None
) -> Axes:
    """Each one's KL minus that of one checkpoint, paired by sequence, in nats per token, with 95% intervals.

    Hard sequences are hard for all, so these intervals can exclude zero where those of KL itself overlap.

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
        colour = colours.accent if gap.low > 0 else RED if gap.high < 0 else colours.muted
        reach = gap.high - gap.mean if np.isfinite(gap.high) else 0
        ax.errorbar(gap.mean, row, xerr=reach, fmt="o", color=colour, markersize=5, capsize=3, linewidth=1.4)
        verdict = "higher KL" if gap.low > 0 else "lower KL" if gap.high < 0 else "too close to call"
        words = f"{gap.text('+')}\n{verdict}"
        ax.text(1.02, row, words, transform=ax.get_yaxis_transform(), va="center", color=colours.text, fontsize=8)
    ax.axvline(0, color=colours.text, linewidth=1)
    names = [f"{plain(x.name, 26)}\n{_size_beside(x.bytes, ours.bytes)}" for x in others.values()]
    ax.set_yticks(range(len(others)), names, fontsize=TEXT_SIZE - 0.5)
    ax.set_ylim(len(others) - 0.5, -0.5)
    ax.locator_params(axis="x", nbins=6)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", color=colours.rule)
    subtitle = (
        "Paired by sequence, with 95% intervals. Blue is a higher KL, red a lower one, and grey too close to call."
    )
    label(ax, colours, f"KL minus that of {plain(ours.name, 40)}", subtitle, "difference in KL, nats per token")
    return ax


def _size_beside(size: int, ours: int) -> str:
    return f"{abs(size / ours - 1):.1%} {'larger' if size > ours else 'smaller'}" if size != ours else "the same size"


@with_shared_options
def kl_by_position(comparison: Comparison, *, ax: Axes | None = None, theme: str | None = None) -> Axes:
    """Measured KL along the sequence, in nats per token. A line that rises is a file that suffers from long contexts.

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
    label(ax, colours, "KL by position", subtitle, "token of the sequence", "KL, nats per token")
    return ax
