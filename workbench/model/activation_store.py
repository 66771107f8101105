"""Activations held on their device up to a limit, then in the host's memory, and then on disk."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO, NamedTuple

import torch
from torch import Tensor

from workbench.checkpoint.buffers import bytes_of
from workbench.runtime.cache import Cache


class Activation(NamedTuple):
    """A stored tensor. Whoever holds it calls `release` once, after which its room is used again."""

    get: Callable[[], Tensor]
    release: Callable[[], None]


class ActivationStore:
    def __init__(self, limit: float, host_limit: float, cache: Cache) -> None:
        self.limit, self.host_limit, self._cache = limit, host_limit, cache
        self.held_bytes = self.host_bytes = self.file_bytes = 0
        self._holes: dict[int, list[int]] = {}  # By size: places in the file that can be used again.
        self._file: IO[bytes] | None = None

    def put(self, tensor: Tensor) -> Activation:
        if self.held_bytes + tensor.nbytes <= self.limit or tensor.requires_grad:
            self._count(tensor.nbytes)
            return Activation(lambda: tensor, partial(self._count, -tensor.nbytes))
        return self._on_host(tensor) if self.host_bytes + tensor.nbytes <= self.host_limit else self._on_disk(tensor)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _count(self, size: int) -> None:
        self.held_bytes += size

    def _count_on_host(self, size: int) -> None:
        self.host_bytes += size

    def _on_host(self, tensor: Tensor) -> Activation:
        # Both copies are queued in order with the device's work, so neither waits for it.
        held = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        held.copy_(tensor, non_blocking=True)
        self._count_on_host(held.nbytes)
        get = partial(held.to, tensor.device, non_blocking=True)
        return Activation(get, partial(self._count_on_host, -held.nbytes))

    def _on_disk(self, tensor: Tensor) -> Activation:
        # Nameless, so that a killed run leaves nothing. Not in /tmp, which is often memory itself.
        file = self._file = self._file or tempfile.TemporaryFile(dir=self._cache.folder())  # noqa: SIM115
        shape, dtype, device, holes = (
            tensor.shape,
            tensor.dtype,
            tensor.device,
            self._holes.setdefault(tensor.nbytes, []),
        )
        place = file.seek(holes.pop()) if holes else file.seek(0, os.SEEK_END)
        self.file_bytes = max(self.file_bytes, place + file.write(bytes_of(tensor.contiguous().cpu())))

        def get() -> Tensor:
            result = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
            file.seek(place)
            file.readinto(bytes_of(result))  # type: ignore[attr-defined]
            return result.to(device, non_blocking=device.type == "cuda")

        return Activation(get, partial(holes.append, place))
