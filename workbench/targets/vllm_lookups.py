"""How vLLM finds a module's scheme in each format's config, and where that is not what the config means."""

import re
from collections.abc import Callable, Mapping

from workbench.checkpoint.layout import Layout
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap, Patterns
from workbench.targets.modelopt.config import exclusion_matcher, exclusions
from workbench.targets.vllm_names import RESPELLED_IN_MODELOPT, Module, modules, moved, respelled
from workbench.util.names import regex_matcher

Lookup = Callable[[Module], Mapping[str, Scheme | None]]  # What vLLM finds under each name that it asks for.
_REGEX_SYNTAX = re.compile(r"[*+?^$()\[\]{}\\|]")


def findings(layout: Layout, schemes: Assignment, lookup: Lookup) -> list[Finding]:
    reasons = {}
    for module in modules(layout):
        first, meant = module.layers[0], {schemes.get(layer.name, FULL) for layer in module.layers}
        wrong = [(name, found) for name, found in lookup(module).items() if found not in meant]
        if wrong and len(meant) == 1:  # Members that differ are a finding of their own.
            asked, found = wrong[0]
            in_any_block = ".".join("N" if part.isdecimal() else part for part in asked.split("."))
            reasons[first.fused or first.name] = (
                f"vLLM looks up {in_any_block} and finds {found.label if found else 'no key'}, not {meant.pop().label}"
            )
    return findings_by("error", reasons, "Add a key that matches that name, or write the checkpoint again.")


def in_autoround(layer_map: LayerMap, layout: Layout) -> Lookup:
    """It renames the keys as plain text, which an escaped regex defeats."""
    entries = {moved(layout.full_name(key), layout): scheme for key, scheme in layer_map.entries.items()}
    prefixes = tuple(moved(layout.full_name(prefix), layout) for prefix in layer_map.prefixes)
    patterns = Patterns({key: scheme for key, scheme in entries.items() if _REGEX_SYNTAX.search(key)}, regex_matcher)

    def keyed(name: str) -> Scheme | None:
        return entries.get(name) or patterns.first(name)

    def lookup(module: Module) -> dict[str, Scheme]:
        name, first = module.name, module.layers[0]
        endings = (name.split(".", dots)[-1] for dots in range(name.count(".") + 1))
        if named := next(filter(None, map(entries.get, endings)), None):
            return {name: named}
        default = layer_map.default if (name.startswith(prefixes) if prefixes else first.in_decoder) else FULL
        by_members = not first.container and any(map(keyed, module.members))
        return {each: keyed(each) or default for each in (module.members if by_members else [name])}

    return lookup


def in_compressed_tensors(layer_map: LayerMap, layout: Layout) -> Lookup:
    """It renames only the targets that have a dot and are no regex."""
    regexes = {key.removeprefix("re:"): s for key, s in layer_map.entries.items() if key.startswith("re:")}
    exact = {moved(layout.full_name(key), layout) if "." in key else key: s for key, s in layer_map.entries.items()}
    ignored, targets = (
        Patterns({key: s for key, s in regexes.items() if s.quantized == wanted}, lambda key: regex_matcher(key, True))
        for wanted in (False, True)
    )

    def keyed(name: str) -> Scheme | None:
        return ignored.first(name) or exact.get(name) or targets.first(name)

    def lookup(module: Module) -> dict[str, Scheme | None]:
        first = module.layers[0]
        if not first.container and (named := keyed(module.name)):
            return {module.name: named}
        found = {member: keyed(member) for member in module.members}
        if FULL in found.values():  # It refuses a module of which only some members are ignored.
            return found
        default = layer_map.default if first.in_decoder else FULL  # Its head is not of the class Linear.
        return {member: scheme or default for member, scheme in found.items()}

    return lookup


def in_modelopt(layer_map: LayerMap, layout: Layout) -> Lookup:
    """Only for the modules that it spells in its own way. For the rest, the format's reader is vLLM's."""
    excluded = Patterns(dict.fromkeys(exclusions(layer_map), FULL), exclusion_matcher)

    def lookup(module: Module) -> dict[str, Scheme]:
        name, first = module.name, module.layers[0]
        if layout.model_type not in RESPELLED_IN_MODELOPT or respelled(first.name, layout) == first.name:
            return {}
        listed = next(filter(None, map(layer_map.entries.get, (name, *module.members))), None)
        return {name: excluded.first(name) or listed or layer_map.default}

    return lookup
