"""Results as a notebook shows them: headline numbers first, detail folded, no scripts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.checkpoint.placement import why_unchecked
from workbench.display.figures import LayerGrid
from workbench.display.markup import Html, figures, folded, note, page, table, tag
from workbench.display.style import caveats, counted, heat_colours, kl_name, nats, with_error
from workbench.display.tables import Table, domain_table, gain_table, quality_table, task_table, verdict
from workbench.util.console import size_text
from workbench.util.names import brief, ranges

if TYPE_CHECKING:
    from workbench.display.card.writing import Card
    from workbench.display.explorer.reasons import Price, Why
    from workbench.evaluation.checking import Check
    from workbench.evaluation.comparison import Comparison
    from workbench.evaluation.family import Family
    from workbench.evaluation.report import Report
    from workbench.model.inspection import Inspection
    from workbench.recipe.recipe import Recipe
    from workbench.schemes.scheme import Scheme
    from workbench.searching.frontier import Frontier
    from workbench.searching.result import SearchResult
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
    layers = [
        (
            *(row["layers"], row["role"], f"{row['rows']} x {row['columns']}", size_text(row["bytes"])),
            row["fused"] or "",
            ", ".join("row" if size == -1 else str(size) for size in row["group_sizes"]) or f"16-bit: {row['reason']}",
        )
        for row in found.rows
    ]
    sizes = [(f"{bits}-bit", size_text(size.bytes), f"{size.bpw:.3f}") for bits, size in found.sizes.items()]
    untouched = [(names, size_text(size)) for names, size in found.untouched.items()]
    header = ("layers", "role", "out x in", "at 16 bits", "fused in", "group sizes")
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
        table((f"uniform, for {found.target}", "size", "bits per weight"), sizes),
        note(str(found.job)),
        folded("Layers", table(header, layers, (0, 1, 4, 5))),
        table(("large tensors that no target quantizes", "size"), untouched) if untouched else "",
        note(unchecked) if (unchecked := why_unchecked(layout)) else "",
        note(f"Not written, as loaders rebuild or share them: {brief(layout.dropped)}") if layout.dropped else "",
        note(found.refusal) if found.refusal else "",
    )


def _sensitivity(found: Sensitivity) -> Html:
    scheme, statistics, grid = found.headline_scheme, found.statistics, LayerGrid.of_decoder(found)
    folds = grid.fold_kl(found, scheme)
    kl, errors = folds @ statistics.fold_shares, found.standard_error(folds)
    priced = np.isfinite(kl)  # The others stay at 16 bits, so they are no part of the sums.
    order, total = np.argsort(-kl), max(float(kl[priced].sum()), 1e-30)
    shares = np.where(priced, kl / total, 0)
    worst = [
        (grid.cells[i].name, with_error(kl[i], errors[i]), f"{shares[i]:.1%}" * priced.item(i)) for i in order[:20]
    ]
    domains = [(domain, nats(grid.kl(found, scheme, domain=domain)[priced].sum())) for domain in found.domains]
    whole = with_error(kl[priced].sum(), float(found.standard_error(folds[priced].sum(0))))
    return page(
        f"Sensitivity of {found.layout.name}",
        note(f"Each layer's {kl_name(found)} at {scheme.label} with rtn rounding. Darker cells are more fragile."),
        *map(note, caveats(found)),
        figures(
            (whole, f"KL of all blocks{'' if priced.all() else ' that have a price'}, nats per token"),
            (f"{shares[order[:5]].sum():.0%}", f"of it in the worst {min(5, len(kl))} of {len(kl):,} cells"),
            (f"{sum(statistics.fold_tokens):,}", "calibration tokens"),
        ),
        _heat_map(grid, kl),
        folded("Most fragile layers", table(("layer", f"{kl_name(found)}, nats", "share"), worst)),
        folded("By kind of text", table(("text", "predicted KL"), domains)) if len(domains) > 1 else "",
        _coverage(found),
        _provenance(found.provenance),
    )


def _heat_map(grid: LayerGrid, kl: np.ndarray) -> Html:
    cells = {
        (cell.row, cell.block): tag("td", style=f"background-color:{fill}", title=f"{cell.name}: {nats(value)} nats")
        for cell, fill, value in zip(grid.cells, heat_colours(kl), kl, strict=True)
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
    if not tokens or found.statistics.data_free:
        return Html()
    counts = {name: list(own.values()) for name, own in tokens.items()}
    rows = [(name, len(n), min(n), int(np.median(n)), max(n), n.count(0)) for name, n in counts.items()]
    summary = f"Tokens per expert: at least {min(row[2] for row in rows):,}"
    if unreached := sum(row[5] for row in rows):
        summary = f"Tokens per expert: {counted(unreached, 'expert')} saw none, so their scores are estimates"
    return folded(summary, table(("module", "experts", "fewest", "median", "most", "unreached"), rows))


def _provenance(facts: Mapping[str, Any]) -> Html:
    return folded("Provenance", _facts(facts)) if facts else Html()


def _facts(facts: Mapping[str, Any]) -> Html:
    def shown(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) or "none"
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    return table(("key", "value"), [(key, shown(value)) for key, value in facts.items()], (0, 1))


def _schemes(recipe: Recipe) -> Html:
    layer_map = recipe.layer_map
    keys: dict[Scheme, list[str]] = {}
    for key, scheme in layer_map.entries.items():
        keys.setdefault(scheme, []).append(key)
    rows = [(s.label, names) for s in sorted(keys.keys() - {layer_map.default}) for names in ranges(keys[s])]
    rows.insert(0, (layer_map.default.label, "every other Linear of the blocks" if rows else "every Linear"))
    return table(("scheme", "layers"), [(tag("span", s, style="white-space:nowrap"), x) for s, x in rows], (0, 1))


def _recipe(recipe: Recipe) -> Html:
    facts = recipe.facts
    basis = "estimated" if facts.data_free else "predicted"
    known: list[tuple[float | None, Callable[[Any], str], str]] = [
        (facts.bytes, size_text, "size"),
        (facts.bpw, "{:.3f}".format, "bits per weight"),
        (facts.predicted_kl, nats, f"{basis} KL, nats per token"),
        (facts.measured_kl, nats, "measured KL, nats per token"),
    ]
    numbers = [(show(value), meaning) for value, show, meaning in known if value is not None]
    widths = Counter(scheme.bits for scheme in recipe.layer_map.entries.values())
    counts = ", ".join(f"{count:,} at {bits} bits" for bits, count in sorted(widths.items()))
    return page(
        f"Recipe for {facts.model}" if facts.model else "Recipe",
        note(f"{recipe.target} target, {recipe.rounding} rounding"),
        figures(*numbers),
        folded(f"Modules: {counts}", _schemes(recipe)) if len(recipe.layer_map.entries) > 8 else _schemes(recipe),
        _provenance(recipe.provenance),
    )


def _search(found: SearchResult) -> Html:
    facts, size = found.recipe.facts, found.size
    numbers = [(size_text(size.bytes), f"{size.bytes / found.budget:.2%} of the budget")]
    numbers.append((f"{size.bpw:.3f}", "bits per weight"))
    numbers.append((size_text(found.bytes_per_token), "read per generated token"))
    name = kl_name(found.sensitivity)
    remark = f"No trials were run: this is the exact knapsack on {name}."
    if found.measured_kl is None or not facts.trials:
        numbers.append((nats(found.predicted_kl), f"{name}, nats per token"))
    else:
        numbers.append((nats(found.measured_kl), "measured KL, nats per token"))
        remark = (
            f"Measured on confirmation text. Trial {facts.winning_trial} of {facts.trials} won; the plain "
            f"knapsack has {nats(facts.knapsack_kl or 0.0)}. The predictions are scaled to this measurement."
        )
    rows = [("this recipe", size, found.allocator.predict(found.choice))]
    rows += [(baseline.name, baseline.size, baseline.predicted_kl or 0.0) for baseline in found.baselines]
    cells = [(name, size_text(own.bytes), f"{own.bpw:.3f}", nats(kl)) for name, own, kl in rows]
    return page(
        f"Search for {found.sensitivity.layout.name}",
        note(f"{found.recipe.target} target, {found.recipe.rounding} rounding"),
        figures(*numbers),
        table(("recipe", "size", "bits per weight", name), cells),
        *map(note, (remark, *found.remarks)),
        folded("Schemes", _schemes(found.recipe)),
        _provenance(found.recipe.provenance),
    )


def _frontier(found: Frontier) -> Html:
    frame = found.to_frame()
    best = frame[frame["best"]]
    rows = [
        (size_text(p.bytes), size_text(p.bytes_per_token), f"{p.bpw:.3f}", nats(p.measured_kl), nats(p.predicted_kl))
        for p in best.itertuples()
    ]
    axis = "size" if found.file_budget is None else "number of bytes read"
    return page(
        f"Frontier of {found.sensitivity.layout.name}",
        figures((len(frame), "trials"), (len(best), f"unbeaten in both {axis} and KL")),
        table(("size", "read per token", "bits per weight", "measured KL", "predicted KL"), rows, ()),
        note(f"In nats per token, on validation text. .recipe(budget) gives a recipe for any {axis}."),
    )


def _check(found: Check) -> Html:
    return page(
        f"{'Passes' if found.ok else 'Breaks'} the rules of {found.target}",
        table(("severity", "modules", "problem", "remedy"), found.findings, range(4)) if found.findings else "",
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
    def detail(summary: str, found: Table) -> Html:
        return folded(summary, table(*found)) if found.rows else Html()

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
        table(*quality_table(report)),
        tag("div", verdict(report)),
        detail("Against each baseline, paired by window", gain_table(report)),
        detail("By kind of text", domain_table(report)),
        detail("Tasks", task_table(report)),
    )


def _card(card: Card) -> Html:
    return page(
        f"Model card in {card.path}",
        *map(note, card.notes),
        folded("Metadata for the Hub", _facts(card.metadata)),
        tag("pre", uploads) if (uploads := "\n".join(x.upload for x in (card, *card.siblings) if x.upload)) else "",
        card._preview,
    )


def _comparison(found: Comparison) -> Html:
    from workbench.display.ranking_pages import comparison_page  # It imports matplotlib.

    return comparison_page(found)


def _family(found: Family) -> Html:
    from workbench.display.ranking_pages import family_page

    return family_page(found)


def _why(why: Why) -> Html:
    return page(why.title, tag("div", why.reason), table(*why.table))


def _price(price: Price) -> Html:
    return page("The price of the pins", tag("div", price.summary), table(*price.table, (0, 1)) if price.moves else "")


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
    "Why": _why,
    "Price": _price,
}
