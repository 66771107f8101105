"""Which compressed-tensors schemes run on which layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import DEFAULT_GROUP_SIZES, FP8, FULL, NVFP4, NVFP4_A4, Assignment, Scheme
from workbench.targets import floats, vllm, vllm_lookups
from workbench.targets.capability import FP8_KERNELS
from workbench.targets.compressed_tensors import config as maps
from workbench.targets.compressed_tensors.replacement import REPLACEMENT, is_read_in_experts, unpacked_together
from workbench.targets.findings import Finding
from workbench.targets.layer_map import LayerMap
from workbench.targets.loading import IN_VLLM, TRANSFORMERS
from workbench.targets.vllm_models import PACKED_EMBEDDINGS
from workbench.targets.vllm_rules import VllmRules
from workbench.util.names import brief

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid

_NVFP4_BLOCK = NVFP4.group_size


class CompressedTensorsRules(VllmRules):
    name = maps.NAME
    replacement = REPLACEMENT
    widths = (2, 3, 4, 5, 6, 7, 8)
    group_sizes = (_NVFP4_BLOCK, 32, 64, 128, -1)
    input_widths = (4, 8)
    cache_scales = True
    pads_experts = True

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """A group size of 16 means NVFP4, as do 4-bit activations."""
        if bits == 4 and self.act_bits == 4:
            return [NVFP4_A4]
        sizes = [size for size in group_sizes if size in self.group_sizes[1:]]
        nvfp4 = [NVFP4] if _NVFP4_BLOCK in group_sizes and bits == 4 and self.act_bits != 8 else []
        if _NVFP4_BLOCK in group_sizes and not nvfp4:
            sizes = sizes or list(DEFAULT_GROUP_SIZES)
        if self.act_bits == 8:  # Older GPUs load FP8 too, but multiply it at 16 bits.
            fp8 = [FP8] if bits == 8 and self.capability >= FP8_KERNELS else []
            return fp8 or [Scheme(bits, size, act_bits=8) for size in sizes]
        usual = [*nvfp4, *(Scheme(bits, size) for size in sizes)]
        if not self.everything:
            return usual
        return [*usual, *(Scheme(bits, size, sym=False) for size in sizes), *([FP8] if bits == 8 else [])]

    def holds(self, scheme: Scheme) -> bool:
        if scheme.data_type != "int":
            return scheme in (NVFP4, NVFP4_A4, FP8)
        inputs = (8, 16) if scheme.sym else (16,)
        return scheme.bits in self.widths and scheme.group_size in self.group_sizes[1:] and scheme.act_bits in inputs

    def why_embedding_kept(self, layout: Layout) -> str | None:
        if self.runtime == TRANSFORMERS:
            return "transformers loads no packed embedding"
        if layout.model_type not in PACKED_EMBEDDINGS:
            return f"vLLM is not known to load a packed embedding for {layout.model_type}"
        return None

    def unties(self, layout: Layout) -> bool:
        return layout.tied and not self.why_embedding_kept(layout)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        if layer.is_input_embedding and not self.why_embedding_kept(layout):
            if layout.tied:
                return "a tied embedding loads only at 16 bits (--embedding unties it)"
            if scheme != Scheme(scheme.bits, scheme.group_size) or 32 % scheme.bits:
                return "vLLM looks up an embedding only in symmetric integers of 2, 4 or 8 bits"
        if scheme.act_bits == 8 and (layer.kind == "head" or (layer.kind == "expert" and scheme.integer_inputs)):
            return f"vLLM has no kernel for 8-bit inputs of this kind in the {layer.kind}s"
        if layer.kind == "expert" and scheme.bits == 8 and not scheme.sym:
            return "vLLM has no kernel for 8-bit experts with zero points"
        return super().why_not_runnable(layer, scheme, layout, tensor_parallel)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        if placement_of(layout):
            return REPLACEMENT.why_model_unsupported(layout)
        return super().why_model_unsupported(layout) or vllm.why_model_unsupported(self.name, layout)

    def choices(self, layout: Layout, fuse: bool, pinned: Mapping[str, int]) -> dict[str, list[Layer]]:
        """All experts take one scheme, unless the checkpoint is for vLLM alone."""
        groups, together = self.decisions(layout, fuse), unpacked_together(layout)
        if len(together) < 2 or self.runtime == IN_VLLM:
            return groups
        widths = {next((pinned[x.name] for x in groups[name] if x.name in pinned), None) for name in together}
        if len(widths) > 1:
            raise WorkbenchError(
                "These pins let the experts differ between blocks, and transformers would load such compressed-tensors "
                "experts wrongly without an error. Pin all experts alike, use --target autoround, or pass --runtime "
                "vllm for a checkpoint that is for vLLM alone."
            )
        experts = [layer for container in together for layer in groups[container]]
        return {name: layers for name, layers in groups.items() if name not in together} | {brief(together): experts}

    def offered(self, layers: Sequence[Layer], schemes: list[Scheme], layout: Layout) -> list[Scheme]:
        """For experts, those that transformers reads. A width that has none of them stays, and is then refused."""
        if self.runtime == IN_VLLM or layers[0].container not in unpacked_together(layout):
            return schemes
        read = {scheme.bits for scheme in schemes if is_read_in_experts(scheme)}
        return [s for s in schemes if s.quantized and (is_read_in_experts(s) or s.bits not in read)] or schemes

    def why_only_vllm(self, schemes: Assignment, layout: Layout) -> str | None:
        packed = any(layer.kind == "embedding" and schemes.get(layer.name, FULL).quantized for layer in layout.layers)
        refused = "Only vLLM loads a packed embedding. Without --embedding, transformers loads the checkpoint too."
        return self.why_misread(schemes, layout) or (refused if packed else None)

    def why_misread(self, schemes: Assignment, layout: Layout) -> str | None:
        return _why_misread({schemes.get(layout.fused[name][0].name, FULL) for name in unpacked_together(layout)})

    def name_findings(self, layer_map: LayerMap) -> list[Finding]:
        findings = super().name_findings(layer_map)
        experts = {scheme for key, scheme in layer_map.entries.items() if key.endswith(".experts")}
        # transformers gives each of Llama 4's experts Linears of its own.
        together = layer_map.is_explicit and not layer_map.context.model_type.startswith("llama4")
        if together and self.runtime != IN_VLLM and (reason := _why_misread(experts)):
            findings.append(Finding("error", "the model", reason, "For vLLM alone, pass --runtime vllm."))
        return findings

    def lookup(self, layer_map: LayerMap, layout: Layout) -> vllm_lookups.Lookup:
        return vllm_lookups.in_compressed_tensors(layer_map, layout)

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.checkpoint.buffers import torch_dtype
        from workbench.schemes.floats import Fp8Grid
        from workbench.schemes.grids import SymmetricGrid, ZeroPointGrid

        if scheme.data_type == "int":
            return (SymmetricGrid if scheme.sym else ZeroPointGrid)(scheme, torch_dtype(layout.dtype))
        if scheme == FP8:
            return Fp8Grid(scheme, None, torch_dtype(layout.dtype))
        return floats.weight_grid(layer, scheme, layout, absmax)


def _why_misread(experts: set[Scheme]) -> str | None:
    if len(experts) <= 1 and all(map(is_read_in_experts, experts)):
        return None
    return (
        "Only vLLM loads these experts rightly: transformers needs FP8 or one symmetric integer scheme for all of "
        f"them, and they have {' and '.join(scheme.label for scheme in sorted(experts))}."
    )
