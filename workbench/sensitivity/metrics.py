"""Metrics, which score what a scheme costs in a layer: our predicted KL, its usual rivals, and a user's function.

Importing this does not import torch.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.checkpoint.layout import Layer, Layout
from workbench.errors import PluginError, Wording, WorkbenchError, first_line
from workbench.recipe.provenance import Provenance
from workbench.schemes.custom import definition_of, require_name
from workbench.schemes.scheme import Scheme
from workbench.sensitivity.statistics import Statistics
from workbench.util.content import content_key, function_name

if TYPE_CHECKING:
    from torch import Tensor


class LayerView:
    """A layer as a user's metric or quantizer sees it. Its tensors are copies, in float32 on the device."""

    def __init__(self, layer: Layer, weight: Tensor, statistics: Statistics | None) -> None:
        self.name, self.role, self.block, self.expert = layer.name, layer.role, layer.block, layer.expert
        self._layer, self._source, self._statistics = layer, weight, statistics

    @cached_property
    def weight(self) -> Tensor:
        """[rows, columns], which are outputs by inputs."""
        return self._source.clone()

    @property
    def importance(self) -> Tensor:
        """[columns]: the KL for a unit of squared error in each input channel, averaged over the rows."""
        return self._source.new_tensor(self._of_text.importance(self._layer))

    @property
    def row_importance(self) -> Tensor:
        """[rows], summing to 1: how that KL is shared among the output rows."""
        return self._source.new_tensor(self._of_text.row_importance(self._layer))

    @property
    def input_energy(self) -> Tensor:
        """[columns]: the mean square of each input channel over the calibration text."""
        return self._source.new_tensor(self._of_text.input_energy(self._layer))

    @property
    def tokens(self) -> int:
        """The number of calibration tokens that reached the layer."""
        return self._of_text.coverage[self.name]

    @property
    def _of_text(self) -> Statistics:
        if self._statistics is None or not self._statistics.has_text or self.name not in self._statistics.rows:
            raise WorkbenchError(f"No text was run through {self.name}, so it has no statistics. Analyze with text.")
        return self._statistics

    def __repr__(self) -> str:
        return f"<layer {self.name}, {self._layer.rows} x {self._layer.columns}>"


def _called(what: str, function: Callable[..., Any], layer: LayerView, *more: Tensor) -> Any:
    import torch

    from workbench.runtime.devices import is_out_of_memory

    try:
        with torch.enable_grad():  # The function may fit something of its own.
            return function(layer, *more)
    except WorkbenchError as error:
        raise PluginError(f"{what} failed on {layer.name}. " + error.message) from error
    except Exception as error:  # It is the user's code.
        if is_out_of_memory(error):
            raise
        raise PluginError(f"{what} raised {type(error).__name__} on {layer.name}: {first_line(error)}") from error


def quantized_by_function(scheme: Scheme, layer: Layer, weight: Tensor, statistics: Statistics | None) -> Tensor:
    """Return what a custom scheme's function makes of a weight."""
    import torch

    what = f"The quantizer of {scheme.label}"
    result = _called(what, definition_of(scheme).quantize, LayerView(layer, weight, statistics))
    if not isinstance(result, torch.Tensor | np.ndarray) or tuple(result.shape) != tuple(weight.shape):
        raise PluginError(
            f"{what} returned {_described(result)} for {layer.name}. Return a tensor of shape {list(weight.shape)}."
        )
    # A copy, since the function may keep its result and use it again.
    result = torch.as_tensor(result).detach().to(weight, copy=True)
    if not result.isfinite().all():
        raise PluginError(f"{what} returned NaN or infinite values for {layer.name}. Check it on groups of zeros.")
    return result


def _described(result: object) -> str:
    shape = getattr(result, "shape", None)
    return f"a value of type {type(result).__name__}" if shape is None else f"an array of shape {list(shape)}"


class RoundingError(NamedTuple):
    """What one scheme does to one layer, as far as any metric needs to know."""

    layer: Layer
    layout: Layout
    statistics: Statistics
    squares: np.ndarray  # [columns]: the squared errors, summed over the rows.
    weighted: Sequence[np.ndarray]  # The same under the rows' importance, for each of the layer's keys.
    energy: float  # The sum of the squared weights.
    matrices: Callable[[], tuple[Tensor, Tensor]]  # Gives the weight, and the weight as it would be stored.


def _kl(error: RoundingError) -> np.ndarray:
    keys, columns = error.statistics.keys_of(error.layer), error.statistics.columns
    return np.sum([columns[key] @ own for key, own in zip(keys, error.weighted, strict=True)], axis=0)


def _weight_error(error: RoundingError) -> float:
    return float(error.squares.sum())


def _output_error(error: RoundingError) -> float:
    """Rounding errors are independent, so the inputs' correlations drop out of the expected error."""
    return float(error.squares @ error.statistics.input_energy(error.layer))


def _hessian_trace(error: RoundingError) -> float:
    """This is HAWQ-V2's score (Dong et al. 2020), with the trace of the probe's Fisher matrix."""
    importance = error.statistics.importance(error.layer)
    assert importance is not None
    return 2 * float(importance.sum()) / error.layer.weights * _weight_error(error)


# KL in nats for a unit of squared relative error in all blocks, rounded from an analysis of SmolLM2-135M.
_BY_ROLE = {"q": 1.5, "k": 1.5, "o": 1.5, "gate": 2.5, "up": 3.5, "gate_up": 6.0, "down": 4.0, "v": 4.0, "qkv": 7.0}
_OTHER_ROLE, _HEAD, _EMBEDDING = 4.0, 8.0, 1.0
_FIRST_BLOCKS, _LAST_BLOCK = 1.5, 3.0  # Factors for the first tenth of the blocks, and for the very last.


@lru_cache(maxsize=2)
def role_priors(layout: Layout) -> dict[str, float]:
    """Return what a unit of squared relative error usually costs in each layer, going by its role and depth."""
    siblings = Counter((layer.block, layer.role) for layer in layout.layers if layer.kind == "expert")

    def prior(layer: Layer) -> float:
        if layer.block is None:
            return _HEAD if layer.kind == "head" or layout.tied else _EMBEDDING
        role = _BY_ROLE.get(layer.role.removeprefix("expert_").removeprefix("shared_"), _OTHER_ROLE)
        ends = _FIRST_BLOCKS if layer.block < layout.blocks / 10 else 1.0
        ends = _LAST_BLOCK if layer.block == layout.blocks - 1 else ends
        # Routed experts share one role's cost among them.
        return role * ends / layout.blocks / siblings.get((layer.block, layer.role), 1)

    return {x.name: prior(x) for x in layout.layers if x.in_decoder or x.kind in ("embedding", "head")}


def _data_free(error: RoundingError) -> float:
    return role_priors(error.layout).get(error.layer.name, _OTHER_ROLE) * _weight_error(error) / error.energy


@dataclass(frozen=True)
class Metric:
    name: str  # As recipes and analyses record it.
    label: str  # What its figures are called wherever they are shown.
    score: Callable[[RoundingError], Any] | None = field(compare=False)  # None if a file named a user's function.
    in_nats: bool = False
    needs_text: bool = True
    note: str = ""  # What its figures rest on, unless it is ours.
    key: str | None = None  # Of a user's function.

    @property
    def is_probe(self) -> bool:
        """Whether it is our own, which alone knows of kinds of text, roundings, rounded inputs and the KV cache."""
        return self == KL

    @property
    def unit(self) -> str:
        return "nats" if self.in_nats else "units"

    @property
    def axis(self) -> str:
        return f"{self.label}, nats per token" if self.in_nats else self.label

    @property
    def column(self) -> str:
        """The name of a recipe's total in tables and studies."""
        return "predicted_kl" if self.in_nats else "score"

    def as_kl(self, score: float) -> float | None:
        return score if self.in_nats else None


def _rival(name: str, label: str, score: Callable[[RoundingError], Any] | None, **more: Any) -> Metric:
    note = f"Layers are scored by {label}, which is not in nats, and takes no account of the rounding."
    return Metric(name, label, score, note=note, **more)


KL = Metric("kl", "predicted KL", _kl, in_nats=True)
_ROUGH = "A data-free estimate, from weight error and role priors: it uses no text, so its KL figures are rough."
DATA_FREE = Metric("data-free", "estimated KL", _data_free, in_nats=True, needs_text=False, note=_ROUGH)
METRICS = {
    metric.name: metric
    for metric in (
        KL,
        _rival("weight-error", "weight error", _weight_error, needs_text=False),
        _rival("output-error", "output error", _output_error),
        _rival("hessian-trace", "Hessian trace", _hessian_trace),
        DATA_FREE,
    )
}
MetricLike = str | Callable[[Any, Any], Any]


def metric_from(given: MetricLike, name: str | None) -> Metric:
    if not callable(given):
        if (known := METRICS.get(_bare(str(given)))) is None:
            raise WorkbenchError(
                f"Unknown metric {given!r}. Use one of {', '.join(METRICS)}, or a function of a layer and its "
                "rounded weight."
            )
        if name is not None:
            raise WorkbenchError(f"{known.name} has its name already. " + Wording("Leave out {name}."))
        return known
    name = function_name(given)[:40].replace("<lambda>", "own metric") if name is None else name
    require_name(name, "metric")
    if _bare(name) in METRICS:
        raise WorkbenchError(f"{name!r} is the name of a built-in metric. Give your function another with name=.")

    def score(error: RoundingError) -> float:
        weight, rounded = error.matrices()
        what, layer = f"The metric {name}", LayerView(error.layer, weight, error.statistics)
        result = _called(what, given, layer, rounded)
        value = result.item() if math.prod(getattr(result, "shape", (0,))) == 1 else result
        if not isinstance(value, Real):
            raise PluginError(f"{what} returned {_described(result)} for {layer.name}. Return one number.")
        if not 0 <= float(value) < math.inf:
            raise PluginError(f"{what} returned {value} for {layer.name}. Return a finite cost of 0 or more.")
        return float(value)

    return _rival(name, name, score, needs_text=False, key=content_key(given))


def recorded_metric(facts: Provenance) -> Metric:
    """Return the metric that an analysis or a recipe names. A user's function comes without its code."""
    if facts.metric is None:
        return DATA_FREE if facts.calibration and not facts.text_calibration else KL
    return METRICS.get(facts.metric) or _rival(facts.metric, facts.metric, None, key=facts.metric_key)


def _bare(name: str) -> str:
    return "-".join(name.lower().replace("_", " ").split())
