"""The mmproj file, in which llama.cpp takes a model's vision and audio towers. It is not quantized."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.recognise import is_tower
from workbench.checkpoint.side_files import SideFiles
from workbench.targets.codec import Origin
from workbench.targets.gguf import metadata
from workbench.targets.gguf.families import GELU, Settings, differs
from workbench.targets.gguf.files import field_of
from workbench.targets.gguf.template import Generated, Mmproj
from workbench.targets.gguf.tensors import interleaved
from workbench.util.names import brief

Change = Callable[[Tensor, Settings], Tensor]  # Of a tensor in float32, given the vision tower's config.
_ENDINGS = (".weight", ".bias", ".input_max", ".input_min", ".output_max", ".output_min")
_MOST_BLOCKS = 128
_IN_FLOAT32 = re.compile(r"_embd\.|patch_merger|conv1d|conv_dw|^a\.input_projection")
_PATCHES = "v.patch_embd.weight"
_BREAK = "[IMG_BREAK]"


class Tower(NamedTuple):
    keys: Callable[[Settings, Settings], dict[str, Any]]  # Under `clip.`, from the model's and the processor's config.
    renames: Mapping[str, str]  # Patterns that are replaced in turn, to give a name that the `gguf` package knows.
    changes: Mapping[str, Change] = {}  # By a pattern over GGUF's names.
    activations: Sequence[str] = GELU


class Missing(Exception):
    """Holds a clause that says why we cannot write the file, such as "it has no processor"."""


def _gemma_3_keys(config: Settings, processor: Settings) -> dict[str, Any]:
    tower = config["vision_config"]
    pooled = tower["image_size"] // tower["patch_size"] // math.isqrt(config["mm_tokens_per_image"])
    return {"projector_type": "gemma3", "vision.projector.scale_factor": None if pooled == 4 else pooled}


def _smolvlm_keys(config: Settings, processor: Settings) -> dict[str, Any]:
    longest = processor.get("size", {}).get("longest_edge", config["vision_config"]["image_size"])
    keys = {"projector_type": "idefics3", "vision.projector.scale_factor": config["scale_factor"]}
    return keys | {"vision.preproc_image_size": longest}


def _pixtral_keys(config: Settings, processor: Settings) -> dict[str, Any]:
    keys = {"projector_type": "pixtral", "vision.spatial_merge_size": config["spatial_merge_size"]}
    keys |= {"use_gelu": None, "use_silu": True} if config["vision_config"]["hidden_act"] == "silu" else {}
    return keys | {"vision.attention.layer_norm_epsilon": 1e-5}


def _qwen_keys(config: Settings, processor: Settings) -> dict[str, Any]:
    tower = config["vision_config"]
    if tower["temporal_patch_size"] != 2:
        raise Missing(differs("temporal_patch_size", tower["temporal_patch_size"], 2))
    return {
        "projector_type": "qwen3vl_merger",
        "vision.image_size": math.isqrt(tower["num_position_embeddings"]) * tower["patch_size"],
        "vision.block_count": tower["depth"],
        "vision.attention.head_count": tower["num_heads"],
        "vision.spatial_merge_size": tower["spatial_merge_size"],
        "vision.is_deepstack_layers": [x in tower.get("deepstack_visual_indexes", ()) for x in range(tower["depth"])],
    }


def _gemma_4_keys(config: Settings, processor: Settings) -> dict[str, Any]:
    keys = {"vision.projector_type": "gemma4v", "vision.image_size": 224}  # llama.cpp needs a size, and uses none.
    if not (tower := config.get("audio_config")):
        return keys
    audio = {
        **{"projector_type": "gemma4a", "projection_dim": config["text_config"]["hidden_size"]},
        **{"embedding_length": tower["hidden_size"], "feed_forward_length": 4 * tower["hidden_size"]},
        **{"block_count": tower["num_hidden_layers"], "num_mel_bins": tower.get("input_feat_size", 128)},
        **{"attention.head_count": tower["num_attention_heads"], "attention.layer_norm_epsilon": tower["rms_norm_eps"]},
    }
    return keys | {"has_audio_encoder": True} | {f"audio.{key}": value for key, value in audio.items()}


def _with_rotated_neighbours(rows: Tensor, tower: Settings) -> Tensor:
    return rows[torch.tensor(interleaved(len(rows), tower["num_attention_heads"]), device="cpu").argsort()]


def _as_convolution(rows: Tensor, tower: Settings) -> Tensor:
    return rows.unflatten(1, (tower["patch_size"], tower["patch_size"], 3)).permute(0, 3, 1, 2)


_GEMMA_3 = Tower(
    _gemma_3_keys,
    {r"^model\.": "", r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model.", r"_weight$": ".weight"},
    {"soft_emb_norm": lambda values, _: values + 1},
)
_PIXTRAL = Tower(
    _pixtral_keys, {r"^model\.": ""}, {r"\.attn_[qk]\.": _with_rotated_neighbours}, ("silu", "gelu", *GELU)
)
_QWEN = Tower(
    _qwen_keys,
    {
        r"^model\.": "",
        r"visual\.merger\.linear_fc1": "mm.0",
        r"visual\.merger\.linear_fc2": "mm.2",
        r"visual\.merger\.norm": "v.post_ln",
        r"visual\.deepstack_merger_list\.(\d+)\.(linear_)?": r"v.deepstack.\1.",
    },
)
_GEMMA_4 = Tower(
    _gemma_4_keys,
    {
        r"^model\.audio_tower\.": "conformer.",
        r"^model\.vision_tower\.encoder\.": "vision_model.model.",
        r"\.linear\.weight$": ".weight",
        r"(per_dim_scale|position_embedding_table)$": r"\1.weight",
    },
    {
        "per_dim_scale": lambda values, _: torch.nn.functional.softplus(values),
        r"conv_dw\.weight": lambda values, _: values.squeeze(1),
        r"patch_embd\.weight": _as_convolution,
    },
)
# By model_type.
TOWERS = {
    **{"gemma3": _GEMMA_3, "gemma4": _GEMMA_4, "mistral3": _PIXTRAL},
    **dict.fromkeys(("idefics3", "smolvlm"), Tower(_smolvlm_keys, {})),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}


def built_mmproj(layout: Layout, origin: Origin, tokens: Sequence[str]) -> Mmproj:
    """Describe the file for one of `TOWERS`, without reading a weight. Raises `Missing`."""
    tower, config = TOWERS[layout.model_type], metadata.whole_config(layout)
    if not (vision := config.get("vision_config")):
        raise Missing("it has no vision_config")
    if (activation := vision.get("hidden_act") or vision["hidden_activation"]) not in tower.activations:
        raise Missing(differs("vision tower's activation", activation, tower.activations[0]))
    processor = _processor(origin.side_files)
    keys = _usual_keys(config, processor) | tower.keys(config, processor)
    fields = {f"clip.{key}": field_of(f"clip.{key}", value) for key, value in keys.items() if value is not None}
    tensors = _tensors(tower, layout, origin, vision)
    if tower is _PIXTRAL:
        tensors["v.token_embd.img_break"] = _row_break(layout, tokens)
    return Mmproj({"general.architecture": field_of("general.architecture", "clip"), **fields}, tensors)


def _processor(files: SideFiles) -> Settings:
    try:
        older, newer = (json.loads(files.text(f"{x}processor_config.json") or "{}") for x in ("pre", ""))
        settings = older | newer | newer.get("image_processor", {})
        return settings | {key: [float(x) for x in settings[key]] for key in ("image_mean", "image_std")}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise Missing("it has no preprocessor_config.json that gives image_mean and image_std") from None


def _usual_keys(config: Settings, processor: Settings) -> dict[str, Any]:
    tower = config["vision_config"]
    vision = {
        "projection_dim": config["text_config"]["hidden_size"],
        **{"image_size": tower.get("image_size"), "patch_size": tower["patch_size"]},
        **{"embedding_length": tower["hidden_size"], "feed_forward_length": tower["intermediate_size"]},
        **{"block_count": tower.get("num_hidden_layers"), "attention.head_count": tower.get("num_attention_heads")},
        "attention.layer_norm_epsilon": tower.get("layer_norm_eps") or tower.get("rms_norm_eps") or 1e-6,
        **{"image_mean": processor["image_mean"], "image_std": processor["image_std"]},
    }
    return {"has_vision_encoder": True, "use_gelu": True} | {f"vision.{key}": value for key, value in vision.items()}


def _tensors(tower: Tower, layout: Layout, origin: Origin, vision: Settings) -> dict[str, Generated]:
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, _MOST_BLOCKS)
    tensors, unknown, deepstack = {}, [], vision.get("deepstack_visual_indexes", ())
    for source, stored in sorted(origin.source.decoded.tensors.items()):
        if not is_tower(source) or source in layout.dropped or ".head." in source:  # No model runs SigLIP's head.
            continue
        spelling = source
        for pattern, replacement in tower.renames.items():
            spelling = re.sub(pattern, replacement, spelling)
        if (name := known.get_name(spelling, _ENDINGS)) is None:
            unknown.append(source)
            continue
        name = re.sub(r"(?<=deepstack\.)\d+", lambda number: str(deepstack[int(number[0])]), name)
        changes = {name: next((x for pattern, x in tower.changes.items() if re.search(pattern, name)), _unchanged)}
        if name == _PATCHES and len(stored.shape) == 5:  # A convolution over two frames becomes one for each.
            changes = {name: lambda x, _: x[:, :, 0], f"{name}.1": lambda x, _: x[:, :, 1]}
        for own, change in changes.items():
            shape = tuple(change(torch.empty(stored.shape or (1,), device="meta"), vision).shape)
            make = partial(_changed, source, change, vision)
            tensors[own] = Generated(_dtype(own, shape, tower, layout), shape, source, make)
    if unknown:
        raise Missing(f"llama.cpp has no name for its {brief(unknown)}")
    if _PATCHES not in tensors:
        raise Missing("its vision tower's weights are missing")
    return tensors


def _unchanged(values: Tensor, tower: Settings) -> Tensor:
    return values


def _changed(source: str, change: Change, vision: Settings, reader: Reader) -> Tensor:
    return change(torch.atleast_1d(reader.plain(source).float()), vision)


def _dtype(name: str, shape: tuple[int, ...], tower: Tower, layout: Layout) -> str:
    if len(shape) == 1 or _IN_FLOAT32.search(name):
        return "F32"
    # llama.cpp transposes Gemma 3's projection, which it cannot do in bfloat16.
    is_transposed = tower is _GEMMA_3 and "input_projection" in name
    return "BF16" if layout.tower_dtype == "BF16" and not is_transposed else "F16"


def _row_break(layout: Layout, tokens: Sequence[str]) -> Generated:
    """Pixtral ends each row of patches with a token, whose embedding llama.cpp takes from this file."""
    if _BREAK not in tokens:
        raise Missing(f"its tokenizer has no {_BREAK}")
    table, row = next(layer for layer in layout.layers if layer.is_input_embedding), tokens.index(_BREAK)
    return Generated("F32", (table.columns,), table.tensor, lambda x: x.weight(table, None, range(row, row + 1))[0])
