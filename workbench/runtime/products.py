"""float32 matrix products: never in TF32, which Cholesky's factors and a small KL cannot bear, and at full speed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
_BY_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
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
    """For weights that are not trained."""

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad or not _suits_onednn(input, self.weight.T):
            return super().forward(input)
        output = _Projection.apply(input, self.weight)
        return output if self.bias is None else output + self.bias


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return product(x, weight.T).detach()  # Not a view, so that a model may change it in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return product(gradient, context.saved_tensors[0]), None


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (_BY_ONEDNN and left.is_cpu and left.dtype == right.dtype == torch.float32 and left.ndim > 1):
        return False
    one = right.ndim == 2 or (right.ndim == left.ndim == 3 and len(left) == len(right) == 1)
    return one and left.numel() * right.shape[-1] >= _FEWEST_TERMS
