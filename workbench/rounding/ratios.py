"""How a rounding's KL compares with rtn's, which the probe predicts."""

from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.runtime.products import product
from workbench.schemes.grids import Quantized
from workbench.schemes.nearest import rtn_error
from workbench.schemes.scheme import run_elements
from workbench.sensitivity.statistics import Statistics


def kl_ratio(
    statistics: Statistics,
    layer: Layer,
    weight: Tensor,
    quantized: Quantized,
    inputs: Tensor | None,
    outputs: Tensor | None = None,
) -> float:
    """Return this rounding's loss over the loss that the probe predicts for rtn.

    `inputs` and `outputs` are sketches of H and G, or their diagonals.
    """
    if inputs is None:
        return 1.0

    def on_device(array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=weight.device)

    keys = statistics.keys_of(layer)
    outputs = on_device(statistics.rows[keys[-1]]) if outputs is None else outputs
    rows, columns = _diagonal(outputs), _diagonal(inputs)
    # A tied embedding's H is the head's, and feedback that suits the head adds to the error of each look-up.
    uses = [
        (on_device(statistics.rows[key]), on_device(statistics.fold_shares @ statistics.columns[key]))
        for key in (keys if len(keys) > 1 and inputs.ndim == 2 else ())
    ]
    step, sums = max(1, run_elements(not weight.is_cpu) // layer.columns) if outputs.ndim == 1 else layer.rows, []
    for run in (slice(start, start + step) for start in range(0, layer.rows, step)):
        own = Quantized(quantized.grid, quantized.codes[run], quantized.scales.each(itemgetter(run)))
        error, squares = own.values().sub_(weight[run]), rtn_error(weight[run], own.grid).square_()
        losses = [rows[run] @ squares @ columns, *(left[run] @ squares @ right for left, right in uses)]
        losses += [left[run] @ error.square() @ right for left, right in uses[:1]]
        error = error.mul_(inputs.sqrt()) if inputs.ndim == 1 else product(error, inputs.T)
        error = error.mul_(outputs[run, None].sqrt()) if outputs.ndim == 1 else product(outputs, error)
        sums.append(torch.stack([error.square_().sum(), *losses]))
    loss, plain, *tied = torch.stack(sums).sum(0).tolist()
    ratio = loss / plain if plain > 0 else 1.0
    if not tied or (whole := tied[0] + tied[1]) <= 0:
        return ratio
    _, plain_as_head, in_look_ups = tied
    return (in_look_ups + plain_as_head * ratio) / whole


def sampled_ratio(rows: Tensor, quantized: Quantized, inputs: Tensor) -> float:
    """Estimate `kl_ratio` from a few rows, for a rounding whose errors are independent of each other."""
    errors = quantized.values().sub_(rows), rtn_error(rows, quantized.grid)
    loss, plain = torch.stack([(error.square_() @ _diagonal(inputs)).sum() for error in errors]).tolist()
    return loss / plain if plain > 0 else 0.0


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix if matrix.ndim == 1 else matrix.square().sum(0)
