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
    Quantized,
    Scales,
    away_from_zero,
    extremes,
    joined_scales,
    signed_peak,
)
from workbench.schemes.scheme import NON_LINEAR_LEVELS, TYPES, BlockType, Scheme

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

    def packed(self, quantized: Quantized) -> Tensor:
        return _packed(self, quantized)

    def unpacked(self, stored: Tensor) -> Tensor:
        return _unpacked(self, stored)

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


def block_grid(scheme: Scheme) -> BlockGrid:
    if scheme.has_codebook:
        from workbench.schemes.codebooks import CodebookGrid

        return CodebookGrid(scheme)
    return NonLinearGrid(scheme) if scheme.data_type.startswith("iq4") else BlockGrid(scheme)


# Codes and scales as the bytes of llama.cpp's blocks. The `gguf` package decodes them.


def pack_blocks(quantized: Quantized) -> Tensor:
    """uint8 [rows, bytes]"""
    assert isinstance(quantized.grid, BlockGrid)
    return quantized.grid.packed(quantized)


def _packed(grid: BlockGrid, quantized: Quantized) -> Tensor:
    scale, offset, unit, offset_unit = quantized.scales
    name, codes = grid.scheme.data_type, quantized.codes.reshape(-1, grid.block.weights)

    def integers(values: Tensor, of: Tensor, shift: int = 0) -> Tensor:
        return grid.multiples(values, of).add_(shift).short().to(torch.uint8).view(len(codes), -1)

    if unit is None:
        fields = [half_bytes(scale), *([] if offset is None else [half_bytes(offset)])]
        if grid.scheme.bits == 5:
            fields.append(spread(codes >> 4, 1, 1))
        fields.append(codes ^ 0x80 if name == "q8_0" else spread(codes, 4, 16))
    elif offset is not None and offset_unit is not None:
        scales, offsets, halves = (
            integers(scale, unit),
            integers(offset, offset_unit),
            [half_bytes(unit), half_bytes(-offset_unit)],
        )
        if name == "q2_k":
            fields = [scales | offsets << 4, spread(codes, 2, 32), *halves]
        else:
            high = [spread(codes >> 4, 1, 32)] if name == "q5_k" else []
            fields = [*halves, *_six_bit_pairs(scales, offsets), *high, spread(codes, 4, 32)]
    elif name == "q6_k":
        fields = [spread(codes, 4, 64), spread(codes >> 4, 2, 32), integers(scale, unit), half_bytes(unit)]
    elif name == "q3_k":
        scales = integers(scale, unit, 32)
        fields = [spread(codes >> 2, 1, 32), spread(codes, 2, 32)]
        fields += [spread(scales, 4, 8), spread(scales >> 4, 2, 4), half_bytes(unit)]
    else:
        scales = integers(scale, unit, 32)
        fields = [half_bytes(unit), spread(scales >> 4, 2, 1), spread(scales, 4, 1), spread(codes, 4, 16)]
    return torch.cat(fields, 1).view(len(quantized.codes), -1)


def half_bytes(values: Tensor) -> Tensor:
    return values.half().reshape(-1, 1).view(torch.uint8)


def spread(values: Tensor, bits: int, run: int) -> Tensor:
    """The low `bits` of each value. `run` values fill the lowest bits of as many bytes, the next `run` those above."""
    layers = (values & (1 << bits) - 1).unflatten(1, (-1, 8 // bits, run)).unbind(2)
    packed = layers[0].clone(memory_format=torch.contiguous_format)
    for number, layer in enumerate(layers[1:], 1):
        packed |= layer << number * bits
    return packed.flatten(1)


def _six_bit_pairs(scales: Tensor, offsets: Tensor) -> list[Tensor]:
    """Eight of each in 12 bytes. The last four lend their top two bits to the bytes of the first four."""
    lent = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, offsets)]
    return [*lent, scales[:, 4:] & 15 | offsets[:, 4:] << 4]


def unpack_blocks(stored: Tensor, scheme: Scheme) -> Tensor:
    """Return the float32 weights of what `pack_blocks` gives, for a GPU, on which the `gguf` package cannot decode."""
    return block_grid(scheme).unpacked(stored)


def _unpacked(grid: BlockGrid, stored: Tensor) -> Tensor:
    scheme, name = grid.scheme, grid.scheme.data_type
    sizes = _FIELD_BYTES[name]
    fields = dict(zip(sizes, stored.reshape(-1, sum(sizes.values())).split(list(sizes.values()), 1), strict=True))
    scale = fields["unit"].contiguous().view(torch.float16).float()
    offset = fields["offset"].contiguous().view(torch.float16).float() if "offset" in fields else None
    low, high, scales = fields["low"], fields.get("high"), fields.get("scales")
    if name == "q8_0":
        codes = low ^ 0x80
    else:
        bits = 2 if scheme.bits < 4 else 4
        codes = gathered(low, bits, {"q6_k": 64}.get(name, 32 if name.endswith("_k") else 16))
        if high is not None:
            codes |= gathered(high, scheme.bits - bits, 32 if name.endswith("_k") else 1) << bits
    if scales is not None and offset is not None:
        if name == "q2_k":
            multiples, offsets = scales & 15, scales >> 4
        else:
            first, second, last = scales.split(4, 1)
            multiples = torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
            offsets = torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
        scale, offset = scale * multiples, -offset * offsets
    elif scales is not None and name == "q6_k":
        scale = scale * scales.view(torch.int8)
    elif scales is not None:
        runs = (8, 4) if name == "q3_k" else (1, 1)
        scale = scale * ((gathered(scales, 4, runs[0]) | gathered(fields["tops"], 2, runs[1]) << 4).float() - 32)
    values = grid.levels(codes).unflatten(1, (scale.shape[1], -1)) * scale[..., None]
    return (values if offset is None else values.add_(offset[..., None])).view(len(stored), -1)


_FIELD_BYTES = {
    "q8_0": {"unit": 2, "low": 32},
    "q4_0": {"unit": 2, "low": 16},
    "iq4_nl": {"unit": 2, "low": 16},
    "q4_1": {"unit": 2, "offset": 2, "low": 16},
    "q5_0": {"unit": 2, "high": 4, "low": 16},
    "q5_1": {"unit": 2, "offset": 2, "high": 4, "low": 16},
    "q2_k": {"scales": 16, "low": 64, "unit": 2, "offset": 2},
    "q3_k": {"high": 32, "low": 64, "scales": 8, "tops": 4, "unit": 2},
    "q4_k": {"unit": 2, "offset": 2, "scales": 12, "low": 128},
    "q5_k": {"unit": 2, "offset": 2, "scales": 12, "high": 32, "low": 128},
    "q6_k": {"low": 128, "high": 64, "scales": 16, "unit": 2},
    "iq4_xs": {"unit": 2, "tops": 2, "scales": 4, "low": 128},
}


def gathered(packed: Tensor, bits: int, run: int) -> Tensor:
    """The inverse of `spread`."""
    runs = packed.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)
