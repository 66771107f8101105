"""Choosing the kernels of rounding for a device. Compiled ones replace the torch reference if they match it."""

import threading
from functools import cache

import torch

from workbench.errors import first_line, warn
from workbench.schemes.grids import TORCH, Kernels

_choosing = threading.Lock()  # The writer's threads all ask at once.


def kernels_for(device: torch.device) -> Kernels:
    with _choosing:
        return _checked(device)


def compiled_kernels(device: torch.device) -> Kernels:
    """Not yet compared with the reference."""
    if device.type == "cuda":
        from workbench.schemes.triton_kernels import TritonKernels

        return TritonKernels()
    from workbench.schemes.cpu_kernels import NumbaKernels

    return NumbaKernels()


@cache
def _checked(device: torch.device) -> Kernels:
    from workbench.schemes.kernel_check import require_reference_results

    if device.type not in ("cpu", "cuda"):
        return TORCH
    try:
        require_reference_results(kernels := compiled_kernels(device), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A missing library, a missing C compiler and an old card each fail in their own way.
        warn(
            f"The compiled kernels do not work on {device} ({type(error).__name__}: {first_line(error)}). "
            "Rounding uses torch's operations instead, which give the same quality and are several times slower."
        )
        return TORCH
    return kernels
