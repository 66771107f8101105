"""The files that hold a template's tensors: the model's, whole or in parts, and the mmproj file."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import gguf

from workbench.errors import Wording, warn
from workbench.targets.container import FileLayout
from workbench.targets.gguf.files import Field, GgufTensor, as_stored, field_of, header_bytes, padded
from workbench.targets.gguf.names import MMPROJ, part_names
from workbench.targets.gguf.template import GgufLayout
from workbench.util.console import size_text

_DESCRIPTION = "Made with mixed-precision-workbench, which chose each tensor's type. The file type is its size class."
_PART_BYTES = 160  # At most, what each part adds: its counts, its three keys, and padding.
_ENTRY_BYTES = 128  # At most, a tensor's entry in a header.


def header_room(template: GgufLayout) -> int:
    """Return the bytes of all headers together.

    So that they are the same under every recipe, there is room for as many parts as the 16-bit model needs.
    """
    widest = [GgufTensor(name, "f32" if x.wide else "f16", x.shape) for name, x in template.tensors.items()]
    whole = len(header_bytes(_fields(template, widest), widest))
    parts = len(_parts(template, widest, whole))
    return whole + _PART_BYTES * parts * (parts > 1)


def laid_out(template: GgufLayout, types: Mapping[str, str]) -> FileLayout:
    """Place the tensors, each of which has the type that `types` gives."""
    listed = [GgufTensor(name, types[name], entry.shape) for name, entry in template.tensors.items()]
    room, files = header_room(template), FileLayout({}, {}, {})
    parts = _parts(template, listed, room)
    spare = room - sum(map(len, _headers(_fields(template, listed), parts)))
    headers = _headers(_fields(template, listed, spare), parts)
    for file, header, tensors in zip(part_names(len(parts)), headers, parts, strict=True):
        _add_file(files, file, header, tensors)
    if template.split_bytes and (largest := max(files.sizes.values())) > template.split_bytes:
        warn(Wording("A part passes {split_size}, since no tensor is ever cut. ") + f"It has {size_text(largest)}.")
    if template.mmproj:
        towers = [GgufTensor(name, types[name], own.shape) for name, own in template.mmproj.tensors.items()]
        label = "BF16" if any(tensor.type == "bf16" for tensor in towers) else "F16"
        _add_file(files, MMPROJ, header_bytes({**template.mmproj.fields, **_typed(label)}, towers), towers)
    return files


def _add_file(files: FileLayout, file: str, header: bytes, tensors: Sequence[GgufTensor]) -> None:
    files.headers[file], files.sizes[file] = header, len(header)
    for tensor in tensors:
        files.tensors[tensor.name] = as_stored(tensor._replace(file=file, start=files.sizes[file]))
        files.sizes[file] += padded(tensor.nbytes)


def _parts(template: GgufLayout, tensors: list[GgufTensor], header: int) -> list[list[GgufTensor]]:
    """Fill the parts in order. Smaller tensors never need more of them."""
    limit = template.split_bytes or math.inf
    if header + sum(padded(tensor.nbytes) for tensor in tensors) <= limit:
        return [tensors]
    parts: list[list[GgufTensor]] = [[]]
    filled = len(header_bytes(_fields(template, tensors), [])) + _PART_BYTES * (len(tensors) + 1)
    for tensor in tensors:
        size = padded(tensor.nbytes) + _ENTRY_BYTES
        if filled + size > limit:
            parts.append([])
            filled = _PART_BYTES
        parts[-1].append(tensor)
        filled += size
    return parts


def _headers(fields: Mapping[str, Field], parts: Sequence[Sequence[GgufTensor]]) -> list[bytes]:
    """Only the first part describes the model."""
    if len(parts) == 1:
        return [header_bytes(fields, parts[0])]
    kinds, headers = gguf.GGUFValueType, []
    for number, tensors in enumerate(parts):
        counts = {"split.no": (number, kinds.UINT16), "split.count": (len(parts), kinds.UINT16)}
        counts["split.tensors.count"] = sum(map(len, parts)), kinds.INT32
        own = {key: field_of(key, *count) for key, count in counts.items()}
        headers.append(header_bytes(own if number else {**fields, **own}, tensors))
    return headers


def _fields(template: GgufLayout, tensors: Sequence[GgufTensor], spare: int = 0) -> dict[str, Field]:
    """Spaces after the description take up the `spare` bytes."""
    weights = Counter[str]()
    for tensor in tensors:
        weights[tensor.type.upper()] += math.prod(tensor.shape)
    described = {"general.description": field_of("general.description", _DESCRIPTION + " " * spare)}
    return {**(template.fields or {}), **described, **_typed(template.size_class or weights.most_common(1)[0][0])}


def _typed(label: str) -> dict[str, Field]:
    """Only a label: llama.cpp, Ollama and the Hub show it, and nothing is computed with it."""
    known = gguf.LlamaFileType.__members__
    found = (known.get(f"MOSTLY_{label}{ending}") for ending in ("", "_M", "_MOE"))
    keys = {"general.file_type": int(next(filter(None, found), gguf.LlamaFileType.ALL_F32))}
    keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    return {key: field_of(key, value) for key, value in keys.items()}
