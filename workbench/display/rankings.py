"""The tables of a comparison and of a family as plain text, for the notebook and the model card alike."""

from workbench.display.tables import Table
from workbench.display.wording import nats, with_interval
from workbench.evaluation.comparison import SOURCE, Comparison, Entry
from workbench.evaluation.family import Family
from workbench.evaluation.measurement import Interval
from workbench.util.console import size_text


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
