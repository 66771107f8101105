"""AutoRound's `extra_config`, in and out."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from workbench.checkpoint.families import NOT_LINEAR_WORDS, family_of
from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError, warn
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.config_format import ConfigFormat, quantization_section, schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import (
    OWN_MATCHING,
    Context,
    LayerMap,
    Lowered,
    Patterns,
    Resolution,
    SchemeFields,
    prefix_list,
    validated,
)
from workbench.util.names import brief, regex_matcher

PACKING = "auto_round:auto_gptq"
_MOE_IN_MEMORY = (".block_sparse_moe.", ".mlp.")
_REGEX_SYNTAX = re.compile(r"[*+?^$()\[\]{}\\|]")
_NOT_LINEAR = re.compile("|".join((*NOT_LINEAR_WORDS, "wte", r"^ln_\w+$")))


class _Config(SchemeFields):
    packing_format: Lowered = PACKING
    block_name_to_quantize: str | list[str | list[str]] = ""
    extra_config: dict[str, SchemeFields] = {}  # noqa: RUF012 (pydantic copies defaults)


def _is_plain(key: str) -> bool:
    return not _REGEX_SYNTAX.search(key)


def _names_no_linear(key: str) -> bool:
    """Whether the last name in a key, plain or regex, is an embedding, norm, convolution or rotary module."""
    words = re.findall(r"[A-Za-z]\w+", key)
    return bool(words and "|" not in key and words[-1] != "unembed" and _NOT_LINEAR.search(words[-1]))


class AutoRoundConfig(ConfigFormat):
    def recognises(self, data: Mapping[str, Any]) -> bool:
        section = quantization_section(data)
        if method := section.get("quant_method"):
            return str(method).lower().replace("_", "-").endswith(("auto-round", "autoround"))
        return "bits" in section and "extra_config" in section

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        config = validated(_Config, quantization_section(data), origin)
        if config.bits is None:
            raise WorkbenchError(f"{origin} has no top-level `bits`. Add the default width.")
        default = config.scheme(Scheme(4, 128))
        entries = {key: fields.scheme(default) for key, fields in config.extra_config.items()}
        context = Context(packing="" if config.packing_format == PACKING else config.packing_format)
        return LayerMap(default, entries, prefix_list(config.block_name_to_quantize), self.rules.name, context)

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        """An exact name wins; every other key is an unanchored regex, and the first match wins."""
        layer_map = layer_map.under_our_names(layout)
        entries = layer_map.entries
        # A container's key is a regex too, but looking it up spares each of many experts a scan.
        patterns = Patterns(layer_map.inexact(layout), regex_matcher)
        position = {key: index for index, key in enumerate(entries)}
        found = {}
        for layer in layout.layers:
            key = patterns.first_key(layer.name)
            if layer.container in entries:
                key = min(filter(None, (key, layer.container)), key=position.__getitem__)
            # A pattern reaches no further than the default does, except that it can name the head.
            reached = layer_map.covers(layer) or layer.kind == "head" or layer.name.startswith(layer_map.prefixes)
            if layer.name in entries:
                found[layer.name] = entries[layer.name]
            elif key and reached and layer.kind != "router":
                found[layer.name] = entries[key]
            else:
                found[layer.name] = layer_map.default if layer_map.covers(layer) else FULL
        return Resolution(found, patterns.unmatched(layout, _is_plain))

    def export(self, layer_map: LayerMap) -> dict[str, Any]:
        if layer_map.matching == OWN_MATCHING:
            layer_map = _with_mixtral_alias(layer_map).with_aliases()
        default, entries = layer_map.default, dict(layer_map.entries)
        if layer_map.matching == OWN_MATCHING:
            entries = {k: v for k, v in entries.items() if v != default or not k.startswith(layer_map.prefixes)}
        elif harmful := [key for key in entries if _names_no_linear(key)]:
            warn(f"Left out of extra_config, since they name no Linear and break older vLLM: {brief(harmful)}.")
            entries = {key: scheme for key, scheme in entries.items() if key not in harmful}
        config = {
            "quant_method": "auto-round",
            "packing_format": layer_map.context.packing or PACKING,
            "data_type": default.data_type,
            "bits": default.bits,
            "group_size": default.group_size,
            "sym": default.sym,
            "block_name_to_quantize": ",".join(layer_map.prefixes),
            "extra_config": {key: scheme.to_json(default) for key, scheme in entries.items()},
        }
        return {key: value for key, value in config.items() if value != ""}

    def lookup(self, layer_map: LayerMap) -> Callable[[str], Scheme | None]:
        patterns = Patterns({key: s for key, s in layer_map.entries.items() if not _is_plain(key)}, regex_matcher)
        return lambda name: layer_map.entries.get(name) or patterns.first(name)

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        entries, packing = layer_map.entries, layer_map.context.packing
        reason = f"has rules under {packing} that we do not know" if packing else "does not load under this packing"
        unheld = {key: f"{s.label} {reason}" for key, s in schemes_by_key(layer_map).items() if not self.rules.holds(s)}
        remedy = "Use symmetric integers in groups of 32, 64 or 128."
        findings = findings_by("warning" if packing else "error", unheld, remedy)
        linears = {layer.name for layer in layout.layers if layer.kind != "embedding"} if layout else set()
        suspect = (key for key in entries if layer_map.matching != OWN_MATCHING and key not in linears)
        harmful = dict.fromkeys(filter(_names_no_linear, suspect), "this is no Linear, and older vLLM fails on it")
        findings += findings_by("error", harmful, "Remove the key: `workbench export` does.")
        overlooked = {
            key: "vLLM reads only the key of the expert container, and would apply the default"
            for key, scheme in entries.items()
            if re.search(r"\.experts\.(\d|\*\.)", key)
            and scheme != entries.get(key.partition(".experts.")[0] + ".experts", layer_map.default)
        }
        findings += findings_by("error", overlooked, "Name the container (`...experts`) instead.")
        if layout is None or layer_map.matching == OWN_MATCHING:
            return findings
        ambiguous = {
            key: "transformers matches this key inside names, and vLLM only at their end"
            for key, scheme in layer_map.under_our_names(layout).inexact(layout).items()
            if _is_plain(key) and scheme != layer_map.default and _matches_inside(key, layout, entries)
        }
        return findings + findings_by("error", ambiguous, "Write full names: `workbench export --model` does.")


def _with_mixtral_alias(layer_map: LayerMap) -> LayerMap:
    """Recipes of version 1 hold no aliases, and can be exported without their model."""
    if layer_map.context.aliases or not family_of(layer_map.context.model_type).numbered_projections:
        return layer_map
    keys = (key for key in layer_map.entries if _MOE_IN_MEMORY[0] in key)
    return layer_map.with_context(aliases={key.replace(*_MOE_IN_MEMORY): key for key in keys})


def _matches_inside(key: str, layout: Layout, entries: Mapping[str, Scheme]) -> bool:
    """Return whether a key matches a part of a module that has no key of its own, which would win."""
    modules = (x.container or x.name for x in layout.layers if x.in_decoder and x.name not in entries)
    return any(key in module and not f".{module}".endswith(f".{key}") for module in modules)
