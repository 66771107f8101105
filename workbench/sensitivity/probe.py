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
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.model.activation_store import Activation
from workbench.model.replay import Batch
from workbench.model.runner import Runner
from workbench.runtime.distributed import ALONE, Ranks
from workbench.sensitivity.directions import Signs, fisher_direction
from workbench.sensitivity.gradients import SPLITS, BlockGradients
from workbench.sensitivity.recorder import Part, Recorder, Sums
from workbench.sensitivity.savepoint import Arrays, Savepoint, from_bytes, to_bytes
from workbench.sensitivity.statistics import Statistics, over_their_mean
from workbench.text.windows import Windows
from workbench.util.files import digest

MAX_FOLDS = 8
_SAVEPOINT_VERSION = 3
_DONE, _GRADIENT = "done", "gradient"  # Names in a savepoint, beside the sums.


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
    key: str | None = None,
    ranks: Ranks = ALONE,
    gradients: BlockGradients | None = None,
    supplement: Windows | None = None,
) -> Statistics:
    """With a `key`, a pass that is cut off resumes. The `ranks` share the windows, and all get the whole result.

    The `supplement` adds only the weights of its tokens and its gradients, and has no say in the predicted KL.
    """
    folds, probed = make_folds(windows.domains), windows.joined(supplement) if supplement else windows
    fitted, validates = len(probed), False
    if gradients:
        runner.prepare(windows.tokens.shape[1])
        if validates := not ranks.all(not runner.streamed):  # A search would else read the model twice more for these.
            probed = gradients.windows
        gradients.make_room(SPLITS if validates else SPLITS[:1])
    weighed = range(len(windows), len(probed))
    sums = probe_sums(runner, probed, seed, "Measuring sensitivity", folds, weighed, key, ranks, gradients)
    if gradients and validates:
        _keep_validation_weights(sums, gradients)
    token_weights = {name: found[:fitted] for name, found in sums.of_kind("token_weights").items()}
    coverage = {name: int(tokens) for name, tokens in sums.of_kind("coverage").items()}
    parts = [windows.take(fold) for fold in folds], sums.of_kind("rows"), sums.of_kind("columns")
    return Statistics.from_sums(runner.layout, *parts, token_weights, coverage)


def find_gradients(runner: Runner, gradients: BlockGradients, splits: Sequence[str], seed: int) -> None:
    """Of those of these splits that the cache lacks, and the weights of the validation text's tokens."""
    lacking = [split for split in splits if not gradients.complete(split, len(runner.blocks))]
    if "validation" in splits and "validation" not in lacking and gradients.validation_weights is None:
        lacking.append("validation")
    if lacking:
        gradients.make_room(lacking)
        wanted = gradients.kept | {"validation": gradients.numbers["validation"]}
        weighed = [window for split in lacking for window in wanted[split]]
        label = f"Weighing the {' and '.join(lacking)} text"
        sums = probe_sums(runner, gradients.windows, seed, label, [], weighed, gradients=gradients)
        if "validation" in lacking:
            _keep_validation_weights(sums, gradients)


def _keep_validation_weights(sums: Sums, gradients: BlockGradients) -> None:
    first = gradients.numbers["validation"].start
    gradients.put_validation_weights(over_their_mean({k: x[first:] for k, x in sums.of_kind("token_weights").items()}))


def probe_sums(
    runner: Runner,
    windows: Windows,
    seed: int,
    label: str,
    folds: Sequence[Sequence[int]],
    weighed: Sequence[int] = (),
    key: str | None = None,
    ranks: Ranks = ALONE,
    gradients: BlockGradients | None = None,
    recording: type[Recorder] = Recorder,
) -> Sums:
    """Of the windows in `folds`. Those that are `weighed` add only their tokens' weights and their gradients."""
    runtime, own = runner.runtime, {*ranks.share([window for fold in folds for window in fold]), *ranks.share(weighed)}

    def attempt() -> Sums:
        runner.require_blockwise()
        plan, parts = runner.plan, []
        blockwise = plan.recomputes or runner.streamed
        for fold, numbers in (*enumerate(folds), (None, weighed)):
            tokens = plan.batch_tokens if blockwise else plan.probe_tokens
            groups = runner.together(windows, [window for window in numbers if window in own], tokens)
            parts += [Part(fold, tuple(group)) for group in groups]
        recorder, signs = recording(runner, len(folds), windows, gradients), Signs(seed)
        savepoint = Savepoint(runtime.cache, key and f"{key}-{digest(parts, blockwise, _SAVEPOINT_VERSION)}")
        with runtime.progress(label, 100, "%") as bar, recorder.attached(), torch.enable_grad():
            for done in (_blockwise if blockwise else _whole)(recorder, windows, parts, signs, savepoint):
                bar.update(int(100 * done) - bar.n)
        return recorder.sums

    sums = runner.retry_on_oom(attempt, windows.tokens.shape[1])
    if ranks.size > 1:
        own_sums, sums = to_bytes(sums.items()), Sums()
        for name, array in (pair for data in ranks.exchange(own_sums) for pair in from_bytes(data)):
            sums.add(name, array)
    return sums


def _whole(
    recorder: Recorder, windows: Windows, parts: list[Part], signs: Signs, savepoint: Savepoint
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
            batch = runner.start(windows.take(part.windows))
            recorder.begin_part(part, batch.counted)
            features = runner.head.features(functools.partial(runner.forward, batch))
            _backward(runner, features, batch.counted, part, signs)
            del features
            recorder.flush()
            savepoint.save_if_due(functools.partial(state, done + 1))
            yield (done + 1) / len(parts)


def _blockwise(
    recorder: Recorder, windows: Windows, parts: list[Part], signs: Signs, savepoint: Savepoint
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
            recorder.begin_part(part, batch.counted)
            hidden = _as_leaf(batch, batch.hidden)
            _backward(runner, runner.features(batch), batch.counted, part, signs)
            gradients.append(_gradient_of(hidden, batch, runner))
    for index in reversed(range(remaining)):
        for number, stored in inputs.pop().items():
            batch = batches[number]
            recorder.begin_part(parts[number], batch.counted)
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


def _backward(runner: Runner, features: Tensor, counted: Tensor | None, part: Part, signs: Signs) -> None:
    """From the logits of these features, a run of tokens at a time, back through whatever made the features."""
    flat, gradients = features.detach().flatten(0, 1), []
    offsets = signs.offsets(part.windows, features.shape[1])
    # KL is a mean over the places that count.
    factors = None if counted is None else (counted / counted.float().mean(1, True).sqrt()).view(-1, 1)
    for run in runner.logit_runs(len(flat)):
        logits = runner.head.logits(leaf := flat[run].requires_grad_())
        direction = fisher_direction(logits.detach(), signs, offsets[run])
        logits.backward(direction if factors is None else direction.mul_(factors[run]))
        gradients.append(leaf.grad)
        del logits, direction
    features.backward(torch.cat(gradients).view_as(features))  # type: ignore[arg-type]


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
