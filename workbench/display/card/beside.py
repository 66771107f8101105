"""The card's sections on other files: those of its family, and those of a comparison."""

from workbench.display import rankings
from workbench.display.card import markdown
from workbench.display.card.markdown import text
from workbench.errors import WorkbenchError
from workbench.evaluation.comparison import Comparison, Entry
from workbench.evaluation.family import Family
from workbench.evaluation.report import Report

PICTURE_FOLDER = "workbench_card"
FAMILY, PEERS, PEER_GAPS = (f"{PICTURE_FOLDER}/{name}.png" for name in ("family", "comparison", "comparison-paired"))


def about_family(family: Family, report: Report) -> list[str]:
    links = {name: f"https://huggingface.co/{own}" for name in family.reports if (own := family.repo_id_of(name))}
    return [
        "## Which file should I pick?",
        "Take the format of your runtime, and then the largest file that leaves room for your context. "
        f"This one is **{text(family.name_of(report))}**. All were measured on the same tokens.",
        markdown.table(rankings.family_table(family), bold=family.name_of(report), words=3, links=links),
        f"![Size against KL, for each file of the family]({FAMILY})",
    ]


def own_entry(comparison: Comparison, report: Report) -> Entry:
    """Return the entry of the very files that the report measured, or raise."""
    if not comparison.source_id.matches(report.source_id):
        raise WorkbenchError(
            f"The comparison is of other weights than those of {report.model}. Compare again, with that model."
        )
    # Version 1 has no hashes of files. It knew a checkpoint by its recipe, if that names the source's weights.
    recipe = report.recipe.identity if report.recipe.facts.fingerprint else ""
    for entry in comparison.entries:
        if entry.checkpoint_hash == report.checkpoint_hash or (not entry.checkpoint_hash and entry.recipe == recipe):
            return entry
    raise WorkbenchError(f"{report.checkpoint} is not in the comparison. Compare again, with it among the files.")


def about_peers(comparison: Comparison, report: Report) -> list[str]:
    ours = own_entry(comparison, report)
    parts = [
        "## Beside other quantizations",
        f"This checkpoint is **{text(ours.name)}**. "
        + text(" ".join([f"This is a separate measurement, on {comparison.measured_on}.", *comparison.caveats])),
        markdown.table(rankings.ranking_table(comparison), bold=ours.name, words=2),
        f"![Size against KL, for each file that was compared]({PEERS})",
        *([f"![Each file's KL minus this checkpoint's]({PEER_GAPS})"] if comparison.entries[1:] else []),
        *([text(f"Not comparable: {', '.join(comparison.refused)}.")] if comparison.refused else []),
    ]
    if ours.worst:
        parts.append("The places where this checkpoint is furthest from the source:")
        parts.append(markdown.table(rankings.worst_table(ours), words=4))
    if generations := rankings.generation_tables(comparison):
        parts += ["Greedy answers:", *(markdown.table(found, bold=ours.name, words=2) for found in generations)]
    return parts
