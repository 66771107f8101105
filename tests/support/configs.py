"""Other tools' configs, in the forms in which they are published."""

AT = "model.layers.0"


Q, K, V, DOWN = (f"{AT}.{name}_proj" for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.down"))


SHAPES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
SHAPES |= {"num_key_value_heads": 1, "head_dim": 32, "vocab_size": 320}


def mlx(entries, bits=4):
    return {"quantization": {"bits": bits, "group_size": 64, **entries}}


def modelopt(excluded, algorithm="W4A16_NVFP4", **more):
    return {"quantization": {"quant_algo": algorithm, "group_size": 16, "exclude_modules": excluded, **more}}


def compressed(*groups, ignore=("lm_head",)):
    config_groups = {
        f"group_{number}": {"targets": targets, "weights": {"num_bits": bits, "group_size": 32, "symmetric": True}}
        for number, (targets, bits) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": config_groups, "ignore": list(ignore)}


def autoround(extra, **top):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 64, "extra_config": extra, **top}


EIGHT = {"bits": 8, "group_size": 64}


# As vision-language models are published for MLX: a whole config.json, with q, k and v apart.
PUBLISHED = {"model_type": "mage_vl", "text_config": SHAPES | {"model_type": "qwen3"}, "vision_config": {}}
PUBLISHED |= mlx({V: EIGHT, "model.embed_tokens": EIGHT})
CONFIGS = {
    "autoround": autoround({DOWN: {"bits": 8}, r".*\.1\.mlp.*": {"bits": 16}}, block_name_to_quantize="model.layers"),
    "mlx": mlx({DOWN: EIGHT, Q: False, "lm_head": True}),
    "modelopt": modelopt(["lm_head"], "MIXED_PRECISION", quantized_layers={DOWN: {"quant_algo": "NVFP4"}}),
    "compressed-tensors": compressed(([DOWN], 8), (["Linear"], 4)),
}
