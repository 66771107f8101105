"""A comparison and a family as a notebook shows them, with their plots inside."""

from collections.abc import Callable

from matplotlib.axes import Axes

from workbench.display import plots
from workbench.display.markup import Html, folded, image, note, page, table, tag
from workbench.display.plots.canvas import light_png
from workbench.display.plots.charts import difference_height, domains_height, position_height
from workbench.display.plots.frontiers import NAMED_HEIGHT
from workbench.display.tables import family_table, generation_tables, ranking_table, worst_table
from workbench.evaluation.comparison import Comparison
from workbench.evaluation.family import Family


def comparison_page(found: Comparison) -> Html:
    plotted: list[tuple[str, Callable[..., Axes], Callable[[Comparison], float], bool]] = [
        ("Paired differences", plots.kl_difference, difference_height, len(found.entries) > 1),
        ("By kind of text", plots.kl_by_domain, domains_height, len(set(found.domains)) > 1),
        ("By position", plots.kl_by_position, position_height, True),
    ]
    worst = (tag("div", tag("strong", x.name), table(*worst_table(x), range(4))) for x in found.entries)
    generations = [table(*own, (0, 1), most=None) for own in generation_tables(found)]
    return page(
        f"Quantizations of {found.model}",
        note(" ".join([f"KL from the source, in nats per token, on {found.measured_on}.", *found.caveats])),
        table(*ranking_table(found), (0, 1, 7)),
        table(("refused", "cause"), found.refused.items(), (0, 1)) if found.refused else "",
        _picture("Size against KL", plots.frontier, found, NAMED_HEIGHT),
        *(folded(name, _picture(name, plot, found, height(found))) for name, plot, height, shown in plotted if shown),
        folded("The worst tokens, in their context", *worst) if found.entries[0].worst else "",
        folded("Greedy answers", *generations) if generations else "",
    )


def family_page(family: Family) -> Html:
    return page(
        f"A family of {family.first.model}",
        note(f"In {family.folder}. KL is in nats per token, on {family.first.measured_on}."),
        table(*family_table(family), (0, 1, 2)),
        _picture("Size against KL", plots.frontier, family, NAMED_HEIGHT),
    )


def _picture(name: str, plot: Callable[..., Axes], result: object, height: float) -> Html:
    return image(light_png(plot, result, height, dpi=120), name)
