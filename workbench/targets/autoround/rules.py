"""Which AutoRound schemes run on which layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from workbench.checkpoint.families import family_of
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.schemes.scheme import Assignment, Scheme
from workbench.targets import vllm
from workbench.targets.findings import Finding
from workbench.targets.rules import SchemeRules

if TYPE_CHECKING:
    from workbench.schemes.grids import Grid


class AutoRoundRules(SchemeRules):
    name = "autoround"
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (32, 64, 128, -1)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        return None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        return vllm.why_not_runnable(layer, scheme, tensor_parallel)

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        unusual = sorted({scheme.bits for scheme in schemes} - {4, 8, 16})
        widths = ", ".join(map(str, unusual))
        notes = [f"vLLM needs its separate humming kernels for {widths}-bit layers."] if unusual else []
        if layout and family_of(layout.model_type).numbered_projections:
            notes.append(
                f"The experts are named as transformers with auto-round needs. vLLM's loader for {layout.model_type} "
                "expects w1, w2 and w3: use the compressed-tensors target for it."
            )
        if layout and not family_of(layout.model_type).plain_stacks:
            notes.append(f"The experts of {layout.model_type} are laid out for transformers, and not checked for vLLM.")
        return notes

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.schemes.grids import SymmetricGrid

        return SymmetricGrid(scheme)

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        return vllm.kernel_findings(schemes, layout, tensor_parallel)
