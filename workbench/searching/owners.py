"""Which process runs a trial, so that a resumed study can fail those that a kill left running."""

import os
import socket
import threading
import time
from datetime import datetime, timedelta
from typing import Any

import optuna
import psutil
from optuna.trial import FrozenTrial, TrialState

from workbench.util.files import digest

_OWNER = "workbench:owner"  # A system attribute, since tables of trials show the user attributes.
_CLAIM_SECONDS = 2  # Ample for a live process to claim the trial that it has just asked for.
_CLOCK_SECONDS = 10  # A process's start time moves when the clock is set.
_LONGEST_ELSEWHERE = timedelta(days=2)  # Another machine's processes cannot be seen, so its trials go by their age.


def claim(trial: optuna.Trial) -> None:
    owner: list[Any] = [_machine(), os.getpid(), psutil.Process().create_time(), threading.get_native_id()]
    trial.storage.set_trial_system_attr(trial._trial_id, _OWNER, owner)


def fail_abandoned(study: optuna.Study) -> None:
    running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
    if any(_OWNER not in trial.system_attrs for trial in running):
        time.sleep(_CLAIM_SECONDS)
    numbers = {trial.number for trial in running}
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        if trial.number in numbers and not _is_live(trial):
            study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)


def _is_live(trial: FrozenTrial) -> bool:
    owner: Any = trial.system_attrs.get(_OWNER)
    match owner:
        case [str(machine), *_] if machine != _machine():
            return datetime.now() - (trial.datetime_start or datetime.min) < _LONGEST_ELSEWHERE
        case [_, int(pid), _, thread] if pid == os.getpid():  # As in a notebook, after an interrupt.
            return thread != threading.get_native_id() and thread in [t.native_id for t in threading.enumerate()]
        case [_, int(pid), float(started), _] if pid > 0:
            return _is_running(pid, started)
    return False


def _is_running(pid: int, started: float) -> bool:
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - started) < _CLOCK_SECONDS and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _machine() -> str:
    """Hashed, since studies are passed around."""
    return digest(socket.gethostname())
