"""The explorer's slow actions: those that run the model."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from workbench.display.explorer.access import Access, Tell
from workbench.display.explorer.solution import Problem, Solution
from workbench.errors import WorkbenchError, WorkbenchWarning
from workbench.evaluation.report import Interval
from workbench.searching.search import search
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import PathLike, digest


class Worker:
    def __init__(self, access: Access, seed: int) -> None:
        self.access, self._seed = access, seed
        self.stopping = threading.Event()
        self._storage: Any = None
        # For each problem, the costs that its trials were solved on, and how many trials it has.
        self._studies: dict[str, tuple[Sensitivity, int]] = {}

    def refine(self, solution: Solution, trials: int, tell: Tell) -> Solution:
        """Add `trials` to the study of this budget, menu and pins."""
        import optuna

        if trials < 1:
            raise WorkbenchError(f"The number of trials is {trials}. Give 1 or more.")
        allocator, constraints = solution.problem.allocator, solution.problem.space.constraints
        _require_text(allocator.sensitivity)
        budget = min(solution.budget, allocator.space.largest.bytes)
        key = digest(vars(constraints), allocator.rounding, budget)
        sensitivity, earlier = self._studies.get(key, (allocator.sensitivity, 0))
        self._storage = self._storage or optuna.storages.InMemoryStorage()

        def on_trial(study: optuna.Study, _: object) -> bool:
            total = self._studies.get(key, (sensitivity, 0))[1] + 1
            self._studies[key] = sensitivity, total
            words = f"Trial {total} of {earlier + trials}: the best KL on validation text is {study.best_value:.4g}."
            ending = self.stopping.is_set() or total == earlier + trials
            tell(words + " Confirming it on fresh text…" * ending, (total - earlier) / trials)
            return self.stopping.is_set()

        tell("Loading the model and rounding the candidates…", None)
        options: dict[str, Any] = {"rounding": allocator.rounding, "trials": earlier + trials, "seed": self._seed}
        options |= {"storage": self._storage, "on_trial": on_trial, "model": self.access.model}
        found = search(sensitivity, budget, **vars(constraints), **options, **self.access.options)
        problem = Problem.of(found.sensitivity, constraints, solution.problem.rounding, self.access)
        return Solution.following(problem, found.recipe, found.study)

    def measure(self, solution: Solution, tell: Tell) -> Interval:
        """On the confirmation text, as a search's own figure is. The test text is left for the report."""
        from workbench.model.divergence import Reference
        from workbench.rounding.quantizer import Quantizer

        allocator = solution.problem.allocator
        sensitivity, assignment = allocator.sensitivity, allocator.space.assignment(solution.choice)
        _require_text(sensitivity)
        tell("Loading the model and rounding the layers…", None)
        source, tokens = sensitivity.source(self.access.model), sensitivity.text["confirmation"].tokens
        quantizer = Quantizer(source, allocator.space.target, allocator.rounding, sensitivity, **self.access.options)
        quantizer.runner.require_blockwise(tokens)
        quantizer.prepare_for(assignment)
        tell(f"Measuring on {len(tokens)} x {tokens.shape[1]} held-out tokens…", None)
        scores = Reference(quantizer.runner, tokens).compare(quantizer.weights(assignment))
        return Interval.of(scores.kl.mean(1))

    def write(self, solution: Solution, out: PathLike, tell: Tell) -> Any:
        from workbench.writer.quantization import quantize

        sensitivity = solution.problem.allocator.sensitivity
        tell("Rounding and writing the checkpoint…", None)
        location = sensitivity.source(self.access.model).location
        return quantize(location, solution.recipe, out, sensitivity=sensitivity, **self.access.options)


def _require_text(sensitivity: Sensitivity) -> None:
    if sensitivity.statistics.data_free:
        raise WorkbenchError("A data-free analysis has no text to measure on. Analyze with text, or use `evaluate`.")


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Our own warnings from this thread, for the widget to show. Other warnings go where they usually do."""
    notes: list[str] = []
    thread, usual = threading.current_thread(), warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **named: Any) -> None:
        if category is WorkbenchWarning and threading.current_thread() is thread:
            notes.append(str(message))
        else:
            usual(message, category, *place, **named)

    with warnings.catch_warnings():
        warnings.simplefilter("always", WorkbenchWarning)
        warnings.showwarning = show
        yield notes
