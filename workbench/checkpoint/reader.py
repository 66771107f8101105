"""Lazy reads of single tensors and layers."""

import threading

import torch

from workbench.checkpoint.header import DTYPES, TensorInfo, read_header
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.source import Source
from workbench.errors import WorkbenchError


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name][0])


class Reader:
    """Reads with plain file calls: a memory map would count whole shards towards the process's memory."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._located: dict[str, TensorInfo] = {}
        self._lock = threading.Lock()

    def tensor(self, name: str) -> torch.Tensor:
        """As stored."""
        return self.part(name, 0, self.source.tensors[name].shape)

    def stored(self, layer: Layer) -> torch.Tensor:
        """A layer's matrix in the source's own dtype and orientation."""
        if layer.stack_row is None or layer.expert is None:
            return self.tensor(layer.tensor)
        first_row = layer.expert * self.source.tensors[layer.tensor].shape[1] + layer.stack_row
        return self.part(layer.tensor, first_row * layer.columns, (layer.rows, layer.columns))

    def weight(self, layer: Layer, device: torch.device | None = None) -> torch.Tensor:
        """float32 [rows, columns]."""
        stored = self.stored(layer)
        require_finite(stored, layer.tensor)
        return (stored.T if layer.transposed else stored).to(device).float().contiguous()

    def _locate(self, name: str) -> TensorInfo:
        with self._lock:
            if name not in self._located:
                info = self.source.tensors[name]
                if self.source.on_hub:  # Headers read over the network have no file positions.
                    self.source.fetch(info.file)
                    self._located |= {t.name: t for t in read_header(self.source.folder, info.file)}
                else:
                    self._located[name] = info
            return self._located[name]

    def part(self, name: str, first_element: int, shape: tuple[int, ...]) -> torch.Tensor:
        """A run of a tensor's elements."""
        info = self._locate(name)
        result = torch.empty(shape, dtype=torch_dtype(info.dtype), device="cpu")
        with (self.source.folder / info.file).open("rb") as stream:
            stream.seek(info.start + first_element * result.element_size())
            if result.nbytes and stream.readinto(bytes_of(result)) != result.nbytes:
                raise WorkbenchError(f"{info.file} was cut short while being read. Download it again.")
        return result


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def require_finite(tensor: torch.Tensor, name: str) -> None:
    if tensor.is_floating_point() and tensor.numel() and not all(map(torch.isfinite, torch.aminmax(tensor))):
        raise WorkbenchError(f"{name} holds NaN or infinite values. Get an undamaged copy of the model.")
