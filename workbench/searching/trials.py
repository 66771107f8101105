"""The Optuna study at one budget: propose multipliers, solve the knapsack, measure the objective."""

from collections.abc import Callable, Sequence

import optuna
from optuna.trial import FrozenTrial, TrialState

from workbench.errors import warn
from workbench.recipe.provenance import Provenance, recorded_kl
from workbench.schemes.scheme import Assignment
from workbench.searching.evaluator import TrialEvaluator
from workbench.searching.multipliers import FOLLOW, ROUTERS, STEEPNESS, CostMultipliers, Setting, width_name
from workbench.searching.objectives import BY_DOMAIN, MEAN, WORST_DOMAIN, ObjectiveError
from workbench.searching.options import StudySettings
from workbench.searching.studies import (
    FAILURE,
    MOST_FAILURES,
    MOST_TRIALS,
    ask,
    best_trial,
    finished,
    stored_multipliers,
    usual_sampler,
    why_stop,
)

_STOPPED = "stopped"  # A study's attribute: the number of trials that was asked for, and why fewer were run.
_AS_PREDICTED = 0.3
_FEW_BITS = 3.5  # Per weight. Below it, errors stop adding.


class Trials:
    def __init__(
        self,
        study: optuna.Study,
        evaluator: TrialEvaluator,
        budget: int,
        settings: StudySettings,
        start: Assignment | None,
        max_kl: float | None = None,
    ) -> None:
        self._max_kl, self._failure = max_kl, ""
        self._study, self._evaluator, self._budget, self._settings = study, evaluator, budget, settings
        self._allocator, self._objective = evaluator.allocator, settings.objective
        self._multipliers = CostMultipliers(
            self._allocator, budget, start, stored_multipliers(study), self._objective is not MEAN
        )
        self._plain = self._allocator.solve(budget)
        self._planned = self._plan(start is not None)
        self._earlier, self._first_number = len(finished(study)), len(study.get_trials(deepcopy=False))

    def run(self) -> tuple[list[int], Provenance]:
        """Bring the study up to its number of trials. Returns the winner's choice, and what was measured of it."""
        study, runtime, most = self._study, self._evaluator.runtime, self._settings.trials or MOST_TRIALS
        asked, reason = study.user_attrs.get(_STOPPED, (0, None))
        reason = reason if self._settings.trials is None and most <= asked else None
        with runtime.progress("Searching", most, "trial") as bar:
            bar.update(min(most, self._earlier))
            try:
                while not reason and (done := len(finished(study)) + len(self._failed)) < most:
                    bar.update(done - bar.n)
                    if not runtime.ranks.all(self._step(most)):
                        break
                    if best := best_trial(study):
                        bar.set_postfix_str(f"best {best.values[0]:.4g}", refresh=False)
                    reason = self._why_stop(most)
                    runtime.ranks.wait()  # So that all judge the same trials.
            except KeyboardInterrupt:
                if not finished(study):
                    raise
                warn(f"Interrupted: the best of {len(finished(study))} finished trials is kept.")
            if reason and best_trial(study) and runtime.ranks.first:
                study.set_user_attr(_STOPPED, [most, reason])
            choice, facts = self._confirmed()
        return choice, facts.updated(Provenance(trials=len(finished(study)), stopped=reason))

    @property
    def _failed(self) -> list[FrozenTrial]:
        """The failed trials of this call alone: an earlier one's cause may have been mended."""
        failed = self._study.get_trials(deepcopy=False, states=[TrialState.FAIL])
        return [trial for trial in failed if trial.number >= self._first_number and FAILURE in trial.user_attrs]

    def _plan(self, has_start: bool) -> list[Callable[[], Setting]]:
        """The settings that come before the sampler's. Each builds on the best so far."""
        # None of them holds `self`: a cycle would keep the model alive.
        multipliers, study, evaluator, plain = self._multipliers, self._study, self._evaluator, self._plain

        def best() -> Setting:
            return dict(found.params) if (found := best_trial(study)) else multipliers.neutral

        def towards_worst(power: float) -> Setting:
            measured = (trial.user_attrs[BY_DOMAIN] for trial in finished(study) if BY_DOMAIN in trial.user_attrs)
            return multipliers.towards_worst(multipliers.neutral, next(measured, {}), power)

        def measured(among_others: bool) -> Setting:
            return multipliers.from_ratios(best(), evaluator.group_ratios(multipliers, plain, among_others))

        planned: list[Callable[[], Setting]] = [lambda: multipliers.neutral]
        if has_start:
            planned.append(lambda: multipliers.changed(multipliers.neutral, {FOLLOW: 1.0}))
        if self._objective is WORST_DOMAIN:
            planned += [lambda: towards_worst(4), lambda: towards_worst(16)]
        planned.append(lambda: measured(False))
        few_bits, routed = self._allocator.space.size(self._plain).bpw < _FEW_BITS, multipliers.has(ROUTERS)
        if few_bits or routed:
            planned.append(lambda: measured(True))
        if few_bits:
            planned.append(lambda: multipliers.changed(best(), {width_name(2): 1.5}))
            planned.append(lambda: multipliers.changed(best(), {STEEPNESS: 1.2}))
        if routed:
            planned.append(lambda: multipliers.changed(best(), {ROUTERS: 2.0}))
        return planned

    def _step(self, most: int) -> bool:
        """Run this rank's next trial. False if the caller wants no more."""
        study, on_trial, ranks = self._study, self._settings.on_trial, self._evaluator.runtime.ranks
        if self._settings.sampler is None:
            study.sampler = usual_sampler(study, self._settings.seed, ranks)
        if (trial := ask(study, self._multipliers.distributions, self._planned, most, ranks, self._failed)) is None:
            return True
        frozen = self._measure(trial)
        return frozen.state == TrialState.FAIL or not (on_trial and on_trial(study, frozen))

    def _measure(self, trial: optuna.Trial) -> FrozenTrial:
        study, allocator, choice = self._study, self._allocator, self._choice(trial.params)
        trial.set_user_attr("bytes", allocator.space.size(choice).bytes)
        trial.set_user_attr(allocator.metric.column, allocator.predict(choice))
        try:
            value = self._objective.measure(self._evaluator, allocator.space.assignment(choice), "validation", trial)
        except ObjectiveError as error:
            self._failure = error.summary
            trial.set_user_attr(FAILURE, str(error))
            warn(f"Trial {trial.number} failed: {error}.")
            return study.tell(trial, state=TrialState.FAIL)
        except BaseException:
            study.tell(trial, state=TrialState.FAIL)
            raise
        return study.tell(trial, state=TrialState.PRUNED) if value is None else study.tell(trial, value)

    def _choice(self, setting: Setting) -> list[int]:
        return self._allocator.solve(self._budget, self._multipliers.costs(setting))

    def _why_stop(self, most: int) -> str | None:
        trials, failed = finished(self._study), self._failed
        if not trials and len(failed) >= min(most, MOST_FAILURES):
            return f"every one failed ({self._failure}), so this is the plain knapsack"
        if self._settings.trials is not None or len(trials) + len(failed) >= most:
            return None
        if self._adds_up(trials):
            return f"the first was measured within {_AS_PREDICTED:.0%} of its predicted KL, so no gain is in sight"
        return why_stop(trials, len(self._planned), patient=not self._objective.reads_text)

    def _adds_up(self, trials: Sequence[FrozenTrial]) -> bool:
        """Return whether the layers' costs add up to the first trial's KL, in which case the knapsack is exact."""
        if len(trials) != 1 or not (self._settings.open_ended and self._allocator.metric.is_probe):
            return False
        if self._multipliers.has(FOLLOW) or self._allocator.space.size(self._plain).bpw < _FEW_BITS:
            return False
        predicted = self._allocator.predict(self._plain)
        return any(abs(predicted - measured) <= _AS_PREDICTED * measured for measured in trials[0].values or ())

    def _confirmed(self) -> tuple[list[int], Provenance]:
        """The best trial replaces the plain knapsack only if it also wins on fresh text."""
        evaluator, objective, trials = self._evaluator, self._objective, finished(self._study)
        ranked = sorted((t for t in trials if t.state == TrialState.COMPLETE), key=lambda trial: trial.values[0])
        best = next(filter(self._keeps_cap, ranked), None)
        first = next((trial for trial in trials if trial.params == self._multipliers.neutral), None)
        choice = self._choice(best.params) if best else self._plain
        values = [self._value(best, choice), self._value(first, self._plain)]
        if values[0] is not None and values[1] is not None and values[0] >= values[1]:
            choice, best, values[0] = self._plain, first or trials[0], values[1]
        facts = Provenance(
            winning_trial=best.number if best else None,
            measured_kl=recorded_kl(evaluator.kl(choice, "confirmation")),
            knapsack_kl=recorded_kl(evaluator.kl(self._plain, "confirmation")),
        )
        if objective is MEAN:
            return choice, facts
        ours, plain = (None if value is None else recorded_kl(value) for value in values)
        return choice, facts.updated(Provenance(objective=objective.name, objective_value=ours, knapsack_value=plain))

    def _keeps_cap(self, trial: FrozenTrial) -> bool:
        """Another objective can gain at the cost of mean KL."""
        if self._max_kl is None:
            return True
        choice = self._choice(trial.params)
        return all(self._evaluator.kl(choice, split) <= self._max_kl for split in ("validation", "confirmation"))

    def _value(self, trial: FrozenTrial | None, choice: list[int]) -> float | None:
        """Return the objective's value for the recipe. One that an earlier call stored is measured again."""
        if not self._objective.reads_text:
            if not (trial and trial.values):
                return None
            if trial.number >= self._first_number:
                return float(trial.values[0])
        try:
            return self._objective.measure(self._evaluator, self._allocator.space.assignment(choice), "confirmation")
        except ObjectiveError as error:
            warn(f"Trial {trial and trial.number} failed when it was measured again: {error}.")
            return None
