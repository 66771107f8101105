"""Running a model whole, or one block at a time over many batches."""

import gc
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.errors import TransientError, WorkbenchError, warn
from workbench.model.activation_store import Activation, ActivationStore
from workbench.model.memory import Forecast, forecast
from workbench.model.skeleton import build_skeleton
from workbench.model.weights import Weights
from workbench.runtime.devices import batch_tokens
from workbench.runtime.settings import Runtime
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error
from workbench.text.windows import Windows
from workbench.util.console import size_text

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
T = TypeVar("T")


class Batch:
    """Windows on their way through the blocks."""

    def __init__(self, tokens: Tensor, store: ActivationStore) -> None:
        self.tokens, self._store = tokens, store
        self._hidden: Activation | None = None
        self.arguments: list[Arguments] = []  # What the model passes each block besides the hidden state.

    @property
    def hidden(self) -> Tensor:
        assert self._hidden is not None
        return self._hidden.get()

    @hidden.setter
    def hidden(self, value: Tensor) -> None:
        self.release()
        self._hidden = self._store.put(value)

    def advance(self, output: Tensor) -> Activation:
        """Take `output` as the hidden state, and hand over the earlier one instead of releasing it."""
        earlier, self._hidden = self._hidden, self._store.put(output)
        assert earlier is not None
        return earlier

    def release(self) -> None:
        if self._hidden:
            self._hidden.release()
            self._hidden = None


class _CapturedError(Exception):
    """Ends a forward pass once the last block's arguments are known."""


class Runner:
    """A model that would not fit the memory limit is streamed: a block's weights replace the last one's."""

    def __init__(self, reader: Reader, runtime: Runtime) -> None:
        self.reader, self.layout, self.runtime = reader, reader.source.layout, runtime
        self.device, self.dtype = runtime.device, runtime.dtype
        self.model, self.blocks, slots, self.modules = build_skeleton(reader.source, runtime)
        self._weights = Weights(reader, self.device)
        self._slots = {b: [slot for slot in slots if slot.block == b] for b in (None, *range(len(self.blocks)))}
        self._tags: dict[Layer | str, Hashable] = {}
        self._loaded: set[int | None] = set()
        self._input_hooks: dict[Layer, RemovableHandle] = {}
        self._returns_tuple: bool | None = None
        self._runs_blockwise = False
        self.batch_tokens = batch_tokens(self.device)
        limit, needs = runtime.memory_limit(), self.forecast()
        self.spare_bytes = limit - needs.resident
        self.streamed = self.spare_bytes < 0
        room = max(0, limit - needs.streamed) // 2 if self.streamed else math.inf
        self.activations = ActivationStore(room, runtime.cache)
        if needs.streamed > limit:
            warn(
                f"Even a block at a time, {self.layout.name} is forecast to need {size_text(needs.streamed)}, "
                f"more than the {size_text(limit)} at hand."
            )
        self._load_hooks = [
            block.register_forward_pre_hook(partial(self._load_when_called, index))
            for index, block in enumerate(self.blocks)
        ]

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
        self._unload(self._loaded)

    def close(self) -> None:
        self.unload()
        self.activations.close()
        for hook in self._load_hooks:  # They refer to this runner, and so to the source.
            hook.remove()

    def whole(self) -> Any:
        """The transformers model, with every weight in place or, if streamed, loaded as its block is called."""
        for block in [None] if self.streamed else self._slots:
            self._load(block)
        return self.model

    def forecast(self, tokens: int = 0) -> Forecast:
        return forecast(self.layout, self.dtype.itemsize, self.batch_tokens, tokens)

    def retry_on_oom(self, work: Callable[[], T], seq_len: int) -> T:
        """Do `work`; each time that the device runs out of memory, again with smaller batches, and then streamed."""
        while True:
            with suppress(torch.OutOfMemoryError):
                return work()
            if self.batch_tokens > seq_len:
                self.batch_tokens //= 2
            elif not self.streamed or self.activations.limit > 0:
                self.streamed, self.activations.limit = True, 0
                self._unload(self._loaded - {None})
            else:
                raise TransientError(
                    "Out of memory, even with one block and one window at a time. Lower --seq-len, or use --device cpu."
                )
            gc.collect()  # The traceback's frames hold the failed attempt's tensors in cycles.
            torch.cuda.empty_cache()

    def on_device(self, tokens: np.ndarray) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=self.device)

    def batch_rows(self, length: int) -> int:
        return max(1, self.batch_tokens // length)

    def batches(self, tokens: np.ndarray) -> list[Tensor]:
        return list(self.on_device(tokens).split(self.batch_rows(tokens.shape[1])))

    def start(self, tokens: Tensor) -> Batch:
        """Run as far as the first block."""
        self._load(None)
        batch = Batch(tokens, self.activations)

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
    def require_blockwise(self, windows: Windows) -> None:
        """Refuse a model whose blocks pass each other more than the hidden state."""
        if self._runs_blockwise:
            return
        (batch,) = self.finish(windows.tokens[:1, :8])
        expected = self.whole()(input_ids=batch.tokens, use_cache=False).logits.float()
        if not expected.isfinite().all():
            raise WorkbenchError(f"{self.layout.name} gives NaN or infinite logits. Check its weights.")
        blockwise = self.logits(batch).float()
        batch.release()
        if (blockwise - expected).norm() > 1e-2 * expected.norm():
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

    def _load_when_called(self, index: int, block: Any, _: Any) -> None:
        if self.streamed and "forward" not in vars(block):  # Replaced blocks need no weights.
            self._load(index)

    def _unload(self, blocks: Collection[int | None]) -> None:
        for block in list(blocks):
            self._loaded.remove(block)
            for place, _, content, _ in self._slots[block]:
                place.data = place.new_empty(0)
                self._tags.pop(content, None)

    def _load(self, block: int | None) -> None:
        if self.streamed and block is not None:
            self._unload(self._loaded - {None, block})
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


def _on_grid(grid: Grid, _: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    x = inputs[0].float()
    return rtn_error(x, grid).add_(x).to(inputs[0].dtype)
