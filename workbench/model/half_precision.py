"""Whether a float32 model can run in float16, whose largest number is 65,504."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from workbench.model.runner import Runner
from workbench.text.windows import Windows

# The largest activations belong to the first token and to a few common ones, so a short pass finds their order of
# magnitude. Other text may go somewhat higher.
_LIMIT = 65_504 / 4
_SHAPE = (2, 32)


@torch.no_grad()
def overflows_float16(runner: Runner) -> bool:
    layout = runner.layout
    largest: list[torch.Tensor] = []

    def record(_: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = (*inputs[:1], output[0] if isinstance(output, tuple | list) else output)
        largest.extend(
            x.abs().amax().float() for x in values if torch.is_tensor(x) and x.is_floating_point() and x.numel()
        )

    vocabulary = min((layer.rows for layer in layout.layers if layer.kind == "embedding"), default=256)
    tokens = np.random.default_rng(0).integers(0, min(vocabulary, 1000), _SHAPE, dtype=np.int32)
    if type(first := layout.setting("bos_token_id")) is int and 0 <= first < vocabulary:
        tokens[0, 0] = first
    runner.require_blockwise()
    with ExitStack() as stack:
        for module in (*runner.modules.values(), *runner.blocks):
            stack.callback(module.register_forward_hook(record).remove)
        runner.forward(runner.start(Windows(tokens, ("",) * len(tokens))))
    return bool(torch.stack(largest).amax() > _LIMIT)
