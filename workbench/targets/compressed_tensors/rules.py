"""Which compressed-tensors schemes run on which layers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, NVFP4, NVFP4_A4, Assignment, Scheme
from workbench.targets import floats, vllm
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.findings import Finding
from workbench.targets.rules import SchemeRules

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid

_NVFP4_BLOCK = NVFP4.group_size


class CompressedTensorsRules(SchemeRules):
    name = maps.NAME
    widths = (4, 8)
    group_sizes = (_NVFP4_BLOCK, 32, 64, 128, -1)
    rounds_inputs = True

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

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        return vllm.why_not_runnable(layer, scheme, tensor_parallel)

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        if layout is None or not any(layer.kind == "expert" for layer in layout.layers):
            return []
        return [
            "transformers decodes the experts rightly only if all of them share one integer scheme; vLLM reads any "
            "mix. For transformers, pin the experts to one width and group size, or use the autoround target."
        ]

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.buffers import torch_dtype
        from workbench.schemes.grids import SymmetricGrid

        if scheme.data_type == "int":
            return SymmetricGrid(scheme, torch_dtype(layout.dtype))
        return floats.weight_grid(layer, scheme, layout, absmax)

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        return vllm.kernel_findings(schemes, layout, tensor_parallel)
