"""A model's layers from its GGUF file alone, so that the file's types can be drawn without the model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import MAX_EXPERTS, build_layout
from workbench.errors import WorkbenchError
from workbench.targets.gguf.names import EMBEDDING, HEAD, block_of
from workbench.targets.gguf.template import Entry, Template, stacked, template_of

if TYPE_CHECKING:
    from workbench.targets.gguf.files import GgufFiles

_KEY = "gguf_matrices"
_MOST_LAYERS = 1_000_000
_MODULES = {
    **{f"attn_{role}": f"self_attn.{role}_proj" for role in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{"attn_output": "self_attn.o_proj", "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa", "ffn_gate_inp": "mlp.gate"},
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn_{role}_shexp": f"mlp.shared_expert.{role}_proj" for role in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


def shapes_of_file(files: "GgufFiles") -> dict[str, Any]:
    """For a recipe's context. The names are GGUF's, so no other format's config can be made from them."""
    matrices = (tensor for tensor in files.listed.values() if len(tensor.shape) > 1 and tensor.type != "f32")
    return {_KEY: {tensor.name: "x".join(map(str, tensor.shape)) for tensor in matrices}}


def other_model(shapes: Mapping[str, Any], layout: Layout) -> WorkbenchError | None:
    """If `shapes` are those of a file with fewer blocks or other widths than this model."""
    if not isinstance(matrices := shapes.get(_KEY), dict) or not matrices:
        return None
    blocks, tensors = max((block_of(name, 10**6) or 0) + 1 for name in matrices), template_of(layout).tensors
    widths = ((str(size).rpartition("x")[2], tensors[name]) for name, size in matrices.items() if name in tensors)
    if blocks >= layout.blocks and all(width == str(entry.shape[-1]) for width, entry in widths):
        return None
    return WorkbenchError(f"The GGUF file has other layers than {layout.name}. Give a file of this model.")


def layout_of_file(shapes: Mapping[str, Any]) -> Layout | None:
    """With Llama's names for modules. None unless `shapes` are from `shapes_of_file`."""
    if not isinstance(matrices := shapes.get(_KEY), dict):
        return None
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, size in matrices.items():
        if re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){1,2}", str(size)) and len(tensors) < _MOST_LAYERS:
            tensors |= {module: (name, own) for module, own in _modules(name, tuple(map(int, size.split("x"))))}
    infos = [TensorInfo(f"{module}.weight", "F16", shape) for module, (_, shape) in tensors.items()]
    layout = build_layout("a GGUF file", {"model_type": "gguf", "tie_word_embeddings": HEAD not in matrices}, infos)
    entries, parts = stacked(layout.layers, lambda layer: tensors[layer.name][0])
    template = Template({name: Entry(entry.shape) for name, entry in entries.items()}, parts)
    return replace(layout, from_shapes=True, template=template)


def _modules(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    block = re.fullmatch(r"blk\.(\d{1,4})\.(\w+)\.weight", name)
    if name in (EMBEDDING, HEAD) and len(shape) == 2:
        yield "model.embed_tokens" if name == EMBEDDING else "lm_head", shape
    elif block and len(shape) == 2:
        yield f"model.layers.{block[1]}.{_MODULES.get(block[2], block[2])}", shape
    elif block and (role := re.fullmatch(r"ffn_(\w+)_exps", block[2])) and shape[0] <= MAX_EXPERTS:
        yield from ((f"model.layers.{block[1]}.mlp.experts.{e}.{role[1]}_proj", shape[1:]) for e in range(shape[0]))
