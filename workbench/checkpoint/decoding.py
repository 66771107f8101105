"""Between the bytes that files hold and tensors, also from FP8, FP4 and INT4."""

import torch
from torch import Tensor

from workbench.checkpoint.header import DTYPES, TensorInfo, checked_tensor

# Tensors as the bytes that files hold.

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


# FP8, FP4 and INT4 bytes to float32, on any device.

E2M1_LEVELS = [sign * value for sign in (1, -1) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_E2M1_PAIRS = [(E2M1_LEVELS[byte & 15], E2M1_LEVELS[byte >> 4]) for byte in range(256)]
# The smallest magnitude that is NaN or infinite.
_NOT_FINITE = {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C}


def scale_values(stored: Tensor) -> Tensor:
    """A one-byte scale is an exponent, except NVFP4's."""
    is_float = stored.element_size() > 1 or stored.dtype == torch.float8_e4m3fn
    return stored.float() if is_float else (stored.view(torch.uint8).float() - 127).exp2_()


def fp8_is_finite(data: Tensor, dtype: str) -> bool:
    limit = _NOT_FINITE[dtype]
    return bool(data.view(torch.int8).max() < limit and data.view(torch.uint8).max() < limit + 0x80)


def nibbles(data: Tensor) -> Tensor:
    """Return the two halves of each byte of uint8 [..., bytes], the low one first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def decode_int4(data: Tensor, scales: Tensor, zeros: Tensor | float) -> Tensor:
    """`data` is uint8 [rows, bytes], and `scales` and `zeros` are float32 [rows, groups, 1]."""
    return nibbles(data).float().unflatten(1, (scales.shape[1], -1)).sub_(zeros).mul_(scales).flatten(1)


def decode(data: Tensor, dtype: str, scales: Tensor, block_columns: int) -> Tensor:
    """`data` is uint8 [rows, bytes] of FP8 or else of E2M1 pairs, and `scales` is float32 [rows, blocks]."""
    # FP8 bits are shifted into float16's places, which is about three times as fast as torch's own cast.
    if dtype == "F8_E4M3":
        halves = data.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        values, scales = halves.view(torch.float16).float(), scales * 256  # The exponent biases differ by 8.
    elif dtype == "F8_E5M2":
        values = data.view(torch.int8).short().bitwise_left_shift_(8).view(torch.float16).float()
    else:
        values = torch.tensor(_E2M1_PAIRS, device=data.device).index_select(0, data.flatten().int()).view(len(data), -1)
    if values.shape[1] % block_columns:
        return values.mul_(scales.repeat_interleave(block_columns, 1)[:, : values.shape[1]])
    return values.unflatten(1, (-1, block_columns)).mul_(scales[..., None]).flatten(1)
