"""Tiny models of families that need --gguf-base, chosen for what llama.cpp's converter does to their tensors."""

import torch

from tests.support import gguf_converter, gguf_models, tiny

_SMALL = gguf_models.COMMON | {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64}
_DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_key_heads": 2}
_DELTA |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "tie_word_embeddings": True}
_GEMMA |= {"hidden_size_per_layer_input": 32, "global_head_dim": 64}
_GEMMA |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 692)  # The converter adds no tokens for it.
_GEMMA |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}

# Our name for it: (model_type, config, keys that published configs have and transformers no longer saves).
FAMILIES = {
    "olmo2": ("olmo2", _SMALL, {}),  # Nothing moves.
    "smollm3": ("smollm3", _SMALL | {"tie_word_embeddings": True}, {}),  # Rows of q and k.
    "neox": ("gpt_neox", _SMALL, {"rotary_pct": 0.25}),  # Rows of the fused qkv, and of its bias.
    "deepseek_v2": ("deepseek_v2", _SMALL | _ROUTED | _LATENT | {"num_key_value_heads": 4}, {}),  # Splits kv_b_proj.
    # Its saved config does not name the sigmoid of its router, so the converter leaves that out.
    "deepseek_v3": ("deepseek_v3", _SMALL | _ROUTED | _LATENT | {"num_key_value_heads": 4}, {}),
    "qwen3_next": (  # Splits in_proj_qkvz.
        "qwen3_next",
        _SMALL | _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 96},
        {"full_attention_interval": 2},
    ),
    "qwen3_5_text": (  # Rows of value heads, and columns of out_proj.
        "qwen3_5_text",
        _SMALL | _DELTA | {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}},
        {"full_attention_interval": 2},
    ),
    "gemma4_text": ("gemma4_text", _SMALL | _GEMMA, {}),  # Keeps the experts' gate and up in one tensor.
    "glm4_moe": ("glm4_moe", _SMALL | _ROUTED, {"num_nextn_predict_layers": 1}),  # Keeps the predictor.
    "gpt_oss": ("gpt_oss", _SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2}, {}),  # Unweaves experts.
    "mamba": ("mamba", _SMALL | {"intermediate_size": 256, "time_step_rank": 32}, {}),  # Stores -exp(A_log).
}


def with_base(family, folder):
    """The model, and the converter's 16-bit file of it."""
    model_type, settings, published = FAMILIES[family]
    is_gemma = family == "gemma4_text"
    built = gguf_models.build_other(model_type, folder / "built", "gemma" if is_gemma else "gpt-2", settings)
    model = tiny.altered(built, folder / family, _add_predictor if family == "glm4_moe" else None, **published)
    return model, gguf_converter.convert(model, folder / "base.gguf", byte_level=not is_gemma)


WITH_WINDOW = ["mistral", "phi3", "starcoder2", "gemma2"]  # llama.cpp applies only the last one's.


def with_window(model_type, folder):
    """A model with a sliding window of 16 tokens, and the converter's 16-bit file of it."""
    settings = _SMALL | {"sliding_window": 16, "original_max_position_embeddings": 2048}
    settings |= {"query_pre_attn_scalar": 32, "tie_word_embeddings": True} if model_type == "gemma2" else {}
    model = gguf_models.build_other(model_type, folder / "model", "gpt-2", settings)
    return model, gguf_converter.convert(model, folder / "base.gguf", byte_level=True)


def _add_predictor(tensors):
    """As GLM-4.5 is published: one more block, with a copy of the embedding and the head."""
    at, width = "model.layers.2.", _SMALL["hidden_size"]
    shapes = {name.replace("layers.1.", "layers.2."): x.shape for name, x in tensors.items() if "layers.1." in name}
    shapes |= {f"{at}{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes[f"{at}eh_proj.weight"] = (width, 2 * width)
    tensors |= {name: (0.05 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    tensors[f"{at}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{at}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
