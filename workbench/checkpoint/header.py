"""Safetensors headers, checked before any number in them is trusted."""

import math
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.util.files import LFS_POINTER, parse_json, require_real_file

MAX_HEADER_BYTES = 100_000_000
MAX_NAME_LENGTH = 1000

# Safetensors name: (torch name, bytes per element).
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
    damaged = partial(_damaged, path)
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            opening = stream.read(len(LFS_POINTER))
            require_real_file(opening, path)
            length = int.from_bytes(opening[:8], "little")
            if length > MAX_HEADER_BYTES:
                raise damaged(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
            if size < 8 + length:
                raise damaged("it is truncated inside its header")
            stream.seek(8)
            entries = parse_json(stream.read(length).decode(), f"The header of {path}")
    except UnicodeDecodeError:
        raise damaged("its header is not UTF-8") from None
    except OSError as error:
        raise WorkbenchError(f"Cannot read the shard {path}: {error.strerror}. Download it again.") from None
    if not isinstance(entries, dict):
        raise damaged("its header is not a JSON object")
    entries.pop("__metadata__", None)

    spans = []
    for name, entry in entries.items():
        span = entry.get("data_offsets") if isinstance(entry, dict) else None
        if not (type(span) is list and len(span) == 2 and type(span[0]) is type(span[1]) is int):
            raise damaged(f"{name} has no valid offsets")
        tensor = checked_tensor(path, name, entry.get("dtype"), entry.get("shape"), file, 8 + length + span[0])
        if tensor.nbytes != span[1] - span[0]:
            raise damaged(f"the shape of {name} does not fit its bytes")
        spans.append((tensor.start, span[1] - span[0], tensor))
    position = 8 + length
    for start, nbytes, tensor in sorted(spans):
        if start != position:
            raise damaged(f"{tensor.name} overlaps another tensor or leaves a gap")
        position += nbytes
    if position != size:
        cut = "it is truncated: " if size < position else ""
        raise damaged(f"{cut}it has {size:,} bytes where its header describes {position:,}")
    return [tensor for _, _, tensor in spans]


def checked_tensor(origin: object, name: str, dtype: Any, shape: Any, file: str, start: int = 0) -> TensorInfo:
    if not (isinstance(shape, list | tuple) and {int}.issuperset(map(type, shape)) and _is_possible(*shape)):
        raise _damaged(origin, f"{name} has no valid shape")
    if not name.isprintable() or len(name) > MAX_NAME_LENGTH:
        raise _damaged(origin, f"a tensor has the name {name[:100]!r}")
    if str(dtype) not in DTYPES:
        raise WorkbenchError(f"{origin} holds {name} as {dtype}, which we cannot read. Start from a 16-bit copy.")
    return TensorInfo(name, dtype, tuple(shape), file, start)


@lru_cache(maxsize=256)
def _is_possible(*shape: int) -> bool:
    return len(shape) <= 16 and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < 2**60


def _damaged(origin: object, reason: str) -> WorkbenchError:
    return WorkbenchError(f"{origin} is damaged: {reason}. Download or copy it again.")
