"""Running a model whole, or one block at a time over many batches."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.architecture import WITHOUT_RUNNING
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.errors import TransientError, Wording, WorkbenchError, first_line, warn
from workbench.model.memory import Planner, dimensions
from workbench.model.replay import ActivationStore, Batch, BlockOutputs, Head, Projection, Replay, ReplayedHead
from workbench.model.skeleton import TOWERS, Slots, build_skeleton, whole_model
from workbench.runtime.devices import is_out_of_memory, plain_attention, return_freed_memory, surviving_oom
from workbench.runtime.settings import Runtime
from workbench.targets.weights import Weights
from workbench.text.sequences import Sequences
from workbench.util.console import size_text

# Learning what a model's blocks pass each other, and refusing a model that a block at a time would mismeasure.

_SHAPE = (3, 7)  # Sequences and tokens. No other axis of a hidden state is likely to have these sizes.


class BlockInterface(NamedTuple):
    axes: tuple[int, int]  # Of sequences and tokens in a hidden state.
    head: Head


@torch.no_grad()
def learn(runner: "Runner", replay: Replay) -> BlockInterface:
    layout, store = runner.layout, ActivationStore(math.inf, 0, runner.runtime.cache)
    tokens = torch.arange(5, 5 + math.prod(_SHAPE), device=runner.device).view(_SHAPE)
    try:
        expected = runner.forward(Batch(tokens, {}, store)).float()
    except Exception as error:  # Each architecture fails in its own way.
        if isinstance(error, WorkbenchError) or is_out_of_memory(error):
            raise
        raise WorkbenchError(
            f"transformers cannot run {layout.name} on text alone ({type(error).__name__}: {first_line(error)}). "
            f"{WITHOUT_RUNNING}"
        ) from error
    if not expected.softmax(-1).isfinite().all():
        raise WorkbenchError(f"{layout.name} gives NaN or infinite logits. Check its weights.")
    for replay.keeps_extras in (False, True):
        try:
            (batch,) = runner.through_blocks([Batch(tokens, {}, store)])
            assert batch.hidden is not None
            sequences, length = map(batch.hidden.shape.index, _SHAPE)
            if _close(runner.logits(batch), expected):
                return BlockInterface((sequences, length), _head(runner, replay, batch, expected))
        except Exception as error:  # A block missed something that an earlier one gives.
            if isinstance(error, WorkbenchError) or is_out_of_memory(error):
                raise
    raise WorkbenchError(
        f"The blocks of {layout.model_type} cannot be run one at a time, which measuring needs. {WITHOUT_RUNNING}"
    )


def _head(runner: "Runner", replay: Replay, sample: Batch, expected: Tensor) -> Head:
    head = ReplayedHead(runner.model.get_output_embeddings(), partial(replay.logits, sample))
    with suppress(AttributeError, IndexError, RuntimeError, TypeError):
        features = head.features(partial(replay.logits, sample))
        assert sample.hidden is not None
        sample.hidden = torch.ones_like(sample.hidden)  # Hooks that watch for large values will see it.
        if _close(head.logits(features.flatten(0, 1)[2:10]), expected.flatten(0, 1)[2:10]):
            return head
    return Head()


def _close(found: Tensor, expected: Tensor) -> bool:
    finite = expected.isfinite()
    return bool((found.float() - expected).where(finite, 0).norm() <= 1e-2 * expected.where(finite, 0).norm())


# From a sequence's tokens [length] and its image files to the model's other arguments, for a batch of one.
ImageInputs = Callable[[Tensor, tuple[bytes, ...]], Mapping[str, Tensor]]
Watch = Callable[[int, Batch, Tensor], None]  # Is shown the output of each block.
T = TypeVar("T")


class Runner:
    """Follows the memory plan for the longest sequences that it has been prepared for."""

    def __init__(self, reader: Reader, runtime: Runtime, image_inputs: ImageInputs | None = None) -> None:
        self.reader, self.layout, self.runtime = reader, reader.source.layout, runtime
        self.device, self.dtype = runtime.device, runtime.dtype
        skeleton = build_skeleton(reader.source, runtime)
        self.model, self.blocks, self.slots, self.modules = skeleton
        self._replay, self._image_inputs = Replay(self.model, self.blocks), image_inputs
        self._slots = Slots(skeleton, self.layout.tied)
        self._weights = self._source = Weights(reader, self.device)
        self._learned: BlockInterface | None = None
        self._one_block = False
        self.planner = Planner(self.layout, runtime.hardware(), 1)
        self.plan = self.planner.plan()
        self.activations = ActivationStore(
            self.planner.room(self.plan), self.planner.hardware.host_free // 2, runtime.cache
        )
        self._hooks = [
            block.register_forward_pre_hook(partial(self._load_when_called, index))
            for index, block in enumerate(self.blocks)
        ]
        self._hooks += [block.register_forward_hook(self._count) for block in self.blocks]

    @property
    def streamed(self) -> bool:
        """Whether a block's weights replace the last one's."""
        return self.plan.streamed or self._one_block

    @property
    def recomputes(self) -> bool:
        """Whether a backward pass runs each block again, and so keeps only the blocks' inputs."""
        return self.plan.recomputes or self.streamed

    @property
    def backward_tokens(self) -> int:
        """That go through a backward pass at once."""
        return self.plan.batch_tokens if self.recomputes else self.plan.probe_tokens

    @property
    def holds_all_blocks(self) -> bool:
        return self._slots.loaded.keys() >= set(range(len(self.blocks)))

    def prepare(self, seq_len: int) -> None:
        """Plan for sequences of this length."""
        if seq_len <= self.planner.seq_len:
            return
        self.planner = planner = Planner(self.layout, self.planner.hardware, seq_len)
        self.plan = planner.plan()
        self.activations.limit = planner.room(self.plan)
        if self.streamed:
            self._slots.unload_blocks()
        if (needed := planner.peaks(self.plan).analysis) > planner.hardware.free:
            warn(
                f"Even a block at a time, {self.layout.name} is forecast to need {size_text(needed)} for sequences of "
                f"{seq_len} tokens, more than the {size_text(planner.hardware.free)} at hand."
            )

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Stream the weights for one pass that needs the room more than it needs the weights afterwards."""
        earlier, self._one_block = self._one_block, True
        self._slots.unload_blocks()
        try:
            yield
        finally:
            self._one_block = earlier

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Run with these weights in place of the source's. Only what differs is loaded, and only when needed."""
        earlier, self._weights = self._weights, weights
        try:
            yield
        finally:
            self._weights = earlier

    def unload(self) -> None:
        """Free all weights. They are read again when they are needed."""
        self._slots.unload(self._slots.loaded)
        vars(self).pop("source_head", None)

    def close(self) -> None:
        self.unload()
        self.activations.close()
        for hook in self._hooks:  # They refer to this runner, and so to the source.
            hook.remove()

    def whole(self) -> Any:
        """The transformers model, with every weight in place or, if streamed, loaded as its block is called."""
        for block in [None] if self.streamed else (None, *range(len(self.blocks))):
            self._load(block)
        return self.model

    def standalone(self, weights: Weights) -> Any:
        """Return a transformers model with these weights, which nothing that this runner does later changes.

        If this runner is streamed, so is that model. Otherwise this one frees its own weights to make room.
        """
        self.unload()
        if not self.streamed:
            return whole_model(self.reader.source, self.runtime, weights)
        other = Runner(self.reader, self.runtime)
        other.plan, other._weights = self.plan, weights
        return other.whole()

    def source_weight(self, layer: Layer, device: torch.device) -> Tensor:
        """Return a weight as the reader gives it, but not read again if it is in place unrounded.

        It must not be changed.
        """
        exact = self.dtype == torch.float32 or self.reader.is_bfloat16(layer)
        if exact and (found := self._slots.source_weight(layer)) is not None:
            return found.to(device, torch.float32).contiguous()
        return self.reader.weight(layer, device)

    def retry_on_oom(self, work: Callable[[], T], seq_len: int) -> T:
        """Do `work` on sequences of this length; each time that the device runs out of memory, under a smaller plan."""
        self.prepare(seq_len)
        while True:
            return_freed_memory()
            with surviving_oom(), plain_attention(self.device):
                return work()
            if (smaller := self.plan.smaller(seq_len)) is None:
                raise TransientError(
                    "Out of memory, even with one block and one sequence at a time. "
                    + Wording("Lower {seq_len}, or use {device:cpu}.")
                )
            self.plan, self.activations.limit = smaller, 0
            if self.streamed:
                self._slots.unload_blocks()
            gc.collect()  # The traceback's frames hold the failed attempt's tensors in cycles.

    def together(self, sequences: Sequences, numbers: Sequence[int], tokens: int | None = None) -> list[list[int]]:
        """These sequences, in order, in groups that go through the model at once. One with images goes alone."""
        rows, groups = max(1, (tokens or self.plan.batch_tokens) // sequences.tokens.shape[1]), []
        for with_an_image, run in groupby(numbers, lambda number: bool(sequences.images and sequences.images[number])):
            alike, step = list(run), 1 if with_an_image else rows
            groups += [alike[start : start + step] for start in range(0, len(alike), step)]
        return groups

    def start(self, sequences: Sequences) -> Batch:
        """One of the groups of `together`, before the first block."""
        tokens, inputs = torch.tensor(sequences.tokens, dtype=torch.long, device=self.device), {}
        if sequences.images and sequences.images[0]:
            assert self._image_inputs is not None
            for name, value in self._image_inputs(tokens[0].cpu(), sequences.images[0]).items():
                inputs[name] = value.to(self.device, self.dtype if value.is_floating_point() else None)
        batch = Batch(tokens, inputs, self.activations)
        if sequences.counted is not None:
            batch.counted = torch.tensor(sequences.counted, device=self.device)
        return batch

    def batches(self, sequences: Sequences) -> list[Batch]:
        return [self.start(sequences.take(group)) for group in self.together(sequences, range(len(sequences)))]

    def forward(self, batch: Batch) -> Tensor:
        """The logits, from the model's own pass through all blocks."""
        self._load_outside(batch)
        return self.whole()(input_ids=batch.tokens, **batch.inputs, use_cache=False).logits

    def run(self, batch: Batch, index: int) -> Tensor | None:
        """One block's output from the batch's hidden state. None if the model passes it by."""
        if (result := self._run(batch, index)) is None:
            return None
        batch.handovers[index] = result[1].detached()
        return result[0]

    def run_back(self, batch: Batch, index: int, gradient: Tensor) -> None:
        """Run a block again, and take back through it `gradient` and what later blocks took from its handover."""
        if (previous := batch.last_before(index)) is not None:
            for tensor in batch.handovers[previous].tensors:
                tensor.requires_grad_()
        result = self._run(batch, index)
        assert result is not None
        pairs = zip(result[1].tensors, batch.handovers.pop(index).tensors, strict=True)
        handed = [(new, old.grad) for new, old in pairs if new.grad_fn and old.grad is not None]
        outputs, gradients = zip((result[0], gradient), *handed, strict=True)
        torch.autograd.backward(outputs, gradients)

    def backpropagate(self, batches: Sequence[Batch], from_features: Callable[[int, Tensor], None]) -> None:
        """Take gradients back to the weights. `from_features` starts each numbered batch's at the head's inputs."""
        if not self.recomputes:
            for number, batch in enumerate(batches):
                from_features(number, self.head.features(partial(self.forward, batch)))
            return
        with torch.no_grad():
            runs = ((i, batch, self.run(batch, i)) for i in range(len(self.blocks)) for batch in batches)
            inputs = [(index, batch, batch.advance(output)) for index, batch, output in runs if output is not None]
        leaves = {batch: batch.as_leaf(batch.hidden) for batch in batches}
        for number, batch in enumerate(batches):
            from_features(number, self.features(batch))
        while inputs:
            index, batch, stored = inputs.pop()
            output, leaves[batch] = leaves[batch], batch.as_leaf(stored.get() if stored else None)
            assert output is not None and output.grad is not None
            self.run_back(batch, index, output.grad)
            if stored:
                stored.release()

    def logits(self, batch: Batch) -> Tensor:
        """Return the logits from the last block's hidden state, through the model's own norm, head and logit
        scaling.
        """
        self._load_outside(batch)
        return self._replay.logits(batch)

    def features(self, batch: Batch) -> Tensor:
        """What the head is given, [sequences, length, width], from the last block's hidden state."""
        return self.head.features(partial(self.logits, batch))

    def logit_runs(self, tokens: int) -> list[slice]:
        """Runs of this many tokens whose logits fit in memory."""
        step = self.plan.logit_tokens(dimensions(self.layout).vocabulary)
        return [slice(start, start + step) for start in range(0, tokens, step)]

    @property
    def head(self) -> Head:
        return self._blockwise().head

    @cached_property
    def source_head(self) -> Projection:
        with self.using(self._source):
            self._load(None)
        return self.head.frozen()

    @torch.no_grad()
    def finish(
        self, sequences: Sequences, advance: Callable[[float], object] | None = None, watch: Watch | None = None
    ) -> list[Batch]:
        """Take sequences through all blocks. `advance` is told each share of a sequence that is done."""
        self.require_blockwise()
        return self.through_blocks(self.batches(sequences), advance, watch=watch)

    def through_blocks(
        self,
        batches: list[Batch],
        advance: Callable[[float], object] | None = None,
        nudged: Sequence[Batch] = (),
        watch: Watch | None = None,
    ) -> list[Batch]:
        """Run all blocks.

        In those of the batches that are `nudged`, the last bit of the first block's output is changed.
        """
        for index in range(len(self.blocks)):
            for batch in batches:
                if (output := self.run(batch, index)) is not None:
                    nudge = index == 0 and batch in nudged
                    batch.hidden = output * (1 + torch.finfo(output.dtype).eps) if nudge else output
                    if watch and batch not in nudged:
                        watch(index, batch, output)
            if advance:
                advance(sum(len(batch.tokens) for batch in batches) / len(self.blocks))
        for batch in batches:  # Shared keys and values would stay on the device for as long as the batch does.
            batch.handovers = {index: BlockOutputs(left.extras, {}) for index, left in batch.handovers.items()}
        return batches

    def by_sequence(self, hidden: Tensor) -> Tensor:
        """A view of a hidden state, or of its gradient, as [sequences, length, ...]."""
        return hidden.movedim(self._blockwise().axes, (0, 1))

    def as_hidden(self, by_sequence: Tensor) -> Tensor:
        return by_sequence.movedim((0, 1), self._blockwise().axes)

    def require_blockwise(self) -> None:
        """Refuse a model that a block at a time would mismeasure."""
        self._blockwise()

    def _blockwise(self) -> BlockInterface:
        def attempt() -> BlockInterface:
            with self.using(self._source):
                with suppress(WorkbenchError), self.streaming(), self._slots.lending():
                    return learn(self, self._replay)
                return learn(self, self._replay)  # Only its own weights can be held against a model.

        self._learned = self._learned or self.retry_on_oom(attempt, self.planner.seq_len)
        return self._learned

    def _run(self, batch: Batch, index: int) -> tuple[Tensor, BlockOutputs] | None:
        self._load_outside(batch)
        self._load(index)
        return self._replay.run(batch, index)

    def _load_outside(self, batch: Batch) -> None:
        self._load(None)
        if batch.inputs:
            self._load(TOWERS)

    def _load_when_called(self, index: int, block: Any, _: Any) -> None:
        if self.streamed and "forward" not in vars(block):  # Replaced blocks need no weights.
            self._load(index)

    def _count(self, block: Any, _: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        if self._learned and "forward" not in vars(block):
            tokens = math.prod(hidden.shape[axis] for axis in self._learned.axes)
            self.runtime.meter.count(tokens, backward=False)
            self.runtime.meter.count(tokens * hidden.requires_grad, backward=True)

    def _load(self, block: int | None) -> None:
        if self._slots.loaded.get(block) is not self._weights:
            if self.streamed:
                self._slots.unload_blocks(but=block)
            self._slots.load(block, self._weights)


# Whether a float32 model can run in float16, whose largest number is 65,504.

# The largest activations belong to the first token and to a few common ones, so a short pass finds their order of
# magnitude. Other text may go somewhat higher.
_LIMIT = 65_504 / 4
_TRIAL_SHAPE = (2, 32)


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
    tokens = np.random.default_rng(0).integers(0, min(vocabulary, 1000), _TRIAL_SHAPE, dtype=np.int32)
    if type(first := layout.setting("bos_token_id")) is int and 0 <= first < vocabulary:
        tokens[0, 0] = first
    runner.require_blockwise()
    with ExitStack() as stack:
        for module in (*runner.modules.values(), *runner.blocks):
            stack.callback(module.register_forward_hook(record).remove)
        runner.forward(runner.start(Sequences(tokens, ("",) * len(tokens))))
    return bool(torch.stack(largest).amax() > _LIMIT)
