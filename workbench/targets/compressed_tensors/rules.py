"""Which compressed-tensors schemes run on which layers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, NVFP4, NVFP4_A4, Assignment, Scheme
from workbench.targets import floats, vllm, vllm_lookups
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.compressed_tensors.replacement import REPLACEMENT, unpacked_together, why_only_vllm
from workbench.targets.layer_map import LayerMap
from workbench.targets.vllm_rules import VllmRules
from workbench.util.names import brief

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid

_NVFP4_BLOCK = NVFP4.group_size


class CompressedTensorsRules(VllmRules):
    name = maps.NAME
    replacement = REPLACEMENT
    widths = (4, 8)
    group_sizes = (_NVFP4_BLOCK, 32, 64, 128, -1)
    rounds_inputs = True
    pads_experts = True

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """A group size of 16 means NVFP4, as do 4-bit activations."""
        if bits == 4 and self.act_bits == 4:
            return [NVFP4_A4]
        sizes = [size for size in group_sizes if size in self.group_sizes[1:]]
        if _NVFP4_BLOCK not in group_sizes:
            return [Scheme(bits, size) for size in sizes]
        if bits == 4:
            return [NVFP4, *(Scheme(4, size) for size in sizes)]
        return [Scheme(bits, size) for size in sizes or DEFAULT_GROUP_SIZES]

    def holds(self, scheme: Scheme) -> bool:
        integers = (Scheme(bits, size) for bits in self.widths for size in self.group_sizes[1:])
        return scheme in (NVFP4, NVFP4_A4, *integers)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        if placement_of(layout):
            return REPLACEMENT.why_model_unsupported(layout)
        return super().why_model_unsupported(layout) or vllm.why_model_unsupported(self.name, layout)

    def choices(self, layout: Layout, fuse: bool, pinned: Collection[str]) -> dict[str, list[Layer]]:
        """All experts take one scheme, so that transformers loads them too. Pinning some of them sets the rest free."""
        groups, together = self.decisions(layout, fuse), unpacked_together(layout)
        experts = [layer for container in together for layer in groups[container]]
        if len(together) < 2 or any(layer.name in pinned for layer in experts):
            return groups
        return {name: layers for name, layers in groups.items() if name not in together} | {brief(together): experts}

    def offered(self, layers: Sequence[Layer], schemes: list[Scheme], layout: Layout) -> list[Scheme]:
        """transformers cannot read 16-bit experts from this format."""
        packed = [scheme for scheme in schemes if scheme.quantized]
        return packed if packed and layers[0].container in unpacked_together(layout) else schemes

    def why_only_vllm(self, schemes: Assignment, layout: Layout) -> str | None:
        return why_only_vllm(schemes, layout)

    def lookup(self, layer_map: LayerMap, layout: Layout) -> vllm_lookups.Lookup:
        return vllm_lookups.in_compressed_tensors(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.buffers import torch_dtype
        from workbench.schemes.grids import SymmetricGrid

        if scheme.data_type == "int":
            return SymmetricGrid(scheme, torch_dtype(layout.dtype))
        return floats.weight_grid(layer, scheme, layout, absmax)
