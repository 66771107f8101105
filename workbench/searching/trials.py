"""The Optuna study at one budget: propose knobs, solve the knapsack, measure KL."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import optuna

from workbench.errors import warn
from workbench.schemes.scheme import Assignment
from workbench.searching.evaluator import TrialEvaluator
from workbench.searching.knobs import FOLLOW, Knobs
from workbench.searching.studies import ask, finished

# Told of each finished trial. Returning True ends the search with the trials that it has.
OnTrial = Callable[[optuna.Study, optuna.trial.FrozenTrial], bool | None]


class Winner(NamedTuple):
    choice: list[int]
    trial: int
    kl: float  # On the confirmation text, as is the next.
    knapsack_kl: float


def run_trials(
    study: optuna.Study,
    evaluator: TrialEvaluator,
    budget: int,
    trials: int,
    start: Assignment | None,
    on_trial: OnTrial | None,
) -> Winner:
    """Bring the study up to `trials` finished trials, and confirm the best."""
    allocator, runtime = evaluator.allocator, evaluator.runtime
    stored = next((trial.params for trial in finished(study)), ())
    knobs, plain = Knobs(allocator, budget, start, stored), allocator.solve(budget)
    planned: list[Callable[[], Mapping[str, Any]]] = [lambda: knobs.neutral]
    if start is not None:
        planned.append(lambda: knobs.neutral | {FOLLOW: 1.0})
    planned.append(lambda: knobs.from_ratios(evaluator.group_ratios(knobs, plain)))

    with runtime.progress("Searching", trials, "trial") as bar:
        bar.update(min(trials, len(finished(study))))
        try:
            while len(finished(study)) < trials:
                stop = False
                if trial := ask(study, knobs.distributions, planned, trials, runtime.ranks):
                    frozen = _measure(study, trial, evaluator, allocator.solve(budget, knobs.costs(trial.params)))
                    stop = bool(on_trial and on_trial(study, frozen))
                if not runtime.ranks.all(not stop):
                    break
                bar.set_postfix_str(f"best KL {study.best_value:.4f}", refresh=False)
                bar.update(len(finished(study)) - bar.n)
        except KeyboardInterrupt:
            if not finished(study):
                raise
            warn(f"Interrupted: the best of {len(finished(study))} finished trials is kept.")

    best, knapsack_kl = study.best_trial, evaluator.kl(plain, "confirmation")
    choice = allocator.solve(budget, knobs.costs(best.params))
    if (kl := evaluator.kl(choice, "confirmation")) < knapsack_kl:
        return Winner(choice, best.number, kl, knapsack_kl)
    return Winner(plain, finished(study)[0].number, knapsack_kl, knapsack_kl)


def _measure(
    study: optuna.Study, trial: optuna.Trial, evaluator: TrialEvaluator, choice: list[int]
) -> optuna.trial.FrozenTrial:
    allocator, measured = evaluator.allocator, []
    trial.set_user_attr("bytes", allocator.space.size(choice).bytes)
    trial.set_user_attr("predicted_kl", allocator.predict(choice))
    try:
        for window, kl in enumerate(evaluator.windows(allocator.space.assignment(choice))):
            measured.append(kl)
            trial.report(kl, window)
            if window % 2 and window + 1 < len(allocator.sensitivity.text["validation"]) and trial.should_prune():
                return study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    except BaseException:
        study.tell(trial, state=optuna.trial.TrialState.FAIL)
        raise
    return study.tell(trial, float(np.mean(measured)))
