"""The precision in which KL is measured, and the range of the precision that a checkpoint will run in."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.runner import Runner
from workbench.runtime.devices import exact_products


@contextmanager
def float32_runner(model: Model) -> Iterator[Runner]:
    """Yield a runner for measuring KL. The rounding of bfloat16 passes adds more to it than all the layers of an 8-bit
    model do.
    """
    with ExitStack() as stack:
        stack.enter_context(exact_products())
        if model.runtime.dtype != torch.float32:
            model.unload()
            model = stack.enter_context(closing(model.with_runtime(replace(model.runtime, dtype_name="float32"))))
        yield model.runner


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
