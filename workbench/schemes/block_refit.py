"""Refitting the scales of llama.cpp's blocks to chosen codes, in the numbers that the file stores."""

from collections.abc import Callable

import torch
from torch import Tensor

from workbench.schemes.block_grids import BlockGrid, as_half
from workbench.schemes.grids import Scales


class _Descent:
    """Coordinate descent on trace(E H E^T) within one block of columns. No step raises it."""

    def __init__(self, error: Tensor, hessian: Tensor, block: slice) -> None:
        self._error, self._hessian = error[:, block], hessian[block, block]
        self._slope = error @ hessian[block].T

    def step(
        self, value: Tensor, direction: Tensor, nearest: Callable[[Tensor], Tensor], span: slice = slice(None)
    ) -> None:
        """Move `value` [rows, 1], of which each unit adds `direction` to the weights in `span`."""
        bent = direction @ self._hessian[span]
        curvature = (bent[:, span] * direction).sum(1, True).clamp_(min=1e-30)
        better = nearest(value + (self._slope[:, span] * direction).sum(1, True) / curvature)
        change = better - value
        self._slope.addcmul_(bent, change, value=-1)
        self._error[:, span].addcmul_(direction, change, value=-1)
        value.copy_(better)


def refit_blocks(weight: Tensor, levels: Tensor, scales: Scales, grid: BlockGrid, hessian: Tensor) -> Scales:
    """One sweep over the scales and offsets. In a super-block, its groups' integers go first and then its float16s."""
    size, ones = grid.block.weights, torch.ones_like(levels)
    error = weight - scales.apply(levels.unflatten(1, (scales.scale.shape[1], -1))).flatten(1)
    blocks = [slice(start, start + size) for start in range(0, weight.shape[1], size)]
    if scales.block_scale is None:
        scale, offset = scales.scale.clone(), None if scales.offset is None else scales.offset.clone()
        for index, block in enumerate(blocks):
            descent = _Descent(error, hessian, block)
            descent.step(scale[:, index], levels[:, block], as_half)
            if offset is not None:
                descent.step(offset[:, index], ones[:, block], lambda wanted: wanted.half().float())
        return Scales(scale, offset)

    # What the term multiplies, its float16s, its integers, and the way to the nearest integers.
    terms = [
        (levels, scales.block_scale.clone(), grid.multiples(scales.scale, scales.block_scale), grid.scale_multiples)
    ]
    if scales.offset is not None and (unit := scales.block_offset) is not None:
        terms.append((ones, unit.clone(), grid.multiples(scales.offset, unit), grid.offset_multiples))
    count, group = grid.block.groups, grid.scheme.group_size
    for index, block in enumerate(blocks):
        descent = _Descent(error, hessian, block)
        for number in range(count):
            span = slice(number * group, (number + 1) * group)
            for basis, unit, multiples, nearest in terms:
                direction = basis[:, block][:, span] * unit[:, index]
                descent.step(multiples[:, index * count + number], direction, nearest, span)
        for basis, unit, multiples, _ in terms:
            direction = basis[:, block].unflatten(1, (count, group)) * multiples[:, index * count :][:, :count]
            descent.step(unit[:, index], direction.flatten(1), as_half)
    (scale, unit), *offsets = ((multiples * grid.by_group(unit), unit) for _, unit, multiples, _ in terms)
    offset, offset_unit = offsets[0] if offsets else (None, None)
    return Scales(scale, offset, unit, offset_unit)
