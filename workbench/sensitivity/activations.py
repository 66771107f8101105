"""Rounded inputs: the largest magnitudes that set their scales, and the KL that they add.

If rounding leaves column j of a layer's input with a noise-to-signal ratio n_j, the output changes as it would
under a weight error with dW_ij^2 = n_j W_ij^2. So the probe's statistics score it, given n. For FP8, n is a
constant of the format. For NVFP4 and 8-bit integers it depends on each column's neighbours, and takes one more
forward pass.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoint.attention import attention_modules
from workbench.checkpoint.layout import Layer
from workbench.checkpoint.reader import Reader
from workbench.errors import WorkbenchError
from workbench.model.model import Model
from workbench.model.runner import Runner
from workbench.model.skeleton import in_fp8, intercept_cache
from workbench.recipe.provenance import Calibration
from workbench.runtime.devices import chunk_rows
from workbench.schemes.floats import E4M3_MAX, global_scale, input_grid
from workbench.schemes.nearest import rtn_error
from workbench.schemes.scheme import FLOAT_NOISE, FP8, NVFP4_A4, Scheme
from workbench.sensitivity.probe import Recorder, make_folds, probe_sums
from workbench.sensitivity.statistics import Statistics
from workbench.sensitivity.table import Sensitivity
from workbench.text.sequences import Sequences


class Inputs(NamedTuple):
    absmax: dict[str, float]  # The largest magnitude, over all layers that share an input scale.
    noise: dict[str, np.ndarray]  # [columns]


def measure_inputs(
    runner: Runner, sequences: Sequences, statistics: Statistics | None = None, scheme: Scheme = NVFP4_A4
) -> Inputs:
    """The noise of `scheme` is measured only with the `statistics` of these tokens, which say how much each counts."""
    return runner.retry_on_oom(partial(_measure, runner, sequences, statistics, scheme), sequences.tokens.shape[1])


@torch.no_grad()
def _measure(runner: Runner, sequences: Sequences, statistics: Statistics | None, scheme: Scheme) -> Inputs:
    layers = [x for x in runner.layout.layers if (x.in_decoder or x.kind == "head") and x.name in runner.modules]
    largest: dict[object, Tensor] = {}
    sums: dict[str, Tensor] = {}
    waiting: dict[str, Tensor] = {}  # The weights of the tokens that a layer has yet to see.
    # A floating-point grid barely changes with its global scale, so inputs are brought to one that is known here.
    grid = input_grid(scheme, global_scale(scheme, 1.0) if scheme.calibrated else None)

    def record(layer: Layer, _: Any, arguments: tuple[Tensor, ...]) -> None:
        x, name = arguments[0].flatten(0, -2).float(), layer.name
        peak = x.abs().amax()
        peak = largest[_sharing(layer)] = torch.maximum(largest.get(_sharing(layer), peak), peak)
        if statistics is None or layer.columns % NVFP4_A4.group_size:
            return
        weights = x.new_ones(len(x))
        if name in statistics.token_weights:
            own = waiting[name] if name in waiting else x.new_tensor(statistics.token_weights[name].ravel())
            weights, waiting[name] = own[: len(x)], own[len(x) :]
        assert grid is not None
        error = rtn_error(x / peak.clamp(min=1e-30), grid).mul_(peak) if scheme.calibrated else rtn_error(x, grid)
        sums[name] = torch.stack([weights @ error.square_(), weights @ x.square()]) + sums.get(name, 0)

    runner.require_blockwise()
    with ExitStack() as stack, runner.runtime.progress("Measuring activations", len(sequences), "sequence") as bar:
        for layer in layers:
            stack.callback(runner.modules[layer.name].register_forward_pre_hook(partial(record, layer)).remove)
        for batch in runner.finish(sequences, bar.update):
            if not runner.layout.tied:
                runner.features(batch)
            batch.release()
    peaks = dict(zip(largest, torch.stack(list(largest.values())).tolist(), strict=True))
    absmax = {layer.name: peaks.get(_sharing(layer), 0.0) for layer in layers}
    for name in (name for name, peak in absmax.items() if not np.isfinite(peak)):
        raise WorkbenchError(f"The inputs of {name} are not finite. Set WORKBENCH_DTYPE=float32.")
    noise = {name: (error / signal.clamp(min=1e-30)).cpu().numpy() for name, (error, signal) in sums.items()}
    return Inputs(absmax, noise)


def _sharing(layer: Layer) -> object:
    """vLLM takes one input scale for a fused module, and two for all of a block's experts."""
    return layer.fused or layer.name, layer.role == "expert_down"


def score_inputs(model: Model, sensitivity: Sensitivity, schemes: Collection[Scheme]) -> Sensitivity:
    """Return a copy that also scores the rounded inputs of these schemes. All but FP8 take a forward pass."""
    if not sensitivity.lacks_inputs(schemes):
        return sensitivity
    inputs, statistics = Inputs(dict(sensitivity.input_absmax), {}), sensitivity.statistics
    integers = next((scheme for scheme in schemes if scheme.integer_inputs), None)
    measured = integers or (NVFP4_A4 if any(scheme.calibrated for scheme in schemes) else None)
    if measured:
        inputs = measure_inputs(model.runner, sensitivity.text["calibration"], statistics, measured)
    scored = input_kl(model.reader, statistics, sensitivity.layers, inputs.noise, measured or NVFP4_A4)
    return replace(sensitivity, input_kl={**sensitivity.input_kl, **scored}, input_absmax=inputs.absmax)


def input_kl(
    reader: Reader, statistics: Statistics, layers: Sequence[Layer], noise: Mapping[str, np.ndarray], scheme: Scheme
) -> dict[int, np.ndarray]:
    """Return the KL of rounded inputs by the kind of inputs, [layers, folds]: for FP8, and for `scheme` if its `noise`
    was measured.
    """
    fp8, kind, usual = FP8.input_kind, scheme.input_kind, FLOAT_NOISE[scheme.act_bits]
    found = {own: np.zeros((len(layers), len(statistics.fold_tokens)), np.float32) for own in (fp8, kind)}
    for row, layer in enumerate(layers):
        if layer.kind != "embedding":
            reach = _reach(reader, layer, statistics.rows[layer.name])
            for own, ratio in ((fp8, FLOAT_NOISE[8]), (kind, noise.get(layer.name, usual))):
                found[own][row] = (statistics.columns[layer.name] * reach * ratio).sum(1)
    return found if noise else {fp8: found[fp8]}


def _reach(reader: Reader, layer: Layer, rows: np.ndarray) -> np.ndarray:
    """Return, for each column, the squared weights under the rows' importance."""
    step = chunk_rows(layer.columns, torch.device("cpu"))
    runs = zip(torch.tensor(rows).split(step), reader.runs(layer, step), strict=True)
    return torch.stack([importance @ run.square() for importance, run in runs]).sum(0).numpy()


# The KL that each block's KV cache adds in FP8, and its scales, from one more pass of the probe.
#
# Rounding errors d in different keys and values are as good as independent, so with the probe's gradient g at each of
# them, KL = sum g^2 d^2 / (2 T).

_HEADROOM = 2  # For larger values in other text. A floating-point grid loses next to nothing by it.


def score_kv_cache(model: Model, sensitivity: Sensitivity) -> Sensitivity:
    """A copy that also has `kv_cache`. A block whose cache we cannot get at has NaN."""
    if sensitivity.kv_cache:
        return sensitivity
    runner, statistics = model.runner, sensitivity.statistics
    peaks: dict[tuple[int, int], float] = {}  # By block, and keys or values.

    class CacheRecorder(Recorder):
        @contextmanager
        def attached(self) -> Iterator[None]:
            with self.from_embeddings(), ExitStack() as stack:
                for block in attention_modules(runner.layout):
                    stack.enter_context(intercept_cache(runner.blocks[block], partial(self._watch, block)))
                yield

        def _watch(self, block: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            for side, held in enumerate((keys, values)):
                if held.requires_grad:
                    peaks[block, side] = max(peaks.get((block, side), 0.0), float(held.detach().abs().amax()))
                    # The peak so far will do: a power of two moves only the ends of the grid.
                    held.register_hook(partial(self._record, block, [held.detach()], _scale(peaks[block, side])))
            return keys, values

        def _record(self, block: int, held: list[Tensor], scale: float, gradient: Tensor) -> None:
            x, squares = held.pop().float(), gradient.float().square()
            losses = torch.stack([(in_fp8(x, own).sub_(x).square_() * squares).sum() for own in (scale, 1.0)])
            self.add_to_fold(f"cache:{block}", losses)

    seed = (sensitivity.facts.calibration or Calibration()).seed or 0
    sequences = sensitivity.text["calibration"]
    sums = probe_sums(
        runner, sequences, seed, "Scoring the KV cache", make_folds(sequences.domains), recording=CacheRecorder
    )
    kl = np.full((runner.layout.blocks, len(statistics.fold_tokens), 2), np.nan, np.float32)
    for block, losses in sums.of_kind("cache").items():
        kl[int(block)] = losses / (2 * np.array(statistics.fold_tokens))[:, None]
    kl[~np.isfinite(kl)] = np.nan
    scales = np.array([[_scale(peaks.get((b, side), 0.0)) for side in (0, 1)] for b in range(len(kl))], np.float32)
    return replace(sensitivity, kv_cache={"scales": scales, "scaled": kl[..., 0], "unscaled": kl[..., 1]})


def _scale(peak: float) -> float:
    """A power of two, which any 16-bit type holds exactly."""
    if not 0 < peak < math.inf:
        return 1.0
    return 2.0 ** min(15, max(-14, math.ceil(math.log2(_HEADROOM * peak / E4M3_MAX))))
