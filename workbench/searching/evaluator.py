"""Measuring choices on held-out text, with the weights that would really be written."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from workbench.checkpoint.layout import Layer
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.precision import float32_runner
from workbench.model.runner import Runner
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import Assignment, Scheme
from workbench.searching.allocator import Allocator
from workbench.searching.knobs import Knobs
from workbench.searching.space import Choice

_STAGE = 2  # Windows between chances to prune.


class TrialEvaluator:
    def __init__(self, allocator: Allocator, quantizer: Quantizer, runner: Runner) -> None:
        self.allocator, self._quantizer = allocator, quantizer
        self.runtime, self._runner = quantizer.model.runtime, runner
        self._references: dict[tuple[str, int], Reference] = {}
        self._known: dict[tuple[object, ...], list[float]] = {}

    def release(self) -> None:
        """Free the source's answers."""
        for reference in self._references.values():
            reference.release()

    def windows(self, assignment: Assignment, split: str = "validation") -> Iterator[float]:
        """KL of each window, times what it counts for by its domain's weight, measured only as it is asked for."""
        text, identity = self.allocator.sensitivity.text[split], frozenset(assignment.items())
        stage = len(text) if self._runner.streamed else _STAGE  # Each stage reads a streamed model anew.
        for start in range(0, len(text), stage):
            place = split, start
            if place not in self._references:
                self._references[place] = Reference(self._runner, text.take(range(len(text))[start : start + stage]))
            if (place, identity) not in self._known:
                scores = self._references[place].compare(self._quantizer.weights(assignment))
                self._known[place, identity] = (scores.kl.mean(1) * text.factors[start : start + stage]).tolist()
            yield from self._known[place, identity]

    def kl(self, choice: Choice, split: str = "validation") -> float:
        return float(np.mean(list(self.windows(self.allocator.space.assignment(choice), split))))

    def group_ratios(self, knobs: Knobs, choice: Choice) -> dict[str, float]:
        """Measured over predicted KL with one role, or one third of the depth, rounded at a time.

        That shows a group's bias far more clearly than a trial, in which it is a small change to a large sum.
        """
        allocator, ratios = self.allocator, {}
        whole = allocator.space.assignment(choice)
        for group in knobs.groups:
            members = (x for d in allocator.space.decisions if group in knobs.groups_of(d) for x in d.layers)
            part = {layer.name: whole[layer.name] for layer in members if layer.name in whole}
            if (predicted := allocator.sensitivity.total_kl(part, allocator.rounding)) > 0.02 * allocator.predict(
                choice
            ):
                measured = np.mean([kl for _, kl in zip(range(2 * _STAGE), self.windows(part), strict=False)])
                ratios[group] = max(float(measured), 1e-12) / predicted
        return ratios

    def corrected(self, choice: Choice, measured: float) -> Allocator:
        """An allocator whose predictions pass through this measured point."""
        allocator, predicted = self.allocator, self.allocator.predict(choice)
        factor = measured / predicted if predicted > 0 and measured > 0 else 1.0
        return Allocator(
            allocator.space, allocator.sensitivity.with_correction(allocator.rounding, factor), allocator.rounding
        )


@contextmanager
def trial_evaluator(
    model: Model, allocator: Allocator, options: Mapping[Layer, set[Scheme]]
) -> Iterator[TrialEvaluator]:
    """Round `options`. The evaluator's allocator chooses among those alone, at what they were found to cost."""
    space, sensitivity, rounding = allocator.space, allocator.sensitivity, rounding_named(allocator.rounding)
    quantizer, ranks = Quantizer(model, space.target, rounding, sensitivity), model.runtime.ranks
    model.runner.require_blockwise()
    if ranks.size > 1:  # With a shared cache, each then finds the others' shares done.
        quantizer.kl_ratios({layer: options[layer] for layer in ranks.share(list(options))})
        ranks.wait()
    measured = sensitivity.with_kl_ratios(rounding.name, quantizer.kl_ratios(options)).with_correction(
        rounding.name, None
    )
    offered = space.restricted(options) if rounding.needs_analysis else space
    with float32_runner(model) as runner:
        evaluator = TrialEvaluator(Allocator(offered, measured, rounding.name), quantizer, runner)
        try:
            yield evaluator
        finally:
            evaluator.release()
