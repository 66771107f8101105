"""The files that hold a checkpoint's tensors.

A checkpoint's size must be an exact sum over its tensors, which the allocator relies on. So a container says what
each tensor adds besides its data, and what the files take whatever the recipe.
"""

import functools
import json
import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.tensor_files import INDEX, SafetensorsFiles, TensorFiles


class Scatter(NamedTuple):
    """Some rows of a layer, each with a place of its own in a tensor."""

    rows: Sequence[int]  # Ascending.
    places: Sequence[int]  # Counted over all axes of the tensor but the last.
    whole_shape: tuple[int, ...]
    is_first: bool

    def within(self, run: range | None) -> slice:
        """Return the part of `rows` and `places`, for a run of the layer's rows."""
        return (
            slice(None) if run is None else slice(bisect_left(self.rows, run.start), bisect_left(self.rows, run.stop))
        )


class TensorSpec(NamedTuple):
    """A tensor to be written, or one slot of a tensor that stacks several layers."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    slot: int = 0
    slots: int | None = None
    file: str | None = None  # A file of its own, outside the shards.
    row_axis: int | None = 0  # Along which runs of the layer's rows join. None: every run gives the whole tensor.
    turns: int = 1  # How many layers share a slot, a row of each in turn.
    turn: int = 0
    scatter: Scatter | None = None  # In place of slots and turns.
    block_type: str | None = None  # What the bytes hold, for a container that records it.

    @property
    def is_first(self) -> bool:
        """Whether it is the first among the specs of one tensor."""
        return self.scatter.is_first if self.scatter else not (self.slot or self.turn)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        if self.scatter:
            return self.scatter.whole_shape
        return self.shape if self.slots is None else (self.slots, self.turns * self.shape[0], *self.shape[1:])


class FileLayout(NamedTuple):
    headers: dict[str, bytes]  # By file: all that comes before its first tensor.
    tensors: dict[str, TensorInfo]  # As they will lie in the files.
    sizes: dict[str, int]  # By file. Bytes that no header or tensor takes are zeros.


class Container(ABC):
    file_name: str | None = None  # What we call the file, if one file holds a whole model.

    def is_named_as_ours(self, file: str) -> bool:
        return file == self.file_name

    def find(self, place: Path) -> Path | None:
        """Return such a file, if `place` is one or holds one."""
        return None

    @abstractmethod
    def entry_bytes(self, spec: TensorSpec) -> int:
        """What a tensor takes besides its data: its entry in a header, and any padding."""

    @abstractmethod
    def frame_bytes(self, layout: Layout, others: Iterable[TensorSpec]) -> int:
        """What the files take besides their tensors and entries. `others` may name files of their own."""

    @abstractmethod
    def lay_out(self, layout: Layout, specs: Iterable[tuple[int | None, TensorSpec]]) -> FileLayout:
        """Give a place to each tensor. Each comes with its block, and a stacked one comes once."""

    def index_files(self, files: FileLayout, unindexed: Collection[str]) -> dict[str, Any]:
        """Return, by name, the JSON files that tell loaders where the tensors are."""
        return {}

    @abstractmethod
    def is_in(self, repository: Repository) -> bool:
        """Whether a checkpoint has files of this kind."""

    @abstractmethod
    def open(self, repository: Repository, unindexed: Iterable[str] = ()) -> TensorFiles:
        """Open the files for reading what was written."""


# Safetensors as the container of written checkpoints.
#
# Which shard a layer goes to depends on the model alone, and each header entry has a reserved length (the format
# allows trailing spaces). That makes the size an exact sum over the layers.

SHARD_WEIGHTS = 5_000_000_000
_HEADER_OPENING = '{"__metadata__":{"format":"pt"}'
_HEADER_FRAME_BYTES = 32  # The opening and the closing brace.
_WIDEST_OFFSET = 10**12 - 1


class Safetensors(Container):
    def __init__(self, always_indexed: bool = False) -> None:
        """With `always_indexed`, a checkpoint of one file has an index too."""
        self._always_indexed = always_indexed

    def entry_bytes(self, spec: TensorSpec) -> int:
        """A multiple of 8, so that the data stays aligned."""
        return -(-len(_header_entry(spec, _WIDEST_OFFSET, _WIDEST_OFFSET)) // 8) * 8

    def frame_bytes(self, layout: Layout, others: Iterable[TensorSpec]) -> int:
        files = {*shard_files(layout).values(), *(spec.file for spec in others if spec.file)}
        return len(files) * (8 + _HEADER_FRAME_BYTES)

    def lay_out(self, layout: Layout, specs: Iterable[tuple[int | None, TensorSpec]]) -> FileLayout:
        shards, laid_out = shard_files(layout), FileLayout({}, {}, {})
        by_file: dict[str, list[TensorSpec]] = {file: [] for file in shards.values()}
        for block, spec in specs:
            by_file.setdefault(spec.file or shards[block], []).append(spec)
        for file, own in by_file.items():
            length = _HEADER_FRAME_BYTES + sum(map(self.entry_bytes, own))
            entries, offset = [], 0
            for spec in sorted(own, key=lambda spec: -DTYPES[spec.dtype][1]):  # Widest first keeps all aligned.
                tensor = TensorInfo(spec.name, spec.dtype, spec.whole_shape, file, 8 + length + offset)
                laid_out.tensors[spec.name] = tensor
                entries.append(_header_entry(spec, offset, offset + tensor.nbytes))
                offset += tensor.nbytes
            header = f"{_HEADER_OPENING}{''.join(entries)}}}".encode().ljust(length)
            laid_out.headers[file], laid_out.sizes[file] = length.to_bytes(8, "little") + header, 8 + length + offset
        return laid_out

    def index_files(self, files: FileLayout, unindexed: Collection[str]) -> dict[str, Any]:
        if len(files.headers) == 1 and not self._always_indexed:
            return {}
        listed = sorted(tensor for tensor in files.tensors.values() if tensor.file not in unindexed)
        total, places = sum(tensor.nbytes for tensor in listed), {tensor.name: tensor.file for tensor in listed}
        return {INDEX: {"metadata": {"total_size": total}, "weight_map": places}}

    def is_in(self, repository: Repository) -> bool:
        return any(file.endswith(".safetensors") for file in repository.files)

    def open(self, repository: Repository, unindexed: Iterable[str] = ()) -> TensorFiles:
        return SafetensorsFiles(repository, unindexed)


def _header_entry(spec: TensorSpec, start: int, end: int) -> str:
    shape = ",".join(map(str, spec.whole_shape))
    fields = f'"dtype":"{spec.dtype}","shape":[{shape}],"data_offsets":[{start},{end}]'
    return f",{json.dumps(spec.name)}:{{{fields}}}"


@functools.lru_cache(maxsize=4)
def shard_files(layout: Layout) -> dict[int | None, str]:
    """The file of each block. Whatever lies outside the blocks (None) goes into the last."""
    weights = Counter[int]()
    for layer in layout.layers:
        if layer.block is not None:
            weights[layer.block] += layer.weights
    numbers: dict[int | None, int] = {}
    count, filled = 1, 0
    for block in sorted(weights):
        if filled and filled + weights[block] > SHARD_WEIGHTS:
            count, filled = count + 1, 0
        numbers[block], filled = count, filled + weights[block]
    numbers[None] = count
    if count == 1:
        return dict.fromkeys(numbers, "model.safetensors")
    return {block: f"model-{number:05}-of-{count:05}.safetensors" for block, number in numbers.items()}
