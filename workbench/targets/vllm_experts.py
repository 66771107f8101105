"""Which of vLLM's kernels runs a block's routed experts, and what each can take."""

from collections.abc import Mapping
from typing import NamedTuple

from workbench.checkpoint.layout import Layer, Layout
from workbench.schemes.scheme import FP8, FP8_STATIC, NVFP4, NVFP4_A4, Scheme
from workbench.targets.capability import FP8_KERNELS, HUMMING_FIRST
from workbench.targets.findings import Finding, findings_by
from workbench.targets.vllm_kernels import takes_marlin


class Experts(NamedTuple):
    """A block's routed experts, as one GPU holds them."""

    hidden: int
    width: int
    scheme: Scheme
    pads: bool  # Whether the format's reader pads the width to Marlin's tiles.

    @classmethod
    def of(cls, layer: Layer, scheme: Scheme, tensor_parallel: int, pads: bool = False) -> "Experts | None":
        """A down projection has both sizes, so it answers for its block. None for any other layer."""
        if layer.role != "expert_down":
            return None
        return cls(layer.rows, layer.columns // tensor_parallel, scheme, pads)

    @property
    def shape(self) -> str:
        return f"hidden size {self.hidden} and expert width {self.width} a GPU"

    @property
    def weight_only_integers(self) -> bool:
        return self.scheme.data_type == "int" and self.scheme.act_bits == 16

    @property
    def fit_marlin(self) -> bool:
        """For integers. Marlin is the first choice on all capabilities but 9.0."""
        tile = max(1 if self.pads else 64, self.scheme.group_size)
        return takes_marlin(self.scheme) and self.hidden % 128 == 0 and self.width % tile == 0

    @property
    def scrambled(self) -> bool:
        """vLLM orders the scales of gate and up for Marlin as if the expert width were their number of columns."""
        group = self.scheme.group_size
        return self.weight_only_integers and self.fit_marlin and (self.width == group) != (self.hidden == group)

    def why_not_runnable(self, capability: float) -> str | None:
        """On any GPU from `capability` on."""
        return self._why_not_integers() if self.weight_only_integers else self._why_not_floats(capability)

    def _why_not_integers(self) -> str | None:
        group = self.scheme.group_size
        if group == -1 and not self.fit_marlin:
            return f"{self.shape} miss Marlin, and vLLM's other kernels have no per-row scales for experts"
        if self.scrambled:
            whole = "the width a GPU" if self.width == group else "the hidden size"
            return f"vLLM's Marlin experts silently go wrong when the group size equals {whole}, {group}"
        return None

    def _why_not_floats(self, capability: float) -> str | None:
        scheme = self.scheme
        native_from = {NVFP4: float("inf"), NVFP4_A4: HUMMING_FIRST, FP8: FP8_KERNELS, FP8_STATIC: FP8_KERNELS}.get(
            scheme, 0.0
        )
        # Marlin's tiles are 64 x 128 either way round. It pads the width to 64, and for NVFP4 to 128 if need be.
        tiled = self.hidden % 128 == 0 or (self.hidden % 64 == 0 and (scheme.bits == 4 or -self.width % 128 < 64))
        if capability < native_from and not tiled:
            return f"{self.shape} fit no tile of Marlin, which runs {scheme.label} experts at capability {capability}"
        if scheme == NVFP4_A4 and self.width % 64:
            return f"vLLM's CUTLASS kernel for 4-bit inputs needs experts in multiples of 64 a GPU, not {self.width}"
        return None


def why_not_per_row(scheme: Scheme, capability: float) -> str | None:
    if scheme == Scheme(scheme.bits, -1, sym=scheme.sym) and capability <= HUMMING_FIRST:
        return f"vLLM fails on per-row experts at capability {HUMMING_FIRST} (--capability 10.0 leaves that GPU out)"
    return None


def kernel_findings(schemes: Mapping[str, Scheme], layout: Layout, tensor_parallel: int, pads: bool) -> list[Finding]:
    """Integer experts that run, but miss the Marlin kernel."""
    slow = {}
    for layer in layout.layers:
        scheme = schemes[layer.name]
        grouped = takes_marlin(scheme) and scheme.group_size != -1
        experts = Experts.of(layer, scheme, tensor_parallel, pads) if grouped else None
        if experts and experts.weight_only_integers and not experts.fit_marlin:
            slow[layer.fused or layer.name] = f"{experts.shape} miss Marlin, so vLLM uses its slower fallback"
    return findings_by("warning", slow, "Use a smaller group size or fewer GPUs, where the shapes allow.")
