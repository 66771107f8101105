"""The grids onto which a runtime rounds the inputs of a layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.schemes.floats import float_grid
from workbench.schemes.grids import Grid, Scales, SymmetricGrid
from workbench.schemes.scheme import Scheme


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
