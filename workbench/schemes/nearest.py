"""Roundings that treat each weight alone: `rtn`, and `weighted` with its search for scales."""

import torch
from torch import Tensor

from workbench.schemes.grids import Grid, Quantized, Scales

SCALE_TRIES = 20


def grouped(weight: Tensor, grid: Grid) -> Tensor:
    return weight.unflatten(-1, (-1, grid.scheme.group(weight.shape[-1])))


def extremes(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)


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
    found = [_search_chunk(grouped(chunk, grid), grid, importance) for chunk in weight.split(rows)]
    offsets = [scales.offset for scales in found if scales.offset is not None]
    return Scales(torch.cat([scales.scale for scales in found]), torch.cat(offsets) if offsets else None)


def _clip_ratios(grid: Grid) -> list[float]:
    """Factors on a group's range. Coarse grids gain from clipping; fine ones only from a lucky fit."""
    if grid.scheme.bits >= 8:
        return [1.0]
    smallest, largest = grid.clip_ratios()
    return [1.0] + [smallest + (largest - smallest) * i / (SCALE_TRIES - 2) for i in range(SCALE_TRIES - 1)]


def _search_chunk(groups: Tensor, grid: Grid, importance: Tensor) -> Scales:
    low, high = extremes(groups)
    clip_ratios = torch.tensor(_clip_ratios(grid), device=groups.device).view(-1, 1, 1, 1)
    tries = grid.fit(low * clip_ratios, high * clip_ratios)
    errors = []
    for i, scale in enumerate(tries.scale):
        exact = Scales(scale, None if tries.offset is None else tries.offset[i]).remove(groups)
        miss = grid.round(exact.clone()).sub_(exact)
        errors.append(miss.mul_(miss).mul_(importance).sum(-1, keepdim=True) * scale.square())
    best = torch.stack(errors).nan_to_num_(torch.inf).min(0, keepdim=True).indices
    return Scales(tries.scale.gather(0, best)[0], None if tries.offset is None else tries.offset.gather(0, best)[0])
