"""Activations kept in memory up to an allowance, and on disk beyond it."""

import os
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import IO

import torch
from torch import Tensor

from workbench.checkpoint.reader import bytes_of
from workbench.util.files import cache_folder

Kept = Callable[[], Tensor]


class ActivationStore:
    """A tensor's place is free again as soon as nothing refers to the function that fetches it."""

    def __init__(self, allowance: float) -> None:
        self.allowance = allowance
        self._holes: dict[int, list[int]] = {}  # By size: places in the file that can be used again.

    def keep(self, tensor: Tensor) -> Kept:
        size, shape, dtype, device = tensor.nbytes, tensor.shape, tensor.dtype, tensor.device
        if size <= self.allowance or tensor.requires_grad:

            def held() -> Tensor:
                return tensor

            self._allow(-size)
            weakref.finalize(held, self._allow, size)
            return held

        holes = self._holes.setdefault(size, [])
        place = self._file.seek(holes.pop()) if holes else self._file.seek(0, os.SEEK_END)
        self._file.write(bytes_of(tensor.contiguous().cpu()))

        def spilled() -> Tensor:
            result = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
            self._file.seek(place)
            self._file.readinto(bytes_of(result))  # type: ignore[attr-defined]
            return result.to(device, non_blocking=device.type == "cuda")

        weakref.finalize(spilled, holes.append, place)
        return spilled

    def _allow(self, size: int) -> None:
        self.allowance += size

    @cached_property
    def _file(self) -> IO[bytes]:
        """Nameless, so that a killed run leaves nothing. Not in /tmp, which is often memory itself."""
        file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
