"""Where each tensor of a model goes in its GGUF file, for the families that we know.

Names come from the `gguf` package where it has them. Rows are moved, joined and split as llama.cpp's converter does.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.recognise import role_of
from workbench.targets.gguf import metadata
from workbench.targets.gguf.names import EMBEDDING, gguf_name, in_block, package_name
from workbench.targets.gguf.template import Entry, Generated, GgufLayout, Part, Vector, is_kept, stacked

# What the package cannot name, by the name within a block.
_IN_BLOCKS = {
    **{f"{name}.weight": f"nextn.{name}.weight" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"shared_head.{name}.weight": f"nextn.shared_head_{name}.weight" for name in ("head", "norm")},
    **dict.fromkeys(("self_attn.sinks", "self_attn.attention_sink_bias"), "attn_sinks.weight"),
    **{"self_attn.qkv_proj.weight": "attn_qkv.weight", "linear_attn.dt_bias": "ssm_dt.bias"},
    **{"pre_mlp_layernorm.weight": "ffn_norm.weight", "final_layernorm.weight": "layer_output_norm.weight"},
    **{"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"},
    **{"mlp.gate.e_score_correction_bias": "exp_probs_b.bias", "layer_scalar": "layer_output_scale.weight"},
}
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_SECOND_HALF = re.compile(r"\.in_proj_[za]$|\.up_proj$")  # Of the layers that share a tensor.


def tensor_names(layout: Layout) -> dict[str, str | None]:
    """Return GGUF's names, by the name of a layer, or of another tensor of the source."""
    layers = (layer.name for layer in layout.layers if layer.kind != "tower" and is_kept(layer.name, layout))
    others = (tensor.name for tensor in layout.others if is_kept(tensor.name, layout))
    return {name: _name(f"{name}.weight", layout) for name in layers} | {name: _name(name, layout) for name in others}


def _name(tensor: str, layout: Layout) -> str | None:
    family, (module, _, ending) = metadata.known_family(layout), tensor.rpartition(".")
    if layout.is_extra(full := layout.full_name(tensor)) and not family.keeps_predictor:
        return None
    # The package knows experts only by the names that the converter gives their stacks, and joins no layers.
    if _EXPERT.search(tensor) or role_of(module) == "shared_gate_up" or re.search(r"in_proj_(qkv|z|a|b)$", module):
        name = gguf_name(layout.full_name(module), layout.model_type, layout.blocks)
        return name and name.removesuffix("weight") + ending
    if found := in_block(full, layout):
        block, own = found
        if own in _IN_BLOCKS:
            return f"blk.{block}.{_IN_BLOCKS[own]}"
        tensor = f"{layout.prefix}.{block}.{own}" if block >= layout.blocks else tensor
    return package_name(tensor, layout, family.named_as or family.architecture)


def family_template(layout: Layout, tokens: int) -> GgufLayout:
    """The tensors alone. Rows of the embedding and the head past the last of the `tokens` are left out."""
    names = {own: name or "" for own, name in tensor_names(layout).items()}
    layers = [layer for layer in layout.layers if layer.name in names]
    in_order = sorted(layers, key=lambda layer: (layer.expert or 0, bool(_SECOND_HALF.search(layer.name))))
    tensors, parts = stacked(in_order, lambda layer: names[layer.name])
    columns, latent, generated = dict[str, Sequence[int]](), dict[str, tuple[str, str]](), dict[str, Generated]()
    for layer in layers:
        (part,) = parts[layer.name]
        if pieces := _pieces(layer, part.tensor, layout, tokens):
            del tensors[part.tensor]
            parts[layer.name] = pieces
            tensors |= {piece.tensor: Entry((len(piece.rows), layer.columns)) for piece in pieces}
        elif layer.role in ("expert_gate", "expert_up") and metadata.known_family(layout).weaves_experts:
            parts[layer.name] = _unwoven(layer, part)
        elif role_of(layer.name) == "kv_b":
            del tensors[part.tensor], parts[layer.name]
            latent[layer.name] = part.tensor.replace("_kv_b", "_k_b"), part.tensor.replace("_kv_b", "_v_b")
            generated |= zip(latent[layer.name], _latent_halves(layer, layout), strict=True)
        elif places := _moved_rows(layer.name, layer.rows, layout):
            parts[layer.name] = [part._replace(places=tuple(part.places[place] for place in places))]
        elif layer.name.endswith(".linear_attn.out_proj") and (places := _value_heads(layer.columns, layout)):
            columns[layer.name] = places
        elif ".indexer.proj." in part.tensor:
            tensors[part.tensor] = tensors[part.tensor]._replace(wide=True)
    vectors, biases = {}, {}
    for tensor in (tensor for tensor in layout.others if tensor.name in names):
        name = names[tensor.name]
        if expert := _EXPERT.search(tensor.name):
            biases[name, int(expert[1])] = tensor
        else:
            vectors[tensor.name] = _vector(tensor.name, tensor.shape[0], name, layout)
            tensors[name] = Entry(tensor.shape[::2] if "conv1d" in name else tensor.shape, "embed_tokens" not in name)
    generated |= {name: _stacked_biases(name, biases, layout) for name, expert in biases if expert == 0}
    for name, values in metadata.rope_tensors(layout).items():
        generated[name] = Generated("F32", values.shape, "", partial(_constant, torch.from_numpy(values)))
    tensors |= {name: Entry(own.shape, own.dtype == "F32") for name, own in generated.items()}
    return GgufLayout(
        dict(sorted(tensors.items(), key=_reading_order)),
        {layer.name: parts[layer.name] for layer in layers if layer.name in parts},
        vectors=vectors,
        generated=generated,
        columns=columns,
        latent=latent,
    )


def _pieces(layer: Layer, name: str, layout: Layout, tokens: int) -> list[Part]:
    """Return the parts of a layer that is cut short, or that is split over two tensors."""
    if layer.kind in ("embedding", "head") and tokens < layer.rows:
        rows: dict[str, Sequence[int]] = {name: range(tokens)}
    elif layer.role == "shared_gate_up":
        rows = {name: range(layer.rows // 2), name.replace("_gate_", "_up_"): range(layer.rows // 2, layer.rows)}
    elif layer.role == "in_proj_qkvz":
        return _ungrouped(layer, name.rsplit(".", 2)[0], layout)
    else:
        return []
    return [Part(tensor, own, range(len(own))) for tensor, own in rows.items()]


def _ungrouped(layer: Layer, block: str, layout: Layout) -> list[Part]:
    """Qwen3-Next has q, k, v and z of one key head after another, and llama.cpp all of each together."""
    heads, key = layout.count("linear_num_key_heads"), layout.count("linear_key_head_dim")
    value = layer.rows // heads // 2 - key
    pieces = torch.arange(layer.rows, device="cpu").view(heads, -1).split([key, key, value, value], 1)
    q, k, v, z = (piece.flatten() for piece in pieces)
    rows, places = torch.cat([q, k, v]).sort()
    return [
        Part(f"{block}.attn_qkv.weight", tuple(rows.tolist()), tuple(places.tolist())),
        Part(f"{block}.attn_gate.weight", tuple(z.tolist()), range(len(z))),
    ]


def _gate_and_up(name: str) -> list[str]:
    return [re.sub("_(gate|up)_exps", f"_{projection}_exps", name) for projection in ("gate", "up")]


def _unwoven(layer: Layer, part: Part) -> list[Part]:
    """Our gate and up of such an expert are the two halves of its stack, so each has rows of both."""
    places = part.places[len(part.places) // 2 :] if layer.role == "expert_up" else part.places[: len(part.places) // 2]
    return [Part(name, range(turn, layer.rows, 2), places) for turn, name in enumerate(_gate_and_up(part.tensor))]


def _stacked_biases(name: str, biases: Mapping[tuple[str, int], TensorInfo], layout: Layout) -> Generated:
    """`biases` are by GGUF's name and by expert."""
    is_woven = "_down_" not in name and metadata.known_family(layout).weaves_experts
    woven, experts = _gate_and_up(name) if is_woven else [name], sum(own == name for own, _ in biases)

    def make(reader: Reader) -> Tensor:
        stack = torch.stack([reader.plain(biases[own, expert].name) for expert in range(experts) for own in woven])
        return stack.view(experts, -1)[:, woven.index(name) :: len(woven)]

    return Generated("F32", (experts, *biases[name, 0].shape), biases[name, 0].name, make)


def _latent_halves(layer: Layer, layout: Layout) -> tuple[Generated, Generated]:
    """Of kv_b_proj, llama.cpp takes each head's rows for keys transposed, and those for values apart."""
    heads, key = layout.count("num_attention_heads"), layout.count("qk_nope_head_dim")

    def half(reader: Reader, of_keys: bool) -> Tensor:
        by_head = reader.weight(layer).view(heads, -1, layer.columns)
        return by_head[:, :key].mT if of_keys else by_head[:, key:]

    shapes = {True: (heads, layer.columns, key), False: (heads, layer.rows // heads - key, layer.columns)}
    keys, values = (Generated(layout.dtype, shapes[x], layer.tensor, partial(half, of_keys=x)) for x in shapes)
    return keys, values


def _constant(values: Tensor, reader: Reader) -> Tensor:
    return values


def _vector(source: str, rows: int, name: str, layout: Layout) -> Vector:
    family, full = metadata.known_family(layout), layout.full_name(source)
    shift = float(family.centred_norms and name.endswith("norm.weight") and ".ssm_" not in name)
    factor = metadata.query_factor(layout) if family.architecture == "gemma3" and ".attn_q_norm." in name else 1.0
    places = _moved_rows(full.removesuffix(".bias").removesuffix(".weight"), rows, layout)
    return Vector(name, places, shift, factor, source.endswith(".A_log"))


def _moved_rows(module: str, rows: int, layout: Layout) -> tuple[int, ...] | None:
    """Return the place of each row of a layer, a bias or a vector, if they move."""
    parent, _, leaf = module.rpartition(".")
    if leaf in ("q_proj", "k_proj") and metadata.known_family(layout).interleaves:
        query = layout.by_name[f"{parent}.q_proj"]
        return interleaved(rows, rows * layout.setting("num_attention_heads") // query.rows)
    if not parent.endswith(".linear_attn") or leaf in ("norm", "out_proj"):
        return None
    keys = 2 * layout.count("linear_num_key_heads") * layout.count("linear_key_head_dim")
    first = keys if leaf in ("in_proj_qkv", "conv1d") else 0
    places = _value_heads(rows - first, layout)
    return places and (*range(first), *(first + place for place in places))


def _value_heads(count: int, layout: Layout) -> tuple[int, ...] | None:
    """Qwen3.5 keeps the value heads of a key head together. In llama.cpp they take turns with those of the others."""
    keys, values = layout.count("linear_num_key_heads"), layout.count("linear_num_value_heads")
    if not metadata.known_family(layout).architecture.startswith("qwen35") or keys == values:
        return None
    return tuple(torch.arange(count, device="cpu").view(values // keys, keys, -1).transpose(0, 1).flatten().tolist())


@lru_cache(maxsize=256)
def interleaved(rows: int, heads: int) -> tuple[int, ...]:
    """The places of q's or k's rows where llama.cpp rotates neighbours, and transformers a head's two halves."""
    size = rows // heads
    return tuple(row - row % size + 2 * (row % (size // 2)) + row % size // (size // 2) for row in range(rows))


def _reading_order(item: tuple[str, Entry]) -> tuple[int, str]:
    name = item[0]
    return (int(name.split(".")[1]) if name.startswith("blk.") else -1 - (name == EMBEDDING)), name
