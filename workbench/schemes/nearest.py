"""Roundings that treat each weight alone: `rtn`, and `weighted` with its search for scales."""

from collections.abc import Sequence

from torch import Tensor

from workbench.schemes.grids import Grid, Quantized, Scales, alike, extremes, joined_scales
from workbench.schemes.kernels import kernels_for


def grouped(weight: Tensor, grid: Grid) -> Tensor:
    return weight.unflatten(-1, (-1, grid.scheme.group(weight.shape[-1])))


def rtn(weight: Tensor, grid: Grid) -> Quantized:
    """Round to nearest, with scales set by each group's extremes."""
    scales = grid.fit(*extremes(groups := grouped(weight, grid)))
    return Quantized(grid, grid.codes(grid.round(scales.remove(groups))).flatten(-2), scales)


def rtn_error(weight: Tensor, grid: Grid) -> Tensor:
    """`rtn(weight).values() - weight`, without making codes."""
    groups = grouped(weight, grid)
    scales = grid.fit(*extremes(groups))
    return scales.apply(grid.round(scales.remove(groups))).sub_(groups).flatten(-2)


def weighted(weight: Tensor, grid: Grid, importance: Tensor) -> Quantized:
    """Round to nearest under the scales that `search_scales` finds."""
    scales = search_scales(weight[None], [grid], importance[None]).each(lambda part: part[0])
    levels = grid.nearest(scales.remove(grouped(weight, grid))[None], by_group(importance[None], grid))[0]
    return Quantized(grid, grid.codes(levels).flatten(-2), scales)


def by_group(importance: Tensor, grid: Grid) -> Tensor:
    """Return [layers, columns] as [layers, 1, groups, size], between 0 and 1 and nowhere zero."""
    return grouped((importance / importance.amax(1, True).clamp_(min=1e-30)).add_(1e-8)[:, None], grid)


def search_scales(weights: Tensor, grids: Sequence[Grid], importance: Tensor) -> Scales:
    """Return, for each group of [layers, rows, columns], the tried scale with the least squared error under
    `importance`.

    That is [layers, columns]. The first try is rtn's own scale, so the result is never worse by that measure.
    """
    kernels = kernels_for(weights.device)
    chunk = kernels.cpu_chunk if weights.is_cpu else 2**26
    rows, layers = max(1, chunk // weights.shape[2]), max(1, chunk // weights[0].numel())
    importance, found = by_group(importance, grids[0]), []
    for grid, run in alike(grids):
        for own, weighing in zip(weights[run].split(layers), importance[run].split(layers), strict=True):
            runs = [grid.searched(grouped(x, grid), weighing, kernels) for x in own.split(rows, 1)]
            found.append(joined_scales(runs, 1))
    return joined_scales(found)
