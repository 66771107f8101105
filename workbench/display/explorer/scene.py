"""What board.js draws, as JSON. All figures and sentences are made here, and the script only places them."""

from typing import Any

import numpy as np

from workbench.checkpoint.layout import Layer
from workbench.display.explorer import reasons
from workbench.display.explorer.solution import ExplorerSolution, Problem
from workbench.display.figures import Cell, Point, chosen_point, visible
from workbench.display.style import HEAT, counted, heat_colours, heat_range, ink_on, size_unit, width_colour, with_error
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.explanation import Explanation
from workbench.util.console import nats, size_text

_MOVES_SHOWN = 60


def catalogue(problem: Problem) -> dict[str, Any]:
    """The part that the slider, and a pin at a width of the menu, leave alone."""
    allocator, space, grid = problem.allocator, problem.space, problem.grid
    sensitivity, shares = allocator.sensitivity, allocator.sensitivity.statistics.fold_shares
    offers = [
        {a.space.decisions[i].schemes[o]: int(a.space.decisions[i].sizes[o]) for a, i, o in problem.offers(number)}
        for number in range(len(space.decisions))
    ]
    schemes = sorted({scheme for offered in offers for scheme in offered})
    folds = {scheme: grid.fold_kl(sensitivity, scheme, allocator.rounding) for scheme in schemes}
    kl = {scheme: (table @ shares).tolist() for scheme, table in folds.items()}
    errors = {scheme: sensitivity.standard_error(table).tolist() for scheme, table in folds.items()}
    heat = grid.kl(sensitivity, sensitivity.headline_scheme, allocator.rounding)

    cells = []
    for i, (cell, fill) in enumerate(zip(grid.cells, heat_colours(heat), strict=True)):
        number = problem.owners[cell.layers[0].name]
        members, options = space.decisions[number].layers, []
        for scheme, whole in offers[number].items():
            size = whole if len(members) == len(cell.layers) else space.sizer.bytes(cell.layers, scheme)
            options.append((schemes.index(scheme), size_text(size), with_error(kl[scheme][i], errors[scheme][i])))
        place = {"row": cell.row, "block": cell.block, "decision": number, "experts": cell.experts}
        about = {"name": cell.name, "layer": cell.layers[0].name, "shape": _shape(cell, members)}
        cells.append(place | about | {"heat": (fill, ink_on(fill)), "options": options})

    low, high = heat_range(heat)
    scale_label = f"{allocator.metric.label} at {sensitivity.headline_scheme.label}, {allocator.metric.unit}:"
    unit, factor = size_unit(problem.reach[1])
    return {
        "figure": allocator.metric.axis,
        "title": f"Size against {'KL' if allocator.metric.in_nats else allocator.metric.label}",
        "roles": grid.roles,
        "blocks": grid.blocks,
        "cells": cells,
        "schemes": [_scheme(scheme) for scheme in schemes],
        "heat": {"colours": HEAT, "low": nats(low), "high": nats(high), "label": scale_label},
        "unit": {"name": unit, "bytes": factor},
        "uniform": [point._asdict() for point in problem.uniform],
    }


def scene(
    solution: ExplorerSolution, schemes: list[dict[str, Any]], selected: str | None, measured: list[Point]
) -> dict[str, Any]:
    """`schemes` are the catalogue's, and `selected` is a layer's name."""
    problem, price = solution.problem, reasons.price(solution)
    numbers = {scheme["label"]: i for i, scheme in enumerate(schemes)}
    labels = {scheme: numbers[scheme.label] for scheme in {solution.scheme(i) for i in range(len(solution.choice))}}
    moved = {move.module: int(np.sign(move.bytes)) for move in price.moves if not move.pinned}
    current = chosen_point(problem.allocator, solution.choice)
    header, rows, _ = price.table
    shown = rows[:_MOVES_SHOWN]
    pins = {"summary": price.summary, "header": header, "rows": shown, "more": len(rows) - len(shown)}
    return {
        "chosen": [labels[solution.scheme(i)] for i in range(len(solution.choice))],
        "pinned": [decision.pinned for decision in problem.space.decisions],
        "moved": [moved.get(decision.name, 0) for decision in problem.space.decisions],
        "changed": [decision.name in solution.changed for decision in problem.space.decisions],
        "current": current._asdict(),
        "curve": [(p.bytes, p.kl) for p in visible(problem.curve, [current, *problem.uniform])],
        "measured": [point._asdict() for point in measured if point.kl > 0 and np.isfinite(point.high)],
        "price": pins if problem.space.constraints.pins else None,
        "why": _why(solution, problem.space.layout.by_name[selected])
        if selected and selected in problem.owners
        else None,
    }


def _scheme(scheme: Scheme) -> dict[str, Any]:
    fill = width_colour(scheme.bits)
    return {"label": scheme.label, "bits": scheme.bits, "colours": (fill, ink_on(fill))}


def _shape(cell: Cell, members: list[Layer]) -> str:
    first = cell.layers[0]
    if cell.experts:
        shapes = dict.fromkeys(f"{layer.rows} × {layer.columns}" for layer in cell.layers)  # noqa: RUF001
        return f"{counted(cell.experts, 'expert')}, {len(cell.layers):,} layers of {' and '.join(shapes)}"
    partners = ", ".join(layer.role for layer in members if layer not in cell.layers)
    return f"{first.rows} × {first.columns}" + (f", fused with {partners}" if partners else "")  # noqa: RUF001


def _why(solution: ExplorerSolution, layer: Layer) -> dict[str, Any]:
    number = solution.problem.owners[layer.name]
    found, decision = reasons.why(solution, number), solution.space.decisions[number]
    header, rows, _ = found.table
    return {
        "decision": number,
        "layer": layer.name,
        "explained": _most_fragile(solution, decision.layers if layer.container else [layer]),
        "title": found.title,
        "reason": found.reason,
        "header": header,
        "rows": rows,
        "chosen": [option.scheme for option in found.options].index(found.scheme),
        "widths": sorted({option.scheme.bits for option in found.options}),
        "types": [
            own.scheme.data_type for own in found.options if own.scheme.data_type in solution.space.target.rules.types
        ],
        "pin": decision.pin,
        "experts": _experts(solution, decision.layers) if layer.container else None,
    }


def _most_fragile(solution: ExplorerSolution, layers: list[Layer]) -> str | None:
    sensitivity = solution.sensitivity
    scores = np.nan_to_num(sensitivity.kl(sensitivity.headline_scheme))
    names = (layer.name for layer in layers if layer.name in sensitivity.index and sensitivity.text)
    return max(names, key=lambda name: scores[sensitivity.index[name]], default=None)


def explanation(found: Explanation) -> dict[str, Any]:
    tables = [
        {"title": title, "header": header, "rows": [list(map(str, row)) for row in rows], "words": len(words)}
        for title, (header, rows, words) in found.tables().items()
        if rows
    ]
    return {"layer": found.layer, "summary": found.summary, "tables": tables, "notes": found.notes}


def _experts(solution: ExplorerSolution, layers: list[Layer]) -> dict[str, Any]:
    """A folded cell, opened: each expert's KL by projection, and the tokens that reached it."""
    allocator = solution.allocator
    sensitivity, scheme = allocator.sensitivity, allocator.sensitivity.headline_scheme
    layers = [layer for layer in layers if layer.name in sensitivity.index]
    folds = sensitivity.fold_kl(scheme, allocator.rounding)[[sensitivity.index[layer.name] for layer in layers]]
    kl, errors = folds @ sensitivity.statistics.fold_shares, sensitivity.standard_error(folds)
    roles, coverage = list(dict.fromkeys(layer.role for layer in layers)), sensitivity.statistics.coverage
    tokens = {layer.expert or 0: coverage[layer.name] for layer in layers}
    columns, unit = {expert: column for column, expert in enumerate(tokens)}, allocator.metric.unit
    cells = [
        (roles.index(layer.role), columns[layer.expert or 0], fill, layer.name, f"{with_error(value, error)} {unit}")
        for layer, fill, value, error in zip(layers, heat_colours(kl), kl, errors, strict=True)
    ]
    counts = list(tokens.values())
    caption = f"Each expert's {allocator.metric.label} at {scheme.label}, from {nats(kl.min())} (pale) to "
    caption += f"{nats(kl.max())} {unit} (dark). Bars: calibration tokens, from {min(counts):,} to {max(counts):,}."
    if any(counts) and (unreached := counts.count(0)):
        caption += f" Scores are estimates for the {counted(unreached, 'expert')} that no token reached."
    names = [role.removeprefix("expert_") for role in roles]
    title = f"Inside {layers[0].container}"
    return {"title": title, "roles": names, "cells": cells, "ids": list(tokens), "tokens": counts, "caption": caption}
