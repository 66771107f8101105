"""The rules that the three formats for vLLM share."""

from collections.abc import Iterable

from workbench.checkpoint.layout import Layer, Layout
from workbench.schemes.scheme import Assignment, Scheme
from workbench.targets import vllm, vllm_experts, vllm_models
from workbench.targets.config_format import schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap
from workbench.targets.rules import SchemeRules
from workbench.targets.vllm_experts import Experts


class VllmRules(SchemeRules):
    pads_experts = False  # Whether vLLM pads this format's integer experts to Marlin's tiles.

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        """The part of `why_not_runnable` that takes no shapes. `name` may also be a key of a config."""
        if name.endswith(".experts") and (reason := vllm_experts.why_not_per_row(scheme, self.capability)):
            return reason
        return vllm_models.why_unpacked(name, scheme) or vllm.why_not_absorbed(name, scheme.calibrated)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        experts = Experts.of(layer, scheme, tensor_parallel, self.pads_experts)
        return (
            self.why_name_not_runnable(layer.container or layer.name, scheme)
            or vllm_models.why_unpacked_in_family(layer, layout)
            or vllm.why_not_runnable(layer, scheme)
            or self.why_not_splittable(layer, scheme, tensor_parallel)
            or (experts.why_not_runnable(self.capability) if experts else None)
        )

    def why_not_splittable(self, layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
        return vllm.why_not_splittable(layer, scheme, tensor_parallel)

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        """vLLM decodes FP8 in a few of the layers that it keeps unpacked, but only in DeepSeek's own layout."""
        return vllm_models.why_unpacked(layer.name) or super().why_not_written(layer, scheme)

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        unserved = layout and vllm_models.why_unserved(layout)
        return [unserved] if unserved else []

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        return vllm_experts.kernel_findings(schemes, layout, tensor_parallel, self.pads_experts)

    def name_findings(self, layer_map: LayerMap) -> list[Finding]:
        reasons = {key: self.why_name_not_runnable(key, scheme) for key, scheme in schemes_by_key(layer_map).items()}
        return findings_by("error", reasons, "Choose another scheme: `workbench export --model` does.")
