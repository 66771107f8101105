"""A model's KV cache: its size in each block, and the blocks in which we can round it. Shapes are all that it needs."""

from functools import lru_cache
from typing import NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError

_WITHOUT_CACHE = ("linear_attention", "mamba", "conv")


class CacheScales(NamedTuple):
    """What a block's keys and values are divided by before they go into FP8."""

    k: float = 1.0
    v: float = 1.0


@lru_cache(maxsize=4)
def attention_modules(layout: Layout) -> dict[int, str]:
    """By block, those that project keys and values of their own. Latent attention has none."""
    parents = ((x.block, x.name.rpartition(".")[0]) for x in layout.layers if x.in_decoder and x.role in ("k", "qkv"))
    return {block: name for block, name in parents if block is not None and name.endswith(".self_attn")}


def scale_names(module: str) -> tuple[str, str]:
    return f"{module}.k_scale", f"{module}.v_scale"


def cache_bytes(layout: Layout, context: int, cards: int = 1) -> list[int]:
    """For each block, of one sequence at 16 bits, over all cards. A head that cannot be split is copied."""
    heads = layout.count("num_attention_heads", "n_head")
    if latent := layout.count("kv_lora_rank"):
        numbers = cards * (latent + layout.count("qk_rope_head_dim"))
    elif heads and (size := layout.count("head_dim") or layout.count("hidden_size", "n_embd") // heads):
        held = max(cards, layout.count("num_key_value_heads", default=heads))
        numbers = held * (size + layout.count("v_head_dim", default=size))
    else:
        raise WorkbenchError(
            f"The config of {layout.name} gives no attention heads, so its KV cache cannot be sized. "
            "Leave out --gpu-memory."
        )
    kinds = layout.setting("layer_types")
    window = min(context, layout.count("sliding_window", default=context))
    lengths = {"sliding_attention": window} | dict.fromkeys(_WITHOUT_CACHE, 0)
    kinds = kinds if isinstance(kinds, list) and len(kinds) >= layout.blocks else [""] * layout.blocks
    return [2 * numbers * lengths.get(str(kind), context) for kind in kinds]
