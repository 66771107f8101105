"""The grids of llama.cpp's IQ2 and IQ3 types, in which the magnitudes of 4 or 8 neighbouring weights are one codeword.

A code here is still that of one weight: the rank of its signed level. Only the file has the codewords' indices.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.runtime.devices import constant
from workbench.schemes.block_grids import BlockGrid, as_half
from workbench.schemes.grids import RUN, Codebook, Kernels, Scales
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
