"""GGUF's names: of a model's modules, of tensor types, and of the files that hold a model."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from workbench.checkpoint.layout import Layout
from workbench.checkpoint.recognise import kind_of, role_of
from workbench.errors import WorkbenchError
from workbench.schemes.scheme import FULL, TYPES, Scheme
from workbench.util.names import brief

# GGUF's names for a model's modules.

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
# The tensors that the converter joins in some families, and in others on request.
_FUSED = {
    "gemma4": {"ffn_(gate|up)_exps": "ffn_gate_up_exps"},
    "qwen3_5(_text)?$": {"attn_(qkv|gate)": "attn_qkv_gate", "ssm_(alpha|beta)": "ssm_beta_alpha"},
}
_OF_QWEN_PREDICTOR = {"fc": "eh_proj", "norm": "shared_head.norm"}
_OF_QWEN_PREDICTOR |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_PREDICTOR_BLOCKS = 4  # At most.
_OUTSIDE = {"embedding": EMBEDDING, "head": HEAD}
_OUTSIDE_BY_LEAF = {"embed_tokens_per_layer": "per_layer_token_embd.weight"}


def gguf_name(module: str, model_type: str = "", blocks: int = 0) -> str | None:
    """Return GGUF's name by the module's role alone. None for a router, and where we do not know the name.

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
    return fused_name(name, model_type) if name and model_type else name


def fused_name(name: str, model_type: str | None = None) -> str:
    """Return the name of the tensor that holds this one with another: in this family, or without one in any."""
    for family, fusions in _FUSED.items():
        for members, fused in fusions.items() if model_type is None or re.match(family, model_type) else ():
            name = re.sub(rf"\.({members})\.", f".{fused}.", name)
    return name


def in_block(name: str, layout: Layout) -> tuple[int, str] | None:
    """Return the block of GGUF that takes a tensor of this full name, and the name within that block."""
    if found := re.search(r"(?:^|\.)mtp\.layers\.(\d+)\.(.*)", name):
        return layout.blocks + int(found[1]), found[2]
    if found := re.search(rf"(?:^|\.)mtp\.({'|'.join(_OF_QWEN_PREDICTOR)})\.weight", name):
        return layout.blocks, f"{_OF_QWEN_PREDICTOR[found[1]]}.weight"
    found = re.fullmatch(rf"{re.escape(layout.prefix)}\.(\d+)\.(.*)", name)
    return (int(found[1]), found[2]) if found else None


def predictor_blocks(layout: Layout) -> int:
    """Count the blocks of the multi-token predictor in the weights, whatever the config says."""
    extra = (in_block(layer.name, layout) for layer in layout.layers if layer.kind == "extra" and not layer.expert)
    return max((found[0] + 1 - layout.blocks for found in extra if found), default=0)


def block_of(tensor: str, blocks: int) -> int | None:
    """Return a tensor's block by GGUF's name.

    All blocks of a multi-token predictor count as the one past the model's `blocks`.
    """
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


# ggml's tensor types as schemes: those that we write, and the others that a file may hold.

ALIGNMENT = 32  # Of each tensor's data, unless a file states another.
FLOATS = {"f32": "F32", "f16": "F16", "bf16": "BF16"}  # With their safetensors names.
PLAIN = FLOATS | {"f64": "F64", "i8": "I8", "i16": "I16", "i32": "I32", "i64": "I64"}


@cache
def block_size(type_name: str) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    if type_name in TYPES:
        return TYPES[type_name].weights, TYPES[type_name].bytes
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name.upper()]]


def row_bytes(type_name: str, columns: int) -> int:
    weights, size = block_size(type_name)
    return columns // weights * size


def scheme_of(type_name: str) -> Scheme | None:
    """Return a type's scheme, or None for a name that is no type of weights."""
    if type_name in TYPES or type_name in FLOATS:
        return TYPES[type_name].scheme if type_name in TYPES else FULL
    import gguf

    width = re.search(r"(?:q|fp)(\d)", type_name)
    if not width or type_name.upper() not in gguf.GGMLQuantizationType.__members__:
        return None
    return Scheme(int(width[1]), block_size(type_name)[0], type_name)


# Finding the GGUF file that a path means. Only names and first bytes are looked at.

FILE, MMPROJ = "model.gguf", "mmproj.gguf"  # In the checkpoints that we write.
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")  # Of a file that llama.cpp has split.
_BESIDE_A_MODEL = re.compile(r"^\.|^mtp-|mmproj", re.IGNORECASE)  # Hidden files, drafts and vision towers.
_TYPE = re.compile(r"(?<![a-z])(i?q\d_|b?f(16|32))", re.IGNORECASE)
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # What llama.cpp takes if it is given no tag.


def part_names(count: int) -> list[str]:
    """Name the parts in which we write a model."""
    stem = FILE.removesuffix(".gguf")
    return [f"{stem}-{number + 1:05}-of-{count:05}.gguf" for number in range(count)] if count > 1 else [FILE]


def find_gguf(place: Path) -> Path | None:
    """A GGUF file, or the one in a folder that has no safetensors. Ollama keeps its own under names with no ending."""
    if place.is_file():
        with place.open("rb") as stream:
            return place if stream.read(4) == b"GGUF" or place.suffix.lower() == ".gguf" else None
    if not place.is_dir() or any(place.glob("*.safetensors")):
        return None
    models = gguf_models(path.name for path in place.iterdir() if path.is_file())
    if len(models) > 1:
        raise WorkbenchError(f"{place} holds several GGUF models: {brief(models)}. Give the path of one.")
    return next((place / parts[0] for parts in models.values()), None)


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model among these files, with its parts."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        name = file.rpartition("/")[2].lower()
        is_imatrix = "imatrix" in name and not _TYPE.search(name)  # Some models say so after their type.
        if name.endswith(".gguf") and not (is_imatrix or _BESIDE_A_MODEL.search(name)):
            models.setdefault(part[1] if (part := PART.fullmatch(file)) else file, []).append(file)
    return models


def tagged_gguf(repository: str, files: Iterable[str], tag: str | None) -> list[str]:
    """Return the parts of the model that a tag means for llama.cpp's `-hf`, or that has this file name.

    Where it fits several, as Q4_K_M does UD-Q4_K_M too, the plainest name is taken.
    """
    if not (models := gguf_models(files)):
        raise WorkbenchError(f"{repository} has neither a config.json nor a GGUF model. Check the id.")
    for parts in (parts for parts in models.values() if tag in parts or (tag is None and len(models) == 1)):
        return parts
    for wanted in [tag] if tag else _USUAL_TAGS:
        pattern = re.compile(rf"(?<![a-z]){re.escape(wanted)}([-.]|$)", re.IGNORECASE)
        if found := list(filter(pattern.search, models)):
            return models[min(found, key=lambda name: (len(Path(name).name.removesuffix(".gguf")), len(models[name])))]
    raise WorkbenchError(f"{repository} holds {brief(models, 8)}. Name one of them, as in {repository}:Q4_K_M.")
