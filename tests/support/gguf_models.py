"""Tiny random models of the families that we write as GGUF, wide enough for k-quants."""

import copy
import json
import re

import gguf
import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.gguf_tokenizers import TOKENS, with_tokenizer

_IDS = {"vocab_size": TOKENS, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
COMMON = _IDS | {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_TIED = {"tie_word_embeddings": True}
_MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "intermediate_size": 512}
_GRANITE = COMMON | _TIED | {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
_GRANITE |= {"residual_multiplier": 0.5, "logits_scaling": 2.0}
_GEMMA = COMMON | _TIED | {"head_dim": 128, "query_pre_attn_scalar": 128, "sliding_window": 8}
_GEMMA |= {"num_hidden_layers": 6}  # llama.cpp gives every sixth block full attention, and needs one such.
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}
_ORIGINAL = {"original_max_position_embeddings": 512}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1 + i / 16 for i in range(24)], "long_factor": [1.0 + i for i in range(24)]}
_LINEAR = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
NARROW = COMMON | {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}  # For families with many tensors.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_SHARED_EXPERT = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 96}
ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64}
LATENT |= {"num_key_value_heads": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0} | _ORIGINAL
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = NARROW | ROUTED | LATENT | {"rope_parameters": _YARN | _MSCALE, "scoring_func": "sigmoid"}
_DEEPSEEK |= {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 1.5}
_INDEXER = {"index_n_heads": 32, "index_head_dim": 64, "index_topk": 2048, "num_nextn_predict_layers": 1}
_DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_DELTA |= {"full_attention_interval": 2}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN_3_5 = NARROW | _DELTA
_QWEN_3_5 |= {"rope_parameters": _SECTIONS | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
_QWEN_VL = NARROW | {"rope_parameters": _SECTIONS | {"mrope_section": [6, 5, 5]}}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.05}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 128}
_QWEN_TOWER |= {"num_position_embeddings": 16}
_DEEPSTACK = {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [1]}}
_ALTERNATING = ["sliding_attention", "full_attention"]
_GEMMA_4 = NARROW | _TIED | {"layer_types": _ALTERNATING, "sliding_window": 8, "global_head_dim": 64}
_GEMMA_4 |= {"final_logit_softcapping": 20.0, "pad_token_id": 0}
_GEMMA_4 |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 692)  # The converter adds no tokens for it.
_GEMMA_4_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
_GEMMA_4_MIXTURE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_GEMMA_4_EDGE = {"num_hidden_layers": 4, "layer_types": _ALTERNATING * 2, "num_kv_shared_layers": 2}
_GEMMA_4_EDGE |= {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True}
_GEMMA_4_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_GEMMA_4_TOWER |= {"patch_size": 4, "position_embedding_size": 256, "use_clipped_linears": True, "standardize": True}
_GEMMA_4_SOUND = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
_MINISTRAL = NARROW | {"rope_parameters": _YARN | _MSCALE | {"llama_4_scaling_beta": 0.1}}
_MINISTRAL["rope_parameters"] |= {"original_max_position_embeddings": 16, "factor": 128.0}
_PIXTRAL = _VISION | {"num_hidden_layers": 3, "model_type": "pixtral", "head_dim": 16, "hidden_act": "silu"}
_SMOL = NARROW | {"architectures": ["VLlama3ForCausalLM"]}
_MIMO = NARROW | _EXPERTS | {"head_dim": 96, "v_head_dim": 64, "num_key_value_heads": 1, "sliding_window": 8}
_MIMO |= {"n_routed_experts": 4, "layer_types": _ALTERNATING[::-1]}
# The converter reads the keys of the published config.
_MIMO |= {"swa_head_dim": 96, "swa_v_head_dim": 64, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2}
_MIMO |= {"hybrid_layer_pattern": [0, 1], "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_GPT_OSS = NARROW | _MIXTURE | {"sliding_window": 8, "rope_parameters": _YARN | {"truncate": False}}

# Our name for it: (model_type, kind of tokenizer, config).
_FAMILIES = {
    "llama": ("llama", "pieces", COMMON),
    "llama_tied": ("llama", "smollm", COMMON | _TIED),
    "llama_biases": ("llama", "pieces", COMMON | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama-bpe", COMMON | {"rope_parameters": _LLAMA3 | _ORIGINAL}),
    "mistral": ("mistral", "tekken", COMMON | {"head_dim": 128, "sliding_window": None}),
    "mixtral": ("mixtral", "pieces", COMMON | _MIXTURE),
    "qwen2": ("qwen2", "qwen2", COMMON),
    "qwen2_yarn": (
        "qwen2",
        "qwen2",
        COMMON | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0} | _ORIGINAL},
    ),
    "qwen2_moe": ("qwen2_moe", "qwen2", COMMON | _QWEN_MIXTURE | {"shared_expert_intermediate_size": 512}),
    "qwen3": ("qwen3", "qwen2", COMMON | {"head_dim": 128}),
    "qwen3_moe": ("qwen3_moe", "qwen2", COMMON | _QWEN_MIXTURE | {"head_dim": 128, "norm_topk_prob": True}),
    "gemma3_text": ("gemma3_text", "gemma", _GEMMA),
    "gemma3": (
        "gemma3",
        "gemma",
        {
            "text_config": _GEMMA | {"vocab_size": TOKENS + 64, "rope_parameters": _LINEAR},
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
        },
    ),
    "phi3": ("phi3", "pieces", COMMON | {"original_max_position_embeddings": 2048}),
    "phi3_longrope": ("phi3", "pieces", COMMON | _ORIGINAL | {"rope_parameters": _LONGROPE}),
    "granite": ("granite", "refact", _GRANITE),
    "granitemoe": ("granitemoe", "refact", _GRANITE | _MIXTURE),
    "granitemoeshared": ("granitemoeshared", "refact", _GRANITE | _MIXTURE | {"shared_intermediate_size": 512}),
    "gpt2": ("gpt2", "gpt-2", _IDS | {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 512, "n_ctx": 512}),
    "smolvlm": ("smolvlm", "smollm", {"text_config": _SMOL, "vision_config": _VISION, "pad_token_id": None}),
    "qwen3_next": ("qwen3_next", "qwen2", NARROW | _DELTA | _SHARED_EXPERT),
    "qwen3_5": ("qwen3_5", "qwen35", {"text_config": _QWEN_3_5, "vision_config": _QWEN_TOWER}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", "qwen35", _QWEN_3_5 | _SHARED_EXPERT),
    "qwen3_vl": ("qwen3_vl", "qwen2", {"text_config": _QWEN_VL} | _DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl_moe", "qwen2", {"text_config": _QWEN_VL | _EXPERTS | {"num_experts": 4}} | _DEEPSTACK),
    "gemma4_text": ("gemma4_text", "gemma4", _GEMMA_4 | _GEMMA_4_MIXTURE),
    "gemma4": (
        "gemma4",
        "gemma4",
        {"text_config": _GEMMA_4 | _GEMMA_4_EDGE, "vision_config": _GEMMA_4_TOWER, "audio_config": _GEMMA_4_SOUND},
    ),
    "glm4_moe": ("glm4_moe", "llama-bpe", NARROW | ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": ("deepseek_v3", "deepseek-v3", _DEEPSEEK),
    "deepseek_v32": ("deepseek_v32", "llama-bpe", _DEEPSEEK | _INDEXER),
    "ministral3": ("ministral3", "tekken", _MINISTRAL),
    "mistral3": (
        "mistral3",
        "tekken",
        {"text_config": NARROW | {"sliding_window": None}, "vision_config": _PIXTRAL, "tie_word_embeddings": False},
    ),
    "mimo_v2_flash": ("mimo_v2_flash", "qwen2", _MIMO),
    "gpt_oss": ("gpt_oss", "gpt-4o", _GPT_OSS),
    "gpt_oss_mxfp4": ("gpt_oss", "gpt-4o", _GPT_OSS),
}
FAMILIES = list(_FAMILIES)
MODEL_TYPES = {model_type for model_type, *_ in _FAMILIES.values()}
WITH_TOWER = [family for family, (*_, settings) in _FAMILIES.items() if "vision_config" in settings]
# The converter's file of this one runs as another model.
_FAMILIES["gemma3_reshaped"] = (
    "gemma3_text",
    "gemma",
    _GEMMA | {"num_hidden_layers": 3, "query_pre_attn_scalar": 32, "sliding_window_pattern": 2},
)


def build(family, folder, **config_changes):
    model_type, tokenizer, settings = _FAMILIES[family]
    build_other(model_type, folder, tokenizer, settings | config_changes)
    tensors, config = tiny.tensors_of(folder), tiny.config_of(folder)
    if family in _AS_PUBLISHED:
        _AS_PUBLISHED[family](tensors, config)
        save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
    if family in WITH_TOWER:
        processor = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4], "image_seq_length": 4}
        (folder / "preprocessor_config.json").write_text(json.dumps(processor | {"size": {"longest_edge": 32}}))
    return folder


def _add_predictor(tensors, block, projection, norms):
    """A multi-token predictor under the name `block`, shaped like the model's second block."""
    shapes = {re.sub(r".*layers\.1\.", block, name): x.shape for name, x in tensors.items() if ".layers.1." in name}
    shapes |= {f"{name}.weight": (128,) for name in norms} | {f"{projection}.weight": (128, 256)}
    tensors |= {name: (0.05 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}


def _as_glm(tensors, _):
    """As GLM-4.5 and DeepSeek are published: one more block, with a copy of the embedding and the head."""
    at = "model.layers.2."
    _add_predictor(tensors, at, f"{at}eh_proj", [at + name for name in ("enorm", "hnorm", "shared_head.norm")])
    tensors[f"{at}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{at}shared_head.head.weight"] = tensors["lm_head.weight"].clone()


def _as_qwen(tensors, _):
    norms = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
    _add_predictor(tensors, "mtp.layers.0.", "mtp.fc", norms)


def _as_qwen_vl(tensors, _):
    tensors |= {name: x.mT for name, x in tensors.items() if ".experts." in name}


def _as_gemma_3(tensors, _):
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)


def _in_mxfp4(tensors, config):
    """As gpt-oss is published. In a few blocks no code is as large as the scale allows."""
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
        experts, columns, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        blocks[:, ::7] &= 0xBB
        tensors[f"{name}_blocks"] = blocks
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)


_AS_PUBLISHED = {
    **dict.fromkeys(("glm4_moe", "deepseek_v3", "deepseek_v32"), _as_glm),
    **dict.fromkeys(("qwen3_next", "qwen3_5"), _as_qwen),
    "gpt_oss_mxfp4": _in_mxfp4,
    "gemma3": _as_gemma_3,
    "qwen3_vl_moe": _as_qwen_vl,
}


def build_other(model_type, folder, tokenizer="gpt-2", settings=COMMON):
    """Of any model_type, with a tokenizer of one of `gguf_tokenizers.KINDS`."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    auto = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # Gemma 4's towers clip their layers, at first nowhere.
            tensor.clamp_(-20, 20)
        elif tensor.min() == tensor.max():  # Constant norms, biases and routers would hide a wrong order.
            tensor += 0.2 * torch.randn_like(tensor)
    model.to(torch.float32 if model_type == "gpt2" else torch.bfloat16).save_pretrained(folder)
    return with_tokenizer(folder, tokenizer)


SIXTEEN = {"format": "workbench-recipe", "format_version": 1, "bits": 16, "target": "gguf"}
SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def rewritten(base, path, types=lambda name: "Q5_1", change=None, keys=None, **options):
    """By the `gguf` package alone. `change(values)` edits the tensors, and a key set to None is dropped."""
    reader, keys = gguf.GGUFReader(base), keys or {}
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and keys.get(key, True) is not None:
            writer.add_key_value(key, keys.get(key, field.contents()), field.types[0], field.types[-1])
    if alignment := keys.get("general.alignment"):
        writer.add_custom_alignment(alignment)
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).copy() for tensor in reader.tensors}
    if change:
        change(values)
    for name, own in values.items():
        kind = gguf.GGMLQuantizationType[types(name) if own.ndim > 1 and "_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(own, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
