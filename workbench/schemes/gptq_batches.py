"""Putting layers of one shape into batches for gptq, so that one launch serves many experts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.schemes.factors import Curvature, Factor, RowFactor, estimate_shrinkage, factorise, factorise_rows
from workbench.schemes.floats import Fp8Grid, Nvfp4Grid
from workbench.schemes.gptq import gptq
from workbench.schemes.grids import Grid, Quantized
from workbench.schemes.scheme import Scheme

F = TypeVar("F", Factor, RowFactor)

_WORTH_BANDS = 0.98  # Feedback across rows is slower, so it has to lower the held-out loss to this share.


def round_together(
    weights: Mapping[Layer, Tensor],
    grids: Mapping[Layer, Sequence[Grid]],
    curvature: Curvature,
    two_sided: Callable[[Layer, Scheme, int], bool],
) -> Iterator[tuple[Layer, Quantized]]:
    """The layers are of one kind. Those without a usable H, or that no held-out token reached, are left out."""
    held_out = curvature.held_out
    hessians, place = _stacked(curvature.input_hessians(layer for layer in weights if layer in held_out.inputs))
    if hessians is None:
        return
    owners = {number: layer for layer, number in place.items()}.values()
    judges, counts = [held_out.inputs[x] for x in owners], [curvature.tokens_of(x) for x in owners]
    added = estimate_shrinkage(hessians, judges, counts).added
    groups, factors = {_group(grid) for layer in place for grid in grids[layer]}, {}
    while groups:
        group = groups.pop()
        own = hessians.clone() if groups else hessians
        factors[group] = factorise(own, added, group)
    usable = torch.stack([factor.usable for factor in factors.values()]).all(0).tolist()
    place = {layer: number for layer, number in place.items() if usable[number]}

    outputs, row_place = _stacked(curvature.output_hessians(layer for layer in place if layer in held_out.outputs))
    rows, tokens = None, curvature.output_tokens
    if outputs is not None:
        judges = [held_out.outputs[layer] for layer in row_place]
        shrinkage = estimate_shrinkage(outputs, judges, [tokens] * len(judges))
        rows = factorise_rows(outputs, shrinkage.added)
        usable = (rows.usable & (shrinkage.loss < _WORTH_BANDS)).tolist()
        row_place = {layer: number for layer, number in row_place.items() if usable[number]}
    del outputs

    batches: dict[tuple[Grid, bool, int], dict[Layer, Grid]] = {}
    for layer in place:
        kinds = [_kind(grid) for grid in grids[layer]]
        for number, (kind, grid) in enumerate(zip(kinds, grids[layer], strict=True)):
            both_sides = layer in row_place and two_sided(layer, grid.scheme, tokens)
            batches.setdefault((kind, both_sides, kinds[:number].count(kind)), {})[layer] = grid
    for (_, both_sides, _), batch in batches.items():
        own_grids = list(batch.values())
        columns = _taken(factors[_group(own_grids[0])], [place[layer] for layer in batch])
        own_rows = _taken(rows, [row_place[layer] for layer in batch]) if rows and both_sides else None
        yield from zip(batch, gptq(_stack([weights[x] for x in batch]), own_grids, columns, own_rows), strict=True)


def _kind(grid: Grid) -> Grid:
    """Grids that differ in their global scale alone can share a batch."""
    return replace(grid, global_scale=1.0) if isinstance(grid, Nvfp4Grid | Fp8Grid) and grid.global_scale else grid


def _group(grid: Grid) -> int | None:
    return grid.scheme.group_size if grid.scales_by_group else None


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _stacked(matrices: Mapping[Layer, Tensor]) -> tuple[Tensor | None, dict[Layer, int]]:
    """Each distinct matrix once, and where each layer's is."""
    distinct = {id(matrix): matrix for matrix in matrices.values()}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    places = {layer: numbers[id(matrix)] for layer, matrix in matrices.items()}
    return _stack(list(distinct.values())) if distinct else None, places


def _taken(factor: F, numbers: list[int]) -> F:
    if numbers == list(range(len(factor.order))):
        return factor
    return type(factor)(*(_stack([part[number] for number in numbers]) for part in factor))
