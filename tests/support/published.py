"""Five jobs that people have published: tiny models under the published tensor names, and configs of the same shape."""

import json
import math
import re
from unittest import mock

import torch
from safetensors.torch import save_file

from tests.support import tiny
from tests.sweep import small
from tests.sweep.settings import ALSO

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_WIDE = tiny.FAMILIES["llama"][1] | {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.04}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "n_group": 1, "topk_group": 1}
_ROUTED |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True}


def built(model_type, settings, folder):
    with mock.patch.dict(tiny.FAMILIES, {model_type: (model_type, settings)}):
        return tiny.build(model_type, folder)


def saved(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(config))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def in_fp8(weight, powers_of_two=False):
    """Codes, block scales, and the values that they mean. Neighbouring scales differ, so that a wrong one shows."""
    shape = [math.ceil(size / 128) for size in weight.shape]
    scales = 2.0 ** torch.randint(-10, -5, shape) * (1 if powers_of_two else 1 + torch.rand(shape))
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    codes = (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _predictor(tensors, block, name, norms):
    """A multi-token predictor, with other weights than the block that it is shaped like."""
    own = {name + key.removeprefix(block): x.flip(0) for key, x in tensors.items() if key.startswith(block)}
    own |= {f"{name}{norm}.weight": 1 + 0.1 * torch.randn(256).bfloat16() for norm in norms}
    return own | {f"{name}eh_proj.weight": 0.05 * torch.randn(256, 512).bfloat16()}


# transformers knows MiMo-V2-Flash, which is the same network with Q, K and V apart.
MIMO_FLASH = _WIDE | _ROUTED | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 192, "v_head_dim": 128}
MIMO_FLASH |= {"layer_types": ["full_attention", "sliding_attention", "full_attention"], "attention_value_scale": 0.612}
MIMO = {key: value for key, value in MIMO_FLASH.items() if key != "layer_types"} | {
    "model_type": "mimo_v2",
    "architectures": ["MiMoV2ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_mimo_v2.MiMoV2Config"},
    "attention_projection_layout": "fused_qkv",
    "hybrid_layer_pattern": [0, 1, 0],
    "moe_layer_freq": [0, 1, 1],
    **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 192, "swa_v_head_dim": 128},
    **{"sliding_window": 128, "sliding_window_size": 128, "add_swa_attention_sink_bias": True},
    **{"rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334, "attention_bias": False},
    **{"hidden_act": "silu", "layernorm_epsilon": 1e-5, "dtype": "bfloat16", "quantization_config": FP8},
}
_MIMO_CODE = """from transformers import PretrainedConfig


class MiMoV2Config(PretrainedConfig):
    model_type = "mimo_v2"
"""


def chunked_fp8(q, k, v, chunks, restarts=True):
    """Codes and scales of [Q0 K0 V0 Q1 K1 V1 ...], and the values of Q, K and V."""
    pieces = [torch.cat(parts) for parts in zip(*(x.chunk(chunks) for x in (q, k, v)), strict=True)]
    grids = map(in_fp8, pieces if restarts else [torch.cat(pieces)])
    codes, scales, values = map(torch.cat, zip(*grids, strict=True))
    parts = values.unflatten(0, (chunks, -1)).split([len(x) // chunks for x in (q, k, v)], 1)
    return codes, scales, [part.flatten(0, 1) for part in parts]


def mimo(folder):
    """MiMo-V2.5-Pro in FP8, and the values of its tensors with `qkv_proj` in plain order.

    A chunk has 5.5 scale blocks in full attention, and 8 in the sliding window, where the scales' shape is therefore
    that of a tensor without chunks. Pro itself has as many key heads in both, and MiMo-V2.5 twice as many, as here.
    """
    values = tiny.tensors_of(built("mimo_v2_flash", MIMO_FLASH, folder.with_name(f"{folder.name}-flash")))
    at, norms = "model.mtp.layers.0.", ("enorm", "hnorm", "final_layernorm", "pre_mlp_layernorm", "input_layernorm")
    values |= _predictor(values, "model.layers.1.self_attn.", f"{at}self_attn.", ())
    values |= _predictor(values, "model.layers.0.mlp.", f"{at}mlp.", ()) | _predictor({}, "", at, norms)
    del values[f"{at}self_attn.eh_proj.weight"], values[f"{at}mlp.eh_proj.weight"]
    stored = {}
    for name in [name for name in values if name.endswith(".q_proj.weight")]:
        parts = [values.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        name = name.replace("q_proj", "qkv_proj")
        stored[name], stored[f"{name}_scale_inv"], parts = chunked_fp8(*parts, MIMO["num_key_value_heads"])
        values[name] = torch.cat(parts)
    for name in filter(re.compile(r"(gate|up|down)_proj").search, values):
        stored[name], stored[f"{name}_scale_inv"], values[name] = in_fp8(values[name])
    kept = [name.removesuffix(".weight") for name in values if ".o_proj." in name]
    saved(folder, values | stored, MIMO | {"quantization_config": FP8 | {"ignored_layers": kept}})
    (folder / "configuration_mimo_v2.py").write_text(_MIMO_CODE)
    return folder, values


def mimo_as_flash(values, folder):
    """A folder that transformers runs, of these MiMo-V2.5-Pro values."""
    tensors = {name: x.float() for name, x in values.items() if ".mtp." not in name}
    for name in [name for name in tensors if ".qkv_proj." in name]:
        heads = (len(tensors[name]) - 4 * 192) // 320
        parts = tensors.pop(name).split([4 * 192, heads * 192, heads * 128])
        tensors |= {name.replace("qkv", letter): part for letter, part in zip("qkv", parts, strict=True)}
    return saved(folder, tensors, MIMO_FLASH | {"model_type": "mimo_v2_flash"})


_DEEPSEEK = _WIDE | _ROUTED | {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_key_value_heads": 2}
_DEEPSEEK |= {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "head_dim": 64}
_DEEPSEEK |= {"v_head_dim": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}


def deepseek(folder):
    """DeepSeek-V3.2 in FP8, and its values. `kv_a_proj_with_mqa` has its real 576 rows, which end in half a block."""
    values = tiny.tensors_of(built("deepseek_v32", _DEEPSEEK, folder))
    at = "model.layers.2."
    values |= _predictor(values, "model.layers.1.", at, ("enorm", "hnorm", "shared_head.norm"))
    values[f"{at}embed_tokens.weight"] = values["model.embed_tokens.weight"]
    values[f"{at}shared_head.head.weight"] = values["lm_head.weight"]
    stored = {}
    for name in values:
        if re.search(r"(?<!eh)(?<!weights)_proj|indexer\.w[qk]", name):
            stored[name], stored[f"{name}_scale_inv"], values[name] = in_fp8(values[name], powers_of_two=True)
        elif re.search(r"e_score_correction_bias|indexer\.k_norm", name):
            values[name] = values[name].float()
    config = {"num_nextn_predict_layers": 1, "quantization_config": FP8 | {"scale_fmt": "ue8m0"}}
    return saved(folder, values | stored, tiny.config_of(folder) | config), values


def mage_vl(folder, blocks=3):
    """Mage-VL, and the Qwen3 that is its text decoder."""
    text = tiny.build("qwen3", folder.with_name(f"{folder.name}-text"), num_hidden_layers=blocks)
    tensors = {re.sub(r"^model\.", "model.language_model.", name): x for name, x in tiny.tensors_of(text).items()}
    tower = {
        "embeddings.patch_embedding.weight": (64, 3, 16, 16),
        "layernorm_pre.weight": (64,),
        "encoder.layers.0.self_attn.qkv.weight": (192, 64),
        "encoder.layers.0.self_attn.qkv.bias": (192,),
        "encoder.layers.0.mlp.fc1.weight": (128, 64),
        "merger.mlp.0.weight": (256, 256),
    }
    tensors |= {f"model.visual.{name}": torch.randn(shape).bfloat16() for name, shape in tower.items()}
    config = {"model_type": "mage_vl", "architectures": ["MageVLForConditionalGeneration"], "dtype": "bfloat16"}
    config |= {"text_config": tiny.config_of(text), "vision_config": {"model_type": "mage_vl_vision"}}
    return saved(folder, tensors, config | {"tie_word_embeddings": False}), text


def mage_vl_config(source):
    """A whole config.json that lists every module, and gives the members of vLLM's fused modules different widths."""
    config = tiny.config_of(source)
    leaves = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "down", "up"))]
    blocks = range(config["text_config"]["num_hidden_layers"])
    widths = {f"model.layers.{n}.{leaf}": 4 if (n + i) % 3 else 8 for n in blocks for i, leaf in enumerate(leaves)}
    entries = {
        key: {"bits": bits, "group_size": 64}
        for key, bits in (widths | {"model.embed_tokens": 8, "lm_head": 8}).items()
    }
    section = {"group_size": 64, "bits": 4, "mode": "affine", **entries}
    return config | {"quantization": section, "quantization_config": section}


def _small(model_type, folder, text, **more):
    with mock.patch.dict(ALSO, {model_type: {"text_config": text, **more}}):
        small.build(model_type, folder)
    return folder


def muse_glimmer(folder, blocks=2):
    kinds = (["sliding_attention", "full_attention"] * blocks)[:blocks]
    text = {"num_hidden_layers": blocks, "layer_types": kinds, "layer_rope_theta": [5e5] * blocks}
    return _small("muse_glimmer", folder, text | {"hidden_size": 128, "head_dim": 64}, out_hidden_size=256)


def muse_glimmer_config(blocks=2):
    """8 bits with a scale for each row, but for Q, K and V, which both names and regexes keep."""
    names = [f"model.language_model.layers.{n}.self_attn.{x}_proj" for n in range(blocks) for x in "qkv"]
    parts = ["embed_tokens", "vision_tower", "vision_adapter", "vision_projection"]
    patterns = [f".*{part}.*" for part in (*parts, *(rf"self_attn\.{x}_proj" for x in "qkv"))]
    return {
        **{"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "iters": 250},
        **{"bits": 8, "data_type": "int", "group_size": -1, "sym": True},
        "block_name_to_quantize": "model.language_model.layers",
        "extra_config": {key: {"bits": 16} for key in (*names, *patterns)},
    }


def inkling(folder, blocks=4):
    kinds = {"layer_types": (["hybrid_sliding", "hybrid"] * blocks)[:blocks], "local_layer_ids": [*range(0, blocks, 2)]}
    text = {"num_hidden_layers": blocks, "mlp_layer_types": ["dense"] * 2 + ["sparse"] * (blocks - 2)}
    text |= {"num_key_value_heads": 2, "swa_num_key_value_heads": 2}
    text |= {"hidden_size": 128, "moe_intermediate_size": 192, "n_shared_experts": 2, "dense_mlp_idx": 2}
    # vLLM's defaults are not those of the published model.
    text |= dict.fromkeys(("use_embed_norm", "use_sconv", "use_gate_bias", "use_global_scale"), True)
    vision = {"n_layers": 4, "patch_size": 8, "n_channels": 3, "vision_encoder_type": "hmlp", "use_vision_norm": True}
    audio = {
        "n_mel_bins": 2,
        "dmel_min_value": -7.0,
        "dmel_max_value": 2.0,
        "audio_mode": "dmel",
        "use_audio_norm": True,
    }
    towers = {"vision_config": vision | {"decoder_dmodel": 128}, "audio_config": audio | {"decoder_dmodel": 128}}
    tensors, at = tiny.tensors_of(_small("inkling_mm_model", folder, kinds | text, **towers)), "model.mtp.layers.0."
    tensors |= {name.replace("model.llm.layers.1.", f"{at}transformer_block."): x for name, x in tensors.items()}
    tensors |= {f"{at}{norm}.weight": tensors["model.llm.norm.weight"] for norm in ("hidden_norm", "embed_norm")}
    tensors[f"{at}input_proj.weight"] = 0.05 * torch.randn(128, 256).bfloat16()
    predictor = {"num_nextn_predict_layers": 1, "local_layer_ids": []}
    return saved(folder, tensors, tiny.config_of(folder) | {"mtp_config": predictor})


def inkling_config(blocks=4):
    """NVFP4 with 4-bit inputs for routed experts from block 3 on. Block 2 has experts too, and 0 and 1 are dense."""
    excluded = [f"model.llm.{x}" for x in ("embed", "embed_norm", "norm", "unembed")]
    excluded += ["model.audio.encoder", "model.audio.final_norm", "model.visual.final_norm"]
    excluded += [*(f"model.visual.layers.linear_{n}" for n in range(4)), "model.llm.layers.2.mlp.experts"]
    for n in range(blocks):
        own = ("global_scale", "w13_dn", "w2_md") if n < 2 else ("gate", "shared_experts")
        leaves = ("attn", "attn_norm", "attn_sconv", "mlp_norm", "mlp_sconv", *(f"mlp.{x}" for x in own))
        excluded += [f"model.llm.layers.{n}.{leaf}" for leaf in leaves]
    section = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "none", "group_size": 16, "exclude_modules": excluded}
    return {"quantization": section | {"modelopt_quant_config": {"algorithm": "max"}}}


def unpacked(words, bits):
    """Unsigned codes from words or bytes along the last axis, the first in the lowest bits."""
    shifts = torch.arange(0, 8, bits)
    return (words.contiguous().view(torch.uint8)[..., None].long() >> shifts & 2**bits - 1).flatten(-2)


def autoround_values(checkpoint):
    """The tensors of a checkpoint decoded without our code, and the bits and group size of the packed ones."""
    tensors, schemes = tiny.tensors_of(checkpoint), {}
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        words, scales, zeros = (tensors.pop(f"{module}.{leaf}").T for leaf in ("qweight", "scales", "qzeros"))
        bits = 32 * len(zeros) // len(words)
        codes = unpacked(words, bits) - (unpacked(zeros.T, bits).T + 1)[:, :1]
        group = codes.shape[1] // scales.shape[1]
        tensors[f"{module}.weight"] = codes * scales.float().repeat_interleave(group, 1)
        schemes[f"{module}.weight"] = bits, group
    return tensors, schemes


def nvfp4_stack(tensors, name):
    """One of Inkling's stacks of experts decoded without our code."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat((levels, -levels))[unpacked(tensors[name], 4)]
    return values * tensors[f"{name}.scale"].float().repeat_interleave(16, -1) * tensors[f"{name}.scale2"][:, :1, None]


def mlx_values(checkpoint):
    """As `autoround_values`, for groups of 64."""
    tensors, schemes = tiny.tensors_of(checkpoint), {}
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scales, biases = (tensors.pop(f"{module}.{x}").float().repeat_interleave(64, 1) for x in ("scales", "biases"))
        bits = 32 * tensors[f"{module}.weight"].shape[1] // scales.shape[1]
        tensors[f"{module}.weight"] = unpacked(tensors[f"{module}.weight"], bits) * scales + biases
        schemes[f"{module}.weight"] = bits, 64
    return tensors, schemes
