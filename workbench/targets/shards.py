"""The arithmetic of written safetensors files.

A checkpoint's size is an exact sum over its layers, which the allocator relies on: which shard a layer goes
to depends on the model alone, and each header entry has a reserved length (the format allows trailing spaces).
"""

import functools
import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from workbench.checkpoint.header import DTYPES
from workbench.checkpoint.layout import Layout

SHARD_WEIGHTS = 5_000_000_000
HEADER_OPENING = '{"__metadata__":{"format":"pt"}'
HEADER_FRAME_BYTES = 32  # The opening and the closing brace.
_WIDEST_OFFSET = 10**12 - 1


class TensorSpec(NamedTuple):
    """A tensor to be written, or one slot of a tensor that stacks several layers."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    slot: int = 0
    slots: int | None = None
    file: str | None = None  # A file of its own, outside the shards.
    row_axis: int | None = 0  # Along which runs of the layer's rows join. None: every run gives the whole tensor.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if self.slots is None else (self.slots, *self.shape)

    def header_entry(self, start: int, end: int) -> str:
        shape = ",".join(map(str, self.whole_shape))
        fields = f'"dtype":"{self.dtype}","shape":[{shape}],"data_offsets":[{start},{end}]'
        return f",{json.dumps(self.name)}:{{{fields}}}"

    @property
    def header_bytes(self) -> int:
        """A multiple of 8, so that the data stays aligned."""
        return 0 if self.slot else -(-len(self.header_entry(_WIDEST_OFFSET, _WIDEST_OFFSET)) // 8) * 8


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


def overhead_bytes(layout: Layout, others: Iterable[TensorSpec]) -> int:
    files = {*shard_files(layout).values(), *(spec.file for spec in others if spec.file)}
    return len(files) * (8 + HEADER_FRAME_BYTES)
