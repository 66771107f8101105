"""Applies a rounding to a model's layers: collects what the rounding needs, and caches what it gives."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TypeGuard

import torch
from torch import Tensor

from workbench.checkpoint.absmax import absmax_of
from workbench.checkpoint.attention import CacheScales, attention_modules
from workbench.checkpoint.layout import Layer, Layout
from workbench.checkpoint.placement import placement_of
from workbench.errors import TransientError, warn
from workbench.model.model import Model
from workbench.recipe.provenance import Calibration
from workbench.rounding.hessians import Hessians
from workbench.rounding.layer_cache import Record, RoundedLayerCache
from workbench.rounding.weights import QuantizedWeights
from workbench.runtime.devices import chunk_rows
from workbench.schemes.floats import global_scale
from workbench.schemes.grids import Grid, Quantized, joined
from workbench.schemes.nearest import rtn_error
from workbench.schemes.roundings import Rounding
from workbench.schemes.scheme import Assignment, Scheme
from workbench.sensitivity.activations import measure_inputs
from workbench.sensitivity.cache_prices import price_cache
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.probe import probe
from workbench.sensitivity.table import Sensitivity
from workbench.targets.target import Target
from workbench.util.files import digest
from workbench.util.names import brief

ROUNDING_VERSION = 4  # Raise it when a change makes cached layers stale.
_BATCH_ELEMENTS = 2**25

Wanted = Mapping[Layer, Collection[Scheme]]
_Rounded = Iterator[tuple[Layer, Quantized, Record]]


class Quantizer:
    """A layer's rounding never depends on the schemes of other layers, so each is done once and reused."""

    def __init__(self, model: Model, target: Target, rounding: Rounding, sensitivity: Sensitivity | None) -> None:
        """`sensitivity` may be None if neither the rounding nor any scheme needs an analysis."""
        self.model, self.rounding = model, rounding
        self._target, self._sensitivity = target, sensitivity and sensitivity.matching(model.layout)
        self._reader, self._device = model.reader, model.runtime.device
        self._absmax = absmax_of(model.reader)
        self._records: dict[tuple[Layer, Scheme], Record] = {}  # Of what is known to be in the cache.
        self.key = (target.name, rounding.name, sensitivity and sensitivity.key)

    def weights(self, assignment: Assignment, layout: Layout | None = None) -> QuantizedWeights:
        """With the KV cache that `layout` has."""
        cache = {block: self.cache_scales(layout)[block] for block in layout.fp8_cache} if layout else {}
        return self.weights_for([assignment], cache)[0]

    def cache_scales(self, layout: Layout) -> dict[int, CacheScales]:
        """Of every block, if any of the layout's has an FP8 cache."""
        blocks = attention_modules(layout) if layout.fp8_cache else {}
        if not (blocks and self._target.rules.cache_scales):
            return dict.fromkeys(blocks, CacheScales())
        self._sensitivity = price_cache(self.model, self._analysis)
        return {block: CacheScales(*self._analysis.kv_cache["scales"][block].tolist()) for block in blocks}

    def weights_for(
        self, assignments: Sequence[Assignment], cache: Mapping[int, CacheScales] | None = None
    ) -> list[QuantizedWeights]:
        """Whatever needs the model run is done here, in one pass for all, so that reading the result never does."""
        wanted: dict[Layer, set[Scheme]] = {}
        for name, scheme in (pair for assignment in assignments for pair in assignment.items()):
            wanted.setdefault(layer := self.model.layout.by_name[name], set()).add(scheme)
            self.input_scale(layer, scheme)
        if self.rounding.needs_hessians:
            self._prepare(wanted, measure=False)
        return [QuantizedWeights(self.model, assignment, self, cache or {}) for assignment in assignments]

    def kl_ratios(self, wanted: Wanted) -> dict[tuple[str, Scheme], float]:
        """Round these options, and give each one's KL over rtn's, as measured on validation text."""
        if not self.rounding.needs_analysis:
            return {}
        self._prepare(wanted, measure=True)
        records = ((x.name, s, self._records.get((x, s))) for x in wanted for s in sorted(wanted[x]))
        return {(name, s): record.kl_ratio for name, s, record in records if record and record.kl_ratio is not None}

    def quantized(self, layer: Layer, scheme: Scheme, rows: range | None = None) -> Quantized:
        grid = self._grid(layer, scheme)
        if self.rounding.needs_analysis and (cached := self._cache.get(layer, grid, self._device, rows)):
            return cached
        if self._takes_hessians(layer):
            raise TransientError(f"The rounded {layer.name} vanished from the cache. Run the command again.")
        runs = self._reader.runs(layer, chunk_rows(layer.columns, self._device), self._device, rows)
        return joined([self._alone(layer, weight, grid) for weight in runs])

    def input_scale(self, layer: Layer, scheme: Scheme) -> float | None:
        return global_scale(scheme, self._input_absmax[layer.name]) if scheme.calibrated else None

    @property
    def _analysis(self) -> Sensitivity:
        assert self._sensitivity is not None, f"{self.rounding.name} and its schemes were said to need no analysis"
        return self._sensitivity

    @cached_property
    def _cache(self) -> RoundedLayerCache:
        name = digest(ROUNDING_VERSION, self._target.name, self.rounding.name)
        return RoundedLayerCache(self.model.runtime.cache, self._analysis.key, name)

    @cached_property
    def _input_absmax(self) -> Mapping[str, float]:
        analysis = self._analysis
        return analysis.input_absmax or measure_inputs(self.model.runner, analysis.text["calibration"]).absmax

    def _grid(self, layer: Layer, scheme: Scheme) -> Grid:
        return self._target.rules.grid(layer, scheme, self.model.layout, self._absmax)

    def _takes_hessians(self, layer: Layer) -> bool:
        if not self.rounding.needs_hessians or layer.name not in self._analysis.index:
            return False
        if layer.in_decoder and (placement := placement_of(self.model.layout)):
            return placement.module(layer) is not None
        return layer.kind != "embedding" or (self.model.layout.tied and layer.is_input_embedding)

    def _alone(self, layer: Layer, weight: Tensor, grid: Grid) -> Quantized:
        reached = self.rounding.needs_analysis and self._analysis.statistics.coverage.get(layer.name)
        return self.rounding.round(weight, grid, self._importance(layer) if reached else None)

    def _importance(self, layer: Layer) -> Tensor:
        return torch.tensor(self._analysis.statistics.importance(layer), device=self._device)

    @torch.no_grad()
    def _prepare(self, wanted: Wanted, measure: bool) -> None:
        """Round into the cache what it lacks."""
        with suppress(torch.OutOfMemoryError):  # Apart, since a first try that runs no model must not build one.
            return self._fill_cache(wanted, measure)
        seq_len = self._analysis.text["calibration"].tokens.shape[1]
        return self.model.runner.retry_on_oom(lambda: self._fill_cache(wanted, measure), seq_len)

    def _fill_cache(self, wanted: Wanted, measure: bool) -> None:
        def serves(record: Record | None) -> TypeGuard[Record]:
            return record is not None and not (measure and record.kl_ratio is None)

        pairs = [(x, s) for x in wanted if x.name in self._analysis.index for s in sorted(wanted[x]) if s.quantized]
        found: dict[tuple[Layer, Scheme], Record] = {}
        missing: dict[Layer, list[Scheme]] = {}
        for layer, scheme in (pair for pair in pairs if not serves(self._records.get(pair))):
            if serves(record := self._cache.record(layer, scheme)):
                found[layer, scheme] = record
            else:
                missing.setdefault(layer, []).append(scheme)
        if missing:
            runtime, count = self.model.runtime, sum(map(len, missing.values()))
            needed = sum(x.weights * (s.bits + 2) // 8 for x, schemes in missing.items() for s in schemes)
            runtime.cache.make_room(needed, self._analysis.key)
            with runtime.progress(f"Rounding ({self.rounding.name})", count, "layer") as bar:
                for layer, quantized, record in self._round(missing, measure):
                    self._cache.put(layer, quantized, record)
                    found[layer, quantized.grid.scheme] = record
                    bar.update()
        self._records |= found
        for reason in sorted({record.fallback for record in found.values() if record.fallback}):
            names = (layer.name for (layer, _), record in found.items() if record.fallback == reason)
            warn(f"{brief(names)}: {reason}, so {self.rounding.name} rounded it without error feedback.")

    def _round(self, missing: Wanted, measure: bool) -> _Rounded:
        by_block: dict[int | None, list[Layer]] = {}
        for layer, schemes in missing.items():
            if self._takes_hessians(layer):
                by_block.setdefault(layer.block, []).append(layer)
            else:
                yield from self._round_alone(layer, schemes, None)
        if not by_block:
            return
        runner, tokens = self.model.runner, self._analysis.text["calibration"].tokens
        runner.require_blockwise()
        with ExitStack() as stack:
            # On the text that it was fitted to, gptq looks two to three times better than it is.
            texts = [
                self._hessians(split) for split in (("calibration", "validation") if measure else ("calibration",))
            ]
            for text in texts:
                stack.callback(text.release)
            for block in (*range(len(runner.blocks)), None):
                if not by_block:
                    break
                layers, needs = by_block.pop(block, []), self.rounding.needs_output_hessian
                two_sided = [x for x in layers if any(needs(x, scheme, tokens.size) for scheme in missing[x])]
                for text in texts:
                    text.advance(block, layers, two_sided)
                for alike in _same_shapes(layers):
                    yield from self._round_together({layer: missing[layer] for layer in alike}, *texts)

    def _hessians(self, split: str) -> Hessians:
        analysis, runner, windows = self._analysis, self.model.runner, self._analysis.text[split]
        gradients = BlockGradients(self.model.runtime.cache, analysis.key, split)
        weights, seed = analysis.statistics.token_weights, (analysis.facts.calibration or Calibration()).seed or 0
        if split != "calibration":
            weights = probe(runner, windows, seed + 1, "Weighing validation text", gradients=gradients).token_weights
        elif not gradients.complete(len(runner.blocks), len(windows)):
            probe(runner, windows, seed, "Finding the gradients again", gradients=gradients)
        return Hessians(runner, windows, weights, gradients)

    def _round_alone(self, layer: Layer, schemes: Collection[Scheme], fallback: str | None) -> _Rounded:
        weight = self._reader.weight(layer, self._device)
        for scheme in schemes:
            quantized = self._alone(layer, weight, self._grid(layer, scheme))
            yield layer, quantized, Record(self._kl_ratio(layer, weight, quantized, self._importance(layer)), fallback)

    def _round_together(self, wanted: Wanted, fitted: Hessians, held_out: Hessians | None = None) -> _Rounded:
        weights = {layer: self._reader.weight(layer, self._device) for layer in wanted}
        grids = {layer: [self._grid(layer, scheme) for scheme in schemes] for layer, schemes in wanted.items()}
        inputs, outputs = (held_out.input_hessians(wanted), held_out.output_hessians(wanted)) if held_out else ({}, {})
        unsolved = dict(wanted)
        for layer, quantized in self.rounding.round_with_hessians(weights, grids, fitted):
            unsolved.pop(layer, None)
            ratio = (
                self._kl_ratio(layer, weights[layer], quantized, inputs.get(layer), outputs.get(layer))
                if held_out
                else None
            )
            yield layer, quantized, Record(ratio, None)
        for layer, schemes in unsolved.items():  # The analysis has already warned of layers that no token reached.
            reached = fitted.reached(layer)
            yield from self._round_alone(layer, schemes, "its matrix is singular" if reached else None)

    def _kl_ratio(
        self, layer: Layer, weight: Tensor, quantized: Quantized, inputs: Tensor | None, outputs: Tensor | None = None
    ) -> float:
        """This rounding's loss under H and G (or their diagonals), over the loss that the probe predicts for rtn."""
        if inputs is None:
            return 1.0
        statistics = self._analysis.statistics
        if outputs is None:
            outputs = torch.tensor(statistics.rows[statistics.keys_of(layer)[-1]], device=self._device)
        rows, columns = (matrix if matrix.ndim == 1 else matrix.diagonal() for matrix in (outputs, inputs))
        error, plain_error = quantized.values() - weight, rtn_error(weight, quantized.grid).square_()
        as_table = self._as_table(layer, error, plain_error) if inputs.ndim == 2 else None
        right = error * inputs if inputs.ndim == 1 else error @ inputs
        left = error.mul_(outputs[:, None]) if outputs.ndim == 1 else outputs @ error
        plain = float(rows @ plain_error @ columns)
        # In this order a NaN stays one, and is refused: it must not pass for no loss.
        ratio = max(float(left.mul_(right).sum()), 0.0) / plain if plain > 0 else 1.0
        return ratio if as_table is None else as_table[0] + as_table[1] * ratio

    def _as_table(self, layer: Layer, error: Tensor, plain_error: Tensor) -> tuple[float, float] | None:
        """For a tied embedding, over rtn's whole loss: this rounding's loss in look-ups, and rtn's as the head.

        Its H is the head's, and feedback that suits the head adds to the error of each look-up.
        """
        statistics = self._analysis.statistics
        if len(keys := statistics.keys_of(layer)) < 2:
            return None

        def loss(key: str, squares: Tensor) -> float:
            sides = statistics.rows[key], statistics.fold_shares @ statistics.columns[key]
            rows, columns = (torch.tensor(side, dtype=torch.float32, device=self._device) for side in sides)
            return float(rows @ squares @ columns)

        table, head = (loss(key, plain_error) for key in keys)
        return (loss(keys[0], error.square()) / (table + head), head / (table + head)) if table + head > 0 else None


def _same_shapes(layers: Collection[Layer]) -> Iterator[list[Layer]]:
    by_shape: dict[tuple[int, int, str], list[Layer]] = {}
    for layer in layers:
        by_shape.setdefault((layer.columns, layer.rows, layer.kind), []).append(layer)
    for (columns, rows, _), alike in sorted(by_shape.items()):
        size = max(1, _BATCH_ELEMENTS // (columns * (rows + columns) + rows**2 * (alike[0].kind == "linear")))
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
