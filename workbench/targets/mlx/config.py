"""The per-layer map in an MLX config.json, in and out."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic

from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import is_tower
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.config_format import quantization_section
from workbench.targets.layer_map import OWN_MATCHING, Context, LayerMap, Lowered, Resolution, Unmatched, validated
from workbench.targets.mlx.families import mlx_name
from workbench.util.names import brief, no_match_error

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
