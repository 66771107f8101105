"""Results as a notebook shows them: headline numbers first, detail folded, no scripts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.checkpoint.placement import why_unchecked
from workbench.display.figures import LayerGrid
from workbench.display.markup import Html, figures, folded, image, note, page, table, tag
from workbench.display.style import caveats, counted, heat_colours, with_error
from workbench.errors import for_python
from workbench.runtime.stages import stage_table
from workbench.sensitivity.metrics import recorded_metric
from workbench.util.console import Table, nats, size_text
from workbench.util.names import brief, ranges

if TYPE_CHECKING:
    from workbench.display.card.writing import Card
    from workbench.display.explorer.reasons import Price, Why
    from workbench.evaluation.checking import Check
    from workbench.evaluation.comparison import Comparison
    from workbench.evaluation.family import Family
    from workbench.evaluation.report import Report
    from workbench.recipe.recipe import Recipe
    from workbench.schemes.scheme import Scheme
    from workbench.searching.frontier import Frontier
    from workbench.searching.inspection import Inspection
    from workbench.searching.result import SearchResult
    from workbench.sensitivity.explanation import Explanation
    from workbench.sensitivity.table import Sensitivity
    from workbench.writer.quantization import Checkpoint


def render(result: object) -> str:
    # By name, since importing the classes would import torch and Optuna just to show a recipe.
    known = (_RENDERERS[kind.__name__] for kind in type(result).__mro__ if kind.__name__ in _RENDERERS)
    return str(next(known, _as_text)(result))


def _as_text(result: object) -> Html:
    return page(type(result).__name__, tag("pre", repr(result)))


def _inspection(found: Inspection) -> Html:
    layout = found.layout
    budget = [(size_text(found.weight_budget), "left for weights on the GPUs")] if found.weight_budget else []
    return page(
        layout.name,
        note(layout.model_type + (", head tied to the embedding" if layout.tied else "")),
        figures(
            (layout.blocks, "blocks"),
            (f"{len(layout.layers):,}", "layers"),
            (size_text(found.sizes[16].bytes), "at 16 bits"),
            *budget,
        ),
        found.size_table(),
        found.checkpoint_table(),
        note(for_python(found.forecast)) if found.forecast else "",
        folded("Layers", found.layer_table()),
        found.untouched_table(),
        note(unchecked) if (unchecked := why_unchecked(layout)) else "",
        note(f"Not written, as loaders rebuild or share them: {brief(layout.dropped)}") if layout.dropped else "",
        note(for_python(found.refusal)) if found.refusal else "",
    )


def _sensitivity(found: Sensitivity) -> Html:
    scheme, statistics, grid = found.headline_scheme, found.statistics, LayerGrid.of_decoder(found)
    folds = grid.fold_kl(found, scheme)
    kl, errors = folds @ statistics.fold_shares, found.standard_error(folds)
    scored = np.isfinite(kl)  # The others stay at 16 bits, so they are no part of the sums.
    order, total = np.argsort(-kl), max(float(kl[scored].sum()), 1e-30)
    shares = np.where(scored, kl / total, 0)
    worst = [
        (grid.cells[i].name, with_error(kl[i], errors[i]), f"{shares[i]:.1%}" * scored.item(i)) for i in order[:20]
    ]
    metric, kinds = found.metric, found.domains if found.metric.is_probe else []
    domains = [(domain, nats(grid.kl(found, scheme, domain=domain)[scored].sum())) for domain in kinds]
    whole = with_error(kl[scored].sum(), float(found.standard_error(folds[scored].sum(0))))
    return page(
        f"Sensitivity of {found.layout.name}",
        note(f"Each layer's {metric.label} at {scheme.label} with rtn rounding. Darker cells are more fragile."),
        *map(note, caveats(found)),
        figures(
            (whole, f"{metric.axis}, of all blocks{'' if scored.all() else ' that have a score'}"),
            (f"{shares[order[:5]].sum():.0%}", f"of it in the worst {min(5, len(kl))} of {len(kl):,} cells"),
            (f"{sum(statistics.fold_tokens):,}", "calibration tokens"),
        ),
        heat_map(grid, heat_colours(kl), [f"{nats(value)} {metric.unit}" for value in kl]),
        folded("Most fragile layers", Table(("layer", metric.axis, "share"), worst)),
        folded("By kind of text", Table(("text", "predicted KL"), domains)) if len(domains) > 1 else "",
        _coverage(found),
        _provenance(found.provenance),
    )


def heat_map(grid: LayerGrid, fills: Sequence[str], titles: Sequence[str]) -> Html:
    cells = {
        (cell.row, cell.block): tag("td", style=f"background-color:{fill}", title=f"{cell.name}: {title}")
        for cell, fill, title in zip(grid.cells, fills, titles, strict=True)
    }
    rows = [
        tag("tr", tag("th", role), *(cells.get((row, block), tag("td")) for block in range(grid.blocks)))
        for row, role in enumerate(grid.roles)
    ]
    step = 1 if grid.blocks <= 12 else 5
    # Aligned inline, since an untrusted notebook drops the style sheet.
    marks = (tag("th", block, colspan=step, style="text-align:left") for block in range(0, grid.blocks, step))
    return tag("table", *rows, tag("tr", tag("th", "block"), *marks), class_="wb-map")


def _coverage(found: Sensitivity) -> Html:
    tokens: dict[str, dict[int | None, int]] = {}
    for layer in found.layers:
        if layer.container:
            tokens.setdefault(layer.container, {})[layer.expert] = found.statistics.coverage[layer.name]
    if not tokens or not found.text:
        return Html()
    counts = {name: list(own.values()) for name, own in tokens.items()}
    rows = [(name, len(n), min(n), int(np.median(n)), max(n), n.count(0)) for name, n in counts.items()]
    summary = f"Tokens per expert: at least {min(row[2] for row in rows):,}"
    if unreached := sum(row[5] for row in rows):
        summary = f"Tokens per expert: {counted(unreached, 'expert')} saw none, so their scores are estimates"
    return folded(summary, Table(("module", "experts", "fewest", "median", "most", "unreached"), rows))


def _provenance(facts: Mapping[str, Any]) -> Html:
    return folded("Provenance", _facts(facts)) if facts else Html()


def _facts(facts: Mapping[str, Any]) -> Table:
    def shown(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) or "none"
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return Table(("key", "value"), [(key, shown(value)) for key, value in facts.items()], (0, 1))


def _schemes(recipe: Recipe) -> Table:
    layer_map = recipe.layer_map
    keys: dict[Scheme, list[str]] = {}
    for key, scheme in layer_map.entries.items():
        keys.setdefault(scheme, []).append(key)
    rows = [(s.label, names) for s in sorted(keys.keys() - {layer_map.default}) for names in ranges(keys[s])]
    rows.insert(0, (layer_map.default.label, "every other Linear of the blocks" if rows else "every Linear"))
    return Table(("scheme", "layers"), [(tag("span", s, style="white-space:nowrap"), x) for s, x in rows], (0, 1))


def _recipe(recipe: Recipe) -> Html:
    facts = recipe.facts
    known: list[tuple[float | None, Callable[[Any], str], str]] = [
        (facts.bytes, size_text, "size"),
        (facts.bpw, "{:.3f}".format, "bits per weight"),
        (facts.predicted_kl, nats, recorded_metric(facts).axis),
        (facts.measured_kl, nats, "measured KL, nats per token"),
    ]
    numbers = [(show(value), meaning) for value, show, meaning in known if value is not None]
    widths = Counter(scheme.bits for scheme in recipe.layer_map.entries.values())
    counts = ", ".join(f"{count:,} at {bits} bits" for bits, count in sorted(widths.items()))
    return page(
        f"Recipe for {facts.model}" if facts.model else "Recipe",
        note(f"{recipe.target} target, {recipe.rounding} rounding" + f", by {facts.metric}" * bool(facts.metric)),
        figures(*numbers),
        folded(f"Modules: {counts}", _schemes(recipe)) if len(recipe.layer_map.entries) > 8 else _schemes(recipe),
        _provenance(recipe.provenance),
    )


def _search(found: SearchResult) -> Html:
    facts, size = found.recipe.facts, found.size
    numbers = [(size_text(size.bytes), f"{size.bytes / found.budget:.2%} of the budget")]
    numbers.append((f"{size.bpw:.3f}", "bits per weight"))
    numbers.append((size_text(found.bytes_per_token), "read per generated token"))
    metric = found.sensitivity.metric
    remark = f"No trials were run: this is the exact knapsack on {metric.label}."
    if found.measured_kl is None or not facts.trials:
        numbers.append((nats(found.predicted_kl or found.score), metric.axis))
    else:
        numbers.append((nats(found.measured_kl), "measured KL, nats per token"))
        remark = (
            f"Measured on confirmation text. Trial {facts.winning_trial} of {facts.trials} won; the plain "
            f"knapsack has {nats(facts.knapsack_kl or 0.0)}."
        ) + " The predictions are scaled to this measurement." * metric.in_nats
    return page(
        f"Search for {found.sensitivity.layout.name}",
        note(f"{found.recipe.target} target, {found.recipe.rounding} rounding"),
        figures(*numbers),
        found.table(),
        *(note(for_python(words)) for words in (remark, *found.remarks)),
        folded("Schemes", _schemes(found.recipe)),
        _provenance(found.recipe.provenance),
    )


def _frontier(found: Frontier) -> Html:
    frame = found.to_frame()
    best = frame[frame["best"]]
    axis = "size" if found.file_budget is None else "number of bytes read"
    return page(
        f"Frontier of {found.sensitivity.layout.name}",
        figures((len(frame), "trials"), (len(best), f"unbeaten in both {axis} and KL")),
        found.table(),
        note(f"In nats per token, on validation text. .recipe(budget) gives a recipe for any {axis}."),
    )


def _check(found: Check) -> Html:
    return page(
        f"{'Passes' if found.ok else 'Breaks'} the rules of {found.target}",
        Table(("severity", "modules", "problem", "remedy"), found.findings, range(4)),
        "" if found.with_shapes else note("Only names were checked: pass model= to check shapes too."),
    )


def _checkpoint(found: Checkpoint) -> Html:
    return page(
        f"Checkpoint in {found.path}",
        note(f"{found.recipe.target} target, {found.recipe.rounding} rounding"),
        figures(
            (size_text(found.size.bytes), "written"),
            (f"{found.size.bpw:.3f}", "bits per weight"),
            (size_text(found.bytes_per_token), "read per generated token"),
            (f"{found.seconds:.1f} s", "to write"),
            (size_text(found.peak_bytes), "peak memory of this process"),
        ),
        tag("pre", found.serve) if found.serve else "",
        folded("Schemes", _schemes(found.recipe)),
        _provenance(found.recipe.provenance),
    )


def _report(report: Report) -> Html:
    source, ours = report.rows()[:2]
    return page(
        f"Quality of {report.model}, quantized",
        note(" ".join([f"Measured on {report.measured_on}.", *report.caveats])),
        figures(
            (size_text(ours["bytes"]), f"{ours['bytes'] / source['bytes']:.0%} of the 16-bit size"),
            (nats(ours["kl"]), "KL, nats per token"),
            (f"{ours['top1']:.1%}", "same top token as the source"),
            *([(size_text(read), "read per generated token")] if (read := ours["bytes_per_token"]) else []),
        ),
        report.quality_table(),
        report.behaviour_table(),
        tag("div", for_python(" ".join([report.conclusion, *report.wider_menu]))),
        folded("Against each baseline, paired by sequence", table(report.gain_table())),
        folded("By kind of text", table(report.domain_table())),
        folded("Tasks", table(report.task_table())),
        folded("Time and passes of the model, by stage", table(stage_table(report.stages))),
    )


def _card(card: Card) -> Html:
    return page(
        f"Model card in {card.path}",
        *(note(for_python(words)) for words in card.notes),
        folded("Metadata for the Hub", _facts(card.metadata)),
        tag("pre", uploads) if (uploads := "\n".join(x.upload for x in (card, *card.siblings) if x.upload)) else "",
        card._preview,
    )


def _publication(found: Any) -> Html:
    notes = (note(for_python(words)) for words in (*found.notes, found.outcome))
    return page("Repositories for the Hub", *(table(own.table(), None) for own in found.repositories), *notes)


def _comparison(found: Comparison) -> Html:
    from workbench.display import plots  # It imports matplotlib.
    from workbench.display.plots.charts import difference_height, domains_height, position_height
    from workbench.display.plots.frontiers import NAMED_HEIGHT

    plotted: list[tuple[str, Callable[..., Any], Callable[[Comparison], float], bool]] = [
        ("Paired differences", plots.kl_difference, difference_height, len(found.entries) > 1),
        ("By kind of text", plots.kl_by_domain, domains_height, len(set(found.domains)) > 1),
        ("By position", plots.kl_by_position, position_height, True),
    ]
    worst = (tag("div", tag("strong", x.name), x.worst_table()) for x in found.entries)
    generations = [table(own, most=None) for own in found.generation_tables()]
    return page(
        f"Quantizations of {found.model}",
        note(" ".join([f"KL from the source, in nats per token, on {found.measured_on}.", *found.caveats])),
        found.ranking_table(),
        found.behaviour_table(),
        Table(("refused", "cause"), [*found.refused.items()], (0, 1)),
        _plotted("Size against KL", plots.frontier, found, NAMED_HEIGHT),
        *(folded(name, _plotted(name, plot, found, height(found))) for name, plot, height, shown in plotted if shown),
        folded("The worst tokens, in their context", *worst) if found.entries[0].worst else "",
        folded("Greedy answers", *generations),
    )


def _family(family: Family) -> Html:
    from workbench.display import plots
    from workbench.display.plots.frontiers import NAMED_HEIGHT

    return page(
        f"A family of {family.first.model}",
        note(f"In {family.folder}. KL is in nats per token, on {family.first.measured_on}."),
        family.table(),
        _plotted("Size against KL", plots.frontier, family, NAMED_HEIGHT),
    )


def _plotted(name: str, plot: Callable[..., Any], result: object, height: float) -> Html:
    from workbench.display.plots.canvas import light_png

    return image(light_png(plot, result, height, dpi=120), name)


def _explanation(found: Explanation) -> Html:
    from workbench.display.plots.canvas import png
    from workbench.display.plots.layers import EXPLANATION_HEIGHT, draw_explanation

    drawn = png(lambda figure: draw_explanation(found, figure, "light"), EXPLANATION_HEIGHT, dpi=120)
    tables = found.tables(10)
    return page(
        f"{found.layer} at {found.scheme.label}",
        tag("div", found.summary),
        *map(note, found.notes),
        image(drawn, "The channels, rows and weights that carry the layer's KL"),
        tables.pop("Tokens"),
        *(folded(title, table(own)) for title, own in tables.items()),
    )


def _why(why: Why) -> Html:
    return page(why.title, tag("div", why.reason), why.table)


def _price(price: Price) -> Html:
    return page("The price of the pins", tag("div", price.summary), price.table)


_RENDERERS: dict[str, Callable[[Any], Html]] = {
    "Inspection": _inspection,
    "Sensitivity": _sensitivity,
    "Recipe": _recipe,
    "SearchResult": _search,
    "Frontier": _frontier,
    "Check": _check,
    "Checkpoint": _checkpoint,
    "Report": _report,
    "Comparison": _comparison,
    "Family": _family,
    "Card": _card,
    "Publication": _publication,
    "Explanation": _explanation,
    "Why": _why,
    "Price": _price,
}
