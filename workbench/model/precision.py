"""The precision in which KL is measured, its noise, and the range of the precision that a checkpoint will run in."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.runner import Runner
from workbench.model.weights import Weights
from workbench.text.windows import Windows

_NOISE_WINDOWS = 2


@contextmanager
def float32_runner(model: Model) -> Iterator[Runner]:
    """For measuring KL. The rounding of bfloat16 passes adds more to it than all the layers of an 8-bit model do."""
    with ExitStack() as stack:
        stack.enter_context(_without_tf32())
        if model.runtime.dtype != torch.float32:
            model.unload()
            model = stack.enter_context(closing(model.with_runtime(replace(model.runtime, dtype_name="float32"))))
        yield model.runner


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Training scripts often let torch run float32 products in TF32 or bfloat16."""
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


class _Nudged(Weights):
    """The source's, with the last bit of each weight changed, so that every sum rounds another way."""

    def tag(self, content: Layer | str) -> Hashable:
        return self if isinstance(content, Layer) else None

    def layer(self, layer: Layer) -> Tensor:
        return super().layer(layer) * (1 + torch.finfo(torch.float32).eps)


def noise_floor(runner: Runner, windows: Windows) -> float:
    """The mean size of the KL per token that rounding alone gives between two runs of the source."""
    reference = Reference(runner, windows.take(range(min(len(windows), _NOISE_WINDOWS))))
    try:
        return float(np.abs(reference.compare(_Nudged(runner.reader, runner.device)).kl).mean())
    finally:
        reference.release()


@contextmanager
def within_range(runner: Runner, dtype: str, checkpoint: object) -> Iterator[None]:
    """Refuse passes in which a layer's inputs or outputs, or the hidden state, would be infinite in `dtype`."""
    peaks: dict[str, Tensor] = {}

    def record(name: str, _: Any, inputs: tuple[Any, ...], output: Any) -> None:
        for value in (*inputs[:1], *(output[:1] if isinstance(output, tuple) else [output])):
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
                peak = value.abs().amax()
                peaks[name] = torch.maximum(peaks.get(name, peak), peak)

    watched = runner.modules | {f"{runner.layout.prefix}.{i}": block for i, block in enumerate(runner.blocks)}
    with ExitStack() as stack:
        for name, module in watched.items() if dtype == "float16" else ():  # bfloat16 reaches as far as float32.
            stack.enter_context(module.register_forward_hook(partial(record, name)))
        yield
    limit = torch.finfo(torch.float16).max
    for name, peak in peaks.items():
        if peak > limit:
            raise WorkbenchError(
                f"{checkpoint} runs in float16, which ends at {limit:,.0f}, and the activations of {name} reach "
                f"{float(peak):,.0f}: it would give NaN. Convert the source to bfloat16, and quantize it again."
            )
