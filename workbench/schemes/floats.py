"""Floating-point grids: NVFP4 and FP8. They round weights, and also the inputs of layers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.decoding import E2M1_LEVELS
from workbench.runtime.devices import constant
from workbench.schemes.grids import Grid, Scales, SymmetricGrid
from workbench.schemes.scheme import Scheme

E2M1_MAX, E4M3_MAX = 6.0, 448.0
_SMALLEST_ABSMAX = 1e-20  # An all-zero tensor would give a scale of zero, and NaN codes.
_E2M1_ORDERED = tuple(sorted(set(E2M1_LEVELS)))
_E4M3_SIZES = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
_E4M3_ORDERED = tuple(sorted({*_E4M3_SIZES, *(-size for size in _E4M3_SIZES)}))


def _nearest_float(values: Tensor, mantissa_bits: int, smallest_normal: float, largest: float) -> Tensor:
    """Ties go to the even code. Plain arithmetic, since not every device has float8. Overwrites `values`."""
    values = values.clamp_(-largest, largest).add_(0.0)  # The sum turns -0 into 0.
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = power_of_two.clamp_(min=smallest_normal).mul_(2.0**-mantissa_bits)
    return values.div_(step).round_().mul_(step)


def nearest_e4m3(values: Tensor) -> Tensor:
    return _nearest_float(values, 3, 2.0**-6, E4M3_MAX)


def e4m3_codes(levels: Tensor) -> Tensor:
    """Divided by 256, an e4m3 number is a float16 with the same exponent and mantissa bits."""
    pattern = (levels / 256).half().view(torch.int16)
    return (((pattern >> 7) & 0x7F) | ((pattern >> 8) & 0x80)).to(torch.uint8)


def e4m3_levels(codes: Tensor) -> Tensor:
    wide = codes.to(torch.int16)
    return (((wide & 0x7F) << 7) | ((wide & 0x80) << 8)).view(torch.float16).float().mul_(256)


@dataclass(frozen=True)
class Nvfp4Grid(Grid):
    """E2M1 levels in blocks of 16, under an FP8 scale per block and one global scale."""

    global_scale: float

    @property
    def ordered_levels(self) -> tuple[float, ...]:
        return _E2M1_ORDERED

    def clip_ratios(self) -> tuple[float, float]:
        """The top levels are 4 and 6, so a block can also gain from landing its absmax on 4."""
        return 0.85, 1.6

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        # Dividing by a tensor, in this order, gives ModelOpt's bytes on every device.
        block = torch.maximum(high, -low) / high.new_full((), E2M1_MAX * self.global_scale)
        return Scales(self._from_block_scale(block.masked_fill_(block == 0, 1.0)))

    def storable(self, scale: Tensor) -> Tensor:
        return self._from_block_scale(scale / self.global_scale)

    def _from_block_scale(self, block: Tensor) -> Tensor:
        return nearest_e4m3(block.clamp_(min=2.0**-9)).mul_(self.global_scale)

    def block_scale_codes(self, scales: Scales) -> Tensor:
        return e4m3_codes(nearest_e4m3(scales.scale[..., 0] / self.global_scale))

    def round(self, values: Tensor) -> Tensor:
        return _nearest_float(values, 1, 1.0, E2M1_MAX)

    def codes(self, levels: Tensor) -> Tensor:
        size = levels.abs()
        # The levels are evenly spaced from 0 to 2, from 2 to 4, and from 4 to 6.
        rank = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)
        return rank.add_(levels.signbit(), alpha=8).to(torch.uint8)

    def levels(self, codes: Tensor) -> Tensor:
        return constant(tuple(E2M1_LEVELS), codes.device)[codes.int()]


@dataclass(frozen=True)
class Mxfp4Grid(Nvfp4Grid):
    """E2M1 levels in blocks of 32, each under a power of two. Weights that were stored so before come out unchanged."""

    global_scale: float = 1.0

    def _from_block_scale(self, block: Tensor) -> Tensor:
        """Round up, so that nothing is clipped."""
        return ((block.clamp(min=_SMALLEST_ABSMAX).view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)

    def block_scale_codes(self, scales: Scales) -> Tensor:
        return (scales.scale[..., 0].contiguous().view(torch.int32) >> 23).to(torch.uint8)


@dataclass(frozen=True)
class Fp8Grid(Grid):
    """E4M3 levels under a scale for each row, or under one global scale."""

    global_scale: float | None
    scale_dtype: torch.dtype = torch.float32

    @property
    def ordered_levels(self) -> tuple[float, ...]:
        return _E4M3_ORDERED

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        return Scales(self.storable(torch.maximum(high, -low) / E4M3_MAX))

    def storable(self, scale: Tensor) -> Tensor:
        if self.global_scale is None:
            least = 1e-7 if self.scale_dtype == torch.float16 else _SMALLEST_ABSMAX
            return scale.clamp(min=least).to(self.scale_dtype).float()
        return torch.full_like(scale, self.global_scale)

    def round(self, values: Tensor) -> Tensor:
        return nearest_e4m3(values)

    def codes(self, levels: Tensor) -> Tensor:
        return e4m3_codes(levels)

    def levels(self, codes: Tensor) -> Tensor:
        return e4m3_levels(codes)


def global_scale(scheme: Scheme, absmax: float) -> float:
    """The float32 scale that takes the largest magnitude of a tensor to the top of the grid."""
    top = E2M1_MAX * E4M3_MAX if scheme.bits == 4 else E4M3_MAX
    return float(np.float32(max(absmax, _SMALLEST_ABSMAX)) / np.float32(top))


def float_grid(scheme: Scheme, scale: float | None) -> Grid:
    """`scale` is the global scale; None for FP8 that is scaled row by row."""
    return Nvfp4Grid(scheme, scale) if scheme.bits == 4 and scale is not None else Fp8Grid(scheme, scale)


# The grids onto which a runtime rounds the inputs of a layer.


@dataclass(frozen=True)
class _TokenGrid(SymmetricGrid):
    """Each token's largest magnitude lands on 127."""

    def fit(self, low: Tensor, high: Tensor) -> Scales:
        return Scales((torch.maximum(high, -low) / (self.half - 1)).clamp_(min=1e-20))


INT8_TOKENS = _TokenGrid(Scheme(8))


def input_grid(scheme: Scheme, scale: float | None) -> Grid | None:
    """`scale` is the stored one of a calibrated scheme."""
    if scheme.act_bits == 16:
        return None
    return INT8_TOKENS if scheme.integer_inputs else float_grid(scheme, scale)
