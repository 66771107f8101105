"""Refitting scales to chosen codes under H, in the numbers that the file stores."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workbench.runtime.products import product
from workbench.schemes.block_grids import BlockGrid, as_half
from workbench.schemes.grids import Grid, Scales, ZeroPointGrid, alike
from workbench.schemes.nearest import grouped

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
        blocks = self._hessian.unflatten(2, shape).unflatten(1, shape).diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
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
