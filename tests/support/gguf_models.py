"""Tiny random models of the families that we write as GGUF, wide enough for k-quants."""

import copy

import gguf
import torch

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
}
FAMILIES = list(_FAMILIES)
# The converter's file of this one runs as another model.
_FAMILIES["gemma3_reshaped"] = (
    "gemma3_text",
    "gemma",
    _GEMMA | {"num_hidden_layers": 3, "query_pre_attn_scalar": 32, "sliding_window_pattern": 2},
)


def build(family, folder, **config_changes):
    model_type, tokenizer, settings = _FAMILIES[family]
    return build_other(model_type, folder, tokenizer, settings | config_changes)


def build_other(model_type, folder, tokenizer="gpt-2", settings=COMMON):
    """Of any model_type, with a tokenizer of one of `gguf_tokenizers.KINDS`."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    auto = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = auto.from_config(config)
    for parameter in model.parameters():
        if parameter.min() == parameter.max():  # Constant norms, biases and routers would hide a wrong order.
            parameter.data += 0.2 * torch.randn_like(parameter)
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
