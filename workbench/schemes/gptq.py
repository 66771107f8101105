"""Rounding with error feedback, after GPTQ (Frantar et al. 2022), for a batch of layers of one shape and scheme.

Departures from the paper: H weighs tokens by their gradients; scales are searched beforehand, so columns can
go in order of importance without a `g_idx`; and below 4 bits, scales are refitted to the chosen codes afterwards.
Grids that ask for it go group by group instead.
Where the outputs' matrix G is known, errors also feed from one band of rows into the next, which is a coarse form
of the two-sided rounding of YAQA (Tseng et al. 2025).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import TypeVar

import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.runtime.devices import plus_product, product
from workbench.schemes.block_grids import BlockGrid, as_half
from workbench.schemes.codebooks import CodebookGrid
from workbench.schemes.factors import (
    Curvature,
    Factor,
    RowFactor,
    bands,
    estimate_shrinkage,
    factorise,
    factorise_rows,
    rows_in,
)
from workbench.schemes.floats import Fp8Grid, Nvfp4Grid
from workbench.schemes.grids import RUN, Grid, Quantized, Scales, ZeroPointGrid, alike, joined_scales
from workbench.schemes.kernels import codeword_kernels, kernels_for
from workbench.schemes.nearest import by_group, grouped, search_scales
from workbench.schemes.scheme import Scheme, run_elements

# Refitting scales to chosen codes under H, in the numbers that the file stores.

# Runs of columns that take turns. More of them save arithmetic on a CPU, and cost launches on a GPU.
_CPU_RUNS = 4

_Nearest = Callable[[Tensor], Tensor]


class _Descent:
    """Descent on trace(E H E^T) within a run of columns. Tensors are [layers, rows, ...]."""

    def __init__(self, error: Tensor, hessian: Tensor, run: slice) -> None:
        self._run, self._error, self._hessian = run, error[..., run], hessian[:, run, run]
        self._columns, self._slope = error.shape[2], product(error, hessian[:, run].mT)
        self._moved: Tensor | None = None

    def step(self, values: Tensor, basis: Tensor, nearest: _Nearest) -> None:
        """Move `values` [groups, 1], of which each unit adds `basis` [columns] to the weights of its group.

        All groups take their own best step at once. Since H couples them, each row then goes only as far that way
        as helps. A step between stored numbers is thus kept just if it lowers the loss.
        """
        if self._moved is not None:
            self._slope.baddbmm_(self._moved, self._hessian, alpha=-1)
        size = self._columns // values.shape[2]
        own = values[:, :, self._run.start // size : self._run.stop // size]
        direction, shape = basis[..., self._run].unflatten(2, (-1, size)), (-1, size)
        blocks = _diagonal_blocks(self._hessian, size)
        curvature = (direction.transpose(1, 2) @ blocks).transpose(1, 2).mul_(direction).sum(3, True)
        slope = (self._slope.unflatten(2, shape) * direction).sum(3, True)
        change = nearest(torch.addcdiv(own, slope, curvature.clamp_(min=1e-30))) - own
        moved = (direction * change).flatten(2)
        bend = product(moved, self._hessian).mul_(moved).sum(2, True)[..., None].clamp_(min=1e-30)
        better = nearest(torch.addcmul(own, change, (slope * change).sum(2, True).div_(bend).clamp_(0, 1)))
        self._moved = (direction * (better - own)).flatten(2)
        self._error -= self._moved
        own.copy_(better)


def refit_scales(weights: Tensor, levels: Tensor, scales: Scales, grids: Sequence[Grid], hessians: Tensor) -> Scales:
    """One sweep over the scales of [layers, rows, columns], and over llama.cpp's offsets."""
    grid = grids[0]
    error = weights - scales.apply(grouped(levels, grid)).flatten(2)
    if isinstance(grid, BlockGrid) and scales.block_scale is not None:
        return _refit_super_blocks(error, levels, scales, grid, hessians)
    scale, offset, zeros = scales.scale.clone(), scales.offset, None
    if isinstance(grid, ZeroPointGrid):  # Its offset moves with its scale.
        zeros = grid.zero_points(scales)
        levels = (grouped(levels, grid) - zeros).flatten(2)

    def storable(wanted: Tensor) -> Tensor:
        parts = [own.storable(wanted[run]) for own, run in alike(grids)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    for run in _runs(error, scale.shape[2]):
        descent = _Descent(error, hessians, run)
        descent.step(scale, levels, storable)
        if isinstance(grid, BlockGrid) and offset is not None:
            offset = offset.clone()
            descent.step(offset, levels.new_ones(()).expand_as(levels), lambda wanted: wanted.half().float())
    return Scales(scale, offset if zeros is None else -zeros * scale)


def _refit_super_blocks(error: Tensor, levels: Tensor, scales: Scales, grid: BlockGrid, hessians: Tensor) -> Scales:
    """The groups' integers go first, and then the blocks' float16s."""
    unit = scales.block_scale
    assert unit is not None
    # What the term multiplies, its float16s, its integers, and the way to the nearest integers.
    terms = [(grouped(levels, grid), unit.clone(), grid.multiples(scales.scale, unit), grid.scale_multiples)]
    if scales.offset is not None and (unit := scales.block_offset) is not None:
        ones = levels.new_ones(()).expand_as(terms[0][0])
        terms.append((ones, unit.clone(), grid.multiples(scales.offset, unit), grid.offset_multiples))
    for run in _runs(error, terms[0][1].shape[2]):
        descent = _Descent(error, hessians, run)
        for basis, unit, multiples, nearest in terms:
            descent.step(multiples, (basis * grid.by_group(unit)).flatten(2), nearest)
        for basis, unit, multiples, _ in terms:
            descent.step(unit, (basis * multiples).flatten(2), as_half)
    (scale, unit), *offsets = ((multiples * grid.by_group(unit), unit) for _, unit, multiples, _ in terms)
    offset, offset_unit = offsets[0] if offsets else (None, None)
    return Scales(scale, offset, unit, offset_unit)


def _runs(error: Tensor, groups: int) -> list[slice]:
    columns = error.shape[2]
    step = columns // groups * -(-groups // (_CPU_RUNS if error.is_cpu else 1))
    return [slice(start, min(start + step, columns)) for start in range(0, columns, step)]


_PANEL = 256
_MOST_REFITTED_BITS = 3  # With more, a refit takes longer than all the rest and gains about 1%.


def gptq(weights: Tensor, grids: Sequence[Grid], factor: Factor, rows: RowFactor | None = None) -> list[Quantized]:
    """Round [layers, rows, columns]. With `rows`, each band aims to make up for the errors of those before."""
    places, all_codes, all_scales = factor.order.argsort(dim=1), [], []
    if rows is None:
        for run in weights.split(max(1, run_elements(not weights.is_cpu) // weights.shape[2]), 1):
            levels, scales = _rounded(run, grids, factor, places)
            all_codes.append(grids[0].codes(levels))
            all_scales.append(scales)
        codes, scales = torch.cat(all_codes, 1), joined_scales(all_scales, 1)
    else:
        errors = rows_in(weights, rows.order)
        for band in bands(weights.shape[1]):
            aims = plus_product(errors[:, band], rows.feedback[:, band, : band.start], errors[:, : band.start])
            levels, scales = _rounded(aims, grids, factor, places)
            errors[:, band] -= scales.apply(grouped(levels, grids[0])).flatten(2)
            all_codes.append(grids[0].codes(levels))
            all_scales.append(scales)
        back = rows.order.argsort(dim=1)
        codes, scales = rows_in(torch.cat(all_codes, 1), back), joined_scales(all_scales, 1)
        scales = scales.each(lambda part: rows_in(part, back))
    return [Quantized(grid, codes[number], scales.each(itemgetter(number))) for number, grid in enumerate(grids)]


def _rounded(weights: Tensor, grids: Sequence[Grid], factor: Factor, places: Tensor) -> tuple[Tensor, Scales]:
    """Levels and scales. `places` are those of the columns in the factor's order."""
    grid, errors = grids[0], rows_in(weights.mT, factor.order)
    if isinstance(grid, CodebookGrid):
        levels, scales = _with_codewords(
            errors, grid.tries(grouped(weights, grid), by_group(factor.pivots, grid)), grid, factor
        )
    elif grid.scales_by_group:
        levels, scales = _group_by_group(errors, grid, factor)
    else:
        scales, groups = (
            search_scales(weights, grids, factor.pivots),
            factor.order // grid.scheme.group(errors.shape[1]),
        )
        if scales.offset is not None:
            errors -= rows_in(scales.offset[..., 0].mT, groups)
        levels = _solve(errors, rows_in(scales.scale[..., 0].mT, groups), factor.feedback, grid)
    del errors
    levels = rows_in(levels, places).mT.contiguous()
    if grid.scheme.bits > _MOST_REFITTED_BITS:
        return levels, scales
    return levels, refit_scales(weights, levels, scales, grids, factor.hessian)


def _group_by_group(errors: Tensor, grid: Grid, factor: Factor) -> tuple[Tensor, Scales]:
    """A searched scale suits the very values that it was searched on, and feedback moves them. So it comes last.

    The factor must keep each group's columns together.
    """
    size, pivots = grid.scheme.group_size, factor.pivots.gather(1, factor.order)
    levels, found = torch.empty_like(errors), []
    for start in range(0, errors.shape[1], size):
        span = slice(start, start + size)
        within, pull = factor.feedback[:, span, span].contiguous(), factor.feedback[:, span, :start] @ errors[:, :start]
        # The values at which this group would best make up for all errors so far.
        aims = (errors[:, span] + torch.linalg.solve_triangular(within, pull, upper=False)).contiguous()
        importance = (pivots[:, None, span] @ within.square())[:, None]
        found.append(grid.searched(aims.mT[:, :, None], importance, kernels_for(errors.device)))
        scales = found[-1].each(lambda part: part[..., 0].mT)
        aims = aims if scales.offset is None else aims.sub_(scales.offset)
        levels[:, span] = _solve(aims, scales.scale.expand_as(aims).contiguous(), within, grid)
        errors[:, span] -= scales.apply(levels[:, span])
    turns = factor.order[:, ::size].argsort(dim=1)[:, None, :, None]
    return levels, joined_scales(found, 2).each(lambda part: part.gather(2, turns.expand_as(part)))


def _with_codewords(errors: Tensor, tries: Scales, grid: CodebookGrid, factor: Factor) -> tuple[Tensor, Scales]:
    """Each group in its turn is rounded under all of its `tries`, with feedback from run to run, and keeps the best.

    The factor must keep each group's columns together and in their own order.
    """
    size, book = grid.scheme.group_size, grid.codebook(errors.device)
    within, kernels = _diagonal_blocks(factor.feedback, size), codeword_kernels(book)
    runs, identity = _diagonal_blocks(within, RUN), torch.eye(size, device=errors.device)
    inverses = torch.linalg.solve_triangular(within, identity, upper=False)
    feedback = torch.linalg.solve_triangular(runs, within.unflatten(2, (-1, RUN)), upper=False).flatten(2, 3)
    metric = (runs.mT @ (factor.pivots.gather(1, factor.order).view(*runs.shape[:-1], 1) * runs)).flatten(2, 3)
    turns = factor.order[:, ::size] // size
    tried, levels, scales = rows_in(tries.scale[..., 0].permute(1, 3, 0, 2), turns), torch.empty_like(errors), []
    for first in range(0, errors.shape[1], _PANEL):  # One product for a panel reads the earlier errors only once.
        pulls = product(factor.feedback[:, first : first + _PANEL, :first], errors[:, :first])
        for start, pull in zip(range(first, first + _PANEL, size), pulls.split(size, 1), strict=True):
            span, turn = slice(start, start + size), start // size
            pull = torch.baddbmm(pull, factor.feedback[:, span, first:start], errors[:, first:start])
            aims = torch.baddbmm(errors[:, span], inverses[:, turn], pull)
            levels[:, span], scale = kernels.search_codewords(
                aims, tried[:, turn], feedback[:, turn], metric[:, turn], book
            )
            errors[:, span].addcmul_(levels[:, span], scale[:, None], value=-1)
            scales.append(scale)
    return levels, tries._replace(
        scale=rows_in(torch.stack(scales, 1), turns.argsort(dim=1)).mT[..., None].contiguous()
    )


def _diagonal_blocks(matrices: Tensor, size: int) -> Tensor:
    """Return [..., K, K] as [..., K / size, size, size]."""
    return matrices.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def _solve(errors: Tensor, scales: Tensor, feedback: Tensor, grid: Grid) -> Tensor:
    """Levels for [layers, K, N]. `errors` comes with the weights, and is left with their errors."""
    levels, kernels = torch.empty_like(errors), kernels_for(errors.device)
    for start in range(0, errors.shape[1], kernels.panel):
        panel = slice(start, start + kernels.panel)
        aims = plus_product(errors[:, panel], feedback[:, panel, :start], errors[:, :start]).contiguous()
        kernels.solve_panel(aims, scales, feedback, errors, levels, start, grid)
    return levels


# Putting layers of one shape into batches for gptq, so that one launch serves many experts.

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
        factors[group] = factorise(own, added, *group)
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


def _group(grid: Grid) -> tuple[int | None, bool]:
    """Return what the grid asks of a factor's order. The codebook types share one, in groups of their largest size."""
    if grid.scheme.has_codebook:
        return 32, True
    return grid.scheme.group_size if grid.scales_by_group else None, False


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
