"""The rules of GGUF, and the target."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Absmax, Layer, Layout
from workbench.checkpoint.recognise import kind_of, role_of
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.side_files import SideFiles
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, TYPES, Assignment, Scheme
from workbench.targets.codec import Codec, Content, Origin
from workbench.targets.config_format import ConfigFormat, Importance, schemes_by_key
from workbench.targets.container import Container, FileLayout, Scatter, TensorSpec
from workbench.targets.findings import Finding, findings_by
from workbench.targets.gguf.context import Limit, context_limit
from workbench.targets.gguf.names import (
    ALIGNMENT,
    BLOCK_NUMBER,
    FILE,
    HEAD,
    block_size,
    find_gguf,
    fused_name,
    gguf_name,
    row_bytes,
    scheme_of,
)
from workbench.targets.gguf.template import (
    GgufLayout,
    is_kept,
    layout_of_file,
    other_model,
    shapes_of_file,
    template_of,
)
from workbench.targets.layer_map import OWN_MATCHING, LayerMap, Patterns, Resolution, Unmatched
from workbench.targets.loading import Snippet, UsageSnippets, checked_in
from workbench.targets.rules import SchemeRules
from workbench.targets.target import Target
from workbench.util.console import size_text
from workbench.util.names import brief, regex_matcher

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.schemes.grids import Grid, Quantized
    from workbench.targets.gguf.files import GgufTensor


# GGUF's map of types: a type file for `llama-quantize`, or the tensor table of a GGUF file.

BASE_TYPE = "q8_0"  # With F16 as the base type, or with --pure, llama-quantize ignores the file.
TYPES_KEY = "tensor_types"  # Under which the text of a type file is handed to `read`.
_SHAPES_KEY = "gguf_shapes"
_ALL_OTHERS = ".*"
# By role, where the converter splits a layer into further tensors.
_SPLIT = {"kv_b": ("attn_kv_b", "attn_(kv|k|v)_b"), "shared_gate_up": ("ffn_gate_", "ffn_(gate|up)_")}


class GgufConfig(ConfigFormat):
    suffix = ".txt"
    imatrix_suffix = ".imatrix.gguf"

    def write_imatrix(self, path: Path, importance: Importance) -> None:
        from workbench.targets.gguf.imatrix import write_imatrix

        write_imatrix(path, importance)

    def layout_in(self, layer_map: LayerMap) -> Layout | None:
        return layout_of_file(layer_map.context.shapes)

    def usage(self, file: str, imatrix: str | None = None) -> str:
        options = ["--tensor-type-file", file, *(["--imatrix", imatrix] if imatrix else [])]
        command = shlex.join(["llama-quantize", *options, "model-16bit.gguf", "model-mixed.gguf", BASE_TYPE.upper()])
        return (
            "`workbench quantize` writes the GGUF file with less KL. To have llama.cpp round instead, convert the "
            f"model with its convert_hf_to_gguf.py, then run:\n  {command}"
        )

    def parse(self, text: str) -> dict[str, Any] | None:
        opening = text.split(maxsplit=1)
        return {TYPES_KEY: text} if opening and re.fullmatch(r"[^={\"][^=]*=\w+", opening[0]) else None

    def from_weights(self, place: Path) -> dict[str, Any] | None:
        if (path := find_gguf(place)) is None:
            return None
        from workbench.targets.gguf.files import GgufFiles

        files = GgufFiles(path)
        matrices = (tensor for tensor in files.listed.values() if tensor.type != "f32" and scheme_of(tensor.type))
        lines = [f"{_exactly(tensor.name)}={tensor.type}" for tensor in matrices]
        return {TYPES_KEY: "\n".join([*lines, f"{_ALL_OTHERS}=f16"]), _SHAPES_KEY: shapes_of_file(files)}

    def recognises(self, data: Mapping[str, Any]) -> bool:
        return isinstance(data.get(TYPES_KEY), str)

    def read(self, data: Mapping[str, Any], origin: object) -> LayerMap:
        """A type file does not say what its base type is. We take the one in our own command."""
        entries: dict[str, Scheme] = {}
        for item in data[TYPES_KEY].split():
            pattern, _, name = item.lower().partition("=")  # llama-quantize lowers the pattern too.
            if (scheme := scheme_of(name)) is None:
                known = ", ".join([*TYPES, "f16", "bf16"])
                raise WorkbenchError(f"{origin}: cannot read {item!r}. Write REGEX=TYPE, with {known}.")
            entries.setdefault(pattern, scheme)
        layer_map, shapes = LayerMap(TYPES[BASE_TYPE].scheme, entries, (), self.rules.name), data.get(_SHAPES_KEY)
        return layer_map.with_context(shapes=shapes) if isinstance(shapes, dict) else layer_map

    def resolve(self, layer_map: LayerMap, layout: Layout) -> Resolution:
        """Every key is an unanchored regex over GGUF's names, and the first match wins."""
        template, entries = template_of(layout), layer_map.entries
        patterns = Patterns(entries, regex_matcher)

        def key_of(tensor: str) -> str | None:
            # Whether a converter fused the experts, or split kv_b_proj, only the keys of its file can tell.
            others = (_exactly(name) for name in (fused_name(tensor), tensor.replace("_kv_b.", "_v_b.")))
            key = patterns.first_key(tensor)
            return key if key not in (None, _ALL_OTHERS) else next((other for other in others if other in entries), key)

        keys = {name: key_of(name) for name in template.first_layers if not template.tensors[name].wide}
        found = dict.fromkeys(layout.by_name, FULL)
        for layer, (part, *_) in template.parts.items():
            if part.tensor in keys:
                found[layer] = entries.get(keys[part.tensor] or "", layer_map.default)
        used = {*keys.values(), _ALL_OTHERS}
        used |= {key.replace("_v_b", "_k_b") for key in used if key}
        notes = []
        if layout.tied and _exactly(HEAD) in entries.keys() - used:
            used.add(_exactly(HEAD))
            notes.append(f"The head is tied to the embedding, so it takes that one's type, not that of {HEAD}.")
        if idle := [key for key in entries if key not in used]:
            notes.append(f"Patterns that decide no tensor are ignored: {brief(idle)}.")
        return Resolution(found, Unmatched(notes, other_model(layer_map.context.shapes, layout)))

    def export(self, layer_map: LayerMap) -> str:
        """One anchored pattern a tensor, so that the base type decides nothing."""
        entries = _by_tensor(layer_map) if layer_map.matching == OWN_MATCHING else layer_map.entries
        return "".join(f"{key}={scheme.data_type if scheme.quantized else 'f16'}\n" for key, scheme in entries.items())

    def config_files(self, layout: Layout, assignment: Assignment) -> dict[str, dict[str, Any]]:
        return {}

    def config_findings(self, layer_map: LayerMap, layout: Layout | None) -> list[Finding]:
        schemes = schemes_by_key(layer_map)
        unknown = {key: f"{s.label} is no GGUF type" for key, s in schemes.items() if scheme_of(s.data_type) != s}
        return findings_by("error", unknown, "Convert it with `workbench export --model`.")


def _exactly(tensor: str) -> str:
    return f"^{re.escape(tensor)}$"


def _by_tensor(layer_map: LayerMap) -> dict[str, Scheme]:
    modules, entries = layer_map.by_module(), dict[str, Scheme]()
    numbers = (BLOCK_NUMBER.search(module) for module in modules if module.startswith(layer_map.prefixes))
    blocks = 1 + max((int(number[1]) for number in numbers if number), default=-1)
    unnamed = {}
    for module, scheme in modules.items():
        name = gguf_name(module, layer_map.context.model_type, blocks)
        pattern = _exactly(name or "").replace(*_SPLIT.get(role_of(module), ("", "")))
        if name and entries.setdefault(pattern, scheme) == scheme:
            continue
        if kind_of(module, in_block=True) != "router":
            unnamed[module] = scheme
    if quantized := [module for module, scheme in unnamed.items() if scheme.quantized]:
        raise WorkbenchError(
            f"The GGUF names of {brief(quantized)} are not known, so no type file can name them. "
            "Write the file with `workbench quantize --gguf-base`."
        )
    # Whatever else the converter writes, such as a multi-token predictor, was counted at 16 bits.
    return entries | ({_ALL_OTHERS: FULL} if unnamed else {})


# A model's layers as the tensors of one GGUF file.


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


class GgufRules(SchemeRules):
    name = "gguf"
    widths = (2, 3, 4, 5, 6, 8)
    group_sizes = (16, 32)
    chooses_groups = False
    fuses = False
    default_bits = (3, 4, 5, 6, 8, 16)

    def schemes(self, bits: int, group_sizes: Sequence[int]) -> list[Scheme]:
        """Each type has its own block size, so `group_sizes` has no say."""
        return [block.scheme for block in TYPES.values() if block.scheme.bits == bits]

    def searches(self, layer: Layer) -> bool:
        return layer.in_decoder or (layer.kind in ("embedding", "head") and gguf_name(layer.name) is not None)

    def decisions(self, layout: Layout, fuse: bool = True) -> dict[str, list[Layer]]:
        return _layers_by_tensor(layout)

    def why_model_unsupported(self, layout: Layout) -> str | None:
        section = layout.config.get("quantization_config")
        if isinstance(section, dict) and section.get("quant_method") == "mxfp4":
            return "llama.cpp's converter keeps MXFP4 experts as they are, and we do not. Use the autoround target."
        return None

    def why_not_written(self, layer: Layer, scheme: Scheme) -> str | None:
        if layer.kind in ("tower", "router"):
            return "GGUF keeps routers in float32, and towers in another file"
        return "the converter splits and transposes kv_b_proj" if layer.role == "kv_b" else None

    def why_not_runnable(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int) -> str | None:
        block = TYPES.get(scheme.data_type)
        if block and layer.columns % block.weights:
            return f"width {layer.columns} is no multiple of the {block.weights} weights in a {scheme.data_type} block"
        return None

    def why_unsupported(self, layer: Layer, scheme: Scheme, layout: Layout, tensor_parallel: int = 1) -> str | None:
        if reason := super().why_unsupported(layer, scheme, layout, tensor_parallel):
            return reason
        template, size = template_of(layout), TYPES[scheme.data_type].weights
        if not (parts := template.parts.get(layer.name)):
            return "the converter leaves it out of the file"
        if any(template.tensors[part.tensor].wide for part in parts):
            return "the converter keeps it in float32"
        places = template.columns.get(layer.name, ())
        if any(place != places[at - at % size] // size * size + at % size for at, place in enumerate(places)):
            return f"the converter reorders its columns, in shorter runs than a {scheme.data_type} block"
        return None

    def advice(self, schemes: Iterable[Scheme], layout: Layout | None) -> list[str]:
        layers, notes = layout.layers if layout else (), []
        if any(layer.kind == "tower" for layer in layers):
            notes.append(
                "The GGUF file holds the text model alone. For images or sound, llama.cpp also needs the file that "
                "its convert_hf_to_gguf.py writes with --mmproj."
            )
        # Shapes alone say nothing of a window.
        if layout and not layout.from_shapes and (limit := _declared_limit(layout)):
            notes.append(
                f"The logits of llama.cpp are this model's only within a context of {limit.tokens:,} tokens, since "
                f"{limit.reason}. A file that we write declares no more."
            )
        return notes

    def search_notes(self, layout: Layout) -> list[str]:
        kept = (x for x in layout.layers if layout.is_extra(x.name) and x.name in template_of(layout).parts)
        if not (weights := sum(layer.weights for layer in kept)):
            return []
        size = size_text(2 * weights)
        return [f"No text reaches the multi-token predictor, so unless it is pinned it stays at 16 bits ({size})."]

    def grid(self, layer: Layer, scheme: Scheme, layout: Layout, absmax: Absmax) -> Grid:
        from workbench.schemes.block_grids import block_grid

        return block_grid(scheme)


def _declared_limit(layout: Layout) -> Limit | None:
    base = template_of(layout).base
    return context_limit(layout, base.architecture, base.settings) if base else context_limit(layout)


@lru_cache(maxsize=4)
def _layers_by_tensor(layout: Layout) -> dict[str, list[Layer]]:
    """A tensor has one type. Each group is named after its first layer."""
    parts, names, groups = template_of(layout).parts, dict[str, str](), dict[str, list[Layer]]()
    for layer in layout.layers:
        tensors, own = [part.tensor for part in parts.get(layer.name, ())], layer.projection or layer.name
        name = next((names[tensor] for tensor in tensors if tensor in names), own)
        names |= dict.fromkeys(tensors, name)
        groups.setdefault(name, []).append(layer)
    return groups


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
