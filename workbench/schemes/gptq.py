"""Rounding with error feedback, after GPTQ (Frantar et al. 2022), for a batch of layers of one shape and scheme.

Departures from the paper: H weighs tokens by their gradients; scales are searched beforehand, so columns can
go in order of importance without a `g_idx`; and below 4 bits, scales are refitted to the chosen codes afterwards.
Grids that ask for it go group by group instead.
Where the outputs' matrix G is known, errors also feed from one band of rows into the next, which is a coarse form
of the two-sided rounding of YAQA (Tseng et al. 2025).
"""

from collections.abc import Sequence
from operator import itemgetter

import torch
from torch import Tensor

from workbench.runtime.products import plus_product
from workbench.schemes.factors import Factor, RowFactor, bands, rows_in
from workbench.schemes.grids import Grid, Quantized, Scales, joined_scales
from workbench.schemes.kernels import kernels_for
from workbench.schemes.nearest import grouped, search_scales
from workbench.schemes.refit import refit_scales
from workbench.schemes.scheme import run_elements

_MOST_REFITTED_BITS = 3  # With more, a refit takes longer than all the rest and gains about 1%.


def gptq(weights: Tensor, grids: Sequence[Grid], factor: Factor, rows: RowFactor | None = None) -> list[Quantized]:
    """For [layers, rows, columns]. With `rows`, each band aims to make up for the errors of those before."""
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
    if grid.scales_by_group:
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


def _solve(errors: Tensor, scales: Tensor, feedback: Tensor, grid: Grid) -> Tensor:
    """Levels for [layers, K, N]. `errors` comes with the weights, and is left with their errors."""
    levels, kernels = torch.empty_like(errors), kernels_for(errors.device)
    for start in range(0, errors.shape[1], kernels.panel):
        panel = slice(start, start + kernels.panel)
        aims = plus_product(errors[:, panel], feedback[:, panel, :start], errors[:, :start]).contiguous()
        kernels.solve_panel(aims, scales, feedback, errors, levels, start, grid)
    return levels
