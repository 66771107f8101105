"""What mlx-lm (0.32) and mlx-vlm (0.8) call things and compute for each model_type, as one row for each.

The settings that they pass over were found by changing each setting of a tiny model, and comparing their logits with
transformers'.
"""

import re
from collections.abc import Callable, Mapping
from operator import itemgetter
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from workbench.checkpoint.families import NUMBERED_PROJECTIONS

Settings = Mapping[str, Any]  # Of the text decoder, as transformers reads them.
Values = Mapping[str, Any]  # By config key: a value, or a function that gives it from the settings.
Renames = tuple[tuple[str, str], ...]

_NOTHING: Values = MappingProxyType({})
# The approximations of GELU differ by less than 16-bit rounding.
_GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class Family(NamedTuple):
    # Parts of our names, and what MLX has there after its `sanitize`. One that starts with a letter stands first.
    renames: Renames = ()
    blocks: tuple[str, ...] = ()  # Prefixes of the blocks in files, where transformers has another in memory.
    experts: str = ".switch_mlp."  # What stands in the place of `.experts.N.`.
    packs_router: bool = True
    # Our gate and up are the halves of a stack in which the two take turns by row. MLX has the real ones.
    interleaved: bool = False
    shifted_norms: tuple[str, ...] = ()  # Ends of the names of norms that MLX stores with their 1 added.
    turned: tuple[str, ...] = ()  # Ends of the names of the decoder's convolutions that we store channels last.

    added: Values = (
        _NOTHING  # Keys that MLX reads. A value fills a gap in the file, and a function's replaces the file's.
    )
    fixed: Values = _NOTHING  # The one value that MLX computes with. A setting that is null or absent has it too.
    activations: tuple[str, ...] = ("silu", "swish")
    scalings: tuple[str, ...] | None = None  # The only kinds of rope scaling that it applies.
    tied: bool | None = None  # Where it has only a tied head, or only one of its own.
    ignores: Mapping[str, Callable[[Settings], bool]] = _NOTHING  # Anything else, in words, with its test.
    # With "if listed" it slides only where the file itself has `layer_types`, with a block of full attention.
    window: Literal["kept", "ignored", "if listed"] = "kept"
    decoders: tuple[str, ...] = ()  # Where it takes any text decoder for one of these.

    runtimes: tuple[str, ...] = ("mlx-lm",)  # With mlx-vlm among them, a checkpoint takes images.
    sees_if: Callable[[Settings], bool] = lambda _: True
    tower_renames: Renames = ()
    tower_added: Values = _NOTHING  # Keys of `vision_config`, which fill gaps in the file.
    tower_activations: tuple[str, ...] = _GELUS
    names_tower: bool = False  # `vision_config` needs the model's own model_type, and not transformers' for the tower.
    flat: bool = False  # mlx-vlm reads the decoder's settings from the top of the config.
    copies_head: bool = False  # mlx-vlm makes a head of the embedding's `.weight`, and needs scales beside it.


def _period(settings: Settings) -> int:
    """Return the number of the first block with full attention, counted from 1."""
    return [*settings["layer_types"], "full_attention"].index("full_attention") + 1


def _periodic(kind: str, period: int | None = None) -> Callable[[Settings], list[str]]:
    def layer_types(settings: Settings) -> list[str]:
        blocks, step = range(1, len(settings["layer_types"]) + 1), period or _period(settings)
        return [kind if block % step else "full_attention" for block in blocks]

    return layer_types


def _by_block(key: str, **spellings: Any) -> Callable[[Settings], list[Any]]:
    return lambda settings: [spellings.get(kind, kind) for kind in settings[key]]


def _head_dim(settings: Settings) -> int:
    return int(settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"])


def _rotary_dim(settings: Settings) -> int:
    return int(_head_dim(settings) * settings["rope_parameters"].get("partial_rotary_factor", 1))


def _leading_dense(settings: Settings) -> int:
    return [*settings["mlp_layer_types"], "sparse"].index("sparse")


def _local_pattern(settings: Settings) -> str | None:
    pattern = "".join("G" if kind == "full_attention" else "L" for kind in settings["layer_types"])
    return pattern if settings["sliding_window"] else None


def _rope(key: str, kind: str | None = None) -> Callable[[Settings], Any]:
    return lambda settings: (settings["rope_parameters"][kind] if kind else settings["rope_parameters"])[key]


def _linear_attention(settings: Settings) -> dict[str, Any]:
    blocks = [number for number, kind in enumerate(settings["layer_types"], 1) if kind == "linear_attention"]
    sizes = {"num_heads": "num_heads", "head_dim": "head_dim", "short_conv_kernel_size": "conv_kernel_dim"}
    return {"kda_layers": blocks} | {key: settings[f"linear_{own}"] for key, own in sizes.items()}


def _takes_one_expert(settings: Settings) -> bool:
    return 1 in (settings.get("num_experts_per_tok"), settings.get("num_experts_per_token"))


_BOTH = ("mlx-lm", "mlx-vlm")
_NESTED = (("model.language_model.", "language_model.model."), ("lm_head", "language_model.lm_head"))
_IN_VISION_MODEL = (("vision_tower.", "vision_tower.vision_model."),)
_LLAMAS = ("llama", "mistral", "ministral", "ministral3")

_NO_SCALING = {"rope_scaling": None}
_DENSE_FIRST = {"first_k_dense_replace": _leading_dense}
_NO_AUXILIARY_LOSS = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_QWEN3_MOE = {"num_experts": itemgetter("num_local_experts"), "head_dim": _head_dim}
_QWEN3_5 = {
    "full_attention_interval": _period,
    "rope_parameters": lambda settings: {"mrope_section": [11, 11, 10], **settings["rope_parameters"]},
}
_MAMBA_NORM = {"layer_norm_epsilon": 1e-5}
_LONE_EXPERT = {"that the weight of a token's only expert is normalized": _takes_one_expert}

_LLAMA = Family()
_UNSCALED = Family(scalings=())
_GEMMA = Family(activations=_GELUS)
_GEMMA4 = _GEMMA._replace(experts=".experts.switch_glu.")
_ROUTED = Family(packs_router=False, ignores=_LONE_EXPERT)
_DEEPSEEK = _ROUTED._replace(fixed={"rope_interleave": True})
_SPARSE_DEEPSEEK = _ROUTED._replace(
    tied=False,
    added=_DENSE_FIRST | _NO_AUXILIARY_LOSS | {"moe_layer_freq": 1},
    fixed={"rope_interleave": True, "indexer_types": lambda settings: ["full"] * settings["num_hidden_layers"]},
)
_SEEING = Family(_NESTED, runtimes=_BOTH)
_SMOLVLM = Family((("model.text_model.", "language_model."), _NESTED[1]), decoders=("llama",), scalings=())
_QWEN_VL = _SEEING._replace(names_tower=True)
_QWEN2_VL = _QWEN_VL._replace(window="ignored", flat=True)

FAMILIES = {
    **dict.fromkeys(("llama", "granite", "granitemoe", "hunyuan_v1_dense", "internlm3", "iquestcoder"), _LLAMA),
    **dict.fromkeys(("laguna", "olmo2"), _LLAMA),
    **dict.fromkeys(("ernie4_5", "helium"), _UNSCALED),
    **dict.fromkeys(("glm4", "stablelm"), _UNSCALED._replace(tied=False)),
    **dict.fromkeys(("mistral", "ministral3", "smollm3"), Family(window="if listed")),
    **dict.fromkeys(("phi3", "qwen2", "qwen3"), Family(window="ignored")),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _DEEPSEEK._replace(tied=False)),
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), _SPARSE_DEEPSEEK),
    **dict.fromkeys(("mamba", "falcon_mamba"), Family(fixed=_MAMBA_NORM)),
    "afmoe": Family(experts=".experts.", ignores=_LONE_EXPERT),
    "apertus": Family(activations=("xielu",), added={"mlp_bias": False, "post_norm": False, "qk_norm": True}),
    "cohere": _UNSCALED._replace(tied=True),
    "cohere2": _UNSCALED._replace(
        tied=True, added={"sliding_window_pattern": _period}, fixed={"layer_types": _periodic("sliding_attention")}
    ),
    "deepseek_v2": Family(packs_router=False, tied=False, scalings=("yarn",), added={"rope_scaling": {"factor": 1.0}}),
    "dots1": Family(experts=".experts.", packs_router=False),
    "exaone": Family(
        blocks=("transformer.h",),
        added={"num_layers": itemgetter("num_hidden_layers"), "layer_norm_epsilon": itemgetter("rms_norm_eps")},
    ),
    "exaone4": Family(added=_NO_SCALING | {"head_dim": _head_dim, "sliding_window_pattern": _local_pattern}),
    "exaone_moe": _ROUTED._replace(
        renames=((".mlp.e_score", ".mlp.gate.e_score"),),
        added={"head_dim": _head_dim, "is_moe_layer": _by_block("mlp_layer_types", dense=False, sparse=True)},
    ),
    "gemma": _GEMMA._replace(tied=True, scalings=()),
    "gemma2": _GEMMA._replace(tied=True, scalings=(), window="ignored"),
    "gemma3_text": _GEMMA._replace(
        added={
            "sliding_window_pattern": _period,
            "rope_local_base_freq": _rope("rope_theta", "sliding_attention"),
            "rope_global_base_freq": _rope("rope_theta", "full_attention"),
        },
        fixed={
            "final_logit_softcapping": None,
            "use_bidirectional_attention": False,
            "layer_types": _periodic("sliding_attention"),
        },
    ),
    "gemma4_text": _GEMMA4,
    "glm": _UNSCALED._replace(fixed={"partial_rotary_factor": 1.0}),
    "glm4_moe": _ROUTED._replace(scalings=(), added=_NO_SCALING | {"head_dim": _head_dim}),
    "glm4_moe_lite": _DEEPSEEK,
    "gpt2": Family(
        (("transformer.", "model."),),
        activations=_GELUS,
        tied=True,
        added={"n_ctx": itemgetter("n_positions")},
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
    "gpt_bigcode": Family(
        activations=_GELUS,
        added={"n_inner": lambda settings: settings["n_inner"] or 4 * settings["n_embd"]},
        fixed={"scale_attn_weights": True},
    ),
    "gpt_neox": Family(
        (("gpt_neox.layers.", "model.h."), ("gpt_neox.", "model."), ("embed_out", "model.embed_out")),
        activations=_GELUS,
        tied=False,
        scalings=(),
        added={"rotary_emb_base": _rope("rope_theta"), "rotary_pct": _rope("partial_rotary_factor")},
        fixed={"intermediate_size": lambda settings: 4 * settings["hidden_size"]},
    ),
    "gpt_oss": Family(experts=".experts.", interleaved=True, tied=False, fixed={"swiglu_limit": 7.0}),
    "gptj": Family(activations=_GELUS, tied=False),
    "granitemoehybrid": Family(
        added={
            "layer_types": _by_block("layer_types", linear_attention="mamba", full_attention="attention"),
            "position_embedding_type": "nope",
        },
        ignores={"the scales of a shared MLP without experts": lambda settings: not settings["num_local_experts"]},
    ),
    "jamba": Family(fixed={"num_experts": 1}),  # It would normalize the weights of the chosen experts.
    "kimi_linear": Family(
        (
            (".block_sparse_moe.gate.e_score", ".mlp.e_score"),
            (".block_sparse_moe.", ".mlp."),
            ("_conv1d.", "_conv.conv."),
        ),
        turned=("_conv1d.weight",),
        added=_DENSE_FIRST | {"linear_attn_config": _linear_attention, "rope_theta": 1e4, "mla_use_nope": True},
        ignores=_LONE_EXPERT,
    ),
    "lfm2": _UNSCALED._replace(tied=True, added={"block_dim": itemgetter("hidden_size")}),
    "lfm2_moe": _UNSCALED._replace(
        renames=tuple((f".{ours}.", f".{theirs}.") for ours, theirs in NUMBERED_PROJECTIONS.items()), tied=True
    ),
    "longcat_flash": Family(
        packs_router=False,
        tied=False,
        added={
            "attention_method": "MLA",
            "zero_expert_type": "identity",
            "mla_scale_q_lora": True,
            "mla_scale_kv_lora": True,
            "ffn_hidden_size": itemgetter("intermediate_size"),
            "expert_ffn_hidden_size": itemgetter("moe_intermediate_size"),
        },
    ),
    "mamba2": Family(
        added={"intermediate_size": lambda settings: settings["expand"] * settings["hidden_size"]}, fixed=_MAMBA_NORM
    ),
    "mellum": Family(scalings=("yarn",), added=_QWEN3_MOE),
    "mimo_v2_flash": _ROUTED._replace(
        tied=False,
        scalings=(),
        added={
            **_NO_AUXILIARY_LOSS,
            "add_swa_attention_sink_bias": True,
            "add_full_attention_sink_bias": False,
            "n_shared_experts": None,
            "hybrid_layer_pattern": _by_block("layer_types", full_attention=0, sliding_attention=1),
            "moe_layer_freq": _by_block("mlp_layer_types", dense=0, sparse=1),
            "sliding_window_size": itemgetter("sliding_window"),
            "layernorm_epsilon": itemgetter("rms_norm_eps"),
            "swa_rope_theta": _rope("rope_theta", "sliding_attention"),
            "swa_num_key_value_heads": lambda settings: 2 * settings["num_key_value_heads"],
            **{f"swa_{key}": itemgetter(key) for key in ("num_attention_heads", "head_dim", "v_head_dim")},
        },
    ),
    # Its rotary embedding is always longrope's, which changes nothing within the original context.
    "minicpm3": Family(
        tied=False, scalings=("longrope",), added={"rope_scaling": {"original_max_position_embeddings": 2**30}}
    ),
    "minimax_m2": _UNSCALED._replace(added={"shared_intermediate_size": 0, "rotary_dim": _rotary_dim}),
    "mistral4": _LLAMA,
    "mixtral": _UNSCALED._replace(window="ignored"),
    "nemotron": Family(activations=("relu2",)),
    "nemotron_h": _ROUTED._replace(
        renames=((".switch_mlp.up_proj", ".switch_mlp.fc1"), (".switch_mlp.down_proj", ".switch_mlp.fc2")),
        blocks=("backbone.layers",),
        tied=False,
        fixed={"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2"},
    ),
    "olmo3": Family(
        ignores={
            "the second rope_theta": lambda settings: (
                len({_rope("rope_theta", kind)(settings) for kind in ("full_attention", "sliding_attention")}) > 1
            )
        }
    ),
    "olmo_hybrid": _UNSCALED._replace(
        renames=(
            (".attention_layer_norm.", ".input_layernorm."),
            (".feedforward_layer_norm.", ".post_attention_layernorm."),
        )
    ),
    "olmoe": Family(fixed={"clip_qkv": None}),
    "phi": _UNSCALED._replace(activations=_GELUS, tied=False),
    "phimoe": Family(
        tied=False,
        scalings=("longrope",),
        window="ignored",
        fixed={"attention_bias": True, "lm_head_bias": True, "num_experts_per_tok": 2},
    ),
    "qwen2_moe": _UNSCALED._replace(window="ignored", fixed={"norm_topk_prob": False}),
    "qwen3_moe": _UNSCALED._replace(window="ignored", added=_QWEN3_MOE),
    "qwen3_next": Family(
        shifted_norms=("layernorm.weight", "model.norm.weight", ".q_norm.weight", ".k_norm.weight"),
        turned=(".conv1d.weight",),
        added={"full_attention_interval": _period},
        fixed={"layer_types": _periodic("linear_attention")},
    ),
    "recurrent_gemma": _UNSCALED._replace(
        activations=_GELUS, fixed={"num_key_value_heads": 1, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    ),
    "seed_oss": Family(tied=False),
    "solar_open": _ROUTED._replace(
        scalings=(), added={"intermediate_size": 0, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0}
    ),
    "starcoder2": _UNSCALED._replace(activations=_GELUS, window="ignored"),
    # Vision-language models. Where the text decoder has a row of its own, that one holds too.
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM._replace(tied=False, runtimes=("mlx-vlm",))),
    "gemma3": _SEEING._replace(
        added={"mm_tokens_per_image": itemgetter("mm_tokens_per_image")},
        tower_renames=_IN_VISION_MODEL,
        copies_head=True,
        sees_if=lambda settings: settings.get("tie_word_embeddings") is not False,
    ),
    "gemma4": _GEMMA4._replace(renames=_NESTED, runtimes=_BOTH),
    "gemma4_unified": _GEMMA4._replace(
        renames=_NESTED,
        runtimes=_BOTH,
        added={"hidden_size_per_layer_input": 0},
        tower_added={"model_patch_size": lambda tower: tower["patch_size"] * tower["pooling_kernel_size"]},
    ),
    "kimi_k25": Family(
        (("language_model.model.blocks.", "language_model.model.layers."),),
        blocks=("language_model.model.layers", "language_model.model.blocks"),
        packs_router=False,
        tied=False,
    ),
    "lfm2_vl": _SEEING._replace(runtimes=("mlx-vlm",)),
    "llama4": _SEEING._replace(
        experts=".experts.",
        tied=False,
        added=_NO_SCALING,
        tower_added={"vision_feature_layer": -1, "rope_theta": _rope("rope_theta")},
        fixed={
            "num_experts_per_tok": 1,
            "layer_types": _periodic("chunked_attention", 4),
            "no_rope_layers": _by_block("layer_types", chunked_attention=1, full_attention=0),
        },
    ),
    "llava": _SEEING._replace(
        decoders=_LLAMAS,
        window="if listed",
        sees_if=lambda settings: settings["model_type"] == "llama",
        tower_renames=_IN_VISION_MODEL,
        tower_activations=("quick_gelu",),
    ),
    "mage_vl": Family((("model.language_model.", "model."),)),  # mlx-optiq adds this model to mlx-lm.
    "minimax_m3_vl": _UNSCALED._replace(blocks=("language_model.model.layers",), added={"rotary_dim": _rotary_dim}),
    "mistral3": _SEEING._replace(
        decoders=(*_LLAMAS, "mistral4"),
        window="if listed",
        tower_added={"rope_theta": _rope("rope_theta")},
        tower_activations=("silu",),
    ),
    "muse_glimmer": _SEEING._replace(scalings=()),
    "qwen2_vl": _QWEN2_VL._replace(tower_activations=("quick_gelu",)),
    "qwen2_5_vl": _QWEN2_VL._replace(tower_activations=("silu",)),
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": _QWEN_VL._replace(tied=False, scalings=(), added=_QWEN3_MOE | {"norm_topk_prob": lambda _: True}),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN_VL._replace(added=_QWEN3_5)),
}

# Types that mlx-lm has code for, and why it would run another model than transformers does.
OTHERWISE = {
    "ernie4_5_moe": "it drops the bias with which the routers choose experts",
    "falcon_h1": "it multiplies the weights by the config's factors as it loads them, which packed ones do not survive",
}


def family_of(*model_types: object) -> Family:
    """Return the row of the first of these types that has one."""
    return next((FAMILIES[kind] for kind in map(str, model_types) if kind in FAMILIES), _LLAMA)


_EXPERT = re.compile(r"\.experts\.\d+\.(\w+)$")


def mlx_name(model_type: str, name: str) -> str:
    """Return MLX's name of a module or a tensor. All experts of a block share one name a projection."""
    family = family_of(model_type)
    name = _EXPERT.sub(lambda found: family.experts + NUMBERED_PROJECTIONS.get(found[1], found[1]), name)
    return _renamed(name, family.renames)


def our_name(model_type: str, name: str) -> str:
    """The inverse of `mlx_name`, except that stacked experts stay stacked."""
    return _renamed(name, tuple((theirs, ours) for ours, theirs in family_of(model_type).renames))


def tower_name(model_type: str, name: str) -> str:
    name = re.sub(r"^visual\.", "vision_tower.", name.removeprefix("model."))
    renames = family_of(model_type).tower_renames
    return name if name.startswith(tuple(theirs for _, theirs in renames)) else _renamed(name, renames)


def _renamed(name: str, renames: Renames) -> str:
    """Apply the first that fits. The dot at the end lets a part stand last."""
    for old, new in renames:
        if name.startswith(old) or (not old[0].isalpha() and old in f"{name}."):
            return f"{name}.".replace(old, new, 1)[:-1]
    return name
