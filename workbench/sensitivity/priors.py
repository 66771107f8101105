"""Sensitivity without running the model: relative weight error, weighed by what layers of a role usually cost."""

from collections import Counter

import numpy as np

from workbench.checkpoint.layout import Layer, Layout
from workbench.sensitivity.statistics import Statistics

# KL in nats for a unit of squared relative error in all blocks, rounded from an analysis of SmolLM2-135M.
_BY_ROLE = {"q": 1.5, "k": 1.5, "o": 1.5, "gate": 2.5, "up": 3.5, "gate_up": 6.0, "down": 4.0, "v": 4.0, "qkv": 7.0}
_OTHER_ROLE, _HEAD, _EMBEDDING = 4.0, 8.0, 1.0
_FIRST_BLOCKS, _LAST_BLOCK = 1.5, 3.0  # Factors for the first tenth of the blocks, and for the very last.


def role_priors(layout: Layout) -> Statistics:
    siblings = Counter((layer.block, layer.role) for layer in layout.layers if layer.kind == "expert")

    def prior(layer: Layer) -> float:
        if layer.block is None:
            return _HEAD if layer.kind == "head" or layout.tied else _EMBEDDING
        role = _BY_ROLE.get(layer.role.removeprefix("expert_").removeprefix("shared_"), _OTHER_ROLE)
        ends = _FIRST_BLOCKS if layer.block < layout.blocks / 10 else 1.0
        ends = _LAST_BLOCK if layer.block == layout.blocks - 1 else ends
        # Routed experts share one role's cost among them.
        return role * ends / layout.blocks / siblings.get((layer.block, layer.role), 1)

    layers = [layer for layer in layout.layers if layer.in_decoder or layer.kind in ("embedding", "head")]
    rows = dict.fromkeys((layer.name for layer in layers), np.ones(1, np.float32))
    columns = {layer.name: np.full((1, 1), prior(layer), np.float32) for layer in layers}
    return Statistics(rows, columns, {}, dict.fromkeys(rows, 0), ("no text",), (0,))
