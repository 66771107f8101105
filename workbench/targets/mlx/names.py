"""What mlx-lm calls things after each model's `sanitize`, and the config keys that it reads."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.checkpoint.config import omitted_defaults, text_settings
from workbench.checkpoint.families import NUMBERED_PROJECTIONS

VISION_FILE = "optiq/optiq_vision.safetensors"
# mlx-lm and mlx-vlm refuse tensors that they do not build, such as `mtp.*`. Neither looks here.
UNUSED_FILE = "unused/unused.safetensors"

_NESTED = (("model.language_model.", "language_model.model."), ("lm_head", "language_model.lm_head"))
_SAME = (
    *("llama", "mistral", "mixtral", "smollm3", "phi3", "olmoe", "granite", "granitemoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "deepseek_v3", "kimi_k2"),
    *("cohere", "ernie4_5", "falcon_mamba", "glm4", "glm4_moe_lite", "gptj", "helium", "hunyuan_v1_dense", "internlm3"),
    *("laguna", "mamba", "ministral3", "nemotron", "olmo2", "olmo3", "phi", "seed_oss", "stablelm", "starcoder2"),
    *("gemma4_text", "glm4_moe"),
)

# By model_type: beginnings of our names, and what MLX has in their place.
RENAMES: dict[str, tuple[tuple[str, str], ...]] = {
    **dict.fromkeys(_SAME, ()),
    **dict.fromkeys(("gemma3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _NESTED),
    **dict.fromkeys(("gemma4", "llava", "muse_glimmer"), _NESTED),
    "gpt2": (("transformer.", "model."),),
    "mage_vl": (("model.language_model.", "model."),),  # mlx-optiq adds this model to mlx-lm.
}

_EXPERT = re.compile(r"\.experts\.\d+\.(\w+)$")


def stacked_experts(model_type: str) -> str:
    """What stands in the place of `.experts.N.`."""
    return ".experts.switch_glu." if model_type.startswith("gemma4") else ".switch_mlp."


def mlx_name(model_type: str, name: str) -> str:
    """Of a module or a tensor. All experts of a block share one name a projection."""
    name = _EXPERT.sub(lambda found: stacked_experts(model_type) + NUMBERED_PROJECTIONS.get(found[1], found[1]), name)
    for ours, theirs in RENAMES.get(model_type, ()):
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name


def our_name(model_type: str, name: str) -> str:
    """The inverse of `mlx_name`, except that stacked experts stay stacked."""
    for ours, theirs in RENAMES.get(model_type, ()):
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name


def sidecar_name(name: str) -> str:
    return re.sub(r"^visual\.", "vision_tower.", name.removeprefix("model."))


def is_channel_first(name: str, shape: tuple[int, ...]) -> bool:
    """Whether this is one of the convolutions that the sidecar holds with its channels last."""
    return name.endswith(("patch_embed.proj.weight", "patch_conv.weight")) and len(shape) > 3 and shape[1] == 3


def readable_config(config: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """Add transformers' defaults, and the older spellings that mlx-lm reads. It would silently take its own."""
    settings, defaults = text_settings(config), omitted_defaults(config)
    if isinstance(text := config.get("text_config"), dict):
        outer = {"vocab_size": settings["vocab_size"]} if "vocab_size" in settings else {}
        return outer | dict(config) | {"text_config": _with_older_keys(text | defaults, settings, tied)}
    return _with_older_keys({**config, **defaults}, settings, tied)


def _with_older_keys(config: Mapping[str, Any], settings: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    older: dict[str, Any] = {}
    rope = settings.get("rope_parameters") or {}
    kinds = settings.get("layer_types") or []
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else None
    if "linear_attention" in kinds:
        older["full_attention_interval"] = period
    if "sliding_attention" in rope:
        older["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        older["sliding_window_pattern"] = period
        rope = rope.get("full_attention") or {}
    older |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if (kind := rope.get("rope_type", "default")) != "default":
        older["rope_scaling"] = {"type": kind, **rope}
    if config.get("model_type") == "qwen3_moe":
        older["num_experts"] = config.get("num_local_experts")
    if config.get("model_type") in ("qwen3_moe", "glm4_moe") and config.get("num_attention_heads"):
        older["head_dim"] = config.get("hidden_size", 0) // config["num_attention_heads"]
    if config.get("model_type") == "glm4_moe":
        config = {"rope_scaling": None, **config}
    older["n_ctx"] = config.get("n_positions")
    missing = {key: value for key, value in older.items() if value is not None and config.get(key) is None}
    return dict(config) | missing | {"tie_word_embeddings": tied}
