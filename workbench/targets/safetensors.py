"""Safetensors as the container of written checkpoints.

Which shard a layer goes to depends on the model alone, and each header entry has a reserved length (the format
allows trailing spaces). That makes the size an exact sum over the layers.
"""

import functools
import json
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from workbench.checkpoint.header import DTYPES, TensorInfo
from workbench.checkpoint.layout import Layout
from workbench.checkpoint.repository import Repository
from workbench.checkpoint.tensor_files import INDEX, SafetensorsFiles, TensorFiles
from workbench.targets.container import Container, FileLayout, TensorSpec

SHARD_WEIGHTS = 5_000_000_000
_HEADER_OPENING = '{"__metadata__":{"format":"pt"}'
_HEADER_FRAME_BYTES = 32  # The opening and the closing brace.
_WIDEST_OFFSET = 10**12 - 1


class Safetensors(Container):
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
        if len(files.headers) == 1:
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
