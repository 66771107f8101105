"""Forecasts of memory and disk, from shapes alone. Importing this does not import torch."""

from collections import Counter
from typing import NamedTuple

from workbench.checkpoint.layout import Layout

_LIBRARIES = 600_000_000  # torch and transformers.
_STATISTICS_FOLDS = 8
_LOGIT_COPIES = 6  # Logits, probabilities, signs and their gradients, all in float32.


class Forecast(NamedTuple):
    """Peak bytes of analysis and gptq."""

    resident: int
    streamed: int
    spilled: int  # Activations that a streamed analysis keeps, on disk if memory is short.


def forecast(layout: Layout, bytes_a_number: int = 4, batch_tokens: int = 512, tokens: int = 32 * 256) -> Forecast:
    weights, activations, matrices = Counter[int | None](), Counter[int | None](), Counter[int | None]()
    statistics = vocabulary = 0
    for layer in (layer for layer in layout.layers if layer.kind not in ("tower", "extra")):
        weights[layer.block] += layer.weights * bytes_a_number
        statistics += 4 * (layer.rows + _STATISTICS_FOLDS * layer.columns)
        if layer.block is None:
            vocabulary = max(vocabulary, layer.rows)
            continue
        share = layout.active_share if layer.kind == "expert" else 1
        activations[layer.block] += int(1.5 * share * (layer.rows + layer.columns) * batch_tokens * bytes_a_number)
        # Inputs' and outputs', for two texts and as two factors. Experts' are made a few at a time.
        matrices[layer.block] += 4 * 4 * (layer.columns**2 + layer.rows**2) if not layer.expert else 0
    fixed = _LIBRARIES + statistics + weights.pop(None, 0) + 4 * _LOGIT_COPIES * vocabulary * batch_tokens
    largest_matrices = max(matrices.values(), default=0)
    hidden = min((layer.columns for layer in layout.layers if layer.is_input_embedding), default=0)
    return Forecast(
        fixed + weights.total() + max(activations.total(), largest_matrices),
        fixed + max(weights.values(), default=0) + max([*activations.values(), largest_matrices]),
        tokens * hidden * bytes_a_number * (layout.blocks + 1),
    )
