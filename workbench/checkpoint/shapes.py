"""A layout from config.json alone, for published maps that come without their weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from workbench.checkpoint.families import PLAIN_DECODERS, family_of
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout, text_setting
from workbench.checkpoint.recognise import build_layout

# Vision-language models that keep a plain decoder under `model.language_model`.
_NESTING = ("mage_vl", "mistral3", "llava", "llava_next", "llava_onevision", "internvl")
_NUMBERS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OPTIONAL = ("num_key_value_heads", "head_dim")
_MOST_BLOCKS = 1000


def shapes_in(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The part of a config that `layout_from` needs; None if its decoder is not one of the plain dense ones."""
    text = {key: text_setting(config, key) for key in (*_NUMBERS, *_OPTIONAL)}
    text = {key: value for key, value in text.items() if value is not None or key in _NUMBERS}
    decoder = text_setting(config, "model_type")
    if decoder not in PLAIN_DECODERS or not all(type(value) is int and 0 < value < 2**31 for value in text.values()):
        return None
    nested = "text_config" in config
    known = _NESTING if nested else PLAIN_DECODERS
    if text["num_hidden_layers"] > _MOST_BLOCKS or config.get("model_type") not in known:
        return None
    tied = config.get("tie_word_embeddings", text_setting(config, "tie_word_embeddings"))
    tied = family_of(decoder).tied if tied is None else tied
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
    head = text_setting(shapes, "head_dim") or hidden // heads
    if not head:
        return None
    shared = head * (text_setting(shapes, "num_key_value_heads") or heads)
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
