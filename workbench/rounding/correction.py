"""Rounding each layer of a recipe so that it also makes up for the error that reaches it.

The text goes through the source and through the quantized model side by side, a block at a time. A layer's weight is
first moved by least squares, so that on the quantized model's inputs it gives the source's outputs. A layer that adds
to the residual stream also aims to undo that stream's drift.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.layout import Layer
from workbench.model.replay import Activation, Batch
from workbench.model.runner import Runner
from workbench.rounding.hessians import Hessians
from workbench.rounding.layer_cache import Record
from workbench.rounding.quantizer import Grids, QuantizedWeights, Quantizer, Rounded, batches_by_shape
from workbench.runtime.devices import add_product
from workbench.schemes.factors import regress
from workbench.schemes.grids import Grid, Quantized
from workbench.schemes.scheme import Assignment, Scheme
from workbench.sensitivity.gradients import BlockGradients
from workbench.targets.weights import Weights
from workbench.util.files import digest

_ADDING_ROLES = ("o", "down")


class _SourceStream(Hessians):
    """Keeps what a block was given and what its layers gave, and learns how the block is wired."""

    def __init__(self, runner: Runner, gradients: BlockGradients, token_weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(runner, gradients, token_weights)
        self.outputs: dict[Layer, list[Activation]] = {}  # By batch, with the layers in the order of their calls.
        self.inputs: list[Activation | None] = []
        self.stages: list[list[Layer]] = []  # Runs of layers that read the same inputs.
        self._last_inputs: Tensor | None = None

    def advance(self, block: int | None, layers: Collection[Layer], two_sided: Collection[Layer] = ()) -> None:
        self._forget()
        super().advance(block, layers, two_sided)
        self._last_inputs = None
        # A layer that is not called once for each batch has nothing to be compared with.
        for layer in [layer for layer, kept in self.outputs.items() if len(kept) != len(self._batches)]:
            for kept in self.outputs.pop(layer):
                kept.release()

    def close(self) -> None:
        self._forget()
        super().close()

    def residual_gain(self) -> float | None:
        """Return the factor with which the block adds its layers' outputs to its input, if that is all it does."""
        adding = [kept[0].get().float() for layer, kept in self.outputs.items() if layer.role in _ADDING_ROLES]
        if not adding or not self.inputs or self.inputs[0] is None or (after := self._batches[0][1].hidden) is None:
            return None
        added, change = torch.stack(adding).sum(0).flatten(), (after.float() - self.inputs[0].get()).flatten()
        if len(added) != len(change):
            return None
        gain = added @ change / (added @ added)
        gain, miss = torch.stack([gain, (change - gain * added).norm() / change.norm()]).tolist()
        return gain if miss < 0.05 else None

    def _forget(self) -> None:
        for kept in filter(None, (*self.inputs, *(own for by_batch in self.outputs.values() for own in by_batch))):
            kept.release()
        self.outputs, self.inputs, self.stages = {}, [], []

    @contextmanager
    def _watching(self, layers: Collection[Layer]) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(self._runner.modules[layer.name].register_forward_hook(partial(self._keep, layer)))
            yield

    def _keep(self, layer: Layer, _: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if layer not in self.outputs:
            if inputs[0] is not self._last_inputs:
                self.stages.append([])
            self.stages[-1].append(layer)
            self._last_inputs = inputs[0]
        self.outputs.setdefault(layer, []).append(self._runner.activations.put(output.detach().clone()))

    def _passed(self, batch: Batch, output: Tensor) -> None:
        self.inputs.append(batch.advance(output))


class _StageEndedError(Exception):
    """Ends a block's pass once the wanted layers have run."""


class _QuantizedStream(Hessians):
    """Gives the H of the quantized model's inputs, the source's G, and weights that are moved towards its outputs."""

    def __init__(
        self, runner: Runner, gradients: BlockGradients, token_weights: Mapping[str, np.ndarray], source: _SourceStream
    ) -> None:
        super().__init__(runner, gradients, token_weights)
        self._source, self._products, self._aims = source, dict[Layer, Tensor](), dict[Layer, Tensor]()
        self._drift: Tensor | None = None  # Of the residual stream, in the units of the layers' outputs.
        self._number = 0  # Of the running batch.

    def collect(self, block: int, stage: Sequence[Layer]) -> None:
        """Run the block as far as these layers, which must have the source's weights."""
        runner, source, gain = self._runner, self._source, self._source.residual_gain()
        self._span, self._tempered, self._products, self._lower = slice(0, 0), {}, {}, {}
        with ExitStack() as stack:
            for layer in source.outputs:
                hook = partial(self._compare, layer, stage)
                stack.enter_context(runner.modules[layer.name].register_forward_hook(hook))
            for number, (sequences, batch) in enumerate(self._batches):
                self._number, self._span = number, slice(self._span.stop, self._span.stop + len(sequences))
                given, hidden = source.inputs[number], batch.hidden
                self._drift = (given.get().float() - hidden) / gain if gain and given and hidden is not None else None
                with suppress(_StageEndedError):
                    runner.run(batch, block)
        self._seen, self._aims = set(self._lower), {}
        for layer in stage:
            hessian = self._finished(self._lower[layer.name])
            moved = regress(self._products.pop(layer).to(self._device), hessian, self.tokens)
            self._aims[layer] = moved.add_(super().weight(layer)).contiguous()

    def weight(self, layer: Layer) -> Tensor:
        return self._aims.pop(layer)

    def output_hessians(self, layers: Iterable[Layer]) -> dict[Layer, Tensor]:
        return self._source.output_hessians(layers)

    def _compare(
        self, layer: Layer, stage: Sequence[Layer], _: Any, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        adds = self._drift is not None and layer.role in _ADDING_ROLES
        if not adds and layer not in stage:
            return
        miss = self._source.outputs[layer][self._number].get().float() - output
        if self._drift is not None and adds:
            miss = self._drift = miss + self._drift.view_as(miss)
        if layer not in stage:
            return
        self._add(layer.name, layer.name, None, inputs)
        x = inputs[0].flatten(0, -2).float()
        if layer not in self._products:
            self._products[layer] = x.new_zeros(layer.rows, layer.columns)
        weighed = miss.flatten(0, -2) * self._weights(layer.name, x)[:, None]
        add_product(self._products[layer], weighed.T.contiguous(), x)
        if layer == stage[-1]:
            raise _StageEndedError


class CorrectingQuantizer(Quantizer):
    """Has one recipe's layers. Those that are not corrected are as `plain` rounds them.

    Routed experts are among those: the two models send them different tokens, and each gets few.
    """

    def __init__(self, plain: Quantizer, assignment: Assignment) -> None:
        super().__init__(plain.model, plain.target, plain.asked, plain.analysis)
        self._plain, self._assignment, layers = plain, assignment, plain.model.layout.by_name
        self._identity = digest(plain.key, plain.asked.identity, sorted(assignment.items()), plain.model.layout.untied)
        self.key = (self.target.name, self._identity, self.analysis.key)
        dense = (layers[name] for name in assignment if layers[name].in_decoder and layers[name].kind == "linear")
        self._corrected = {x for x in dense if self._takes_hessians(x) and not assignment[x.name].is_function}
        self._fresh: dict[Layer, Quantized] = {}  # Of the block at hand, which may not have reached the disk yet.

    def grids(self, wanted: Mapping[Layer, Collection[Scheme]]) -> dict[Layer, list[Grid]]:
        return super().grids({layer: schemes for layer, schemes in wanted.items() if layer in self._corrected})

    def quantized(self, layer: Layer, scheme: Scheme, rows: range | None = None) -> Quantized:
        if layer not in self._corrected:
            return self._plain.quantized(layer, scheme, rows)
        return self._fresh.get(layer) or super().quantized(layer, scheme, rows)

    def _round_blocks(
        self, missing: Grids, by_block: dict[int | None, list[Layer]], gradients: BlockGradients, validation: Hessians
    ) -> Rounded:
        runner, token_weights = self.model.runner, self.analysis.statistics.token_weights
        with ExitStack() as stack:
            stack.callback(self._fresh.clear)
            source = stack.enter_context(closing(_SourceStream(runner, gradients, token_weights)))
            stream = stack.enter_context(closing(_QuantizedStream(runner, gradients, token_weights, source)))
            for block in range(1 + max(block or 0 for block in by_block)):
                waiting = by_block.get(block, [])
                two_sided = self._two_sided(waiting, missing, source)
                validation.advance(block, waiting, two_sided)
                source.advance(block, [x for x in self._corrected if x.block == block and waiting], two_sided)
                for layer in [x for x in waiting if x not in source.outputs]:
                    yield from self._kept(self._as_plain(layer), waiting)
                for stage in filter(None, ([x for x in stage if x in waiting] for stage in source.stages)):
                    with runner.using(self._so_far(block, waiting)):
                        stream.collect(block, stage)
                    for alike in batches_by_shape(stage, runner.plan.solve_elements):
                        wanted = {layer: missing[layer] for layer in alike}
                        yield from self._kept(self._round_together(wanted, stream, validation), waiting)
                with runner.using(self._so_far(block, ())):
                    stream.advance(block, ())
                self._fresh.clear()

    def _as_plain(self, layer: Layer) -> Rounded:
        quantized = self._plain.quantized(layer, self._assignment[layer.name])
        yield layer, quantized, Record(1.0, None)

    def _kept(self, rounded: Rounded, waiting: list[Layer]) -> Rounded:
        for layer, quantized, record in rounded:
            self._fresh[layer] = quantized
            waiting.remove(layer)
            yield layer, quantized, record

    def _so_far(self, block: int, waiting: Collection[Layer]) -> Weights:
        """Return the block without the layers that are still `waiting`. The first also reads the embedding."""
        layers = (x for x in self.model.layout.layers if x.block == block or (block == 0 and x.is_input_embedding))
        names = (layer.name for layer in layers if layer not in waiting and layer.name in self._assignment)
        return QuantizedWeights(self.model, {name: self._assignment[name] for name in names}, self, {})
