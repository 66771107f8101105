"""GGUF's names for a model's modules."""

import re
from functools import lru_cache
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import kind_of, role_of

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
BLOCK_NUMBER = re.compile(r"\.(\d{1,6})\.")
_BY_ROLE = {
    **{role: f"attn_{role}" for role in ("q", "k", "v", "qkv", "q_a", "q_b")},
    **{"o": "attn_output", "kv_a": "attn_kv_a_mqa", "kv_b": "attn_kv_b", "gate_up": "ffn_up"},
    **{role: f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"expert_{role}": f"ffn_{role}_exps" for role in ("gate", "up", "down")},
    **{f"shared_{role}": f"ffn_{role}_shexp" for role in ("gate", "up", "down")},
    "shared_gate_up": "ffn_gate_shexp",  # Its second half is ffn_up_shexp.
    **{"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj", "eh_proj": "nextn.eh_proj"},
}
_LINEAR_ATTENTION = {
    **{"in_proj_qkv": "attn_qkv", "in_proj_z": "attn_gate", "out_proj": "ssm_out"},
    **{"in_proj_a": "ssm_alpha", "in_proj_b": "ssm_beta"},
}
_PREDICTOR_BLOCKS = 4  # At most.
_OUTSIDE = {"embedding": EMBEDDING, "head": HEAD}
_OUTSIDE_BY_LEAF = {"embed_tokens_per_layer": "per_layer_token_embd.weight"}


def gguf_name(module: str, model_type: str = "", blocks: int = 0) -> str | None:
    """By the module's role alone. None for a router, and where we do not know the name.

    A multi-token predictor that lies under `mtp` follows the model's `blocks`.
    """
    *parents, leaf = module.split(".")
    block, is_predictor = BLOCK_NUMBER.search(module), "mtp" in parents
    kind = kind_of(module, in_block=block is not None)
    if is_predictor and leaf == "fc":
        return f"blk.{blocks}.nextn.eh_proj.weight"
    if block is None or kind not in ("linear", "expert"):
        return _OUTSIDE.get(kind or "") or _OUTSIDE_BY_LEAF.get(leaf)
    name = _LINEAR_ATTENTION.get(leaf) if parents[-1] == "linear_attn" else _BY_ROLE.get(role_of(module))
    name = name and f"blk.{int(block[1]) + blocks * is_predictor}.{name}.weight"
    return fused_name(name) if name and model_type.startswith("gemma4") else name


def fused_name(name: str) -> str:
    """Of the tensor that holds the experts' gate and up together, as Gemma 4's does and any other's may."""
    return re.sub(r"ffn_(gate|up)_exps", "ffn_gate_up_exps", name)


def block_of(tensor: str, blocks: int) -> int | None:
    """By GGUF's name. All blocks of a multi-token predictor count as the one past the model's `blocks`."""
    number = re.match(r"blk\.(\d{1,6})\.", tensor)
    return min(int(number[1]), blocks) if number else None


def package_name(tensor: str, layout: Layout, architecture: str) -> str | None:
    """The `gguf` package's name for a tensor, which knows an architecture's norms and routers too."""
    names, full = _name_map(architecture, layout.blocks + _PREDICTOR_BLOCKS), layout.full_name(tensor)
    spellings = (full, full.replace("language_model.", ""), full.replace(".text_model.", "."), tensor)
    found = (names.get_name(name, (".weight", ".bias")) for name in spellings) if names else ()
    return next(filter(None, found), None)


@lru_cache(maxsize=4)
def _name_map(architecture: str, blocks: int) -> Any:
    import gguf

    known = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return next((gguf.get_tensor_name_map(number, blocks) for number in known if number in gguf.MODEL_TENSORS), None)
