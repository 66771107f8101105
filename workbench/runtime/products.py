"""The precision of float32 matrix products: never TF32, which Cholesky's factors and a small KL cannot bear."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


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
