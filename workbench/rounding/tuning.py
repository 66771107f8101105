"""Tuning a quantized model's stored scales and its norms on KL from the source, with all codes frozen.

Each step runs the model with the very numbers that a file would hold, and takes the gradient straight through their
rounding.
"""

import math
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.model.divergence import Reference
from workbench.model.skeleton import OUTSIDE, Slot
from workbench.rounding.quantizer import QuantizedWeights
from workbench.schemes.grids import Quantized
from workbench.schemes.roundings import TUNING_STEPS
from workbench.sensitivity.gradients import Arrays, Savepoint

_NORM = re.compile(r"(norm\w*|\bln_\w+)\.(weight|bias)$")
# A single scale's gradient is mostly noise, so it moves more slowly than a whole row or layer does.
_RATE, _SHARED_RATE, _NORM_RATE = 1.5e-3, 3e-3, 6e-3
_BETAS = (0.9, 0.99)

# By a layer's name, the logarithms [rows, scales in a row, 1] of factors on its scales; by a norm's, what to add to it.
Changes = Mapping[str, Tensor]


class _ChangedNorms(Reader):
    def __init__(self, reader: Reader, changes: Changes) -> None:
        super().__init__(reader.source)
        self._changes = changes

    def plain(self, name: str, rows: range | None = None) -> Tensor:
        values = super().plain(name, rows)
        return (values + self._changes[name].cpu()).to(values.dtype) if name in self._changes else values


class TunedWeights(QuantizedWeights):
    def __init__(self, untuned: QuantizedWeights, changes: Changes) -> None:
        vars(self).update(vars(untuned))
        self.reader, self._changes = _ChangedNorms(untuned.reader, changes), changes

    def quantized(self, layer: Layer, rows: range | None = None) -> Quantized | None:
        found = super().quantized(layer, rows)
        if found is None or (logarithms := self._changes.get(layer.name)) is None:
            return found
        factors = (logarithms[rows.start : rows.stop] if rows else logarithms).to(self.device).exp()
        return found._replace(scales=found.grid.rescaled(found.scales, factors))

    def layer(self, layer: Layer) -> Tensor:
        found = self.quantized(layer) if layer.name in self._changes else None
        return found.values() if found else super().layer(layer)

    def tag(self, content: Layer | str) -> Hashable:
        return self if _name(content) in self._changes else super().tag(content)


def tune(reference: Reference, weights: QuantizedWeights, norms: bool, savepoint: Savepoint) -> Changes:
    """Return the changes after Adam has gone through the reference's text, at a rate that falls to zero."""
    runner, order = reference.runner, np.random.default_rng(0).permutation(len(reference.sequences))
    steps = [own.tolist() for own in np.array_split(order, min(TUNING_STEPS, len(order)))]
    slots = [slot for slot in runner.slots if _is_tuned(slot, weights, norms)]
    changes = {_name(slot.content): _Change(slot, weights) for slot in slots}
    if not changes:
        return {}
    saved = dict(savepoint.load())
    for name, change in changes.items() if saved else ():
        for part, numbers in enumerate(change.states):
            numbers.copy_(torch.from_numpy(saved[f"{part} {name}"]))

    def state(done: int) -> Arrays:
        yield "done", np.array(done)
        yield from ((f"{n} {name}", x.cpu().numpy()) for name in changes for n, x in enumerate(changes[name].states))

    first = int(saved.get("done", 0))
    with runner.runtime.progress("Tuning scales", len(steps)) as bar:
        bar.update(first)
        for step in range(first, len(steps)):
            current = TunedWeights(weights, {name: change.value for name, change in changes.items()})
            reference.backpropagate(steps[step], current, partial(_gathering, slots, changes))
            for change in changes.values():
                change.step(step + 1, 1 - step / len(steps))
            savepoint.save_if_due(partial(state, step + 1))
            bar.update()
    return {name: change.value for name, change in changes.items()}


def _name(content: Layer | str) -> str:
    return content.name if isinstance(content, Layer) else content


def _is_tuned(slot: Slot, weights: QuantizedWeights, norms: bool) -> bool:
    """Only the blocks are. Steps that suit them are far too large for a head, and `compare` tells by the embedding and
    the last norm which model a file is of.
    """
    if slot.block in OUTSIDE:
        return False
    if isinstance(slot.content, Layer):
        return slot.content.name in weights.assignment and not weights.assignment[slot.content.name].is_function
    is_stored = slot.content in weights.reader.source.decoded.tensors
    return norms and is_stored and len(slot.shape) == 1 and bool(_NORM.search(slot.content))


class _Change:
    """One tensor's change, under Adam. A layer's is a sum of parts for each scale, each row and the whole."""

    def __init__(self, slot: Slot, weights: QuantizedWeights) -> None:
        self._content, device = slot.content, slot.tensor.device
        if isinstance(slot.content, Layer):
            found = weights.quantized(slot.content, range(1))
            assert found is not None
            stored = found.scales.scale if found.scales.block_scale is None else found.scales.block_scale
            shapes: list[tuple[int, ...]] = [
                (slot.content.rows, stored.shape[1], 1),
                (slot.content.rows, 1, 1),
                (1, 1, 1),
            ]
            self._rates: list[Any] = [_RATE, _SHARED_RATE, _SHARED_RATE]
        else:  # Some norms store their factor less 1, so an entry near zero need not be a small factor.
            sizes = weights.tensor(slot.content).to(device).float().abs()
            shapes, self._rates = [sizes.shape], [_NORM_RATE * sizes.clamp(min=sizes.median())]
        self.states = [torch.zeros(3, *shape, device=device) for shape in shapes]
        self._gradient = torch.zeros(shapes[0], device=device)

    @property
    def value(self) -> Tensor:
        return sum((state[0] for state in self.states[1:]), self.states[0][0])

    @torch.no_grad()
    def gather(self, weight: Tensor) -> None:
        """Take the gradient off a weight as soon as it has one, so that no two are held."""
        gradient, weight.grad = weight.grad, None
        assert gradient is not None
        if isinstance(self._content, Layer):
            gradient = gradient.mul_(weight).T if self._content.transposed else gradient.mul_(weight)
            gradient = gradient.reshape(*self._gradient.shape[:2], -1).sum(2, True, dtype=torch.float32)
        self._gradient += gradient.nan_to_num_(0, 0, 0)

    def step(self, number: int, share: float) -> None:
        for (value, mean, square), rate in zip(self.states, self._rates, strict=True):
            gradient = self._gradient.sum_to_size(value.shape)
            mean.lerp_(gradient, 1 - _BETAS[0])
            square.lerp_(gradient.square(), 1 - _BETAS[1])
            unbiased = math.sqrt(1 - _BETAS[1] ** number) / (1 - _BETAS[0] ** number)
            # Plain Adam would move the scales of rows that hardly matter as far as any, and on noise alone.
            value.sub_(mean / (square + square.mean()).sqrt_().add_(1e-12) * (rate * share * unbiased))
        self._gradient.zero_()


@contextmanager
def _gathering(slots: list[Slot], changes: Mapping[str, _Change]) -> Iterator[None]:
    with ExitStack() as stack:
        for slot in slots:
            stack.callback(slot.tensor.requires_grad_().requires_grad_, False)
            stack.enter_context(slot.tensor.register_post_accumulate_grad_hook(changes[_name(slot.content)].gather))
        yield
