"""The explorer's slow actions: those that run the model."""

import threading
from collections import Counter
from dataclasses import replace
from typing import Any

from workbench.display.explorer.access import Access, Tell
from workbench.display.explorer.solution import Problem, Solution
from workbench.errors import WorkbenchError
from workbench.evaluation.measurement import Interval
from workbench.recipe.provenance import Provenance
from workbench.schemes.roundings import rounding_named
from workbench.searching.procedure import search_space
from workbench.searching.settings import Goal, StudySettings
from workbench.sensitivity.table import Sensitivity
from workbench.util.files import PathLike, digest


class Worker:
    def __init__(self, access: Access, seed: int) -> None:
        self.access, self._seed = access, seed
        self.stopping = threading.Event()
        self._storage: Any = None
        self._trials = Counter[str]()  # Finished, by problem.

    def refine(self, solution: Solution, trials: int, tell: Tell) -> Solution:
        """Add `trials` to the study of this budget, menu and pins."""
        import optuna

        if trials < 1:
            raise WorkbenchError(f"The number of trials is {trials}. Give 1 or more.")
        allocator, constraints = solution.problem.allocator, solution.problem.space.constraints
        _require_text(allocator.sensitivity)
        budget = min(solution.budget, allocator.space.largest.bytes)
        key = digest(vars(constraints), allocator.rounding, budget)
        earlier = self._trials[key]
        self._storage = self._storage or optuna.storages.InMemoryStorage()

        def on_trial(study: optuna.Study, _: object) -> bool:
            total = self._trials[key] = self._trials[key] + 1
            words = f"Trial {total} of {earlier + trials}: the best KL on validation text is {study.best_value:.4g}."
            ending = self.stopping.is_set() or total == earlier + trials
            tell(f"{words} Confirming it on fresh text…" if ending else words, (total - earlier) / trials)
            return self.stopping.is_set()

        tell("Loading the model and rounding the candidates…", None)
        study = StudySettings(earlier + trials, self._seed, self._storage, on_trial)
        with self.access.opened() as model:
            found = search_space(
                model, allocator.sensitivity, allocator.space, Goal(budget, None), allocator.rounding, study
            )
        problem = Problem.of(
            found.sensitivity, found.allocator.space.constraints, solution.problem.rounding, self.access
        )
        refined = Solution.following(problem, found.recipe, found.study)
        machine = Provenance(gpu_memory=solution.facts.gpu_memory, context=solution.facts.context)
        facts = refined.facts.updated(machine).updated(
            Provenance(budget=str(solution.budget), budget_bytes=solution.budget)
        )
        changed = (d.name for i, d in enumerate(problem.space.decisions) if refined.scheme(i) != solution.scheme(i))
        return replace(refined, budget=solution.budget, facts=facts, changed=frozenset(changed))

    def measure(self, solution: Solution, tell: Tell) -> Interval:
        """On the confirmation text, as a search's own figure is. The test text is left for the report."""
        from workbench.model.divergence import Reference
        from workbench.model.precision import float32_runner
        from workbench.rounding.quantizer import Quantizer

        sensitivity, allocator = solution.sensitivity, solution.problem.allocator
        _require_text(sensitivity)
        tell("Loading the model and rounding the layers…", None)
        text = sensitivity.text["confirmation"]
        with self.access.opened() as stored:
            sensitivity.require_model(stored)
            model = stored.matching(allocator.space.layout)
            model.runner.require_blockwise()
            quantizer = Quantizer(model, allocator.space.target, rounding_named(allocator.rounding), sensitivity)
            weights = quantizer.weights(allocator.space.assignment(solution.choice), allocator.space.layout)
            tell(f"Measuring on {len(text)} x {text.tokens.shape[1]} tokens of the confirmation text…", None)
            with float32_runner(model) as runner:
                return Interval.of(Reference(runner, text).compare(weights).kl.mean(1), text.factors).from_zero()

    def write(self, solution: Solution, out: PathLike, tell: Tell) -> Any:
        from workbench.writer.quantization import quantize

        tell("Rounding and writing the checkpoint…", None)
        with self.access.opened() as model:
            solution.sensitivity.require_model(model)
            base = self.access.gguf_base if solution.problem.space.target.codec.needs_origin else None
            return quantize(model, solution.recipe, out, sensitivity=solution.sensitivity, gguf_base=base)


def _require_text(sensitivity: Sensitivity) -> None:
    if sensitivity.statistics.data_free:
        raise WorkbenchError("A data-free analysis has no text to measure on. Analyze with text, or use `evaluate`.")
