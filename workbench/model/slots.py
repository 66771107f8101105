"""Filling a skeleton with weights, a block at a time."""

import re
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from workbench.checkpoint.layout import Layer
from workbench.errors import WorkbenchError
from workbench.model.kv_cache import rounding_cache
from workbench.model.skeleton import TOWERS, Skeleton, Slot
from workbench.model.weights import Weights
from workbench.schemes.grids import Grid
from workbench.schemes.nearest import rtn_error

OUTSIDE = (None, TOWERS)  # In place of a block's number: the embeddings, norm and head, and the towers.


class Slots:
    def __init__(self, skeleton: Skeleton, tied: bool) -> None:
        self._skeleton, self._tied = skeleton, tied
        self._slots: dict[int | None, list[Slot]] = {b: [] for b in (*OUTSIDE, *range(len(skeleton.blocks)))}
        for slot in skeleton.slots:
            self._slots[slot.block].append(slot)
        self._places = {slot.content: slot.tensor for slot in skeleton.slots if isinstance(slot.content, Layer)}
        self._tags: dict[int, Hashable] = {}  # By the id of a place, since tied places have one content.
        self._input_hooks: dict[Layer, RemovableHandle] = {}
        self._cache_hooks: dict[int, RemovableHandle] = {}
        self._lent: dict[object, Tensor] | None = None
        self.loaded: dict[int | None, Weights | None] = {}  # With whose weights, once all are in place.

    def load(self, block: int | None, weights: Weights) -> None:
        """Only what differs from the weights in place is read."""
        self.loaded[block] = None
        for slot in self._slots[block]:
            place, tag = slot.tensor, weights.tag(slot.content)
            if id(place) in self._tags and self._tags[id(place)] == tag:
                continue
            self._empty(place)
            if self._lent is None or block in OUTSIDE:
                place.data = self._value(slot, weights)
            else:
                name = slot.content.name if isinstance(slot.content, Layer) else slot.content
                if (kind := (re.sub(r"\d+", "", name), slot.shape, place.dtype)) not in self._lent:
                    self._lent[kind] = self._value(slot, weights)
                place.data = self._lent[kind]
            self._tags[id(place)] = tag
        if block is None and self._tied:
            self._tie(weights.own_head())
        if block is not None and block != TOWERS:
            self._round_cache(block, weights)
        self.loaded[block] = weights

    def unload(self, blocks: Collection[int | None]) -> None:
        for block in list(blocks):
            del self.loaded[block]
            for slot in self._slots[block]:
                self._empty(slot.tensor)

    def unload_blocks(self, but: int | None = None) -> None:
        self.unload(self.loaded.keys() - {*OUTSIDE, but})

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Blocks borrow the weights of the first like one. That shows how the model runs, without reading all of it."""
        self._lent = {}
        try:
            yield
        finally:
            self._lent = None
            self.unload_blocks()

    def source_weight(self, layer: Layer) -> Tensor | None:
        """[rows, columns], if the source's is in place."""
        place = self._places.get(layer)
        if place is None or self._tags.get(id(place), True) is not None or place.ndim != 2:
            return None
        return place.detach().T if layer.transposed else place.detach()

    def _empty(self, place: Tensor) -> None:
        place.data = place.new_empty(0)
        self._tags.pop(id(place), None)

    def _value(self, slot: Slot, weights: Weights) -> Tensor:
        place, shape, content, _ = slot
        if isinstance(content, Layer):
            value = weights.layer(content)
            value = value.T if content.transposed else value
            self._round_inputs(content, weights.input_grid(content))
        else:
            value = weights.tensor(content)
        if value.numel() != shape.numel():
            raise WorkbenchError(f"{content} does not have the shape {list(shape)} that config.json gives it.")
        return value.to(place.device, place.dtype).reshape(shape).contiguous()

    def _tie(self, own_head: Tensor | None) -> None:
        model = self._skeleton.model
        tied = model.get_input_embeddings().weight
        head = tied if own_head is None else torch.nn.Parameter(own_head.to(tied), requires_grad=False)
        model.get_output_embeddings().weight = head

    def _round_cache(self, block: int, weights: Weights) -> None:
        if earlier := self._cache_hooks.pop(block, None):
            earlier.remove()
        if scales := weights.cache_scales(block):
            self._cache_hooks[block] = rounding_cache(self._skeleton.blocks[block], scales)

    def _round_inputs(self, layer: Layer, grid: Grid | None) -> None:
        if earlier := self._input_hooks.pop(layer, None):
            earlier.remove()
        if grid and (module := self._skeleton.modules.get(layer.name)):
            self._input_hooks[layer] = module.register_forward_pre_hook(partial(_on_grid, grid))


def _on_grid(grid: Grid, _: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    x = inputs[0].float()
    return rtn_error(x, grid).add_(x).to(inputs[0].dtype)
