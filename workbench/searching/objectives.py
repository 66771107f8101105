"""What trials minimise. The knapsack knows only mean KL; these can be anything that a run of the model tells."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import PluginError, WorkbenchError, first_line
from workbench.schemes.scheme import Assignment
from workbench.util.content import content_key, function_name
from workbench.util.names import brief

if TYPE_CHECKING:
    import optuna

    from workbench.searching.evaluator import TrialEvaluator


ObjectiveLike = str | Callable[[Any], float]
BY_DOMAIN = "kl_by_domain"  # A trial's attribute.


class ObjectiveError(Exception):
    """It costs one trial, and not the study."""

    def __init__(self, summary: str, detail: str = "") -> None:
        """`summary` may go into a recipe. `detail` is the function's own message, which can quote the user's data."""
        super().__init__(f"{summary}: {detail}" if detail else summary)
        self.summary = summary


class Objective(ABC):
    name: str
    label: str  # Of the study's values.
    reads_text = True  # If so, a winner can be confirmed on fresh text.
    reports_steps = False  # If so, a trial can be pruned.

    @property
    def identity(self) -> str:
        """Values of another identity cannot be compared with these, so they go to another study."""
        return self.label

    def require_domains(self, domains: Sequence[str], absent: Collection[str] = ()) -> None:  # noqa: B027
        """Refuse text on which it means nothing. The trials' text has no sequence of the `absent` domains."""

    @abstractmethod
    def measure(
        self, evaluator: TrialEvaluator, assignment: Assignment, split: str, trial: optuna.Trial | None = None
    ) -> float | None:
        """Return the objective's value, or None if `trial` was pruned."""


def _is_paired(trial: optuna.Trial) -> bool:
    from optuna.pruners import WilcoxonPruner

    return isinstance(trial.study.pruner, WilcoxonPruner)


def _should_prune(trial: optuna.Trial) -> bool:
    """The first trial always finishes, since all others are judged against it."""
    from workbench.searching.studies import best_trial

    return best_trial(trial.study) is not None and trial.should_prune()


class _Mean(Objective):
    name, label = "mean", "KL on validation text"
    reports_steps = True

    def measure(
        self, evaluator: TrialEvaluator, assignment: Assignment, split: str, trial: optuna.Trial | None = None
    ) -> float | None:
        measured, count = [], len(evaluator.text(split))
        for sequence, kl in enumerate(evaluator.sequences(assignment, split)):
            measured.append(kl)
            if trial:
                # The Wilcoxon test pairs single sequences. Other pruners expect the value so far.
                trial.report(kl if _is_paired(trial) else float(np.mean(measured)), sequence)
                if (sequence % 2 or not _is_paired(trial)) and sequence + 1 < count and _should_prune(trial):
                    return None
        return float(np.mean(measured))


class _WorstDomain(Objective):
    name, label = "worst-domain", "KL on the worst domain of the validation text"
    reports_steps = True

    def require_domains(self, domains: Sequence[str], absent: Collection[str] = ()) -> None:
        if len(set(domains)) < 2:
            raise WorkbenchError("worst-domain needs at least two domains. Repeat --text, with a file for each.")
        if absent:
            raise WorkbenchError(
                f"worst-domain judges every domain, and the trials' text has no sequence of {brief(sorted(absent))}. "
                "Analyze again with more of that text, or with more --samples."
            )

    def measure(
        self, evaluator: TrialEvaluator, assignment: Assignment, split: str, trial: optuna.Trial | None = None
    ) -> float | None:
        """The best trial's worst domains come first, and one that is worse than all of those settles it."""
        from workbench.searching.studies import best_trial

        best = best_trial(trial.study) if trial else None
        known = best.user_attrs.get(BY_DOMAIN, {}) if best else {}
        order = sorted(dict.fromkeys(evaluator.text(split).domains), key=lambda domain: -known.get(domain, 0))
        found: dict[str, float] = {}
        for domain, kl in zip(order, self._by_domain(evaluator, assignment, split, order), strict=True):
            found[domain] = kl
            if trial:
                trial.report(max(found.values()), len(found) - 1)
            if trial and best and len(found) < len(order):  # noqa: SIM102
                if kl > best.values[0] if _is_paired(trial) else _should_prune(trial):
                    return None
        if trial:
            trial.set_user_attr(BY_DOMAIN, found)
        return max(found.values())

    def _by_domain(
        self, evaluator: TrialEvaluator, assignment: Assignment, split: str, order: Sequence[str]
    ) -> Iterator[float]:
        domains = np.array(evaluator.text(split).domains)
        for domain in order:
            yield float(evaluator.token_kl(assignment, split, np.flatnonzero(domains == domain).tolist()).mean())


class _Tail(Objective):
    name, label = "p99", "99th percentile of KL by token on validation text"

    def measure(
        self, evaluator: TrialEvaluator, assignment: Assignment, split: str, trial: optuna.Trial | None = None
    ) -> float | None:
        text = evaluator.text(split)
        kl = evaluator.token_kl(assignment, split, range(len(text)))
        return float(np.quantile(kl if text.counted is None else kl[text.counted], 0.99))


class _Function(Objective):
    reads_text = False

    def __init__(self, function: Callable[[Any], float]) -> None:
        self._function = function
        self.name = self.label = f"{function_name(function)}(model)"

    @property
    def identity(self) -> str:
        """A function starts a new study unless it is known to have the same code and data."""
        return content_key(self._function)

    def measure(
        self, evaluator: TrialEvaluator, assignment: Assignment, split: str, trial: optuna.Trial | None = None
    ) -> float | None:
        import torch

        model = evaluator.quantized_model(assignment)
        with torch.no_grad():
            try:
                value = float(self._function(model))
            except PluginError:  # A streamed model rounds its layers as it runs.
                raise
            except Exception as error:  # It is the user's code.
                raise ObjectiveError(f"{self.name} raised {type(error).__name__}", first_line(error)) from error
        if not math.isfinite(value):
            raise ObjectiveError(f"{self.name} returned {value}")
        return value


MEAN, WORST_DOMAIN = _Mean(), _WorstDomain()
OBJECTIVES = {objective.name: objective for objective in (MEAN, WORST_DOMAIN, _Tail())}


def objective_from(given: ObjectiveLike) -> Objective:
    if callable(given):
        return _Function(given)
    if (found := OBJECTIVES.get(str(given).strip().lower().replace("_", "-"))) is None:
        raise WorkbenchError(
            f"Unknown objective {given!r}. Use one of {', '.join(OBJECTIVES)}, or in Python a function of the model."
        )
    return found
