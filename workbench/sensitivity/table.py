"""The result of an analysis: what each layer loses under each scheme."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.checkpoint.layout import HEAD, Layer, Layout, layer_frame, untied_layout
from workbench.checkpoint.opening import ModelLike
from workbench.errors import Wording, WorkbenchError
from workbench.model.model import AnyModel, Model, ModelReference, opened
from workbench.recipe.provenance import METRIC, Provenance, without
from workbench.runtime.settings import Runtime
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FLOAT_NOISE, FULL, TYPES, Assignment, Scheme
from workbench.sensitivity.explanation import Explanation, explanation_of
from workbench.sensitivity.metrics import KL, Metric, MetricLike, metric_from, recorded_metric
from workbench.sensitivity.statistics import Statistics, head_key
from workbench.sensitivity.storage import read_fields, write_fields
from workbench.targets import target_named
from workbench.targets.simulated import SIMULATED
from workbench.targets.target import Target
from workbench.text.sequences import Sequences
from workbench.util.console import HtmlRepr, Table
from workbench.util.files import PathLike, as_path
from workbench.util.names import no_match_error, path_matcher
from workbench.util.options import with_shared_options

if TYPE_CHECKING:
    import pandas as pd


# What a layer costs beyond its role's usual lies in a few directions, and error feedback removes this power of it.
_REMOVED_EXCESS = 0.65


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(HtmlRepr):
    """Made by `analyze`. Arrays have one row for each of `layers`, and NaN where nothing was scored.

    Where a scheme's scales overflow, the weight error is infinite. The score stays NaN, for another target to fill.
    """

    layout: Layout
    statistics: Statistics
    text: Mapping[str, Sequences]  # By split: the tokens are kept so that later stages need no files.
    provenance: Mapping[str, Any]
    location: str  # Where the model was, as a hint. Empty if it was in memory.
    scores: Mapping[Scheme, np.ndarray] = field(default_factory=dict)  # [layers, folds]: the metric under rtn
    weight_errors: Mapping[Scheme, np.ndarray] = field(default_factory=dict)  # [layers]
    # By rounding and scheme, [layers]: the rounding's measured KL over rtn's.
    kl_ratios: Mapping[tuple[str, Scheme], np.ndarray] = field(default_factory=dict)
    corrections: Mapping[str, float] = field(default_factory=dict)  # By rounding: measured over predicted KL
    input_kl: Mapping[int, np.ndarray] = field(default_factory=dict)  # [layers, folds], by `Scheme.input_kind`
    input_absmax: Mapping[str, float] = field(default_factory=dict)
    # The way back to a model or tokenizer that was given as an object. It is not saved.
    in_memory: ModelReference | None = None
    # `scales` [blocks, 2] of an FP8 KV cache, and its KL [blocks, folds] `scaled` by those and `unscaled`.
    kv_cache: Mapping[str, np.ndarray] = field(default_factory=dict)
    tied_form: "Sensitivity | None" = None  # What an untied one was made from. That is what is saved.
    given_metric: Metric | None = None  # With its function, which is not saved. `provenance` names it.

    @cached_property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.layout.layers if layer.name in self.statistics.rows]

    @cached_property
    def index(self) -> dict[str, int]:
        return {layer.name: number for number, layer in enumerate(self.layers)}

    @property
    def domains(self) -> list[str]:
        return list(dict.fromkeys(self.statistics.fold_domains))

    @cached_property
    def facts(self) -> Provenance:
        """The typed form of `provenance`, and what a recipe records of the analysis behind it."""
        named = {"model": self.layout.name, "architecture": self.layout.architecture}
        return Provenance.model_validate({**self.provenance, **named})

    @cached_property
    def metric(self) -> Metric:
        return self.given_metric or recorded_metric(self.facts)

    @property
    def key(self) -> str:
        """Names the analysis in the cache. Under any metric it is the same, so all share the rounded layers."""
        return self.provenance["analysis"]

    @property
    def fitted_text(self) -> list[Sequences]:
        """All that calibration, rounding and search may see."""
        return [sequences for split, sequences in self.text.items() if split != "test"]

    def save(self, path: PathLike) -> Path:
        """Write the analysis. The file holds the tokens of its text, and no weights.

        Args:
            path: The file to write. It appears whole or not at all.

        Raises:
            WorkbenchError: If `path` cannot be written.

        Example:
            >>> sens.save("out/sensitivity.npz").name
            'sensitivity.npz'
        """
        write_fields(as_path(path), {name: getattr(self.as_analysed, name) for name in self.__dataclass_fields__})
        return as_path(path)

    @classmethod
    def load(cls, path: "Sensitivity | PathLike") -> "Sensitivity":
        """Read an analysis. This needs no model.

        Args:
            path: A file that `save` or `workbench analyze` wrote.

        Raises:
            WorkbenchError: If it is absent or damaged, or has a newer format version.

        Example:
            >>> wb.Sensitivity.load(sens.save("out/sensitivity.npz")).domains == sens.domains
            True
        """
        if isinstance(path, Sensitivity):
            return path.as_analysed
        return cls(**read_fields(as_path(path, "the result of `analyze` or its file")))

    @with_shared_options
    def with_metric(
        self,
        metric: MetricLike,
        name: str | None = None,
        *,
        model: ModelLike | None = None,
        max_memory: str | int | None = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> "Sensitivity":
        """Score the layers by another metric. This reads the weights a layer at a time, and does not run the model.

        Args:
            metric: "weight-error", "output-error", "hessian-trace", "data-free" or our own "kl"; or a function
                `metric(layer, rounded)` that returns a cost of 0 or more. `rounded` is the weight as a scheme stores
                it under rtn. `layer` has `name`, `role`, `block`, `expert`, `weight` [rows, columns], `tokens`,
                `importance` and `input_energy` [columns], and `row_importance` [rows].
            name: What tables and plots call a function. By default its own name.
            model: The analysed model, if it is no longer where it was.

        Returns:
            A `Sensitivity` with the same text and statistics. A search minimises the sum of its scores.

        Raises:
            WorkbenchError: If the metric is unknown, the model is not at hand, or the function fails on a layer.

        Example:
            >>> largest = sens.with_metric(lambda layer, rounded: (rounded - layer.weight).abs().max(), "largest error")
            >>> wb.search(largest, "6bpw", trials=0).predicted_kl is None
            True
        """
        own, chosen = self.as_analysed, metric_from(metric, name)
        if chosen.needs_text and not own.text:
            raise WorkbenchError(f"The metric {chosen.name} needs text, and this analysis ran none. Analyze with text.")
        named = Provenance() if chosen == KL else Provenance(metric=chosen.name, metric_key=chosen.key)
        provenance = without(own.provenance, *METRIC) | named.to_json()
        # A file has no definitions of custom schemes. A search scores them again when it is given them.
        schemes = [s for s in own.scores if not s.custom and SIMULATED.rules.holds(s)]
        wanted = {
            x: [s for s in schemes if not np.isnan(own.weight_errors[s][row])] for row, x in enumerate(own.layers)
        }
        blank = replace(own, provenance=provenance, given_metric=chosen, scores={}, weight_errors={}, corrections={})
        with self.opened(model, None, Runtime.of(device, max_memory, trust_remote_code)) as analysed:
            self.require_model(analysed)
            return blank.scored(analysed, SIMULATED, wanted)

    @property
    def as_analysed(self) -> "Sensitivity":
        return self if self.tied_form is None else self._tied_again

    @cached_property
    def _tied_again(self) -> "Sensitivity":
        assert self.tied_form is not None
        return tied_again(self, self.tied_form)

    def matching(self, layout: Layout) -> "Sensitivity":
        """Return the analysis with a head of its own if the layout unties it, and otherwise as analysed."""
        if not layout.untied:
            return self.as_analysed
        return untied(self) if self.layout.tied else self

    def reference(self, model: ModelLike | None = None, tokenizer: Any = None) -> ModelReference:
        """The given model, or else the analysed one."""
        if model is not None:
            return ModelReference(model, tokenizer)
        own = self.in_memory or ModelReference(self.location)
        return ModelReference(own.model, own.tokenizer if tokenizer is None else tokenizer, implied=True)

    @contextmanager
    def opened(self, model: AnyModel | None, tokenizer: Any, runtime: Runtime) -> Iterator[Model]:
        """Open a model, by default the analysed one. `require_model` comes before any use."""
        with opened(model if isinstance(model, Model) else self.reference(model, tokenizer), None, runtime) as found:
            yield found

    def detached(self) -> "Sensitivity":
        """Return the analysis without its hold on a model in memory, which a recipe should not keep alive."""
        own = self.as_analysed
        return replace(own, in_memory=own.in_memory._replace(model=own.location)) if own.in_memory else own

    def require_model(self, model: Model) -> None:
        """Refuse a model that is not at hand, or has other weights than those that were analysed."""
        if model.reference.implied and isinstance(place := model.reference.model, str):
            if not place:
                raise WorkbenchError(
                    Wording("The analysed model was in memory. Pass it, or its saved folder, as {model}.")
                )
            if Path(place).is_absolute() and not Path(place).is_dir():
                raise WorkbenchError(f"The analysed model is no longer at {place}. " + Wording("Pass {model}."))
        if self.facts.is_of_other_weights(model.source):
            raise WorkbenchError(
                f"The sensitivities were measured on other weights than those of {model.source.name}. "
                "Analyze this model, or give the one that they came from."
            )
        layout, analysed = model.as_stored.layout, self.tied_form or self
        if layout.tied != analysed.layout.tied or not analysed.index.keys() <= layout.by_name.keys():
            raise WorkbenchError(
                f"The analysis took {layout.name} for other layers than transformers loads. Analyze it again."
            )

    def fold_kl(self, scheme: Scheme, rounding: str = "rtn") -> np.ndarray:
        """The metric's scores [layers, folds]. A KL that was not scored is scaled from the nearest that was.

        It is infinite for a layer that overflows under the scheme, and NaN for one with no score to scale from.
        """
        shape = (len(self.layers), len(self.statistics.fold_tokens))
        if not scheme.quantized:
            return np.zeros(shape)
        columns = np.array([layer.columns for layer in self.layers])
        kl = np.full(shape, np.nan)
        scales = self.metric.in_nats and not scheme.custom  # Nothing is known of how any other grows with the error.
        for known in _by_likeness((s for s in self.scores if s == scheme or (scales and not s.custom)), scheme):
            if not np.isnan(kl).any():
                break
            scale = _error_model(scheme, columns) / _error_model(known, columns)
            scores = np.where(np.isinf(self.weight_errors[known])[:, None], np.inf, self.scores[known])
            kl = np.where(np.isnan(kl), scores * scale[:, None], kl)
        # Until it is measured, rounding inputs is taken to cost what rounding weights to the same grid does.
        if not self.metric.is_probe:
            return kl * (2 if scheme.act_bits < 16 else 1) * self._correction(rounding)
        inputs = self.input_kl.get(scheme.input_kind, kl) if scheme.act_bits < 16 else 0.0
        return (kl * self._kl_ratio(scheme, rounding)[:, None] + inputs) * self._correction(rounding)

    def kl(self, scheme: Scheme, rounding: str = "rtn") -> np.ndarray:
        """Predicted KL [layers] in nats per token, of each layer alone."""
        return self.fold_kl(scheme, rounding) @ self.statistics.fold_shares

    def total_kl(self, assignment: Assignment, rounding: str = "rtn") -> float:
        """Predicted KL of a whole recipe: the sum over its layers."""
        tables = {scheme: self.kl(scheme, rounding) for scheme in set(assignment.values())}
        terms = {name: tables[s][self.index[name]] for name, s in assignment.items() if name in self.index}
        if not np.isfinite(total := float(sum(terms.values()))):
            name = next(name for name, kl in terms.items() if not np.isfinite(kl))
            raise WorkbenchError(f"{name} has no finite predicted KL at {assignment[name].label}. Keep it at 16 bits.")
        return total

    def cache_kl(self, scaled: bool, rounding: str) -> np.ndarray:
        """Predicted KL [blocks, folds] of each block's KV cache in FP8. NaN where it has no score."""
        unscored = np.full((self.layout.blocks, len(self.statistics.fold_tokens)), np.nan)
        return self.kv_cache.get("scaled" if scaled else "unscaled", unscored) * self._correction(rounding)

    def cache_total(self, layout: Layout, scaled: bool, rounding: str) -> float:
        """Return the predicted KL of the blocks whose cache the layout has in FP8."""
        folds = self.cache_kl(scaled, rounding)[list(layout.fp8_cache)].sum(0)
        if not np.isfinite(total := float(folds @ self.statistics.fold_shares)):
            raise WorkbenchError(
                Wording("This analysis has no predicted KL for an FP8 cache. Search with the model at hand ({model}).")
            )
        return total

    def without_score(self, scheme: Scheme) -> set[str]:
        """The layers whose predicted KL under a scheme is not finite."""
        return {self.layers[row].name for row in np.flatnonzero(~np.isfinite(self.kl(scheme)))}

    @np.errstate(invalid="ignore")  # A figure that is not finite has no error.
    def standard_error(self, fold_kl: np.ndarray) -> np.ndarray:
        """Return the standard error of the mean over the last axis, from the spread between folds of the same
        domain.
        """
        domains, shares = np.array(self.statistics.fold_domains), self.statistics.fold_shares
        variance = np.zeros(fold_kl.shape[:-1])
        for domain in self.domains if self.metric.is_probe else ():
            own = domains == domain
            spread = fold_kl[..., own] if own.sum() > 1 else fold_kl
            if spread.shape[-1] > 1:
                variance += spread.var(-1, ddof=1) * np.square(shares[own]).sum()
        return np.sqrt(variance)

    def _correction(self, rounding: str) -> float:
        return self.corrections.get(_priced_as(rounding), 1.0)

    def is_rough(self, rounding: str) -> bool:
        """Whether predictions still rest on a typical gain from error feedback, which this model may not have."""
        unmeasured = all(name != _priced_as(rounding) for name, _ in self.kl_ratios)
        return self.metric.is_probe and rounding_named(rounding).needs_hessians and unmeasured

    def _kl_ratio(self, scheme: Scheme, rounding: str) -> np.ndarray:
        if scheme.is_function:
            return np.ones(len(self.layers))
        ratio, rounding = np.full(len(self.layers), np.nan), _priced_as(rounding)
        for known in _by_likeness((s for name, s in self.kl_ratios if name == rounding), scheme):
            ratio = np.where(np.isnan(ratio), self.kl_ratios[rounding, known], ratio)
        own, unknown = rounding_named(rounding), np.flatnonzero(np.isnan(ratio))
        ratio[unknown] = [own.typical_ratio(self.layers[row], self.layout.tied) for row in unknown]
        if own.needs_hessians:
            ratio[unknown] *= self._excess[unknown] ** -_REMOVED_EXCESS
        return ratio

    @cached_property
    def _excess(self) -> np.ndarray:
        """How many times the usual KL of its role each layer has for one weight, and at least 1.

        An expert's excess comes from its share of the tokens, and a table's from its rows, so neither counts.
        """
        scores = np.nan_to_num(self.scores[self.headline_scheme] @ self.statistics.fold_shares)
        density, roles = scores / [x.weights for x in self.layers], np.array([x.role for x in self.layers])
        dense, excess = np.array([layer.kind == "linear" for layer in self.layers]), np.ones(len(self.layers))
        is_head = [x.kind == "head" or (self.layout.tied and x.is_input_embedding) for x in self.layers]
        groups = [(np.array(is_head), dense), *((same, same) for same in (roles == x for x in set(roles[dense])))]
        for members, peers in groups if dense.any() else ():
            excess[members] = np.maximum(1, density[members] / max(float(np.median(density[peers])), 1e-30))
        return excess

    def unscored(self, wanted: Mapping[Layer, Sequence[Scheme]]) -> dict[Layer, list[Scheme]]:
        # Most schemes are scored for all layers or for none, which spares a look-up for each pair.
        known = {s: np.isfinite(kl[:, 0] + self.weight_errors[s]) for s, kl in self.scores.items()}
        complete = {FULL, *(scheme for scheme, scored in known.items() if scored.all())}
        missing = {
            layer: [s for s in schemes if s.quantized and not (s in known and known[s][self.index[layer.name]])]
            for layer, schemes in wanted.items()
            if layer.name in self.index and not complete.issuperset(schemes)
        }
        return {layer: schemes for layer, schemes in missing.items() if schemes}

    def scored(self, model: Model, target: Target, wanted: Mapping[Layer, Sequence[Scheme]]) -> "Sensitivity":
        """Return a copy that also has these schemes. The model's weights are read, and it is not run."""
        from workbench.sensitivity.scoring import score_schemes

        if (missing := self.unscored(wanted)) and self.metric.score is None:
            raise WorkbenchError(
                f"{next(iter(missing.values()))[0].label} has no score by {self.metric.label}, whose function a file "
                "does not hold. Call with_metric again, or keep to the schemes that were scored."
            )
        costs, errors = score_schemes(model, self.statistics, self.metric, target, missing)
        renewed = {scheme.label: scheme for _, scheme in costs if scheme.custom}

        def current(arrays: Mapping[Scheme, np.ndarray]) -> dict[Scheme, np.ndarray]:
            """Leave out the scores of a custom scheme as it was before an edit."""
            return {s: array for s, array in arrays.items() if not s.custom or renewed.get(s.label, s) == s}

        scores = self._filled(current(self.scores), costs, np.float32 if self.metric.in_nats else np.float64)
        return replace(self, scores=scores, weight_errors=self._filled(current(self.weight_errors), errors))

    def lacks_inputs(self, schemes: Iterable[Scheme]) -> bool:
        return self.metric.is_probe and any(
            (s.act_bits < 16 and s.input_kind not in self.input_kl) or (s.calibrated and not self.input_absmax)
            for s in schemes
        )

    def with_kl_ratios(self, rounding: str, ratios: Mapping[tuple[str, Scheme], float]) -> "Sensitivity":
        for (name, scheme), ratio in ratios.items():
            if not np.isfinite(ratio):
                raise WorkbenchError(
                    f"Rounding {name} to {scheme.label} with {rounding} gives NaN or infinite error. "
                    + Wording("Pin it at 16 bits, or use another {rounding}.")
                )
        rounding = _priced_as(rounding)
        keyed = {(name, (rounding, scheme)): ratio for (name, scheme), ratio in ratios.items() if name in self.index}
        return replace(self, kl_ratios=self._filled(self.kl_ratios, keyed))

    def with_correction(self, rounding: str, factor: float | None) -> "Sensitivity":
        """A copy whose predictions for a rounding are scaled by `factor`; with None, not at all."""
        rounding = _priced_as(rounding)
        others = {name: value for name, value in self.corrections.items() if name != rounding}
        return replace(self, corrections=others if factor is None else others | {rounding: factor})

    def _filled(
        self, arrays: Mapping[Any, np.ndarray], values: Mapping[tuple[str, Any], Any], dtype: type = np.float32
    ) -> dict[Any, np.ndarray]:
        filled = {key: array.copy() for key, array in arrays.items()}
        for (name, key), value in values.items():
            if key not in filled:
                filled[key] = np.full((len(self.layers), *np.shape(value)), np.nan, dtype)
            filled[key][self.index[name]] = value
        return filled

    def to_frame(self, rounding: str = "rtn") -> "pd.DataFrame":
        """One row per scored layer and scheme: predicted `kl` in nats per token, its `kl_se`, and its value by domain.

        `score` is the figure by the analysis's metric. One that is not in nats has no `kl`. Further columns hold the
        settings of the analysis, so that `pd.concat` of several frames gives one tidy table.

        Args:
            rounding: "rtn", "weighted" or "gptq": the rounding to predict for.

        Raises:
            WorkbenchError: If the rounding is unknown.

        Example:
            >>> sorted(set(sens.to_frame()["bits"]))
            [4, 8]
        """
        import pandas as pd

        statistics, frames = self.statistics, []
        layers, rounding = layer_frame(self.layers), rounding_named(rounding).name
        layers["tokens"] = [statistics.coverage[layer.name] for layer in self.layers]
        for scheme in sorted(self.scores):
            folds = self.fold_kl(scheme, rounding)
            frame = layers.assign(scheme=scheme.label, bits=scheme.bits, group_size=scheme.group_size)
            frame["weight_error"] = self.weight_errors[scheme]
            frame["score"] = folds @ statistics.fold_shares
            if self.metric.in_nats:
                frame["kl"], frame["kl_se"] = frame["score"], self.standard_error(folds)
            for domain in self.domains if self.metric.in_nats else ():
                shares = statistics.fold_shares * (np.array(statistics.fold_domains) == domain)
                frame[f"kl[{domain}]"] = folds[:, shares > 0] @ (shares[shares > 0] / shares.sum())
            frames.append(frame[np.isfinite(self.scores[scheme][:, 0])])
        return pd.concat(frames, ignore_index=True).assign(**self.facts.settings, rounding=rounding)

    @with_shared_options
    def audit(
        self,
        layers: int | str | Sequence[str] = 8,
        *,
        bits: int = 4,
        group_size: int = 64,
        model: ModelLike | None = None,
        tokenizer: Any = None,
        device: str = "auto",
        seed: int = 0,
        trust_remote_code: bool = False,
    ) -> "pd.DataFrame":
        """Round layers one at a time with rtn, and measure KL directly on validation text.

        Args:
            layers: A pattern, several patterns, or how many layers to draw at random.
            bits: The width to round to.
            group_size: The number of weights that share a scale.
            model: The analysed model, if it is no longer where it was.
            seed: Seeds the draw of layers.

        Returns:
            A DataFrame with `predicted_kl` and `measured_kl` in nats per token, and their standard errors.
            Under a metric that is not in nats, `score` takes the place of the prediction.

        Raises:
            WorkbenchError: If a pattern matches no layer, the scheme does not fit, or the model is not at hand.

        Example:
            >>> list(sens.audit("layers.0.mlp")["role"])
            ['gate', 'up', 'down']
        """
        import pandas as pd

        from workbench.sensitivity.scoring import measure_alone

        scheme, target = Scheme(bits, group_size), target_named("autoround")
        if not target.rules.holds(scheme):
            raise WorkbenchError(f"Cannot audit {scheme.label}. Use 2 to 6 or 8 bits in groups of 32, 64 or 128.")
        if not self.text:
            raise WorkbenchError("A data-free analysis has no text to measure on. Analyze with text.")
        chosen = self._chosen(layers, seed)
        if unfit := [layer for layer in chosen if layer.columns % scheme.group(layer.columns)]:
            raise WorkbenchError(f"{unfit[0].name} is {unfit[0].columns} wide. Choose a group_size that divides that.")
        with self.opened(model, tokenizer, Runtime.of(device, None, trust_remote_code)) as analysed:
            self.require_model(analysed)
            scores = self.scored(analysed, target, dict.fromkeys(chosen, (scheme,))).scores[scheme]
            measured = pd.DataFrame(measure_alone(analysed, self.text["validation"], chosen, scheme))
        folds = scores[[self.index[layer.name] for layer in chosen]]
        return pd.DataFrame(
            {
                "layer": [layer.name for layer in chosen],
                "role": [layer.role for layer in chosen],
                self.metric.column: folds @ self.statistics.fold_shares,
                **({"predicted_se": self.standard_error(folds)} if self.metric.in_nats else {}),
                "measured_kl": measured.mean(axis=1),
                "measured_se": measured.sem(axis=1),
                "scheme": scheme.label,
                **self.facts.settings,
            }
        )

    @with_shared_options
    def explain(
        self,
        layer: str,
        *,
        model: ModelLike | None = None,
        tokenizer: Any = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> Explanation:
        """Show why a layer is fragile at 4 bits. This reads that layer's weights, and does not run the model.

        Args:
            layer: A layer's name, or a pattern that matches one layer.
            model: The analysed model, if it is no longer where it was. Without it there are no `.outliers`, all
                weights are taken to have the same error, and tokens are given by number.

        Returns:
            The frames `.channels`, `.rows`, `.outliers` and `.tokens`, each with the largest `share` first. The
            shares are of our predicted KL, whatever the analysis's metric.

        Raises:
            WorkbenchError: If the pattern matches no layer or several, or the analysis is data-free.

        Example:
            >>> list(sens.explain("layers.0.mlp.down_proj").channels.columns[:2])
            ['channel', 'share']
        """
        first, *more = [self.layers[self.index[layer]]] if layer in self.index else self._chosen(layer, 0)
        if more:
            raise WorkbenchError(f"{layer} matches {1 + len(more)} layers. Name one, such as {first.name}.")
        with self.opened(model, tokenizer, Runtime.of(device, None, trust_remote_code)) as analysed:
            try:
                self.require_model(analysed)
            except WorkbenchError:
                if model is not None:
                    raise
                return self.explained(first, None)
            return self.explained(first, analysed)

    def explained(self, layer: Layer, model: Model | None) -> Explanation:
        if not self.text:
            raise WorkbenchError("A data-free analysis has no statistics to explain a layer by. Analyze with text.")
        shaped = model and model.matching(self.layout)
        return explanation_of(layer, self.statistics, self.text["calibration"], shaped)

    def _chosen(self, wanted: int | str | Sequence[str], seed: int) -> list[Layer]:
        if isinstance(wanted, int):
            decoder = [layer for layer in self.layers if layer.in_decoder]
            return random.Random(seed).sample(decoder, min(max(wanted, 1), len(decoder)))
        chosen: dict[Layer, None] = {}
        for pattern in [wanted] if isinstance(wanted, str) else wanted:
            matches = path_matcher(pattern)
            if not (found := [layer for layer in self.layers if matches(layer.name)]):
                raise no_match_error(pattern, self.index)
            chosen |= dict.fromkeys(found)
        return list(chosen)

    @property
    def headline_scheme(self) -> Scheme:
        """The scored scheme that summaries show: the nearest to 4 bits in groups of 64."""
        return _by_likeness(self.scores, Scheme(4, 64))[0]

    def __repr__(self) -> str:
        scheme = self.headline_scheme
        folds = self.fold_kl(scheme)
        kl, error = folds @ self.statistics.fold_shares, self.standard_error(folds)
        order = [i for i in np.argsort(-kl) if self.layers[i].in_decoder]
        cells = ["overflows" if np.isinf(kl[i]) else f"{kl[i]:.2e} ± {error[i]:.0e}" for i in order[:5]]
        worst = [(self.layers[i].name, cell) for i, cell in zip(order, cells, strict=False)]
        basis = f"{sum(self.statistics.fold_tokens):,} tokens of {', '.join(self.domains)}"
        if not self.metric.is_probe:
            basis = f"by {self.metric.label}. {self.metric.note}"
            worst = [(name, cell.partition(" ")[0]) for name, cell in worst]
        heading = f"Sensitivity of {self.layout.name}: {len(self.layers)} layers, {basis}\n"
        return heading + str(
            Table(("most fragile", f"{self.metric.label} at {scheme.label}, {self.metric.unit}"), worst)
        )


def _priced_as(rounding: str) -> str:
    return rounding_named(rounding).per_layer.name


def _by_likeness(schemes: Iterable[Scheme], wanted: Scheme) -> list[Scheme]:
    def distance(scheme: Scheme) -> tuple[object, ...]:
        other_grid = (scheme.data_type, scheme.sym) != (wanted.data_type, wanted.sym)
        groups = abs(np.log(scheme.group(4096) / wanted.group(4096)))
        return scheme != wanted, other_grid, abs(scheme.bits - wanted.bits), groups, scheme

    return sorted(schemes, key=distance)


def _error_model(scheme: Scheme, columns: np.ndarray) -> np.ndarray:
    """Relative squared error: a bit quarters it, and a group's largest weight grows as sqrt(log size)."""
    if "fp" in scheme.data_type and not scheme.custom and scheme.bits in FLOAT_NOISE:
        return np.full(len(columns), FLOAT_NOISE[scheme.bits])
    if scheme.has_codebook:
        return np.full(
            len(columns), 2.6 * 4.0 ** (-8 * TYPES[scheme.data_type].bytes / TYPES[scheme.data_type].weights)
        )
    group = columns if scheme.group_size == -1 else np.full_like(columns, scheme.group_size)
    return 0.7 * 4.0**-scheme.bits * np.log(np.maximum(group, 4) / 2)


# An analysis of a tied model, as one of the same model with a head of its own, and back.
#
# The probe keeps the embedding's two uses apart, so nothing has to be measured again.

_BY_LAYER = ("scores", "weight_errors", "kl_ratios", "input_kl")


def untied(tied: "Sensitivity") -> "Sensitivity":
    """Scores are shared out between the two as an estimate. Having no weight errors, they count as not yet scored."""
    table, statistics = _table(tied), tied.statistics

    def renamed(by_key: Mapping[str, Any]) -> dict[str, Any]:
        return {HEAD if key == head_key(table) else key: value for key, value in by_key.items()}

    keyed = ("rows", "columns", "token_weights", "coverage", "inputs", "top_tokens")
    parts: dict[str, Any] = {name: renamed(getattr(statistics, name)) for name in keyed}
    if not statistics.has_text:  # The prior of a tied embedding is that of a head.
        for name in ("rows", "columns", "coverage"):
            parts[name][HEAD] = parts[name][table]
        parts["columns"][table] = parts["columns"][HEAD] / 8
    found = replace(tied, layout=untied_layout(tied.layout), statistics=replace(statistics, **parts), tied_form=tied)
    rows = [tied.index[table if layer.name == HEAD else layer.name] for layer in found.layers]
    arrays = _with_rows(tied, rows)
    both = [found.index[table], found.index[HEAD]]
    shares = np.array([parts["columns"][name].sum() for name in (table, HEAD)])
    for scores in arrays["scores"].values():
        scores[both] *= (shares / max(shares.sum(), 1e-30))[:, None]
    for array in (*arrays["weight_errors"].values(), *arrays["kl_ratios"].values()):
        array[both] = np.nan
    return replace(found, **arrays)


def tied_again(own: "Sensitivity", tied: "Sensitivity") -> "Sensitivity":
    """Return the tied analysis with all that was measured of the other layers since `tied` was untied."""
    rows, table = [own.index[layer.name] for layer in tied.layers], tied.index[_table(tied)]
    arrays = _with_rows(own, rows)
    for name, by_key in arrays.items():
        earlier = getattr(tied, name)
        for key, array in by_key.items():
            array[table] = earlier[key][table] if key in earlier else 0 if name == "input_kl" else np.nan
    return replace(own, layout=tied.layout, statistics=tied.statistics, tied_form=None, **arrays)


def _with_rows(sensitivity: "Sensitivity", rows: list[int]) -> dict[str, Any]:
    return {name: {key: array[rows] for key, array in getattr(sensitivity, name).items()} for name in _BY_LAYER}


def _table(tied: "Sensitivity") -> str:
    return next(layer.name for layer in tied.layers if layer.is_input_embedding)
