"""Running a model whole, or one block at a time over many batches."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import Source
from workbench.devices import batch_tokens, choose_device, compute_dtype
from workbench.errors import WorkbenchError
from workbench.running.skeleton import build_skeleton
from workbench.running.weights import Weights
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class Batch:
    """Windows on their way through the blocks."""

    tokens: Tensor
    hidden: Tensor
    arguments: list[Arguments]  # What the model passes each block besides the hidden state.


class _CapturedError(Exception):
    """Ends a forward pass once the last block's arguments are known."""


class Runner:
    def __init__(self, source: Source, device: str | torch.device = "auto", trust_remote_code: bool = False) -> None:
        self.source, self.layout, self.reader = source, source.layout, Reader(source)
        self.device = choose_device(device)
        self.dtype = compute_dtype(self.device)
        self.model, self.blocks, slots, self.modules = build_skeleton(
            source, self.device, self.dtype, trust_remote_code
        )
        self.original = Weights(self.reader)
        self._weights = self.original
        self._slots = {b: [slot for slot in slots if slot.block == b] for b in (None, *range(len(self.blocks)))}
        self._tags: dict[Layer | str, Hashable] = {}
        self._input_hooks: dict[Layer, RemovableHandle] = {}
        self._returns_tuple: bool | None = None

    def use(self, weights: Weights) -> None:
        """Run with these weights from now on. Only what differs is loaded, and only when needed."""
        self._weights = weights

    def whole(self) -> Any:
        """The transformers model, with every weight in place."""
        for block in self._slots:
            self._load(block)
        return self.model

    def batches(self, tokens: np.ndarray) -> list[Tensor]:
        rows = max(1, batch_tokens(self.device) // tokens.shape[1])
        return list(torch.tensor(tokens, dtype=torch.long, device=self.device).split(rows))

    def start(self, tokens: Tensor) -> Batch:
        """Run as far as the first block."""
        self._load(None)
        batch = Batch(tokens, tokens, [])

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
        with self._blocks_replaced(lambda *_, **__: self._as_output(batch.hidden)):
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
        (batch,) = self.finish(tokens[:1, :8])
        expected = self.whole()(input_ids=batch.tokens, use_cache=False).logits.float()
        if not expected.isfinite().all():
            raise WorkbenchError(f"{self.layout.name} gives NaN or infinite logits. Check its weights.")
        if (self.logits(batch).float() - expected).norm() > 1e-2 * expected.norm():
            raise WorkbenchError(
                f"The blocks of {self.layout.model_type} cannot be run one at a time. "
                "Use --trials 0 and the rtn or weighted rounding."
            )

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

    def _load(self, block: int | None) -> None:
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
