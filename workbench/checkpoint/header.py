"""Safetensors headers, checked before any number in them is trusted."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.files import LFS_POINTER, decode_text, parse_json

MAX_HEADER_BYTES = 100_000_000

# Safetensors name: (torch name, bytes an element).
DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I16": ("int16", 2),
    "U16": ("uint16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I32": ("int32", 4),
    "U32": ("uint32", 4),
    "F32": ("float32", 4),
    "I64": ("int64", 8),
    "U64": ("uint64", 8),
    "F64": ("float64", 8),
}


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str = ""
    start: int = 0  # From the beginning of the file.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


def read_header(folder: Path, file: str) -> list[TensorInfo]:
    path = folder / file

    def damaged(reason: str) -> WorkbenchError:
        return WorkbenchError(f"{path} is damaged: {reason}. Download or copy it again.")

    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            opening = stream.read(len(LFS_POINTER))
            if opening == LFS_POINTER:
                raise WorkbenchError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            length = int.from_bytes(opening[:8], "little")
            if length > MAX_HEADER_BYTES:
                raise damaged(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            if size < 8 + length:
                raise damaged("it is truncated inside its header")
            stream.seek(8)
            entries = parse_json(decode_text(stream.read(length), path), f"The header of {path}")
    except OSError as error:
        raise WorkbenchError(f"Cannot read the shard {path}: {error.strerror}. Download it again.") from None
    if not isinstance(entries, dict):
        raise damaged("its header is not a JSON object")
    entries.pop("__metadata__", None)

    tensors = []
    for name, entry in entries.items():
        if not _well_formed(entry):
            raise damaged(f"the entry of {name} has no valid dtype, shape and offsets")
        begin, end = entry["data_offsets"]
        tensors.append(TensorInfo(name, entry["dtype"], tuple(entry["shape"]), file, 8 + length + begin))
        if tensors[-1].nbytes != end - begin:
            raise damaged(f"the shape of {name} does not fit its bytes")
    position = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.nbytes)):
        if tensor.start != position:
            raise damaged(f"{tensor.name} overlaps another tensor or leaves a gap")
        position += tensor.nbytes
    if position != size:
        cut = "it is truncated: " if size < position else ""
        raise damaged(f"{cut}it has {size:,} bytes where its header describes {position:,}")
    return tensors


def _well_formed(entry: Any) -> bool:
    def counts(values: Any) -> bool:
        return isinstance(values, list) and all(type(v) is int and 0 <= v < 2**62 for v in values)

    return (
        isinstance(entry, dict)
        and str(entry.get("dtype")) in DTYPES
        and counts(entry.get("shape"))
        and len(entry["shape"]) <= 16
        and counts(entry.get("data_offsets"))
        and len(entry["data_offsets"]) == 2
    )
