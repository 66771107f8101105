"""One forward and one backward pass that price every layer under every scheme.

With p the model's next-token distribution and e random signs, v = sqrt(p) e, the vector v - p sum(v) has the
Fisher matrix of KL as its covariance. Backpropagated from the logits, it gives each Linear an output gradient
g for each input x. The squared weight gradient of a run of tokens, (sum_t g_t x_t^T)^2, is then the diagonal
of that layer's Fisher matrix. We keep its row and column sums, r and c, and predict

    KL = sum_ij (r_i / sum r) c_j dW_ij^2 / (2 T).
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.model.activation_store import Activation
from workbench.model.replay import Batch
from workbench.model.runner import Runner
from workbench.runtime.distributed import ALONE, Ranks
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.recorder import Recorder, Sums
from workbench.sensitivity.savepoint import Arrays, Savepoint, from_bytes, to_bytes
from workbench.sensitivity.statistics import Statistics
from workbench.text.windows import Windows
from workbench.util.files import digest

MAX_FOLDS = 8
_SIGN_POOL = 2**20
_SAVEPOINT_VERSION = 2
_DONE, _GRADIENT = "done", "gradient"  # Names in a savepoint, beside the sums.


class Part(NamedTuple):
    """Windows that go through the model together."""

    fold: int
    windows: list[int]


def make_folds(domains: Sequence[str]) -> list[list[int]]:
    """Window numbers in folds of one domain each, at least two folds per domain where there are windows enough."""
    by_domain: dict[str, list[int]] = defaultdict(list)
    for index, domain in enumerate(domains):
        by_domain[domain].append(index)
    each = max(2, MAX_FOLDS // len(by_domain))
    return [found[i::each] for found in by_domain.values() for i in range(min(each, len(found)))]


def probe(
    runner: Runner,
    windows: Windows,
    seed: int,
    label: str = "Measuring sensitivity",
    key: str | None = None,
    ranks: Ranks = ALONE,
    gradients: BlockGradients | None = None,
) -> Statistics:
    """With a `key`, a pass that is cut off resumes. The `ranks` share the windows, and all get the whole result."""
    sums = probe_sums(runner, windows, seed, label, key, ranks, gradients)
    rows, columns, token_weights = (sums.of_kind(kind) for kind in ("rows", "columns", "token_weights"))
    coverage = {name: int(tokens) for name, tokens in sums.of_kind("coverage").items()}
    folds = [windows.take(fold) for fold in make_folds(windows.domains)]
    return Statistics.from_sums(runner.layout, folds, rows, columns, token_weights, coverage)


def probe_sums(
    runner: Runner,
    windows: Windows,
    seed: int,
    label: str,
    key: str | None = None,
    ranks: Ranks = ALONE,
    gradients: BlockGradients | None = None,
    recording: type[Recorder] = Recorder,
) -> Sums:
    runtime, folds = runner.runtime, make_folds(windows.domains)
    own = set(ranks.share([window for fold in folds for window in fold]))

    def attempt() -> Sums:
        parts = []
        for number, fold in enumerate([window for window in fold if window in own] for fold in folds):
            parts += [Part(number, group) for group in runner.together(windows, fold)]
        recorder = recording(runner, len(folds), windows, gradients)
        savepoint = Savepoint(runtime.cache, key and f"{key}-{digest(parts, runner.streamed, _SAVEPOINT_VERSION)}")
        with runtime.progress(label, 100, "%") as bar, recorder.attached(), torch.enable_grad():
            one_pass = _streamed if runner.streamed else _resident
            for done in one_pass(recorder, windows, parts, seed, savepoint):
                bar.update(int(100 * done) - bar.n)
        return recorder.sums

    if gradients:
        runtime.cache.make_room(
            runner.forecast(windows.tokens.size).spilled * 2 // runner.dtype.itemsize, gradients.analysis
        )
    runner.retry_on_oom(runner.require_blockwise, windows.tokens.shape[1])
    sums = runner.retry_on_oom(attempt, windows.tokens.shape[1])
    if ranks.size > 1:
        own_sums, sums = to_bytes(sums.items()), Sums()
        for name, array in (pair for data in ranks.exchange(own_sums) for pair in from_bytes(data)):
            sums.add(name, array)
    return sums


def _resident(
    recorder: Recorder, windows: Windows, parts: list[Part], seed: int, savepoint: Savepoint
) -> Iterator[float]:
    """Each part goes through the whole model and back. Yields the share that is done."""
    runner = recorder.runner
    recorder.sums.update(savepoint.load())

    def state(done: int) -> Arrays:
        return (*recorder.sums.items(), (_DONE, np.array(done)))

    with ExitStack() as stack:
        for index, block in enumerate(runner.blocks):
            stack.callback(block.register_forward_hook(functools.partial(_watch_output, recorder, index)).remove)
        for done in range(int(recorder.sums.pop(_DONE, 0)), len(parts)):
            part = parts[done]
            recorder.begin_part(*part)
            batch = runner.start(windows.take(part.windows))
            _backward(runner.forward(batch), batch.counted, part, seed)
            recorder.flush()
            savepoint.save_if_due(functools.partial(state, done + 1))
            yield (done + 1) / len(parts)


def _streamed(
    recorder: Recorder, windows: Windows, parts: list[Part], seed: int, savepoint: Savepoint
) -> Iterator[float]:
    """All parts go through one block at a time, and then back, each block being run again from its kept inputs."""
    runner, depth = recorder.runner, len(recorder.runner.blocks)
    gradients: list[Activation] = []
    for name, array in savepoint.load():
        if name == _GRADIENT:
            gradients.append(runner.activations.put(torch.from_numpy(array).to(runner.device, runner.dtype)))
        else:
            recorder.sums[name] = array
    remaining = depth - int(recorder.sums.pop(_DONE, 0))

    def state(done: int) -> Arrays:
        yield from (*recorder.sums.items(), (_DONE, np.array(done)))
        yield from ((_GRADIENT, gradient.get().float().cpu().numpy()) for gradient in gradients)

    batches = [runner.start(windows.take(part.windows)) for part in parts]
    inputs: list[dict[int, Activation | None]] = []  # For each block, of the batches that go through it.
    for index in range(remaining):
        with torch.no_grad():
            outputs = ((number, runner.run(batch, index)) for number, batch in enumerate(batches))
            inputs.append({number: batches[number].advance(x) for number, x in outputs if x is not None})
        yield (index + 1) / depth / 3

    if remaining == depth:  # Else the savepoint gave the gradients.
        for part, batch in zip(parts, batches, strict=True):
            recorder.begin_part(*part)
            hidden = _as_leaf(batch, batch.hidden)
            _backward(runner.logits(batch), batch.counted, part, seed)
            gradients.append(_gradient_of(hidden, batch, runner))
    for index in reversed(range(remaining)):
        for number, stored in inputs.pop().items():
            batch = batches[number]
            recorder.begin_part(*parts[number])
            # The first block has no stored input: its gradient goes on into the embedding.
            hidden = _as_leaf(batch, stored.get() if stored else None)
            runner.run_back(batch, index, recorder.between_blocks(index, gradients[number].get()))
            recorder.keep_gradients()
            if stored:
                stored.release()
                gradients[number].release()
                gradients[number] = _gradient_of(hidden, batch, runner)
        recorder.flush()
        if not any(map(_holds_gradients, batches)):  # A savepoint has those of hidden states only.
            savepoint.save_if_due(functools.partial(state, depth - index))
        yield 1 - 2 / 3 * index / depth
    for gradient in gradients:
        gradient.release()


def _backward(logits: Tensor, counted: Tensor | None, part: Part, seed: int) -> None:
    direction = fisher_direction(logits.detach(), part.windows, seed)
    if counted is not None:  # KL is a mean over the places that count.
        direction *= (counted / counted.float().mean(1, True).sqrt())[..., None]
    logits.backward(direction)


def _as_leaf(batch: Batch, hidden: Tensor | None) -> Tensor | None:
    batch.hidden = leaf = None if hidden is None else hidden.detach().requires_grad_()
    return leaf


def _holds_gradients(batch: Batch) -> bool:
    return any(tensor.grad is not None for handover in batch.handovers.values() for tensor in handover.tensors)


def _gradient_of(hidden: Tensor | None, batch: Batch, runner: Runner) -> Activation:
    """Store the gradient, and release the hidden state."""
    assert hidden is not None and hidden.grad is not None
    batch.release()
    return runner.activations.put(hidden.grad)


def _watch_output(recorder: Recorder, block: int, _: Any, __: Any, output: Any) -> None:
    hidden = output[0] if isinstance(output, tuple | list) else output
    if hidden.requires_grad:
        hidden.register_hook(functools.partial(recorder.between_blocks, block))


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
