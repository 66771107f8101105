"""Gives any layer under any scheme, exactly as the chosen rounding writes it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from workbench.checkpoint.absmax import absmax_of
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.checkpoint.source import Source
from workbench.errors import PassingError, warn
from workbench.model.runner import Runner
from workbench.model.weights import RoundedWeights
from workbench.rounding.hessians import Hessians
from workbench.rounding.layer_cache import Record, RoundedLayerCache
from workbench.runtime.cache import make_room
from workbench.runtime.devices import choose_device, piece_rows
from workbench.schemes.floats import global_scale
from workbench.schemes.gptq import Factor, factorise, factorise_rows, gptq, two_sided_gptq
from workbench.schemes.grids import Grid, Quantized, joined
from workbench.schemes.nearest import rtn, rtn_error, weighted
from workbench.schemes.scheme import Assignment, Scheme
from workbench.sensitivity.activations import measure_inputs
from workbench.sensitivity.gradients import BlockGradients
from workbench.sensitivity.probe import probe
from workbench.sensitivity.table import Sensitivity
from workbench.targets.base import Target
from workbench.util.console import progress
from workbench.util.files import digest
from workbench.util.names import brief

ROUNDING_VERSION = 2  # Raise it when a change makes banked layers stale.
_BATCH_ELEMENTS = 2**25

Wanted = Mapping[Layer, Collection[Scheme]]


class Quantizer:
    """A layer's rounding never depends on the schemes of other layers, so each is done once and reused."""

    def __init__(
        self,
        source: Source,
        target: Target,
        rounding: str,
        sensitivity: Sensitivity | None,
        device: str = "auto",
        trust_remote_code: bool = False,
        max_memory: int | None = None,
    ) -> None:
        self.source, self.target, self.rounding = source, target, rounding
        self.reader, self.device = Reader(source), choose_device(device)
        self._sensitivity, self._running = sensitivity, (trust_remote_code, max_memory)
        self._absmax = absmax_of(self.reader)

    @cached_property
    def runner(self) -> Runner:
        return Runner(self.source, self.device, *self._running)

    def release_model(self) -> None:
        vars(self).pop("runner", None)

    @property
    def sensitivity(self) -> Sensitivity:
        assert self._sensitivity is not None, "only rtn works without statistics"
        return self._sensitivity

    @cached_property
    def _layer_cache(self) -> RoundedLayerCache:
        return RoundedLayerCache(
            self.sensitivity.provenance["analysis"], digest(ROUNDING_VERSION, self.target.name, self.rounding)
        )

    @cached_property
    def _input_peaks(self) -> Mapping[str, float]:
        sensitivity = self.sensitivity
        return sensitivity.input_peaks or measure_inputs(self.runner, sensitivity.text["calibration"].tokens).peaks

    def grid(self, layer: Layer, scheme: Scheme) -> Grid:
        return self.target.grid(layer, scheme, self.source.layout, self._absmax)

    def input_scale(self, layer: Layer, scheme: Scheme) -> float | None:
        """For a calibrated scheme, `prepare_for` comes first, unless the analysis has measured the inputs."""
        return global_scale(scheme, self._input_peaks[layer.name]) if scheme.calibrated else None

    def quantized(self, layer: Layer, scheme: Scheme, rows: range | None = None) -> Quantized:
        """For gptq, `prepare` comes first."""
        grid = self.grid(layer, scheme)
        if self.rounding != "rtn" and (banked := self._layer_cache.get(layer, grid, self.device, rows)):
            return banked
        if self._takes_gptq(layer):
            raise PassingError(f"The rounded {layer.name} vanished from the cache. Run the command again.")
        runs = self.reader.runs(layer, piece_rows(layer.columns, self.device), self.device, rows)
        return joined([self._alone(layer, weight, scheme) for weight in runs])

    def values(self, layer: Layer, scheme: Scheme) -> Tensor:
        return self.quantized(layer, scheme).values()

    def weights(self, assignment: Assignment) -> RoundedWeights:
        return RoundedWeights(self.reader, assignment, self.values, self.input_scale)

    def prepare_for(self, *assignments: Assignment) -> None:
        wanted: dict[Layer, set[Scheme]] = {}
        for assignment in assignments:
            for name, scheme in assignment.items():
                wanted.setdefault(self.source.layout.by_name[name], set()).add(scheme)
        for layer, schemes in wanted.items():
            for scheme in schemes:  # Now, since finding the first scale may take a pass of the model.
                self.input_scale(layer, scheme)
        if self.rounding == "gptq":
            self.prepare(wanted)

    @torch.no_grad()
    def prepare(self, wanted: Wanted, measure: bool = False) -> dict[tuple[str, Scheme], float]:
        """Round into the bank what it lacks, in one pass. With `measure`, return each result's KL over rtn's."""
        if self.rounding == "rtn":
            return {}
        with suppress(torch.OutOfMemoryError):
            return self._prepare(wanted, measure)
        return self.runner.retry_on_oom(lambda: self._prepare(wanted, measure))  # What was finished is in the bank.

    def _prepare(self, wanted: Wanted, measure: bool) -> dict[tuple[str, Scheme], float]:
        pairs = [(layer, s) for layer in wanted if layer.name in self.sensitivity.index for s in sorted(wanted[layer])]
        records = {pair: self._layer_cache.record(*pair) for pair in pairs if pair[1].quantized}
        missing: dict[Layer, list[Scheme]] = {}
        for (layer, scheme), record in records.items():
            if record is None or (measure and record.gain is None):
                missing.setdefault(layer, []).append(scheme)
        needed = sum(x.weights * (s.bits + 2) // 8 for x, schemes in missing.items() for s in schemes)
        make_room(needed, self.sensitivity.provenance["analysis"])
        with progress(f"Rounding ({self.rounding})", sum(map(len, missing.values())), "layer") as bar:
            for layer, quantized, record in self._round(missing, measure):
                self._layer_cache.put(layer, quantized, record)
                records[layer, quantized.grid.scheme] = record
                bar.update()
        done = {pair: record for pair, record in records.items() if record}
        for reason in sorted({record.fallback for record in done.values() if record.fallback}):
            names = (layer.name for (layer, _), record in done.items() if record.fallback == reason)
            warn(f"{brief(names)}: {reason}, so the weighted rounding was used instead of gptq.")
        return {(layer.name, s): record.gain for (layer, s), record in done.items() if record.gain is not None}

    def _takes_gptq(self, layer: Layer) -> bool:
        if self.rounding != "gptq" or layer.name not in self.sensitivity.index:
            return False
        return layer.kind != "embedding" or self.source.layout.tied

    def _alone(self, layer: Layer, weight: Tensor, scheme: Scheme) -> Quantized:
        """Without error feedback. A layer that no text reached has no importance to go by."""
        grid = self.grid(layer, scheme)
        if self.rounding == "rtn" or not self.sensitivity.statistics.coverage.get(layer.name):
            return rtn(weight, grid)
        return weighted(weight, grid, self._importance(layer))

    def _importance(self, layer: Layer) -> Tensor:
        return torch.tensor(self.sensitivity.statistics.importance(layer), device=self.device)

    def _round(self, missing: Wanted, measure: bool) -> Iterator[tuple[Layer, Quantized, Record]]:
        by_block: dict[int | None, list[Layer]] = {}
        for layer, schemes in missing.items():
            if self._takes_gptq(layer):
                by_block.setdefault(layer.block, []).append(layer)
            else:
                yield from self._round_alone(layer, schemes, None)
        if not by_block:
            return
        sensitivity, runner = self.sensitivity, self.runner
        runner.use(runner.original)
        runner.require_blockwise(sensitivity.text["calibration"].tokens)
        texts = [self._text("calibration")]
        if measure:  # On the text that it was fitted to, gptq looks two to three times better than it is.
            texts.append(self._text("validation"))
        for block in (*range(len(runner.blocks)), None):
            if not by_block:
                break
            layers = by_block.pop(block, [])
            two_sided = [x for x in layers if any(is_two_sided(x, s, texts[0].tokens) for s in missing[x])]
            for text in texts:
                text.advance(block, layers, two_sided)
            for alike in _same_shapes(layers):
                yield from self._round_together({layer: missing[layer] for layer in alike}, *texts)

    def _text(self, split: str) -> Hessians:
        sensitivity, windows = self.sensitivity, self.sensitivity.text[split]
        gradients = BlockGradients(sensitivity.provenance["analysis"], split)
        weights, seed = sensitivity.statistics.token_weights, sensitivity.provenance["calibration"]["seed"]
        if split != "calibration":
            weights = probe(self.runner, windows, seed + 1, "Weighing validation text", kept=gradients).token_weights
        elif not gradients.complete(len(self.runner.blocks), len(windows)):
            probe(self.runner, windows, seed, "Finding the gradients again", kept=gradients)
        return Hessians(self.runner, windows.tokens, weights, gradients)

    def _round_alone(
        self, layer: Layer, schemes: Collection[Scheme], fallback: str | None
    ) -> Iterator[tuple[Layer, Quantized, Record]]:
        weight = self.reader.weight(layer, self.device)
        for scheme in schemes:
            quantized = self._alone(layer, weight, scheme)
            yield (layer, quantized, Record(self._gain(layer, weight, quantized, self._importance(layer)), fallback))

    def _round_together(
        self, wanted: Wanted, fitted: Hessians, held_out: Hessians | None = None
    ) -> Iterator[tuple[Layer, Quantized, Record]]:
        factors: dict[Layer, Factor] = {}
        for layer, schemes in wanted.items():
            hessian = fitted.of(layer)
            if hessian is not None and (factor := factorise(hessian)):
                factors[layer] = factor
            else:  # The analysis has already warned of layers that no token reached.
                yield from self._round_alone(layer, schemes, None if hessian is None else "its matrix is singular")
        weights = {layer: self.reader.weight(layer, self.device) for layer in factors}
        outputs = {layer: fitted.of_outputs(layer) for layer in factors}
        rows = {x: found for x, g in outputs.items() if g is not None and (found := factorise_rows(g, fitted.tokens))}
        judges = {layer: (held_out.of(layer), held_out.of_outputs(layer)) for layer in factors} if held_out else {}
        batches: dict[tuple[Scheme, bool], list[Layer]] = {}
        for layer, scheme in ((x, s) for x in factors for s in wanted[x]):
            batches.setdefault((scheme, layer in rows and is_two_sided(layer, scheme, fitted.tokens)), []).append(layer)
        for (scheme, two_sided), layers in batches.items():
            problem = [weights[x] for x in layers], [self.grid(x, scheme) for x in layers], [factors[x] for x in layers]
            results = two_sided_gptq(*problem, [rows[x] for x in layers]) if two_sided else gptq(*problem)
            for layer, quantized in zip(layers, results, strict=True):
                gain = self._gain(layer, weights[layer], quantized, *judges[layer]) if held_out else None
                yield layer, quantized, Record(gain, None)

    def _gain(
        self, layer: Layer, weight: Tensor, quantized: Quantized, inputs: Tensor | None, outputs: Tensor | None = None
    ) -> float:
        """This rounding's loss under H and G (or their diagonals), over the loss that the probe predicts for rtn."""
        if inputs is None:
            return 1.0
        statistics = self.sensitivity.statistics
        if outputs is None:
            outputs = torch.tensor(statistics.rows[statistics.keys_of(layer)[-1]], device=self.device)
        rows, columns = (matrix if matrix.ndim == 1 else matrix.diagonal() for matrix in (outputs, inputs))
        error = quantized.values() - weight
        right = error * inputs if inputs.ndim == 1 else error @ inputs
        left = error.mul_(outputs[:, None]) if outputs.ndim == 1 else outputs @ error
        plain = float(rows @ rtn_error(weight, quantized.grid).square_() @ columns)
        return max(0.0, float(left.mul_(right).sum())) / plain if plain > 0 else 1.0


def is_two_sided(layer: Layer, scheme: Scheme, tokens: int) -> bool:
    """A gate's outputs are hardly correlated, an expert sees too few tokens, and 8 bits leave too little to gain."""
    return layer.kind == "linear" and not layer.role.endswith("gate") and scheme.bits < 8 and layer.rows <= tokens


def _same_shapes(layers: Collection[Layer]) -> Iterator[list[Layer]]:
    by_shape: dict[tuple[int, int], list[Layer]] = {}
    for layer in layers:
        by_shape.setdefault((layer.rows, layer.columns), []).append(layer)
    for (rows, columns), alike in by_shape.items():
        size = max(1, _BATCH_ELEMENTS // (columns * (rows + columns) + rows**2 * (alike[0].kind == "linear")))
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
