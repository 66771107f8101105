"""What one model's GGUF file holds whatever the recipe: its metadata, its tensors, and where each layer's rows go.

built.py makes a template for the families that we know, and matching.py finds the one of a given file or of a
converter's output. Until either has seen the model, sizes come from an estimate.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.recognise import MAX_EXPERTS, build_layout, is_tower
from workbench.errors import Wording, WorkbenchError
from workbench.targets.gguf.names import EMBEDDING, HEAD, block_of, gguf_name

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.checkpoint.reader import Reader
    from workbench.checkpoint.source import WeightSource
    from workbench.targets.gguf.files import Field, GgufFiles


# The converter keeps the multi-token predictor of other models, as further blocks.
_WITHOUT_PREDICTOR = ("deepseek_v3", "kimi_k2", "ernie4_5_moe")
# The header's share, which a layout cannot give exactly. A token has its text, its type and about one merge.
_TENSOR_BYTES, _TOKEN_BYTES, _SETTINGS_BYTES = 64, 40, 4096


GET_CONVERTER = Wording(
    "Get the converter with `git clone https://github.com/ggml-org/llama.cpp`, and add {llama_cpp:llama.cpp}."
)


class NeedsConverter(WorkbenchError):
    """We cannot describe this model to llama.cpp, but its converter may."""

    def __init__(self, layout: Layout, cause: str) -> None:
        super().__init__(f"A GGUF file of {layout.name} needs llama.cpp's converter, because {cause}. " + GET_CONVERTER)


class Entry(NamedTuple):
    shape: tuple[int, ...]
    wide: bool = False  # llama.cpp takes it in float32 only.
    mxfp4: bool = False  # The source holds it so, and it is kept as it is.


class Part(NamedTuple):
    """Rows of a layer in one tensor. Rounding commutes with moving rows, so they are moved once they are packed."""

    tensor: str
    rows: Sequence[int]  # Ascending.
    places: Sequence[int]  # Of each among the tensor's rows, counted over all axes but the last.


class Vector(NamedTuple):
    """This says where a source tensor of no layer goes."""

    tensor: str
    places: Sequence[int] | None = None
    shift: float = 0.0  # The file holds (values + shift) * factor.
    factor: float = 1.0
    is_log: bool = False  # The file holds -exp(values).

    def stored(self, values: Tensor) -> Tensor:
        """Return the source's values as the file holds them."""
        values = -values.exp() if self.is_log else (values + self.shift) * self.factor if self.shift else values
        return values if self.places is None else values[sorted(range(len(values)), key=self.places.__getitem__)]

    def restored(self, stored: Tensor) -> Tensor:
        """Return the source's values from those of the file."""
        values = stored if self.places is None else stored[list(self.places)]
        return (-values).log() if self.is_log else values / self.factor - self.shift


class Generated(NamedTuple):
    """A tensor that is computed whole, from the config or from one tensor of the source."""

    dtype: str
    shape: tuple[int, ...]
    source: str  # Empty if it reads none.
    make: Callable[[Reader], Tensor]


class Mmproj(NamedTuple):
    """The file of a model's towers."""

    fields: Mapping[str, Field]
    tensors: Mapping[str, Generated]


@dataclass(frozen=True, eq=False)
class GgufLayout:
    tensors: Mapping[str, Entry]  # In the file's order.
    parts: Mapping[str, Sequence[Part]]  # By layer. One that is absent is not written from our weights.
    fields: Mapping[str, Field] | None = None  # None: this is an estimate.
    vectors: Mapping[str, Vector] = field(default_factory=dict)
    generated: Mapping[str, Generated] = field(default_factory=dict)
    base: GgufFiles | None = None  # From which all that no part fills is copied.
    columns: Mapping[str, Sequence[int]] = field(default_factory=dict)  # By layer: each column's place, if they move.
    latent: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # A kv_b_proj's key and value tensors.
    mmproj: Mmproj | None = None
    no_mmproj: str | None = None  # For a model with towers that gets none, a note that says why.
    split_bytes: int | None = None  # A larger file is written in parts.
    size_class: str | None = None  # What its header calls the file, such as Q4_K_M.

    @cached_property
    def first_layers(self) -> dict[str, str]:
        """Map each tensor that layers fill to the first of them."""
        found: dict[str, str] = {}
        for layer, parts in self.parts.items():
            for part in parts:
                found.setdefault(part.tensor, layer)
        return found

    def keeps_mxfp4(self, layer: str) -> bool:
        return any(self.tensors[part.tensor].mxfp4 for part in self.parts.get(layer, ()))

    @property
    def estimated_header_bytes(self) -> int:
        embeddings = (entry.shape[0] for name, entry in self.tensors.items() if name.startswith("token_embd"))
        return _TENSOR_BYTES * len(self.tensors) + _TOKEN_BYTES * next(embeddings, 0) + _SETTINGS_BYTES


def template_of(layout: Layout) -> GgufLayout:
    return layout.template or _estimate(layout)


def stacked(layers: Iterable[Layer], name_of: Callable[[Layer], str]) -> tuple[dict[str, Entry], dict[str, list[Part]]]:
    """Tensors and parts for layers that keep their rows' order. Those that share a name follow each other."""
    members: dict[str, list[Layer]] = {}
    for layer in layers:
        members.setdefault(name_of(layer), []).append(layer)
    tensors, parts = {}, {}
    for name, own in members.items():
        start = 0
        for layer in own:
            parts[layer.name] = [Part(name, range(layer.rows), range(start, start + layer.rows))]
            start += layer.rows
        experts = len({layer.expert for layer in own} - {None})
        shape = (experts, start // experts, own[0].columns) if experts else (start, own[0].columns)
        tensors[name] = Entry(shape, own[0].kind == "router")
    return tensors, parts


def with_mxfp4(template: GgufLayout, layers: Iterable[Layer]) -> GgufLayout:
    """Mark the tensors of these layers as kept in MXFP4."""
    names = {part.tensor for layer in layers for part in template.parts.get(layer.name, ())}
    return replace(template, tensors={name: x._replace(mxfp4=name in names) for name, x in template.tensors.items()})


def experts_in_mxfp4(layout: Layout, source: WeightSource) -> list[Layer]:
    stored = {name for name, encoding in source.decoded.encodings.items() if encoding.kind == "mxfp4"}
    return [layer for layer in layout.layers if layer.expert is not None and layer.tensor in stored]


def is_kept(name: str, layout: Layout) -> bool:
    """Whether the converter writes a layer or a tensor. Towers go to a file of their own."""
    is_dropped = layout.decoder_type in _WITHOUT_PREDICTOR and layout.is_extra(layout.full_name(name))
    return not (is_tower(name) or is_dropped)


@lru_cache(maxsize=4)
def _estimate(layout: Layout) -> GgufLayout:
    taken: dict[str, tuple[object, ...]] = {}

    def name_of(layer: Layer) -> str:
        name, owner = (
            gguf_name(layer.name, layout.model_type, layout.blocks),
            (layer.fused or layer.name, layer.columns),
        )
        return name if name and taken.setdefault(name, owner) == owner else layer.projection or layer.name

    tensors, parts = stacked((x for x in layout.layers if x.kind != "tower" and is_kept(x.name, layout)), name_of)
    vectors = {tensor.name: Vector(tensor.name) for tensor in layout.others if is_kept(tensor.name, layout)}
    for tensor in (tensor for tensor in layout.others if tensor.name in vectors):
        tensors[tensor.name] = Entry(tensor.shape or (1,), len(tensor.shape) != 2 or "embed_tokens" not in tensor.name)
    section = layout.config.get("quantization_config")
    is_kept_so = isinstance(section, dict) and "mxfp4" in (section.get("quant_method"), section.get("store_dtype"))
    experts = (layer for layer in layout.layers if is_kept_so and layer.kind == "expert")
    return with_mxfp4(GgufLayout(tensors, parts, vectors=vectors), experts)


# A model's layers from its GGUF file alone, so that the file's types can be drawn without the model.

_KEY = "gguf_matrices"
_MOST_LAYERS = 1_000_000
_MODULES = {
    **{f"attn_{role}": f"self_attn.{role}_proj" for role in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{"attn_output": "self_attn.o_proj", "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa", "ffn_gate_inp": "mlp.gate"},
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


def shapes_of_file(files: GgufFiles) -> dict[str, Any]:
    """Return the shapes for a recipe's context.

    The names are GGUF's, so no other format's config can be made from them.
    """
    matrices = (tensor for tensor in files.listed.values() if len(tensor.shape) > 1 and tensor.type != "f32")
    return {_KEY: {tensor.name: "x".join(map(str, tensor.shape)) for tensor in matrices}}


def other_model(shapes: Mapping[str, Any], layout: Layout) -> WorkbenchError | None:
    """Return an error if `shapes` are those of a file with fewer blocks or other widths than this model."""
    if not isinstance(matrices := shapes.get(_KEY), dict) or not matrices:
        return None
    blocks, tensors = max((block_of(name, 10**6) or 0) + 1 for name in matrices), template_of(layout).tensors
    widths = ((str(size).rpartition("x")[2], tensors[name]) for name, size in matrices.items() if name in tensors)
    if blocks >= layout.blocks and all(width == str(entry.shape[-1]) for width, entry in widths):
        return None
    return WorkbenchError(f"The GGUF file has other layers than {layout.name}. Give a file of this model.")


def layout_of_file(shapes: Mapping[str, Any]) -> Layout | None:
    """Return the layout with Llama's names for modules. None unless `shapes` are from `shapes_of_file`."""
    if not isinstance(matrices := shapes.get(_KEY), dict):
        return None
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, size in matrices.items():
        if re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){1,2}", str(size)) and len(tensors) < _MOST_LAYERS:
            tensors |= {module: (name, own) for module, own in _modules(name, tuple(map(int, size.split("x"))))}
    infos = [TensorInfo(f"{module}.weight", "F16", shape) for module, (_, shape) in tensors.items()]
    layout = build_layout("a GGUF file", {"model_type": "gguf", "tie_word_embeddings": HEAD not in matrices}, infos)
    entries, parts = stacked(layout.layers, lambda layer: tensors[layer.name][0])
    template = GgufLayout({name: Entry(entry.shape) for name, entry in entries.items()}, parts)
    return replace(layout, from_shapes=True, template=template)


def _modules(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    block = re.fullmatch(r"blk\.(\d{1,4})\.(\w+)\.weight", name)
    if name in (EMBEDDING, HEAD) and len(shape) == 2:
        yield "model.embed_tokens" if name == EMBEDDING else "lm_head", shape
    elif block and len(shape) == 2:
        yield f"model.layers.{block[1]}.{_MODULES.get(block[2], block[2])}", shape
    elif block and (role := re.fullmatch(r"ffn_(\w+)_exps", block[2])) and shape[0] <= MAX_EXPERTS:
        yield from ((f"model.layers.{block[1]}.mlp.experts.{e}.{role[1]}_proj", shape[1:]) for e in range(shape[0]))
