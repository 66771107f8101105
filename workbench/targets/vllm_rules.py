"""The rules that the three formats for vLLM share."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import lru_cache

from workbench.checkpoint.layout import Layer, Layout
from workbench.schemes.scheme import Assignment, Scheme
from workbench.targets import vllm, vllm_experts, vllm_kernels, vllm_lookups, vllm_models
from workbench.targets.config_format import schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap
from workbench.targets.loading import IN_VLLM, TRANSFORMERS
from workbench.targets.rules import SchemeRules
from workbench.targets.vllm_experts import Experts

_USUAL_GPU_COUNTS = (1, 2, 4, 8, 16)
_FINEST_GROUP = 32
_ONE_CARD = 12 * 10**9  # The weights that a card of 24 GB holds at 16 bits. Larger models are split as a rule.


class VllmRules(SchemeRules):
    pads_experts = False  # Whether vLLM pads this format's integer experts to Marlin's tiles.
    renames_weight = True  # Whether packed codes are in a tensor with another name than `weight`.
    fp8_cache = True
    runtimes: tuple[str, ...] = (IN_VLLM, TRANSFORMERS)

    def why_embedding_kept(self, layout: Layout) -> str | None:
        return "the loaders keep every embedding at 16 bits"

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        """The part of `why_not_runnable` that takes no shapes. `name` may also be a key of a config."""
        if name.endswith(".experts") and (reason := vllm_experts.why_not_per_row(scheme, self.capability)):
            return reason
        return vllm_models.why_unpacked(name, scheme) or vllm.why_not_absorbed(name, scheme.calibrated)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        experts = Experts.of(layer, scheme, tensor_parallel, self.pads_experts)
        return (
            (self.why_embedding_kept(layout) if layer.kind == "embedding" else None)
            or self.why_name_not_runnable(layer.container or layer.name, scheme)
            or vllm_models.why_unpacked_in_family(layer, layout)
            or vllm.why_not_runnable(layer, scheme)
            or self.why_not_splittable(layer, scheme, tensor_parallel)
            or (vllm_models.why_not_replicated(layer, scheme, layout, tensor_parallel) if self.renames_weight else None)
            or (experts.why_not_runnable(self.capability) if experts else None)
        )

    def why_not_splittable(self, layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
        return vllm.why_not_splittable(layer, scheme, tensor_parallel)

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        """vLLM decodes FP8 in a few of the layers that it keeps unpacked, but only in DeepSeek's own layout."""
        return vllm_models.why_unpacked(layer.name) or super().why_not_written(layer, scheme)

    def why_unsupported(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        """A large model is served on any number of GPUs, so it is written for one number only if that is asked for."""
        reason = super().why_unsupported(layer, scheme, layout, tensor_parallel)
        # The finest groups go wrong only where a GPU holds 32 columns of an expert, and have none to give way to.
        if reason or self.runtime or tensor_parallel > 1 or scheme.group_size <= _FINEST_GROUP:
            return reason
        if (counts := self._scrambling_counts(layer, scheme, layout)) and _weights(layout) > _ONE_CARD:
            return f"vLLM would silently go wrong on {counts[0]} GPUs (--tensor-parallel writes for one number of GPUs)"
        return None

    def _scrambling_counts(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[int]:
        """The numbers of GPUs on which Marlin misreads these experts. vLLM takes only those that divide the heads."""
        heads = layout.count("num_attention_heads")
        shares = {n: Experts.of(layer, scheme, n, self.pads_experts) for n in _USUAL_GPU_COUNTS if heads % n == 0}
        return [gpus for gpus, experts in shares.items() if experts and experts.scrambled]

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        if self.runtime == TRANSFORMERS:
            return []
        predictor = vllm_models.why_predictor_unserved(layout) if layout else None
        return [*vllm_kernels.kernel_advice(schemes), *filter(None, [predictor])]

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        converted = self.replacement.why_converted(layout) if self.replacement and not written else None
        return vllm_models.why_unserved(layout) or converted

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        findings = vllm_experts.kernel_findings(schemes, layout, tensor_parallel, self.pads_experts)
        caution = self.why_not_on_other_counts(schemes, layout, tensor_parallel)
        return findings + ([Finding("warning", "the experts", caution, "")] if caution else [])

    def why_not_on_other_counts(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> str | None:
        downs = {(x, schemes[x.name]) for x in layout.layers if x.expert == 0 and x.name in schemes}
        counts = sorted({n for down in downs for n in self._scrambling_counts(*down, layout)} - {tensor_parallel})
        if not counts:
            return None
        return (
            f"With a tensor-parallel size of {' or '.join(map(str, counts))}, vLLM's Marlin experts would go wrong "
            "without an error, given their group size. For that size, write it again with --tensor-parallel."
        )

    @abstractmethod
    def lookup(self, layer_map: LayerMap, layout: Layout) -> vllm_lookups.Lookup:
        """How vLLM reads a config of this format."""

    def key_findings(self, layer_map: LayerMap, layout: Layout, schemes: Assignment) -> list[Finding]:
        return vllm_lookups.findings(layout, schemes, self.lookup(layer_map, layout))

    def name_findings(self, layer_map: LayerMap) -> list[Finding]:
        if self.runtime == TRANSFORMERS:
            return []
        reasons = {key: self.why_name_not_runnable(key, scheme) for key, scheme in schemes_by_key(layer_map).items()}
        return findings_by("error", reasons, "Choose another scheme: `workbench export --model` does.")


@lru_cache(maxsize=4)
def _weights(layout: Layout) -> int:
    return sum(layer.weights for layer in layout.layers)
