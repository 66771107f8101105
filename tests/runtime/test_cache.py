"""What the cache holds is safe from other runs, checked when it is read, and keyed by all that made it."""

import gc
import subprocess
import sys

import pytest

import workbench as wb
from tests.support import tiny
from tests.support.interrupting import files_of, interrupt
from workbench.model import sampling
from workbench.runtime.cache import Cache
from workbench.searching.trials import Trials
from workbench.sensitivity import gradients, probe

W4 = {"bits": 4, "group_size": 32, "extra_config": {}}
DAMAGE = {
    "zeroed": lambda data: data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :],
    "short": lambda data: data[:100],
    "empty": lambda data: b"",
}
pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_another_analysis_does_not_evict_what_a_search_is_using(llama, cache, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0")
    found, measure, held = wb.analyze(llama, tiny.TEXT, samples=8, seq_len=32), Trials._measure, []

    def beside_another(*given):
        before = set(cache.glob("bulk/*/*/*.bank"))
        wb.analyze(llama, tiny.OTHER_TEXT, samples=2, seq_len=8 + len(held))
        held.append(bool(before) and before == set(cache.glob("bulk/*/*/*.bank")))
        return measure(*given)

    monkeypatch.setattr(Trials, "_measure", beside_another)
    wb.search(found, "5.5bpw", trials=2)
    assert held == [True, True]
    gc.collect()
    wb.analyze(llama, tiny.OTHER_TEXT, samples=2, seq_len=16)
    assert not list(cache.glob("bulk/*/*/*.bank"))


def test_a_lease_holds_across_processes_and_ends_with_a_killed_one(cache):
    code = (
        "from workbench.runtime.cache import Cache; c = Cache.from_environment(); print(c.evictable_folder('a', 'b'))"
    )
    with subprocess.Popen([sys.executable, "-uc", f"{code}; input()"], stdin=-1, stdout=-1, text=True) as other:
        (folder := cache / other.stdout.readline().strip()).joinpath("large").write_bytes(bytes(100))
        Cache(cache, 0).make_room(1)
        assert folder.exists()
        other.kill()
    Cache(cache, 0).make_room(1)
    assert not folder.exists()


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_layers_and_gradients_are_made_again(llama, tmp_path, cache, damage):
    found = wb.analyze(llama, tiny.TEXT, samples=8, seq_len=32)
    expected = files_of(wb.quantize(llama, W4, tmp_path / "out", rounding="gptq", sensitivity=found).path)
    for file in (*cache.glob("bulk/*/*/*.bank"), *cache.glob("bulk/*/gradients/1-3")):
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert files_of(wb.quantize(llama, W4, tmp_path / "again", rounding="gptq", sensitivity=found).path) == expected


def test_lost_gradients_are_found_again_in_the_batches_of_the_analysis(llama, tmp_path, monkeypatch):
    """On some processors other batches give other last bits, and a replay with an empty cache then other bytes."""
    batches, begin = [], probe.Recorder.begin_part
    monkeypatch.setattr(
        probe.Recorder, "begin_part", lambda own, part, *rest: batches.append(part.sequences) or begin(own, part, *rest)
    )
    found = wb.analyze(llama, tiny.TEXT, samples=12, own_samples=4, seq_len=32)
    wb.quantize(llama, W4, tmp_path / "out", rounding="gptq", sensitivity=found)
    first, batches[:] = set(batches), []
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "empty"))
    wb.quantize(llama, W4, tmp_path / "again", rounding="gptq", sensitivity=found)
    assert set(batches) == first and max(map(len, first)) > 1


def test_a_file_under_anothers_name_is_not_taken_for_it(llama, tmp_path, cache):
    found = wb.analyze(llama, tiny.TEXT, samples=8, seq_len=32)
    expected = files_of(wb.quantize(llama, W4, tmp_path / "out", rounding="gptq", sensitivity=found).path)
    first, *others = cache.glob("bulk/*/*/*.bank")
    for file in others:
        file.write_bytes(first.read_bytes())
    assert files_of(wb.quantize(llama, W4, tmp_path / "again", rounding="gptq", sensitivity=found).path) == expected


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_savepoints_are_passed_over(llama, cache, monkeypatch, damage):
    expected = wb.analyze(llama, samples=8, seq_len=16, cache=False).to_frame()
    monkeypatch.setattr(gradients, "INTERVAL_SECONDS", 0)
    interrupt(monkeypatch, probe, "fisher_direction", 3)
    with pytest.raises(KeyboardInterrupt):
        wb.analyze(llama, samples=8, seq_len=16, cache=False)
    files = list(cache.glob("unfinished/*"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert wb.analyze(llama, samples=8, seq_len=16, cache=False).to_frame().equals(expected)


def test_a_damaged_note_of_a_hash_is_not_believed(cache):
    own = Cache(cache, 0)
    assert [own.remembered_hash("file", 10**9, lambda x=x: x) for x in ("right", "not asked")] == ["right", "right"]
    (cache / "hashes" / "file").write_bytes(bytes(13))
    assert own.remembered_hash("file", 10**9, lambda: "again") == "again"


def test_text_that_comes_out_otherwise_gets_its_own_gradients_and_layers(llama, tmp_path, monkeypatch):
    def written(analysis, name):
        return files_of(wb.quantize(llama, W4, tmp_path / name, rounding="gptq", sensitivity=analysis).path)

    first, complete = wb.analyze(llama, samples=8, seq_len=32), sampling.complete
    written(first, "first")
    monkeypatch.setattr(sampling, "complete", lambda *given: complete(*given).flip(1))  # As on another device.
    second = wb.analyze(llama, samples=8, seq_len=32, cache=False)
    assert second.key == first.key
    beside_the_first = written(second, "second")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "empty"))
    assert beside_the_first == written(second, "alone")
