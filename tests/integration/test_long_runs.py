"""Long runs survive kills, full disks, other runs and other systems, and fail early if they must."""

import errno
import json
import os
import resource
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import filelock
import optuna
import pytest
import torch
from optuna.trial import TrialState
from safetensors.torch import save_file

import workbench as wb
from tests import ROOT
from tests.support import tiny
from tests.support.interrupting import W4, files_of, interrupt, two_ranks
from workbench import pipeline
from workbench.errors import TransientError, explaining_full_disk
from workbench.evaluation.tasks import Tasks
from workbench.runtime.distributed import ALONE, STOPPED, Ranks
from workbench.searching import studies
from workbench.searching import studies as owners
from workbench.searching.trials import Trials
from workbench.util.files import list_folder, locked
from workbench.writer import conversion, plan
from workbench.writer import folder as manifest
from workbench.writer.folder import partial_bytes, require_free

JOB = {"text": tiny.TEXT, "samples": 4, "seq_len": 16, "rounding": "rtn", "trials": 0}
KNOB = {"x": optuna.distributions.FloatDistribution(0, 1)}
STORAGES = ["study.db", "study.log"]


@pytest.fixture(autouse=True)
def no_images(monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"image")


def study_in(path):
    with studies.quiet_optuna():
        return studies.open_study(studies.open_storage(path), {"model": "tiny"}, ["KL"], 0, ALONE)


def asked(study):
    return studies.ask(study, KNOB, [], 9, ALONE)


def states(study):
    return [trial.state for trial in study.trials]


def flip_byte(path, place=-1):
    """An edit that keeps the size and the time of modification."""
    state, data = path.stat(), bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))


def disk_with(monkeypatch, folder, free):
    real = shutil.disk_usage

    def usage(path):
        return real(path)._replace(free=free) if Path(path).is_relative_to(folder) else real(path)

    monkeypatch.setattr(shutil, "disk_usage", usage)


@contextmanager
def files_of_at_most(size):
    """Writes fail in the system, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("file", STORAGES)
@pytest.mark.parametrize("call", [1, 2, 3])
def test_a_study_whose_creation_was_cut_off_is_completed(tmp_path, monkeypatch, file, call):
    interrupt(monkeypatch, optuna.Study, "set_user_attr", call)
    with pytest.raises(KeyboardInterrupt):
        study_in(tmp_path / file)
    assert study_in(tmp_path / file).user_attrs == study_in(None).user_attrs


@pytest.mark.parametrize("kept", [1, 30, -1])
def test_a_journal_loses_only_its_torn_last_record(tmp_path, kept):
    study = study_in(journal := tmp_path / "study.log")
    study.tell(asked(study), 0.5)
    whole = journal.read_bytes()
    journal.write_bytes(whole + whole.splitlines(keepends=True)[-1][:kept])
    assert [trial.value for trial in study_in(journal).trials] == [0.5]
    assert all(map(json.loads, journal.read_bytes().splitlines()))


@pytest.mark.parametrize("content", ["My notes", "My notes\n{", "\n"])
def test_a_file_that_is_no_journal_is_not_cut(tmp_path, content):
    (tmp_path / "a.log").write_text(content)
    with pytest.raises(wb.WorkbenchError, match="study storage"):
        studies.open_storage(tmp_path / "a.log")
    assert (tmp_path / "a.log").read_text() == content


def test_a_kill_at_any_step_of_the_card_blocks_no_rerun(llama, tmp_path, monkeypatch):
    card = "---\nlicense: mit\n---\n# The source\n"
    (shutil.copytree(llama, model := tmp_path / "model") / "README.md").write_text(card)
    killed, out = [], tmp_path / "run"

    def copying_first(move):
        def moved(path, target):
            if out / "checkpoint" in Path(target).parents and (out / "report.json").exists():
                killed.append(shutil.copytree(out, tmp_path / f"killed-{len(killed)}"))
            return move(path, target)

        return moved

    with monkeypatch.context() as patch:
        for name in ("replace", "rename"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        wb.run(model, "6bpw", out=out, **JOB)
    assert len(killed) >= 5
    for folder in killed:
        wb.run(model, "6bpw", out=folder, **JOB)
        assert list_folder(folder / "checkpoint") == list_folder(out / "checkpoint")
        assert (folder / "checkpoint" / "README.source.md").read_text() == card
        require_free(folder / "checkpoint", [])


def test_a_resumed_run_asks_only_for_the_disk_that_it_lacks(llama, tmp_path, monkeypatch):
    job = JOB | {"rounding": "gptq", "trials": 2}
    interrupt(monkeypatch, conversion, "_convert", 25)
    with pytest.raises(KeyboardInterrupt):
        wb.run(llama, 180_000, out=tmp_path, **job)
    held = partial_bytes(tmp_path / "checkpoint")
    assert held > 20_000
    disk_with(monkeypatch, tmp_path, 180_000 - held)
    assert wb.run(llama, 180_000, out=tmp_path, **job).checkpoint == tmp_path / "checkpoint"

    written = (tmp_path / "checkpoint" / "model.safetensors").stat()
    disk_with(monkeypatch, tmp_path, 20_000)  # As after a kill in the evaluation.
    wb.run(llama, 180_000, out=tmp_path, **job)
    assert (tmp_path / "checkpoint" / "model.safetensors").stat().st_mtime_ns == written.st_mtime_ns
    with pytest.raises(wb.WorkbenchError, match="20,000 free"):
        wb.run(llama, 190_000, out=tmp_path, **job)


def test_a_run_keeps_no_checkpoint_that_it_would_write_otherwise(llama, tmp_path):
    model, out = shutil.copytree(llama, tmp_path / "model"), tmp_path / "run"
    checkpoint = wb.run(model, "6bpw", out=out, **JOB).checkpoint
    (model / "LICENSE").write_text("New")
    wb.run(model, "6bpw", out=out, **JOB)
    (checkpoint / "LICENSE").unlink()
    wb.run(model, "6bpw", out=out, **JOB)
    assert (checkpoint / "LICENSE").read_text() == "New"


@pytest.mark.parametrize("has_change_time", [True, False])
def test_a_resume_does_not_mix_models_of_one_size_and_time(llama, tmp_path, monkeypatch, has_change_time):
    class WindowsState:
        def __init__(self, state):
            self._state, self.st_ctime_ns = state, 0

        def __getattr__(self, name):
            return getattr(self._state, name)

    model, other = shutil.copytree(llama, tmp_path / "model"), tiny.build("llama", tmp_path / "other", seed=1)
    os.utime(weights := model / "model.safetensors", (1, 1))
    if not has_change_time:
        monkeypatch.setattr(Path, "stat", lambda path, **options: WindowsState(os.stat(path, **options)))  # noqa: PTH116
    interrupt(monkeypatch, conversion, "_convert", 15)
    with pytest.raises(KeyboardInterrupt):
        wb.quantize(model, W4, tmp_path / "out")
    if has_change_time:
        flip_byte(weights, -2)
    else:
        weights.write_bytes((other / weights.name).read_bytes())
        os.utime(weights, (1, 1))
    written = wb.quantize(model, W4, tmp_path / "out")
    assert written.resumed_bytes == 0
    assert files_of(written.path) == files_of(wb.quantize(model, W4, tmp_path / "fresh").path)


@pytest.mark.parametrize("stage", ["analyze_as", "evaluate", "model_card"])
def test_nothing_else_writes_into_the_folder_of_a_run(llama, tmp_path, monkeypatch, stage):
    function = getattr(pipeline, stage)

    def with_rivals(*arguments, **options):
        with pytest.raises(wb.WorkbenchError, match="Another run"):
            wb.run(llama, "8bpw", out=tmp_path, **JOB)
        with pytest.raises(wb.WorkbenchError, match="Another run"):
            wb.quantize(llama, "w8a16", tmp_path / "checkpoint")
        return function(*arguments, **options)

    monkeypatch.setattr(pipeline, stage, with_rivals)
    assert tiny.written_bytes(wb.run(llama, 180_000, out=tmp_path, **JOB).checkpoint) <= 180_000
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("hashed_bytes", [0, manifest.HASHED_BYTES])
def test_a_checkpoint_that_was_edited_in_place_is_kept(llama, tmp_path, monkeypatch, hashed_bytes):
    monkeypatch.setattr(manifest, "HASHED_BYTES", hashed_bytes)
    wb.quantize(llama, W4, tmp_path / "out")
    out = wb.quantize(llama, W4 | {"bits": 8}, tmp_path / "out").path
    flip_byte(out / "model.safetensors")
    edited = files_of(out)
    with pytest.raises(wb.WorkbenchError, match="safetensors may have been edited"):
        wb.quantize(llama, W4, out)
    assert files_of(out) == edited


def test_a_copy_with_litter_or_a_manifest_of_sizes_alone_is_replaced(llama, tmp_path):
    out = shutil.copytree(wb.quantize(llama, W4, tmp_path / "first").path, tmp_path / "out")
    (out / ".ipynb_checkpoints").mkdir()
    for file in (".DS_Store", "Thumbs.db", "._config.json", ".ipynb_checkpoints/config-checkpoint.json"):
        (out / file).write_text("litter")
    assert wb.quantize(llama, W4 | {"bits": 8}, out).size.bytes == tiny.written_bytes(out)
    stored = json.loads((out / manifest.MANIFEST).read_text())
    (out / manifest.MANIFEST).write_text(json.dumps({k: stored[k] for k in ("format", "format_version", "sizes")}))
    assert wb.quantize(llama, W4, out).size.bytes == tiny.written_bytes(out)


def test_too_little_text_to_evaluate_on_is_refused_before_the_analysis(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "analyze_as", None)
    with pytest.raises(wb.WorkbenchError, match="text"):
        wb.run(llama, "6bpw", out=tmp_path / "run", eval_text="A short note.", **JOB)
    assert not (tmp_path / "run").exists()


def test_text_to_evaluate_on_may_be_an_iterator(llama, tmp_path):
    listed = wb.run(llama, "6bpw", out=tmp_path, eval_text=[tiny.OTHER_TEXT], **JOB)
    once = wb.run(llama, "6bpw", out=tmp_path, eval_text=iter([tiny.OTHER_TEXT]), **JOB)
    assert once.results[0].kl == listed.results[0].kl


def test_a_task_that_cannot_be_run_is_refused_before_the_analysis(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "analyze_as", None)
    (tmp_path / "rows.jsonl").write_text('{"text": "a"}')
    task = {"task": "mine", "dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    task |= {"doc_to_target": "text", "output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    for rows, more, words in (("rows", {"unsafe_code": True}, "mine runs code"), ("absent", {}, "cannot load")):
        data = {"data_files": {"test": str(tmp_path / f"{rows}.jsonl")}, "cache_dir": str(tmp_path / "data")}
        (tmp_path / "task.yaml").write_text(json.dumps(task | more | {"dataset_kwargs": data}))
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.run(llama, "6bpw", out=tmp_path / "run", tasks=[str(tmp_path / "task.yaml")], **JOB)


def test_a_named_task_is_judged_without_loading_it(tmp_path, monkeypatch):
    from lm_eval.tasks import TaskManager

    (tmp_path / "coding.yaml").write_text('{"task": "coding", "tag": "tagged", "unsafe_code": true}')
    (tmp_path / "group.yaml").write_text('{"group": "grouped", "task": ["coding"]}')
    manager = TaskManager(include_path=tmp_path, include_defaults=False)
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda **_: manager)
    for name in ("coding", "tagged", "grouped"):
        with pytest.raises(wb.WorkbenchError, match="coding runs code"):
            Tasks([name], None, 0)
    with pytest.raises(wb.WorkbenchError, match="no task 'codign'"):
        Tasks(["codign"], None, 0)


def test_each_librarys_full_disk_is_recognised(tmp_path):
    with pytest.raises(TransientError, match="Make room"), explaining_full_disk(), files_of_at_most(100):
        save_file({"a": torch.zeros(9999, device="cpu")}, tmp_path / "a.safetensors")
    with pytest.raises(TransientError, match="Make room"), explaining_full_disk(), files_of_at_most(100):
        torch.zeros(9999, device="cpu").numpy().tofile(tmp_path / "a.bin")
    with closing(sqlite3.connect(tmp_path / "a.db")) as database:
        database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(TransientError, match="disk is full"), explaining_full_disk():
            database.execute("CREATE TABLE a (b)")
    with pytest.raises(FileNotFoundError), explaining_full_disk():
        (tmp_path / "No space left on device").read_text()


@pytest.mark.parametrize(
    ("command", "owner", "name"),
    [
        ("search s.npz --budget 6bpw --rounding rtn --trials 2 --storage study.db --out r.json", Trials, "_measure"),
        ("search s.npz --budget 6bpw --rounding rtn --trials 2 --storage study.log --out r.json", Trials, "_measure"),
        ("search s.npz --budget 6bpw --rounding rtn --trials 0 --out r.json", wb.Recipe, "save"),
        ("quantize model --recipe w8a16 --out q", plan.PartialCheckpoint, "write"),
    ],
)
@pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
def test_a_full_disk_gives_one_line_and_the_rerun_finishes(workbench, llama, sens, monkeypatch, command, owner, name):
    sens.save("s.npz")
    shutil.copytree(llama, "model")
    function, alone = getattr(owner, name), threading.Lock()

    def without_room(*arguments):
        with alone, files_of_at_most(100):
            return function(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, without_room)
        (line,) = workbench(command)[0].splitlines()
    assert line.startswith("error: There is no room to write")
    assert "run the same command again" in line
    assert workbench(command)[0] == 0


def test_workers_that_open_a_new_database_at_once_all_succeed(tmp_path):
    start = threading.Barrier(4)

    def opened(_):
        start.wait()
        return studies.open_storage(tmp_path / "study.db").get_all_studies()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(opened, range(4))) == [[]] * 4
    assert [path.name for path in tmp_path.iterdir()] == ["study.db"]


@pytest.mark.parametrize("file", STORAGES)
def test_only_trials_that_nobody_runs_are_failed(tmp_path, monkeypatch, file):
    monkeypatch.setattr(owners, "_CLAIM_SECONDS", 0)
    study = study_in(tmp_path / file)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: other.pid)
            owners.claim(optuna.Trial(study, study._storage.create_new_trial(study._study_id)))
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "elsewhere")
            asked(study)
        asked(study)  # Left by an interrupt in this very thread.
        study.ask()  # Left before it was claimed.
        assert states(study_in(tmp_path / file)) == [TrialState.RUNNING] * 2 + [TrialState.FAIL] * 2
        other.kill()
    assert states(study_in(tmp_path / file))[:2] == [TrialState.FAIL, TrialState.RUNNING]
    monkeypatch.setattr(owners, "_LONGEST_ELSEWHERE", timedelta(0))
    assert states(study_in(tmp_path / file)) == [TrialState.FAIL] * 4


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("can't allocate memory")])
def test_a_ranks_own_lack_of_memory_keeps_its_message(monkeypatch, error):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr(torch, "tensor", failing)
    for call in (Ranks(0, 2).wait, lambda: list(Ranks(0, 2).exchange(b"a"))):
        with pytest.raises(RuntimeError) as raised:
            call()
        assert raised.value is error


@pytest.mark.slow
def test_two_ranks_create_one_database(sens, tmp_path):
    options = ("--budget", "6bpw", "--rounding", "rtn", "--trials", 4, "--out", tmp_path / "recipe.json")
    url = f"sqlite:///{tmp_path / 'study.db'}"
    done = two_ranks("-m", "workbench", "search", sens.save(tmp_path / "s.npz"), "--storage", url, *options)
    assert done.returncode == 0, done.stderr
    trials = optuna.load_study(study_name=None, storage=url).trials
    assert [trial.user_attrs["rank"] for trial in trials if trial.state in studies.FINISHED] == [0, 1, 0, 1]


RANKS = """
import os, signal, sys, time, datetime, torch
from workbench.cli import torchrun
from workbench.runtime.settings import Runtime
torchrun.BEAT_SECONDS, torchrun.GRACE_SECONDS = 0.1, 3
torchrun.LONGEST_SILENCE = datetime.timedelta(seconds=10)
with torchrun.joined(Runtime.of("cpu")) as runtime:
    if not runtime.ranks.first:
        {}
    print(b"".join(runtime.ranks.exchange(b"%d" % runtime.ranks.rank)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "words"),
    [
        ("time.sleep(15)", "b'01'"),
        (
            "os.kill(os.getpid(), signal.SIGSTOP)",
            STOPPED,
        ),  # Silent with open connections, like a machine without power.
        ("raise torch.OutOfMemoryError('Tried to allocate')", "OutOfMemoryError: Tried to allocate"),
    ],
    ids=["busy", "silent", "out of memory"],
)
def test_a_busy_rank_is_waited_for_and_a_lost_one_is_not(tmp_path, fate, words):
    (tmp_path / "ranks.py").write_text(RANKS.format(fate))
    done = two_ranks(tmp_path / "ranks.py")
    assert words in done.stdout + done.stderr
    assert (done.returncode == 0) == ("sleep" in fate)


def test_a_lock_is_not_deleted_while_held_on_windows(tmp_path, monkeypatch):
    unlink, held = Path.unlink, []

    def as_on_windows(path, **options):
        try:
            with filelock.FileLock(path, timeout=0):
                unlink(path, **options)
        except filelock.Timeout:
            held.append(path)

    with locked(tmp_path / "out"):
        monkeypatch.setattr(Path, "unlink", as_on_windows)
        monkeypatch.setattr("workbench.util.files.sys", type("Windows", (), {"platform": "win32"}))
    assert (held, list(tmp_path.iterdir())) == ([], [])


def test_a_journal_needs_no_symlink(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "symlink", None)
    study = study_in(tmp_path / "study.log")
    assert study.tell(asked(study), 0.5).state == TrialState.COMPLETE


def test_a_checkpoint_that_is_open_on_windows_costs_no_work(llama, tmp_path, monkeypatch):
    out, replace = wb.quantize(llama, W4 | {"bits": 8}, tmp_path / "out").path, Path.replace
    before = files_of(out)

    def unless_open(path, target):
        if path == out.resolve():
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", unless_open)
        with pytest.raises(wb.WorkbenchError, match="Close any program"):
            wb.quantize(llama, W4, out)
    assert files_of(out) == before
    assert wb.quantize(llama, W4, out).resumed_bytes > 0


@pytest.mark.parametrize(
    ("new", "options", "used"),
    [
        (["python3.12"], [], "python3.12"),
        (["python3.12", "mine"], ["PYTHON=mine"], "mine"),
        ([], [], None),
        (["python3.12"], ["PYTHON=python3"], None),
    ],
)
def test_make_takes_a_python_that_is_new_enough(tmp_path, new, options, used):
    (programs := tmp_path / "programs").mkdir()
    for name in ("python3", *new):  # Each passes the test of its version or not, and fails at anything else.
        script = f'#!/bin/sh\n[ "$1" = -c ] && exit {int(name not in new)}\necho "{name} $*"\nexit 1\n'
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    for file in ("Makefile", "loaders.mk", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / file, tmp_path)
    for folder in (".venv", ".venv-mlx"):
        command = [shutil.which("make"), f"{folder}/installed", *options]
        done = subprocess.run(
            command, cwd=tmp_path, env={"PATH": programs}, capture_output=True, text=True, check=False
        )
        assert done.stdout == (f"{used} -m venv --clear {folder}\n" if used else "")
        assert ("3.11 or newer is needed" in done.stderr) == (used is None)
