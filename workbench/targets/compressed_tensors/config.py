"""The `config_groups` of compressed-tensors, in and out."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic

from workbench.checkpoint.families import FUSED
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FP8, FULL, Scheme
from workbench.targets.config_format import quantization_section
from workbench.targets.layer_map import OWN_MATCHING, Context, LayerMap, Lowered, Patterns, Resolution, validated
from workbench.util.names import Matcher, regex_matcher

NAME = "compressed-tensors"
REGEX = "re:"
_LINEAR, _EMBEDDING = "Linear", "Embedding"
FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
_BY_TOKEN = {"num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
_EACH_EXPERT = r"\.\d+\."
_EXPERTS_TARGET = re.compile(rf"{REGEX}((?:\w+\\\.)+experts){re.escape(_EACH_EXPERT)}")
# vLLM renames plain targets to its own module names, but neither regexes nor targets without a dot. These two match
# under any prefix, except that of a multi-token predictor.
_ANY_PREFIX = r"(?!.*mtp\.)(.*\.)?"
_ANY_EXPERTS_TARGET = re.compile(rf"{REGEX}{re.escape(_ANY_PREFIX)}((?:\w+\\\.)+experts){re.escape(_EACH_EXPERT)}")
_ANY_HEAD = f"{REGEX}.*lm_head$"
_FROM_BLOCK_LIST = re.compile(r"\w+\.\d+\..*")


class _Arguments(pydantic.BaseModel):
    num_bits: Annotated[int, pydantic.Field(ge=1, le=32)] = 8
    type: Lowered = "int"
    symmetric: bool = True
    strategy: Lowered | None = None
    group_size: Annotated[int, pydantic.Field(ge=-1, le=2**20)] | None = None
    block_structure: Annotated[list[pydantic.PositiveInt], pydantic.Field(min_length=1)] | None = None


class _Group(pydantic.BaseModel):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None

    def scheme(self) -> Scheme:
        weights = self.weights
        if weights is None or weights.num_bits >= 16:
            return FULL
        group, data_type = weights.group_size or -1, weights.type
        if data_type == "float":
            data_type = {16: "nv_fp", 32: "mx_fp"}.get(group, "fp")
        if weights.block_structure:
            group, data_type = weights.block_structure[-1], f"{data_type}_block"
        act_bits = min(self.input_activations.num_bits, 16) if self.input_activations else 16
        return Scheme(weights.num_bits, group, data_type, weights.symmetric, act_bits)


class _Config(pydantic.BaseModel):
    config_groups: dict[str, _Group] = {}
    ignore: list[str] = []
    kv_cache_scheme: dict[str, Any] = {}


def read(data: Mapping[str, Any], origin: object) -> LayerMap:
    """The class name `Linear` gives the default, and the ignore list gives the 16-bit entries."""
    config = validated(_Config, quantization_section(data), origin)
    entries: dict[str, Scheme] = {}
    for group in config.config_groups.values():
        for target in group.targets:
            entries.setdefault(target, group.scheme())
    entries |= dict.fromkeys(config.ignore, FULL)
    context = Context(kv_cache=config.kv_cache_scheme or "")
    return LayerMap(entries.pop(_LINEAR, FULL), entries, (), NAME, context)


def _matcher(key: str) -> Matcher:
    return regex_matcher(key.removeprefix(REGEX), anchored=True) if key.startswith(REGEX) else key.__eq__


def name_lookup(entries: Mapping[str, Scheme]) -> Callable[[str], Scheme | None]:
    """The ignore list wins, then an exact name, then the first regex that matches."""
    # Our own targets for experts are looked up, which spares each of many experts a scan.
    containers = {name: scheme for key, scheme in entries.items() if (name := _container_in(key))}
    regexes = {key: scheme for key, scheme in entries.items() if key.startswith(REGEX) and not _container_in(key)}
    ignored = Patterns({key: scheme for key, scheme in regexes.items() if not scheme.quantized}, _matcher)
    targets = Patterns({key: scheme for key, scheme in regexes.items() if scheme.quantized}, _matcher)

    def lookup(name: str) -> Scheme | None:
        container, ending = name.partition(".experts.")[0] + ".experts", None
        if ".experts." in name and "mtp." not in name and (found := _FROM_BLOCK_LIST.search(container)):
            ending = f"*.{found[0]}"
        of_experts = entries.get(container) or containers.get(container) or containers.get(ending or "")
        return ignored.first(name) or entries.get(name) or of_experts or targets.first(name)

    return lookup


def _container_in(key: str) -> str | None:
    """The container that one of our targets for experts names, with `*.` for any prefix."""
    if found := _ANY_EXPERTS_TARGET.fullmatch(key):
        return "*." + found[1].replace("\\", "")
    return found[1].replace("\\", "") if (found := _EXPERTS_TARGET.fullmatch(key)) else None


def _target(key: str, prefixes: tuple[str, ...]) -> str:
    usual = prefixes in ((), ("model.layers",))
    if key.endswith(".experts") and not key.startswith(REGEX):
        found = None if usual else _FROM_BLOCK_LIST.search(key)
        return REGEX + (_ANY_PREFIX + re.escape(found[0]) if found else re.escape(key)) + _EACH_EXPERT
    return _ANY_HEAD if key == "lm_head" and not usual else key


def fused_target(module: str) -> str:
    """It matches the first member too, since transformers warns of each target that matches none of its modules."""
    parent, _, leaf = module.rpartition(".")
    # transformers unpacks the routed experts by the first regex that has that word, which shared ones must not give.
    parent = re.escape(parent).replace("experts", "expert[s]")
    return rf"{REGEX}{parent}\.({dict(FUSED)[leaf][0]}|{leaf})$"


def resolve(layer_map: LayerMap, layout: Layout) -> Resolution:
    entries, placement = layer_map.under_our_names(layout).entries, placement_of(layout)
    lookup, in_memory, found = name_lookup(entries), name_lookup(layer_map.entries), {}
    for layer in layout.layers:
        linear = layer.kind not in ("embedding", "router")
        module = (placement and placement.module(layer)) or layer.name
        named = lookup(layer.name) or (in_memory(module) if module != layer.name else None)
        by_class = entries.get(_EMBEDDING, FULL) if layer.kind == "embedding" else FULL
        found[layer.name] = named or (layer_map.default if linear else by_class)
    known = {*layout.by_name, *layout.fused, "lm_head", _ANY_HEAD, _EMBEDDING, *filter(_container_in, entries)}
    inexact = Patterns({key: scheme for key, scheme in entries.items() if key not in known}, _matcher)
    # A key without a dot may be the name of a class, which a layout does not know.
    return Resolution(found, inexact.unmatched(layout, lambda key: "." in key and not key.startswith(REGEX)))


def export(layer_map: LayerMap, holds: Callable[[Scheme], bool]) -> dict[str, Any]:
    """Our own maps name every target, so that no two groups overlap: the runtimes rank overlaps differently."""
    entries = dict(layer_map.entries)
    if layer_map.matching == OWN_MATCHING:
        layer_map = layer_map.with_aliases()
        entries = {"lm_head": FULL} | dict(layer_map.entries)
        # vLLM's Llama gives its embedding no name to be looked up by.
        for scheme in [own for key, own in entries.items() if key.endswith(".embed_tokens") and own.quantized]:
            entries[_EMBEDDING] = scheme
    elif layer_map.default.quantized:
        entries[_LINEAR] = layer_map.default
    targets: dict[Scheme, dict[str, None]] = {}
    for key, scheme in entries.items():
        if scheme.quantized and not holds(scheme):
            raise WorkbenchError(f"We do not write {scheme.label} as {NAME}. Pass --model (model=) to convert it.")
        targets.setdefault(scheme, {})[_target(key, layer_map.prefixes) if scheme.quantized else key] = None
    ignore = list(targets.pop(FULL, ()))
    groups = [{"targets": list(names)} | _group(scheme) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups} or {"pack-quantized"}
    config = {
        "quant_method": NAME,
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
    }
    cache = layer_map.context.kv_cache
    return config | ({"kv_cache_scheme": cache} if cache else {})


def _group(scheme: Scheme) -> dict[str, Any]:
    weights: dict[str, Any] = {"num_bits": scheme.bits, "type": "int", "symmetric": scheme.sym, "strategy": "channel"}
    if scheme.group_size != -1:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    if scheme.data_type == "int":
        inputs = {"input_activations": _BY_TOKEN | {"type": "int"}} if scheme.integer_inputs else {}
        return {"format": "pack-quantized", "weights": weights} | inputs
    if scheme == FP8:
        floats = {"type": "float"}
        return {"format": "float-quantized", "weights": weights | floats, "input_activations": _BY_TOKEN | floats}
    weights |= {"type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    inputs = {"input_activations": weights | {"dynamic": "local"}} if scheme.calibrated else {}
    return {"format": "nvfp4-pack-quantized", "weights": weights} | inputs
