"""Reading a GGUF file, or the parts of a split one."""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gguf
import numpy as np

from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.tensor_files import TensorFiles
from workbench.errors import WorkbenchError
from workbench.targets.gguf.names import ALIGNMENT, PART, PLAIN, block_size, row_bytes
from workbench.util.files import LFS_POINTER, require_real_file

if TYPE_CHECKING:
    from torch import Tensor


# The header of a GGUF file, checked before any number in it is trusted.
#
# The `gguf` package's reader takes seconds over a vocabulary, maps the whole file, and believes every count in it.

MAGIC, VERSION = b"GGUF", 3
MAX_HEADER_BYTES = 200_000_000
MAX_ENTRIES = 100_000  # Of keys, and of tensors.
MAX_STRINGS = 4_000_000  # In all arrays together.
MAX_NAME_BYTES = 63
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_KINDS = {bool: 7, int: 4, float: 6}
_LENGTH = struct.Struct("<Q")


class Items(NamedTuple):
    """Stands for an array, whose items are not decoded."""

    length: int


class Field(NamedTuple):
    value: Any  # A number, a string, or Items.
    encoded: bytes  # With its key, as the file holds it.


class GgufTensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # Outermost first, as in torch.
    file: str = ""
    start: int = 0

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * row_bytes(self.type, self.shape[-1])


class Header(NamedTuple):
    fields: dict[str, Field]
    tensors: list[GgufTensor]


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def damaged(origin: object, reason: str) -> WorkbenchError:
    return WorkbenchError(f"{origin} is damaged: {reason}. Download or write it again.")


def read_header(path: Path, alone: bool = False) -> Header:
    """With `alone`, the file need not hold the data that its header lists."""
    try:
        with path.open("rb") as stream:
            require_real_file(opening := stream.read(len(LFS_POINTER)), path)
            if not opening.startswith(MAGIC):
                raise WorkbenchError(f"{path} is no GGUF file: it does not begin with GGUF. Check the download.")
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(data, path).header(alone)
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def header_bytes(fields: Mapping[str, Field], tensors: Sequence[GgufTensor]) -> bytes:
    """All that comes before the data of `tensors`, which follows in their order."""
    pieces = [MAGIC, struct.pack("<IQQ", VERSION, len(tensors), len(fields)), *(f.encoded for f in fields.values())]
    offset = 0
    for tensor in tensors:
        axes, number = len(tensor.shape), gguf.GGMLQuantizationType[tensor.type.upper()]
        pieces += [_string(tensor.name), struct.pack(f"<I{axes}QIQ", axes, *tensor.shape[::-1], number, offset)]
        offset += padded(tensor.nbytes)
    header = b"".join(pieces)
    return header.ljust(padded(len(header)), b"\0")


def field_of(key: str, value: Any, kind: int | None = None) -> Field:
    """Encode text, a number, or a list of numbers. Unless `kind` is given, its Python type decides that in the file."""
    if isinstance(value, str):
        return Field(value, _string(key) + struct.pack("<I", gguf.GGUFValueType.STRING) + _string(value))
    if isinstance(value, list):
        kind, count = _KINDS[type(value[0])], len(value)
        items = struct.pack(f"<IIQ{count}{_SCALARS[kind]}", gguf.GGUFValueType.ARRAY, kind, count, *value)
        return Field(Items(count), _string(key) + items)
    kind = _KINDS[type(value)] if kind is None else kind
    return Field(value, _string(key) + struct.pack(f"<I{_SCALARS[kind]}", kind, value))


def items_in(field: Field) -> list[Any]:
    """Return the items of an array that has been parsed, or none if the field is no array."""
    if not isinstance(field.value, Items):
        return []
    data, found = field.encoded, []
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    kind, at = struct.unpack_from("<I", data, at + 4)[0], at + 16
    if kind in _SCALARS:
        return list(struct.unpack_from(f"<{field.value.length}{_SCALARS[kind]}", data, at))
    for _ in range(field.value.length):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        found.append(data[start:at].decode(errors="replace"))
    return found


def _string(text: str) -> bytes:
    return _LENGTH.pack(len(text.encode())) + text.encode()


class _Parser:
    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self._data, self._path, self._at, self._strings = data, path, len(MAGIC), 0

    def header(self, alone: bool) -> Header:
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in (2, VERSION):
            kind = "is big-endian" if version in (2 << 24, VERSION << 24) else f"has GGUF version {version}"
            raise WorkbenchError(f"{self._path} {kind}, and we read little-endian versions 2 and 3. Convert it again.")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise damaged(self._path, f"it claims more than {MAX_ENTRIES:,} tensors or keys")
        fields: dict[str, Field] = {}
        for _ in range(key_count):
            start, key = self._at, self._name("key", 2**16)
            if key in fields:
                raise damaged(self._path, f"it has the key {key} twice")
            fields[key] = Field(self._value(key), self._data[start : self._at])
        alignment = fields["general.alignment"].value if "general.alignment" in fields else ALIGNMENT
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self._path, "its alignment is no power of two")
        listed = [self._tensor() for _ in range(tensor_count)]
        tensors, first, offset = [], padded(self._at, alignment), 0
        for tensor in listed:
            if tensor.start != offset:
                raise damaged(self._path, f"{tensor.name} overlaps another tensor or leaves a gap")
            tensors.append(tensor._replace(start=first + offset))
            offset += padded(tensor.nbytes, alignment)
        if tensors and not alone and (end := tensors[-1].start + tensors[-1].nbytes) > len(self._data):
            raise damaged(self._path, f"it is truncated, with {len(self._data):,} of its {end:,} bytes")
        return Header(fields, tensors)

    def _skip(self, size: int) -> int:
        """Returns where the bytes begin."""
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise damaged(self._path, "it ends inside its header")
        if self._at > MAX_HEADER_BYTES:
            raise damaged(self._path, f"its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        return start

    def _numbers(self, form: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{form}", self._data, self._skip(struct.calcsize(f"<{form}")))

    def _bytes(self) -> bytes:
        start = self._skip(*self._numbers("Q"))
        return self._data[start : self._at]

    def _name(self, of: str, longest: int) -> str:
        name = (encoded := self._bytes()).decode(errors="surrogateescape")
        if not (0 < len(encoded) <= longest and name.isprintable()):
            raise damaged(self._path, f"a {of} has the name {name[:80]!r}")
        return name

    def _value(self, key: str) -> Any:
        (kind,) = self._numbers("I")
        if kind in _SCALARS:
            return self._numbers(_SCALARS[kind])[0]
        if kind == gguf.GGUFValueType.STRING:
            return self._bytes().decode(errors="replace")
        item, count = self._numbers("IQ") if kind == gguf.GGUFValueType.ARRAY else (None, 0)
        if item in _SCALARS:
            self._skip(count * struct.calcsize(_SCALARS[item]))
        elif item == gguf.GGUFValueType.STRING:
            self._strings += count
            if self._strings > MAX_STRINGS:
                raise damaged(self._path, f"it claims more than {MAX_STRINGS:,} strings")
            for _ in range(count):
                self._skip(*_LENGTH.unpack_from(self._data, self._skip(_LENGTH.size)))
        else:  # llama.cpp does not take arrays of arrays either.
            raise damaged(self._path, f"the value of {key} has no valid type")
        return Items(count)

    def _tensor(self) -> GgufTensor:
        name, (axes,) = self._name("tensor", MAX_NAME_BYTES), self._numbers("I")
        if not 1 <= axes <= 4:
            raise damaged(self._path, f"{name} has {axes} axes")
        *shape, number, offset = self._numbers(f"{axes}QIQ")
        try:
            type_name = gguf.GGMLQuantizationType(number).name.lower()
        except ValueError:
            raise WorkbenchError(
                f"{name} in {self._path} has the type number {number}, which the gguf package does not know. "
                "Upgrade that package; if the file is no newer than it, download the file again."
            ) from None
        if not all(shape) or shape[0] % block_size(type_name)[0]:
            raise damaged(self._path, f"the shape of {name} does not fit its type, {type_name}")
        return GgufTensor(name, type_name, tuple(shape[::-1]), self._path.name, offset)


def as_stored(tensor: GgufTensor) -> TensorInfo:
    """Blocks count as rows of bytes."""
    if tensor.type in PLAIN:
        return TensorInfo(tensor.name, PLAIN[tensor.type], tensor.shape, tensor.file, tensor.start)
    shape = (*tensor.shape[:-1], row_bytes(tensor.type, tensor.shape[-1]))
    return TensorInfo(tensor.name, "U8", shape, tensor.file, tensor.start)


class GgufFiles(TensorFiles):
    def __init__(self, path: Path) -> None:
        """`path` may be any part of a split file."""
        super().__init__(Repository(path.parent))
        self.path, self._paths, headers = path, [path], [self._read_header(path)]
        self.label = str(path)  # What messages call it.
        count = headers[0].fields["split.count"].value if "split.count" in headers[0].fields else 1
        if count not in (0, 1):
            self._paths = _parts(path, count)
            headers = list(map(read_header, self._paths))
        self.fields, self.listed = headers[0].fields, dict[str, GgufTensor]()
        for tensor in (tensor for header in headers for tensor in header.tensors):
            if self.listed.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(path, f"it holds {tensor.name} twice")
        kind, architecture = self.value("general.type") or "model", self.value("general.architecture")
        if kind != "model" or architecture == "clip" or "token_embd.weight" not in self.listed:
            what = f"its type is {kind!r}" if kind != "model" else "it has no token_embd.weight"
            raise WorkbenchError(f"{path} holds no language model: {what}. Give the model's own GGUF file.")
        if not isinstance(architecture, str):
            raise damaged(path, "it names no architecture")
        self.architecture = architecture

    def _read_header(self, path: Path) -> Header:
        return read_header(path)

    def release(self, tensors: Iterable[str]) -> None:
        """Say that these will not be read again."""

    def value(self, key: str) -> Any:
        return self.fields[key].value if key in self.fields else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return the architecture's keys without its prefix, and with arrays as lists."""
        prefix = f"{self.architecture}."
        own = {key.removeprefix(prefix): field for key, field in self.fields.items() if key.startswith(prefix)}
        return {key: items_in(field) if isinstance(field.value, Items) else field.value for key, field in own.items()}

    @property
    def files(self) -> list[str]:
        return [path.name for path in self._paths]

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: as_stored(tensor) for name, tensor in self.listed.items()}

    def stored(self, name: str, rows: range | None = None) -> Tensor:
        """[rows, width]. `rows` counts over all axes but the last."""
        width, rows = self.tensors[name].shape[-1], range(self.listed[name].rows) if rows is None else rows
        return self.read(name, rows.start * width, (len(rows), width))

    def values(self, name: str, rows: range | None = None) -> Tensor:
        """`stored`, decoded to float32."""
        import torch

        stored, type_name = self.stored(name, rows), self.listed[name].type
        if type_name in PLAIN:
            return stored.float()
        try:
            with np.errstate(all="ignore"):  # Callers refuse what is not finite.
                return torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[type_name.upper()]))
        except NotImplementedError:
            raise WorkbenchError(
                f"{name} in {self.path} is {type_name}, which the gguf package cannot decode. Evaluate it in llama.cpp."
            ) from None


def _parts(path: Path, count: object) -> list[Path]:
    part = PART.fullmatch(path.name)
    if not part or int(part[3]) != count:
        raise WorkbenchError(
            f"{path} is one of {count} parts, which are found by names that end like -00001-of-00002.gguf. "
            "Give the parts their names back."
        )
    paths = [path.with_name(f"{part[1]}-{number + 1:05}-of-{part[3]}.gguf") for number in range(int(part[3]))]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise WorkbenchError(f"{missing} is missing, and is one of the model's {count} parts. Download it too.")
    return paths
