"""Hooks that add up each layer's statistics as the probe's gradients pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.model.experts import Experts
from workbench.model.runner import Runner
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.statistics import head_key
from workbench.text.windows import Windows

# Neighbouring tokens push a weight the same way. Summing over runs of this many counts that, at about 5% more work.
RUN = 32
# A rare token, such as one that half becomes an attention sink, has a gradient thousands of times the usual, while
# the KL that it can cause is bounded. Between blocks, |g|^2 is capped at this many times the window's median.
CAP = 200


class Sums(dict[str, np.ndarray]):
    """By "kind:layer", where the kinds are rows, columns, token_weights and coverage."""

    def add(self, name: str, array: np.ndarray) -> None:
        self[name] = self[name] + array if name in self else array

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name.partition(":")[2]: array for name, array in self.items() if name.startswith(f"{kind}:")}


class Recorder:
    def __init__(self, runner: Runner, folds: int, windows: Windows, gradients: BlockGradients | None) -> None:
        self.runner, self._folds, self._shape, self._gradients = runner, folds, windows.tokens.shape, gradients
        self._counted = None if windows.counted is None else torch.tensor(windows.counted, device=runner.device)
        self._to_keep: list[tuple[int, Sequence[int], Tensor]] = []
        self.sums = Sums()
        self._on_device: dict[str, Tensor] = {}
        self._coverage = Counter[str]()
        self.begin_part(0, [])

    def begin_part(self, fold: int, windows: Sequence[int]) -> None:
        """Set the fold and the windows to which the next backward pass is credited."""
        self._fold, self._numbers = fold, windows
        self._windows = torch.tensor(windows, dtype=torch.long, device=self.runner.device)

    def between_blocks(self, block: int, gradient: Tensor) -> Tensor:
        """The gradient that goes on into `block`."""
        counted = None if self._counted is None else self._counted[self._windows]
        gradient = capped(self.runner.by_window(gradient), counted)
        if self._gradients:
            self._to_keep.append((block, self._numbers, gradient))
        return self.runner.as_hidden(gradient)

    def keep_gradients(self) -> None:
        while self._gradients and self._to_keep:
            self._gradients.put(*self._to_keep.pop())

    def flush(self) -> None:
        """Move what was recorded from the device into `sums`."""
        self.keep_gradients()
        for name, tensor in self._on_device.items():
            self.sums.add(name, tensor.cpu().numpy())
        for key, tokens in self._coverage.items():
            self.sums.add(f"coverage:{key}", np.array(tokens))
        self._on_device.clear()
        self._coverage.clear()

    @contextmanager
    def attached(self) -> Iterator[None]:
        layout, model = self.runner.layout, self.runner.model
        watched: list[tuple[Any, Callable[[Tensor, Tensor], None]]] = []
        for name, module in self.runner.modules.items():
            if isinstance(module, Experts):
                watched.append((module, partial(self._container, name)))
            elif (kind := layout.by_name[name].kind) == "embedding":
                watched.append((module, partial(self._lookup, name)))
                if layout.tied and layout.by_name[name].is_input_embedding:
                    watched.append((model.get_output_embeddings(), partial(self._linear, head_key(name), True)))
            elif kind in ("linear", "expert", "head"):
                watched.append((module, partial(self._linear, name, kind != "expert")))
        with self.from_embeddings(), ExitStack() as stack:
            for module, record in watched:
                stack.callback(module.register_forward_hook(partial(_on_gradient, record)).remove)
            yield

    @contextmanager
    def from_embeddings(self) -> Iterator[None]:
        """Gradients are taken as far back as the embeddings' outputs."""
        runner = self.runner
        with ExitStack() as stack:
            tables = (runner.modules.get(layer.name) for layer in runner.layout.layers if layer.kind == "embedding")
            for table in {runner.model.get_input_embeddings(), *filter(None, tables)}:
                stack.callback(table.register_forward_hook(_start_graph).remove)
            yield

    def add_to_fold(self, name: str, values: Tensor) -> None:
        self._sum(name, values, self._folds, len(values))[self._fold].add_(values)

    def _sum(self, name: str, like: Tensor, *shape: int) -> Tensor:
        if name not in self._on_device:
            self._on_device[name] = like.new_zeros(shape)
        return self._on_device[name]

    def _add(self, key: str, rows: Tensor, columns: Tensor, tokens: int) -> None:
        self._sum(f"rows:{key}", rows, len(rows)).add_(rows)
        self.add_to_fold(f"columns:{key}", columns)
        self._coverage[key] += tokens

    def _keep_token_weights(self, key: str, weights: Tensor) -> None:
        if len(weights) == len(self._windows) * self._shape[1]:
            kept = self._sum(f"token_weights:{key}", weights, *self._shape)
            kept.index_copy_(0, self._windows, weights.view(len(self._windows), -1))

    def _linear(self, key: str, sees_every_token: bool, inputs: Tensor, gradient: Tensor) -> None:
        x, g = (t.reshape(-1, t.shape[-1]).float() for t in (inputs, gradient))
        x_runs, g_runs = _in_runs(x), _in_runs(g)
        overlaps = g_runs @ g_runs.mT
        columns = (overlaps @ x_runs).mul_(x_runs).sum((0, 1)).clamp_(min=0)
        self._add(key, torch.linalg.vector_norm(x, dim=1).square_() @ g.square(), columns, len(x))
        if sees_every_token:
            self._keep_token_weights(key, overlaps.diagonal(dim1=1, dim2=2).flatten()[: len(x)])

    def _container(self, key: str, _: Tensor, gradient: Tensor) -> None:
        self._keep_token_weights(key, gradient.float().square().sum(-1).flatten())

    def _lookup(self, key: str, tokens: Tensor, gradient: Tensor) -> None:
        """An embedding is a Linear on one-hot inputs, with rows and columns swapped."""
        layer, module = self.runner.layout.by_name[key], self.runner.modules[key]
        squares = (gradient.float() * getattr(module, "embed_scale", 1.0)).square().flatten(0, -2)
        rows = squares.new_zeros(layer.rows).index_add_(0, tokens.flatten(), squares.sum(1))
        # A short text misses most of the vocabulary, so half of the weight is spread evenly.
        self._add(key, rows + rows.mean(), squares.sum(0), len(squares))


def capped(gradient: Tensor, counted: Tensor | None = None) -> Tensor:
    """The median is that of the places that count. Padding has no gradient, and would make it zero."""
    squares = gradient.float().square().flatten(2).sum(2).clamp_(min=1e-30)
    usual = squares.median(1, True) if counted is None else squares.where(counted, torch.nan).nanmedian(1, True)
    factors = (CAP * usual.values / squares).clamp_(max=1).sqrt_()
    return gradient * factors.view(*factors.shape, *[1] * (gradient.ndim - 2)).to(gradient.dtype)


def _start_graph(_: Any, __: Any, output: Tensor) -> Tensor:
    """No parameter needs a gradient, so the graph starts here. A copy, since the model may change it in place."""
    return output.requires_grad_().clone() if torch.is_grad_enabled() else output


def _on_gradient(record: Callable[[Tensor, Tensor], None], _: Any, inputs: Any, output: Tensor) -> None:
    if output.requires_grad and output.numel():
        held = [inputs[0].detach()]  # Popped when used: the hook outlives the backward pass.
        output.register_hook(lambda gradient: record(held.pop(), gradient))


def _in_runs(tokens: Tensor) -> Tensor:
    if short := -len(tokens) % RUN:
        tokens = torch.nn.functional.pad(tokens, (0, 0, 0, short))
    return tokens.unflatten(0, (-1, RUN))
