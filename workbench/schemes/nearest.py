"""Roundings that treat each weight alone: `rtn`, and `weighted` with its search for scales."""

from torch import Tensor

from workbench.schemes.grids import Grid, Quantized, Scales, extremes, joined_scales


def grouped(weight: Tensor, grid: Grid) -> Tensor:
    return weight.unflatten(-1, (-1, grid.scheme.group(weight.shape[-1])))


def round_with(weight: Tensor, grid: Grid, scales: Scales) -> Quantized:
    return Quantized(grid, grid.codes(grid.round(scales.remove(grouped(weight, grid)))).flatten(-2), scales)


def rtn(weight: Tensor, grid: Grid) -> Quantized:
    """Round to nearest, with scales set by each group's extremes."""
    return round_with(weight, grid, grid.fit(*extremes(grouped(weight, grid))))


def rtn_error(weight: Tensor, grid: Grid) -> Tensor:
    """`rtn(weight).values() - weight`, without making codes."""
    groups = grouped(weight, grid)
    scales = grid.fit(*extremes(groups))
    return scales.apply(grid.round(scales.remove(groups))).sub_(groups).flatten(-2)


def weighted(weight: Tensor, grid: Grid, importance: Tensor) -> Quantized:
    """Round to nearest under the scales that `search_scales` finds."""
    return round_with(weight, grid, search_scales(weight, grid, importance))


def search_scales(weight: Tensor, grid: Grid, importance: Tensor) -> Scales:
    """For each group, the tried scale with the least squared error weighted by `importance` [columns].

    The first try is rtn's own scale, so the result is never worse by that measure.
    """
    # On a CPU, a chunk that stays in cache through all the tries is several times faster.
    rows = max(1, (2**18 if weight.is_cpu else 2**26) // weight.shape[-1])
    importance = grouped(importance / importance.amax().clamp(min=1e-30) + 1e-8, grid)
    return joined_scales([grid.searched(grouped(chunk, grid), importance) for chunk in weight.split(rows)])
