"""A place that cannot be written is done without, or named with its remedy before long work."""

import errno
import os
import subprocess
import sys
import tempfile

import pytest

import workbench as wb
from tests.support import tiny
from workbench.checkpoint.hub import HubRepository
from workbench.model.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

W4 = {"bits": 4, "group_size": 32, "extra_config": {}}
SMALL = {"samples": 4, "seq_len": 16}


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr(Runner, "prepare", lambda *_, **__: pytest.fail("The model was loaded."))


@pytest.mark.parametrize("fault", ["", "analyses", "bulk", "unfinished", errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_an_unwritable_cache_is_refused_before_long_work(llama, cache, tmp_path, monkeypatch, no_long_work, fault):
    if isinstance(fault, str):
        (cache / fault).parent.mkdir(exist_ok=True)
        (cache / fault).touch()
    else:  # Permissions do not stop root, as which containers run the tests.
        monkeypatch.setattr(tempfile, "TemporaryFile", failing_with(fault))
    for attempt in (
        lambda: wb.analyze(llama, **SMALL),
        lambda: wb.analyze(llama, data_free=True),
        lambda: wb.quantize(llama, W4, tmp_path / "out", rounding="gptq", **SMALL),
        lambda: wb.run(llama, "6bpw", out=tmp_path / "out", **SMALL),
    ):
        with pytest.raises(
            wb.WorkbenchError, match=r"cannot be written .* Set WORKBENCH_CACHE|no room.*WORKBENCH_CACHE"
        ):
            attempt()
        assert not (tmp_path / "out").exists()


def test_what_needs_no_cache_works_without_one(llama, sens, cache, tmp_path, monkeypatch):
    cache.touch()
    monkeypatch.setattr("workbench.runtime.cache._REMEMBERED_BYTES", 0)
    assert wb.search(sens, "6bpw", trials=0, rounding="rtn").size.bpw <= 6
    written = wb.quantize(llama, W4, tmp_path / "out", rounding="rtn")
    assert wb.check(written.path).ok
    assert wb.evaluate(llama, written, tiny.OTHER_TEXT, seq_len=16, baselines=False).to_json()["kl"] > 0


def test_a_read_only_cache_still_gives_its_analysis(llama, cache, monkeypatch):
    first = wb.analyze(llama, tiny.TEXT, **SMALL)
    monkeypatch.setattr(tempfile, "TemporaryFile", failing_with(errno.EROFS))
    assert wb.analyze(llama, tiny.TEXT, **SMALL).key == first.key


def test_an_output_below_a_file_is_refused_before_long_work(llama, tmp_path, no_long_work):
    (tmp_path / "file").touch()
    for attempt in (wb.quantize, lambda model, _, out: wb.run(model, "6bpw", out=out)):
        with pytest.raises(wb.WorkbenchError, match="writable"):
            attempt(llama, W4, tmp_path / "file" / "below" / "out")


def test_an_unwritable_hub_cache_is_not_blamed_on_the_connection(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", failing_with(errno.EROFS))
    with pytest.raises(wb.WorkbenchError, match="Set HF_HUB_CACHE"):
        HubRepository("owner/name")


def test_the_kernels_import_where_numba_can_cache_nothing():
    script = "from numba.core.caching import CacheImpl; CacheImpl._locator_classes = []"
    script += "; import workbench.schemes.cpu_kernels"
    subprocess.run([sys.executable, "-c", script], check=True)
