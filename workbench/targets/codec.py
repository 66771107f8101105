"""Which tensors store a layer in a format, and the way to and from them. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import LOADED
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.config_format import ConfigFormat
from workbench.targets.container import Container, TensorSpec
from workbench.targets.findings import Finding
from workbench.targets.safetensors import Safetensors

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.schemes.grids import Quantized


class ByteCosts(ABC):
    """A target whose own tool writes the weights has only this. The others have a `TensorCodec`."""

    @abstractmethod
    def layer_bytes(self, layer: Layer, scheme: Scheme, layout: Layout) -> tuple[int, int]:
        """Bytes of data, and bytes of header."""

    @abstractmethod
    def fixed_bytes(self, layout: Layout) -> int:
        """Everything that no recipe changes."""


class TensorCodec(ByteCosts):
    container: Container = Safetensors()
    unindexed: tuple[str, ...] = ()  # Files of tensors that loaders must not be told of.

    def __init__(self, config: ConfigFormat) -> None:
        self.config = config

    def layer_bytes(self, layer: Layer, scheme: Scheme, layout: Layout) -> tuple[int, int]:
        specs = self.specs(layer, scheme, layout)
        return sum(spec.nbytes for spec in specs), sum(self.container.entry_bytes(s) for s in specs if s.is_first)

    def fixed_bytes(self, layout: Layout) -> int:
        specs = [self.other_spec(tensor, layout) for tensor in self.others(layout)]
        aside = [spec for x in layout.layers if not x.in_decoder for spec in self.specs(x, FULL, layout) if spec.file]
        frames = self.container.frame_bytes(layout, [*specs, *aside])
        return frames + sum(spec.nbytes + self.container.entry_bytes(spec) for spec in specs)

    @abstractmethod
    def quantized_specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        """The tensors that store a quantized layer."""

    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        if scheme.quantized:
            return self.quantized_specs(layer, scheme, layout)
        shape = (layer.columns, layer.rows) if layer.transposed else (layer.rows, layer.columns)
        dtype = layout.tower_dtype if layer.kind == "tower" else layout.dtype
        return [
            TensorSpec(f"{self.module_name(layer, False, layout)}.weight", dtype, shape, row_axis=int(layer.transposed))
        ]

    def module_name(self, layer: Layer, packed: bool, layout: Layout) -> str:
        """What the names of a layer's tensors start with."""
        replacement = self.config.rules.replacement
        return replacement.module_name(layer, packed, layout) if replacement else layer.name

    def others(self, layout: Layout) -> Sequence[TensorInfo]:
        """The tensors of no layer that are written."""
        replacement = self.config.rules.replacement
        return replacement.others(layout) if replacement else layout.others

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        """Where a tensor of no layer goes."""
        return TensorSpec(layout.full_name(tensor.name.removesuffix(LOADED)), tensor.dtype, tensor.shape)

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

    def decode_input_scale(self, stored: Tensor, layer: Layer) -> float:
        """From the last spec of a calibrated scheme."""
        return float(stored)

    @abstractmethod
    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        """From a written checkpoint's headers: the tensors of its 16-bit source, and the stored schemes."""

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        """Faults in a written checkpoint."""
        return []
