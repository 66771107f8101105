"""Opening Optuna studies so that they can be stored and resumed."""

import json
import math
import os
import socket
import sqlite3
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime, timedelta
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna
import psutil
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from workbench.errors import WorkbenchError, explaining_full_disk, first_line
from workbench.recipe.provenance import METRIC, without
from workbench.runtime.distributed import Ranks
from workbench.schemes.roundings import rounding_named
from workbench.schemes.scheme import ALL, DEFAULT_GROUP_SIZES
from workbench.searching.space import Constraints
from workbench.sensitivity.table import Sensitivity
from workbench.targets import target_named
from workbench.util.content import content_key
from workbench.util.files import PathLike, as_path, digest, locked, require_format, require_writable

# Which process runs a trial, so that a resumed study can fail those that a kill left running.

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


FORMAT, FORMAT_VERSION = "workbench-study", 2  # Version 1 has other names for the parameters.
PLANNED = "planned"  # A trial's place among those that are not the sampler's.
FAILURE = "failure"  # Why a trial's objective gave no value.
FINISHED = (optuna.trial.TrialState.COMPLETE, optuna.trial.TrialState.PRUNED)

_ANALYSIS_KEYS = ("model", "architecture", "fingerprint", "analysis", "calibration")
_CONSTRAINT_KEYS = ("target", "bits", "group_sizes", "pins", "fuse", "tensor_parallel", "head", "act_bits")
_RECORD_OPENING = b'{"op_code":'  # Of each line of a journal.

Storage = PathLike | optuna.storages.BaseStorage | None


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Its log line for a trial lists every parameter, and its error for a full disk blames the data."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(), explaining_full_disk():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)


def open_storage(storage: Storage) -> optuna.storages.BaseStorage:
    """A database URL, a SQLite file, or a journal file (`.log`, `.journal`)."""
    if storage is None or isinstance(storage, optuna.storages.BaseStorage):
        return optuna.storages.get_storage(storage)
    with _readable():
        opened = optuna.storages.RDBStorage(str(storage)) if "://" in str(storage) else _open_file(as_path(storage))
        for study in opened.get_all_studies():  # So that damage shows now, and not after the rounding.
            opened.get_all_trials(study._study_id, deepcopy=False)
    return opened


def _open_file(path: Path) -> optuna.storages.BaseStorage:
    require_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix not in (".log", ".journal"):
        # Not opened through the URL, in which `?` and `%` would have a meaning.
        connect = partial(sqlite3.connect, path.absolute(), check_same_thread=False)
        with locked(path):  # Optuna looks for each table and then creates it, which two processes cannot both do.
            return optuna.storages.RDBStorage(f"sqlite:///{quote(str(path))}", engine_kwargs={"creator": connect})
    lock = JournalFileOpenLock(str(path.absolute()))  # The default is a symlink, which Windows grants few users.
    if path.exists() and _torn_bytes(path):
        lock.acquire()  # Or the line may be one that is still being written.
        try:
            os.truncate(path, path.stat().st_size - _torn_bytes(path))
        finally:
            lock.release()
    return JournalStorage(JournalFileBackend(str(path.absolute()), lock))


def _torn_bytes(journal: Path) -> int:
    """Return the bytes of a last record that a kill or a full disk cut short.

    Optuna would append to it, as to any file of one line.
    """
    whole, line_end, torn = journal.read_bytes().rpartition(b"\n")
    ends_well = not line_end or "op_code" in json.loads(whole.rpartition(b"\n")[2])
    if not (ends_well and _RECORD_OPENING.startswith(torn[: len(_RECORD_OPENING)])):
        raise ValueError(f"{journal} does not end as a journal does")
    return len(torn)


@contextmanager
def _readable() -> Iterator[None]:
    try:
        with explaining_full_disk("the study"):
            yield
    except WorkbenchError:
        raise
    except Exception as error:  # Optuna replays a journal unchecked, and each database driver has its own errors.
        raise WorkbenchError(
            f"Cannot open the study storage ({first_line(error)}). Give a new file, or a sound study."
        ) from error


def problem_of(sensitivity: Sensitivity, constraints: Constraints, rounding: str) -> dict[str, Any]:
    """What a study is named after. A change to any value here would leave every stored study behind.

    So version 1's keys are spelled out, and a later constraint counts only when it is not at its default.
    """
    facts, given, usual = sensitivity.facts.to_json(), asdict(constraints), asdict(Constraints())
    given["head"], usual["head"] = bool(constraints.head), False
    if constraints.bits != ALL:
        usual["group_sizes"] = DEFAULT_GROUP_SIZES
        given["group_sizes"] = given["group_sizes"] or DEFAULT_GROUP_SIZES
    facts["calibration"] = without(facts["calibration"], "public", "fixed_test")
    later = {key: value for key, value in given.items() if value != usual[key]}
    first = {key: facts[key] for key in _ANALYSIS_KEYS} | {key: given[key] for key in _CONSTRAINT_KEYS}
    later |= {key: facts[key] for key in METRIC if key in facts}
    rules = target_named(constraints.target).rules
    later |= {} if type(rules).__module__.startswith("workbench.") else {"rules": content_key(rules)}
    later |= {"types": list(rules.types)} if rules.types else {}  # Trials among other types stand for other recipes.
    own = rounding_named(rounding).per_layer
    return first | later | {"rounding": own.name if own.built_in else own.identity}


def open_study(
    storage: optuna.storages.BaseStorage,
    problem: Mapping[str, Any],
    objectives: Sequence[str],
    seed: int,
    ranks: Ranks,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
) -> optuna.Study:
    """The study is named after the whole problem, so only the same problem resumes it."""
    if sampler is not None:  # Or another sampler's trials would leave it none to propose.
        problem = {**problem, "sampler": content_key(sampler)}
    if pruner is not None:  # What trials report depends on it.
        problem = {**problem, "pruner": content_key(pruner)}
    # The first rank names it, since a function that has no lasting key gets another on each.
    name, *_ = ranks.exchange(f"{problem['model']} {digest(problem, objectives, seed)[:12]}".encode())
    with ranks.in_turn(), _readable():
        study = optuna.create_study(
            storage=storage,
            study_name=name.decode(),
            directions=["minimize"] * len(objectives),
            # Compares a trial with the best one sequence by sequence, which cancels the differences between sequences.
            # The first check comes after two sequences, where the least p is 1/4.
            pruner=pruner or optuna.pruners.WilcoxonPruner(p_threshold=0.26),
            load_if_exists=True,
        )
        if not ranks.first and not study.user_attrs:
            raise WorkbenchError("The ranks do not see one study. Put --storage on a file system that all share.")
        # A kill can come between any two of these writes. Once trials have run, a missing one is damage.
        if ranks.first and not (study.user_attrs and study.get_trials(deepcopy=False)):
            study.set_metric_names(list(objectives))
            for key, value in {"format": FORMAT, "format_version": FORMAT_VERSION, "problem": problem}.items():
                if key not in study.user_attrs:
                    study.set_user_attr(key, value)
        require_format(study.user_attrs, FORMAT, FORMAT_VERSION, "The stored study")
        fail_abandoned(study)
    if not _are_whole(finished(study), len(objectives)):
        raise WorkbenchError("Trials in the stored study are damaged. Delete it, or give another --storage.")
    study.sampler = sampler or usual_sampler(study, seed, ranks)
    return study


def usual_sampler(study: optuna.Study, seed: int, ranks: Ranks) -> optuna.samplers.BaseSampler:
    """Return the sampler for the next trial. Its seed follows the trials, so a resumed study goes on as a whole one."""
    own_seed = (seed + len(study.get_trials(deepcopy=False))) * ranks.size + ranks.rank
    return optuna.samplers.TPESampler(n_startup_trials=2, seed=own_seed % 2**32)


def finished_trial(study: optuna.Study | None, trial: FrozenTrial | int) -> FrozenTrial:
    """Return a trial of this study, which may be given by its number."""
    if study is None:
        raise WorkbenchError("This search ran no trials. Search again with trials=1 or more.")
    number, trials = getattr(trial, "number", trial), {own.number: own for own in study.trials if own.params}
    if not isinstance(number, Integral) or int(number) not in trials:
        raise WorkbenchError(f"The study has no trial {number!r}. Give one of `study.trials`, or its number.")
    if isinstance(trial, FrozenTrial) and trial.params != trials[trial.number].params:
        raise WorkbenchError(f"Trial {number} is of another study. Give one of this result's `study.trials`.")
    return trials[int(number)]


def _are_whole(trials: Sequence[optuna.trial.FrozenTrial], objectives: int) -> bool:
    results = [trial.values or () for trial in trials if trial.state == optuna.trial.TrialState.COMPLETE]
    figures = [trial.user_attrs.get(PLANNED, 0) for trial in trials] + [v for values in results for v in values]
    return (
        all(trial.params.keys() == trials[0].params.keys() for trial in trials)
        and all(len(values) == objectives for values in results)
        and all(isinstance(figure, int | float) and math.isfinite(figure) for figure in figures)
    )


def finished(study: optuna.Study) -> list[optuna.trial.FrozenTrial]:
    return study.get_trials(deepcopy=False, states=FINISHED)


def best_trial(study: optuna.Study) -> optuna.trial.FrozenTrial | None:
    """The earliest of the best, if any is complete."""
    complete = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
    return min(complete, key=lambda trial: trial.values[0], default=None)


def stored_multipliers(study: optuna.Study) -> dict[str, optuna.distributions.BaseDistribution] | None:
    return next((trial.distributions for trial in finished(study)), None)


def ask(
    study: optuna.Study,
    distributions: Mapping[str, optuna.distributions.BaseDistribution],
    planned: Sequence[Callable[[], Mapping[str, Any]]],
    trials: int,
    ranks: Ranks,
    failed: Sequence[optuna.trial.FrozenTrial] = (),
) -> optuna.Trial | None:
    """This rank's next trial, if any is left for it. The `planned` settings come first, then the sampler's.

    The `failed` trials count as done.
    """
    done = [*finished(study), *failed]
    measured = {trial.user_attrs.get(PLANNED) for trial in done}
    due = [number for number in range(len(planned)) if number not in measured][ranks.rank : ranks.rank + 1]
    wanted = len(done) + ranks.rank < trials
    settings = [dict(planned[number]()) for number in due if wanted]
    with ranks.in_turn():
        # A killed run can leave a trial in the queue, which `ask` would take for this one.
        while ranks.first and study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.WAITING]):
            study.tell(study.ask(), state=optuna.trial.TrialState.FAIL)
        for setting in settings:
            study.enqueue_trial(setting, user_attrs={PLANNED: due[0]})
        trial = study.ask(dict(distributions)) if wanted else None
        if trial:
            claim(trial)
    if trial and ranks.size > 1:
        trial.set_user_attr("rank", ranks.rank)
    return trial


# Told of each finished trial. Returning True ends the search with the trials that it has.
OnTrial = Callable[[optuna.Study, FrozenTrial], bool | None]


# When a study is not worth going on with. If the user gives a number of trials, only failures end it.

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
