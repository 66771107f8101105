"""The slow, direct measurement against which predictions are checked."""

import random
from collections.abc import Sequence

import pandas as pd

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.precision import float32_runner
from workbench.model.weights import ReplacedWeights
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.nearest import rtn
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.scoring import score_schemes
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.util.names import no_match_error, path_matcher

_TARGET = target_named("autoround")


def audit(
    model: Model, sensitivity: Sensitivity, wanted: int | str | Sequence[str], scheme: Scheme, seed: int
) -> pd.DataFrame:
    if not _TARGET.rules.holds(scheme):
        raise WorkbenchError(f"Cannot audit {scheme.label}. Use 2 to 6 or 8 bits in groups of 32, 64 or 128.")
    layers = _choose(sensitivity, wanted, seed)
    if unfit := [layer for layer in layers if layer.columns % scheme.group(layer.columns)]:
        raise WorkbenchError(f"{unfit[0].name} is {unfit[0].columns} wide. Choose a group_size that divides that.")
    sensitivity.require_model(model)
    sensitivity = score_schemes(model, sensitivity, _TARGET, dict.fromkeys(layers, (scheme,)))
    folds = sensitivity.scores[scheme][[sensitivity.index[layer.name] for layer in layers]]
    device, measured = model.runtime.device, []
    with float32_runner(model) as runner, model.runtime.progress("Auditing", len(layers), "layer") as bar:
        reference = Reference(runner, sensitivity.text["validation"])
        for layer in layers:
            rounded = rtn(model.reader.weight(layer, device), SymmetricGrid(scheme)).values()
            weights = ReplacedWeights(model.reader, {layer.name: rounded}, device)
            measured.append(reference.compare(weights).kl.mean(1) * sensitivity.text["validation"].factors)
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


def _choose(sensitivity: Sensitivity, wanted: int | str | Sequence[str], seed: int) -> list[Layer]:
    if isinstance(wanted, int):
        decoder = [layer for layer in sensitivity.layers if layer.in_decoder]
        return random.Random(seed).sample(decoder, min(max(wanted, 1), len(decoder)))
    chosen: dict[Layer, None] = {}
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        matches = path_matcher(pattern)
        if not (found := [layer for layer in sensitivity.layers if matches(layer.name)]):
            raise no_match_error(pattern, sensitivity.index)
        chosen |= dict.fromkeys(found)
    return list(chosen)
