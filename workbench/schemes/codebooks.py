"""The grids of llama.cpp's IQ2 and IQ3 types, in which the magnitudes of 4 or 8 neighbouring weights are one codeword.

A code here is still that of one weight: the rank of its signed level. Only the file has the codewords' indices.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runtime.devices import constant
from workbench.schemes.block_grids import BlockGrid, as_half, gathered, half_bytes, spread
from workbench.schemes.grids import RUN, Codebook, Kernels, Quantized, Scales
from workbench.schemes.kernels import codeword_kernels


class _Type(NamedTuple):
    divisor: int  # Of the magnitudes, so that a group's scale is an odd number times its block's float16.
    parity: bool
    # The root mean square and the largest of a group's levels, under the scale that suits most groups of real weights.
    typical: float
    peak: float


_TYPES = {
    "iq2_xxs": _Type(8, True, 2.6, 6.5),
    "iq2_xs": _Type(8, True, 2.7, 6.2),
    "iq2_s": _Type(8, False, 2.7, 6.2),
    "iq3_xxs": _Type(4, True, 6.0, 16.0),
    "iq3_s": _Type(1, False, 5.9, 15.0),
}
_MOST_MULTIPLE = 31
_TRIED_RATIOS = (0.84, 0.95, 1.06, 1.18)  # Thirteen would lower the loss by 2%.
_ROOM = 1.1  # That a super-block leaves above its largest group's likely scale.


@cache
def _codebook(name: str, device: torch.device) -> Codebook:
    import gguf

    own = getattr(gguf.quants, name.upper())
    own.init_grid()
    return Codebook(torch.tensor(own.grid[0, 0] / _TYPES[name].divisor, device=device), _TYPES[name].parity)


@cache
def _signed_levels(name: str) -> tuple[float, ...]:
    magnitudes = _codebook(name, torch.device("cpu")).words.unique().tolist()
    return (*(-magnitude for magnitude in reversed(magnitudes)), *magnitudes)


@dataclass(frozen=True)
class CodebookGrid(BlockGrid):
    @property
    def integers(self) -> None:
        return None

    @property
    def code_bits(self) -> int:
        return self.scheme.bits + 1

    @property
    def ordered_levels(self) -> tuple[float, ...]:
        return _signed_levels(self.scheme.data_type)

    def codebook(self, device: torch.device) -> Codebook:
        return _codebook(self.scheme.data_type, device)

    def codes(self, levels: Tensor) -> Tensor:
        ordered = constant(self.ordered_levels, levels.device)
        return torch.bucketize(levels.contiguous(), ordered, out_int32=True).to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return constant(self.ordered_levels, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)

    def round(self, values: Tensor) -> Tensor:
        runs = values.reshape(1, -1, 1, RUN)
        return self.nearest(runs, runs.new_ones(1, 1, 1, RUN)).reshape(values.shape)

    def nearest(self, values: Tensor, importance: Tensor) -> Tensor:
        ones = values.new_ones(1, *values.shape[:-1], 1)
        return self._best(values, ones, importance)[0]

    def scale_multiples(self, wanted: Tensor) -> Tensor:
        return (wanted / 2).floor_().mul_(2).add_(1).clamp_(1, _MOST_MULTIPLE)

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        exact = torch.maximum(high, -low) / _TYPES[self.scheme.data_type].peak
        unit = self._unit(exact)
        return Scales(self.scale_multiples(exact / self.by_group(unit)) * self.by_group(unit), None, unit)

    def tries(self, groups: Tensor, importance: Tensor) -> Scales:
        """Return the scales to try along a new first axis. They share their super-blocks' float16s."""
        size = (groups.square().mul_(importance).sum(-1, True) / importance.sum(-1, True)).sqrt_()
        by_peak = groups.abs().amax(-1, True) / self.ordered_levels[-1]
        guess = (size / _TYPES[self.scheme.data_type].typical).lerp_(by_peak, 0.5)
        unit, ratios = self._unit(guess * _ROOM), constant(_TRIED_RATIOS, groups.device).view(-1, 1, 1, 1, 1)
        return Scales(self.scale_multiples(guess / self.by_group(unit) * ratios) * self.by_group(unit), None, unit)

    def searched(self, groups: Tensor, importance: Tensor, kernels: Kernels) -> Scales:
        tries = self.tries(groups, importance)
        return tries._replace(scale=self._best(groups, tries.scale, importance)[1])

    def _unit(self, scales: Tensor) -> Tensor:
        return as_half(scales.unflatten(-2, (-1, self.block.groups)).amax(-2) / _MOST_MULTIPLE)

    def _best(self, groups: Tensor, tries: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        """Return levels and scales for [layers, rows, groups, size], with no error feedback."""
        layers, size = len(groups), groups.shape[3]
        metric = importance.reshape(-1, size // RUN, RUN).diag_embed().flatten(1, 2)
        aims, scales = groups.permute(0, 2, 3, 1).flatten(0, 1), tries[..., 0].permute(1, 3, 0, 2).flatten(0, 1)
        feedback, book = metric.new_zeros(len(metric), size, size), self.codebook(groups.device)
        levels, scales = codeword_kernels(book).search_codewords(aims, scales, feedback, metric, book)
        return levels.unflatten(0, (layers, -1)).permute(0, 3, 1, 2), scales.unflatten(0, (layers, -1)).mT[..., None]

    def packed(self, quantized: Quantized) -> Tensor:
        name, (scale, _, unit, _) = self.scheme.data_type, quantized.scales
        assert unit is not None
        levels = self.levels(quantized.codes).view(-1, self.block.weights)
        indices, signs = self._indices(levels.abs()), spread((levels < 0).to(torch.uint8), 1, 1)
        scales = self.multiples(scale, unit).reshape(len(levels), -1).int() >> 1
        low, high = (indices & 255).to(torch.uint8), (indices >> 8).to(torch.uint8)
        if name == "iq2_xs":
            fields = [torch.stack([low, high | signs << 1], 2).flatten(1), spread(scales.to(torch.uint8), 4, 1)]
        elif name == "iq2_s":
            fields = [low, signs, spread(high, 2, 1), spread(scales.to(torch.uint8), 4, 1)]
        elif name == "iq3_s":
            fields = [low, spread(high, 1, 1), signs, spread(scales.to(torch.uint8), 4, 1)]
        else:
            a, b, c, d = (signs & 127).int().unflatten(1, (-1, 4)).unbind(2)
            words = (a | b << 7 | c << 14 | d << 21 | scales << 28)[..., None].view(torch.uint8)
            fields = [torch.cat([low.view_as(words), words], 2).flatten(1)] if name == "iq2_xxs" else [low, words]
        return torch.cat([half_bytes(unit), *(field.flatten(1) for field in fields)], 1).view(len(quantized.codes), -1)

    def unpacked(self, stored: Tensor) -> Tensor:
        name, book = self.scheme.data_type, self.codebook(stored.device)
        unit, rest = stored.reshape(-1, self.block.bytes).split([2, self.block.bytes - 2], 1)
        if name == "iq2_xs":
            low, high, signs, scales = rest[:, :64:2], rest[:, 1:64:2] & 1, rest[:, 1:64:2] >> 1, rest[:, 64:]
        elif name == "iq2_s":
            low, signs, high, scales = rest[:, :32], rest[:, 32:64], gathered(rest[:, 64:72], 2, 1), rest[:, 72:]
        elif name == "iq3_s":
            low, high, signs, scales = rest[:, :64], gathered(rest[:, 64:72], 1, 1), rest[:, 72:104], rest[:, 104:]
        else:
            low, words = rest.unflatten(1, (-1, 2, 4)).unbind(2) if name == "iq2_xxs" else rest.split([64, 32], 1)
            words = words.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.int32)
            low, high, scales = low.flatten(1), torch.zeros_like(unit[:, :1]), words >> 28 & 15
            signs = torch.stack([words >> shift & 127 for shift in range(0, 28, 7)], 2).flatten(1).to(torch.uint8)
        negative = gathered(signs, 1, 1).unflatten(1, (-1, RUN))
        if book.parity:
            negative[..., -1] = negative.sum(2) & 1
        scales = scales if name.endswith("xxs") else gathered(scales, 4, 1)
        scale = unit.contiguous().view(torch.float16).float() * (2 * scales + 1)
        levels = book.words[low.int() | high.int() << 8].view_as(negative) * (1 - 2 * negative.float())
        return (levels.view(*scale.shape, -1) * scale[..., None]).view(len(stored), -1)

    def _indices(self, magnitudes: Tensor) -> Tensor:
        """Find each codeword by the number whose digits are the codes of its magnitudes."""
        words, base = self.codebook(magnitudes.device).words, len(self.ordered_levels)
        places = constant(tuple(float(base**digit) for digit in range(words.shape[1])), words.device)
        known, order = (self.codes(words) * places).sum(1).sort()
        return order[torch.bucketize((self.codes(magnitudes).unflatten(1, (-1, len(places))) * places).sum(2), known)]
