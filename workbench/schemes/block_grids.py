"""The grids of llama.cpp's block types.

In a super-block, the scale of each group is a small integer times the block's one float16, and so is its offset.
Scales are therefore searched in float32, then put on those integers, and only then are codes chosen.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from workbench.runtime.devices import constant
from workbench.schemes.grids import (
    Grid,
    Kernels,
    Scales,
    away_from_zero,
    extremes,
    joined_scales,
    signed_peak,
)
from workbench.schemes.scheme import NON_LINEAR_LEVELS, TYPES, BlockType

_SMALLEST_HALF = 2.0**-24
_PHASED_TRIES = 24


def as_half(scale: Tensor) -> Tensor:
    return away_from_zero(scale, _SMALLEST_HALF).half().float()


@dataclass(frozen=True)
class BlockGrid(Grid):
    """Evenly spaced levels: around zero, or from zero up under an offset."""

    @property
    def block(self) -> BlockType:
        return TYPES[self.scheme.data_type]

    @property
    def first_code(self) -> int:
        """The level of code 0."""
        return -(1 << self.scheme.bits - 1) if self.scheme.sym else 0

    @property
    def ends(self) -> tuple[int, int]:
        """llama.cpp never writes -128 in Q8_0, and its kernels may negate a code."""
        return max(self.first_code, -127), self.first_code + (1 << self.scheme.bits) - 1

    @property
    def integers(self) -> tuple[int, int] | None:
        return self.ends

    @property
    def scales_by_group(self) -> bool:
        """A super-block's float16 depends on all of its groups, and 8 bits leave no scale to search."""
        return not self.block.scale_bits and self.scheme.bits < 8

    def round(self, values: Tensor) -> Tensor:
        return values.round_().clamp_(*self.ends)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.sub_(self.first_code).short().to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return codes.float().add_(self.first_code)

    def storable(self, scale: Tensor) -> Tensor:
        """Return the nearest storable value of a block's own scale."""
        return as_half(scale)

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        return self._stored(self._exact(low, high))

    def searched(self, groups: Tensor, importance: Tensor, kernels: Kernels) -> Scales:
        if self.scheme.bits == 8:
            return self.fit(*extremes(groups))
        found = self._least_squares(groups, self._tries(groups, importance), importance, kernels)
        stored = self._stored(self._least_squares(groups, _stacked([found]), importance, kernels))
        if stored.block_scale is None:
            return stored
        best = self.best_of(groups, _stacked(self._neighbours(stored)), importance, kernels)
        return stored._replace(scale=best.scale, offset=best.offset)

    def rescaled(self, scales: Scales, factors: Tensor) -> Scales:
        scale, offset, unit, offset_unit = scales
        if unit is None:
            return Scales(as_half(scale * factors), None if offset is None else (offset * factors).half().float())
        scale = self.multiples(scale, unit) * self.by_group(unit := as_half(unit * factors))
        if offset is not None and offset_unit is not None:
            offset = self.multiples(offset, offset_unit) * self.by_group(offset_unit := as_half(offset_unit * factors))
        return Scales(scale, offset, unit, offset_unit)

    def multiples(self, values: Tensor, unit: Tensor) -> Tensor:
        """The integers that give each group's scale or offset from its block's `unit`."""
        return (values / self.by_group(unit)).round_()

    def by_group(self, unit: Tensor) -> Tensor:
        return unit.repeat_interleave(self.block.groups, -2)

    def scale_multiples(self, wanted: Tensor) -> Tensor:
        """The nearest that a super-block holds. A scale of zero would leave no way to choose codes."""
        return away_from_zero(wanted.clamp(*self.block.multiples), 1).round_()

    def offset_multiples(self, wanted: Tensor) -> Tensor:
        return wanted.clamp(*self.block.multiples).round_()

    def _tries(self, groups: Tensor, importance: Tensor) -> Scales:
        """Return the scales to try along a new first axis, with rtn's first."""
        ratios, (low, high) = self.tried_ratios(groups.device), extremes(groups)
        if self.scheme.sym:
            return self._exact(low * ratios, high * ratios)
        if not self.block.scale_bits:
            return self._phased_tries(groups, importance, self._exact(low, high))
        # The tries take turns in clipping the top, both ends and the bottom.
        cuts, shares = (
            (high - low) * (1 - ratios),
            torch.arange(len(ratios), device=groups.device).view_as(ratios) % 3 / 2,
        )
        return self._exact(low + shares * cuts, high - (1 - shares) * cuts)

    def _phased_tries(self, groups: Tensor, importance: Tensor, plain: Scales) -> Scales:
        """Return, for each scale, the offset that puts the levels most in phase with the weights.

        This pays only where scale and offset are stored finely, so not in a super-block.
        """
        assert plain.offset is not None
        top, tries = self.ends[1], [_stacked([plain])]
        ratios = torch.linspace(1 - 3 / top, 1 + 2.5 / top, _PHASED_TRIES, device=groups.device).view(-1, 1, 1, 1, 1)
        for scale in (plain.scale * ratios).split(_tries_at_once(groups)):
            centred, turn = plain.offset + (plain.scale - scale) * top / 2, 2 * math.pi / scale
            angles = (groups - centred).mul_(turn)
            phase = torch.atan2(
                angles.sin().mul_(importance).sum(-1, True), angles.cos_().mul_(importance).sum(-1, True)
            )
            tries.append(Scales(scale, centred + phase / turn))
        return joined_scales(tries)

    def _exact(self, low: Tensor, high: Tensor) -> Scales:
        lowest, highest = self.ends
        if self.scheme.sym:
            return Scales(away_from_zero(signed_peak(low, high) / lowest, 1e-12))
        low = low.clamp(max=0) if self.block.scale_bits else low  # A super-block's offsets all have one sign.
        return Scales(((high - low) / highest).clamp_(min=1e-12), low)

    def _stored(self, exact: Scales) -> Scales:
        if not self.block.scale_bits:
            return Scales(as_half(exact.scale), None if exact.offset is None else exact.offset.half().float())
        least, most = self.block.multiples
        blocks = exact.scale.unflatten(-2, (-1, self.block.groups))
        unit = as_half(signed_peak(blocks.amin(-2), blocks.amax(-2)) / (least or most))
        step = self.by_group(unit)
        scale = self.scale_multiples(exact.scale / step) * step
        if exact.offset is None:
            return Scales(scale, None, unit)
        offset_unit = -as_half(exact.offset.unflatten(-2, (-1, self.block.groups)).amin(-2).abs() / most)
        step = self.by_group(offset_unit)
        return Scales(scale, self.offset_multiples(exact.offset / step) * step, unit, offset_unit)

    def _neighbours(self, stored: Scales) -> Iterable[Scales]:
        """The nearest integers are often not the best, once the codes are chosen anew."""
        assert stored.block_scale is not None
        steps, step = (0, -1, 1), self.by_group(stored.block_scale)
        scales = [self.scale_multiples(stored.scale / step + change) * step for change in steps]
        if stored.offset is None or stored.block_offset is None:
            return map(Scales, scales)
        step = self.by_group(stored.block_offset)
        offsets = [self.offset_multiples(stored.offset / step + change) * step for change in steps]
        return itertools.starmap(Scales, itertools.product(scales, offsets))

    def _least_squares(self, groups: Tensor, tries: Scales, importance: Tensor, kernels: Kernels) -> Scales:
        """Fit the scales to the codes of each try, and take the best fit. If none has any, the first try stays."""
        product, square, level = kernels.try_scales(groups, tries, importance, self, fitting=True)
        if tries.offset is None:
            fits = Scales(product / square)
            gains = fits.scale * product
        else:
            total, value = importance.sum(-1, True), (groups * importance).sum(-1, True)
            spread = total * square - level.square()
            # Where the codes are all but alike, scale and offset cannot be told apart.
            offset = torch.where(spread > 1e-4 * total * square, (square * value - level * product) / spread, torch.nan)
            offset = offset.clamp_(max=0) if self.block.scale_bits else offset
            fits = Scales((product - offset * level) / square, offset)
            gains = (fits.scale * product + offset * value).masked_fill_(fits.scale <= 0, 0)
        gain, best = gains.nan_to_num_(0, 0, 0).max(0, keepdim=True)
        return joined_scales([fits, tries.each(lambda part: part[:1])]).picked(best.masked_fill_(gain <= 0, len(gains)))


@dataclass(frozen=True)
class NonLinearGrid(BlockGrid):
    @property
    def ends(self) -> tuple[int, int]:
        return NON_LINEAR_LEVELS[0], NON_LINEAR_LEVELS[-1]

    @property
    def integers(self) -> None:
        return None

    @property
    def ordered_levels(self) -> tuple[float, ...]:
        return tuple(NON_LINEAR_LEVELS)

    def clip_ratios(self) -> tuple[float, float]:
        return 0.85, 1.2

    def _tries(self, groups: Tensor, importance: Tensor) -> Scales:
        """The levels are not symmetric, so every other try puts the largest weight at the upper end."""
        tries = super()._tries(groups, importance)
        tries.scale[1::2] *= self.ends[0] / self.ends[1]
        return tries

    def round(self, values: Tensor) -> Tensor:
        return _looked_up(_tables(values.device)[0], values)

    def codes(self, levels: Tensor) -> Tensor:
        return _looked_up(_tables(levels.device)[1], levels)

    def levels(self, codes: Tensor) -> Tensor:
        return constant(self.ordered_levels, codes.device)[codes.int()]


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The nearest level and its code for each half unit from -128 up. Levels are integers, so none ends inside one."""
    levels = torch.tensor(NON_LINEAR_LEVELS, dtype=torch.float32, device=device)
    codes = (torch.arange(-127.75, 128, 0.5, device=device)[:, None] - levels).abs().argmin(1)
    return levels[codes], codes.to(torch.uint8)


def _looked_up(table: Tensor, values: Tensor) -> Tensor:
    places = values.add_(128).mul_(2).clamp_(0, len(table) - 1).nan_to_num_().int()
    return table.index_select(0, places.flatten()).view(values.shape)


def _tries_at_once(groups: Tensor) -> int:
    """Return how many tries to take at once: on a CPU, as many as stay in cache."""
    return max(1, (2**18 if groups.is_cpu else 2**26) // groups.numel())


def _stacked(tries: Iterable[Scales]) -> Scales:
    scales, offsets, *_ = zip(*tries, strict=True)
    return Scales(torch.stack(scales), None if offsets[0] is None else torch.stack(offsets))
