"""From tensor names and shapes to layers, roles and fused groups."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.checkpoint import families
from workbench.checkpoint.config import is_count, is_plain, stated_settings, text_setting, text_settings
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.layout import Kind, Layer, Layout, full_name, prefix_changes, with_prefix
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.checkpoint.loader import Loader


MAX_EXPERTS = 10_000  # In one stacked tensor.
_BLOCK = re.compile(rf"((?:.*?\.)?(?:{'|'.join(families.BLOCK_LISTS)}))\.(\d{{1,6}})\.")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.")
_NOT_LINEAR = re.compile("|".join(families.NOT_LINEAR_WORDS))
_FLOATS = ("BF16", "F16", "F32")


def is_tower(name: str) -> bool:
    return any(map(_is_tower_part, name.split(".")))


@lru_cache(maxsize=4096)
def _is_tower_part(part: str) -> bool:
    return any(word in part for word in families.TOWER_WORDS)


def fused_modules(names: Collection[str]) -> dict[str, str]:
    """Map each name that vLLM fuses with others of `names` to the fused module."""
    found = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        if expert := _EXPERT.match(name):
            found[name] = expert[1]
            continue
        is_delta = f"{parent}.{families.FUSED_DELTA[1][0]}" in names
        for module, members in [families.FUSED_DELTA] if is_delta else families.FUSED:
            if leaf in members and sum(f"{parent}.{member}" in names for member in members) > 1:
                found[name] = f"{parent}.{module}"
                break
    return found


def role_of(name: str) -> str:
    parts = name.split(".")
    role = families.ROLES.get(".".join(parts[-2:])) or families.ROLES.get(parts[-1], parts[-1])
    if _EXPERT.match(name):
        return f"expert_{role}"
    return f"shared_{role}" if families.SHARED_EXPERTS.intersection(parts) else role


def kind_of(name: str, in_block: bool) -> Kind | None:
    """What a module with a two-dimensional weight is; None for one that is never quantized."""
    parts = name.split(".")
    leaf, tower = parts[-1], is_tower(name)
    if not (in_block or tower or "mtp" in parts or _BLOCK.match(name)):
        if leaf in families.HEADS:
            return "head"
        if leaf in families.EMBEDDINGS:
            return "embedding"
    if _NOT_LINEAR.search(leaf):
        return None
    if tower:
        return "tower"
    if leaf in families.ROUTERS or ".".join(parts[-2:]) in families.ROUTERS:
        return "router"
    if not in_block:
        return "extra"
    return "expert" if _EXPERT.match(name) else "linear"


class _Decoder(NamedTuple):
    config: Mapping[str, Any]
    loader: Loader | None
    prefix: str
    prefix_changes: dict[str, str]
    depth: int | None


def build_layout(
    name: str, config: Mapping[str, Any], source: Iterable[TensorInfo], loader: Loader | None = None
) -> Layout:
    """Find the layers.

    With a `loader`, the model that transformers builds says what each tensor is. Without, the names do.
    """
    tensors = list(source)
    _require_floats(name, tensors)
    family = families.family_of(config.get("model_type"))
    in_blocks = [t for t in tensors if loader and _BLOCK.match(t.name) and loader.is_of_decoder(t.name)]
    prefix, stored_dtype = _decoder(name, config, in_blocks or tensors)
    dtype = family.half if stored_dtype == "F32" else stored_dtype
    changes = _prefix_changes(config, tensors, prefix, loader) if loader else {}
    prefix, depth = with_prefix(prefix, changes), text_setting(config, "num_hidden_layers")
    if loader and (blocks := loader.modules.get(_in_memory(config, tensors, prefix, changes, loader))):
        depth = len(blocks)
    decoder = _Decoder(config, loader, prefix, changes, depth if isinstance(depth, int) else None)

    layers: list[Layer] = []
    others: list[TensorInfo] = []
    dropped: dict[str, str] = {}
    for tensor in tensors:
        found = list(_layers_in(tensor, decoder))
        layers += found
        if _rebuilt(tensor):
            dropped[tensor.name] = "a buffer that loaders rebuild"
        elif not found:
            halved = tensor.dtype == stored_dtype and not is_tower(tensor.name)
            others.append(TensorInfo(tensor.name, dtype if halved else tensor.dtype, tensor.shape))

    heads = [layer for layer in layers if layer.kind == "head"]
    stated = config.get("tie_word_embeddings", stated_settings(config).get("tie_word_embeddings"))
    tied = (family.tied or not heads) if stated is None else bool(stated)
    if loader:
        tied = loader.ties_head
    tied = tied and any(layer.is_input_embedding for layer in layers)
    if tied:
        dropped |= {head.tensor: "tied to the embedding" for head in heads}
        layers = [layer for layer in layers if layer.kind != "head"]

    if not any(layer.in_decoder for layer in layers):
        raise WorkbenchError(f"The blocks of {name} hold no Linear that could be quantized. Give another model.")
    fused = fused_modules({layer.name for layer in layers})
    layers = sorted((layer._replace(fused=fused.get(layer.name)) for layer in layers), key=_reading_order)
    _require_whole_experts(name, layers)
    others.sort(key=lambda tensor: tensor.name)
    in_towers = {layer.tensor for layer in layers if layer.kind == "tower"}
    tower_dtype = next((tensor.dtype for tensor in tensors if tensor.name in in_towers), dtype)
    return Layout(name, config, dtype, tower_dtype, prefix, tied, tuple(layers), tuple(others), dropped)


def _in_memory(
    config: Mapping[str, Any], tensors: list[TensorInfo], prefix: str, changes: Mapping[str, str], loader: Loader
) -> str:
    """The loader's name for the list of blocks at `prefix`."""
    inside = (t.name for t in tensors if with_prefix(full_name(config, t.name), changes).startswith(f"{prefix}."))
    parameters = (loader.landing(name).parameter for name in inside)
    return next((found[1] for name in parameters if name in loader.shapes and (found := _BLOCK.match(name))), prefix)


def _prefix_changes(
    config: Mapping[str, Any], tensors: list[TensorInfo], prefix: str, loader: Loader
) -> dict[str, str]:
    """vLLM and MLX need the class's own prefix. A file with a whole naming of its own is left as it was published."""
    changes = prefix_changes(prefix, _in_memory(config, tensors, prefix, {}, loader), (t.name for t in tensors))
    outside = (t.name for t in tensors if changes and not _BLOCK.match(t.name))
    landings = ((name, loader.landing(name).parameter) for name in outside)
    return changes if all(with_prefix(name, changes) == to for name, to in landings if to in loader.shapes) else {}


def stack_of(tensor: TensorInfo, config: Mapping[str, Any], loader: Loader | None) -> families.Stack | None:
    """How a tensor holds a block's experts, if it does."""
    if len(tensor.shape) != 3:
        return None
    if loader and loader.landing(tensor.name).parameter in loader.shapes:
        found = loader.stack(tensor)
        # Decoded from MXFP4, stacks are [experts, rows, columns] in every family.
        return found._replace(transposed=False) if found and is_mxfp4(config) else found
    projections = families.STACKS.get(".".join(tensor.name.split(".")[-2:]))
    if projections and not families.family_of(config.get("model_type")).plain_stacks and not is_mxfp4(config):
        raise WorkbenchError(
            f"transformers cannot build this {config.get('model_type')} model, so the layout of its stacked experts "
            f"({tensor.name}) is not known. Check config.json."
        )
    return families.Stack(projections) if projections else None


def is_mxfp4(config: Mapping[str, Any]) -> bool:
    section = config.get("quantization_config")
    return isinstance(section, dict) and section.get("quant_method") == "mxfp4"


def _rebuilt(tensor: TensorInfo) -> bool:
    """A one-dimensional `attn.bias` is a real bias; the causal mask of that name has four dimensions."""
    real_bias = tensor.name.endswith(".bias") and len(tensor.shape) == 1
    return tensor.name.endswith(families.REBUILT_BUFFERS) and not real_bias


def _reading_order(layer: Layer) -> tuple[Any, ...]:
    stage = {"embedding": 0, "head": 2, "extra": 3, "tower": 4}.get(layer.kind, 1)
    role = layer.role.removeprefix("expert_").removeprefix("shared_")
    rank = families.ROLE_ORDER.index(role) if role in families.ROLE_ORDER else len(families.ROLE_ORDER)
    return stage, layer.block or 0, layer.kind == "expert", layer.expert or 0, rank, layer.name


def _require_floats(name: str, tensors: list[TensorInfo]) -> None:
    for tensor in tensors:
        narrow = tensor.name.endswith(".weight") and len(tensor.shape) > 1 and tensor.dtype not in _FLOATS
        if narrow or tensor.name.endswith(families.PACKED_SUFFIXES):
            raise WorkbenchError(
                f"{name} is already packed to integers ({tensor.name} is {tensor.dtype}). "
                "Start from the 16-bit or FP8 model that it was made from."
            )


def _require_whole_experts(name: str, layers: list[Layer]) -> None:
    """Every expert of a block has the same projections."""
    experts = [layer for layer in layers if layer.kind == "expert"]
    counts = Counter(container for container, _ in {(layer.container, layer.expert) for layer in experts})
    projections = Counter((layer.container, layer.role) for layer in experts)
    for (container, role), count in projections.items():
        if count < counts[container]:
            raise WorkbenchError(f"{name}: some of {container} lack their {role} tensor. Download the model again.")


def _decoder(name: str, config: Mapping[str, Any], tensors: list[TensorInfo]) -> tuple[str, str]:
    """The name prefix and dtype of the text decoder's blocks: the largest list that is no tower."""
    sizes: Counter[tuple[str, str]] = Counter()
    for tensor in tensors:
        block = _BLOCK.match(full_name(config, tensor.name))
        if block and len(tensor.shape) > 1 and tensor.dtype in _FLOATS and not is_tower(block[1]):
            sizes[block[1], tensor.dtype] += 0 if "mtp" in block[1].split(".") else tensor.nbytes
    if not sizes:
        raise WorkbenchError(f"{name} has no decoder blocks (names like layers.0.*). Give a language model.")
    return sizes.most_common(1)[0][0]


def _layers_in(tensor: TensorInfo, decoder: _Decoder) -> Iterator[Layer]:
    config, loader, prefix, changes, depth = decoder
    name, shape = with_prefix(full_name(config, tensor.name), changes), tensor.shape
    listed = _BLOCK.match(name)
    # DeepSeek keeps its multi-token predictor as one block past the last.
    in_block = bool(listed and listed[1] == prefix and (depth is None or int(listed[2]) < depth))
    block = int(listed[2]) if listed and in_block else None

    if len(shape) == 2 and name.endswith(".weight") and all(shape):
        module = name.removesuffix(".weight")
        kind, transposed = kind_of(module, in_block), families.family_of(config.get("model_type")).conv1d and in_block
        if loader and loader.landing(tensor.name).parameter in loader.shapes:
            kind = loader.kind_of(tensor.name, kind, "tower" if is_tower(name) else "linear" if in_block else "extra")
            transposed = type(loader.module_of(tensor.name)).__name__ == "Conv1D"
        if kind:
            rows, columns = shape[::-1] if transposed else shape
            role = role_of(module) if kind in ("linear", "expert") else kind
            if kind == "embedding" and loader and loader.is_further_table(tensor.name):
                role = "token_table"
            expert = int(found[2]) if (found := _EXPERT.match(module)) else None
            yield Layer(module, kind, role, rows, columns, tensor.name, block, None, expert, None, transposed)
    elif stack := stack_of(tensor, config, loader):
        all_rows, columns = shape[:0:-1] if stack.transposed else shape[1:]
        if not all(shape) or all_rows % len(stack.projections) or shape[0] > MAX_EXPERTS:
            raise WorkbenchError(f"The stacked experts {name} have the impossible shape {list(shape)}. Check the file.")
        rows, parent = all_rows // len(stack.projections), name.rsplit(".", 2)[0].removesuffix(".experts")
        for number in range(shape[0]):
            for position, projection in enumerate(stack.projections):
                module = f"{parent}.experts.{number}.{projection}"
                kind, role = ("expert", role_of(module)) if in_block else ("extra", "extra")
                yield Layer(module, kind, role, rows, columns, tensor.name, block, None, number, position * rows)


# A layout from config.json alone, for published maps that come without their weights.

_NUMBERS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_OPTIONAL = ("num_key_value_heads", "head_dim")
_MOST_BLOCKS = 1000


def shapes_in(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The part of a config that `layout_from` needs; None if its decoder is not one of the plain dense ones."""
    if not is_plain(config):
        return None
    stated, settings, nested = stated_settings(config), text_settings(config), "text_config" in config
    # A file that states no size at all is a fragment, and not a model of the default size.
    if not any(key in stated for key in _NUMBERS) or not (nested or stated == config):
        return None
    text = {key: settings.get(key) for key in (*_NUMBERS, *(key for key in _OPTIONAL if key in stated))}
    if not all(map(is_count, text.values())) or settings["num_hidden_layers"] > _MOST_BLOCKS:
        return None
    decoder, tied = settings["model_type"], config.get("tie_word_embeddings", settings.get("tie_word_embeddings"))
    outer = {"model_type": str(config.get("model_type")), "tie_word_embeddings": bool(tied)}
    if not nested:
        return outer | text
    return outer | {"text_config": {"model_type": decoder} | text, "vision_config": {}}


@lru_cache(maxsize=4)
def shapes_of(layout: Layout) -> dict[str, Any] | None:
    """`shapes_in` its config, if those really give this model's layers."""
    rebuilt = layout_from(layout.config)
    if rebuilt is None or (rebuilt.architecture, rebuilt.tied) != (layout.architecture, layout.tied):
        return None
    return shapes_in(layout.config)


def layout_from(config: Mapping[str, Any]) -> Layout | None:
    """The text decoder alone, without biases: a config does not give the shapes of towers."""
    if (shapes := shapes_in(config)) is None:
        return None
    blocks, hidden, inner, heads, vocabulary = (text_setting(shapes, key) for key in _NUMBERS)
    if not (head := text_setting(shapes, "head_dim")):
        return None
    shared = head * text_setting(shapes, "num_key_value_heads")
    block: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj": (heads * head, hidden),
        "self_attn.k_proj": (shared, hidden),
        "self_attn.v_proj": (shared, hidden),
        "self_attn.o_proj": (hidden, heads * head),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    if text_setting(shapes, "model_type") == "qwen3":
        block |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    root = "model.language_model" if "text_config" in shapes else "model"
    modules = {f"{root}.layers.{number}.{name}": shape for number in range(blocks) for name, shape in block.items()}
    modules |= {f"{root}.embed_tokens": (vocabulary, hidden), f"{root}.norm": (hidden,)}
    modules["lm_head"] = (vocabulary, hidden)
    tensors = (TensorInfo(f"{module}.weight", "BF16", shape) for module, shape in modules.items())
    return replace(build_layout(f"a {shapes['model_type']} model", shapes, tensors), from_shapes=True)
