"""How other tools lay out packed integers, by what their configs say."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.checkpoint.repository import Repository
from workbench.errors import WorkbenchError
from workbench.targets.settings import unapplied_settings
from workbench.util.files import read_json_object

# AutoGPTQ and AutoAWQ kept the section in a file of its own before transformers read it.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_AUTOROUND = {"auto_round": 0, "auto_round:gptqmodel": 0, "auto_round:auto_gptq": 1, "auto_round:auto_awq": 0}
# These change the layout or add to the product. Other keys of GPTQ and AWQ say how the weights were found.
_UNKNOWN_LAYOUTS = ("is_marlin_format", "adapter", "rotation")


class Packing(NamedTuple):
    name: str
    zero_offset: int = 0  # GPTQ's first format stores each zero point minus one.
    along_rows: bool = False
    group_sizes: tuple[int, ...] = ()  # That the config states.


def packing_of(checkpoint: Repository) -> Packing:
    """Refuses one that is not weights alone in a layout that we know."""
    section = _section(checkpoint)
    method = str(section.get("quant_method", "")).lower().replace("_", "-")
    extra = section.get("extra_config")
    entries = [section, *(extra.values() if isinstance(extra, Mapping) else ())]
    sizes = (entry.get("group_size") for entry in entries if isinstance(entry, Mapping))
    groups = tuple(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 0))
    unknown = [key for key in _UNKNOWN_LAYOUTS if section.get(key)]
    if not section:
        return Packing("plain")
    if method == "gptq":
        form = str(section.get("checkpoint_format") or section.get("format") or "gptq").lower()
        if form in ("gptq", "gptq_v2") and not unknown:
            return Packing("gptq", int(form == "gptq"), False, groups)
        unknown = unknown or [f"checkpoint_format = {form!r}"]
    elif method == "awq":
        form = str(section.get("version") or section.get("format") or "gemm").lower()
        if form == "gemm" and not unknown:
            return Packing("awq", 0, True, groups)
        unknown = unknown or [f"version = {form!r}"]
    elif method.endswith(("auto-round", "autoround")):
        form = str(section.get("packing_format") or "auto_round:auto_gptq").lower()
        types = {str(x.get("data_type") or "int") for x in entries if isinstance(x, Mapping) and x.get("bits") != 16}
        rest = {key: value for key, value in section.items() if key not in ("packing_format", "backend")}
        unknown = unapplied_settings("autoround", {"quantization_config": rest})
        unknown += [f"data_type = {kind!r}" for kind in sorted(types) if not kind.startswith(("int", "float", "fp"))]
        if form in _AUTOROUND and not unknown:
            return Packing("autoround", _AUTOROUND[form], form.endswith("awq"), groups)
        unknown = unknown or [f"packing_format = {form!r}"]
    elif method == "compressed-tensors":
        unknown = [key for key in unapplied_settings(method, {"quantization_config": section}) if not _is_read(key)]
        listed = section.get("config_groups") or {}
        unknown += [f"{name} > input_activations" for name, group in listed.items() if group.get("input_activations")]
        unknown += ["kv_cache_scheme"] * bool(section.get("kv_cache_scheme"))
        if not unknown:
            return Packing(method)
    else:
        unknown = [f"quant_method = {method!r}"]
    raise WorkbenchError(f"Its config sets {'; '.join(unknown[:3])}, which we do not decode.")


def _section(checkpoint: Repository) -> Mapping[str, Any]:
    if isinstance(section := checkpoint.config.get("quantization_config"), Mapping):
        return section
    for file in _OWN_FILES.keys() & set(checkpoint.files):
        return {"quant_method": _OWN_FILES[file]} | read_json_object(checkpoint.fetch(file))
    return {}


def _is_read(setting: str) -> bool:
    """The tensors tell these."""
    last = setting.rpartition(" > ")[2]
    return last.startswith("actorder") or last in ("format = 'int-quantized'", "format = 'naive-quantized'")
