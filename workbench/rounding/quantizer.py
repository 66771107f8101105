"""Applies a rounding to a model's layers: collects what the rounding needs, and caches what it gives."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from functools import cached_property
from operator import itemgetter
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.attention import CacheScales, attention_modules
from workbench.checkpoint.layout import HEAD, Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.checkpoint.reader import absmax_of
from workbench.errors import TransientError, warn
from workbench.model.memory import Shape, rounded_bytes
from workbench.model.model import Model
from workbench.recipe.provenance import Calibration
from workbench.rounding.hessians import HeldOutSketches, Hessians
from workbench.rounding.layer_cache import Record, RoundedLayerCache
from workbench.runtime.devices import (
    chunk_rows,
    exact_products,
    plain_attention,
    product,
    return_freed_memory,
    solving_device,
    surviving_oom,
)
from workbench.schemes.factors import Sketches
from workbench.schemes.floats import global_scale, input_grid
from workbench.schemes.grids import Grid, Quantized, joined
from workbench.schemes.nearest import rtn_error
from workbench.schemes.roundings import Rounding
from workbench.schemes.scheme import FULL, Assignment, Scheme, run_elements
from workbench.sensitivity.activations import measure_inputs, score_kv_cache
from workbench.sensitivity.gradients import SPLITS, BlockGradients, GradientLostError, bulk_key
from workbench.sensitivity.metrics import quantized_by_function
from workbench.sensitivity.probe import find_gradients
from workbench.sensitivity.statistics import Statistics, head_key
from workbench.sensitivity.table import Sensitivity
from workbench.targets.target import Target
from workbench.targets.weights import Weights
from workbench.util.files import digest
from workbench.util.names import brief

# A model under a recipe: what the writer, the trials and the baselines all consume.


class QuantizedLayers(Protocol):
    """Gives any prepared layer under any prepared scheme. Threads call it at once."""

    @property
    def key(self) -> Hashable:
        """Equal keys give equal layers."""

    def quantized(self, layer: Layer, scheme: Scheme, rows: range | None = None) -> Quantized: ...

    def values(self, layer: Layer, scheme: Scheme) -> Tensor: ...

    def input_scale(self, layer: Layer, scheme: Scheme) -> float | None: ...


class QuantizedWeights(Weights):
    """The source's weights, with the assigned layers exactly as they are written. Made by `Quantizer.weights`."""

    def __init__(
        self, model: Model, assignment: Assignment, layers: QuantizedLayers, cache: Mapping[int, CacheScales]
    ) -> None:
        """`cache` has the blocks whose KV cache is in FP8."""
        super().__init__(model.reader, solving_device(model.runtime.device))
        self.assignment, self.cache, self._layers = assignment, cache, layers

    def quantized(self, layer: Layer, rows: range | None = None) -> Quantized | None:
        """Codes and scales; None for a layer that stays at 16 bits."""
        scheme = self.assignment.get(layer.name)
        return self._layers.quantized(layer, scheme, rows) if scheme else None

    def input_scale(self, layer: Layer) -> float | None:
        """Return the input scale of a layer whose inputs are rounded under a stored scale."""
        return self._layers.input_scale(layer, self.assignment.get(layer.name, FULL))

    def tag(self, content: Layer | str) -> Hashable:
        scheme = self.assignment.get(content.name) if isinstance(content, Layer) else None
        return scheme and (self._layers.key, scheme)

    def layer(self, layer: Layer) -> Tensor:
        scheme = self.assignment.get(layer.name)
        return self._layers.values(layer, scheme) if scheme else super().layer(layer)

    def input_grid(self, layer: Layer) -> Grid | None:
        return input_grid(self.assignment.get(layer.name, FULL), self.input_scale(layer))

    def cache_scales(self, block: int) -> CacheScales | None:
        return self.cache.get(block)


# How a rounding's KL compares with rtn's, which the probe predicts.


def kl_ratio(
    statistics: Statistics,
    layer: Layer,
    weight: Tensor,
    quantized: Quantized,
    inputs: Tensor | None,
    outputs: Tensor | None = None,
) -> float:
    """Return this rounding's loss over the loss that the probe predicts for rtn.

    `inputs` and `outputs` are sketches of H and G, or their diagonals.
    """
    if inputs is None:
        return 1.0

    def on_device(array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=weight.device)

    keys = statistics.keys_of(layer)
    outputs = on_device(statistics.rows[keys[-1]]) if outputs is None else outputs
    rows, columns = _diagonal(outputs), _diagonal(inputs)
    # A tied embedding's H is the head's, and feedback that suits the head adds to the error of each look-up.
    uses = [
        (on_device(statistics.rows[key]), on_device(statistics.fold_shares @ statistics.columns[key]))
        for key in (keys if len(keys) > 1 and inputs.ndim == 2 else ())
    ]
    step, sums = max(1, run_elements(not weight.is_cpu) // layer.columns) if outputs.ndim == 1 else layer.rows, []
    for run in (slice(start, start + step) for start in range(0, layer.rows, step)):
        own = Quantized(quantized.grid, quantized.codes[run], quantized.scales.each(itemgetter(run)))
        error, squares = own.values().sub_(weight[run]), rtn_error(weight[run], own.grid).square_()
        losses = [rows[run] @ squares @ columns, *(left[run] @ squares @ right for left, right in uses)]
        losses += [left[run] @ error.square() @ right for left, right in uses[:1]]
        error = error.mul_(inputs.sqrt()) if inputs.ndim == 1 else product(error, inputs.T)
        error = error.mul_(outputs[run, None].sqrt()) if outputs.ndim == 1 else product(outputs, error)
        sums.append(torch.stack([error.square_().sum(), *losses]))
    loss, plain, *tied = torch.stack(sums).sum(0).tolist()
    ratio = loss / plain if plain > 0 else 1.0
    if not tied or (whole := tied[0] + tied[1]) <= 0:
        return ratio
    _, plain_as_head, in_look_ups = tied
    return (in_look_ups + plain_as_head * ratio) / whole


def sampled_ratio(rows: Tensor, quantized: Quantized, inputs: Tensor) -> float:
    """Estimate `kl_ratio` from a few rows, for a rounding whose errors are independent of each other."""
    errors = quantized.values().sub_(rows), rtn_error(rows, quantized.grid)
    loss, plain = torch.stack([(error.square_() @ _diagonal(inputs)).sum() for error in errors]).tolist()
    return loss / plain if plain > 0 else 0.0


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix if matrix.ndim == 1 else matrix.square().sum(0)


ROUNDING_VERSION = 6  # Raise it when a change makes cached layers stale.
_SINGULAR, _NO_GAIN = "singular", "no gain"  # Why a layer does without error feedback.
# Of the plain rounding's held-out loss. A smaller gain seldom carries to other text.
_WORTH_KEEPING = 0.97
_CLEAR_GAIN, _SAMPLED_ROWS = 0.85, 64  # Below this share of what a few rows give, the rest need not be rounded.

Wanted = Mapping[Layer, Collection[Scheme]]
Grids = Mapping[Layer, Collection[Grid]]
Rounded = Iterator[tuple[Layer, Quantized, Record]]


class Quantizer:
    """A layer's rounding never depends on the schemes of other layers, so each is done once and reused."""

    def __init__(self, model: Model, target: Target, rounding: Rounding, sensitivity: Sensitivity | None) -> None:
        """`sensitivity` may be None if neither the rounding nor any scheme needs an analysis."""
        self.model, self.rounding, self.asked = model, rounding.per_layer, rounding
        self.target, self._sensitivity = target, sensitivity and sensitivity.matching(model.layout)
        self._reader, self._device = model.reader, solving_device(model.runtime.device)
        self._absmax = absmax_of(model.reader)
        self._records: dict[tuple[Layer, Grid], Record] = {}  # Of what is known to be in the cache.
        self._identity = self.rounding.identity
        self.key = (target.name, self._identity, sensitivity and sensitivity.key)

    def weights(self, assignment: Assignment, layout: Layout | None = None) -> QuantizedWeights:
        """Return the model's weights with the KV cache that `layout` has."""
        cache = {block: self.cache_scales(layout)[block] for block in layout.fp8_cache} if layout else {}
        return self.weights_for([assignment], cache)[0]

    def cache_scales(self, layout: Layout) -> dict[int, CacheScales]:
        """Return the scales of every block, if any of the layout's has an FP8 cache."""
        blocks = attention_modules(layout) if layout.fp8_cache else {}
        if not (blocks and self.target.rules.cache_scales):
            return dict.fromkeys(blocks, CacheScales())
        self._sensitivity = score_kv_cache(self.model, self.analysis)
        return {block: CacheScales(*self.analysis.kv_cache["scales"][block].tolist()) for block in blocks}

    def weights_for(
        self, assignments: Sequence[Assignment], cache: Mapping[int, CacheScales] | None = None
    ) -> list[QuantizedWeights]:
        """Whatever needs the model run is done here, in one pass for all, so that reading the result never does."""
        wanted: dict[Layer, set[Scheme]] = {}
        for name, scheme in (pair for assignment in assignments for pair in assignment.items()):
            wanted.setdefault(layer := self.model.layout.by_name[name], set()).add(scheme)
            self.input_scale(layer, scheme)
        if self.rounding.needs_hessians:
            self.prepare(self.grids(wanted))
        return [QuantizedWeights(self.model, assignment, self, cache or {}) for assignment in assignments]

    def kl_ratios(self, wanted: Wanted) -> dict[tuple[str, Scheme], float]:
        """Round these options, and give each one's KL over rtn's, as measured on validation text."""
        if not self.rounding.needs_analysis:
            return {}
        self.prepare(grids := self.grids(wanted))
        return {(x.name, grid.scheme): self._records[x, grid].kl_ratio for x in grids for grid in grids[x]}

    def known_ratios(self, assignments: Sequence[Assignment]) -> dict[tuple[str, Scheme], float]:
        """Return the ratios of those of these options that have been rounded already."""
        found, layers = {}, self.model.layout.by_name
        for name, scheme in {pair for assignment in assignments for pair in assignment.items()}:
            if name in self.analysis.index and scheme.quantized and not scheme.is_function:
                pair = layers[name], self._grid(layers[name], scheme)
                if record := self._records.get(pair) or self._cache.record(*pair):
                    found[name, scheme] = record.kl_ratio
        return found

    def grids(self, wanted: Wanted) -> dict[Layer, list[Grid]]:
        """Return the grids of those options that the cache keeps."""
        analysed = (layer for layer in wanted if layer.name in self.analysis.index)
        return {
            x: [self._grid(x, scheme) for scheme in sorted(wanted[x]) if scheme.quantized and not scheme.is_function]
            for x in analysed
        }

    def quantized(self, layer: Layer, scheme: Scheme, rows: range | None = None) -> Quantized:
        grid = self._grid(layer, scheme)
        if self.rounding.needs_analysis and (cached := self._cache.get(layer, grid, self._device, rows)):
            return cached
        if self._takes_hessians(layer):
            raise TransientError(f"The rounded {layer.name} vanished from the cache. Run the command again.")
        runs = self._reader.runs(layer, chunk_rows(layer.columns, self._device), self._device, rows)
        return joined([self._alone(layer, weight, grid) for weight in runs])

    def values(self, layer: Layer, scheme: Scheme) -> Tensor:
        """Return the float32 weight that a runtime would compute with. What a user's function gives is never kept."""
        if not scheme.is_function:
            return self.quantized(layer, scheme).values()
        statistics = self._sensitivity.statistics if self._sensitivity else None
        return quantized_by_function(scheme, layer, self._reader.weight(layer, self._device), statistics)

    def input_scale(self, layer: Layer, scheme: Scheme) -> float | None:
        return global_scale(scheme, self._input_absmax[layer.name]) if scheme.calibrated else None

    @property
    def analysis(self) -> Sensitivity:
        assert self._sensitivity is not None, f"{self.rounding.name} and its schemes were said to need no analysis"
        return self._sensitivity

    @cached_property
    def _cache(self) -> RoundedLayerCache:
        name = digest(ROUNDING_VERSION, self._identity)
        return RoundedLayerCache(self.model.runtime.cache, bulk_key(self.analysis.key, self.analysis.text), name)

    @cached_property
    def _input_absmax(self) -> Mapping[str, float]:
        analysis = self.analysis
        return analysis.input_absmax or measure_inputs(self.model.runner, analysis.text["calibration"]).absmax

    def _grid(self, layer: Layer, scheme: Scheme) -> Grid:
        return self.target.rules.grid(layer, scheme, self.model.layout, self._absmax)

    def _takes_hessians(self, layer: Layer) -> bool:
        if not self.rounding.needs_hessians or layer.name not in self.analysis.index:
            return False
        if layer.in_decoder and (placement := placement_of(self.model.layout)):
            return placement.module(layer) is not None
        return layer.kind != "embedding" or (self.model.layout.tied and layer.is_input_embedding)

    def _alone(self, layer: Layer, weight: Tensor, grid: Grid) -> Quantized:
        reached = self.rounding.needs_analysis and self.analysis.statistics.coverage.get(layer.name)
        return self.rounding.round(weight, grid, self._importance(layer) if reached else None)

    def _importance(self, layer: Layer) -> Tensor:
        return torch.tensor(self.analysis.statistics.importance(layer), device=self._device)

    @torch.no_grad()
    def prepare(self, *wanted: Grids) -> None:
        """Round into the cache what it lacks, in one pass. Grids may be any target's."""

        def attempt() -> None:
            while True:
                with suppress(GradientLostError):  # The next try finds it again.
                    return self._fill_cache(wanted)

        with exact_products():
            # Apart, since a first try that runs no model must not build one.
            with surviving_oom(), plain_attention(self.model.runtime.device):
                return attempt()
            return self.model.runner.retry_on_oom(attempt, self.analysis.text["calibration"].tokens.shape[1])

    def _fill_cache(self, wanted: Sequence[Grids]) -> None:
        pairs = dict.fromkeys((x, grid) for grids in wanted for x in grids for grid in grids[x])
        found: dict[tuple[Layer, Grid], Record] = {}
        missing: dict[Layer, list[Grid]] = {}
        for layer, grid in (pair for pair in pairs if pair not in self._records):
            if record := self._cache.record(layer, grid):
                found[layer, grid] = record
            else:
                missing.setdefault(layer, []).append(grid)
        if missing:
            runtime, count = self.model.runtime, sum(map(len, missing.values()))
            return_freed_memory()
            runtime.cache.make_room(sum(rounded_bytes(x, g.scheme) for x, grids in missing.items() for g in grids))
            with runtime.progress(f"Rounding ({self.rounding.name})", count, "option") as bar, self._cache.writer:
                for layer, quantized, record in self._round(missing):
                    self._cache.put(layer, quantized, record)
                    found[layer, quantized.grid] = record
                    bar.update()
        self._records |= found
        if names := [layer.name for (layer, _), record in found.items() if record.fallback == _SINGULAR]:
            warn(f"{brief(names)}: its matrix is singular, so {self.rounding.name} rounded it without error feedback.")
        if lost := sum(record.fallback == _NO_GAIN for record in found.values()):
            self.model.runtime.say(
                f"Error feedback showed no gain on held-out text for {lost:,} of {len(found):,} rounded layers, which "
                "do without it. More text would let more of them gain."
            )

    def _round(self, missing: Grids) -> Rounded:
        by_block: dict[int | None, list[Layer]] = {}
        for layer, grids in missing.items():
            if self._takes_hessians(layer):
                by_block.setdefault(layer.block, []).append(layer)
            else:
                yield from self._round_alone(layer, grids, None)
        if not by_block:
            return
        runner, analysis = self.model.runner, self.analysis
        gradients = BlockGradients(self.model.runtime.cache, self.model.as_stored.layout, analysis.key, analysis.text)
        runner.prepare(gradients.sequences.tokens.shape[1])
        runner.require_blockwise()
        with nullcontext() if runner.holds_all_blocks else runner.streaming():  # Loading all would raise the peak.
            find_gradients(runner, gradients, SPLITS, (analysis.facts.calibration or Calibration()).seed or 0)
        # On the text that it was fitted to, gptq looks up to six times better than it is.
        weights = self._validation_weights(gradients)
        with runner.streaming(), closing(HeldOutSketches(runner, gradients, weights)) as validation:
            yield from self._round_blocks(missing, by_block, gradients, validation)

    def _round_blocks(
        self, missing: Grids, by_block: dict[int | None, list[Layer]], gradients: BlockGradients, validation: Hessians
    ) -> Rounded:
        runner, statistics = self.model.runner, self.analysis.statistics
        with closing(Hessians(runner, gradients, statistics.token_weights, statistics)) as fitted:
            for block in (*range(len(runner.blocks)), None):
                if not by_block:
                    break
                layers = by_block.pop(block, [])
                for text in (fitted, validation):
                    text.advance(block, layers, self._two_sided(layers, missing, fitted))
                for alike in batches_by_shape(layers, runner.plan.solve_elements):
                    yield from self._round_together({layer: missing[layer] for layer in alike}, fitted, validation)

    def _two_sided(self, layers: Sequence[Layer], grids: Grids, fitted: Hessians) -> list[Layer]:
        needs = self.rounding.needs_output_hessian
        return [x for x in layers if any(needs(x, grid.scheme, fitted.output_tokens) for grid in grids[x])]

    def _validation_weights(self, gradients: BlockGradients) -> dict[str, np.ndarray]:
        """The head's go by either of its names, since a model and its untied form share them."""
        if (weights := gradients.validation_weights) is None:
            raise GradientLostError
        names = {HEAD, *(head_key(x.name) for x in self.model.layout.layers if x.is_input_embedding)}
        return {name: weights[known] for known in names & weights.keys() for name in names} | weights

    def _round_alone(self, layer: Layer, grids: Collection[Grid], fallback: str | None) -> Rounded:
        weight = self._reader.weight(layer, self._device)
        for grid in grids:
            quantized = self._in_runs(layer, weight, grid)
            ratio = kl_ratio(self.analysis.statistics, layer, weight, quantized, self._importance(layer))
            yield layer, quantized, Record(ratio, fallback)

    def _in_runs(self, layer: Layer, weight: Tensor, grid: Grid) -> Quantized:
        runs = weight.split(max(1, run_elements(not weight.is_cpu) // layer.columns))
        return joined([self._alone(layer, run, grid) for run in runs])

    def _round_together(self, wanted: Grids, fitted: Hessians, validation: Hessians) -> Rounded:
        weights = {layer: fitted.weight(layer) for layer in wanted}
        grids, unsolved = {layer: list(own) for layer, own in wanted.items()}, dict(wanted)
        held_out = Sketches(validation.input_hessians(wanted), validation.output_hessians(wanted))
        fitted.held_out = held_out
        for layer, quantized in self.rounding.round_with_hessians(weights, grids, fitted):
            unsolved.pop(layer, None)
            # G may be there for another scheme alone, and must then not sway this one.
            two_sided = self.rounding.needs_output_hessian(layer, quantized.grid.scheme, fitted.output_tokens)
            judges = held_out.inputs.get(layer), held_out.outputs.get(layer) if two_sided else None
            yield layer, *self._judged(layer, weights[layer], quantized, *judges)
        fitted.held_out = Sketches({}, {})
        for layer, own in unsolved.items():  # The analysis has already warned of layers that no token reached.
            reason = _SINGULAR if layer in held_out.inputs else _NO_GAIN
            yield from self._round_alone(layer, own, reason if fitted.reached(layer) else None)

    def _judged(
        self, layer: Layer, weight: Tensor, solved: Quantized, inputs: Tensor | None, outputs: Tensor | None
    ) -> tuple[Quantized, Record]:
        """Return the solved layer if it beats the plain rounding on held-out text, and else the plain one."""
        statistics = self.analysis.statistics
        ratio = kl_ratio(statistics, layer, weight, solved, inputs, outputs)
        if not self.rounding.checked or inputs is None:
            return solved, Record(ratio, None)
        sample = weight[:: max(1, layer.rows // _SAMPLED_ROWS)].contiguous()
        if ratio < _CLEAR_GAIN * sampled_ratio(sample, self._alone(layer, sample, solved.grid), inputs):
            return solved, Record(ratio, None)
        plain = self._in_runs(layer, weight, solved.grid)
        plain_ratio = kl_ratio(statistics, layer, weight, plain, inputs, outputs)
        if ratio < _WORTH_KEEPING * plain_ratio:
            return solved, Record(ratio, None)
        return plain, Record(plain_ratio, _NO_GAIN)


def batches_by_shape(layers: Collection[Layer], elements: int) -> Iterator[list[Layer]]:
    """The widest come last, when the matrices of the others have been freed."""
    by_shape: dict[Shape, list[Layer]] = {}
    for layer in layers:
        by_shape.setdefault(Shape.of(layer), []).append(layer)
    for shape, alike in sorted(by_shape.items()):
        size = shape.batch(elements)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
