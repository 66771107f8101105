"""Tensors as the bytes that files hold."""

import torch
from torch import Tensor

from workbench.checkpoint.header import DTYPES, TensorInfo, checked_tensor

_NAMES = {torch_name: name for name, (torch_name, _) in DTYPES.items()}


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name][0])


def info_of(name: str, tensor: Tensor) -> TensorInfo:
    """The header entry that a file would have for a tensor."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return checked_tensor("The model", name, _NAMES.get(dtype, dtype), tuple(tensor.shape), "")


def host_buffer(shape: tuple[int, ...], dtype: str, pinned: bool = False) -> Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device="cpu", pin_memory=pinned)


def copied_run(tensor: Tensor, start: int, shape: tuple[int, ...], pinned: bool) -> Tensor:
    """A run of a tensor's elements, on the host. Always a copy, since callers work in place."""
    result = torch.empty(shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned)
    return result.copy_(tensor.detach().reshape(-1)[start : start + result.numel()].view(shape))


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, not a copy."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data
