"""What auto-round (0.16) does to a model before transformers loads the tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.direct_reads import is_read_in_initialisation
from workbench.checkpoint.families import first_expert
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import Placement
from workbench.schemes.scheme import FULL, Scheme
from workbench.targets.layer_map import LayerMap
from workbench.targets.replacement import Replacement
from workbench.util.names import regex_matcher

if TYPE_CHECKING:
    from workbench.checkpoint.loader import Loader


class AutoRoundReplacement(Replacement):
    name = "autoround"
    packed = "qweight"

    def why_not_replaced(self, path: str, loader: Loader) -> str | None:
        if (kind := type(loader.modules[path]).__name__) not in ("Linear", "Conv1D"):
            return f"auto-round replaces plain Linears only, and not {kind}"
        if (parent := loader.modules[path.rpartition(".")[0]])._non_persistent_buffers_set:
            return f"auto-round would leave the buffers of {type(parent).__name__} unset"
        if re.search(r"\.\d+\.", path) and any(re.search(key, path) for key in _never_converted(loader)):
            return "auto-round never replaces a model's last layer"
        return None

    def why_experts_not_replaced(self, layer: Layer, placement: Placement) -> str | None:
        path = placement.containers[layer.fused or ""]
        if placement.loader.model.config.model_type == "llama4":
            return "auto-round weighs the outputs of its experts, where Llama 4 weighs their inputs"
        if not _is_unstacked(path, placement.loader):
            return f"auto-round does not replace {type(placement.loader.modules[path]).__name__}"
        if is_read_in_initialisation(placement.loader.modules, path, by_parent_only=True):
            return "it reads the stacked experts while it sets up the model, and auto-round has removed them"
        if f"{placement.module(layer)}.weight" not in placement.loader.unstacked:
            return f"auto-round has no place for an expert's {layer.name.rpartition('.')[2]}"
        return None

    def why_loading_fails(self, placement: Placement, layout: Layout) -> str | None:
        patched = layout.model_type == "mimo_v2_flash" and "auto_map" not in layout.config
        return "auto-round patches its attention for the model's own code, which breaks it" if patched else None

    def converters(self, loader: Loader) -> list[Any]:
        """It unregisters those of the outermost model_type, so that experts are not stacked again."""
        dropped = [rule.source_patterns for rule in _rules_of(loader.model.config.model_type)]
        return [rule for rule in loader.converters if rule.source_patterns not in dropped]

    def parameters(self, loader: Loader) -> Mapping[str, tuple[int, ...]]:
        return loader.unstacked if all(_is_unstacked(path, loader) for path in loader.experts) else loader.shapes

    def schemes(self, layer_map: LayerMap, loader: Loader) -> Callable[[str], Scheme]:
        renamed = _key_renaming(loader)
        prefixes = tuple(map(renamed, layer_map.prefixes))
        entries = {renamed(key): scheme for key, scheme in layer_map.entries.items()}
        linears = {name.removesuffix(".weight") for name in self.parameters(loader)}
        inexact = (key for key in entries if first_expert(key) not in linears)
        patterns = [(regex_matcher(key), entries[key]) for key in inexact]

        def is_covered(path: str) -> bool:
            return path.startswith(prefixes) if prefixes else bool(re.search(r"\.\d+\.", path))

        def scheme(path: str) -> Scheme:
            if path in loader.modules and self.why_not_replaced(path, loader):
                return FULL
            if path in entries:
                return entries[path]
            # A pattern reaches outside the blocks only if it matches nothing inside them.
            reaching = (
                own
                for matches, own in patterns
                if matches(path) and (is_covered(path) or not any(map(matches, filter(is_covered, linears))))
            )
            return next(reaching, layer_map.default if is_covered(path) else FULL)

        return scheme


def _is_unstacked(path: str, loader: Loader) -> bool:
    return hasattr(loader.modules[path], "is_transposed")


@lru_cache(maxsize=4)
def _never_converted(loader: Loader) -> list[str]:
    from transformers.quantizers.base import get_keys_to_not_convert

    return get_keys_to_not_convert(loader.model)


@lru_cache(maxsize=8)
def _rules_of(model_type: str | None) -> list[Any]:
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    return get_checkpoint_conversion_mapping(model_type) or []


def _key_renaming(loader: Loader) -> Callable[[str], str]:
    """It passes config keys through the model_type's renamings, unless a module's name already starts like one."""
    from transformers.core_model_loading import WeightRenaming

    config = loader.model.config
    own = _rules_of(config.model_type)
    text = _rules_of(getattr(getattr(config, "text_config", None), "model_type", None))
    rules = [rule for rule in own if isinstance(rule, WeightRenaming)] if own else text
    targets = {source: rule.target_patterns[0] for rule in rules for source in rule.source_patterns}
    if any(re.match(source, path) for path in loader.modules for source in targets):
        targets = {}

    def renamed(key: str) -> str:
        for source, target in targets.items():
            with suppress(re.error):
                key = re.sub(source, target, key)
        return key

    return renamed


REPLACEMENT = AutoRoundReplacement()
