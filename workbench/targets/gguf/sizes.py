"""Sizes by name: the bytes of llama.cpp's stock mixes, such as Q4_K_M, worked out from shapes.

The mixes are those that llama-quantize makes with an imatrix. Q4_0 and Q5_0 are smaller without one, and count so.
The exceptions that it makes for single architectures, such as Falcon, are not followed.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from workbench.checkpoint.layout import Layout
from workbench.errors import WorkbenchError
from workbench.targets.gguf.names import ALIGNMENT, EMBEDDING, HEAD, block_size, row_bytes
from workbench.targets.gguf.template import GgufLayout, template_of

Choice = str | Callable[[int, int], str | None]  # A type, or one by a tensor's place among a count of its kind.


def _first(share: int, kind: str, rest: str | None = None) -> Choice:
    """Widen the first of `share` equal parts."""
    return lambda place, count: kind if place < count // share else rest


def _spread(kind: str) -> Choice:
    """Widen the first and the last eighth, and every third between them."""
    return lambda at, count: kind if not count // 8 <= at < 7 * count // 8 or (at - count // 8) % 3 == 2 else None


def _middle(kind: str) -> Choice:
    return lambda place, count: kind if count // 8 <= place < 7 * count // 8 else None


class _Mix(NamedTuple):
    """The usual type, and the exceptions by kind of tensor."""

    usual: str
    exceptions: Mapping[str, Choice] = {}
    grouped: str | None = None  # For values, if four or more heads of queries share each.
    eight_experts: Mapping[str, Choice] = {"k": "q8_0", "v": "q8_0", "o": "q5_k"}  # Mixtral's further exceptions.


def _two_bits(usual: str, wider: str, **exceptions: Choice) -> _Mix:
    own = {"head": "q5_k", "embedding": wider, "v": wider, "down": _first(8, wider)}
    return _Mix(usual, own | exceptions, "q4_k", {"k": "q4_k", "o": "q5_k"})


_KEYS_AND_VALUES = {"k": "q8_0", "v": "q8_0"}
_MIXES = {
    "Q8_0": _Mix("q8_0", {"head": "q8_0"}, None, {}),
    "Q6_K": _Mix("q6_k", {}, None, _KEYS_AND_VALUES),
    "Q5_K_M": _Mix("q5_k", {"v": _spread("q6_k"), "down": _spread("q6_k")}, None, _KEYS_AND_VALUES),
    "Q5_K_S": _Mix("q5_k", {}, None, _KEYS_AND_VALUES),
    "Q4_K_M": _Mix("q4_k", {"v": _spread("q6_k"), "down": _spread("q6_k")}),
    "Q4_K_S": _Mix("q4_k", {"v": lambda place, _: "q5_k" if place < 4 else None, "down": _first(8, "q5_k")}),
    "IQ4_XS": _Mix("iq4_xs", {}, "q5_k"),
    "Q3_K_L": _Mix("q3_k", dict.fromkeys(("v", "o", "down"), "q5_k"), None, _KEYS_AND_VALUES | {"o": "q3_k"}),
    "Q3_K_M": _Mix(
        "q3_k", {"v": lambda place, _: "q5_k" if place < 2 else "q4_k", "o": "q4_k", "down": _first(16, "q5_k", "q4_k")}
    ),
    "Q3_K_S": _Mix("q3_k"),
    "IQ3_M": _Mix(
        "iq3_s",
        {"v": "q4_k", "o": "q4_k", "down": _first(8, "q4_k")},
        None,
        _KEYS_AND_VALUES | {"o": "q5_k", "down": _spread("q4_k")},
    ),
    "IQ3_S": _Mix("iq3_s", {}, "q4_k"),
    "IQ3_XS": _Mix(
        "iq3_s", {"q": "iq3_xxs", "k": "iq3_xxs", "gate": _middle("iq3_xxs"), "up": _middle("iq3_xxs")}, "q4_k"
    ),
    "IQ3_XXS": _Mix(
        "iq3_xxs", {"head": "q5_k", "embedding": "iq3_s", "q": "iq2_s", "k": "iq2_s", "o": "iq3_s"}, "q4_k"
    ),
    "Q2_K": _Mix("q2_k", dict.fromkeys(("v", "o", "down"), "q3_k"), "q4_k"),
    "Q2_K_S": _Mix("q2_k", {"down": _first(8, "q4_k")}, "q4_k", _KEYS_AND_VALUES),
    "IQ2_M": _two_bits("iq2_s", "iq3_s", o="iq3_s"),
    "IQ2_S": _two_bits("iq2_xs", "iq3_s", o="iq3_s"),
    "IQ2_XS": _two_bits("iq2_xs", "q2_k"),
    "IQ2_XXS": _two_bits("iq2_xxs", "q2_k"),
}
# People choose these for their type and not for their size, so a file is called so only if that was asked for.
_OF_ONE_TYPE = {
    **{name: _Mix(name.lower(), {}, None, _KEYS_AND_VALUES) for name in ("Q5_1", "Q5_0", "Q4_1", "Q4_0")},
    "IQ4_NL": _Mix("iq4_nl", {}, "q5_k"),
}
NAMES = (*_MIXES, *_OF_ONE_TYPE)
LADDER = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_XXS", "IQ2_M")
PLAIN = "Q8_0"  # As a budget, it means this type in every tensor.

_KINDS = {
    "v": r"attn_(qkv|qkv_gate|kv_b|v)\.weight",
    **{"k": r"attn_k\.weight", "q": r"attn_q\.weight", "o": r"attn_output\.weight"},
    **{"up": "ffn_up", "gate": "ffn_gate", "down": "ffn_down"},
}
# Matrices that the converter writes in 16 bits, and that llama-quantize leaves so.
_LEFT_ALONE = re.compile(r"altup|laurel|per_layer_model_proj|indexer\.[qk]_proj|(?<!weight)$")
# For a width that is no multiple of 256. The codebook types become iq4_nl.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_SMALLEST_SHARE = 0.9  # Of a name's size. A file that is smaller does not keep the name that it was asked by.
_LARGEST_SHARE = 1.4  # Of Q8_0's size. A file that is larger is nearer to 16 bits.


def size_named(budget: object) -> str | None:
    """Return llama.cpp's spelling of a budget that is a name, and None for one that is a number."""
    if not (isinstance(budget, str) and budget.strip()[:1].isalpha()):
        return None
    if (name := budget.strip().upper()) in NAMES:
        return name
    raise WorkbenchError(
        f"Cannot read the budget {budget!r}. Write it like 128MB, 14.5GiB, 30% or 5.3bpw, or give one of llama.cpp's "
        f"names: {', '.join(NAMES)}. `run` and `inspect` also take ladder, and TARGET:BUDGET."
    )


@lru_cache(maxsize=64)
def stock_bytes(layout: Layout, name: str) -> int:
    """Return the size of llama-quantize's file, less the keys that only describe it, which depend on who made it."""
    template, sizes = template_of(layout), []
    for tensor, kind in stock_types(layout, name).items():
        *rows, width = template.tensors[tensor].shape
        sizes.append(math.prod(rows) * row_bytes(kind, width))
    return _header_bytes(template) + sum(size + -size % ALIGNMENT for size in sizes)


def stock_types(layout: Layout, name: str) -> dict[str, str]:
    """Return the type that llama-quantize gives each tensor."""
    template, mix = template_of(layout), (_MIXES | _OF_ONE_TYPE)[name]
    kinds = {tensor: _kind_of(tensor, HEAD not in template.tensors) for tensor in sorted(template.tensors, key=_order)}
    experts = max((entry.shape[0] for tensor, entry in template.tensors.items() if "_exps." in tensor), default=0)
    heads = layout.count("num_attention_heads")
    is_latent, is_iq2 = any(".attn_k_b." in tensor for tensor in kinds), name.startswith("IQ2")
    group = heads // (1 if is_latent else layout.count("num_key_value_heads") or heads or 1)
    has_many = group >= 4 or (experts >= 4 and is_iq2)
    exceptions = {"head": "q6_k", **mix.exceptions, **({"v": mix.grouped} if mix.grouped and has_many else {})}
    exceptions |= mix.eight_experts if experts == 8 else {}
    blocks, values = 1 + max(map(_order, kinds))[0], Counter(kinds.values())["v"]
    is_70b = blocks == 80 and (layout.decoder_type == "qwen2" or (layout.decoder_type == "llama" and group > 1))
    types, seen = {}, Counter[str]()
    for tensor, kind in kinds.items():
        entry = template.tensors[tensor]
        if entry.wide or entry.mxfp4 or sum(size > 1 for size in entry.shape) < 2 or _LEFT_ALONE.search(tensor):
            types[tensor] = "f32" if entry.wide else "mxfp4" if entry.mxfp4 else "f16"
            continue
        # A mixture's MLPs go by their blocks, and all else by how many tensors of its kind came before.
        by_block = experts and kind != "v" and not is_iq2
        place, choice = _order(tensor)[0] if by_block else seen[kind], exceptions.get(kind, mix.usual)
        chosen = (choice if isinstance(choice, str) else choice(place, values if kind == "v" else blocks)) or mix.usual
        if kind == "v" and is_70b and chosen in ("q3_k", "q4_k") and not is_iq2:
            chosen = "q5_k"
        if kind == "head" and entry.shape[-1] % block_size(mix.usual)[0]:
            chosen = "q8_0"
        fitting = (chosen, _FALLBACKS.get(chosen, "iq4_nl"), "f16")
        types[tensor] = next(own for own in fitting if entry.shape[-1] % block_size(own)[0] == 0)
        seen[kind] += 1
    return types


def size_class(layout: Layout, size: int, budget: object) -> str | None:
    """Return the name for a file of this size: that of its budget while it holds, or else the nearest.

    None for a file that is far larger than any stock mix.
    """
    if (asked := str(budget).strip().upper()) in NAMES and _SMALLEST_SHARE <= size / stock_bytes(layout, asked) <= 1:
        return asked
    is_near = size < _LARGEST_SHARE * stock_bytes(layout, PLAIN)
    return min(_MIXES, key=lambda name: abs(stock_bytes(layout, name) - size)) if is_near else None


def _kind_of(tensor: str, tied: bool) -> str:
    if tensor in (HEAD, EMBEDDING, f"per_layer_{EMBEDDING}"):
        return "head" if tied or tensor == HEAD else "embedding"
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, tensor)), "other")


def _order(tensor: str) -> tuple[int, str]:
    block = re.match(r"blk\.(\d+)\.", tensor)
    return int(block[1]) if block else -1, tensor


def _header_bytes(template: GgufLayout) -> int:
    if template.fields is None:
        return template.estimated_header_bytes
    from workbench.targets.gguf.files import GgufTensor, header_bytes

    fields = {key: field for key, field in template.fields.items() if not key.startswith("general.")}
    return len(header_bytes(fields, [GgufTensor(name, "f32", entry.shape) for name, entry in template.tensors.items()]))
