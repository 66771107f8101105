"""Which tensors store a layer in a format, and the way to and from them. Importing this does not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from workbench.checkpoint.attention import attention_modules, scale_names
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import LOADED
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.source import WeightSource
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.runtime.settings import SPLIT_BYTES
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.targets.config_format import ConfigFormat
from workbench.targets.container import Container, Safetensors, TensorSpec
from workbench.targets.findings import Finding

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Quantized

Content = TypeVar("Content", Layer, TensorInfo)


class Origin(NamedTuple):
    """What a file that holds its own tokenizer and settings is made from."""

    source: WeightSource
    side_files: SideFiles
    trust_remote_code: bool = False
    base: Path | None = None  # A 16-bit file of the same model, as the template.
    llama_cpp: Path | None = None  # A checkout whose converter may be run.
    split_bytes: int = SPLIT_BYTES  # A larger file is written in parts.


class Codec(ABC):
    """What sizing and writing need."""

    container: Container
    unindexed: tuple[str, ...] = ()  # Files of tensors that loaders must not be told of.

    def __init__(self, config: ConfigFormat) -> None:
        self.config = config

    def completed(self, layout: Layout, origin: Origin) -> Layout:
        """Return the layout with its template, for a format whose file holds the tokenizer and settings."""
        return layout

    def labelled(self, layout: Layout, size_class: str) -> Layout:
        """Return the layout of a file that states its size class, such as Q4_K_M. No size changes."""
        return layout

    def companions(self, layout: Layout) -> Sequence[TensorInfo]:
        """List the tensors of files beside the model's, which its size does not count. They are written as `others`."""
        return ()

    def layer_bytes(self, layer: Layer, scheme: Scheme, layout: Layout) -> tuple[int, int]:
        """Bytes of data, and bytes of header."""
        specs = self.specs(layer, scheme, layout)
        return sum(spec.nbytes for spec in specs), sum(self.container.entry_bytes(s) for s in specs if s.is_first)

    def fixed_bytes(self, layout: Layout) -> int:
        """Everything that no recipe changes."""
        specs = [self.other_spec(tensor, layout) for tensor in self.others(layout)]
        aside = [spec for x in layout.layers if not x.in_decoder for spec in self.specs(x, FULL, layout) if spec.file]
        frames = self.container.frame_bytes(layout, [*specs, *aside])
        return frames + sum(spec.nbytes + self.container.entry_bytes(spec) * spec.is_first for spec in specs)

    @abstractmethod
    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        """The tensors that store a layer. None, if the format leaves it out."""

    @abstractmethod
    def others(self, layout: Layout) -> Sequence[TensorInfo]:
        """The tensors of no layer that are written."""

    @abstractmethod
    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        """Return where a tensor of no layer goes."""

    def cache_scales(self, layout: Layout) -> dict[int, tuple[str, str]]:
        """Return, by block, the names among `others` of the scales of its keys and values."""
        return {}

    def source_of(self, name: str, layout: Layout) -> str:
        """Name the source's tensor from which one of `others` is made."""
        return name

    def read_other(self, name: str, rows: range | None, reader: Reader, layout: Layout) -> Tensor:
        """One of `others`, or a run of its rows."""
        return reader.plain(name, rows)

    @abstractmethod
    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        """Tensors for the layer's specs, in their order; or one, of whose rows each scattered spec takes its own.

        `quantized` may be a run of the layer's rows, a multiple of 32: runs join along each spec's `row_axis`.
        Calibrated schemes have an `input_scale`.
        """

    def encode_plain(self, stored: Tensor, layer: Layer, layout: Layout) -> Tensor:
        """A 16-bit layer, from the source's orientation to the file's."""
        return stored

    def encode_other(self, stored: Tensor, name: str) -> Tensor:
        """A tensor of no layer, in the shape of its `other_spec`."""
        return stored

    def kept(self, contents: Sequence[Content], layout: Layout) -> list[Content]:
        """Those of a model's layers or other tensors that the format holds."""
        return list(contents)

    def file_findings(self, path: Path, origin: Origin | None) -> list[Finding]:
        """Return the faults of a file that the container has found."""
        return []

    def kept_side_files(self, files: SideFiles) -> SideFiles:
        """Those of the source's that a checkpoint gets."""
        return files


class TensorCodec(Codec):
    """This is the codec for a folder whose config.json says how to read it back.

    Here `encode_plain` is its own inverse.
    """

    container: Container = Safetensors()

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
        replacement = self.config.rules.replacement
        scales = (TensorInfo(name, layout.dtype, (1,)) for pair in self.cache_scales(layout).values() for name in pair)
        return [*(replacement.others(layout) if replacement else layout.others), *scales]

    def cache_scales(self, layout: Layout) -> dict[int, tuple[str, str]]:
        """All blocks get them, so that the checkpoint also serves with its whole cache in FP8."""
        written = layout.fp8_cache and self.config.rules.cache_scales
        return {block: scale_names(name) for block, name in attention_modules(layout).items()} if written else {}

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        return TensorSpec(layout.full_name(tensor.name.removesuffix(LOADED)), tensor.dtype, tensor.shape)

    @abstractmethod
    def decode(self, tensors: Sequence[Tensor], scheme: Scheme) -> Tensor:
        """The float32 [rows, columns] that the runtime gets from the tensors of `quantized_specs`."""

    def decode_other(self, name: str, read: Callable[[str], Tensor], layout: Layout) -> Tensor:
        """Return a source's tensor of no layer. `read` gives one of `others` as it is stored."""
        return read(name)

    def decode_input_scale(self, stored: Tensor, layer: Layer) -> float:
        """Decode the scale from the last spec of a calibrated scheme."""
        return float(stored)

    @abstractmethod
    def unpacked(
        self, config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
    ) -> tuple[list[TensorInfo], dict[str, Scheme]]:
        """Return, from a written checkpoint's headers: the tensors of its 16-bit source, and the stored schemes."""

    def tensor_findings(self, files: TensorFiles, layout: Layout, schemes: Assignment) -> list[Finding]:
        """Faults in a written checkpoint."""
        return []
