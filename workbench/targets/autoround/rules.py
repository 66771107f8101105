"""Which AutoRound schemes run on which layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.checkpoint.families import HEADS, NUMBERED_PROJECTIONS
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.scheme import Scheme
from workbench.targets import vllm_lookups
from workbench.targets.autoround.replacement import REPLACEMENT
from workbench.targets.layer_map import LayerMap
from workbench.targets.vllm_experts import Experts
from workbench.targets.vllm_kernels import MARLIN_WIDTHS
from workbench.targets.vllm_models import NUMBERED_EXPERTS
from workbench.targets.vllm_rules import VllmRules

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid


class AutoRoundRules(VllmRules):
    name = "autoround"
    replacement = REPLACEMENT
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128, -1)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        return REPLACEMENT.why_model_unsupported(layout)

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        if scheme.bits not in MARLIN_WIDTHS and name.rpartition(".")[2] in HEADS and ".layers." not in name:
            return "vLLM loads an AutoRound head only at 4 or 8 bits"
        if scheme.bits not in MARLIN_WIDTHS and scheme.group_size == -1:
            return "vLLM reads AutoRound's per-row scales only at 4 and 8 bits"
        return super().why_name_not_runnable(name, scheme)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if layer.kind == "head" and layer.rows % 64:
            return f"vLLM loads an AutoRound head only for a vocabulary in multiples of 64, not {layer.rows}"
        return super().why_not_runnable(layer, scheme, layout, tensor_parallel)

    def why_not_splittable(self, layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
        if layer.kind == "expert" and scheme.bits in MARLIN_WIDTHS and scheme.group_size > 32:
            scheme = scheme._replace(group_size=32)  # The fallback kernel halves the groups until they fit.
        return super().why_not_splittable(layer, scheme, tensor_parallel)

    def why_unsupported(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        """Halved groups run, but we do not give up Marlin for them."""
        experts = Experts.of(layer, scheme._replace(group_size=32), tensor_parallel)
        reason = super().why_unsupported(layer, scheme, layout, tensor_parallel)
        if not reason and experts and experts.fit_marlin and experts.width % scheme.group_size:
            return f"{experts.shape} would miss Marlin with groups of {scheme.group_size}"
        return reason

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        expert = next((layer for layer in layout.layers if layer.container), None)
        if expert and layout.decoder_type in NUMBERED_EXPERTS:
            leaf = (expert.name if written else REPLACEMENT.module_name(expert, True, layout)).rpartition(".")[2]
            if leaf not in NUMBERED_PROJECTIONS:
                return (
                    f"auto-round needs names such as {leaf} for the experts of {layout.model_type}, and vLLM, which "
                    "knows only w1, w2 and w3, may skip them without an error."
                )
        return super().why_not_in_vllm(layout, written)

    def lookup(self, layer_map: LayerMap, layout: Layout) -> vllm_lookups.Lookup:
        return vllm_lookups.in_autoround(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.schemes.grids import SymmetricGrid

        return SymmetricGrid(scheme)
