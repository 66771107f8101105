"""The sizes of tiny models: by the name of a config key, and for the types that need more than that."""

# The first pattern that matches a key gives its largest value. No expert matrix is square, so none can be transposed
# unnoticed.
SIZES = [
    (r"(.*_)?vocab_size(_per_layer_input)?|n_vocab", 320),
    (r"hidden_size_per_layer_input|.*_rank|.*head_(dim|size)|(dim|d)_head|d_kv|kv_channels", 32),
    (r"moe_intermediate_size|expert_(ffn_hidden|intermediate)_size|.*expert_dim", 96),
    (r".*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|mlp_dim|dim_ff", 128),
    (r".*hidden_(size|dim)|.*d_model|n_embd|.*emb(ed|edding)?_(dim|size)|dim|width|.*proj(ection)?_dim", 64),
    (r"lru_width|output_dim|vision_output_dim|projector_input_dim|projector_output_dim", 64),
    (r"(num|n)_(local_|routed_)?experts|moe_num_experts", 4),
    (r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|experts_per_token", 2),
    (r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|(n|num|moe_num)_shared_experts", 1),
    (r".*(key_value|kv)_heads|mamba_n_groups|(num_|n_)?(mtp|nextn_predict)_layers", 1),
    (r".*heads|n_head", 2),
    (r".*(state_size|d_state|chunk_size)|rotary_dim|sliding_window", 16),
    (r"num_.*layers|num_blocks", 2),
    (r"max_position_embeddings|n_positions|n_ctx|max_seq_len|num_position_embeddings|position_embedding_size", 256),
]

BARE = ("deepseek_v4",)  # Published without the `model.` that transformers saves them with.

_SLIDING = ["sliding_attention", "full_attention"]
_SHARED_KV = {"num_hidden_layers": 4, "layer_types": _SLIDING * 2, "num_kv_shared_layers": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_VOCABULARY_MAP = {"vocabulary_map": {"<image>": 310, "<|extra_200|>": 311}}


def _mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


# By the type of a model or of its text decoder. Most defaults here are None, or lie in the model's code.
ALSO = {
    "hunyuan_v1_dense": {"head_dim": 32},
    "ministral": {"head_dim": 32},
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), _mrope(4, 6, 6)),
    "glm4v_text": _mrope(2, 3, 3, partial_rotary_factor=0.5),
    "glm_ocr_text": _mrope(4, 6, 6, partial_rotary_factor=1.0),
    "solar_open": {"partial_rotary_factor": 1.0},
    "falcon": {"ffn_hidden_size": 256},
    "qwen3_vl_text": _mrope(6, 5, 5),
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": _VOCABULARY_MAP,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96},
    },
    "deepseek_v2": _ROUTED,
    "deepseek_v32": {"index_head_dim": 64},
    "deepseek_ocr2_text": _ROUTED | {"mlp_layer_types": ["dense", "sparse"]},
    "dots1": _ROUTED,
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.0] * 4, "intermediate_size": 128},
    "gemma4_text": _SHARED_KV,
    "gemma4": {
        "text_config": {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
    },
    "glm4v_moe_text": _mrope(2, 3, 3, partial_rotary_factor=0.5),
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 4, "moe_topk": 2},
    "gpt_neox": {"intermediate_size": 256},
    "kimi_k25": {"tie_word_embeddings": False},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [1]},
    "lfm2_vl": {"vision_config": {"vision_use_head": False}},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"qk_head_dim": 64},
    "mamba2": {"num_heads": 16, "head_dim": 8, "state_size": 8},
    "mistral4": {"head_dim": 64, "qk_head_dim": 64, "rope_parameters": None},
    **{name: {"adapter_config": {"vision_feature_layer": [-1]}} for name in ("molmo2", "molmo3")},
    # mlx-lm has no sliding window for these two, so their checkpoints declare no longer a context.
    "gemma2": {"sliding_window": 64, "query_pre_attn_scalar": 32},
    "mistral": {"sliding_window": 64},
    **{
        name: {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
        for name in ("qwen4_exp_text", "qwen4_moe_text")
    },
    # vLLM reads these, and transformers saves them only if they are given.
    "qwen3_vl_moe_text": {"norm_topk_prob": True} | _mrope(6, 5, 5),
    "qwen3_moe": {"norm_topk_prob": True},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "recurrent_gemma": {"num_hidden_layers": 3, "num_key_value_heads": 1},
    "nemotron": {"num_key_value_heads": 1},
    "paligemma": {"text_config": {"num_key_value_heads": 1, "head_dim": 32}},
    "step3p7": {"text_config": {"sliding_window": 16}},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 64},
}
