"""Each layer's KL under a scheme: predicted from its weights and the probe's statistics, or measured directly."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import absmax_of
from workbench.errors import WorkbenchError, warn
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.precision import float32_runner
from workbench.runtime.devices import chunk_rows
from workbench.schemes.grids import Grid, SymmetricGrid
from workbench.schemes.nearest import rtn, rtn_error
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.metrics import Metric, RoundingError, quantized_by_function
from workbench.sensitivity.statistics import Statistics
from workbench.targets.target import Target
from workbench.targets.weights import ReplacedWeights
from workbench.text.sequences import Sequences
from workbench.util.names import brief


class Score(NamedTuple):
    cost: np.ndarray  # [folds], under rtn
    weight_error: float  # |dW| / |W|. Infinite if the scheme's scales overflow.


def score_schemes(
    model: Model, statistics: Statistics, metric: Metric, target: Target, missing: Mapping[Layer, Sequence[Scheme]]
) -> tuple[dict[tuple[str, Scheme], np.ndarray], dict[tuple[str, Scheme], float]]:
    """Return the metric's score by fold and the relative weight error, by layer and scheme."""
    kl: dict[tuple[str, Scheme], np.ndarray] = {}
    errors: dict[tuple[str, Scheme], float] = {}
    absmax = absmax_of(model.reader)
    with model.runtime.progress("Scoring schemes", len(missing), "layer") as bar:
        for layer, schemes in missing.items():
            grids = [s if s.is_function else target.rules.grid(layer, s, model.layout, absmax) for s in schemes]
            scores = model.unloading_on_oom(partial(_score, model, statistics, metric, layer, grids))
            for scheme, score in zip(schemes, scores, strict=True):
                kl[layer.name, scheme], errors[layer.name, scheme] = score
            bar.update()
    if overflowing := {model.layout.by_name[name].tensor for (name, _), error in errors.items() if math.isinf(error)}:
        warn(
            f"{brief(sorted(overflowing))}: weights so large that their scales overflow in the {target.name} format. "
            "Schemes under which they do are not offered."
        )
    return kl, errors


def measure_alone(model: Model, sequences: Sequences, layers: Sequence[Layer], scheme: Scheme) -> np.ndarray:
    """Return the KL [layers, sequences] of rounding one layer at a time with rtn, to check the predictions."""
    device, measured = model.runtime.device, []
    with float32_runner(model) as runner, model.runtime.progress("Auditing", len(layers), "layer") as bar:
        reference = Reference(runner, sequences)
        for layer in layers:
            rounded = rtn(model.reader.weight(layer, device), SymmetricGrid(scheme)).values()
            weights = ReplacedWeights(model.reader, {layer.name: rounded}, device)
            measured.append(reference.compare(weights).kl.mean(1) * sequences.factors)
            bar.update()
    return np.array(measured)


def _score(
    model: Model, statistics: Statistics, metric: Metric, layer: Layer, grids: Sequence[Grid | Scheme]
) -> list[Score]:
    """A scheme stands in place of a grid where a user's function does the rounding."""
    reader, device, folds = model.reader, model.runtime.device, len(statistics.fold_tokens)
    keys, step = statistics.keys_of(layer) if metric.is_probe else [], chunk_rows(layer.columns, device)
    whole = cache(partial(reader.weight, layer, device))  # Only users' functions need all of a layer at once.
    given = {s: quantized_by_function(s, layer, whole(), statistics) for s in grids if isinstance(s, Scheme)}

    def matrices(grid: Grid | Scheme) -> tuple[Tensor, Tensor]:
        return whole(), given[grid] if isinstance(grid, Scheme) else rtn(whole(), grid).values()

    # One more row, of ones, gives the plain squared error from the same product.
    rows = np.stack([*(statistics.rows[key] for key in keys), np.ones(layer.rows, np.float32)])
    sums = torch.zeros(len(grids), len(rows), layer.columns, device=device)
    energy, largest, scores = torch.zeros((), device=device), torch.zeros((), device=device), []
    runs = zip(reader.runs(layer, step, device), torch.tensor(rows, device=device).split(step, 1), strict=True)
    for number, (run, weights) in enumerate(runs):
        energy += run.square().sum()
        largest = torch.maximum(largest, run.abs().amax())
        for total, grid in zip(sums, grids, strict=True):
            error = given[grid][number * step :][:step] - run if isinstance(grid, Scheme) else rtn_error(run, grid)
            total.addmm_(weights, error.square_())
    found = torch.cat([energy[None], largest[None], sums.flatten()]).cpu().numpy()  # One wait for each layer.
    signal, reader.largest[layer] = max(float(found[0]), 1e-60), float(found[1])
    assert metric.score is not None
    for grid, (*by_key, plain) in zip(grids, found[2:].reshape(sums.shape), strict=True):
        if not math.isfinite(relative := float(plain.sum()) / signal):  # The reader has refused weights that are not.
            scores.append(Score(np.full(folds, np.nan), math.inf))
            continue
        cost = metric.score(
            RoundingError(layer, model.layout, statistics, plain, by_key, signal, partial(matrices, grid))
        )
        if not np.isfinite(cost).all():
            raise WorkbenchError(
                f"The {metric.label} of {layer.tensor} is NaN or infinite. Analyze again with WORKBENCH_DTYPE=float32."
            )
        scores.append(Score(np.broadcast_to(cost, folds), math.sqrt(relative)))
    return scores
