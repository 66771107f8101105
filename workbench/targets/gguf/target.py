"""A model's layers as the tensors of one GGUF file, and the target."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.schemes.scheme import Scheme
from workbench.targets.codec import Codec, Content, Origin
from workbench.targets.container import Container, FileLayout, Scatter, TensorSpec
from workbench.targets.findings import Finding
from workbench.targets.gguf.config import GgufConfig
from workbench.targets.gguf.names import (
    ALIGNMENT,
    FILE,
    block_size,
    find_gguf,
    row_bytes,
)
from workbench.targets.gguf.rules import GgufRules
from workbench.targets.gguf.template import (
    GgufLayout,
    is_kept,
    template_of,
)
from workbench.targets.loading import Snippet, UsageSnippets, checked_in
from workbench.targets.target import Target

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Quantized
    from workbench.targets.gguf.files import GgufTensor


class GgufFile(Container):
    """An entry has the same length under every type, so the whole header is part of the frame."""

    file_name = FILE

    def find(self, place: Path) -> Path | None:
        return find_gguf(place)

    def entry_bytes(self, spec: TensorSpec) -> int:
        return -math.prod(spec.whole_shape) * DTYPES[spec.dtype][1] % ALIGNMENT

    def frame_bytes(self, layout: Layout, others: Iterable[TensorSpec]) -> int:
        template = template_of(layout)
        if template.fields is None:
            return template.estimated_header_bytes
        from workbench.targets.gguf.files import GgufTensor

        return len(
            _header(template, [GgufTensor(name, "f32", entry.shape) for name, entry in template.tensors.items()])
        )

    def lay_out(self, layout: Layout, specs: Iterable[tuple[int | None, TensorSpec]]) -> FileLayout:
        from workbench.targets.gguf.files import GgufTensor, as_stored, padded

        template, types = template_of(layout), {spec.name: spec.block_type or spec.dtype.lower() for _, spec in specs}
        listed = [GgufTensor(name, types[name], entry.shape, FILE) for name, entry in template.tensors.items()]
        header, tensors = _header(template, listed), {}
        end = len(header)
        for tensor in listed:
            tensors[tensor.name] = as_stored(tensor._replace(start=end))
            end += padded(tensor.nbytes)
        return FileLayout({FILE: header}, tensors, {FILE: end})

    def is_in(self, repository: Repository) -> bool:
        return find_gguf(repository.folder) is not None

    def open(self, repository: Repository, unindexed: Iterable[str] = ()) -> TensorFiles:
        from workbench.targets.gguf.files import GgufFiles

        return GgufFiles(find_gguf(repository.folder) or repository.folder / FILE)


def _header(template: GgufLayout, tensors: Sequence[GgufTensor]) -> bytes:
    import gguf

    from workbench.targets.gguf.files import header_bytes, whole_number

    assert template.fields is not None
    weights = Counter[str]()
    for tensor in tensors:
        weights[tensor.type.upper()] += math.prod(tensor.shape)
    usual, labels = weights.most_common(1)[0][0], gguf.LlamaFileType.__members__
    # Only a label: llama.cpp and the Hub show it, and nothing depends on it.
    label = labels.get(f"MOSTLY_{usual}_M") or labels.get(f"MOSTLY_{usual}") or gguf.LlamaFileType.ALL_F32
    ours = {"general.quantization_version": gguf.GGML_QUANT_VERSION, "general.file_type": label}
    return header_bytes({**template.fields, **{key: whole_number(key, value) for key, value in ours.items()}}, tensors)


class GgufCodec(Codec):
    container = GgufFile()

    def completed(self, layout: Layout, origin: Origin) -> Layout:
        if origin.base is None:
            from workbench.targets.gguf.built import built_template

            return replace(layout, template=built_template(layout, origin))
        from workbench.targets.gguf.matching import base_template

        return replace(layout, template=base_template(origin.base, origin, layout))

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
            entry, block_type = template.tensors[part.tensor], scheme.data_type if scheme.quantized else None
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
        made = [TensorInfo(name, "F32", values.shape) for name, values in template.generated.items()]
        return [*(tensor for tensor in layout.others if tensor.name in template.vectors), *made]

    def other_spec(self, tensor: TensorInfo, layout: Layout) -> TensorSpec:
        template = template_of(layout)
        if vector := template.vectors.get(tensor.name):
            return TensorSpec(
                vector.tensor, "F32" if template.tensors[vector.tensor].wide else layout.dtype, tensor.shape
            )
        return TensorSpec(*tensor[:3])

    def read_other(self, name: str, rows: range | None, reader: Reader, layout: Layout) -> Tensor:
        import torch

        template = template_of(layout)
        if template.base:
            return template.base.stored(name, rows)
        if name in template.generated:
            return torch.from_numpy(template.generated[name])
        vector, values = template.vectors[name], reader.plain(name, rows).float()
        values = (values + vector.shift) * vector.factor if vector.shift else values
        return values if vector.places is None else values[torch.tensor(vector.places, device=values.device).argsort()]

    def encode(self, quantized: Quantized, layer: Layer, layout: Layout, input_scale: float | None) -> list[Tensor]:
        from workbench.schemes.block_grids import pack_blocks

        return [
            _with_moved_columns(pack_blocks(quantized), layer, layout, block_size(quantized.grid.scheme.data_type)[0])
        ]

    def encode_plain(self, stored: Tensor, layer: Layer, layout: Layout) -> Tensor:
        return _with_moved_columns(stored.T if layer.transposed else stored, layer, layout, 1)


def _with_moved_columns(rows: Tensor, layer: Layer, layout: Layout, block: int) -> Tensor:
    """The rules have seen to it that only whole blocks of this many weights move."""
    import torch

    if (places := template_of(layout).columns.get(layer.name)) is None:
        return rows
    order = torch.tensor(places[::block], device=rows.device).argsort()
    return rows.unflatten(1, (len(order), -1))[:, order].flatten(1)


_LLAMA_CPP = Snippet(
    "With llama.cpp:", "bash", "llama-cli -m {shell}/{file}", "llama-cli --hf-repo {shell} --hf-file {file}"
)
_OLLAMA = Snippet(
    "With Ollama:",
    "bash",
    "echo FROM {shell}/{file} > Modelfile\nollama create this-model\nollama run this-model",
    "ollama run hf.co/{shell}:{file}",
)
_UNCOUNTED = "llama.cpp's kernels also round activations to 8 bits, which is not counted."
_LOADING = UsageSnippets(
    "gguf", ("gguf", "llama.cpp"), (_LLAMA_CPP, _OLLAMA), _UNCOUNTED, "llama.cpp, Ollama", checked_in("llama.cpp"),
    sees=False,
)  # fmt: skip
GGUF = Target.of(GgufRules(), GgufConfig, GgufCodec, _LOADING)
