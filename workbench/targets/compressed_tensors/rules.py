"""Which compressed-tensors schemes run on which layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, NVFP4, NVFP4_A4, Scheme
from workbench.targets import floats, vllm
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.vllm_rules import VllmRules

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid

_NVFP4_BLOCK = NVFP4.group_size


class CompressedTensorsRules(VllmRules):
    name = maps.NAME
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
        return super().why_model_unsupported(layout) or vllm.why_model_unsupported(self.name, layout)

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        notes = super().advice(schemes, layout)
        if layout is None or not any(layer.kind == "expert" for layer in layout.layers):
            return notes
        return [
            *notes,
            "transformers decodes the experts rightly only if all of them share one integer scheme; vLLM reads any "
            "mix. For transformers, pin the experts to one width and group size, or use the autoround target.",
        ]

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.buffers import torch_dtype
        from workbench.schemes.grids import SymmetricGrid

        if scheme.data_type == "int":
            return SymmetricGrid(scheme, torch_dtype(layout.dtype))
        return floats.weight_grid(layer, scheme, layout, absmax)
