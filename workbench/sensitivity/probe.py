"""One forward and one backward pass that score every layer under every scheme.

With p the model's next-token distribution and e random signs, v = sqrt(p) e, the vector v - p sum(v) has the
Fisher matrix of KL as its covariance. Backpropagated from the logits, it gives each Linear an output gradient
g for each input x. The squared weight gradient of a run of tokens, (sum_t g_t x_t^T)^2, is then the diagonal
of that layer's Fisher matrix. We keep its row and column sums, r and c, and predict

    KL = sum_ij (r_i / sum r) c_j dW_ij^2 / (2 T).
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.model.replay import Activation, Batch
from workbench.model.runner import Runner
from workbench.model.skeleton import Experts
from workbench.runtime.devices import cached_rows
from workbench.runtime.distributed import ALONE, Ranks
from workbench.sensitivity.gradients import SPLITS, Arrays, BlockGradients, Savepoint, from_bytes, to_bytes
from workbench.sensitivity.statistics import Statistics, head_key, over_their_mean
from workbench.text.sequences import Sequences
from workbench.util.files import digest

# The random directions that the probe sends back from the logits.

_POOL = 2**20


class Signs:
    """They depend on the seed and the sequence alone, not on batching or the device.

    Slices of one pool at random offsets are far cheaper than fresh signs, and as good as independent.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._pool: Tensor | None = None

    def offsets(self, sequences: Sequence[int], length: int) -> list[int]:
        """Return an offset for each token of these sequences."""
        return [
            x for w in sequences for x in np.random.default_rng([self._seed, w]).integers(0, _POOL, length).tolist()
        ]

    def at(self, offsets: Sequence[int], vocabulary: int, device: torch.device) -> Tensor:
        if self._pool is None:
            pool = np.random.default_rng(self._seed).integers(0, 2, _POOL + vocabulary, dtype=np.int8) * 2 - 1
            self._pool = torch.tensor(pool, device=device).float()
        # Not a look-up in an unfolded view, which Apple's GPUs would first copy whole.
        return torch.stack([self._pool[offset : offset + vocabulary] for offset in offsets])


def fisher_direction(logits: Tensor, signs: Signs, offsets: Sequence[int]) -> Tensor:
    """Return a random direction for [tokens, vocabulary]. Its covariance is the Fisher matrix of KL."""
    direction = torch.empty_like(logits)
    for rows in cached_rows(logits):
        p = logits[rows].softmax(-1, dtype=torch.float32)
        v = signs.at(offsets[rows], logits.shape[1], logits.device).mul_(p.sqrt_())
        direction[rows] = v.addcmul_(p.square_(), v.sum(-1, keepdim=True), value=-1)
    return direction


# Hooks that add up each layer's statistics as the probe's gradients pass.

# Neighbouring tokens push a weight the same way. Summing over runs of this many counts that, at about 5% more work.
RUN = 32
# A rare token, such as one that half becomes an attention sink, has a gradient thousands of times the usual, while
# the KL that it can cause is bounded. Between blocks, |g|^2 is capped at this many times the sequence's median.
CAP = 200


class Sums(dict[str, np.ndarray]):
    """These are the sums by "kind:layer", where the kinds are rows, columns, inputs, coverage and those by token."""

    def add(self, name: str, array: np.ndarray) -> None:
        self[name] = self[name] + array if name in self else array

    def of_kind(self, kind: str) -> dict[str, Any]:
        return {name.partition(":")[2]: array for name, array in self.items() if name.startswith(f"{kind}:")}


class Part(NamedTuple):
    """Sequences that go through the model together."""

    fold: int | None  # None: only the weights of their tokens and their gradients are wanted.
    sequences: tuple[int, ...]


class Recorder:
    """What it records stays on the device until `flush`, so the passes never wait for it."""

    def __init__(self, runner: Runner, folds: int, sequences: Sequences, gradients: BlockGradients | None) -> None:
        self.runner, self._folds, self._shape, self._gradients = runner, folds, sequences.tokens.shape, gradients
        self._to_keep: list[tuple[int, int, Tensor]] = []
        self.sums = Sums()
        # By a name of the sums and the place in it: all of it, a fold, or sequences.
        self._on_device: dict[tuple[str, int | tuple[int, ...] | None], Tensor] = {}
        self._coverage = Counter[str]()
        self.begin_part(Part(None, ()), None)

    def begin_part(self, part: Part, counted: Tensor | None) -> None:
        """The next backward pass is credited to it."""
        self._part, self._counted = part, counted
        self._head_runs: list[Tensor] = []

    def between_blocks(self, block: int, gradient: Tensor) -> Tensor:
        """The gradient that goes on into `block`."""
        gradient = capped(self.runner.by_sequence(gradient), self._counted)
        if self._gradients and block not in self._gradients.sites:
            self._keep(block, gradient)
        return self.runner.as_hidden(gradient)

    def _keep(self, block: int, gradient: Tensor) -> None:
        if self._gradients and any(map(self._gradients.keeps, self._part.sequences)):
            own = zip(self._part.sequences, gradient.bfloat16(), strict=True)
            self._to_keep += [(block, sequence, x) for sequence, x in own if self._gradients.keeps(sequence)]

    def _keep_at_site(self, block: int, _: Tensor, gradient: Tensor) -> None:
        self._keep(block, gradient.reshape(len(self._part.sequences), self._shape[1], -1))

    def keep_gradients(self) -> None:
        if self._gradients and self._to_keep:
            blocks, sequences, gradients = zip(*self._to_keep, strict=True)
            self._to_keep = []
            for block, sequence, gradient in zip(blocks, sequences, _on_host(gradients), strict=True):
                self._gradients.put(block, sequence, gradient)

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
        sites = self._gradients.sites if self._gradients else {}
        watched += [(self.runner.modules[name], partial(self._keep_at_site, block)) for block, name in sites.items()]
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

    def _add(self, key: str, rows: Tensor, columns: Tensor, inputs: Tensor, tokens: int) -> None:
        self._sum(f"inputs:{key}", None, inputs)
        self._sum(f"rows:{key}", None, rows)
        self.add_to_fold(f"columns:{key}", columns)
        self._coverage[key] += tokens

    def _keep_by_token(self, key: str, squares: Tensor) -> None:
        """`squares` are |g|^2 and |x|^2 of each token."""
        sequences, (weights, sizes) = self._part.sequences, squares
        if len(weights) == len(sequences) * self._shape[1]:
            self._on_device[f"token_weights:{key}", sequences] = weights.view(len(sequences), -1)
            if self._part.fold is not None:
                self._on_device[f"token_costs:{key}", sequences] = (weights * sizes).view(len(sequences), -1)

    def _statistics(self, key: str, inputs: Tensor, gradient: Tensor) -> Tensor:
        """Add up a Linear's rows and columns, and return |g|^2 and |x|^2 of each token."""
        g = gradient.reshape(-1, gradient.shape[-1])
        squares = _squared_norms(g, x := inputs.reshape(len(g), -1))
        if self._part.fold is not None:
            x, g = x.float(), g.float()
            x_runs, g_runs = _in_runs(x), _in_runs(g)
            columns = (g_runs @ g_runs.mT @ x_runs).mul_(x_runs).sum((0, 1)).clamp_(min=0)
            self._add(key, squares[1] @ g.square(), columns, x.square().sum(0), len(x))
        return squares

    def _linear(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        self._keep_by_token(key, self._statistics(key, inputs, gradient))

    def _expert(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        if self._part.fold is not None:
            self._statistics(key, inputs, gradient)

    def _head(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        """It sees a part's tokens in several runs."""
        self._head_runs.append(self._statistics(key, inputs, gradient))
        self._keep_by_token(key, torch.cat(self._head_runs, 1))

    def _container(self, key: str, inputs: Tensor, gradient: Tensor) -> None:
        self._keep_by_token(key, _squared_norms(gradient.flatten(0, -2), inputs.flatten(0, -2)))

    def _lookup(self, key: str, tokens: Tensor, gradient: Tensor) -> None:
        """An embedding is a Linear on one-hot inputs, with rows and columns swapped."""
        if self._part.fold is None:
            return
        layer, module = self.runner.layout.by_name[key], self.runner.modules[key]
        squares = (gradient.float() * getattr(module, "embed_scale", 1.0)).square().flatten(0, -2)
        rows = squares.new_zeros(layer.rows).index_add_(0, tokens.flatten(), squares.sum(1))
        # A short text misses most of the vocabulary, so half of the weight is spread evenly.
        # Its output error is that of one row, so each column counts as if its input were 1 in one of the rows.
        inputs = squares.new_full((layer.columns,), len(squares) / layer.rows)
        self._add(key, rows + rows.mean(), squares.sum(0), inputs, len(squares))


def _squared_norms(*matrices: Tensor) -> Tensor:
    return torch.stack([torch.linalg.vector_norm(x, dim=1, dtype=torch.float32) for x in matrices]).square_()


def capped(gradient: Tensor, counted: Tensor | None = None) -> Tensor:
    """The median is that of the places that count. Padding has no gradient, and would make it zero."""
    squares = gradient.float().square().flatten(2).sum(2).clamp_(min=1e-30)
    counted = torch.ones_like(squares, dtype=torch.bool) if counted is None else counted
    # By sorting, since `median` raises on CUDA in torch's deterministic mode.
    middle = ((counted.sum(1, True) - 1) // 2).clamp_(min=0)
    factors = (CAP * squares.where(counted, torch.inf).sort(1).values.gather(1, middle) / squares).clamp_(max=1).sqrt_()
    return gradient * factors.view(*factors.shape, *[1] * (gradient.ndim - 2)).to(gradient.dtype)


def _on_host(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Move tensors to the host in one copy, since each waits for the device."""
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


MAX_FOLDS = 8
_SAVEPOINT_VERSION = 4
_DONE, _GRADIENT = "done", "gradient"  # Names in a savepoint, beside the sums.


def make_folds(domains: Sequence[str]) -> list[list[int]]:
    """Sequence numbers in folds of one domain each, at least two folds per domain where there are sequences enough."""
    by_domain: dict[str, list[int]] = defaultdict(list)
    for index, domain in enumerate(domains):
        by_domain[domain].append(index)
    each = max(2, MAX_FOLDS // len(by_domain))
    return [found[i::each] for found in by_domain.values() for i in range(min(each, len(found)))]


def probe(
    runner: Runner,
    sequences: Sequences,
    seed: int,
    key: str | None = None,
    ranks: Ranks = ALONE,
    gradients: BlockGradients | None = None,
    supplement: Sequences | None = None,
) -> Statistics:
    """Run the probe.

    With a `key`, a pass that is cut off resumes. The `ranks` share the sequences, and all get the whole result.

    The `supplement` adds only the weights of its tokens and its gradients, and has no say in the predicted KL.
    """
    folds, probed = make_folds(sequences.domains), sequences.joined(supplement) if supplement else sequences
    fitted, validates = len(probed), False
    if gradients:
        runner.prepare(sequences.tokens.shape[1])
        if validates := not ranks.all(not runner.streamed):  # A search would else read the model twice more for these.
            probed = gradients.sequences
        gradients.make_room(SPLITS if validates else SPLITS[:1])
    weighed = range(len(sequences), fitted), range(fitted, len(probed))
    sums = probe_sums(runner, probed, seed, "Measuring sensitivity", folds, weighed, key, ranks, gradients)
    if gradients and validates:
        _keep_validation_weights(sums, gradients)
    token_weights = {name: found[:fitted] for name, found in sums.of_kind("token_weights").items()}
    coverage = {name: int(tokens) for name, tokens in sums.of_kind("coverage").items()}
    parts = [sequences.take(fold) for fold in folds], sums.of_kind("rows"), sums.of_kind("columns")
    explaining = sums.of_kind("inputs"), sums.of_kind("token_costs")
    return Statistics.from_sums(runner.layout, *parts, token_weights, coverage, *explaining)


def find_gradients(runner: Runner, gradients: BlockGradients, splits: Sequence[str], seed: int) -> None:
    """Find the gradients of those of these splits that the cache lacks, and the weights of the validation text's
    tokens.
    """
    lacking = [split for split in splits if not gradients.complete(split, len(runner.blocks))]
    if "validation" in splits and "validation" not in lacking and gradients.validation_weights is None:
        lacking.append("validation")
    if lacking:
        gradients.make_room(lacking)
        wanted = gradients.kept | {"validation": gradients.numbers["validation"]}
        numbers = {sequence for split in lacking for sequence in wanted[split]}
        # In the batches of the analysis: the last bits of a product depend on its shape, and would change some codes.
        folds = make_folds(gradients.sequences.domains[: gradients.supplement.start])
        weighed = [[x for x in own if x in numbers] for own in (*folds, gradients.supplement, wanted["validation"])]
        label = f"Weighing the {' and '.join(lacking)} text"
        sums = probe_sums(runner, gradients.sequences, seed, label, [], weighed, gradients=gradients)
        if "validation" in lacking:
            _keep_validation_weights(sums, gradients)


def _keep_validation_weights(sums: Sums, gradients: BlockGradients) -> None:
    first = gradients.numbers["validation"].start
    gradients.put_validation_weights(over_their_mean({k: x[first:] for k, x in sums.of_kind("token_weights").items()}))


def probe_sums(
    runner: Runner,
    sequences: Sequences,
    seed: int,
    label: str,
    folds: Sequence[Sequence[int]],
    weighed: Sequence[Sequence[int]] = (),
    key: str | None = None,
    ranks: Ranks = ALONE,
    gradients: BlockGradients | None = None,
    recording: type[Recorder] = Recorder,
) -> Sums:
    """Return the sums of the sequences in `folds`.

    Those that are `weighed` add only their tokens' weights and their gradients. No batch spans two lists.
    """
    runtime = runner.runtime
    own = {sequence for lists in (folds, weighed) for sequence in ranks.share([x for part in lists for x in part])}

    def attempt() -> Sums:
        runner.require_blockwise()
        blockwise, parts = runner.recomputes, []
        for fold, numbers in (*enumerate(folds), *((None, part) for part in weighed)):
            groups = runner.together(
                sequences, [sequence for sequence in numbers if sequence in own], runner.backward_tokens
            )
            parts += [Part(fold, tuple(group)) for group in groups]
        recorder, signs = recording(runner, len(folds), sequences, gradients), Signs(seed)
        savepoint = Savepoint(runtime.cache, key and f"{key}-{digest(parts, blockwise, _SAVEPOINT_VERSION)}")
        writer = gradients.writer if gradients else nullcontext()
        with runtime.progress(label, 100, "%") as bar, recorder.attached(), torch.enable_grad(), writer:
            for done in (_blockwise if blockwise else _whole)(recorder, sequences, parts, signs, savepoint):
                bar.update(int(100 * done) - bar.n)
        return recorder.sums

    sums = runner.retry_on_oom(attempt, sequences.tokens.shape[1])
    if ranks.size > 1:
        own_sums, sums = to_bytes(sums.items()), Sums()
        for name, array in (pair for data in ranks.exchange(own_sums) for pair in from_bytes(data)):
            sums.add(name, array)
    return sums


def _whole(
    recorder: Recorder, sequences: Sequences, parts: list[Part], signs: Signs, savepoint: Savepoint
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
            batch = runner.start(sequences.take(part.sequences))
            recorder.begin_part(part, batch.counted)
            features = runner.head.features(functools.partial(runner.forward, batch))
            _backward(runner, features, batch.counted, part, signs)
            del features
            recorder.flush()
            savepoint.save_if_due(functools.partial(state, done + 1))
            yield (done + 1) / len(parts)


def _blockwise(
    recorder: Recorder, sequences: Sequences, parts: list[Part], signs: Signs, savepoint: Savepoint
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

    batches = [runner.start(sequences.take(part.sequences)) for part in parts]
    inputs: list[dict[int, Activation | None]] = []  # For each block, of the batches that go through it.
    for index in range(remaining):
        with torch.no_grad():
            outputs = ((number, runner.run(batch, index)) for number, batch in enumerate(batches))
            inputs.append({number: batches[number].advance(x) for number, x in outputs if x is not None})
        yield (index + 1) / depth / 3

    if remaining == depth:  # Else the savepoint gave the gradients.
        for part, batch in zip(parts, batches, strict=True):
            recorder.begin_part(part, batch.counted)
            hidden = batch.as_leaf(batch.hidden)
            _backward(runner, runner.features(batch), batch.counted, part, signs)
            gradients.append(_gradient_of(hidden, batch, runner))
    for index in reversed(range(remaining)):
        for number, stored in inputs.pop().items():
            batch = batches[number]
            recorder.begin_part(parts[number], batch.counted)
            # The first block has no stored input: its gradient goes on into the embedding.
            hidden = batch.as_leaf(stored.get() if stored else None)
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
    """Backpropagate from the logits of these features, a run of tokens at a time, back through whatever made the
    features.
    """
    flat, gradients = features.detach().flatten(0, 1), []
    offsets = signs.offsets(part.sequences, features.shape[1])
    # KL is a mean over the places that count.
    factors = None if counted is None else (counted / counted.float().mean(1, True).sqrt()).view(-1, 1)
    for run in runner.logit_runs(len(flat)):
        logits = runner.head.logits(leaf := flat[run].requires_grad_())
        direction = fisher_direction(logits.detach(), signs, offsets[run])
        logits.backward(direction if factors is None else direction.mul_(factors[run]))
        gradients.append(leaf.grad)
        del logits, direction
    features.backward(torch.cat(gradients).view_as(features))  # type: ignore[arg-type]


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
