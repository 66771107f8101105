"""The slow, direct measurement against which predictions are checked."""

import random
from collections.abc import Sequence
from functools import partial

import pandas as pd
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.model.divergence import Reference
from workbench.model.runner import Runner
from workbench.model.weights import RoundedWeights
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.nearest import rtn
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.util.console import progress
from workbench.util.names import no_match_error, path_matcher

_TARGET = target_named("autoround")


def audit(
    sensitivity: Sensitivity,
    source: Source,
    wanted: int | str | Sequence[str],
    scheme: Scheme,
    device: str,
    seed: int,
    trust_remote_code: bool,
) -> pd.DataFrame:
    if not _TARGET.holds(scheme):
        raise WorkbenchError(f"Cannot audit {scheme.label}. Use 2 to 6 or 8 bits in groups of 32, 64 or 128.")
    layers = _choose(sensitivity, wanted, seed)
    if unfit := [layer for layer in layers if layer.columns % scheme.group(layer.columns)]:
        raise WorkbenchError(f"{unfit[0].name} is {unfit[0].columns} wide. Choose a group_size that divides that.")
    sensitivity = sensitivity.with_scores(_TARGET, dict.fromkeys(layers, (scheme,)), source, device)
    folds = sensitivity.scores[scheme][[sensitivity.index[layer.name] for layer in layers]]
    runner = Runner(source, device, trust_remote_code)
    reference = Reference(runner, sensitivity.text["validation"].tokens)
    measured = []
    with progress("Auditing", len(layers), "layer") as bar:
        for layer in layers:
            weights = RoundedWeights(runner.reader, {layer.name: scheme}, partial(_rounded, runner))
            measured.append(reference.compare(weights).kl.mean(1))
            bar.update()
    windows = pd.DataFrame(measured)
    return pd.DataFrame(
        {
            "layer": [layer.name for layer in layers],
            "role": [layer.role for layer in layers],
            "predicted_kl": folds @ sensitivity.statistics.fold_shares,
            "predicted_se": sensitivity.standard_error(folds),
            "measured_kl": windows.mean(axis=1),
            "measured_se": windows.sem(axis=1),
        }
    )


def _rounded(runner: Runner, layer: Layer, scheme: Scheme) -> Tensor:
    return rtn(runner.reader.weight(layer, runner.device), SymmetricGrid(scheme)).values()


def _choose(sensitivity: Sensitivity, wanted: int | str | Sequence[str], seed: int) -> list[Layer]:
    if isinstance(wanted, int):
        stack = [layer for layer in sensitivity.layers if layer.in_decoder]
        return random.Random(seed).sample(stack, min(max(wanted, 1), len(stack)))
    chosen: dict[Layer, None] = {}
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        matches = path_matcher(pattern)
        if not (found := [layer for layer in sensitivity.layers if matches(layer.name)]):
            raise no_match_error(pattern, sensitivity.index)
        chosen |= dict.fromkeys(found)
    return list(chosen)
