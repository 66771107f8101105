"""When a study is not worth going on with. If the user gives a number of trials, only failures end it."""

from collections.abc import Sequence

from optuna.trial import FrozenTrial, TrialState

MOST_TRIALS = 24  # If the user gives no number.
MOST_FAILURES = 3  # While no trial has a value.
_STEP = 0.01  # A smaller improvement is within the noise of the validation text.
_HOPEFUL, _HOPELESS = 6, 2  # The sampler's trials without a step, after one and before any.


def why_stop(trials: Sequence[FrozenTrial], planned: int, patient: bool) -> str | None:
    """`trials` are the finished ones, of which `planned` were not the sampler's. `patient` if values move in jumps."""
    values = [(n, trial.values[0]) for n, trial in enumerate(trials) if trial.state == TrialState.COMPLETE]
    if not values:
        return None
    last, record = values[0]
    for number, value in values:
        if value < record - _STEP * abs(record):
            last, record = number, value
    gained = record < values[0][1]
    if len(trials) - max(last + 1, planned) < (_HOPEFUL if gained or patient else _HOPELESS):
        return None
    if not gained:
        return f"none was {_STEP:.0%} better than the first, so no gain is in sight"
    return f"the last {len(trials) - last - 1} did not improve on trial {trials[last].number} by {_STEP:.0%}"
