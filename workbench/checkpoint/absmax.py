"""The largest magnitude in a layer, from which global scales follow."""

import torch

from workbench.checkpoint.layout import Absmax, Layer
from workbench.checkpoint.reader import Reader
from workbench.runtime.devices import chunk_rows


def absmax_of(reader: Reader) -> Absmax:
    """Reads a layer when it is first asked for, and keeps only the number."""

    def absmax(layer: Layer) -> float:
        if layer not in reader.largest:
            runs = reader.runs(layer, chunk_rows(layer.columns, torch.device("cpu")))
            reader.largest[layer] = max(abs(float(extreme)) for run in runs for extreme in run.aminmax())
        return reader.largest[layer]

    return absmax
