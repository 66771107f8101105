"""What a target format must say about itself. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import WorkbenchError
from workbench.names import brief
from workbench.schemes.scheme import Assignment, Scheme
from workbench.targets.layer_map import LayerMap
from workbench.targets.shards import Piece, overhead_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Grid, Quantized


class Finding(NamedTuple):
    """Something that will fail, or run badly, in the target's runtime."""

    severity: str  # "error" or "warning"
    modules: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.modules}: {self.problem} {self.remedy}"


class Target(ABC):
    name: str
    widths: tuple[int, ...]  # Below 16 bits.
    group_sizes: tuple[int, ...]
    fuses = True  # Whether the runtime needs one scheme for each of vLLM's fused modules.

    # Schemes

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """The target's schemes of one of its widths."""
        return [Scheme(bits, size) for size in group_sizes if size in self.group_sizes]

    def menu(self, bits: Iterable[int], group_sizes: Sequence[int]) -> list[Scheme]:
        return [scheme for b in sorted(set(bits) & set(self.widths)) for scheme in self.schemes(b, group_sizes)]

    def holds(self, scheme: Scheme) -> bool:
        return scheme in self.menu([scheme.bits], self.group_sizes)

    def searches(self, layer: Layer) -> bool:
        """Whether a search decides this layer without being asked to."""
        return layer.in_stack

    @abstractmethod
    def obstacle(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        """Why this layer cannot take a scheme that the target holds; None if it can."""

    def decisions(self, layout: Layout, fuse: bool = True) -> dict[str, list[Layer]]:
        """All layers, in groups that must share a scheme. A block's routed experts always do."""
        groups: dict[str, list[Layer]] = {}
        for layer in layout.layers:
            joined = (fuse and self.fuses) or layer.expert is not None
            groups.setdefault((joined and layer.fused) or layer.name, []).append(layer)
        return groups

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        """What users should know about running these schemes."""
        return []

    # Sizes and tensors

    @abstractmethod
    def quantized_pieces(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[Piece]:
        """The tensors that store a quantized layer."""

    def pieces(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[Piece]:
        if scheme.quantized:
            return self.quantized_pieces(layer, scheme, layout)
        shape = (layer.columns, layer.rows) if layer.transposed else (layer.rows, layer.columns)
        return [Piece(f"{layer.name}.weight", layout.tower_dtype if layer.kind == "tower" else layout.dtype, shape)]

    def other_piece(self, tensor: TensorInfo, layout: Layout) -> Piece:
        """Where a tensor of no layer goes."""
        return Piece(layout.full_name(tensor.name), tensor.dtype, tensor.shape)

    def layer_bytes(self, layer: Layer, scheme: Scheme, layout: Layout) -> tuple[int, int]:
        """Bytes of data, and bytes of header."""
        pieces = self.pieces(layer, scheme, layout)
        return sum(piece.nbytes for piece in pieces), sum(piece.header_bytes for piece in pieces)

    def fixed_bytes(self, layout: Layout) -> int:
        """Everything that no recipe changes."""
        pieces = [self.other_piece(tensor, layout) for tensor in layout.others]
        return overhead_bytes(layout, pieces) + sum(piece.nbytes + piece.header_bytes for piece in pieces)

    @abstractmethod
    def grid(self, layer: Layer, scheme: Scheme, reader: Reader) -> Grid:
        """The grid to round onto. `reader` serves grids whose scale depends on a whole fused module."""

    @abstractmethod
    def encode(self, quantized: Quantized, layout: Layout) -> list[Tensor]:
        """Tensors for `quantized_pieces`, in their order."""

    @abstractmethod
    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        """The float32 [rows, columns] that the runtime gets from those tensors."""

    def encode_plain(self, stored: Tensor, layer: Layer) -> Tensor:
        """A 16-bit layer, from the source's orientation to the file's. Its own inverse."""
        return stored

    @abstractmethod
    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        """From a written checkpoint's headers: the tensors of its 16-bit source, and the stored schemes."""

    # Configs

    @abstractmethod
    def recognises(self, data: Mapping[str, Any]) -> bool:
        """Whether a JSON file, or the quantization section of one, is in this format."""

    @abstractmethod
    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        """Import a file that `recognises` accepts, keeping its keys as they are."""

    @abstractmethod
    def resolve(self, layer_map: LayerMap, layout: Layout) -> dict[str, Scheme]:
        """Every layer's scheme, by the matching rules of this format's own tool."""

    @abstractmethod
    def export(self, layer_map: LayerMap) -> dict[str, Any]:
        """The config for a map that is explicit, or was read from this format."""

    def export_for(self, layout: Layout, assignment: Assignment) -> dict[str, Any]:
        """The config for one model."""
        return self.export(LayerMap.explicit(layout, assignment))

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        """The JSON files of a written checkpoint, config.json among them."""
        section = self.export_for(layout, assignment)
        return {"config.json": plain_config(layout) | {"quantization_config": section}}

    @abstractmethod
    def check(self, layer_map: LayerMap, layout: Layout | None, tensor_parallel: int) -> list[Finding]:
        """What will fail in the runtime. Without a layout, only what names reveal."""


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
    section = data.get("quantization_config")
    return section if isinstance(section, dict) else data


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
