"""Running a model whole, or one block at a time over many batches."""

import gc
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import Source
from workbench.errors import PassingError, WorkbenchError, warn
from workbench.model.activation_store import ActivationStore, Kept
from workbench.model.memory import Forecast, forecast
from workbench.model.skeleton import build_skeleton
from workbench.model.weights import Weights
from workbench.runtime.devices import batch_tokens, choose_device, compute_dtype, free_memory
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error
from workbench.util.console import size_text

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
T = TypeVar("T")


class Batch:
    """Windows on their way through the blocks."""

    def __init__(self, tokens: Tensor, shelf: ActivationStore) -> None:
        self.tokens, self._shelf = tokens, shelf
        self.kept: Kept = lambda: tokens
        self.arguments: list[Arguments] = []  # What the model passes each block besides the hidden state.

    @property
    def hidden(self) -> Tensor:
        return self.kept()

    @hidden.setter
    def hidden(self, value: Tensor) -> None:
        self.kept = self._shelf.keep(value)


class _CapturedError(Exception):
    """Ends a forward pass once the last block's arguments are known."""


class Runner:
    """A model that would not fit in `max_memory` bytes is streamed: a block's weights replace the last one's."""

    def __init__(
        self,
        source: Source,
        device: str | torch.device = "auto",
        trust_remote_code: bool = False,
        max_memory: int | None = None,
    ) -> None:
        self.source, self.layout, self.reader = source, source.layout, Reader(source)
        self.device = choose_device(device)
        self.dtype = compute_dtype(self.device)
        self.model, self.blocks, slots, self.modules = build_skeleton(
            source, self.device, self.dtype, trust_remote_code
        )
        self.original = Weights(self.reader, self.device)
        self._weights = self.original
        self._slots = {b: [slot for slot in slots if slot.block == b] for b in (None, *range(len(self.blocks)))}
        self._tags: dict[Layer | str, Hashable] = {}
        self._loaded: set[int | None] = set()
        self._input_hooks: dict[Layer, RemovableHandle] = {}
        self._returns_tuple: bool | None = None
        self._runs_blockwise = False
        self.batch_tokens = self._window = batch_tokens(self.device)
        limit, needs = max_memory or free_memory(self.device), self.forecast()
        self.spare_bytes = limit - needs.resident
        self.streamed = self.spare_bytes < 0
        self.shelf = ActivationStore(max(0, limit - needs.streamed) // 2 if self.streamed else math.inf)
        if needs.streamed > limit:
            warn(
                f"Even a block at a time, {self.layout.name} is forecast to need {size_text(needs.streamed)}, "
                f"more than the {size_text(limit)} at hand."
            )
        for index, block in enumerate(self.blocks):
            block.register_forward_pre_hook(partial(_load_when_called, weakref.ref(self), index))

    def use(self, weights: Weights) -> None:
        """Run with these weights from now on. Only what differs is loaded, and only when needed."""
        self._weights = weights

    def whole(self) -> Any:
        """The transformers model, with every weight in place or, if streamed, loaded as its block is called."""
        for block in [None] if self.streamed else self._slots:
            self._load(block)
        return self.model

    def forecast(self, tokens: int = 0) -> Forecast:
        return forecast(self.layout, self.dtype.itemsize, self.batch_tokens, tokens)

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Do `work`; each time that the device runs out of memory, again with smaller batches, and then streamed."""
        while True:
            with suppress(torch.OutOfMemoryError):
                return work()
            if self.batch_tokens > self._window:
                self.batch_tokens //= 2
            elif not self.streamed or self.shelf.allowance > 0:
                self.streamed, self.shelf = True, ActivationStore(0)
                self._unload(keep=None)
            else:
                raise PassingError(
                    "Out of memory, even with one block and one window at a time. Lower --seq-len, or use --device cpu."
                )
            gc.collect()
            torch.cuda.empty_cache()

    def on_device(self, tokens: np.ndarray) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self.device)

    def batch_rows(self, length: int) -> int:
        self._window = length
        return max(1, self.batch_tokens // length)

    def batches(self, tokens: np.ndarray) -> list[Tensor]:
        return list(self.on_device(tokens).split(self.batch_rows(tokens.shape[1])))

    def start(self, tokens: Tensor) -> Batch:
        """Run as far as the first block."""
        self._load(None)
        batch = Batch(tokens, self.shelf)

        def record(*arguments: Any, **options: Any) -> Any:
            hidden = arguments[0] if arguments else options.pop("hidden_states")
            if not batch.arguments:
                batch.hidden = hidden
            batch.arguments.append((arguments[1:], options))
            if self._returns_tuple is None:
                with self.block(0):
                    block = self.blocks[0]
                    output = type(block).forward(block, hidden, *arguments[1:], **options)
                self._returns_tuple = isinstance(output, tuple)
            if len(batch.arguments) == len(self.blocks):
                raise _CapturedError
            return self._as_output(hidden)

        with self._blocks_replaced(record), suppress(_CapturedError):
            self.model(input_ids=tokens, use_cache=False)
        return batch

    @contextmanager
    def block(self, index: int) -> Iterator[Callable[[Batch], Tensor]]:
        """With this block's weights in place, yield a function from a batch to its next hidden state."""
        self._load(index)

        def run(batch: Batch) -> Tensor:
            arguments, options = batch.arguments[index]
            output = self.blocks[index](batch.hidden, *arguments, **options)
            return output[0] if isinstance(output, tuple) else output

        yield run

    def logits(self, batch: Batch) -> Tensor:
        """From the last block's hidden state, through the model's own norm, head and logit scaling."""
        self._load(None)
        hidden = batch.hidden
        with self._blocks_replaced(lambda *_, **__: self._as_output(hidden)):
            return self.model(input_ids=batch.tokens, use_cache=False).logits

    @torch.no_grad()
    def finish(self, tokens: np.ndarray, advance: Callable[[float], object] | None = None) -> list[Batch]:
        """Take windows through all blocks. `advance` is told each share of a window that is done."""
        batches = [self.start(rows) for rows in self.batches(tokens)]
        for index in range(len(self.blocks)):
            with self.block(index) as run:
                for batch in batches:
                    batch.hidden = run(batch)
            if advance:
                advance(len(tokens) / len(self.blocks))
        return batches

    @torch.no_grad()
    def require_blockwise(self, tokens: np.ndarray) -> None:
        """Refuse a model whose blocks pass each other more than the hidden state."""
        if self._runs_blockwise:
            return
        (batch,) = self.finish(tokens[:1, :8])
        expected = self.whole()(input_ids=batch.tokens, use_cache=False).logits.float()
        if not expected.isfinite().all():
            raise WorkbenchError(f"{self.layout.name} gives NaN or infinite logits. Check its weights.")
        if (self.logits(batch).float() - expected).norm() > 1e-2 * expected.norm():
            raise WorkbenchError(
                f"The blocks of {self.layout.model_type} cannot be run one at a time. "
                "Keep it in memory whole, with --trials 0 and the rtn or weighted rounding."
            )
        self._runs_blockwise = True

    def _as_output(self, hidden: Tensor) -> Any:
        return (hidden, None, None) if self._returns_tuple else hidden

    @contextmanager
    def _blocks_replaced(self, forward: Callable[..., Any]) -> Iterator[None]:
        for block in self.blocks:
            block.forward = forward
        try:
            yield
        finally:
            for block in self.blocks:
                del block.forward

    def _unload(self, keep: int | None) -> None:
        for block in self._loaded - {None, keep}:
            self._loaded.remove(block)
            for place, _, content, _ in self._slots[block]:
                place.data = place.new_empty(0)
                self._tags.pop(content, None)

    def _load(self, block: int | None) -> None:
        if self.streamed and block is not None:
            self._unload(keep=block)
        self._loaded.add(block)
        for place, shape, content, _ in self._slots[block]:
            tag = self._weights.tag(content)
            if content in self._tags and self._tags[content] == tag:
                continue
            if isinstance(content, Layer):
                value = self._weights.layer(content)
                value = value.T if content.transposed else value
                self._round_inputs(content, self._weights.input_grid(content))
            else:
                value = self._weights.tensor(content)
            if value.numel() != shape.numel():
                raise WorkbenchError(f"{content} does not have the shape {list(shape)} that config.json gives it.")
            place.data = value.to(self.device, place.dtype).reshape(shape).contiguous()
            self._tags[content] = tag

    def _round_inputs(self, layer: Layer, grid: Grid | None) -> None:
        if earlier := self._input_hooks.pop(layer, None):
            earlier.remove()
        if grid:
            self._input_hooks[layer] = self.modules[layer.name].register_forward_pre_hook(partial(_on_grid, grid))


def _load_when_called(reference: "weakref.ref[Runner]", index: int, block: Any, _: Any) -> None:
    """The reference is weak so that dropping the runner frees the weights at once."""
    if (runner := reference()) and runner.streamed and "forward" not in vars(block):  # Replaced blocks need none.
        runner._load(index)


def _on_grid(grid: Grid, _: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    x = inputs[0].float()
    return rtn_error(x, grid).add_(x).to(inputs[0].dtype)
