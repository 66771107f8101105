"""Hooks that add up each layer's statistics as the probe's gradients pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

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


class Part(NamedTuple):
    """Windows that go through the model together."""

    fold: int | None  # None: only the weights of their tokens and their gradients are wanted.
    windows: tuple[int, ...]


class Recorder:
    """What it records stays on the device until `flush`, so the passes never wait for it."""

    def __init__(self, runner: Runner, folds: int, windows: Windows, gradients: BlockGradients | None) -> None:
        self.runner, self._folds, self._shape, self._gradients = runner, folds, windows.tokens.shape, gradients
        self._to_keep: list[tuple[int, int, Tensor]] = []
        self.sums = Sums()
        # By a name of the sums and the place in it: all of it, a fold, or windows.
        self._on_device: dict[tuple[str, int | tuple[int, ...] | None], Tensor] = {}
        self._coverage = Counter[str]()
        self.begin_part(Part(None, ()), None)

    def begin_part(self, part: Part, counted: Tensor | None) -> None:
        """The next backward pass is credited to it."""
        self._part, self._counted = part, counted
        self._head_runs: list[Tensor] = []

    def between_blocks(self, block: int, gradient: Tensor) -> Tensor:
        """The gradient that goes on into `block`."""
        gradient = capped(self.runner.by_window(gradient), self._counted)
        if self._gradients and any(map(self._gradients.keeps, self._part.windows)):
            own = zip(self._part.windows, gradient.bfloat16(), strict=True)
            self._to_keep += [(block, window, x) for window, x in own if self._gradients.keeps(window)]
        return self.runner.as_hidden(gradient)

    def keep_gradients(self) -> None:
        if self._gradients and self._to_keep:
            blocks, windows, gradients = zip(*self._to_keep, strict=True)
            self._to_keep = []
            for block, window, gradient in zip(blocks, windows, _on_host(gradients), strict=True):
                self._gradients.put(block, window, gradient)

    def flush(self) -> None:
        """Move what was recorded from the device into `sums`."""
        self.keep_gradients()
        for (name, place), tensor in zip(self._on_device, _on_host(list(self._on_device.values())), strict=True):
            if name not in self.sums:
                first = () if place is None else (self._folds if isinstance(place, int) else self._shape[0],)
                self.sums[name] = np.zeros((*first, tensor.shape[-1]), np.float32)
            self.sums[name][... if place is None else np.array(place)] += tensor.numpy()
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
                    watched.append((model.get_output_embeddings(), partial(self._head, head_key(name))))
            elif method := {"linear": self._linear, "expert": self._expert, "head": self._head}.get(kind):
                watched.append((module, partial(method, name)))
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
        self._sum(name, self._part.fold, values)

    def _sum(self, name: str, place: int | tuple[int, ...] | None, values: Tensor) -> None:
        earlier = self._on_device.get((name, place))
        self._on_device[name, place] = values if earlier is None else earlier.add_(values)

    def _add(self, key: str, rows: Tensor, columns: Tensor, tokens: int) -> None:
        self._sum(f"rows:{key}", None, rows)
        self.add_to_fold(f"columns:{key}", columns)
        self._coverage[key] += tokens

    def _keep_token_weights(self, key: str, weights: Tensor) -> None:
        windows = self._part.windows
        if len(weights) == len(windows) * self._shape[1]:
            self._on_device[f"token_weights:{key}", windows] = weights.view(len(windows), -1)

    def _statistics(self, key: str, inputs: Tensor, gradient: Tensor) -> Tensor:
        """Add up a Linear's rows and columns, and return |g|^2 of each token."""
        g = gradient.reshape(-1, gradient.shape[-1])
        if self._part.fold is None:
            return torch.linalg.vector_norm(g, dim=1, dtype=torch.float32).square_()
        x, g = inputs.reshape(len(g), -1).float(), g.float()
        x_runs, g_runs = _in_runs(x), _in_runs(g)
        overlaps = g_runs @ g_runs.mT
        columns = (overlaps @ x_runs).mul_(x_runs).sum((0, 1)).clamp_(min=0)
        self._add(key, torch.linalg.vector_norm(x, dim=1).square_() @ g.square(), columns, len(x))
        return overlaps.diagonal(dim1=1, dim2=2).clone(memory_format=torch.contiguous_format).flatten()[: len(x)]

    def _linear(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        self._keep_token_weights(key, self._statistics(key, inputs, gradient))

    def _expert(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        if self._part.fold is not None:
            self._statistics(key, inputs, gradient)

    def _head(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        """It sees a part's tokens in several runs."""
        self._head_runs.append(self._statistics(key, inputs, gradient))
        self._keep_token_weights(key, torch.cat(self._head_runs))

    def _container(self, key: str, _: Tensor, gradient: Tensor) -> None:
        self._keep_token_weights(key, gradient.float().square().sum(-1).flatten())

    def _lookup(self, key: str, tokens: Tensor, gradient: Tensor) -> None:
        """An embedding is a Linear on one-hot inputs, with rows and columns swapped."""
        if self._part.fold is None:
            return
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


def _on_host(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one copy, since each waits for the device."""
    if not tensors or tensors[0].is_cpu:
        return tensors
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    return [own.view(tensor.shape) for own, tensor in zip(flat, tensors, strict=True)]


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
