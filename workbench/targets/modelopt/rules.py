"""Which ModelOpt schemes run on which layers and GPUs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from workbench.checkpoint.chunks import is_mimo_v2
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.scheme import FP8, FP8_STATIC, NVFP4, NVFP4_A4, Scheme
from workbench.targets import floats, vllm, vllm_lookups
from workbench.targets.capability import FP8_KERNELS
from workbench.targets.layer_map import LayerMap
from workbench.targets.loading import IN_VLLM
from workbench.targets.modelopt import config as maps
from workbench.targets.modelopt import stacks
from workbench.targets.vllm_rules import VllmRules

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid


class ModelOptRules(VllmRules):
    name = maps.NAME
    widths = (4, 8)
    group_sizes = (16, -1)
    chooses_groups = False
    input_widths = (4,)
    renames_weight = False
    runtimes = (IN_VLLM,)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """Each width has its own block size, so `group_sizes` has no say."""
        if bits == 4:
            return [NVFP4_A4 if self.act_bits == 4 else NVFP4]
        if self.capability >= FP8_KERNELS:
            return [FP8, FP8_STATIC] if self.act_bits == 4 else [FP8]
        # Without text no 8-bit scheme is left, and FP8's reason tells the user how to get one.
        return [FP8_STATIC] if self.calibrates or self.act_bits == 4 else [FP8]

    def holds(self, scheme: Scheme) -> bool:
        return scheme in (NVFP4, NVFP4_A4, FP8, FP8_STATIC)

    def capability_for(self, schemes: Collection[Scheme]) -> float:
        return self.capability if FP8_STATIC in schemes else max(self.capability, FP8_KERNELS)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        return super().why_model_unsupported(layout) or vllm.why_model_unsupported(self.name, layout)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if scheme.bits == 8 and stacks.is_stacked(layer):
            return "vLLM reads this family's stacked experts only as NVFP4 or at 16 bits"
        if scheme.bits == 8 and layer.role == "qkv" and is_mimo_v2(layout.config):
            return "vLLM takes MiMo's FP8 qkv_proj for the published one in chunks, and never loads any other"
        return super().why_not_runnable(layer, scheme, layout, tensor_parallel)

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        """This format alone keeps Inkling's experts stacked."""
        return None if any(map(stacks.is_stacked, layout.layers)) else super().why_not_in_vllm(layout, written)

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        if scheme == FP8 and name.endswith(".experts"):
            return "vLLM runs FP8 experts only with calibrated input scales (--act-bits 4)"
        if scheme == FP8 and self.capability < FP8_KERNELS:
            return f"vLLM fails on FP8 per row below capability {FP8_KERNELS} (--capability {FP8_KERNELS} allows it)"
        return super().why_name_not_runnable(name, scheme)

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if layer.name == "embed_out":
            return "vLLM looks this head up as lm_head, and finds no ModelOpt key"
        return super().why_not_written(layer, scheme)

    def lookup(self, layer_map: LayerMap, layout: Layout) -> vllm_lookups.Lookup:
        return vllm_lookups.in_modelopt(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        return floats.weight_grid(layer, scheme, layout, absmax)
