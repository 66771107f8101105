"""A layout from config.json alone, for published maps that come without their weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from workbench.checkpoint.config import is_count, is_plain, stated_settings, text_setting, text_settings
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import build_layout

_NUMBERS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OPTIONAL = ("num_key_value_heads", "head_dim")
_MOST_BLOCKS = 1000


def shapes_in(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The part of a config that `layout_from` needs; None if its decoder is not one of the plain dense ones."""
    if not is_plain(config):
        return None
    stated, settings, nested = stated_settings(config), text_settings(config), "text_config" in config
    # A file that states no size at all is a fragment, and not a model of the default size.
    if not any(key in stated for key in _NUMBERS) or not (nested or stated == config):
        return None
    text = {key: settings.get(key) for key in (*_NUMBERS, *(key for key in _OPTIONAL if key in stated))}
    if not all(map(is_count, text.values())) or settings["num_hidden_layers"] > _MOST_BLOCKS:
        return None
    decoder, tied = settings["model_type"], config.get("tie_word_embeddings", settings.get("tie_word_embeddings"))
    outer = {"model_type": str(config.get("model_type")), "tie_word_embeddings": bool(tied)}
    if not nested:
        return outer | text
    return outer | {"text_config": {"model_type": decoder} | text, "vision_config": {}}


@lru_cache(maxsize=4)
def shapes_of(layout: Layout) -> dict[str, Any] | None:
    """`shapes_in` its config, if those really give this model's layers."""
    rebuilt = layout_from(layout.config)
    if rebuilt is None or (rebuilt.architecture, rebuilt.tied) != (layout.architecture, layout.tied):
        return None
    return shapes_in(layout.config)


def layout_from(config: Mapping[str, Any]) -> Layout | None:
    """The text decoder alone, without biases: a config does not give the shapes of towers."""
    if (shapes := shapes_in(config)) is None:
        return None
    blocks, hidden, inner, heads, vocabulary = (text_setting(shapes, key) for key in _NUMBERS)
    if not (head := text_setting(shapes, "head_dim")):
        return None
    shared = head * text_setting(shapes, "num_key_value_heads")
    block: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj": (heads * head, hidden),
        "self_attn.k_proj": (shared, hidden),
        "self_attn.v_proj": (shared, hidden),
        "self_attn.o_proj": (hidden, heads * head),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    if text_setting(shapes, "model_type") == "qwen3":
        block |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    root = "model.language_model" if "text_config" in shapes else "model"
    modules = {f"{root}.layers.{number}.{name}": shape for number in range(blocks) for name, shape in block.items()}
    modules |= {f"{root}.embed_tokens": (vocabulary, hidden), f"{root}.norm": (hidden,)}
    modules["lm_head"] = (vocabulary, hidden)
    tensors = (TensorInfo(f"{module}.weight", "BF16", shape) for module, shape in modules.items())
    return replace(build_layout(f"a {shapes['model_type']} model", shapes, tensors), from_shapes=True)
