"""Pricing schemes from weights and the probe's statistics. The model is not run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.console import progress
from workbench.schemes.nearest import rtn_error
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.targets.base import Target


class Score(NamedTuple):
    kl: np.ndarray  # [folds], under rtn
    weight_error: float  # |dW| / |W|


def score_layers(
    reader: Reader,
    statistics: Statistics,
    target: Target,
    wanted: Mapping[Layer, Sequence[Scheme]],
    device: torch.device,
) -> dict[tuple[str, Scheme], Score]:
    scores = {}
    with progress("Scoring schemes", len(wanted), "layer") as bar:
        for layer, schemes in wanted.items():
            weight, keys = reader.weight(layer, device), statistics.keys_of(layer)
            # One more row, of ones, gives the plain squared error from the same product.
            rows = np.stack([*(statistics.rows[key] for key in keys), np.ones(layer.rows, np.float32)])
            step = max(1, (2**18 if weight.is_cpu else 2**26) // layer.columns)
            pieces = list(zip(weight.split(step), torch.tensor(rows, device=device).split(step, 1), strict=True))
            sums = []
            for scheme in schemes:
                grid = target.grid(layer, scheme, reader)
                sums.append(torch.stack([r @ rtn_error(w, grid).square_() for w, r in pieces]).sum(0))
            norm = max(float(weight.norm()), 1e-30)
            for scheme, (*by_key, plain) in zip(schemes, torch.stack(sums).cpu().numpy(), strict=True):
                kl = np.sum([statistics.columns[k] @ e for k, e in zip(keys, by_key, strict=True)], axis=0)
                scores[layer.name, scheme] = Score(kl, float(np.sqrt(plain.sum())) / norm)
            bar.update()
    return scores
