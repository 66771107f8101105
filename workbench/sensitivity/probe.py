"""One forward and one backward pass that price every layer under every scheme.

With p the model's next-token distribution and e random signs, v = sqrt(p) e, the vector v - p sum(v) has the
Fisher matrix of KL as its covariance. Backpropagated from the logits, it gives each Linear an output gradient
g for each input x. The squared weight gradient of a run of tokens, (sum_t g_t x_t^T)^2, is then the diagonal
of that layer's Fisher matrix. We keep its row and column sums, r and c, and predict

    KL = sum_ij (r_i / sum r) c_j dW_ij^2 / (2 T).
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.console import progress
from workbench.running.experts import Experts
from workbench.running.runner import Runner
from workbench.sensitivity.statistics import Statistics, head_key
from workbench.text.windows import Windows

# Neighbouring tokens push a weight the same way. Summing over runs of this many counts that, at about 5% more work.
RUN = 32
# A rare token, such as one that half becomes an attention sink, has a gradient thousands of times the usual, while
# the KL that it can cause is bounded. Between blocks, |g|^2 is capped at this many times the window's median.
CAP = 200
MAX_FOLDS = 8
_SIGN_POOL = 2**20


def make_folds(domains: Sequence[str]) -> list[list[int]]:
    """Window numbers in folds of one domain each, at least two folds a domain where there are windows enough."""
    by_domain: dict[str, list[int]] = defaultdict(list)
    for index, domain in enumerate(domains):
        by_domain[domain].append(index)
    each = max(2, MAX_FOLDS // len(by_domain))
    return [found[i::each] for found in by_domain.values() for i in range(min(each, len(found)))]


def probe(runner: Runner, windows: Windows, seed: int, label: str = "Measuring sensitivity") -> Statistics:
    folds = make_folds(windows.domains)
    recorder = Recorder(runner, len(folds), windows.tokens.shape)
    runner.use(runner.original)
    model = runner.whole()
    with recorder.attached(), torch.enable_grad(), progress(label, len(windows), "window") as bar:
        for recorder.fold, fold in enumerate(folds):
            done = 0
            for tokens in runner.batches(windows.tokens[fold]):
                numbers = fold[done : done + len(tokens)]
                recorder.windows = torch.tensor(numbers, device=runner.device)
                logits = model(input_ids=tokens, use_cache=False).logits
                logits.backward(fisher_direction(logits.detach(), numbers, seed))
                done += len(tokens)
                bar.update(len(tokens))
    return recorder.statistics([windows.take(fold) for fold in folds])


def fisher_direction(logits: Tensor, windows: Sequence[int], seed: int) -> Tensor:
    """The signs depend on the seed and the window alone, not on batching or the device."""
    length, vocabulary = logits.shape[1:]
    # Slices of one pool at random offsets are far cheaper than fresh signs, and as good as independent.
    pool = np.random.default_rng(seed).integers(0, 2, _SIGN_POOL + vocabulary, dtype=np.int8) * 2 - 1
    offsets = np.stack([np.random.default_rng([seed, w]).integers(0, _SIGN_POOL, length) for w in windows])
    slices = torch.tensor(pool, device=logits.device).float().unfold(0, vocabulary, 1)
    p = logits.softmax(-1, dtype=torch.float32)
    v = slices.index_select(0, torch.tensor(offsets.ravel(), device=logits.device)).view_as(p)
    v *= p.sqrt_()
    return v.addcmul_(p.square_(), v.sum(-1, keepdim=True), value=-1).to(logits.dtype)


class Recorder:
    """Hooks that add up each layer's statistics as gradients pass."""

    def __init__(self, runner: Runner, folds: int, shape: tuple[int, ...]) -> None:
        self.runner, self._folds, self._shape = runner, folds, shape
        self.fold = 0
        self.windows = torch.empty(0, dtype=torch.long, device=runner.device)
        self.rows: dict[str, Tensor] = {}
        self.columns: dict[str, Tensor] = {}
        self.token_weights: dict[str, Tensor] = {}
        self.coverage: dict[str, int] = defaultdict(int)

    @contextmanager
    def attached(self) -> Iterator[None]:
        layout, model = self.runner.layout, self.runner.model
        watched: list[tuple[Any, Callable[[Tensor, Tensor], None]]] = []
        for name, module in self.runner.modules.items():
            if isinstance(module, Experts):
                watched.append((module, partial(self._container, name)))
            elif (kind := layout.by_name[name].kind) == "embedding":
                watched.append((module, partial(self._lookup, name)))
                if layout.tied:
                    watched.append((model.get_output_embeddings(), partial(self._linear, head_key(name), True)))
            elif kind in ("linear", "expert", "head"):
                watched.append((module, partial(self._linear, name, kind != "expert")))
        with ExitStack() as stack:
            # No parameter needs a gradient, so the graph has to start here.
            start = model.get_input_embeddings().register_forward_hook(lambda _, __, out: out.requires_grad_())
            stack.callback(start.remove)
            for block in self.runner.blocks:
                stack.callback(block.register_forward_hook(_cap_gradient).remove)
            for module, record in watched:
                stack.callback(module.register_forward_hook(partial(_on_gradient, record)).remove)
            yield

    def _add(self, key: str, rows: Tensor, columns: Tensor, tokens: int) -> None:
        if key not in self.rows:
            self.rows[key] = torch.zeros_like(rows)
            self.columns[key] = columns.new_zeros(self._folds, len(columns))
        self.rows[key] += rows
        self.columns[key][self.fold] += columns
        self.coverage[key] += tokens

    def _keep_token_weights(self, key: str, weights: Tensor) -> None:
        if len(weights) == len(self.windows) * self._shape[1]:
            if key not in self.token_weights:
                self.token_weights[key] = weights.new_zeros(self._shape)
            self.token_weights[key][self.windows] = weights.view(len(self.windows), -1)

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

    def statistics(self, folds: Sequence[Windows]) -> Statistics:
        def arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
            return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}

        sums = arrays(self.rows), arrays(self.columns), arrays(self.token_weights)
        return Statistics.from_sums(self.runner.layout, folds, *sums, self.coverage)


def _on_gradient(record: Callable[[Tensor, Tensor], None], _: Any, inputs: Any, output: Tensor) -> None:
    if output.requires_grad and output.numel():
        held = [inputs[0].detach()]  # Popped when used: the hook outlives the backward pass.
        output.register_hook(lambda gradient: record(held.pop(), gradient))


def _cap_gradient(_: Any, __: Any, output: Any) -> None:
    def capped(gradient: Tensor) -> Tensor:
        squares = gradient.float().square().flatten(2).sum(2).clamp_(min=1e-30)
        factors = (CAP * squares.median(1, keepdim=True).values / squares).clamp_(max=1).sqrt_()
        return gradient * factors.view(*factors.shape, *[1] * (gradient.ndim - 2)).to(gradient.dtype)

    hidden = output[0] if isinstance(output, tuple) else output
    if hidden.requires_grad:
        hidden.register_hook(capped)


def _in_runs(tokens: Tensor) -> Tensor:
    if short := -len(tokens) % RUN:
        tokens = torch.nn.functional.pad(tokens, (0, 0, 0, short))
    return tokens.unflatten(0, (-1, RUN))
