"""Where tensors live, and in which precision."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from workbench.errors import WorkbenchError
from workbench.runtime.distributed import ALONE, Ranks
from workbench.runtime.hardware import Hardware, free_host_memory

_OUTSIDE_THE_POOL = 1_000_000_000  # Bytes that are left for cuSOLVER and Triton.


def choose_device(name: str, ranks: Ranks = ALONE) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [kind for kind, present in available.items() if present]
    wanted = name.lower()
    kind, _, index = wanted.partition(":")
    if wanted == "auto":
        kind = wanted = usable[0]
    if wanted == "cuda" and ranks.size > 1:
        index = str(ranks.local_rank)
        wanted = f"cuda:{index}"
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (index and not (index.isdecimal() and int(index) < count)):
        raise WorkbenchError(f"The device {wanted!r} is not available. Use auto or {', '.join(usable)}.")
    return torch.device(wanted)


def compute_dtype(device: torch.device, forced: str) -> torch.dtype:
    """bfloat16 where it is fast, else float32. `forced` is the value of WORKBENCH_DTYPE."""
    if forced:
        if forced not in ("float32", "bfloat16"):
            raise WorkbenchError(f"WORKBENCH_DTYPE is {forced!r}. Set it to float32 or bfloat16.")
        return getattr(torch, forced)
    if device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = device.type == "cpu" and getattr(torch.cpu, "_is_amx_tile_supported", bool)()
    return torch.bfloat16 if fast else torch.float32


def chunk_rows(columns: int, device: torch.device) -> int:
    """Rows to work on at a time. On a CPU, a chunk that stays in cache through all steps is several times faster."""
    return max(1, (2**18 if device.type == "cpu" else 2**26) // columns)


@cache
def constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return the values in float32. They are made once, since a copy to a GPU waits for all the work before it."""
    return torch.tensor(values, dtype=torch.float32, device=device)


def free_memory(device: torch.device, ranks: Ranks) -> int:
    """Bytes that this process can still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return max(1, torch.cuda.mem_get_info(device)[0] + cached - _OUTSIDE_THE_POOL)
    return free_host_memory() // ranks.local_size


def hardware_of(device: torch.device, dtype: torch.dtype, limit: int | None, ranks: Ranks) -> Hardware:
    free = limit or free_memory(device, ranks)
    if device.type != "cuda":
        return Hardware(device.type, dtype.itemsize, free, free, 0, torch.get_num_threads())
    total = limit or torch.cuda.get_device_properties(device).total_memory
    return Hardware(device.type, dtype.itemsize, free, total, free_host_memory() // ranks.local_size)


def solving_device(device: torch.device) -> torch.device:
    """Return the device where layers are rounded.

    Apple's GPUs lack parts of LAPACK and have no kernel, and share the CPU's memory.
    """
    return torch.device("cpu") if device.type == "mps" else device


def return_freed_memory() -> None:
    """glibc and torch's pool keep what one stage has freed.

    The next stage's tensors would come on top of it, and cuSOLVER, Triton and other processes cannot use the pool.
    """
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


# Libraries that allocate outside torch's pool report a full device as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(r"(CUDA|MPS)\b.*out of memory|_ALLOC_FAILED|cusolverDnCreate")


def is_out_of_memory(error: Exception) -> bool:
    said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return bool(said) or isinstance(error, torch.OutOfMemoryError)


@contextmanager
def surviving_oom() -> Iterator[None]:
    """Go on after the block if the device runs out of memory in it."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise


@contextmanager
def plain_attention(device: torch.device) -> Iterator[None]:
    """Keep attention on CUDA in torch's flash and memory-efficient kernels.

    cuDNN's is reported to corrupt generation and gradients (pytorch 193893 and 196678). In float32, grouped heads have
    only the kernel that holds all scores, so there transformers is made to repeat the keys and values.
    """
    if device.type != "cuda":
        yield
        return
    from transformers.integrations import sdpa_attention

    with_cudnn, groups = torch.backends.cuda.cudnn_sdp_enabled(), sdpa_attention.use_gqa_in_sdpa

    def unless_float32(mask: Tensor | None, key: Tensor, *rest: Any) -> bool:
        return key.dtype != torch.float32 and groups(mask, key, *rest)

    torch.backends.cuda.enable_cudnn_sdp(False)
    sdpa_attention.use_gqa_in_sdpa = unless_float32
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(with_cudnn)
        sdpa_attention.use_gqa_in_sdpa = groups


def peak_memory() -> int:
    """The most that this process has held, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cached_rows(matrix: Tensor) -> list[slice]:
    """Runs of rows for a chain of elementwise steps. On a CPU each stays in the cache from one step to the next."""
    step = max(1, 2**18 * torch.get_num_threads() // matrix.shape[1]) if matrix.is_cpu else len(matrix)
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


# float32 matrix products: never in TF32, which Cholesky's factors and a small KL cannot bear, and at full speed.

# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
# With AVX2 it is faster only on few rows, as in sampling text, and there by a third.
_ROWS_BY_CPU = {"AVX512": sys.maxsize, "AVX2": 128} if torch.backends.mkldnn.is_available() else {}
_MOST_ROWS = _ROWS_BY_CPU.get(torch.backends.cpu.get_cpu_capability(), 0)
_FEWEST_TERMS = 2**20
_ROWS = 16  # oneDNN compiles a kernel for each shape, and each expert has another number of tokens.


@contextmanager
def exact_products() -> Iterator[None]:
    """Training scripts often let torch run them in TF32 or bfloat16. Their settings are put back afterwards."""
    # torch 2.9 added a setting for each back end, and the older getter raises once one of those has been used.
    backends: list[Any] = [torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)]
    own = [(backend, backend.fp32_precision) for backend in backends if hasattr(backend, "fp32_precision")]
    overall = "highest"
    with suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in own:
            backend.fp32_precision = precision


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient."""
    if not _suits_onednn(left, right):
        return left @ right
    if right.ndim == 3:
        return product(left[0], right[0])[None]
    rows = left.flatten(0, -2)
    # Other strides take oneDNN's reference loop.
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    padded = pad(rows, (0, 0, 0, spare)) if (spare := -len(rows) % _ROWS) else rows
    found = torch.ops.mkldnn._linear_pointwise(padded, weight, None, "none", [], "")
    return found[: len(rows)].unflatten(0, left.shape[:-1])


def plus_product(start: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`torch.baddbmm`."""
    return product(left, right).add_(start) if _suits_onednn(left, right) else torch.baddbmm(start, left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _suits_onednn(left, right):
        total += product(left, right)
    else:
        total.addmm_(left, right)


class Linear(nn.Linear):
    """This is a Linear that takes the fastest matrix product."""

    def forward(self, input: Tensor) -> Tensor:
        if not _suits_onednn(input, self.weight.T):
            return super().forward(input)
        output = _Projection.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight, x if weight.requires_grad else None)
        return product(x, weight.T).detach()  # Not a view, so that a model may change it in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, x = context.saved_tensors
        by_token = gradient.flatten(0, -2)
        return product(gradient, weight), None if x is None else product(by_token.T.contiguous(), x.flatten(0, -2))


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (_MOST_ROWS and left.is_cpu and left.dtype == right.dtype == torch.float32 and left.ndim > 1):
        return False
    one = right.ndim == 2 or (right.ndim == left.ndim == 3 and len(left) == len(right) == 1)
    return one and left.numel() * right.shape[-1] >= _FEWEST_TERMS and left.numel() <= _MOST_ROWS * left.shape[-1]
