"""A stand-in for a GPU: the product's own code runs on meta tensors, and what it asks of them is counted.

Meta tensors have shapes and no values. Whatever the host reads back from them is 1, and routers share tokens evenly.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workbench.runtime.hardware import H100, Hardware
from workbench.runtime.settings import Runtime
from workbench.schemes.triton_kernels import TritonKernels, search_codewords, solve_panel

aten = torch.ops.aten
META = torch.device("meta")
_BUS = 12e9  # Bytes a second between host and device, from memory that is not pinned.
_A_COLUMN = 1.5e-6  # Seconds that a program of the column loop takes for one: it waits for memory each time.
_PROGRAMS_AT_ONCE = 2048
_SOLVER_SHARE = 0.25  # Of the speed of products, that factorisations and triangular solves reach.
_NO_KERNEL = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh", "detach_", "set_")


@dataclass
class Counts:
    launches: float = 0
    waits: float = 0
    operations: float = 0  # In products and factorisations.
    peak_bytes: float = 0
    seconds: float = 0  # Modelled. Between two waits the host and the device work side by side.


@dataclass(frozen=True)
class PretendedRuntime(Runtime):
    memory: int = field(default=0, kw_only=True)

    @property
    def device(self) -> torch.device:
        return META

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    def hardware(self) -> Hardware:
        return Hardware("cuda", self.dtype.itemsize, self.memory, self.memory, 2**50)


class PretendedGpu(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._counts, self._host, self._device = Counts(), 0.0, 0.0
        self._live: dict[int, int] = {}
        self._held = 0

    @contextmanager
    def stage(self) -> Iterator[Counts]:
        self._counts = Counts(peak_bytes=self._held)
        with self, ExitStack() as stack:
            stack.enter_context(mock.patch("workbench.schemes.kernels._checked", lambda _: _CountedKernels(self)))
            stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", _flash_attention))
            stack.enter_context(mock.patch("workbench.schemes.kernels._checked_on", lambda kernels, _: kernels))
            stack.callback(self._drain)
            yield self._counts

    def launch(self, seconds: float, operations: float = 0) -> None:
        self._counts.launches += 1
        self._counts.operations += operations
        self._host, self._device = self._host + H100.launch, self._device + seconds

    def _drain(self) -> None:
        self._counts.seconds += max(self._host, self._device)
        self._host = self._device = 0.0

    def _wait(self, size: int) -> None:
        self._drain()
        self._counts.waits += 1
        self._counts.seconds += H100.wait + size / _BUS

    def __torch_dispatch__(self, op: Any, _: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name in ("_local_scalar_dense", "equal") and args[0].is_meta:
            self._wait(0)
            return True if name == "equal" else torch.ones((), dtype=args[0].dtype).item()
        if name in ("_to_copy", "copy_") and (moved := self._moved(name, args, kwargs)) is not None:
            return moved
        if name == "bincount" and args[0].is_meta:
            self._wait(0)  # For the largest value.
            count = kwargs.get("minlength") or args[2]
            self._wait(8 * count)
            return torch.tensor([len(own) for own in torch.arange(len(args[0])).tensor_split(count)])
        result = op(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_meta]
        self._hold(outputs)
        if outputs and not op.is_view and name not in _NO_KERNEL and any(x.numel() for x in outputs):
            operations, speed = _arithmetic(name, inputs, outputs[0])
            read = outputs if name in ("embedding", "index_select", "index") else inputs
            moved_bytes = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in (*read, *outputs))
            self.launch(max(operations / speed, moved_bytes / H100.memory), operations)
        return result

    def _moved(self, name: str, args: tuple, kwargs: dict) -> Tensor | None:
        """The result of a copy between the host and the device. None for any other."""
        if name == "copy_":
            result, source, queued = args[0], args[1], args[2:] == (True,) or kwargs.get("non_blocking")
        else:
            source, queued, device = args[0], kwargs.get("non_blocking"), kwargs.get("device") or args[0].device
            result = torch.ones((), dtype=kwargs.get("dtype") or source.dtype, device=device).expand(source.shape)
        if source.is_meta == result.is_meta:
            return None
        # The product pins, and so queues, what it reads from files only where the device is called cuda.
        if queued or (result.is_meta and source.nbytes > 2**20):
            self.launch(source.nbytes / _BUS)
        else:
            self._wait(source.nbytes)
        if name == "_to_copy":
            self._hold([result := result.contiguous()])
        return result

    def _hold(self, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if tensor.is_meta):
            if storage._cdata not in self._live:
                self._live[storage._cdata] = storage.nbytes()
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage._cdata)
        self._counts.peak_bytes = max(self._counts.peak_bytes, self._held)

    def _free(self, storage: int) -> None:
        self._held -= self._live.pop(storage)


class _CountedKernels(TritonKernels):
    def __init__(self, gpu: PretendedGpu) -> None:
        self._gpu = gpu

    def launch(self, kernel: Any, programs: tuple[int, ...], arguments: tuple, constants: dict, warps: int) -> None:
        if kernel is solve_panel:
            columns, operations = arguments[0].shape[1], 3 * arguments[0].numel() * self.panel
            self._gpu.launch(columns * _A_COLUMN * math.ceil(math.prod(programs) / _PROGRAMS_AT_ONCE), operations)
        elif kernel is search_codewords:
            operations = 3 * arguments[0].numel() * arguments[1].shape[1] * len(arguments[4])
            self._gpu.launch(2 * operations / H100.float32, operations)
        else:
            operations = 20 * arguments[0].numel() * len(arguments[2])
            self._gpu.launch(2 * operations / H100.float32, operations)


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, **_: Any) -> Tensor:
    """As on CUDA. For meta tensors torch would take the path that holds all scores."""
    return aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]


def _arithmetic(name: str, inputs: list[Tensor], output: Tensor) -> tuple[float, float]:
    """Operations, and how many of them a second."""
    speed = H100.bfloat16 if output.dtype == torch.bfloat16 else H100.float32
    if name.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm", "mv"):
        return 2 * output.numel() * inputs[-2].shape[-1], speed
    if name == "linalg_cholesky_ex":
        return output.numel() * output.shape[-1] / 3, speed * _SOLVER_SHARE
    if name == "linalg_solve_triangular":
        return output.numel() * inputs[0].shape[-1], speed * _SOLVER_SHARE
    if "flash_attention" in name:
        return (5 if "backward" in name else 2) * output.numel() * inputs[2].shape[2], speed / 2
    return 0, speed
