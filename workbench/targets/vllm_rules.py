"""The rules that the three formats for vLLM share."""

from __future__ import annotations

import re
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from workbench.checkpoint.layout import Absmax, Layer, Layout, full_name
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.scheme import FP8, FP8_STATIC, FULL, NVFP4, Assignment, Scheme
from workbench.targets import vllm
from workbench.targets.config_format import schemes_by_key
from workbench.targets.findings import Finding, findings_by
from workbench.targets.layer_map import LayerMap, Patterns
from workbench.targets.loading import IN_VLLM, TRANSFORMERS
from workbench.targets.modelopt.config import exclusion_matcher, exclusions
from workbench.targets.rules import CostlyTypes, SchemeRules
from workbench.targets.vllm import (
    RESPELLED_IN_MODELOPT,
    Experts,
    Module,
    kernel_advice,
    kernel_findings,
    modules,
    moved,
    respelled,
    why_not_absorbed,
    why_not_per_row,
    why_not_replicated,
    why_predictor_unserved,
    why_unpacked,
    why_unpacked_in_family,
    why_unserved,
)
from workbench.util.names import regex_matcher

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Grid, Quantized


# How vLLM finds a module's scheme in each format's config, and where that is not what the config means.

Lookup = Callable[[Module], Mapping[str, Scheme | None]]  # What vLLM finds under each name that it asks for.
_REGEX_SYNTAX = re.compile(r"[*+?^$()\[\]{}\\|]")


def lookup_findings(layout: Layout, schemes: Assignment, lookup: Lookup) -> list[Finding]:
    reasons = {}
    for module in modules(layout):
        first, meant = module.layers[0], {schemes.get(layer.name, FULL) for layer in module.layers}
        wrong = [(name, found) for name, found in lookup(module).items() if found not in meant]
        if wrong and len(meant) == 1:  # Members that differ are a finding of their own.
            asked, found = wrong[0]
            in_any_block = ".".join("N" if part.isdecimal() else part for part in asked.split("."))
            reasons[first.fused or first.name] = (
                f"vLLM looks up {in_any_block} and finds {found.label if found else 'no key'}, not {meant.pop().label}"
            )
    return findings_by("error", reasons, "Add a key that matches that name, or write the checkpoint again.")


def in_autoround(layer_map: LayerMap, layout: Layout) -> Lookup:
    """It renames the keys as plain text, which an escaped regex defeats."""
    entries = {moved(layout.full_name(key), layout): scheme for key, scheme in layer_map.entries.items()}
    prefixes = tuple(moved(layout.full_name(prefix), layout) for prefix in layer_map.prefixes)
    patterns = Patterns({key: scheme for key, scheme in entries.items() if _REGEX_SYNTAX.search(key)}, regex_matcher)

    def keyed(name: str) -> Scheme | None:
        return entries.get(name) or patterns.first(name)

    def lookup(module: Module) -> dict[str, Scheme]:
        name, first = module.name, module.layers[0]
        endings = (name.split(".", dots)[-1] for dots in range(name.count(".") + 1))
        if named := next(filter(None, map(entries.get, endings)), None):
            return {name: named}
        default = layer_map.default if (name.startswith(prefixes) if prefixes else first.in_decoder) else FULL
        by_members = not first.container and any(map(keyed, module.members))
        return {each: keyed(each) or default for each in (module.members if by_members else [name])}

    return lookup


def in_compressed_tensors(layer_map: LayerMap, layout: Layout) -> Lookup:
    """It renames only the targets that have a dot and are no regex."""
    regexes = {key.removeprefix("re:"): s for key, s in layer_map.entries.items() if key.startswith("re:")}
    exact = {moved(layout.full_name(key), layout) if "." in key else key: s for key, s in layer_map.entries.items()}
    ignored, targets = (
        Patterns({key: s for key, s in regexes.items() if s.quantized == wanted}, lambda key: regex_matcher(key, True))
        for wanted in (False, True)
    )

    def keyed(name: str) -> Scheme | None:
        return ignored.first(name) or exact.get(name) or targets.first(name)

    def lookup(module: Module) -> dict[str, Scheme | None]:
        first = module.layers[0]
        if not first.container and (named := keyed(module.name)):
            return {module.name: named}
        found = {member: keyed(member) for member in module.members}
        if FULL in found.values():  # It refuses a module of which only some members are ignored.
            return found
        default = layer_map.default if first.in_decoder else FULL  # Its head is not of the class Linear.
        return {member: scheme or default for member, scheme in found.items()}

    return lookup


def in_modelopt(layer_map: LayerMap, layout: Layout) -> Lookup:
    """Return vLLM's look-up only for the modules that it spells in its own way.

    For the rest, the format's reader is vLLM's.
    """
    excluded = Patterns(dict.fromkeys(exclusions(layer_map), FULL), exclusion_matcher)

    def lookup(module: Module) -> dict[str, Scheme]:
        name, first = module.name, module.layers[0]
        if layout.model_type not in RESPELLED_IN_MODELOPT or respelled(first.name, layout) == first.name:
            return {}
        listed = next(filter(None, map(layer_map.entries.get, (name, *module.members))), None)
        return {name: excluded.first(name) or listed or layer_map.default}

    return lookup


# What the formats that hold NVFP4 and FP8 have in common: which layers share a global scale.


def weight_grid(layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
    from workbench.schemes.floats import float_grid, global_scale

    if scheme == FP8:
        return float_grid(scheme, None)
    return float_grid(scheme, global_scale(scheme, max(map(absmax, layout.joined_with(layer)))))


def encode_nvfp4(quantized: Quantized) -> tuple[Tensor, Tensor, float]:
    """Packed codes, block scales, and the global scale."""
    import torch

    from workbench.schemes.floats import Nvfp4Grid
    from workbench.schemes.grids import pack

    grid = quantized.grid
    assert isinstance(grid, Nvfp4Grid)
    block_scales = grid.block_scale_codes(quantized.scales).cpu().view(torch.float8_e4m3fn)
    return pack(quantized.codes, 4), block_scales, grid.global_scale


def decode_nvfp4(packed: Tensor, block_scales: Tensor, global_scale: float, scheme: Scheme) -> Tensor:
    from workbench.schemes.floats import Nvfp4Grid
    from workbench.schemes.grids import Quantized, Scales, unpack

    scales = Scales(block_scales.float()[..., None] * global_scale)
    return Quantized(Nvfp4Grid(scheme, global_scale), unpack(packed, 4), scales).values()


def scale_findings(
    files: TensorFiles,
    layout: Layout,
    configured: Mapping[str, Scheme],
    weight_leaf: str,
    input_leaf: str,
    name_of: Callable[[Layer, str], str] = lambda layer, leaf: f"{layer.name}.{leaf}",
) -> list[Finding]:
    """Input scales that are missing, and global scales that differ within a fused module."""
    on_hub = files.unfetched  # A check downloads no weights.
    tensors = {full_name(files.repository.config, name): tensor for name, tensor in files.tensors.items()}

    def scalar(layer: Layer) -> float | None:
        tensor = tensors.get(name_of(layer, weight_leaf))
        if tensor is None or tensor.dtype != "F32" or tensor.nbytes != 4 or tensor.file in on_hub:
            return None
        path, located = files.locate(tensor.name)
        with path.open("rb") as stream:
            stream.seek(located.start)
            return struct.unpack("<f", stream.read(4))[0]

    missing, unequal, rounded = {}, {}, {}
    reason = f"the members differ in {weight_leaf}, and vLLM applies one value to all, which corrupts the weights"
    for layer in layout.layers:
        if configured[layer.name].calibrated and name_of(layer, input_leaf) not in tensors:
            missing[layer.name] = f"the config rounds this layer's inputs, and there is no {input_leaf}"
        if not configured[layer.name].calibrated and f"{layer.name}.input_scale" in tensors:  # Static FP8 or INT8.
            rounded[layer.name] = why_not_absorbed(layer.name, configured[layer.name].act_bits < 16)
        joined = layout.joined_with(layer)
        if joined[1:] and layer == joined[0] and len(set(map(scalar, joined)) - {None}) > 1:
            unequal[layer.fused or layer.name] = reason
    findings = findings_by("error", missing, "Write it again with calibration text, or as weight-only.")
    findings += findings_by("error", rounded, "Write that layer as weight-only, or at 16 bits.")
    return findings + findings_by("error", unequal, "Write it again with `workbench quantize`.")


_USUAL_GPU_COUNTS = (1, 2, 4, 8, 16)
_FINEST_GROUP = 32
_ONE_CARD = 12 * 10**9  # The weights that a card of 24 GB holds at 16 bits. Larger models are split as a rule.
# Each further format is another family of kernels, and fewer tools read the file. A smaller gain is within the error of
# the prediction.
_FLOATS = CostlyTypes("NVFP4 and FP8", frozenset(scheme.data_type for scheme in (NVFP4, FP8, FP8_STATIC)), 0.02)


class VllmRules(SchemeRules):
    pads_experts = False  # Whether vLLM pads this format's integer experts to Marlin's tiles.
    renames_weight = True  # Whether packed codes are in a tensor with another name than `weight`.
    fp8_cache = True
    humming_from = ""  # The first vLLM that loads this format's integers of other widths than Marlin's.
    runtimes: tuple[str, ...] = (IN_VLLM, TRANSFORMERS)

    def why_embedding_kept(self, layout: Layout) -> str | None:
        return "the loaders keep every embedding at 16 bits"

    @property
    def costly_types(self) -> Sequence[CostlyTypes]:
        return [_FLOATS] if self.everything and self.act_bits == 16 else []

    def why_name_not_runnable(self, name: str, scheme: Scheme) -> str | None:
        """The part of `why_not_runnable` that takes no shapes. `name` may also be a key of a config."""
        if name.endswith(".experts") and (reason := why_not_per_row(scheme, self.capability)):
            return reason
        return why_unpacked(name, scheme) or vllm.why_not_absorbed(name, scheme.calibrated)

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        experts = Experts.of(layer, scheme, tensor_parallel, self.pads_experts)
        return (
            (self.why_embedding_kept(layout) if layer.kind == "embedding" else None)
            or self.why_name_not_runnable(layer.container or layer.name, scheme)
            or why_unpacked_in_family(layer, layout)
            or vllm.why_not_runnable(layer, scheme)
            or self.why_not_splittable(layer, scheme, tensor_parallel)
            or (why_not_replicated(layer, scheme, layout, tensor_parallel) if self.renames_weight else None)
            or (experts.why_not_runnable(self.capability) if experts else None)
        )

    def why_not_splittable(self, layer: Layer, scheme: Scheme, tensor_parallel: int) -> str | None:
        return vllm.why_not_splittable(layer, scheme, tensor_parallel)

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        """vLLM decodes FP8 in a few of the layers that it keeps unpacked, but only in DeepSeek's own layout."""
        return why_unpacked(layer.name) or super().why_not_written(layer, scheme)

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

    def needs(self, schemes: Iterable[Scheme]) -> str | None:
        integers = (scheme for scheme in schemes if scheme.quantized and scheme.data_type == "int")
        if self.runtime == TRANSFORMERS or all(map(vllm.takes_marlin, integers)):
            return None
        return f"needs vLLM {self.humming_from} or later, and does not load in SGLang"

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        if self.runtime == TRANSFORMERS:
            return []
        predictor = why_predictor_unserved(layout) if layout else None
        return [*kernel_advice(schemes), *filter(None, [predictor])]

    def why_not_in_vllm(self, layout: Layout, written: bool = False) -> str | None:
        converted = self.replacement.why_converted(layout) if self.replacement and not written else None
        return why_unserved(layout) or converted

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        findings = kernel_findings(schemes, layout, tensor_parallel, self.pads_experts)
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
    def lookup(self, layer_map: LayerMap, layout: Layout) -> Lookup:
        """How vLLM reads a config of this format."""

    def key_findings(self, layer_map: LayerMap, layout: Layout, schemes: Assignment) -> list[Finding]:
        return lookup_findings(layout, schemes, self.lookup(layer_map, layout))

    def name_findings(self, layer_map: LayerMap) -> list[Finding]:
        if self.runtime == TRANSFORMERS:
            return []
        reasons = {key: self.why_name_not_runnable(key, scheme) for key, scheme in schemes_by_key(layer_map).items()}
        return findings_by("error", reasons, "Choose another scheme: `workbench export --model` does.")


@lru_cache(maxsize=4)
def _weights(layout: Layout) -> int:
    return sum(layer.weights for layer in layout.layers)
