"""ModelOpt's two config shapes, in and out, and vLLM's way of matching their names."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import pydantic

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.placement import predictor_aliases
from workbench.checkpoint.recognise import fused_modules, kind_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FP8, FP8_STATIC, FULL, NVFP4, NVFP4_A4, Scheme
from workbench.targets.config_format import quantization_section
from workbench.targets.layer_map import (
    OWN_MATCHING,
    Context,
    LayerMap,
    Patterns,
    Resolution,
    Unmatched,
    all_aliases,
    validated,
)
from workbench.targets.vllm import RESPELLED_IN_MODELOPT
from workbench.util.names import Matcher, is_plain, no_match_error

NAME = "modelopt"
MIXED = "MIXED_PRECISION"
_NUMBER = re.compile(r"\d+")
# We write the first four. The others can be read, checked and converted.
ALGORITHMS = {
    "W4A16_NVFP4": NVFP4,
    "NVFP4": NVFP4_A4,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "FP8": FP8_STATIC,
    "FP8_PB_WO": Scheme(8, 128, "fp_block"),
    "MXFP8": Scheme(8, 32, "mx_fp", act_bits=8),
    "W4A16_AWQ": Scheme(4, 128),
    "W8A16": Scheme(8, -1),
}


class _Algorithm(pydantic.BaseModel):
    quant_algo: str
    group_size: pydantic.PositiveInt | None = None


class _Config(_Algorithm):
    exclude_modules: list[str] = []
    ignore: list[str] = []
    quantized_layers: dict[str, _Algorithm] = {}
    kv_cache_quant_algo: str = "none"
    kv_cache_scheme: str | dict[str, Any] = ""


def section_of(data: Mapping[str, Any]) -> Mapping[str, Any] | None:
    outer = quantization_section(data)
    inner = outer.get("quantization")
    section = inner if isinstance(inner, Mapping) else outer
    method = str(outer.get("quant_method") or NAME).lower()
    return section if method.startswith(NAME) and ("quant_algo" in section or "quant_method" in outer) else None


def read(data: Mapping[str, Any], origin: object) -> LayerMap:
    """Exclusions are the 16-bit entries. A mixed map has a 16-bit default."""
    config = validated(_Config, section_of(data) or {}, origin)

    def scheme(fields: _Algorithm) -> Scheme:
        if (found := ALGORITHMS.get(fields.quant_algo.upper())) is None:
            raise WorkbenchError(
                f"{origin} has the unknown quant_algo {fields.quant_algo!r}. Use {', '.join(ALGORITHMS)} or {MIXED}."
            )
        return found._replace(group_size=fields.group_size) if fields.group_size and found.bits == 4 else found

    mixed = config.quant_algo.upper() == MIXED
    entries = {name: scheme(fields) for name, fields in config.quantized_layers.items() if mixed}
    entries |= dict.fromkeys((*config.exclude_modules, *config.ignore), FULL)
    if "" in entries:
        raise WorkbenchError(f"{origin} has an empty module name, which would match every layer. Remove it.")
    cache = config.kv_cache_scheme or config.kv_cache_quant_algo
    if isinstance(cache, dict):
        cache = "FP8" if cache.get("num_bits") == 8 else "NVFP4"
    context = Context(kv_cache="" if cache.lower() == "none" else cache)
    return LayerMap(FULL if mixed else scheme(config), entries, (), NAME, context)


def exclusion_matcher(key: str) -> Matcher:
    """Exactly, as a glob, or as a substring: `model.layers.2` also excludes layer 20."""
    if is_plain(key):
        return lambda name: key in name
    return lambda name: key in name or fnmatch.fnmatchcase(name, key)


def exclusions(layer_map: LayerMap) -> list[str]:
    return [key for key, scheme in layer_map.entries.items() if not scheme.quantized]


def resolve(layer_map: LayerMap, layout: Layout) -> Resolution:
    """An exclusion wins. The default reaches every Linear, the head and towers too."""
    if layout.model_type in RESPELLED_IN_MODELOPT:
        layer_map = layer_map.under_our_names(layout)
    entries = {layout.full_name(key): scheme for key, scheme in layer_map.entries.items()}
    experts = {layer.name for layer in layout.layers if layer.container}
    unlisted = [alias for alias, name in all_aliases(layout).items() if not name or layout.is_extra(name)]
    # Runtimes have names for the head and for some other Linears that may be none of the file's.
    passed_over = experts | ({"lm_head", *unlisted} - layout.by_name.keys() - layout.fused.keys())
    keys = [key for key, scheme in entries.items() if not scheme.quantized and key not in passed_over]
    excluded = Patterns(dict.fromkeys(keys, FULL), exclusion_matcher)
    # vLLM asks about its own modules, so a whole container of experts is one question.
    modules = {module: excluded.first(module) for module in layout.fused}
    within = Patterns(dict.fromkeys(_reaching_into(layout, keys), FULL), exclusion_matcher)
    found = {}
    for layer in layout.layers:
        listed = entries.get(layer.name) or entries.get(layer.fused or "")
        default = FULL if layer.kind in ("embedding", "router") else layer_map.default
        alone = within if layer.container else excluded
        found[layer.name] = modules.get(layer.fused or "") or alone.first(layer.name) or listed or default
    known = layout.by_name.keys() | layout.fused.keys()
    if unknown := [key for key, scheme in entries.items() if scheme.quantized and key not in known]:
        return Resolution(found, Unmatched(mistake=no_match_error(unknown[0], layout.by_name)))
    return Resolution(found, excluded.unmatched(layout, is_plain))


def _reaching_into(layout: Layout, keys: Iterable[str]) -> list[str]:
    """The exclusions that could match some experts of a container. The others need not be tried on each."""
    names = (name for name in set(layout.representatives.values()) if layout.by_name[name].container)
    forms = "\n".join(_NUMBER.sub("0", name) for name in names)
    openings = {key: _NUMBER.sub("0", re.split(r"[*?\[]", key)[0]) for key in keys if key not in layout.fused}
    return [key for key, opening in openings.items() if opening in forms]


def as_runtime_map(layer_map: LayerMap) -> LayerMap:
    """One of our explicit maps in this format's terms: one algorithm with exclusions, where that can say it."""
    if layer_map.matching != OWN_MATCHING:
        return layer_map
    if layer_map.context.model_type in RESPELLED_IN_MODELOPT:
        layer_map = layer_map.with_aliases()
    quantized = {key: scheme for key, scheme in layer_map.entries.items() if scheme.quantized}
    head = [] if any(kind_of(name, False) == "head" for name in quantized) else ["lm_head"]
    kept = [name for name in dict.fromkeys((*head, *layer_map.context.kept)) if name not in quantized]
    kept += exclusions(layer_map)
    kept += predictor_aliases(set(layer_map.context.kept))
    drafts = predictor_aliases(set(kept))  # Of a predictor that is kept as a block past the last.
    kept += [alias for alias, name in layer_map.context.aliases.items() if not name or alias in drafts]
    # Under a mixed map an unlisted Linear stays at 16 bits, so an exclusion that reaches too far can go.
    overreaching = overreach(kept, quantized)
    excluded = dict.fromkeys((key for key in kept if key not in overreaching), FULL)
    if overreaching or len(set(quantized.values())) > 1:
        return LayerMap(FULL, quantized | excluded, (), NAME)
    return LayerMap(next(iter(quantized.values()), NVFP4), excluded, (), NAME)


def overreach(keys: Iterable[str], modules: Iterable[str]) -> dict[str, str]:
    """Map each exclusion that matches one of `modules` or of their fused modules to that module."""
    names = set(modules)
    reachable = sorted(names | set(fused_modules(names).values()))
    found = {key: next(filter(exclusion_matcher(key), reachable), None) for key in keys}
    return {key: name for key, name in found.items() if name}


def _algorithm(scheme: Scheme) -> dict[str, Any]:
    for name, known in ALGORITHMS.items():
        if scheme == known or (known.bits == 4 and scheme == known._replace(group_size=scheme.group_size)):
            return {"quant_algo": name} | ({"group_size": scheme.group_size} if scheme.bits == 4 else {})
    raise WorkbenchError(f"modelopt cannot hold {scheme.label}. Pass --model (model=) to convert it.")


def export(layer_map: LayerMap) -> dict[str, Any]:
    """hf_quant_config.json. vLLM requires the first four keys."""
    layer_map = as_runtime_map(layer_map)
    section: dict[str, Any] = {
        "quant_algo": MIXED,
        "group_size": 16,
        "kv_cache_quant_algo": layer_map.context.kv_cache or None,
        "exclude_modules": exclusions(layer_map),
    }
    if layer_map.default.quantized:
        section |= _algorithm(layer_map.default)
    else:
        section["quantized_layers"] = {key: _algorithm(s) for key, s in layer_map.entries.items() if s.quantized}
    # Loaders pick their reader by the producer's name.
    producer = {"name": NAME, "version": f"mixed-precision-workbench {version('mixed-precision-workbench')}"}
    return {"producer": producer, "quantization": section}


def flattened(file: Mapping[str, Any]) -> dict[str, Any]:
    """The `quantization_config` of config.json that says the same as an hf_quant_config.json of ours."""
    section = dict(file["quantization"])
    section["ignore"] = section.pop("exclude_modules")
    del section["kv_cache_quant_algo"]
    targets: dict[str, list[str]] = {}
    for name, fields in section.get("quantized_layers", {"Linear": section}).items():
        targets.setdefault(fields["quant_algo"], []).append(name)
    groups = (_group(ALGORITHMS[algorithm]) | {"targets": names} for algorithm, names in targets.items())
    config_groups = {f"group_{number}": group for number, group in enumerate(groups)}
    return {"quant_method": NAME, **section, "config_groups": config_groups, "producer": file["producer"]}


def _group(scheme: Scheme) -> dict[str, Any]:
    fields = {"num_bits": scheme.bits, "type": "float", "dynamic": False}
    if scheme == FP8:
        inputs = fields | {"dynamic": True, "strategy": "token"}
        return {"weights": fields | {"strategy": "channel"}, "input_activations": inputs}
    fields |= {"group_size": scheme.group_size} if scheme.bits == 4 else {}
    return {"weights": fields} | ({"input_activations": fields} if scheme.calibrated else {})
