"""The families whose GGUF files we describe ourselves, with all that is peculiar to each one's text model.

Their vision and audio towers are in mmproj.py. Importing this imports neither torch nor the `gguf` package.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from workbench.checkpoint.layout import Layout

Settings = Mapping[str, Any]  # The text decoder's config as transformers runs it.
# By GGUF's key without its prefix: the name of a setting, a function of the settings, or a constant. None is not
# written.
Keys = Mapping[str, str | Callable[[Settings], Any] | int]

SLIDING, FULL = "sliding_attention", "full_attention"
SOFTMAX, SIGMOID = 1, 2  # As `expert_gating_func`.
GEMMA_PERIOD = 6  # Unless the file says otherwise, every sixth block has full attention.


class Family(NamedTuple):
    architecture: str
    keys: Keys  # Besides those that every rope has.
    fixed: Mapping[str, tuple[Any, ...]]  # Settings that llama.cpp has built in, with the values that mean the same.
    ropes: tuple[str, ...] = ("linear", "yarn")  # The scalings that llama.cpp applies.
    obstacles: Callable[[Layout, Settings], Iterator[str]] | None = None  # Yields what else it would run otherwise.
    decoders: tuple[str, ...] = ()  # For a model with towers, the types that its text decoder may have.
    read_as: Callable[[Settings], Settings] | None = None  # Turns its config into one that transformers knows.
    needs_head: bool = False  # llama.cpp does not take the embedding in its place.
    keeps_predictor: bool = False  # A multi-token predictor becomes further blocks.
    interleaves: bool = False  # llama.cpp rotates neighbouring rows of q and k, and transformers a head's two halves.
    weaves_experts: bool = False  # In an expert, the rows of gate and up take turns.
    centred_norms: bool = False  # They multiply by one more than their weights.
    named_as: str | None = None  # An architecture with the same tensors, if the `gguf` package lacks this one.
    in_blocks: tuple[str, ...] = ()  # If all blocks are alike, their tensors. One of the names between bars is enough.


def family_of(layout: Layout) -> Family | None:
    family = FAMILIES.get(layout.model_type)
    return family if family and layout.decoder_type in (family.decoders or (layout.model_type,)) else None


def differs(key: str, ours: Any, theirs: Any) -> str:
    return f"its {key} is {json.dumps(ours)}, where llama.cpp uses {json.dumps(theirs)}"


def rope_in(settings: Settings) -> Settings:
    """Return the rope of the blocks with full attention."""
    rope = settings.get("rope_parameters") or {}
    return rope.get(FULL) or rope


def head_size(settings: Settings) -> int:
    return settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]


def _rotated(settings: Settings) -> int:
    return int(head_size(settings) * rope_in(settings).get("partial_rotary_factor", 1))


def _blocks_of(kind: str) -> Callable[[Settings], list[bool]]:
    return lambda settings: [own == kind for own in settings["layer_types"]]


def _period(settings: Settings) -> int:
    return [*settings["layer_types"], FULL].index(FULL) + 1


def dense_blocks(settings: Settings) -> int:
    """Count the blocks before the first with experts."""
    kinds = settings.get("mlp_layer_types")
    return [*kinds, "sparse"].index("sparse") if kinds else settings["first_k_dense_replace"]


def _sliding_rope(settings: Settings) -> Settings:
    return settings["rope_parameters"][SLIDING]


def _in_rope(key: str, factor: float = 1) -> Callable[[Settings], float | None]:
    return lambda settings: factor * rope_in(settings)[key] if rope_in(settings).get(key) else None


_DECODER: Keys = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": lambda s: s["num_key_value_heads"] or s["num_attention_heads"],
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_SIZED: Keys = {**_DECODER, "attention.key_length": "head_dim", "attention.value_length": "head_dim"}
_LLAMA_KEYS: Keys = {"vocab_size": "vocab_size", "rope.dimension_count": head_size}
_EXPERTS: Keys = {
    "expert_count": lambda s: s.get("num_local_experts") or s.get("num_experts") or s["n_routed_experts"],
    "expert_used_count": "num_experts_per_tok",
}
_SMALL_EXPERTS: Keys = {**_EXPERTS, "expert_feed_forward_length": "moe_intermediate_size"}
_SHARED_EXPERT: Keys = {**_SMALL_EXPERTS, "expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_GROUPED_EXPERTS: Keys = {
    **_SMALL_EXPERTS,
    **{"expert_group_count": "n_group", "expert_group_used_count": "topk_group", "expert_gating_func": SIGMOID},
}
_DEEPSEEK_EXPERTS: Keys = {
    **_GROUPED_EXPERTS,
    **{"leading_dense_block_count": dense_blocks, "expert_shared_count": "n_shared_experts"},
    **{"expert_weights_scale": "routed_scaling_factor", "expert_weights_norm": lambda s: bool(s["norm_topk_prob"])},
}

_SILU = {"hidden_act": ("silu", "swish")}
GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_UNBIASED = {"attention_bias": (False,)}
_ALL_SPARSE = {"decoder_sparse_step": (1, None), "mlp_only_layers": ([], None)}

_PLAIN_BLOCK = (
    *("attn_norm", "attn_q|attn_qkv", "attn_k|attn_qkv", "attn_v|attn_qkv", "attn_output", "ffn_norm"),
    *("ffn_up|ffn_up_exps|ffn_gate_up_exps", "ffn_down|ffn_down_exps", "ffn_gate_inp|ffn_down"),
)
_GATED_BLOCK = (*_PLAIN_BLOCK, "ffn_gate|ffn_gate_exps|ffn_gate_up_exps")
_NORMED_BLOCK = (*_GATED_BLOCK, "attn_q_norm", "attn_k_norm")


def _unless_usual_heads(layout: Layout, settings: Settings) -> Iterator[str]:
    if head_size(settings) != (usual := settings["hidden_size"] // settings["num_attention_heads"]):
        yield differs("head_dim", head_size(settings), usual)


# Llama and its relatives.

_LLAMA = Family(
    "llama", {**_SIZED, **_LLAMA_KEYS}, _SILU, ("linear", "yarn", "llama3"), interleaves=True, in_blocks=_GATED_BLOCK
)
_MISTRAL_3 = _LLAMA._replace(
    architecture="mistral3",
    ropes=("linear", "yarn"),
    keys={
        **_LLAMA.keys,
        "rope.scaling.yarn_log_multiplier": _in_rope("mscale_all_dim"),
        "attention.temperature_scale": _in_rope("llama_4_scaling_beta"),
        "rope.scaling.original_context_length": lambda s: rope_in(s).get("original_max_position_embeddings"),
    },
)
_GRANITE = _LLAMA._replace(
    architecture="granite",
    ropes=("linear", "yarn"),
    obstacles=_unless_usual_heads,
    keys={
        **_DECODER,
        **_LLAMA_KEYS,
        **{"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"},
        **{"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"},
    },
)
_GRANITE_MOE = _GRANITE._replace(architecture="granitemoe", keys={**_GRANITE.keys, **_EXPERTS})
_GRANITE_SHARED: Keys = {"expert_shared_feed_forward_length": lambda s: s["shared_intermediate_size"] or None}
_PHI_3_KEYS: Keys = {
    **_DECODER,
    "attention.sliding_window": lambda s: s["sliding_window"] or 0,
    "rope.dimension_count": _rotated,
    "rope.scaling.original_context_length": lambda s: (
        rope_in(s).get("original_max_position_embeddings") or s["original_max_position_embeddings"]
    ),
}
_GPT2 = Family(
    "gpt2",
    {
        **{"block_count": "n_layer", "context_length": "n_positions", "embedding_length": "n_embd"},
        **{"attention.head_count": "n_head", "attention.layer_norm_epsilon": "layer_norm_epsilon"},
        "feed_forward_length": lambda s: s["n_inner"] or 4 * s["n_embd"],
    },
    {"activation_function": GELU, "scale_attn_weights": (True,), "add_cross_attention": (False,)}
    | {"scale_attn_by_inverse_layer_idx": (False,)},
    ropes=(),
    in_blocks=_PLAIN_BLOCK,
)


# Qwen.


def _sections(*usual: int) -> Keys:
    return {"rope.dimension_sections": lambda s: [*rope_in(s).get("mrope_section", usual), 0][:4]}


def _unless_square_state(layout: Layout, settings: Settings) -> Iterator[str]:
    if settings["linear_value_head_dim"] != settings["linear_key_head_dim"]:
        yield differs("linear_value_head_dim", settings["linear_value_head_dim"], settings["linear_key_head_dim"])


_QWEN_2 = Family("qwen2", _SIZED, _SILU, obstacles=_unless_usual_heads, in_blocks=_GATED_BLOCK)
_QWEN_2_MOE = _QWEN_2._replace(
    architecture="qwen2moe",
    keys={**_SIZED, **_SHARED_EXPERT},
    fixed=_SILU | _ALL_SPARSE | {"norm_topk_prob": (False,)},
    needs_head=True,
)
_QWEN_3 = Family("qwen3", _SIZED, _SILU | _UNBIASED, in_blocks=_NORMED_BLOCK)
_NORMED_ROUTER = _SILU | _UNBIASED | _ALL_SPARSE | {"norm_topk_prob": (True, None)}
_QWEN_3_MOE = Family("qwen3moe", {**_SIZED, **_SMALL_EXPERTS}, _NORMED_ROUTER, in_blocks=_NORMED_BLOCK)
_DEEPSTACK: Keys = {
    **_sections(24, 20, 20),
    "n_deepstack_layers": lambda s: len(s["vision_config"]["deepstack_visual_indexes"]),
}
_LINEAR_ATTENTION: Keys = {
    **_SIZED,
    **{"ssm.conv_kernel": "linear_conv_kernel_dim", "ssm.state_size": "linear_key_head_dim"},
    **{"ssm.group_count": "linear_num_key_heads", "ssm.time_step_rank": "linear_num_value_heads"},
    "ssm.inner_size": lambda s: s["linear_value_head_dim"] * s["linear_num_value_heads"],
    "attention.recurrent_layers": lambda s: _blocks_of("linear_attention")(s) + [False] * s["predictor_blocks"],
    "full_attention_interval": _period,
    "rope.dimension_count": _rotated,
}
_QWEN_3_NEXT = Family(
    "qwen3next",
    {**_LINEAR_ATTENTION, **_SHARED_EXPERT},
    _NORMED_ROUTER,
    obstacles=_unless_square_state,
    keeps_predictor=True,
    centred_norms=True,
)
_QWEN_3_5 = _QWEN_3_NEXT._replace(architecture="qwen35", keys={**_LINEAR_ATTENTION, **_sections(11, 11, 10)})
_QWEN_3_5_MOE = _QWEN_3_5._replace(architecture="qwen35moe", keys={**_QWEN_3_5.keys, **_SHARED_EXPERT})


# Gemma.


def _unless_plain_sliding_rope(settings: Settings) -> Iterator[str]:
    if SLIDING in settings["layer_types"] and _sliding_rope(settings)["rope_type"] != "default":
        yield "it scales the rope of its sliding blocks, which llama.cpp does not"


def _gemma_3_obstacles(layout: Layout, settings: Settings) -> Iterator[str]:
    full, period = _blocks_of(FULL)(settings), _period(settings)
    if not any(full) or full != [(block + 1) % period == 0 for block in range(settings["num_hidden_layers"])]:
        yield "its layer_types do not have full attention at even steps, as llama.cpp needs"
    if not 0 < settings["query_pre_attn_scalar"] < math.inf:
        yield "its query_pre_attn_scalar is not a positive number"
    yield from _unless_plain_sliding_rope(settings)
    if settings["attn_logit_softcapping"]:
        yield "it has an attn_logit_softcapping, which llama.cpp does not apply to Gemma 3"
    if settings["final_logit_softcapping"] and layout.model_type == "gemma3":
        yield "llama.cpp would apply its final_logit_softcapping, which transformers ignores in a model with vision"


def _by_block(settings: Settings, key: str) -> list[int]:
    own = {int(block): values for block, values in (settings.get("per_layer_config") or {}).items()}
    return [own.get(block, {}).get(key, settings[key]) for block in range(settings["num_hidden_layers"])]


def _one_or_each(values: list[int]) -> int | list[int]:
    return values if len(set(values)) > 1 else values[0]


def full_head_size(settings: Settings) -> int:
    """Gemma 4's last block always has full attention, whose heads are wider."""
    return _by_block(settings, "head_dim")[-1]


def _gemma_4_widths(settings: Settings) -> int | list[int]:
    shared, width = settings["num_kv_shared_layers"], settings["intermediate_size"]
    own = settings["num_hidden_layers"] - shared
    return _one_or_each([width] * own + [width * (1 + settings["use_double_wide_mlp"])] * shared)


def _gemma_4_obstacles(layout: Layout, settings: Settings) -> Iterator[str]:
    own = settings["layer_types"][: settings["num_hidden_layers"] - settings["num_kv_shared_layers"]]
    if len(own) < 2 or (settings["num_kv_shared_layers"] and own[-2:] != [SLIDING, FULL]):
        yield "its last blocks with keys of their own are not a sliding and a full one, as llama.cpp needs"
    if settings["hidden_size_per_layer_input"] and settings["vocab_size_per_layer_input"] != settings["vocab_size"]:
        yield differs("vocab_size_per_layer_input", settings["vocab_size_per_layer_input"], settings["vocab_size"])
    yield from _unless_plain_sliding_rope(settings)


_GEMMA_3 = Family(
    "gemma3",
    {
        **_SIZED,
        "rope.freq_base_swa": lambda s: _sliding_rope(s)["rope_theta"],
        "attention.sliding_window": lambda s: s["sliding_window"] if SLIDING in s["layer_types"] else None,
        "attention.sliding_window_pattern": lambda s: None if _period(s) in (1, GEMMA_PERIOD) else _period(s),
        "final_logit_softcapping": lambda s: s["final_logit_softcapping"] or None,
    },
    _UNBIASED | {"hidden_activation": GELU, "use_bidirectional_attention": (False, None)},
    obstacles=_gemma_3_obstacles,
    centred_norms=True,
    in_blocks=(*_NORMED_BLOCK, "post_attention_norm", "post_ffw_norm"),
)
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_GEMMA_4 = Family(
    "gemma4",
    {
        **_DECODER,
        **dict.fromkeys(_HEAD_SIZES, full_head_size),
        **{f"{key}_swa": "head_dim" for key in _HEAD_SIZES},
        "feed_forward_length": _gemma_4_widths,
        "attention.head_count_kv": lambda s: _one_or_each(_by_block(s, "num_key_value_heads")),
        "rope.freq_base_swa": lambda s: _sliding_rope(s)["rope_theta"],
        **{"attention.sliding_window": "sliding_window", "attention.sliding_window_pattern": _blocks_of(SLIDING)},
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": lambda s: s["hidden_size_per_layer_input"] or 0,
        "final_logit_softcapping": lambda s: s["final_logit_softcapping"] or 0,  # Unless told, llama.cpp caps at 30.
        **{"expert_count": "num_experts", "expert_used_count": "top_k_experts"},
        "expert_feed_forward_length": "moe_intermediate_size",
    },
    _UNBIASED | {"hidden_activation": GELU, "use_bidirectional_attention": (None, "vision")},
    ropes=("proportional",),
    obstacles=_gemma_4_obstacles,
)


# DeepSeek, and the mixtures that route as it does.


def _deepseek_obstacles(layout: Layout, settings: Settings) -> Iterator[str]:
    if rope_in(settings)["rope_type"] == "yarn" and not rope_in(settings).get("mscale_all_dim"):
        yield "its yarn rope has no mscale_all_dim, without which llama.cpp scales attention otherwise"
    if "dense" in (settings.get("mlp_layer_types") or [])[dense_blocks(settings) :]:
        yield "it has a dense block after one with experts, which llama.cpp does not allow"
    if (size := settings.get("index_head_dim", 64)) < 64 or size & (size - 1):
        yield "its index_head_dim is no power of two from 64 up, as llama.cpp needs"
    if settings["q_lora_rank"] and settings["num_hidden_layers"] in (26, 27):
        yield "it has a q_lora_rank, which llama.cpp ignores at the depth of DeepSeek-V2-Lite"


_DEEPSEEK = Family(
    "deepseek2",
    {
        **_DECODER,
        **_DEEPSEEK_EXPERTS,
        "vocab_size": "vocab_size",
        # llama.cpp attends to the latent itself, as to one wide head.
        **{"attention.head_count_kv": 1, "attention.value_length": "kv_lora_rank"},
        "attention.key_length": lambda s: s["kv_lora_rank"] + s["qk_rope_head_dim"],
        "attention.key_length_mla": lambda s: s["qk_nope_head_dim"] + s["qk_rope_head_dim"],
        "attention.value_length_mla": "v_head_dim",
        **{"attention.q_lora_rank": lambda s: s["q_lora_rank"] or 0, "attention.kv_lora_rank": "kv_lora_rank"},
        "rope.dimension_count": "qk_rope_head_dim",
        "rope.scaling.yarn_log_multiplier": _in_rope("mscale_all_dim", 0.1),
    },
    _SILU | _UNBIASED | {"rope_interleave": (True, None)},
    ropes=("yarn",),
    obstacles=_deepseek_obstacles,
)
_DEEPSEEK_3_2 = _DEEPSEEK._replace(
    architecture="deepseek32",
    keys={
        **_DEEPSEEK.keys,
        **{"attention.indexer.head_count": "index_n_heads", "attention.indexer.key_length": "index_head_dim"},
        "attention.indexer.top_k": "index_topk",
    },
    keeps_predictor=True,
    named_as="glm-dsa",
)
_GLM_4_MOE = Family(
    "glm4moe", {**_SIZED, **_DEEPSEEK_EXPERTS, "rope.dimension_count": _rotated}, _SILU, keeps_predictor=True
)


def _mimo_slides(settings: Settings) -> list[int]:
    return [*map(int, _blocks_of(SLIDING)(settings)), *[1] * settings["predictor_blocks"]]


def _mimo_heads(settings: Settings) -> list[int]:
    heads = settings["num_key_value_heads"]
    return [settings.get("swa_num_key_value_heads", 2 * heads) if x else heads for x in _mimo_slides(settings)]


def _as_mimo_flash(config: Settings) -> Settings:
    """MiMo-V2.5 is the network of MiMo-V2-Flash, with a config for its own code."""
    rope = {"rope_type": "default", "partial_rotary_factor": config["partial_rotary_factor"]}
    return {key: value for key, value in config.items() if key not in ("sliding_window_size", "rope_scaling")} | {
        "model_type": "mimo_v2_flash",
        "layer_types": [SLIDING if slides else FULL for slides in config["hybrid_layer_pattern"]],
        "rms_norm_eps": config["layernorm_epsilon"],
        "attention_value_scale": config.get("attention_value_scale"),
        "rope_parameters": {
            FULL: rope | (config.get("rope_scaling") or {}) | {"rope_theta": config["rope_theta"]},
            SLIDING: rope | {"rope_theta": config["swa_rope_theta"]},
        },
    }


_MIMO = Family(
    "mimo2",
    {
        **_SIZED,
        **_GROUPED_EXPERTS,
        **{"attention.head_count_kv": _mimo_heads, "attention.value_length": "v_head_dim"},
        **{"attention.sliding_window": "sliding_window", "attention.sliding_window_pattern": _mimo_slides},
        **{"attention.value_scale": "attention_value_scale", "rope.dimension_count": _rotated},
        "rope.freq_base_swa": lambda s: _sliding_rope(s)["rope_theta"],
    },
    _SILU | {"norm_topk_prob": (True,), "routed_scaling_factor": (1,)},
    ropes=(),
    obstacles=lambda _, settings: _unless_plain_sliding_rope(settings),
    needs_head=True,
    keeps_predictor=True,
)


def _unless_alternating(layout: Layout, settings: Settings) -> Iterator[str]:
    if _blocks_of(SLIDING)(settings) != [block % 2 == 0 for block in range(settings["num_hidden_layers"])]:
        yield "its layer_types do not alternate from a sliding block, as llama.cpp needs"


_GPT_OSS = Family(
    "gpt-oss",
    {
        **_SIZED,
        **_EXPERTS,
        **{"expert_feed_forward_length": "intermediate_size", "attention.sliding_window": "sliding_window"},
        "rope.scaling.yarn_truncate": lambda s: rope_in(s).get("truncate"),
    },
    {"attention_bias": (True,), "swiglu_limit": (7, None), "swiglu_alpha": (1.702, None)},
    obstacles=_unless_alternating,
    weaves_experts=True,
    needs_head=True,
)

# By model_type.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral"), _LLAMA),
    "mixtral": _LLAMA._replace(keys={**_LLAMA.keys, **_EXPERTS}),
    **dict.fromkeys(("idefics3", "smolvlm"), _LLAMA._replace(decoders=("llama",))),
    "ministral3": _MISTRAL_3,
    "mistral3": _MISTRAL_3._replace(decoders=("mistral", "ministral3")),
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE._replace(keys={**_GRANITE_MOE.keys, **_GRANITE_SHARED}),
    "phi3": Family("phi3", _PHI_3_KEYS, _SILU, ("longrope",), _unless_usual_heads, in_blocks=_PLAIN_BLOCK),
    "gpt2": _GPT2,
    "qwen2": _QWEN_2,
    "qwen2_moe": _QWEN_2_MOE,
    "qwen3": _QWEN_3,
    "qwen3_moe": _QWEN_3_MOE,
    "qwen3_vl": _QWEN_3._replace(architecture="qwen3vl", keys={**_SIZED, **_DEEPSTACK}, decoders=("qwen3_vl_text",)),
    "qwen3_vl_moe": _QWEN_3_MOE._replace(
        architecture="qwen3vlmoe", keys={**_QWEN_3_MOE.keys, **_DEEPSTACK}, decoders=("qwen3_vl_moe_text",)
    ),
    "qwen3_next": _QWEN_3_NEXT,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5": _QWEN_3_5._replace(decoders=("qwen3_5_text",)),
    "qwen3_5_moe_text": _QWEN_3_5_MOE,
    "qwen3_5_moe": _QWEN_3_5_MOE._replace(decoders=("qwen3_5_moe_text",)),
    "gemma3_text": _GEMMA_3,
    "gemma3": _GEMMA_3._replace(decoders=("gemma3_text",)),
    "gemma4_text": _GEMMA_4,
    "gemma4": _GEMMA_4._replace(decoders=("gemma4_text",)),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK_3_2,
    "glm4_moe": _GLM_4_MOE,
    "mimo_v2_flash": _MIMO,
    "mimo_v2": _MIMO._replace(read_as=_as_mimo_flash),
    "gpt_oss": _GPT_OSS,
}
BY_ARCHITECTURE = {family.architecture: family for family in FAMILIES.values()}
