"""Forecasts of memory and disk, from shapes alone. Importing this does not import torch."""

from collections import Counter
from typing import NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.util.console import size_text
from workbench.util.units import parse_bytes

_LIBRARIES = 600_000_000  # torch and transformers.
_STATISTICS_FOLDS = 8
_LOGIT_COPIES = 6  # Logits, probabilities, signs and their gradients, all in float32.
# vLLM takes 90% of a card by default, and about this much of that goes to activations and CUDA graphs.
_RUNTIME_SHARE, _RUNTIME_BYTES = 0.9, 1_500_000_000


class Forecast(NamedTuple):
    """Absmax bytes of analysis and gptq."""

    resident: int
    streamed: int
    spilled: int  # Activations that a streamed analysis keeps, on disk if memory is short.


def forecast(layout: Layout, bytes_a_number: int = 4, batch_tokens: int = 512, tokens: int = 32 * 256) -> Forecast:
    weights, activations, matrices = Counter[int | None](), Counter[int | None](), Counter[int | None]()
    experts = 1 + max((layer.expert or 0 for layer in layout.layers), default=0)
    active = min(1.0, _count(layout, "num_experts_per_tok", default=experts) / experts)
    statistics = vocabulary = 0
    for layer in (layer for layer in layout.layers if layer.kind not in ("tower", "extra")):
        weights[layer.block] += layer.weights * bytes_a_number
        statistics += 4 * (layer.rows + _STATISTICS_FOLDS * layer.columns)
        if layer.block is None:
            vocabulary = max(vocabulary, layer.rows)
            continue
        share = active if layer.kind == "expert" else 1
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


def kv_cache_bytes(layout: Layout, context: int) -> int:
    """Of one sequence, at 16 bits."""
    heads = _count(layout, "num_attention_heads", "n_head")
    if latent := _count(layout, "kv_lora_rank"):
        numbers = latent + _count(layout, "qk_rope_head_dim")
    elif heads and (size := _count(layout, "head_dim") or _count(layout, "hidden_size", "n_embd") // heads):
        numbers = _count(layout, "num_key_value_heads", default=heads) * (
            size + _count(layout, "v_head_dim", default=size)
        )
    else:
        raise WorkbenchError(
            f"The config of {layout.name} gives no attention heads, so its KV cache cannot be sized. "
            "Leave out --gpu-memory."
        )
    kinds = layout.setting("layer_types")
    window = min(context, _count(layout, "sliding_window", default=context))
    lengths = {"sliding_attention": window, "linear_attention": 0, "mamba": 0, "conv": 0}
    if isinstance(kinds, list):
        return 2 * numbers * sum(lengths.get(str(kind), context) for kind in kinds)
    return 2 * numbers * context * layout.blocks


def weight_budget(layout: Layout, gpu_memory: str | int, context: int, cards: int) -> int:
    """What is left for weights on `cards` GPUs."""
    if context < 1:
        raise WorkbenchError(f"The context is {context}. Give the number of tokens to keep in the KV cache.")
    usable = cards * int(_RUNTIME_SHARE * parse_bytes(gpu_memory, "--gpu-memory") - _RUNTIME_BYTES)
    copies = cards if _count(layout, "kv_lora_rank") else 1  # A latent cache is not split between GPUs.
    if (cache := copies * kv_cache_bytes(layout, context)) >= usable:
        raise WorkbenchError(
            f"A KV cache of {size_text(cache)} and the runtime leave no room for weights in {gpu_memory}. "
            "Lower --context, or use more GPUs with --tensor-parallel."
        )
    return usable - cache


def _count(layout: Layout, *keys: str, default: int = 0) -> int:
    return next((value for key in keys if type(value := layout.setting(key)) is int and 0 < value < 2**31), default)
