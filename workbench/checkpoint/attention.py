"""A model's KV cache: its size in each block, and the blocks in which we can round it. Shapes are all that it needs."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from workbench.checkpoint.config import is_count
from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError

_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "moe", "mlp")
_SLIDING = ("sliding_attention", "hybrid_sliding", "compressed_sparse_attention", "heavily_compressed_attention")
_WINDOWS = dict.fromkeys(_SLIDING, "sliding_window") | {"chunked_attention": "attention_chunk_size"}


class CacheScales(NamedTuple):
    """What a block's keys and values are divided by before they go into FP8."""

    k: float = 1.0
    v: float = 1.0


@lru_cache(maxsize=4)
def attention_modules(layout: Layout) -> dict[int, str]:
    """Return by block the attention modules that project keys and values of their own. Latent attention has none."""
    parents = ((x.block, x.name.rpartition(".")[0]) for x in layout.layers if x.in_decoder and x.role in ("k", "qkv"))
    return {block: name for block, name in parents if block is not None and name.endswith(".self_attn")}


def scale_names(module: str) -> tuple[str, str]:
    return f"{module}.k_scale", f"{module}.v_scale"


class _States(NamedTuple):
    """One kind of entry in a block's cache."""

    numbers: int  # In one entry.
    head: int  # Numbers that cannot be split between cards. Where there are more cards than heads, heads are copied.
    tokens: int = 1  # That are pooled into one entry.
    window: int = 0  # The most entries that are kept, or 0 for no limit.

    def held(self, context: int, cards: int) -> int:
        return max(self.numbers, cards * self.head) * min(-(-context // self.tokens), self.window or context)


def cache_bytes(layout: Layout, context: int, cards: int = 1) -> list[int]:
    """Return each block's bytes for one sequence at 16 bits, over all cards."""
    passes = max(1, layout.count("num_hidden_layers") // layout.blocks)  # Some models attend several times in a block.
    return [2 * passes * sum(states.held(context, cards) for states in block) for block in _caches(layout)]


@lru_cache(maxsize=4)
def _caches(layout: Layout) -> list[list[_States]]:
    members: dict[int | None, list[Layer]] = defaultdict(list)
    for layer in layout.layers:
        if layer.kind == "linear":
            members[layer.block].append(layer)
    return [list(_block_cache(layout, block, members[block])) for block in range(layout.blocks)]


def _block_cache(layout: Layout, block: int, layers: list[Layer]) -> Iterator[_States]:
    kind = _entry(layout.setting("layer_types"), block)
    if kind is None and _entry(layout.setting("hybrid_layer_pattern"), block) == 1:  # MiMo's own code.
        kind = "sliding_attention"
    reuses = _entry(layout.setting("kv_sharing_modes"), block) == "reuse"
    reuses = reuses or block >= layout.blocks - layout.count("num_kv_shared_layers")
    attention = [layer for layer in layers if ".indexer." not in layer.name]
    modules = {part for layer in layers for part in layer.name.split(".")}
    if kind in _WITHOUT_CACHE or ("cross_attn" in modules and "self_attn" not in modules):
        return
    pooled = _entry(layout.setting("compress_rates"), str(kind))
    if not reuses:
        states = _keys_and_values(layout, block, attention)
        yield states._replace(window=layout.count(_WINDOWS.get(str(kind), "")))
        if is_count(pooled):  # Past its window, DeepSeek V4 keeps one vector as both key and value.
            yield _States(states.numbers // 2, states.head // 2, pooled)
    if "indexer" in modules:  # Sparse attention picks its tokens by further keys.
        size = layout.count("index_head_dim", "indexer_head_dim")
        yield _States(size, size, pooled if is_count(pooled) else layout.count("index_group_size", default=1))


def _keys_and_values(layout: Layout, block: int, layers: list[Layer]) -> _States:
    """Size them by the projections' shapes where those tell, since each family's config has its own words for heads."""
    if rank := layout.count("kv_lora_rank"):
        latent = next((x.rows for x in layers if "kv_a" in x.role), rank + layout.count("qk_rope_head_dim"))
        return _States(latent, latent)
    heads = layout.count("num_attention_heads", "n_head")
    if not heads:
        raise WorkbenchError(
            f"The config of {layout.name} gives no attention heads, so its KV cache cannot be sized. "
            "Leave out --gpu-memory."
        )
    size = _entry(_entry(layout.setting("per_layer_config"), block), "head_dim")
    size = size if is_count(size) else layout.count("head_dim") or layout.count("hidden_size", "n_embd") // heads
    value_size = layout.count("v_head_dim", default=size)
    numbers = layout.count("num_key_value_heads", default=heads) * (size + value_size)
    if key := next((layer for layer in layers if layer.role in ("k", "qkv")), None):
        beside = {x.role: x for x in layers if x.name.rpartition(".")[0] == key.name.rpartition(".")[0]}
        if key.role == "k":
            numbers = key.rows + beside.get("v", key).rows
        elif "o" in beside and value_size:
            numbers = key.rows - beside["o"].columns * size // value_size
    return _States(numbers, min(numbers, size + value_size))


def _entry(values: Any, key: int | str) -> Any:
    """Look up a config's list or mapping, if it is one. In a file, the keys that number blocks are padded strings."""
    if isinstance(values, dict):
        return next((value for name, value in values.items() if str(name).lstrip("0") == str(key).lstrip("0")), None)
    return values[key] if isinstance(values, list) and isinstance(key, int) and key < len(values) else None
