"""Tiny models of the families that MLX runs, and prompts with an image for those that see.

They are the sweep's, but shaped as published ones are wherever MLX relies on that.
"""

import pytest
import torch

from tests.support import tiny
from tests.sweep import settings, small

_SIGLIP = {"image_size": 32, "patch_size": 8}
_YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 4096}
_GEMMA4 = {"patch_size": 4, "pooling_kernel_size": 2}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
AS_PUBLISHED = {
    **{kind: {"vision_config": _SIGLIP} for kind in ("idefics3", "smolvlm")},
    **{kind: {"vision_config": {"deepstack_visual_indexes": [0]}} for kind in ("qwen3_vl", "qwen3_vl_moe")},
    # With few heads, many of the indexer's scores tie at zero.
    **{kind: {"index_topk": 8, "index_n_heads": 32} for kind in ("deepseek_v32", "glm_moe_dsa")},
    "gemma3": {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": settings.ALSO["gemma4"]["text_config"] | {"pad_token_id": 0},
        "vision_config": _TOWER | _GEMMA4 | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16},
    },
    "gemma4_unified": {"vision_config": _GEMMA4 | {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 16}},
    "glm": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}},
    "gpt_neox": {"intermediate_size": 256},
    # mlx-lm rounds the ends of YaRN's ramp, and we warn of that.
    "gpt_oss": {"rope_parameters": _YARN},
    "jamba": {"num_experts": 1, "num_experts_per_tok": 1},
    "kimi_k25": {"tie_word_embeddings": False},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [1]},
    "lfm2_vl": {
        "text_config": {"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [1]},
        "vision_config": {"patch_size": 8, "num_patches": 16, "vision_use_head": False},
    },
    "llama4": {"vision_config": _SIGLIP | {"intermediate_size": 256}},
    "llava": {"vision_config": {"image_size": 16, "patch_size": 8, "num_hidden_layers": 2}},
    "minicpm3": {"tie_word_embeddings": False},
    "mistral3": {"vision_config": _SIGLIP | {"hidden_act": "silu"}},
    "muse_glimmer": {"out_hidden_size": 256},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
    "recurrent_gemma": {"num_key_value_heads": 1},
}


def build(model_type, folder):
    """Returns the float32 model."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(settings.ALSO, model_type, settings.ALSO.get(model_type, {}) | AS_PUBLISHED.get(model_type, {}))
        return small.build(model_type, folder)


def gpt_oss_in_mxfp4(folder):
    """Returns a source as gpt-oss is published. In some groups no code is as large as the scale allows."""

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
            experts, columns, rows = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_blocks"][:, ::7] &= 0xBB
            tensors[f"{name}_scales"] = torch.randint(120, 123, (experts, rows, columns // 32), dtype=torch.uint8)

    build("gpt_oss", plain := folder.with_name(f"{folder.name}-plain"))
    return tiny.altered(plain, folder, pack, quantization_config={"quant_method": "mxfp4"})


def with_image(config):
    """Return what the model's processor would give for a random image that takes four tokens."""
    kind, patch, chance = config.model_type, config.vision_config.patch_size, torch.Generator().manual_seed(0)
    image = [config.image_token_id] * 4
    if kind.startswith("qwen"):
        image = [config.vision_start_token_id, *image, config.vision_end_token_id]
    tokens = torch.tensor([[5, 15, *image, 25, 35]])
    marks, more = (tokens == config.image_token_id).long(), {}
    if kind.startswith("qwen") or kind == "muse_glimmer":
        shape, more = (16, 6 * patch**2), {"image_grid_thw": torch.tensor([[1, 4, 4]])}
        more |= {"mm_token_type_ids": marks} if kind.startswith("qwen") else {}
    elif kind.startswith("gemma4"):
        side, size = (4, patch) if kind == "gemma4" else (2, 2 * patch)
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side)).flip(1)[None]
        shape, more = (1, side**2, 3 * size**2), {"image_position_ids": places, "mm_token_type_ids": marks}
    elif kind == "lfm2_vl":
        shape = (1, 16, 3 * patch**2)
        more = {"spatial_shapes": torch.tensor([[4, 4]]), "pixel_attention_mask": torch.ones(1, 16).long()}
    else:
        side = config.vision_config.image_size
        shape = (1, 1, 3, side, side) if kind in ("idefics3", "smolvlm") else (1, 3, side, side)
        more = {"gemma3": {"token_type_ids": marks}, "mistral3": {"image_sizes": torch.tensor([[side, side]])}}
        more = more.get(kind, {})
    return {"input_ids": tokens, "pixel_values": torch.rand(shape, generator=chance), **more}
