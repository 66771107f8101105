"""Pricing schemes from weights and the probe's statistics. The model is not run."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from workbench.checkpoint.absmax import absmax_of
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.errors import WorkbenchError, warn
from workbench.model.model import Model
from workbench.runtime.devices import chunk_rows
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.sensitivity.table import Sensitivity
from workbench.targets.target import Target
from workbench.util.names import brief


class Score(NamedTuple):
    kl: np.ndarray  # [folds], under rtn
    weight_error: float  # |dW| / |W|. Infinite if the scheme's scales overflow.


def score_schemes(
    model: Model, sensitivity: Sensitivity, target: Target, wanted: Mapping[Layer, Sequence[Scheme]]
) -> Sensitivity:
    """A copy that also has these schemes."""
    kl: dict[tuple[str, Scheme], np.ndarray] = {}
    errors: dict[tuple[str, Scheme], float] = {}
    absmax, missing = absmax_of(model.reader), sensitivity.unscored(wanted)
    with model.runtime.progress("Scoring schemes", len(missing), "layer") as bar:
        for layer, schemes in missing.items():
            grids = [target.rules.grid(layer, scheme, model.layout, absmax) for scheme in schemes]
            work = partial(_score, model.reader, sensitivity.statistics, layer, grids, model.runtime.device)
            scores = model.unloading_on_oom(work)
            for scheme, score in zip(schemes, scores, strict=True):
                kl[layer.name, scheme], errors[layer.name, scheme] = score
            bar.update()
    if overflowing := {model.layout.by_name[name].tensor for (name, _), error in errors.items() if math.isinf(error)}:
        warn(
            f"{brief(sorted(overflowing))}: weights so large that their scales overflow in the {target.name} format. "
            "Schemes under which they do are not offered."
        )
    return sensitivity.with_scores(kl, errors)


def _score(
    reader: Reader, statistics: Statistics, layer: Layer, grids: Sequence[Grid], device: torch.device
) -> list[Score]:
    keys, step = [] if statistics.data_free else statistics.keys_of(layer), chunk_rows(layer.columns, device)
    # One more row, of ones, gives the plain squared error from the same product.
    rows = np.stack([*(statistics.rows[key] for key in keys), np.ones(layer.rows, np.float32)])
    sums = torch.zeros(len(grids), len(rows), layer.columns, device=device)
    energy, largest, scores = torch.zeros((), device=device), torch.zeros((), device=device), []
    for run, weights in zip(
        reader.runs(layer, step, device), torch.tensor(rows, device=device).split(step, 1), strict=True
    ):
        energy += run.square().sum()
        largest = torch.maximum(largest, run.abs().amax())
        for total, grid in zip(sums, grids, strict=True):
            total.addmm_(weights, rtn_error(run, grid).square_())
    found = torch.cat([energy[None], largest[None], sums.flatten()]).cpu().numpy()  # One wait for each layer.
    signal, reader.largest[layer] = max(float(found[0]), 1e-60), float(found[1])
    for *by_key, plain in found[2:].reshape(sums.shape):
        if not math.isfinite(error := float(plain.sum()) / signal):  # The reader has refused weights that are not.
            scores.append(Score(np.full(len(statistics.fold_tokens), np.nan), math.inf))
            continue
        if statistics.data_free:
            kl = statistics.columns[layer.name][:, 0] * error
        else:
            kl = np.sum([statistics.columns[key] @ e for key, e in zip(keys, by_key, strict=True)], axis=0)
        if not np.isfinite(kl).all():
            raise WorkbenchError(
                f"The predicted KL of {layer.tensor} is NaN or infinite. Analyze again with WORKBENCH_DTYPE=float32."
            )
        scores.append(Score(kl, math.sqrt(error)))
    return scores
