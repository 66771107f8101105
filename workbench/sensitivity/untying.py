"""An analysis of a tied model, as one of the same model with a head of its own, and back.

The probe keeps the embedding's two uses apart, so nothing has to be measured again.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.checkpoint.ties import HEAD, untied_layout
from workbench.sensitivity.statistics import head_key

if TYPE_CHECKING:
    from workbench.sensitivity.table import Sensitivity

_BY_LAYER = ("scores", "weight_errors", "kl_ratios", "input_kl")


def untied(tied: "Sensitivity") -> "Sensitivity":
    """Scores are shared out between the two as an estimate. Having no weight errors, they count as not yet scored."""
    table, statistics = _table(tied), tied.statistics

    def renamed(by_key: Mapping[str, Any]) -> dict[str, Any]:
        return {HEAD if key == head_key(table) else key: value for key, value in by_key.items()}

    keyed = ("rows", "columns", "token_weights", "coverage")
    parts: dict[str, Any] = {name: renamed(getattr(statistics, name)) for name in keyed}
    if statistics.data_free:  # The prior of a tied embedding is that of a head.
        for name in ("rows", "columns", "coverage"):
            parts[name][HEAD] = parts[name][table]
        parts["columns"][table] = parts["columns"][HEAD] / 8
    found = replace(tied, layout=untied_layout(tied.layout), statistics=replace(statistics, **parts), tied_form=tied)
    rows = [tied.index[table if layer.name == HEAD else layer.name] for layer in found.layers]
    arrays = _with_rows(tied, rows)
    both = [found.index[table], found.index[HEAD]]
    shares = np.array([parts["columns"][name].sum() for name in (table, HEAD)])
    for scores in arrays["scores"].values():
        scores[both] *= (shares / max(shares.sum(), 1e-30))[:, None]
    for array in (*arrays["weight_errors"].values(), *arrays["kl_ratios"].values()):
        array[both] = np.nan
    return replace(found, **arrays)


def tied_again(own: "Sensitivity", tied: "Sensitivity") -> "Sensitivity":
    """With all that was measured of the other layers since `tied` was untied."""
    rows, table = [own.index[layer.name] for layer in tied.layers], tied.index[_table(tied)]
    arrays = _with_rows(own, rows)
    for name, by_key in arrays.items():
        earlier = getattr(tied, name)
        for key, array in by_key.items():
            array[table] = earlier[key][table] if key in earlier else 0 if name == "input_kl" else np.nan
    return replace(own, layout=tied.layout, statistics=tied.statistics, tied_form=None, **arrays)


def _with_rows(sensitivity: "Sensitivity", rows: list[int]) -> dict[str, Any]:
    return {name: {key: array[rows] for key, array in getattr(sensitivity, name).items()} for name in _BY_LAYER}


def _table(tied: "Sensitivity") -> str:
    return next(layer.name for layer in tied.layers if layer.is_input_embedding)
