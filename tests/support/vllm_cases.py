"""Tiny models for the rehearsal of vLLM, and checkpoints of them that break one of its rules each."""

import json
import re
from typing import NamedTuple
from unittest import mock

from safetensors.torch import save_file

import workbench as wb
from tests.support import tiny
from workbench.schemes.scheme import FP8, FP8_STATIC, FULL, NVFP4, NVFP4_A4, Scheme
from workbench.targets.layer_map import LayerMap
from workbench.targets.vllm import PACKED_EMBEDDINGS

AR, CT, MO = "autoround", "compressed-tensors", "modelopt"

# Marlin runs experts only if the hidden size is a multiple of 128, and two GPUs need two heads of keys.
_TEXT = tiny.FAMILIES["qwen3"][1] | {"hidden_size": 128, "intermediate_size": 256}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_QWEN3_MOE = _TEXT | _EXPERTS | {"num_experts": 4}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_ROUTED |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LATENT = _TEXT | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64}
_LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
_SPARSE = _LATENT | _ROUTED | {"mlp_layer_types": ["dense", "sparse"]}
_INDEXED = _SPARSE | {"index_topk": 8, "index_head_dim": 64, "index_n_heads": 32}
_V4 = {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 64, "sliding_window": 8}
_V4 |= {"o_groups": 2, "o_lora_rank": 64, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 4}
_V4 |= {"layer_types": ["sliding_attention", "compressed_sparse_attention"], "mlp_layer_types": ["hash_moe", "moe"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "shared_expert_intermediate_size": 128}
_KIMI = _HYBRID | {"q_lora_rank": None, "num_local_experts": 4, "linear_head_dim": 32, "linear_num_heads": 32}
_KIMI_ATTENTION = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 32, "num_heads": 32}
_KIMI_ATTENTION |= {"short_conv_kernel_size": 4}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "global_head_dim": 64}
_GEMMA4 |= {"num_global_key_value_heads": 2, "attention_k_eq_v": True, "tie_word_embeddings": True}
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": tiny.VOCABULARY}
_MAMBA = {"mamba_n_heads": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
_JAMBA = {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32}
_TOWER = tiny.FAMILIES["idefics3"][1]["vision_config"]

# These run forward, and their logits and weights are compared.
RUN = {
    "llama": _TEXT,
    "qwen3_moe": _QWEN3_MOE,
    "mixtral": _TEXT | {"num_local_experts": 4},
    "deepseek_v3": _LATENT | _ROUTED,
    "idefics3": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER, "pad_token_id": 1},
    "llava": {
        "text_config": _QWEN3_MOE | {"model_type": "qwen3_moe"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "tie_word_embeddings": False,
    },
    "gemma4_text": _TEXT | _GEMMA4,
}
# These need kernels that have no stand-in, or are here for their names alone, so they are only loaded.
LOADED = {
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED,
    "deepseek_v4": _TEXT | _EXPERTS | _V4,
    "kimi_linear": _SPARSE | _KIMI | {"mla_use_nope": True, "moe_intermediate_size": 512},  # vLLM pads less.
    "qwen3_next": _QWEN3_MOE | _DELTA,
    "minimax_m2": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "jamba": _TEXT | _JAMBA | {"use_mamba_kernels": False},
    "falcon_h1": _TEXT | _MAMBA | {"mamba_d_ssm": 256},
    "granitemoehybrid": _TEXT
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 128},
    "stablelm": _TEXT,
    "phimoe": _TEXT | {"num_local_experts": 4, "attention_bias": True, "lm_head_bias": True},
}
# transformers needs other tensors than vLLM does. We write these only when asked to for transformers.
ONLY_TRANSFORMERS = [
    *((family, AR) for family in ("minimax_m2", "phimoe", "deepseek_v4", "kimi_linear")),
    ("kimi_linear", CT),
]
# What published configs hold and vLLM reads, but transformers does not save.
_PUBLISHED = {
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "deepseek_v4": {"num_hash_layers": 1, "topk_method": "noaux_tc", "compress_ratios": [0, 4]},
    "phimoe": {"architectures": ["PhiMoEForCausalLM"]},
    "kimi_linear": {"first_k_dense_replace": 1, "linear_attn_config": _KIMI_ATTENTION},
}
# Names as transformers saves them, and as they are published.
_SAVED_NAMES = {
    "llava": {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
    "kimi_linear": {r"layers\.0\.block_sparse_moe": "layers.0.mlp"},
    "deepseek_v4": {
        r"^model\.": "",
        r"hc_head\.hc_": "hc_head_",
        "embed_tokens": "embed",
        r"attn\.norm": "attn.kv_norm",
    },
}


# The families whose embedding vLLM loads packed.
EMBEDDED = dict.fromkeys(PACKED_EMBEDDINGS, _TEXT) | {
    "olmoe": _QWEN3_MOE,
    "qwen2_moe": _QWEN3_MOE | {"shared_expert_intermediate_size": 128},
    "qwen3_moe": _QWEN3_MOE,
    "deepseek_v2": _LATENT | _ROUTED | {"topk_method": "greedy", "scoring_func": "softmax"},
    "deepseek_v3": RUN["deepseek_v3"],
}


def build(family, folder, **changes):
    with mock.patch.dict(tiny.FAMILIES, {family: (family, (EMBEDDED | RUN | LOADED)[family])}):
        tiny.build(family, folder, **changes)
    (folder / "config.json").write_text(json.dumps(tiny.config_of(folder) | _PUBLISHED.get(family, {})))
    for saved, published in _SAVED_NAMES.get(family, {}).items():
        tensors = {re.sub(saved, published, name): each.clone() for name, each in tiny.tensors_of(folder).items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def written(source, recipe, out, analysis_of):
    calibrates = recipe.target == MO or NVFP4_A4 in recipe.layer_map.entries.values() or recipe.rounding != "rtn"
    calibrates = calibrates or recipe.layer_map.context.fp8_cache
    return wb.quantize(source, recipe, out, sensitivity=analysis_of(source) if calibrates else None).path


class Case(NamedTuple):
    """A checkpoint as another tool might write it, with no regard for vLLM."""

    family: str
    target: str
    schemes: dict
    problem: str | None = None  # Words of the finding. None: whatever `check` says, vLLM must bear it out.
    shapes: tuple = ()  # Changes to the model's config, as pairs.
    edit: object = None  # Changes the quantization config and the tensors.

    def write(self, source, out, analysis_of):
        recipe = wb.Recipe(LayerMap(FULL, self.schemes), self.target, runtime="vllm")
        with mock.patch("workbench.recipe.fitting.why_group_unsupported", return_value=None):
            return written(source, recipe, out, analysis_of)

    def spoil(self, checkpoint):
        config, tensors = tiny.config_of(checkpoint), {k: v.clone() for k, v in tiny.tensors_of(checkpoint).items()}
        self.edit(config["quantization_config"], tensors)
        (checkpoint / "config.json").write_text(json.dumps(config))
        save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})


def _without_keys(part):
    def edit(config, _):
        for key in [key for key in config.get("extra_config", ()) if part in key]:
            del config["extra_config"][key]
        for group in config.get("config_groups", {}).values():
            group["targets"] = [target for target in group["targets"] if part not in target]

    return edit


def _retargeted(part, *targets):
    def edit(config, _):
        group = next(g for g in config["config_groups"].values() if any(part in target for target in g["targets"]))
        group["targets"] = [target for target in group["targets"] if part not in target] + list(targets)

    return edit


def _with_escaped_key(config, _):
    keys = [key for key in config["extra_config"] if key.endswith("o_proj")]
    entries = [config["extra_config"].pop(key) for key in keys]
    config["extra_config"][r"model\.language_model\.layers\.\d+\.self_attn\.o_proj"] = entries[0]


def _with_short_keys(config, _):
    entries = {key.rpartition(".")[2]: entry for key, entry in config["extra_config"].items()}
    config["extra_config"] = {key: entry for key, entry in entries.items() if key != "qkv_proj"}


def _with_unlucky_input_scale(_, tensors):
    """Ones then lie halfway between two FP8 values. A scale from calibration misses by anything up to that."""
    for name in tensors:
        if name.endswith("kv_b_proj.input_scale"):
            tensors[name].fill_(1 / 68)


_FOUR, _EIGHT = Scheme(4, 32), Scheme(8, 32)
_ZERO_POINTS = Scheme(4, 32, sym=False)
_ONE_BLOCK = (("num_hidden_layers", 1),)
_ALL_EXPERTS = r"re:model\.language_model\.layers\.\d+\.mlp\.experts\."
_GLOBAL = {"layers.1.self_attn": _EIGHT, "mlp": _FOUR}

WRONG = {
    "FP8 per row": Case("llama", MO, {"layers": FP8}, "below capability 8.9"),
    "Mixtral's experts in one spelling": Case(
        "mixtral",
        AR,
        {"layers.0.block_sparse_moe.experts": _FOUR, "layers": _EIGHT},
        "block_sparse_moe.experts and finds 8-bit",
        edit=_without_keys("block_sparse_moe.experts"),
    ),
    "one group an expert": Case("qwen3_moe", AR, {"experts": Scheme(4, 128)}, "silently", (("hidden_size", 256),)),
    "3 bits per row": Case("llama", AR, {"layers": Scheme(3, -1)}, "per-row scales only at 4 and 8"),
    "a 6-bit head": Case("llama", AR, {"lm_head": Scheme(6, 64)}, "head only at 4 or 8"),
    "an odd vocabulary": Case("llama", AR, {"lm_head": _EIGHT}, "multiples of 64", (("vocab_size", 352),)),
    "per-row experts": Case("qwen3_moe", CT, {"experts": Scheme(8, -1)}, "per-row experts"),
    "8-bit experts with zero points": Case("qwen3_moe", CT, {"experts": _EIGHT._replace(sym=False)}, "zero points"),
    "a 3-bit embedding": Case("llama", CT, {"model.embed_tokens": Scheme(3, 32)}, "2, 4 or 8 bits"),
    "a packed embedding in Mixtral": Case("mixtral", CT, {"model.embed_tokens": _EIGHT}, "packed embedding"),
    "a tied packed embedding": Case(
        "llama", CT, {"model.embed_tokens": _EIGHT}, "tied embedding", (("tie_word_embeddings", True),)
    ),
    "a bare lm_head": Case(
        "llava", CT, {"lm_head": _EIGHT}, "language_model.lm_head", edit=_retargeted("lm_head", "lm_head")
    ),
    "a regex with transformers' prefix": Case(
        "llava", CT, {"experts": _FOUR}, "language_model.model", edit=_retargeted("experts", _ALL_EXPERTS)
    ),
    "the head under the class Linear": Case(
        "llama", CT, {"lm_head": _EIGHT, "layers": _EIGHT}, "lm_head and finds 16-bit", edit=_retargeted("", "Linear")
    ),
    "short keys for fused members": Case(
        "llama", AR, {"self_attn": _EIGHT, "mlp": _FOUR}, "qkv_proj and finds 4-bit", edit=_with_short_keys
    ),
    "an escaped key with that prefix": Case(
        "llava", AR, {"o_proj": _EIGHT, "layers": _FOUR}, "language_model.model", edit=_with_escaped_key
    ),
    "a static scale on kv_b_proj": Case(
        "deepseek_v3", MO, {"kv_b_proj": FP8_STATIC}, "stored input scale", edit=_with_unlucky_input_scale
    ),
    **{
        f"no key for the absent v_proj in {target}": Case(
            "gemma4_text", target, _GLOBAL, "v_proj and finds", edit=_without_keys("1.self_attn.v_proj")
        )
        for target in (AR, CT)
    },
    "a packed indexer": Case("deepseek_v32", MO, {"indexer": NVFP4}, "reads indexer.wk as a 16-bit"),
    "a packed head in Qwen3-Next": Case("qwen3_next", CT, {"lm_head": _EIGHT}, "keeps the head"),
}


def _experts(hidden, width, target, scheme):
    shapes = (*_ONE_BLOCK, ("hidden_size", hidden), ("moe_intermediate_size", width))
    return Case("qwen3_moe", target, {"experts": scheme}, None, shapes)


# Each side of every limit on shapes. Among them are per-row experts of width 96, and width 192 in groups of 64.
EDGES = {
    f"{hidden} x {width} experts as {target} {scheme.label}": _experts(hidden, width, target, scheme)
    for hidden, width in ((128, 64), (128, 96), (128, 128), (128, 192), (128, 256), (192, 128), (96, 64))
    for target, schemes in {
        AR: (Scheme(4, 32), Scheme(4, 64), Scheme(8, -1), Scheme(3, 64)),
        CT: (Scheme(8, 32), Scheme(4, 64), Scheme(4, 128), Scheme(4, -1), NVFP4, _ZERO_POINTS),
        MO: (NVFP4_A4, FP8_STATIC),
    }.items()
    for scheme in schemes
    if not any(size % scheme.group(size) for size in (hidden, width))
} | {
    f"an MLP of width 96 as {target} {scheme.label}": Case(
        "llama", target, {"mlp": scheme}, None, (*_ONE_BLOCK, ("intermediate_size", 96))
    )
    for target, scheme in ((AR, _FOUR), (AR, Scheme(4, -1)), (CT, Scheme(8, -1)), (CT, NVFP4), (MO, FP8_STATIC))
}
EDGES |= {
    f"{layers} as {scheme.label}": Case(family, CT, {layers: scheme}, None, _ONE_BLOCK)
    for (family, layers), schemes in {
        ("qwen3_moe", "experts"): (*(Scheme(bits, 32, sym=False) for bits in (2, 3, 5, 6, 7)), Scheme(7, 32), FP8),
        ("llama", "layers"): (
            *(Scheme(bits, group, sym=False) for bits, group in ((4, 32), (4, 64), (4, -1), (8, 64), (5, -1))),
            *(Scheme(4, 32, act_bits=8), Scheme(8, -1, act_bits=8), Scheme(6, 64, act_bits=8), FP8),
        ),
    }.items()
    for scheme in schemes
}
