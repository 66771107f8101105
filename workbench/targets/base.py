"""What a target format must say about itself. Importing this does not import torch."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.families import family_of
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import DEFAULT_BITS, Assignment, Scheme
from workbench.targets.layer_map import LayerMap, Resolution
from workbench.targets.shards import TensorSpec, overhead_bytes
from workbench.util.files import write_json, write_text
from workbench.util.names import brief

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Grid, Quantized

Config = dict[str, Any] | str  # JSON, or the text of a file in another form.


class Finding(NamedTuple):
    """Something that will fail, or run badly, in the target's runtime."""

    severity: str  # "error" or "warning"
    modules: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.modules}: {self.problem} {self.remedy}".rstrip()


class Target(ABC):
    name: str
    widths: tuple[int, ...]  # Below 16 bits.
    group_sizes: tuple[int, ...]
    fuses = True  # Whether the runtime needs one scheme for each of vLLM's fused modules.
    default_bits: tuple[int, ...] = DEFAULT_BITS
    rounds_inputs = False  # Whether it has schemes with 4-bit activations.
    act_bits = 16  # Which of them `schemes` offers.
    writes_weights = True  # False: the runtime's own tool rounds and writes them, from our config.
    config_file = "config.json"  # Where a checkpoint states its map if config.json has no section for it.
    unindexed: tuple[str, ...] = ()  # Files of tensors that loaders must not be told of.

    # Schemes

    def with_act_bits(self, act_bits: int) -> Target:
        if act_bits != 16 and not (act_bits == 4 and self.rounds_inputs):
            raise WorkbenchError(
                f"{self.name} has no {act_bits}-bit activations. "
                "--act-bits is 16, or 4 for the modelopt and compressed-tensors targets."
            )
        target = copy.copy(self)
        target.act_bits = act_bits
        return target

    def suited_to(self, schemes: Iterable[Scheme]) -> Target:
        """Offering 4-bit activations if any of `schemes` has them."""
        return self.with_act_bits(4 if self.rounds_inputs and any(s.act_bits == 4 for s in schemes) else 16)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """The target's schemes of one of its widths."""
        return [Scheme(bits, size) for size in group_sizes if size in self.group_sizes]

    def menu(self, bits: Iterable[int], group_sizes: Sequence[int]) -> list[Scheme]:
        return [scheme for b in sorted(set(bits) & set(self.widths)) for scheme in self.schemes(b, group_sizes)]

    def holds(self, scheme: Scheme) -> bool:
        return scheme in self.menu([scheme.bits], self.group_sizes)

    def searches(self, layer: Layer) -> bool:
        """Whether a search decides this layer without being asked to."""
        return layer.in_decoder

    def refusal(self, layout: Layout) -> str | None:
        """Why this model cannot go to this target at all, with the remedy."""
        if family_of(layout.model_type).plain_stacks or all(layer.stack_row is None for layer in layout.layers):
            return None
        return f"How {self.name} lays out the experts of {layout.model_type} is not known. Use the autoround target."

    def require_weights(self) -> None:
        if not self.writes_weights:
            raise WorkbenchError(
                f"We do not write {self.name} weights. Run `workbench search`, then `workbench export`, "
                "which prints the command that does."
            )

    @abstractmethod
    def failure(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        """Why the runtime cannot run this layer under this scheme."""

    def reservation(self, layer: Layer, scheme: Scheme) -> str | None:
        """Why we do not write it, though others may."""
        unreached = scheme.calibrated and layer.kind in ("tower", "extra")
        return "no calibration text reaches it to give an input scale" if unreached else None

    def obstacle(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        """Why this layer cannot take a scheme that the target holds; None if it can."""
        return self.reservation(layer, scheme) or self.failure(layer, scheme, layout, tensor_parallel)

    def decisions(self, layout: Layout, fuse: bool = True) -> dict[str, list[Layer]]:
        """All layers, in groups that must share a scheme. A block's routed experts do, at least by projection."""
        return _grouped(layout, ("fused" if fuse else "container") if self.fuses else "projection")

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        """What users should know about running these schemes."""
        return []

    # Sizes and tensors

    @abstractmethod
    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        """The tensors that store a quantized layer."""

    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        if scheme.quantized:
            return self.quantized_specs(layer, scheme, layout)
        shape = (layer.columns, layer.rows) if layer.transposed else (layer.rows, layer.columns)
        dtype = layout.tower_dtype if layer.kind == "tower" else layout.dtype
        return [TensorSpec(f"{layer.name}.weight", dtype, shape, row_axis=int(layer.transposed))]

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        """Where a tensor of no layer goes."""
        return TensorSpec(layout.full_name(tensor.name), tensor.dtype, tensor.shape)

    def layer_bytes(self, layer: Layer, scheme: Scheme, layout: Layout) -> tuple[int, int]:
        """Bytes of data, and bytes of header."""
        specs = self.specs(layer, scheme, layout)
        return sum(spec.nbytes for spec in specs), sum(spec.header_bytes for spec in specs)

    def fixed_bytes(self, layout: Layout) -> int:
        """Everything that no recipe changes."""
        specs = [self.other_spec(tensor, layout) for tensor in layout.others]
        return overhead_bytes(layout, specs) + sum(spec.nbytes + spec.header_bytes for spec in specs)

    @abstractmethod
    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        """The grid for all of a layer's rows. `absmax` is asked only by grids that have a global scale."""

    @abstractmethod
    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        """Tensors for `quantized_specs`, in their order. Calibrated schemes have an `input_scale`.

        `quantized` may be a run of the layer's rows, a multiple of 32: runs join along each spec's `row_axis`.
        """

    @abstractmethod
    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        """The float32 [rows, columns] that the runtime gets from those tensors."""

    def encode_plain(self, stored: Tensor, layer: Layer) -> Tensor:
        """A 16-bit layer, from the source's orientation to the file's. Its own inverse."""
        return stored

    def encode_other(self, stored: Tensor, name: str) -> Tensor:
        """A tensor of no layer, in the shape of its `other_spec`."""
        return stored

    def decode_input_scale(self, stored: Tensor) -> float:
        """From the last spec of a calibrated scheme."""
        return float(stored)

    @abstractmethod
    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        """From a written checkpoint's headers: the tensors of its 16-bit source, and the stored schemes."""

    # Configs

    def parse(self, text: str) -> dict[str, Any] | None:
        """For a format whose files are not JSON: what `recognises` and `read` take, if this is such a file."""
        return None

    @abstractmethod
    def recognises(self, data: Mapping[str, Any]) -> bool:
        """Whether a JSON file, or the quantization section of one, is in this format."""

    @abstractmethod
    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        """Import a file that `recognises` accepts, keeping its keys as they are."""

    def completed(self, layer_map: LayerMap, tensors: Mapping[str, TensorInfo]) -> LayerMap:
        """A checkpoint's map, with what its loader infers from the tensors."""
        return layer_map

    @abstractmethod
    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        """Every layer's scheme, by the matching rules of this format's own tool."""

    @abstractmethod
    def export(self, layer_map: LayerMap) -> Config:
        """The config for a map that is explicit, or was read from this format."""

    def export_for(self, layout: Layout, assignment: Assignment) -> Config:
        """The config for one model."""
        return self.export(LayerMap.explicit(layout, assignment))

    def usage(self, file: str) -> str | None:
        """What to run on an exported file, where that is not plain."""
        return None

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        """The JSON files of a written checkpoint, config.json among them."""
        section = self.export_for(layout, assignment)
        return {"config.json": plain_config(layout) | {"quantization_config": section}}

    # Constraints beyond failures and fused modules, which `check` applies to every target

    def lookup(self, layer_map: LayerMap) -> Callable[[str], Scheme | None]:
        """The entry that an imported map has for a name, so that fused modules can be checked without a model."""
        return layer_map.entries.get

    @abstractmethod
    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        """Schemes that do not run, and keys that the runtime reads otherwise than they were meant."""

    def kernel_findings(self, schemes: Assignment, layout: Layout, tensor_parallel: int) -> list[Finding]:
        return []

    def tensor_findings(self, source: Source, layout: Layout, schemes: Assignment) -> list[Finding]:
        """Faults in a written checkpoint."""
        return []


@lru_cache(maxsize=4)
def _grouped(layout: Layout, by: str) -> dict[str, list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in layout.layers:
        groups.setdefault(getattr(layer, by) or layer.name, []).append(layer)
    return groups


def write_config(path: Path, config: Config) -> None:
    if isinstance(config, str):
        write_text(path, config)
    else:
        write_json(path, config)


def plain_config(layout: Layout) -> dict[str, Any]:
    """The source's config with the written dtype, and no trace of an earlier quantization."""
    dtype = {"BF16": "bfloat16", "F16": "float16"}[layout.dtype]

    def cleaned(config: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key != "quantization_config"}
        return kept | {key: dtype for key in ("dtype", "torch_dtype") if key in kept}

    config = cleaned(layout.config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = cleaned(config["text_config"])
    return config if "torch_dtype" in config else config | {"dtype": dtype}


def quantization_section(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """People pass a whole config.json as often as its quantization section."""
    for config in (data, data.get("text_config")):
        if isinstance(config, Mapping) and isinstance(section := config.get("quantization_config"), Mapping):
            return section
    return data


def schemes_by_key(layer_map: LayerMap) -> dict[str, Scheme]:
    """The quantized entries, with the default among them."""
    return {key: s for key, s in {"the default": layer_map.default, **layer_map.entries}.items() if s.quantized}


def findings_by(severity: str, reasons: Mapping[str, str | None], remedy: str) -> list[Finding]:
    """One finding for each distinct reason."""
    grouped: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        if reason:
            grouped.setdefault(reason, []).append(name)
    return [Finding(severity, brief(names), f"{reason}.", remedy) for reason, names in grouped.items()]


def require_tensor_parallel(size: int) -> None:
    if size < 1:
        raise WorkbenchError(f"The tensor-parallel size is {size}. Give the number of GPUs, 1 or more.")
