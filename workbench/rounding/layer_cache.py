"""Rounded layers on disk, so that search, checkpoint and baselines share the very same weights."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from workbench.checkpoint.layout import Layer
from workbench.runtime.cache import Cache
from workbench.schemes.grids import Grid, Quantized, Scales
from workbench.schemes.packing import pack, unpack
from workbench.schemes.scheme import Scheme
from workbench.util.files import digest, replacing


class Record(NamedTuple):
    kl_ratio: float | None  # This rounding's KL over rtn's, if it was measured.
    fallback: str | None  # Why the Hessians could not be used.


class RoundedLayerCache:
    def __init__(self, cache: Cache, analysis: str, name: str) -> None:
        self.folder = cache.evictable_folder(analysis, name)

    def record(self, layer: Layer, scheme: Scheme) -> Record | None:
        try:
            with safe_open(self._path(layer, scheme), "np") as file:
                return Record(*json.loads(file.metadata()["record"]))
        except (OSError, SafetensorError):
            return None

    def put(self, layer: Layer, quantized: Quantized, record: Record) -> None:
        scheme = quantized.grid.scheme
        tensors = {"codes": pack(quantized.codes, scheme.bits), **quantized.scales._asdict()}
        kept = {name: tensor.cpu().contiguous() for name, tensor in tensors.items() if tensor is not None}
        with replacing(self._path(layer, scheme)) as draft:
            save_file(kept, draft, {"record": json.dumps(record)})

    def get(self, layer: Layer, grid: Grid, device: torch.device, rows: range | None = None) -> Quantized | None:
        path, rows = self._path(layer, grid.scheme), rows or range(layer.rows)
        if not path.exists():
            return None
        with safe_open(path, "np") as file:
            names = file.keys()
            arrays = {name: file.get_slice(name)[rows.start : rows.stop] for name in names}
        tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        return Quantized(grid, unpack(tensors.pop("codes"), grid.scheme.bits), Scales(**tensors))

    def _path(self, layer: Layer, scheme: Scheme) -> Path:
        return self.folder / f"{digest(layer.name, scheme)}.bank"
