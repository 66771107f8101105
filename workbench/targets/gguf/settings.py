"""Whether llama.cpp would run a model, or a given GGUF file of it, with the model's own settings."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.targets.gguf import metadata
from workbench.targets.gguf.context import applied_window, sliding_window, usual_settings
from workbench.targets.gguf.files import GgufFiles

# They bound the context, or repeat what shapes say.
_WITHOUT_EFFECT = ("context_length", "vocab_size", "rope.scaling.finetuned")
# What llama.cpp takes for a key that a file lacks. Without any of the others, it does not load the file.
_DEFAULTS = {
    **{"rope.freq_base": 1e4, "rope.freq_base_swa": 1e4, "rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0},
    **{"rope.scaling.type": "linear", "attention.sliding_window": 0, "attention.sliding_window_pattern": 6},
    **{"attention.scale": 0.0, "embedding_scale": 1.0, "residual_scale": 1.0, "final_logit_softcapping": 0.0},
}
# For the other families: the keys that converters copy from a config, with the config's names for them.
_COPIED = {
    "attention.head_count": ("num_attention_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon"),
    "attention.clamp_kqv": ("clip_qkv",),
    "attention.scale": ("attention_multiplier",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logit_scale", "logits_scaling"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "use_parallel_residual": ("use_parallel_residual",),
}
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "activation", "mlp_hidden_act")
# What llama.cpp has built in for other architectures, under the config's names.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "deepseek2": {"rope_interleave": True},
    "starcoder": {"scale_attn_weights": True},
    "olmoe": {"norm_topk_prob": False, "clip_qkv": None},
    **{name: {"norm_topk_prob": True} for name in ("qwen3next", "qwen3moe", "qwen3vlmoe")},
}
_READ_YARN = ("grok", "mistral3")


def require_runnable(layout: Layout, architecture: str = "") -> None:
    """Refuse a model that llama.cpp computes otherwise, whichever file of this architecture it is given."""
    if reason := why_not_runnable(layout, architecture):
        raise WorkbenchError(
            f"llama.cpp would not run {layout.name} as transformers does, with any GGUF file, since {reason}. "
            "Use the autoround target, which transformers runs."
        )


def why_not_runnable(layout: Layout, architecture: str) -> str | None:
    if metadata.is_known(layout):
        return metadata.why_not_built(layout)
    return next(_obstacles(layout, architecture), None) if architecture else None


def _obstacles(layout: Layout, architecture: str) -> Iterator[str]:
    """For a family that we do not know, llama.cpp is taken to have the activation that is usual for it."""
    usual, rope = usual_settings(layout), metadata.rope_of(layout)
    for key in _ACTIVATIONS:
        if isinstance(usual.get(key), str) and _activation(layout.setting(key) or usual[key]) != _activation(
            usual[key]
        ):
            yield metadata.differs(key, layout.setting(key), usual[key])
    for key, value in _BUILT_IN.get(architecture, {}).items():
        if layout.settings.get(key, value) != value:
            yield metadata.differs(key, layout.setting(key), value)
    if layout.setting("is_causal") is False or layout.setting("use_bidirectional_attention") in (True, "all"):
        yield "it attends in both directions"
    if architecture == "smollm3" and layout.setting("no_rope_layers"):
        every_fourth = [int((block + 1) % 4 > 0) for block in range(layout.blocks)]
        if layout.setting("no_rope_layers")[: layout.blocks] != every_fourth:
            yield metadata.differs("no_rope_layers", layout.setting("no_rope_layers"), every_fourth)
    if layout.decoder_type == "deepseek_v2" and layout.setting("norm_topk_prob"):
        yield "llama.cpp applies its norm_topk_prob, which transformers ignores for this family"
    if architecture == "exaone4" and bool(sliding_window(layout)) != (layout.blocks == 64):
        yield "llama.cpp gives sliding and rope-free blocks to just those models of this family that have 64 blocks"
    if architecture == "gemma2":
        width = layout.count("hidden_size") // layout.count("num_attention_heads")
        scalar = width if layout.blocks == 46 else layout.setting("head_dim")  # It knows the 27B model by its depth.
        if layout.setting("query_pre_attn_scalar") != scalar:
            yield metadata.differs("query_pre_attn_scalar", layout.setting("query_pre_attn_scalar"), scalar)
    if rope["rope_type"] == "yarn" and architecture not in _READ_YARN:
        yield from metadata.yarn_obstacles(rope, rope.get("factor") or 1)


def _activation(name: object) -> str:
    """The forms of GELU differ by less than rounding to 8 bits does."""
    return "gelu" if str(name).startswith("gelu") else str(name).replace("swish", "silu")


def unstated_settings(layout: Layout) -> dict[str, int]:
    """Return keys for what transformers has built in, and the converter states only if the config does."""
    return {"expert_gating_func": ExpertGatingFuncType.SIGMOID.value} if layout.decoder_type == "deepseek_v3" else {}


def require_same_settings(files: GgufFiles, layout: Layout, remedy: str, mended: Collection[str] = ()) -> None:
    """We measure a file under the source's config. The `mended` keys are not taken from this file."""
    if changed := [key for key in changed_settings(files, layout) if key.partition(".")[2] not in mended]:
        raise WorkbenchError(
            f"The settings of {files.path} differ from those of {layout.name} in {', '.join(changed[:4])}, so "
            f"llama.cpp would run it as another model. {remedy}"
        )


def changed_settings(files: GgufFiles, layout: Layout) -> list[str]:
    """Return the keys and rope tensors in which the file differs from the model, unless `why_not_runnable`."""
    theirs, rope = dict(files.settings), metadata.rope_of(layout)
    if theirs.get("rope.scaling.type") == "none":
        theirs |= {"rope.scaling.type": "linear", "rope.scaling.factor": 1.0}
    assumed = _DEFAULTS | {"rope.scaling.original_context_length": theirs.get("context_length")}
    if metadata.is_known(layout) and files.architecture == metadata.architecture_of(layout):
        idle = {*_WITHOUT_EFFECT, *([] if files.architecture == "gemma3" else ["attention.sliding_window"])}
        idle |= {"rope.scaling.original_context_length"} if rope["rope_type"] in metadata.UNSCALED else set()
        changed = [x for x in _changed(_DEFAULTS | metadata.hyperparameters(layout), assumed | theirs) if x not in idle]
    else:
        theirs = {key: value for key, value in theirs.items() if value or value is False}
        assumed = {key: value for key, value in assumed.items() if key.startswith("rope.") and "swa" not in key}
        assumed["expert_gating_func"] = ExpertGatingFuncType.SOFTMAX.value
        changed = _changed(_copied_settings(files, layout) | unstated_settings(layout), assumed | theirs)
    expected = metadata.rope_tensors(layout)
    # Gemma 4 leaves some pairs unrotated by means of such a tensor.
    held = () if rope["rope_type"] == "proportional" else (name for name in files.listed if name.startswith("rope_"))
    tensors = [name for name in sorted({*expected, *held}) if not _holds(files, name, expected.get(name))]
    return [*(f"{files.architecture}.{key}" for key in changed), *tensors]


def _holds(files: GgufFiles, name: str, expected: np.ndarray | None) -> bool:
    if expected is None or name not in files.listed:
        return False
    values = files.values(name).numpy().ravel()
    return values.shape == expected.shape and np.allclose(values, expected, 1e-3)


def _copied_settings(files: GgufFiles, layout: Layout) -> dict[str, Any]:
    found = {key: (layout.setting(name) for name in names) for key, names in _COPIED.items()}
    ours = {key: next((x for x in values if x is not None), None) for key, values in found.items()}
    # Where the model has no cap at all, a file that has one differs.
    ours |= {key: 0.0 for key in _COPIED if "softcapping" in key and layout.settings.get(key, 1) is None}
    if applied_window(files.architecture, files.settings):
        ours["attention.sliding_window"] = sliding_window(layout) or None
    rope, by_kind = metadata.rope_of(layout), layout.setting("rope_parameters") or {}
    if rope.get("alpha"):  # Hunyuan's converter folds this into the base.
        return ours
    ours["rope.freq_base"] = rope["rope_theta"]
    ours["rope.freq_base_swa"] = (by_kind.get("sliding_attention") or {}).get("rope_theta")
    if rope["rope_type"] in ("linear", "yarn") and rope.get("factor") != 1:
        ours |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope.get("factor")}
    elif rope["rope_type"] in metadata.UNSCALED:
        ours["rope.scaling.factor"] = 1.0
    if rope["rope_type"] in ("yarn", "longrope"):
        ours["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] != "proportional" and rope.get("partial_rotary_factor") and not layout.count("kv_lora_rank"):
        size = layout.count("head_dim") or layout.count("hidden_size") // layout.count("num_attention_heads", default=1)
        ours["rope.dimension_count"] = int(size * rope["partial_rotary_factor"])
    return ours


def _changed(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """Among the keys that both have. Values by block are not compared."""

    def differ(one: Any, other: Any) -> bool:
        if isinstance(one, int | float) and isinstance(other, int | float):
            return not math.isclose(one, other, rel_tol=1e-5)
        return isinstance(one, str) and isinstance(other, str) and one != other

    return [key for key in ours if differ(ours[key], theirs.get(key))]
