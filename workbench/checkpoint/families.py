"""What model families call things. Names that differ only for one target are in that target's module."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from workbench.checkpoint.config import PLAIN_DECODERS

# Last part of a module name: its role.
ROLES = {
    **dict.fromkeys(("q_proj", "wq", "wq_du"), "q"),
    **dict.fromkeys(("k_proj", "wk", "wk_dv"), "k"),
    **dict.fromkeys(("v_proj", "wv", "wv_dv"), "v"),
    **dict.fromkeys(("qkv_proj", "c_attn", "query_key_value", "Wqkv", "W_pack"), "qkv"),
    **dict.fromkeys(("q_a_proj", "wq_a"), "q_a"),
    **dict.fromkeys(("q_b_proj", "wq_b"), "q_b"),
    **dict.fromkeys(("kv_a_proj_with_mqa", "wkv_a"), "kv_a"),
    **dict.fromkeys(("kv_b_proj", "wkv_b"), "kv_b"),
    **dict.fromkeys(("o_proj", "out_proj", "wo", "wo_ud", "dense", "attn.c_proj"), "o"),
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3", "c_fc", "fc1", "dense_h_to_4h"), "up"),
    **dict.fromkeys(("gate_up_proj", "input_linear"), "gate_up"),
    **dict.fromkeys(("down_proj", "w2", "w2_md", "mlp.c_proj", "fc2", "dense_4h_to_h", "output_linear"), "down"),
}
ROLE_ORDER = list(dict.fromkeys(ROLES.values()))

# vLLM's fused modules and their members. Add a row for a model that fuses more.
FUSED: list[tuple[str, tuple[str, ...]]] = [
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("w13", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("fused_wkv_wgate", ("wkv", "wgate")),
    ("wk_weights_proj", ("wk", "weights_proj")),
    ("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
]
# Kimi's linear attention, which its first member tells from any other block with q, k and v.
FUSED_DELTA = ("in_proj_qkvgfab", ("f_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "g_proj"))

# Mixtral's names for an expert's projections, and everyone else's.
NUMBERED_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

BLOCK_LISTS = ("layers", "h", "blocks", "block", "layer")
EMBEDDINGS = {"embed_tokens", "wte", "embed", "tok_embeddings", "word_embeddings", "embed_in", "embeddings"}
HEADS = {"lm_head", "unembed", "embed_out", "output", "output_layer", "head"}
ROUTERS = {"gate", "router", "shared_expert_gate", "router.layer", "router.proj", "gate.wg"}
SHARED_EXPERTS = {"shared_expert", "shared_experts", "shared_mlp"}
# Found inside any part of a name.
TOWER_WORDS = ("vision", "visual", "audio", "speech", "image", "connector", "projector", "multi_modal")
# Found inside the last part of a name: two-dimensional weights that belong to no Linear.
NOT_LINEAR_WORDS = ("embed", "norm", "conv", "rotary", "wpe", "relative_attention_bias")
# Buffers that old files hold and every loader rebuilds.
REBUILT_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
# Tensors that mark a checkpoint as packed to integers.
PACKED_SUFFIXES = (".qweight", ".weight_packed", ".biases", ".weight.absmax", ".weight_scale_2")

_PLAIN_TENSOR = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.\d+\.(self_attn\.([qkvo]_proj|[qk]_norm)|mlp\.(gate|up|down)_proj"
    r"|(input|post_attention)_layernorm)))\.(weight|bias)"
)
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


class Stack(NamedTuple):
    """How a three-dimensional tensor holds a block's experts. Plainly it is [experts, rows, columns]."""

    projections: tuple[str, ...]  # Those in its rows.
    transposed: bool = False
    interleaved: bool = False  # The projections take turns by row.


# For models that transformers does not know: a stack's name ending, and its projections.
STACKS = {
    "input_linear.weight": ("gate_proj", "up_proj"),
    "output_linear.weight": ("down_proj",),
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.down_proj": ("down_proj",),
}


class Family(NamedTuple):
    # Old beginnings of tensor names, and those that loaders now match configs against. The first that fits is used.
    renames: tuple[tuple[str, str], ...] = ()
    numbered_projections: bool = False  # Experts are w1, w2, w3 in files, and gate, down, up in transformers.
    conv1d: bool = False  # Block weights are stored [in, out].
    tied: bool = False  # When the config is silent.
    half: str = "F16"  # What float32 sources become.
    plain_stacks: bool = True  # False: runtimes other than transformers lay out these stacked experts in their own way.


_LLAVA = (("language_model.model.", "model.language_model."), ("language_model.lm_head", "lm_head"))
_QWEN2_VL = tuple((f"model.{start}", f"model.language_model.{start}") for start in ("layers", "embed_tokens", "norm"))

FAMILIES = {
    "gpt2": Family(
        tuple((start, f"transformer.{start}") for start in ("h.", "wte", "wpe", "ln_f")), conv1d=True, tied=True
    ),
    **dict.fromkeys(("mixtral", "phimoe", "minimax", "minimax_m2"), Family(numbered_projections=True)),
    **dict.fromkeys(("llava", "llava_next", "llava_onevision", "mistral3", "internvl", "aya_vision"), Family(_LLAVA)),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Family(_QWEN2_VL)),
    "smollm3": Family(tied=True),
    # Gemma's activations overflow float16.
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), Family(tied=True, half="BF16")),
    **dict.fromkeys(("gemma3", "paligemma"), Family(_LLAVA, tied=True, half="BF16")),
    **dict.fromkeys(("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe"), Family(plain_stacks=False)),
}


def is_plain_decoder(config: Mapping[str, Any], tensors: Iterable[str]) -> bool:
    """Whether a model has Llama's usual tensors and no others, which every loader takes under their own names.

    Then listing, searching and exploring it need not wait for torch and transformers to be imported.
    """
    known = str(config.get("model_type")) in PLAIN_DECODERS and isinstance(config.get("tie_word_embeddings"), bool)
    return known and all(map(_PLAIN_TENSOR.fullmatch, tensors))


def first_expert(name: str) -> str:
    """The name with expert 0 in the place of any other."""
    return _EXPERT_NUMBER.sub("0", name)


def family_of(model_type: object) -> Family:
    return FAMILIES.get(str(model_type), Family())


# Linears whose `.weight` other code reads itself. A packed layer has none, so such a model fails.

_Read = tuple[
    str, tuple[str, ...]
]  # A child (empty: itself), and the attributes of its parent on which the read depends.


def reader_in_forward(modules: Mapping[str, Any], path: str) -> str | None:
    """The class of the module whose methods read the layer's weight, if there is one."""
    parent, _, child = path.rpartition(".")
    kind: type = type(modules[parent])
    reads = _forward_reads(kind)
    if any(name == child and all(getattr(modules[parent], flag, True) for flag in flags) for name, flags in reads):
        return kind.__name__
    further: list[type] = [type(module) for module in _above(modules, parent)]
    chain = f".{parent.rpartition('.')[2]}.{child}.weight"
    return next((kind.__name__ for kind in further if parent and chain in _forward_source(kind)), None)


def is_read_in_initialisation(modules: Mapping[str, Any], path: str, by_parent_only: bool = False) -> bool:
    """Loading initialises every module, even when no weight is missing. The nearest model above it does that."""
    parent, _, child = path.rpartition(".")
    model: type = type(next(module for module in _above(modules, path) if hasattr(module, "initialize_weights")))
    readers: list[tuple[type, str]] = [(type(modules[parent]), child), (type(modules[path]), "")]
    readers = readers[:1] if by_parent_only else readers
    return any(name == wanted for kind, wanted in readers for name, _ in _initial_reads(model, kind))


def _above(modules: Mapping[str, Any], path: str) -> list[Any]:
    """The nearest first."""
    return [modules[".".join(path.split(".")[:length])] for length in reversed(range(path.count(".") + 1))]


def _methods(kind: type) -> list[ast.AST]:
    return [_tree(method) for name, method in vars(kind).items() if inspect.isfunction(method) and "init" not in name]


@cache
def _forward_reads(parent: type) -> list[_Read]:
    return [read for method in _methods(parent) for read in _reads(method, "self")]


@cache
def _forward_source(kind: type) -> str:
    return "\n".join(map(ast.unparse, _methods(kind)))


@cache
def _initial_reads(model: type, module: type) -> list[_Read]:
    kinds = {kind.__name__ for kind in module.__mro__[:-2]}
    methods = [vars(base)["_init_weights"] for base in model.__mro__ if "_init_weights" in vars(base)][:-1]
    branches = (node for method in methods for node in ast.walk(_tree(method)) if isinstance(node, ast.If))
    named = (node for node in branches if kinds.intersection(re.findall(r"\w+", ast.unparse(node.test))))
    own = (method for name, method in vars(module).items() if name.startswith("init") and inspect.isfunction(method))
    reads = [read for node in named for statement in node.body for read in _reads(statement, "module")]
    return reads + [read for method in own for read in _reads(_tree(method), "self")]


@cache
def _tree(function: Any) -> ast.AST:
    with suppress(OSError, TypeError, SyntaxError):
        return ast.parse(f"class Owner:\n{inspect.getsource(function)}")
    return ast.Pass()


def _reads(node: ast.AST, owner: str, flags: tuple[str, ...] = ()) -> Iterator[_Read]:
    match node:
        case ast.Attribute(
            attr="weight" | "gate_up_proj", value=ast.Attribute(attr=child, value=ast.Name(id=name))
        ) if name == owner:
            yield child, flags
        case ast.Call(func=ast.Name(id=helper), args=[ast.Attribute(attr=child, value=ast.Name(id=name)), *_]) if (
            name == owner and "init" in helper
        ):
            yield child, flags
        case ast.Attribute(attr="weight", value=ast.Name(id=name)) if name == owner:
            yield "", flags
        case ast.If(test=test) if "'weight'" in ast.unparse(test):  # It asks whether there is one.
            return
        case ast.If(test=test, body=body, orelse=otherwise):
            terms = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
            own = tuple(x.attr for x in terms if isinstance(x, ast.Attribute) and ast.unparse(x.value) == owner)
            for part in (test, *body, *otherwise):
                yield from _reads(part, owner, flags + own if part in body else flags)
        case _:
            for inner in ast.iter_child_nodes(node):
                yield from _reads(inner, owner, flags)
