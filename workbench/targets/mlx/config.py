"""The per-layer map in an MLX config.json, in and out."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from workbench.checkpoint.config import omitted_defaults, text_settings
from workbench.checkpoint.families import NUMBERED_PROJECTIONS
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import is_tower
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.config_format import quantization_section
from workbench.targets.layer_map import OWN_MATCHING, Context, LayerMap, Lowered, Resolution, Unmatched, validated
from workbench.util.names import brief, no_match_error

# What mlx-lm calls things after each model's `sanitize`, and the config keys that it reads.

VISION_FILE = "optiq/optiq_vision.safetensors"
# mlx-lm and mlx-vlm refuse tensors that they do not build, such as `mtp.*`. Neither looks here.
UNUSED_FILE = "unused/unused.safetensors"

_NESTED = (("model.language_model.", "language_model.model."), ("lm_head", "language_model.lm_head"))
_SAME = (
    *("llama", "mistral", "mixtral", "smollm3", "phi3", "olmoe", "granite", "granitemoe"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "deepseek_v3", "kimi_k2"),
    *("cohere", "ernie4_5", "falcon_mamba", "glm4", "glm4_moe_lite", "gptj", "helium", "hunyuan_v1_dense", "internlm3"),
    *("laguna", "mamba", "ministral3", "nemotron", "olmo2", "olmo3", "phi", "seed_oss", "stablelm", "starcoder2"),
    *("gemma4_text", "glm4_moe"),
)

# By model_type: beginnings of our names, and what MLX has in their place.
RENAMES: dict[str, tuple[tuple[str, str], ...]] = {
    **dict.fromkeys(_SAME, ()),
    **dict.fromkeys(("gemma3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"), _NESTED),
    **dict.fromkeys(("gemma4", "llava", "muse_glimmer"), _NESTED),
    "gpt2": (("transformer.", "model."),),
    "mage_vl": (("model.language_model.", "model."),),  # mlx-optiq adds this model to mlx-lm.
}

_EXPERT = re.compile(r"\.experts\.\d+\.(\w+)$")


def stacked_experts(model_type: str) -> str:
    """What stands in the place of `.experts.N.`."""
    return ".experts.switch_glu." if model_type.startswith("gemma4") else ".switch_mlp."


def mlx_name(model_type: str, name: str) -> str:
    """Return mlx-lm's name of a module or a tensor. All experts of a block share one name a projection."""
    name = _EXPERT.sub(lambda found: stacked_experts(model_type) + NUMBERED_PROJECTIONS.get(found[1], found[1]), name)
    for ours, theirs in RENAMES.get(model_type, ()):
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name


def our_name(model_type: str, name: str) -> str:
    """The inverse of `mlx_name`, except that stacked experts stay stacked."""
    for ours, theirs in RENAMES.get(model_type, ()):
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name


def sidecar_name(name: str) -> str:
    return re.sub(r"^visual\.", "vision_tower.", name.removeprefix("model."))


def is_channel_first(name: str, shape: tuple[int, ...]) -> bool:
    """Whether this is one of the convolutions that the sidecar holds with its channels last."""
    return name.endswith(("patch_embed.proj.weight", "patch_conv.weight")) and len(shape) > 3 and shape[1] == 3


def readable_config(config: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """Add transformers' defaults, and the older spellings that mlx-lm reads. It would silently take its own."""
    settings, defaults = text_settings(config), omitted_defaults(config)
    if isinstance(text := config.get("text_config"), dict):
        outer = {"vocab_size": settings["vocab_size"]} if "vocab_size" in settings else {}
        return outer | dict(config) | {"text_config": _with_older_keys(text | defaults, settings, tied)}
    return _with_older_keys({**config, **defaults}, settings, tied)


def _with_older_keys(config: Mapping[str, Any], settings: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    older: dict[str, Any] = {}
    rope = settings.get("rope_parameters") or {}
    kinds = settings.get("layer_types") or []
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else None
    if "linear_attention" in kinds:
        older["full_attention_interval"] = period
    if "sliding_attention" in rope:
        older["rope_local_base_freq"] = rope["sliding_attention"].get("rope_theta")
        older["sliding_window_pattern"] = period
        rope = rope.get("full_attention") or {}
    older |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if (kind := rope.get("rope_type", "default")) != "default":
        older["rope_scaling"] = {"type": kind, **rope}
    if config.get("model_type") == "qwen3_moe":
        older["num_experts"] = config.get("num_local_experts")
    if config.get("model_type") in ("qwen3_moe", "glm4_moe") and config.get("num_attention_heads"):
        older["head_dim"] = config.get("hidden_size", 0) // config["num_attention_heads"]
    if config.get("model_type") == "glm4_moe":
        config = {"rope_scaling": None, **config}
    older["n_ctx"] = config.get("n_positions")
    missing = {key: value for key, value in older.items() if value is not None and config.get(key) is None}
    return dict(config) | missing | {"tie_word_embeddings": tied}


NAME = "mlx"
_DATA_TYPES = {"affine": "int", "mxfp4": "mx_fp", "mxfp8": "mx_fp", "nvfp4": "nv_fp"}
_SETTINGS = ("bits", "group_size", "mode")
_MADE_AT_LOAD = (".embed_q", ".unembed_out")  # From DeepSeek's kv_b_proj.


class _Entry(pydantic.BaseModel):
    """An entry inherits nothing: what it leaves out takes MLX's own default."""

    bits: Annotated[int, pydantic.Field(ge=1, le=32)] = 4
    group_size: Annotated[int, pydantic.Field(ge=1, le=2**20)] = 64
    mode: Lowered = "affine"


def affine(bits: int, group_size: int) -> Scheme:
    return Scheme(bits, group_size, sym=False)


def section_of(data: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The map, from a whole config.json or on its own."""
    for section in (data.get("quantization"), quantization_section(data)):
        if isinstance(section, Mapping) and {"bits", "group_size"} <= section.keys():
            foreign = section.keys() & {"quant_method", "extra_config", "sym"}
            return None if foreign else section
    return None


def read(data: Mapping[str, Any], origin: object) -> LayerMap:
    section = section_of(data) or {}

    def scheme(fields: Mapping[str, Any], place: object) -> Scheme:
        entry = validated(_Entry, fields, place)
        if entry.mode not in _DATA_TYPES:
            raise WorkbenchError(f"{place} has the unknown mode {entry.mode!r}. Use one of {', '.join(_DATA_TYPES)}.")
        data_type = _DATA_TYPES[entry.mode]
        return FULL if entry.bits >= 16 else Scheme(entry.bits, entry.group_size, data_type, data_type != "int")

    default = scheme({key: section.get(key) for key in _SETTINGS}, origin)
    entries, sixteen = {}, []
    for key, value in section.items():
        if isinstance(value, bool):
            entries[key] = default if value else FULL
        elif isinstance(value, Mapping):
            entries[key] = scheme(value, f"{origin}: {key}")
            if not entries[key].quantized:
                sixteen.append(key)
        elif key not in _SETTINGS and value is not None:
            raise WorkbenchError(f"{origin}: {key} must be false, or hold bits and group_size. Correct that entry.")
    return LayerMap(default, entries, (), NAME, Context(written_as_16_bits=sixteen))


def export(layer_map: LayerMap) -> dict[str, Any]:
    entries = dict(layer_map.entries)
    if layer_map.matching == OWN_MATCHING:
        model_type = layer_map.context.model_type
        entries = {mlx_name(model_type, module): scheme for module, scheme in layer_map.by_module().items()}
    section = {"mode": "affine"} | _fields(layer_map.default)
    section |= {key: scheme.quantized and _fields(scheme) for key, scheme in entries.items()}
    return {"quantization": section, "quantization_config": section}


def _fields(scheme: Scheme) -> dict[str, Any]:
    mode = {} if scheme.data_type == "int" else {"mode": f"{scheme.data_type.replace('_', '')}{scheme.bits}"}
    return {"bits": scheme.bits, "group_size": scheme.group_size} | mode


def resolve(layer_map: LayerMap, layout: Layout) -> Resolution:
    """Keys match exactly, under MLX's names.

    The tensors decide about an unlisted module, and a config alone has none. A map that repeats its default
    lists all that is quantized; any other lists exceptions, as `mlx_lm.convert` writes them.
    """
    entries, default = layer_map.entries, layer_map.default
    exhaustive = default in entries.values()

    def unlisted(layer: Layer) -> Scheme:
        built = layer.kind not in ("tower", "extra", "router")
        return default if built and not exhaustive and layer.columns % default.group(layer.columns) == 0 else FULL

    names = {layer.name: mlx_name(layout.model_type, layer.name) for layer in layout.layers}
    found = {layer.name: entries.get(names[layer.name]) or unlisted(layer) for layer in layout.layers}
    modules = (layout.full_name(tensor.name).rpartition(".")[0] for tensor in layout.others)
    known = {*names.values(), *(mlx_name(layout.model_type, module) for module in (*modules, "lm_head"))}
    idle = [key for key in entries if key not in known and not key.endswith(_MADE_AT_LOAD) and not is_tower(key)]
    if wrong := [key for key in idle if entries[key].quantized]:
        return Resolution(found, Unmatched(mistake=no_match_error(wrong[0], set(names.values()))))
    return Resolution(found, Unmatched([f"Keys that name no layer are ignored: {brief(idle)}."] if idle else []))
