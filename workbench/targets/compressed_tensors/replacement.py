"""What compressed-tensors does to a model before transformers loads the tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.direct_reads import is_read_in_initialisation
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import Placement, placement_of
from workbench.schemes.scheme import FP8, FULL, Scheme
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.layer_map import LayerMap
from workbench.targets.replacement import Replacement

if TYPE_CHECKING:
    from workbench.checkpoint.loader import Loader


class CompressedTensorsReplacement(Replacement):
    name = maps.NAME
    packed = "weight_packed"
    stays_packed = False

    def why_not_replaced(self, path: str, loader: Loader) -> str | None:
        if type(loader.modules[path]).__name__ == "Conv1D":
            return "it does not replace Conv1D layers"
        if any(key in f"{path}.weight" for key in loader.model._keep_in_fp32_modules_strict or ()):
            return "transformers runs it in float32, and would unpack it to 16 bits"
        if is_read_in_initialisation(loader.modules, path):
            return "transformers reads its weight while it sets up the model, and a packed layer has none"
        return None

    def why_experts_not_replaced(self, layer: Layer, placement: Placement) -> str | None:
        """It unpacks experts on their way through the converter that stacks them, so there has to be one."""
        loader, path = placement.loader, placement.containers[layer.fused or ""]
        if _is_split(path, loader) or loader.experts_of(f"{layer.name}.weight") == path:
            return None
        return f"it reads {type(loader.modules[path]).__name__} only as 16-bit stacks"

    def why_loading_fails(self, placement: Placement, layout: Layout) -> str | None:
        if layout.model_type == "ctrl":
            return "its forward pass changes the dtype of a buffer, which compressed-tensors undoes"
        splits = (rule for rule in placement.loader.converters if len(rule.target_patterns) > 1)
        rule = next((rule for rule in splits if self.fails(rule, "", placement.loader)), None)
        return rule and f"it cannot convert {rule.source_patterns[0]}, which it splits as it loads"

    def fails(self, rule: Any, parameter: str, loader: Loader) -> bool:
        """It puts an unpacking step before each converter of weights, and that step drops what is not packed."""
        of_weights = all(source.endswith(".weight") for source in rule.source_patterns)
        return of_weights and parameter.rpartition(".")[0] not in loader.experts  # `why_misread` speaks of those.

    def parameters(self, loader: Loader) -> Mapping[str, tuple[int, ...]]:
        return loader.unstacked if any(_is_split(path, loader) for path in loader.experts) else loader.shapes

    def schemes(self, layer_map: LayerMap, loader: Loader) -> Callable[[str], Scheme]:
        from torch import nn

        lookup = maps.name_lookup(layer_map.entries)

        def scheme(path: str) -> Scheme:
            module = loader.modules.get(path)
            by_class = (layer_map.entries.get(kind.__name__) for kind in type(module).__mro__)
            default = layer_map.default if module is None or isinstance(module, nn.Linear) else FULL
            return lookup(path) or next(filter(None, by_class), default)

        return scheme


def _is_split(path: str, loader: Loader) -> bool:
    """transformers puts separate MLPs in the place of a few kinds of experts."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(loader.modules[path]).__name__)
    return patch is not None and maps.NAME in patch["quantization_methods"]


def unpacked_together(layout: Layout) -> list[str]:
    """The expert containers that transformers unpacks with one scheme, whatever the config says of each."""
    if (placement := placement_of(layout)) is None:
        return []
    return [name for name, path in placement.containers.items() if not _is_split(path, placement.loader)]


def is_read_in_experts(scheme: Scheme) -> bool:
    """Whether transformers unpacks experts of this scheme rightly. NVFP4 comes out wrong, and the others raise."""
    return scheme == FP8 or (scheme.quantized and scheme.data_type == "int" and scheme.sym)


REPLACEMENT = CompressedTensorsReplacement()
