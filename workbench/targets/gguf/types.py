"""ggml's tensor types as schemes: those that we write, and the others that a file may hold."""

import re
from functools import cache

from workbench.schemes.block_types import TYPES
from workbench.schemes.scheme import FULL, Scheme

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
    """None for a name that is no type of weights."""
    if type_name in TYPES or type_name in FLOATS:
        return TYPES[type_name].scheme if type_name in TYPES else FULL
    import gguf

    width = re.search(r"(?:q|fp)(\d)", type_name)
    if not width or type_name.upper() not in gguf.GGMLQuantizationType.__members__:
        return None
    return Scheme(int(width[1]), block_size(type_name)[0], type_name)
