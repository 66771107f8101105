"""The tables of a report, a comparison and a family as plain text, for the notebook and the card."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.display.style import nats, with_interval
from workbench.evaluation.comparison import SOURCE, Comparison, Entry
from workbench.evaluation.family import Family
from workbench.evaluation.measurement import Interval
from workbench.evaluation.report import Quality, Report
from workbench.util.console import size_text

# A report's tables and verdict as plain text, for the notebook and the model card alike.


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def quality_table(report: Report) -> Table:
    rows = []
    for row, result in zip(report.rows(), (report.source, *report.results), strict=True):
        kl = "0" if result is report.source else with_interval(report.interval(result))
        size = size_text(row["bytes"]), f"{row['file_bpw']:.2f}", f"{row['bpw']:.2f}"
        rows.append((row["name"], *size, kl, f"{row['top1']:.1%}", f"{row['perplexity']:.2f}"))
    bits = "bits per weight: whole file", "quantizable layers"
    return Table(("weights", "size", *bits, "KL [95% interval]", "same top token", "perplexity"), rows)


def gain_table(report: Report) -> Table:
    ours = report.results[0]
    rows = [
        (b.name, f"{b.bytes / ours.bytes - 1:+.1%}", groups(b), with_interval(report.gain(b), "+"), report.verdict(b))
        for b in report.results[1:]
    ]
    return Table(
        ("baseline", "its size", "its group sizes", "its KL minus ours [95% interval]", "this checkpoint"), rows
    )


def domain_table(report: Report) -> Table:
    domains = list(dict.fromkeys(report.domains))
    rows = [(domain, *(nats(report.interval(result, domain).mean) for result in report.results)) for domain in domains]
    return Table(("KL on", *(result.name for result in report.results)), rows if len(domains) > 1 else [])


def task_table(report: Report) -> Table:
    rows = [
        (task, metric, f"{values['source']:.4f}", f"{values['checkpoint']:.4f}")
        for task, metrics in report.tasks.items()
        for metric, values in metrics.items()
    ]
    return Table(("task" + " (as a chat)" * report.tasks_in_chat, "metric", "source", "this checkpoint"), rows)


def verdict(report: Report) -> str:
    """Return a sentence on the comparison that matters: with the best baseline of about the same size."""
    if (baseline := report.rival) is None:
        return "No baseline of the same size was measured, so no gain is claimed."
    ours, theirs, growth = report.kl, report.interval(baseline).mean, baseline.bytes / report.results[0].bytes - 1
    size = f"{abs(growth):.1%} {'smaller' if growth < 0 else 'larger'}" if growth else "the same size"
    against = f"the best baseline of about this size ({baseline.name}, {size_text(baseline.bytes)}, {size})"
    both = f"{nats(ours)} against {nats(theirs)} nats per token"
    if report.verdict(baseline) == "better":
        return f"KL is {1 - ours / theirs:.0%} lower than that of {against}: {both}."
    if report.verdict(baseline) == "worse":
        beaten = f"So {baseline.name} beats this checkpoint."
        return f"There is no measurable gain: KL is higher than that of {against}, {both}. {beaten}"
    return f"There is no measurable gain over {against}: {both}."


def groups(result: Quality) -> str:
    if result.group_sizes is None:
        return "not recorded"
    return ", ".join("a whole row" if size == -1 else str(size) for size in result.group_sizes) or "none"


# The tables of a comparison and of a family as plain text, for the notebook and the model card alike.


def ranking_table(comparison: Comparison) -> Table:
    rows = [
        (
            *(row["name"], row["format"], size_text(row["bytes"]), _interval(row, "kl")),
            *("" if row["gap"] is None else _interval(row, "gap", "+"), f"{row['top1']:.1%}"),
            *(f"{row['perplexity']:.2f}", row["beaten_by"] or ""),
        )
        for row in comparison.rows()
    ]
    figures = "KL [95% interval]", "minus the row above [95%, paired]", "same top token", "perplexity"
    return Table(("file", "format", "size", *figures, "beaten, at no larger size, by"), rows)


def worst_table(entry: Entry) -> Table:
    rows = [
        (
            *(x.domain, f"…{visible(x.context)}", f"“{visible(x.source_token)}” {x.source_probability:.0%}"),
            *(f"“{visible(x.token)}” {x.probability:.0%}", nats(x.kl)),
        )
        for x in entry.worst
    ]
    return Table(("text", "context", "the source's likeliest token", "this file's", "KL"), rows)


def generation_tables(comparison: Comparison) -> list[Table]:
    """One for each prompt."""
    written = [(SOURCE, comparison.source_generations), *((x.name, x.generations) for x in comparison.entries)]
    return [
        Table(("file", visible(prompt)), [(name, visible(own[place])) for name, own in written])
        for place, prompt in enumerate(comparison.prompts)
    ]


def family_table(family: Family) -> Table:
    rows = [
        (
            *(row["name"], family.reports[row["name"]].recipe.configured_target.loading.runtimes),
            *(row["advice"], size_text(row["bytes"])),
            *(_interval(row, "kl"), f"{row['top1']:.1%}"),
        )
        for row in family.rows()
    ]
    return Table(("file", "for", "what you get", "size", "KL [95% interval]", "same top token"), rows)


def visible(words: str) -> str:
    """Line ends, control characters and marks that turn the direction of text, as signs that show."""
    signs = {"\n": "↵", "\t": "⇥"}
    return "".join(signs.get(x) or (x if x.isprintable() else x.encode("unicode_escape").decode()) for x in words)


def _interval(row: dict, key: str, sign: str = "") -> str:
    return with_interval(Interval(row[key], row[f"{key}_low"], row[f"{key}_high"]), sign)
