"""Measuring choices on held-out text, with the weights that would really be written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from workbench.checkpoint.layout import Layer, runs_of
from workbench.model.divergence import Reference
from workbench.model.model import Model
from workbench.model.precision import float32_runner
from workbench.model.runner import Runner
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import FULL, Assignment, Scheme
from workbench.searching.allocator import Allocator
from workbench.searching.multipliers import CostMultipliers
from workbench.searching.space import Choice
from workbench.text.sequences import Sequences

_STAGE = 2  # Sequences between chances to prune.
_SPLITS = ("validation", "confirmation")


class TrialEvaluator:
    def __init__(self, allocator: Allocator, quantizer: Quantizer, runner: Runner) -> None:
        self.allocator, self._quantizer = allocator, quantizer
        self.runtime, self._runner = quantizer.model.runtime, runner
        self._references: dict[tuple[tuple[str, int], ...], Reference] = {}
        self._known: dict[tuple[object, ...], np.ndarray] = {}

    def release(self) -> None:
        """Free the source's answers."""
        for reference in self._references.values():
            reference.release()

    def text(self, split: str) -> Sequences:
        return self.allocator.sensitivity.text[split]

    def token_kl(self, assignment: Assignment, split: str, numbers: Sequence[int], cache: bool = True) -> np.ndarray:
        """KL [sequences, length] of some sequences. Without `cache`, no KV cache is rounded."""
        text, layout = self.text(split), self.allocator.space.layout if cache else None
        own = wanted = tuple((split, number) for number in numbers)
        if self._runner.streamed:  # Each pass reads the model anew, so it takes all sequences that a search looks at.
            own = tuple((name, number) for name in _SPLITS for number in range(len(self.text(name))))
        key = own, frozenset(assignment.items()), layout.fp8_cache if layout else ()
        if own not in self._references:
            text = Sequences.joined(*map(self.text, _SPLITS)) if own is not wanted else text.take(numbers)
            self._references[own] = Reference(self._runner, text)
        if key not in self._known:
            self._known[key] = self._references[own].compare(self._quantizer.weights(assignment, layout)).kl
        return self._known[key][[own.index(sequence) for sequence in wanted]]

    def sequences(self, assignment: Assignment, split: str = "validation", cache: bool = True) -> Iterator[float]:
        """KL of each sequence, times what it counts for by its domain's weight, measured only as it is asked for."""
        text = self.text(split)
        for numbers in runs_of(len(text), _STAGE):
            yield from (self.token_kl(assignment, split, numbers, cache).mean(1) * text.factors[numbers]).tolist()

    def kl(self, choice: Choice, split: str = "validation") -> float:
        return float(np.mean(list(self.sequences(self.allocator.space.assignment(choice), split))))

    def quantized_model(self, assignment: Assignment) -> Any:
        """A transformers model of its own, with the weights and the KV cache that would be served."""
        return self._runner.standalone(self._quantizer.weights(assignment, self.allocator.space.layout))

    def group_ratios(self, multipliers: CostMultipliers, choice: Choice, among_others: bool) -> dict[str, float]:
        """Measured over predicted KL of one role, or one third of the depth, at a time.

        That shows a group's bias far more clearly than a trial, in which it is a small change to a large sum. Its
        cost is that of rounding it alone, or `among_others` what its return to 16 bits saves. The two differ where
        errors do not add: at few bits, and where routers flip.
        """
        allocator, ratios = self.allocator, {}
        whole = allocator.space.assignment(choice)

        def measured(assignment: Assignment) -> float:
            return float(np.mean(list(islice(self.sequences(assignment, cache=False), 2 * _STAGE))))

        for group, members in multipliers.members().items():
            part = {name: whole[name] for name in members if name in whole}
            predicted = allocator.sensitivity.total_kl(part, allocator.rounding)
            if predicted > 0.02 * allocator.predict(choice):
                rest = {name: scheme for name, scheme in whole.items() if name not in part}
                cost = measured(whole) - measured(rest) if among_others else measured(part)
                ratios[group] = max(cost / predicted, 1e-3)
        return ratios

    def corrected(self, choice: Choice, measured: float) -> Allocator:
        """An allocator whose predictions pass through this measured point."""
        allocator, predicted = self.allocator, self.allocator.predict(choice)
        factor = measured / predicted if predicted > 0 and measured > 0 and allocator.metric.in_nats else 1.0
        return Allocator(
            allocator.space, allocator.sensitivity.with_correction(allocator.rounding, factor), allocator.rounding
        )


@contextmanager
def trial_evaluator(
    model: Model, allocator: Allocator, options: Mapping[Layer, set[Scheme]], later: Sequence[Assignment] = ()
) -> Iterator[TrialEvaluator]:
    """Round `options`. The evaluator's allocator chooses among those alone, at what they were found to cost.

    What the `later` assignments need is rounded in the same pass.
    """
    space, sensitivity, rounding = allocator.space, allocator.sensitivity, rounding_named(allocator.rounding)
    model = model.matching(space.layout)
    quantizer, ranks = Quantizer(model, space.target, rounding, sensitivity), model.runtime.ranks
    model.runner.prepare(sensitivity.text["validation"].tokens.shape[1])
    model.runner.require_blockwise()
    if rounding.needs_analysis:  # With a shared cache, each rank then finds the others' shares done.
        own = ranks.share(list(options))
        others = {x: {assignment.get(x.name, FULL) for assignment in later if rounding.needs_hessians} for x in own}
        quantizer.prepare(quantizer.grids({layer: options[layer] for layer in own}), quantizer.grids(others))
        ranks.wait()
    measured = sensitivity.with_kl_ratios(rounding.name, quantizer.kl_ratios(options)).with_correction(
        rounding.name, None
    )
    offered = space.restricted(options) if rounding.needs_analysis else space
    with float32_runner(model) as runner:
        runner.prepare(sensitivity.text["validation"].tokens.shape[1])
        evaluator = TrialEvaluator(Allocator(offered, measured, rounding.name), quantizer, runner)
        try:
            yield evaluator
        finally:
            evaluator.release()
