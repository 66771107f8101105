"""Rounded layers on disk, so that search, checkpoint and baselines share the very same weights.

A file has one line of JSON, and then the bytes of the arrays that it lists.
"""

import json
from pathlib import Path
from typing import IO, NamedTuple

import torch

from workbench.checkpoint.decoding import bytes_of
from workbench.checkpoint.layout import Layer
from workbench.runtime.cache import BackgroundWriter, Cache, is_sound
from workbench.schemes.grids import Grid, Quantized, Scales, pack, unpack
from workbench.util.content import content_key
from workbench.util.files import digest


class Record(NamedTuple):
    kl_ratio: float  # This rounding's KL over rtn's.
    fallback: str | None  # Why the Hessians were not used.


class RoundedLayerCache:
    def __init__(self, cache: Cache, key: str, name: str) -> None:
        self.folder = cache.evictable_folder(key, name)
        self.writer = BackgroundWriter()  # What was put can be read once it has finished.
        self._checked: set[Path] = set()
        self._code: dict[type, str] = {}  # The key of each class of grid.

    def record(self, layer: Layer, grid: Grid) -> Record | None:
        if not self._holds(path := self._path(layer, grid)):
            return None
        with path.open("rb") as stream:
            return Record(*json.loads(stream.readline())["record"])

    def put(self, layer: Layer, quantized: Quantized, record: Record) -> None:
        tensors = {"codes": pack(quantized.codes, quantized.grid.code_bits), **quantized.scales._asdict()}
        arrays = {name: tensor.contiguous().cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
        header = {"record": record, "arrays": {name: (x.dtype.name, x.shape) for name, x in arrays.items()}}
        path = self._path(layer, quantized.grid)
        self.writer.write(path, [f"{json.dumps(header)}\n".encode(), *(array.tobytes() for array in arrays.values())])
        self._checked.add(path)

    def get(self, layer: Layer, grid: Grid, device: torch.device, rows: range | None = None) -> Quantized | None:
        if not self._holds(path := self._path(layer, grid)):
            return None
        with path.open("rb") as stream:
            specs, rows = json.loads(stream.readline())["arrays"], rows or range(layer.rows)
            tensors = {name: _read_rows(stream, dtype, shape, rows, device) for name, (dtype, shape) in specs.items()}
        return Quantized(grid, unpack(tensors.pop("codes"), grid.code_bits), Scales(**tensors))

    def _holds(self, path: Path) -> bool:
        """The whole file is checked once, since the writer reads it in many runs of rows."""
        if path not in self._checked and is_sound(path):
            self._checked.add(path)
        return path in self._checked and path.exists()

    def _path(self, layer: Layer, grid: Grid) -> Path:
        """Targets that have the same grid share the file."""
        if (kind := type(grid)) not in self._code:
            self._code[kind] = content_key(kind)
        return self.folder / f"{digest(layer.name, grid.scheme, repr(grid), self._code[kind])}.bank"


def _read_rows(stream: IO[bytes], dtype: str, shape: list[int], rows: range, device: torch.device) -> torch.Tensor:
    """Read some rows of the array that comes next. The stream is left at its end."""
    pinned = device.type == "cuda"  # So that the copy does not wait for the device.
    found = torch.empty(len(rows), *shape[1:], dtype=getattr(torch, dtype), device="cpu", pin_memory=pinned)
    start, a_row = stream.tell(), found[0].nbytes
    stream.seek(start + rows.start * a_row)
    stream.readinto(bytes_of(found))  # type: ignore[attr-defined]
    stream.seek(start + shape[0] * a_row)
    return found.to(device, non_blocking=pinned)
