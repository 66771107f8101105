"""The files that hold a checkpoint's tensors.

A checkpoint's size must be an exact sum over its tensors, which the allocator relies on. So a container says what
each tensor adds besides its data, and what the files take whatever the recipe.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.tensor_files import TensorFiles


class Scatter(NamedTuple):
    """Some rows of a layer, each with a place of its own in a tensor."""

    rows: Sequence[int]  # Ascending.
    places: Sequence[int]  # Counted over all axes of the tensor but the last.
    whole_shape: tuple[int, ...]
    is_first: bool

    def within(self, run: range | None) -> slice:
        """Of `rows` and `places`, for a run of the layer's rows."""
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
        """Among the specs of one tensor."""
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
        """By name, the JSON files that tell loaders where the tensors are."""
        return {}

    @abstractmethod
    def is_in(self, repository: Repository) -> bool:
        """Whether a checkpoint has files of this kind."""

    @abstractmethod
    def open(self, repository: Repository, unindexed: Iterable[str] = ()) -> TensorFiles:
        """For reading what was written."""
