"""The settings of other tools' checkpoints that change what a runtime computes, and that our decoders do not apply.

Each format lists the keys that are applied or only describe how the weights were found. Any other key that is set
is unapplied, so a setting that a tool adds tomorrow is refused and not ignored.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.checkpoint.repository import Repository
from workbench.errors import WorkbenchError
from workbench.targets.compressed_tensors.config import FP8_CACHE
from workbench.targets.config_format import quantization_section
from workbench.targets.mlx.config import section_of as mlx_section
from workbench.util.files import read_json_object

Section = Mapping[str, Any]

_AUTOROUND_SCHEME = "bits group_size sym data_type act_group_size act_sym act_data_type act_dynamic scale_dtype"
_AUTOROUND_TUNING = """quant_method autoround_version provider block_name_to_quantize extra_config amp
batch_size dataset enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_alg_ext disable_opt_rtn
gradient_accumulate_steps iters lr minmax_lr low_gpu_mem_usage nsamples seqlen seed train_bs to_quant_block_names
quant_block_list supported_types static_attention_granularity static_kv_granularity model_free damp_percent"""
_AUTOROUND_PACKINGS = ("auto_round:auto_gptq",)  # The others store zero points or codes another way.

_CT_TOP = "quant_method config_groups ignore version global_compression_ratio"
_CT_FORMATS = ("pack-quantized", "nvfp4-pack-quantized", "float-quantized", "mixed-precision")
_CT_ARGUMENTS = "num_bits type symmetric group_size strategy observer observer_kwargs scale_dtype zp_dtype"
_CT_NVFP4_INPUTS = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": "local"}
_CT_TOKEN_INPUTS = {"num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}

_MODELOPT = "quant_method quant_algo group_size exclude_modules ignore quantized_layers config_groups producer"

_IMPORTED = re.compile(
    r"(act_bits|input_activations|block_structure|packing_format|backend|format|quantization_status|kv_cache_\w+)\b"
)


def unapplied_settings(target: str, config: Section) -> list[str]:
    """The paths of such keys in a checkpoint's config."""
    return list(_FINDERS[target](config)) if target in _FINDERS else []


def unread_settings(target: str, config: Section) -> list[str]:
    """Return those of the unapplied settings that a recipe made from the config does not hold either."""
    return [path for path in unapplied_settings(target, config) if not _IMPORTED.match(path.rpartition(" > ")[2])]


def _others(section: object, path: str, known: str, **allowed: tuple[object, ...]) -> Iterator[str]:
    """Keys that are set, and are neither `known` nor at one of their `allowed` values."""
    for key, value in section.items() if isinstance(section, Mapping) else ():
        plain = value.lower() if isinstance(value, str) else value
        if value and key not in known.split() and plain not in allowed.get(key, ()):
            yield f"{path}{key}" + (f" = {value!r}" if isinstance(value, str | int | float) else "")


def _autoround(config: Section) -> Iterator[str]:
    section, wide = quantization_section(config), (16, 32)
    known, packings = f"{_AUTOROUND_SCHEME} {_AUTOROUND_TUNING}", _AUTOROUND_PACKINGS
    yield from _others(section, "", known, act_bits=wide, packing_format=packings, backend=("auto", *packings))
    for name, entry in (section.get("extra_config") or {}).items():
        yield from _others(entry, f"extra_config > {name} > ", _AUTOROUND_SCHEME, act_bits=wide)


def _compressed_tensors(config: Section) -> Iterator[str]:
    section = dict(quantization_section(config))
    if isinstance(sparsity := section.get("sparsity_config"), Mapping) and sparsity.get("format") == "dense":
        del section["sparsity_config"]
    if is_fp8_cache(section.get("kv_cache_scheme")):
        del section["kv_cache_scheme"]
    yield from _others(section, "", _CT_TOP, format=_CT_FORMATS, quantization_status=("compressed",))
    for name, group in (section.get("config_groups") or {}).items():
        path, weights, inputs = f"config_groups > {name} > ", group.get("weights"), group.get("input_activations")
        yield from _others(group, path, "targets weights input_activations", format=_CT_FORMATS)
        # Under these two orders the columns were only visited in another order, and are stored in their own.
        yield from _others(weights, f"{path}weights > ", _CT_ARGUMENTS, actorder=("weight", "static"))
        if inputs and not _are_applied(inputs, weights or {}):
            yield f"{path}input_activations"


def _are_applied(inputs: Section, weights: Section) -> bool:
    if weights.get("num_bits") == 4 and _CT_NVFP4_INPUTS.items() <= inputs.items():
        return True
    return _CT_TOKEN_INPUTS.items() <= inputs.items() and inputs.get("type") == weights.get("type")


def is_fp8_cache(scheme: object) -> bool:
    """Return whether a cache is in FP8 with one stored scale for a block's keys, and one for its values."""
    return isinstance(scheme, Mapping) and FP8_CACHE.items() <= ({"dynamic": False} | dict(scheme)).items()


def _modelopt(config: Section) -> Iterator[str]:
    section = dict(quantization_section(config))
    if isinstance(section.get("quantization"), Mapping):
        section |= section.pop("quantization")
    yield from _others(section, "", _MODELOPT, kv_cache_quant_algo=("none",), kv_cache_scheme=("none",))
    for name, entry in (section.get("quantized_layers") or {}).items():
        yield from _others(entry, f"quantized_layers > {name} > ", "quant_algo group_size")


def _mlx(config: Section) -> Iterator[str]:
    if config.get("quantize_activations"):
        yield "quantize_activations"
    for name, entry in (mlx_section(config) or {}).items():
        yield from _others(entry, f"{name} > ", "bits group_size mode")


_FINDERS: dict[str, Callable[[Section], Iterator[str]]] = {
    "autoround": _autoround,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mlx": _mlx,
}


# How other tools lay out packed integers, by what their configs say.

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
    widths: Sequence[object] = ()  # All that the config names.
    symmetric: bool = False  # Whether the config rules out stored zero points, which loaders then leave unread.


def packing_of(checkpoint: Repository) -> Packing:
    """Refuses one that is not weights alone in a layout that we know."""
    section = _section(checkpoint)
    method = str(section.get("quant_method", "")).lower().replace("_", "-")
    extra = section.get("extra_config")
    entries = [section, *(extra.values() if isinstance(extra, Mapping) else ())]
    sizes = (entry.get("group_size") for entry in entries if isinstance(entry, Mapping))
    groups = tuple(dict.fromkeys(size for size in sizes if isinstance(size, int) and size > 0))
    unknown = [key for key in _UNKNOWN_LAYOUTS if section.get(key)]
    widths = [*_values_of(section, "bits"), *_values_of(section, "num_bits")]
    if not section:
        return Packing("plain")
    if method == "gptq":
        form = str(section.get("checkpoint_format") or section.get("format") or "gptq").lower()
        if form in ("gptq", "gptq_v2") and not unknown:
            return Packing("gptq", int(form == "gptq"), False, groups, widths)
        unknown = unknown or [f"checkpoint_format = {form!r}"]
    elif method == "awq":
        form = str(section.get("version") or section.get("format") or "gemm").lower()
        if form == "gemm" and not unknown:
            return Packing("awq", 0, True, groups, widths)
        unknown = unknown or [f"version = {form!r}"]
    elif method.endswith(("auto-round", "autoround")):
        form = str(section.get("packing_format") or "auto_round:auto_gptq").lower()
        types = {str(x.get("data_type") or "int") for x in entries if isinstance(x, Mapping) and x.get("bits") != 16}
        rest = {key: value for key, value in section.items() if key not in ("packing_format", "backend")}
        unknown = unapplied_settings("autoround", {"quantization_config": rest})
        unknown += [f"data_type = {kind!r}" for kind in sorted(types) if not kind.startswith(("int", "float", "fp"))]
        if form in _AUTOROUND and not unknown:
            return Packing("autoround", _AUTOROUND[form], form.endswith("awq"), groups, widths)
        unknown = unknown or [f"packing_format = {form!r}"]
    elif method == "compressed-tensors":
        unknown = [key for key in unapplied_settings(method, {"quantization_config": section}) if not _is_read(key)]
        listed = section.get("config_groups") or {}
        unknown += [f"{name} > input_activations" for name, group in listed.items() if group.get("input_activations")]
        unknown += ["kv_cache_scheme"] * bool(section.get("kv_cache_scheme"))
        if not unknown:
            return Packing(method, widths=widths, symmetric=all(_values_of(listed, "symmetric")))
    else:
        unknown = [f"quant_method = {method!r}"]
    raise WorkbenchError(f"Its config sets {'; '.join(unknown[:3])}, which we do not decode.")


def _values_of(settings: Mapping[str, Any], key: str) -> Iterator[Any]:
    """Yield the key's values at any depth."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _values_of(value, key)
        elif name == key:
            yield value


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
