"""A model's layers as the tensors of one GGUF file, and the target."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import Scheme
from workbench.targets.codec import Codec, Content, Origin
from workbench.targets.container import Container, FileLayout, Scatter, TensorSpec
from workbench.targets.findings import Finding
from workbench.targets.gguf.config import GgufConfig
from workbench.targets.gguf.names import (
    ALIGNMENT,
    FILE,
    PART,
    block_size,
    find_gguf,
    part_names,
    row_bytes,
)
from workbench.targets.gguf.rules import GgufRules
from workbench.targets.gguf.template import (
    Generated,
    NeedsConverter,
    is_kept,
    template_of,
)
from workbench.targets.loading import Snippet, UsageSnippets, checked_in
from workbench.targets.target import Target

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Quantized


class GgufFile(Container):
    """An entry has the same length under every type, so the whole header is part of the frame."""

    file_name = FILE

    def is_named_as_ours(self, file: str) -> bool:
        return file in part_names(int(part[3]) if (part := PART.fullmatch(file)) else 1)

    def find(self, place: Path) -> Path | None:
        return find_gguf(place)

    def entry_bytes(self, spec: TensorSpec) -> int:
        return -math.prod(spec.whole_shape) * DTYPES[spec.dtype][1] % ALIGNMENT

    def frame_bytes(self, layout: Layout, others: Iterable[TensorSpec]) -> int:
        if (template := template_of(layout)).fields is None:
            return template.estimated_header_bytes
        from workbench.targets.gguf.headers import header_room

        return header_room(template)

    def lay_out(self, layout: Layout, specs: Iterable[tuple[int | None, TensorSpec]]) -> FileLayout:
        from workbench.targets.gguf.headers import laid_out

        return laid_out(template_of(layout), {spec.name: spec.block_type or spec.dtype.lower() for _, spec in specs})

    def is_in(self, repository: Repository) -> bool:
        return find_gguf(repository.folder) is not None

    def open(self, repository: Repository, unindexed: Iterable[str] = ()) -> TensorFiles:
        from workbench.targets.gguf.files import GgufFiles

        return GgufFiles(find_gguf(repository.folder) or repository.folder / FILE)


class GgufCodec(Codec):
    container = GgufFile()

    def completed(self, layout: Layout, origin: Origin) -> Layout:
        from workbench.targets.gguf.built import built_template, finished
        from workbench.targets.gguf.matching import base_template, converted_template

        try:
            template = base_template(origin.base, origin, layout) if origin.base else built_template(layout, origin)
        except NeedsConverter:
            if origin.llama_cpp is None:
                raise
            template = converted_template(origin, layout)
        return replace(layout, template=finished(template, layout, origin))

    def labelled(self, layout: Layout, size_class: str) -> Layout:
        return replace(layout, template=replace(template_of(layout), size_class=size_class))

    def kept(self, contents: Sequence[Content], layout: Layout) -> list[Content]:
        return [content for content in contents if is_kept(content.name, layout)]

    def file_findings(self, path: Path, origin: Origin | None) -> list[Finding]:
        from workbench.targets.gguf.checking import file_findings

        return file_findings(path, origin)

    def kept_side_files(self, files: SideFiles) -> SideFiles:
        """The tokenizer and the settings are inside the file."""
        return files.of_terms()

    def specs(self, layer: Layer, scheme: Scheme, layout: Layout) -> list[TensorSpec]:
        template, specs = template_of(layout), []
        for part in template.parts.get(layer.name, ()):
            entry = template.tensors[part.tensor]
            block_type = scheme.data_type if scheme.quantized else "mxfp4" if entry.mxfp4 else None
            dtype = "U8" if block_type else "F32" if entry.wide else layout.dtype
            width = row_bytes(block_type, layer.columns) if block_type else layer.columns
            is_first = template.first_layers[part.tensor] == layer.name
            scatter = Scatter(part.rows, part.places, (*entry.shape[:-1], width), is_first)
            specs.append(
                TensorSpec(part.tensor, dtype, (len(part.rows), width), scatter=scatter, block_type=block_type)
            )
        return specs

    def others(self, layout: Layout) -> Sequence[TensorInfo]:
        template = template_of(layout)
        if template.base:
            return [tensor for name, tensor in template.base.tensors.items() if name not in template.first_layers]
        return [*(tensor for tensor in layout.others if tensor.name in template.vectors), *_listed(template.generated)]

    def companions(self, layout: Layout) -> Sequence[TensorInfo]:
        return _listed(mmproj.tensors) if (mmproj := template_of(layout).mmproj) else ()

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        template = template_of(layout)
        if (vector := template.vectors.get(tensor.name)) is None:
            return TensorSpec(*tensor[:3])
        entry = template.tensors[vector.tensor]
        return TensorSpec(vector.tensor, "F32" if entry.wide else layout.dtype, entry.shape)

    def source_of(self, name: str, layout: Layout) -> str:
        return generated.source if (generated := _generated(name, layout)) else name

    def read_other(self, name: str, rows: range | None, reader: Reader, layout: Layout) -> Tensor:
        template = template_of(layout)
        if generated := _generated(name, layout):
            values = generated.make(reader)
            return values if rows is None else values.reshape(-1, values.shape[-1])[rows.start : rows.stop]
        if template.base:
            return template.base.stored(name, rows)
        return template.vectors[name].stored(reader.plain(name, rows).float())

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        from workbench.schemes.block_bytes import pack_blocks

        return [
            _with_moved_columns(pack_blocks(quantized), layer, layout, block_size(quantized.grid.scheme.data_type)[0])
        ]

    def encode_plain(self, stored: Tensor, layer: Layer, layout: Layout) -> Tensor:
        rows = stored.T if layer.transposed else stored
        if template_of(layout).keeps_mxfp4(layer.name):
            return _in_mxfp4(rows.float(), layer)
        return _with_moved_columns(rows, layer, layout, 1)


def _listed(generated: Mapping[str, Generated]) -> list[TensorInfo]:
    return [TensorInfo(name, own.dtype, own.shape) for name, own in generated.items()]


def _generated(name: str, layout: Layout) -> Generated | None:
    template = template_of(layout)
    return template.generated.get(name) or (template.mmproj.tensors.get(name) if template.mmproj else None)


def _in_mxfp4(rows: Tensor, layer: Layer) -> Tensor:
    """Pack decoded weights again. A block is its exponent, and then bytes that hold weights i and i + 16."""
    import torch

    from workbench.schemes.floats import Mxfp4Grid
    from workbench.schemes.nearest import rtn

    quantized = rtn(rows, grid := Mxfp4Grid(Scheme(4, 32, "mx_fp")))
    if not quantized.values().equal(rows):
        raise WorkbenchError(f"{layer.tensor} no longer fits MXFP4. Save the model in 16 bits, and give that folder.")
    low, high = quantized.codes.to(torch.uint8).unflatten(1, (-1, 2, 16)).unbind(2)
    return torch.cat([grid.block_scale_codes(quantized.scales)[..., None], low | high << 4], 2).flatten(1)


def _with_moved_columns(rows: Tensor, layer: Layer, layout: Layout, block: int) -> Tensor:
    """The rules have seen to it that only whole blocks of this many weights move."""
    import torch

    if (places := template_of(layout).columns.get(layer.name)) is None:
        return rows
    order = torch.tensor(places[::block], device=rows.device).argsort()
    return rows.unflatten(1, (len(order), -1))[:, order].flatten(1)


_LLAMA_CPP = Snippet("With llama.cpp:", "bash", "llama-cli -m {shell}/{file}", "llama-cli {from_hub}")
_OLLAMA = Snippet(
    "With Ollama:",
    "bash",
    "echo FROM {shell}/{file} > Modelfile\nollama create this-model\nollama run this-model",
    "ollama run hf.co/{shell}:{tag}",
)
_UNCOUNTED = "llama.cpp's kernels also round activations to 8 bits, which is not counted."
_LOADING = UsageSnippets(
    "gguf", ("gguf", "llama.cpp"), (_LLAMA_CPP, _OLLAMA), _UNCOUNTED, "llama.cpp, Ollama", checked_in("llama.cpp"),
    sees=False,
)  # fmt: skip
GGUF = Target.of(GgufRules(), GgufConfig, GgufCodec, _LOADING)
