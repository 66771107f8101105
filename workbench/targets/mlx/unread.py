"""The settings of a config that mlx-lm (0.32) passes over in silence, so that it would run another model.

They were found by changing each setting of a tiny model of every known type, and comparing the two runtimes' logits.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from workbench.checkpoint.layout import Layout

# mlx-lm has one activation for each type. The approximations of GELU differ by less than 16-bit rounding.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_ACTIVATIONS = {
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gptj", "phi", "starcoder2"), _GELUS),
    "nemotron": ("relu2",),
}
_UNSCALED_ROPE = (
    *("cohere", "ernie4_5", "gemma", "gemma2", "glm4", "glm4_moe", "helium", "mixtral", "muse_glimmer_text", "phi"),
    *("qwen2_moe", "qwen3_moe", "stablelm", "starcoder2"),
)
# Dynamic scaling changes nothing within the declared context, and text has the same position on each axis of mrope.
_PLAIN_ROPES = ("default", "dynamic", "mrope")
# The one value that mlx-lm computes with. A setting that is null or absent has it too.
_FIXED: dict[str, dict[str, Any]] = {
    **{name: {"rope_interleave": True} for name in ("deepseek_v3", "glm4_moe_lite")},
    **{name: {"layer_norm_epsilon": 1e-5} for name in ("mamba", "falcon_mamba")},
    "gemma3_text": {"final_logit_softcapping": None, "use_bidirectional_attention": False},
    "gpt2": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    "olmoe": {"clip_qkv": None},
    "qwen2_moe": {"norm_topk_prob": False},
}
# In mlx-lm these slide only where the file itself lists `layer_types`, and fail unless one block has full attention.
_SLIDING_IF_LISTED = ("mistral", "ministral", "ministral3", "smollm3")
_NOT_SLIDING = (
    *("gemma2", "mixtral", "phi3", "starcoder2", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
)
_RUN_AS_LLAMA = ("llava", "mistral3")


def why_misread(layout: Layout) -> str | None:
    if (setting := next(_unread(layout), None)) is None:
        return None
    return (
        f"mlx-lm would load {layout.name} and compute something else, since for {layout.model_type} it ignores "
        f"{setting}. Use another target, such as gguf."
    )


def ignored_window(layout: Layout) -> int | None:
    """Return the sliding window, if mlx-lm attends past it within the context that the config declares."""
    window, kinds = layout.count("sliding_window"), layout.setting("layer_types") or ()
    text = layout.config.get("text_config") or layout.config
    unlisted = layout.decoder_type in _SLIDING_IF_LISTED and "full_attention" not in (text.get("layer_types") or ())
    if not (window and "sliding_attention" in kinds and (unlisted or layout.decoder_type in _NOT_SLIDING)):
        return None
    return window if window < layout.count("max_position_embeddings", default=window + 1) else None


def with_right_context(config: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Declare only the context in which mlx-lm computes what the source does."""
    if not (window := ignored_window(layout)):
        return dict(config)
    if isinstance(text := config.get("text_config"), dict):
        config = {**config, "text_config": with_right_context(text, layout)}
    return {**config, "max_position_embeddings": window}


def _unread(layout: Layout) -> Iterator[str]:
    kind = layout.decoder_type
    if layout.model_type in _RUN_AS_LLAMA and kind not in ("llama", "mistral", "ministral", "ministral3"):
        yield f"that the text decoder is {kind}"
    activation = next(filter(None, map(layout.setting, ("hidden_activation", "hidden_act", "activation_function"))), "")
    if activation and activation not in _ACTIVATIONS.get(kind, ("silu", "swish")):
        yield f"the activation {activation}"
    for key, fixed in _FIXED.get(kind, {}).items():
        if layout.setting(key) not in (None, fixed):
            yield f"{key} = {layout.setting(key)}"
    ropes = _ropes(layout)
    if kind == "olmo3" and len({rope.get("rope_theta") for rope in ropes}) > 1:
        yield "the second rope_theta"
    for rope in ropes:
        scaling = rope.get("rope_type") or rope.get("type") or "default"
        if scaling not in _PLAIN_ROPES and kind in _UNSCALED_ROPE:
            yield f"{scaling} in rope_scaling"
        if scaling == "yarn" and not _is_usual_yarn(rope):
            yield "attention_factor and truncate in rope_scaling"
        if scaling == "longrope" and ignored_window(layout):  # It scales by the declared context, which has to stay.
            yield "the sliding window"


def _ropes(layout: Layout) -> list[Mapping[str, Any]]:
    """Return the rotary settings: one set, or one for each kind of attention."""
    rope = layout.setting("rope_parameters") or layout.setting("rope_scaling")
    if not isinstance(rope, Mapping):
        return []
    return [own for own in rope.values() if isinstance(own, Mapping)] or [rope]


def _is_usual_yarn(rope: Mapping[str, Any]) -> bool:
    """Whether the settings are those that mlx-lm derives from the factor."""
    growth = 0.1 * math.log(max(rope.get("factor") or 1, 1))
    derived = (1 + growth * (rope.get("mscale") or 1)) / (1 + growth * (rope.get("mscale_all_dim") or 0))
    return rope.get("truncate", True) and math.isclose(rope.get("attention_factor") or derived, derived, rel_tol=1e-3)
