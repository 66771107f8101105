"""Running a model whole, or one block at a time over many batches."""

import gc
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.architecture import WITHOUT_RUNNING
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.errors import TransientError, WorkbenchError, first_line, warn
from workbench.model.activation_store import ActivationStore
from workbench.model.kv_cache import rounding_cache
from workbench.model.memory import Forecast, forecast
from workbench.model.replay import Batch, Handover, Replay
from workbench.model.skeleton import TOWERS, Slot, build_skeleton
from workbench.model.weights import Weights
from workbench.runtime.devices import batch_tokens
from workbench.runtime.settings import Runtime
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error
from workbench.text.windows import Windows
from workbench.util.console import size_text

# From a window's tokens [length] and its image files to the model's other arguments, for a batch of one.
PictureInputs = Callable[[Tensor, tuple[bytes, ...]], Mapping[str, Tensor]]
T = TypeVar("T")
_TRIAL_SHAPE = (3, 7)  # Windows and tokens. No other axis of a hidden state is likely to have these sizes.


class Runner:
    """A model that would not fit the memory limit is streamed: a block's weights replace the last one's."""

    def __init__(self, reader: Reader, runtime: Runtime, picture_inputs: PictureInputs | None = None) -> None:
        self.reader, self.layout, self.runtime = reader, reader.source.layout, runtime
        self.device, self.dtype = runtime.device, runtime.dtype
        self.model, self.blocks, slots, self.modules = build_skeleton(reader.source, runtime)
        self._replay, self._picture_inputs = Replay(self.model, self.blocks), picture_inputs
        self._weights = Weights(reader, self.device)
        self._slots: dict[int | None, list[Slot]] = {b: [] for b in (None, TOWERS, *range(len(self.blocks)))}
        for slot in slots:
            self._slots[slot.block].append(slot)
        self._tags: dict[int, Hashable] = {}  # By the id of a place, since tied places have one content.
        self._loaded: dict[int | None, Weights | None] = {}  # With whose weights, once all are in place.
        self._input_hooks: dict[Layer, RemovableHandle] = {}
        self._cache_hooks: dict[int, RemovableHandle] = {}
        self._axes = (0, 1)  # Of windows and tokens in a hidden state.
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
        for block in [None] if self.streamed else (None, *range(len(self.blocks))):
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
                self._unload(self._loaded.keys() - {None})
            else:
                raise TransientError(
                    "Out of memory, even with one block and one window at a time. Lower --seq-len, or use --device cpu."
                )
            gc.collect()  # The traceback's frames hold the failed attempt's tensors in cycles.
            torch.cuda.empty_cache()

    def together(self, windows: Windows, numbers: Sequence[int]) -> list[list[int]]:
        """These windows, in order, in groups that go through the model at once. One with pictures goes alone."""
        rows, groups = max(1, self.batch_tokens // windows.tokens.shape[1]), []
        for pictured, run in groupby(numbers, lambda number: bool(windows.pictures and windows.pictures[number])):
            alike, step = list(run), 1 if pictured else rows
            groups += [alike[start : start + step] for start in range(0, len(alike), step)]
        return groups

    def start(self, windows: Windows) -> Batch:
        """One of the groups of `together`, before the first block."""
        tokens, inputs = torch.tensor(windows.tokens, dtype=torch.long, device=self.device), {}
        if windows.pictures and windows.pictures[0]:
            assert self._picture_inputs is not None
            for name, value in self._picture_inputs(tokens[0].cpu(), windows.pictures[0]).items():
                inputs[name] = value.to(self.device, self.dtype if value.is_floating_point() else None)
        batch = Batch(tokens, inputs, self.activations)
        if windows.counted is not None:
            batch.counted = torch.tensor(windows.counted, device=self.device)
        return batch

    def batches(self, windows: Windows) -> list[Batch]:
        return [self.start(windows.take(group)) for group in self.together(windows, range(len(windows)))]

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

    def logits(self, batch: Batch) -> Tensor:
        """From the last block's hidden state, through the model's own norm, head and logit scaling."""
        self._load_outside(batch)
        return self._replay.logits(batch)

    @torch.no_grad()
    def finish(self, windows: Windows, advance: Callable[[float], object] | None = None) -> list[Batch]:
        """Take windows through all blocks. `advance` is told each share of a window that is done."""
        self.require_blockwise()
        return self._through_blocks(self.batches(windows), advance)

    def by_window(self, hidden: Tensor) -> Tensor:
        """A view of a hidden state, or of its gradient, as [windows, length, ...]."""
        return hidden.movedim(self._axes, (0, 1))

    def as_hidden(self, by_window: Tensor) -> Tensor:
        return by_window.movedim((0, 1), self._axes)

    @torch.no_grad()
    def require_blockwise(self) -> None:
        """Learn what the blocks pass each other, and refuse a model that a block at a time would mismeasure."""
        if self._runs_blockwise:
            return
        name, count = self.layout.name, math.prod(_TRIAL_SHAPE)
        tokens = torch.arange(5, 5 + count, device=self.device).view(_TRIAL_SHAPE)
        try:
            expected = self.forward(Batch(tokens, {}, self.activations)).float()
        except (WorkbenchError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Each architecture fails in its own way.
            raise WorkbenchError(
                f"transformers cannot run {name} on text alone ({type(error).__name__}: {first_line(error)}). "
                f"{WITHOUT_RUNNING}"
            ) from error
        if not expected.softmax(-1).isfinite().all():
            raise WorkbenchError(f"{name} gives NaN or infinite logits. Check its weights.")
        for self._replay.keeps_extras in (False, True):
            if self._gives(expected, Batch(tokens, {}, self.activations)):
                self._runs_blockwise = True
                return
        raise WorkbenchError(
            f"The blocks of {self.layout.model_type} cannot be run one at a time, which measuring needs. "
            f"{WITHOUT_RUNNING}"
        )

    def _gives(self, expected: Tensor, batch: Batch) -> bool:
        try:
            self._through_blocks([batch], None)
            assert batch.hidden is not None
            windows, length = map(batch.hidden.shape.index, _TRIAL_SHAPE)
            self._axes, finite = (windows, length), expected.isfinite()
            return bool((self.logits(batch).float() - expected)[finite].norm() <= 1e-2 * expected[finite].norm())
        except (WorkbenchError, torch.OutOfMemoryError):
            raise
        except Exception:  # A block missed something that an earlier one gives.
            return False
        finally:
            batch.release()

    def _through_blocks(self, batches: list[Batch], advance: Callable[[float], object] | None) -> list[Batch]:
        for index in range(len(self.blocks)):
            for batch in batches:
                if (output := self.run(batch, index)) is not None:
                    batch.hidden = output
            if advance:
                advance(sum(len(batch.tokens) for batch in batches) / len(self.blocks))
        for batch in batches:  # Shared keys and values would stay on the device for as long as the batch does.
            batch.handovers = {index: Handover(left.extras, {}) for index, left in batch.handovers.items()}
        return batches

    def _run(self, batch: Batch, index: int) -> tuple[Tensor, Handover] | None:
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

    def _unload(self, blocks: Collection[int | None]) -> None:
        for block in list(blocks):
            del self._loaded[block]
            for place, *_ in self._slots[block]:
                place.data = place.new_empty(0)
                self._tags.pop(id(place), None)

    def _load(self, block: int | None) -> None:
        if self._loaded.get(block) is self._weights:
            return
        if self.streamed and block not in (None, TOWERS):
            self._unload(self._loaded.keys() - {None, TOWERS, block})
        self._loaded[block] = None
        for place, shape, content, _ in self._slots[block]:
            tag = self._weights.tag(content)
            if id(place) in self._tags and self._tags[id(place)] == tag:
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
            self._tags[id(place)] = tag
        if block is None and self.layout.tied:
            self._tie(self._weights.own_head())
        if block is not None and block != TOWERS:
            self._round_cache(block)
        self._loaded[block] = self._weights

    def _tie(self, own_head: Tensor | None) -> None:
        tied = self.model.get_input_embeddings().weight
        head = tied if own_head is None else torch.nn.Parameter(own_head.to(tied), requires_grad=False)
        self.model.get_output_embeddings().weight = head

    def _round_cache(self, block: int) -> None:
        if earlier := self._cache_hooks.pop(block, None):
            earlier.remove()
        if scales := self._weights.cache_scales(block):
            self._cache_hooks[block] = rounding_cache(self.blocks[block], scales)

    def _round_inputs(self, layer: Layer, grid: Grid | None) -> None:
        if earlier := self._input_hooks.pop(layer, None):
            earlier.remove()
        if grid and layer.name in self.modules:
            self._input_hooks[layer] = self.modules[layer.name].register_forward_pre_hook(partial(_on_grid, grid))


def _on_grid(grid: Grid, _: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    x = inputs[0].float()
    return rtn_error(x, grid).add_(x).to(inputs[0].dtype)
