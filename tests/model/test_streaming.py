"""Models that are run a block at a time, or not at all."""

from contextlib import closing

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import tiny
from tests.support.streaming import SMALL, scores
from workbench.checkpoint.opening import open_source
from workbench.model.memory import Planner, dimensions
from workbench.model.replay import ActivationStore
from workbench.model.runner import Runner
from workbench.model.skeleton import Slots
from workbench.runtime.cache import Cache

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma3", "gpt2"])
def test_streamed_scores_are_the_resident_ones(models, family):
    streamed, resident = (wb.analyze(models(family), **SMALL, cache=False, max_memory=most) for most in ("1kB", None))
    assert len(scores(streamed)) == len(resident.layers)
    np.testing.assert_allclose(scores(streamed), scores(resident), rtol=1e-3)
    assert streamed.statistics.coverage == resident.statistics.coverage
    one, other = (wb.search(found, "5.5bpw", trials=0).recipe for found in (streamed, resident))
    assert one.export() == other.export()


def test_a_whole_streamed_job_holds_one_block_and_gives_the_resident_result(models, tmp_path, monkeypatch):
    held, load = [], Slots.load

    def counting(slots, block, weights):
        load(slots, block, weights)
        held.append(sum(any(weight.numel() for weight in block.parameters()) for block in slots._skeleton.blocks))

    monkeypatch.setattr(Slots, "load", counting)
    reports = {}
    for limit, blocks in (("1kB", 1), (None, 2)):
        monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / f"cache-{limit}"))
        out = tmp_path / str(limit)
        reports[limit] = wb.run(models("qwen3_moe"), "5.5bpw", out=out, **SMALL, trials=1, max_memory=limit)
        assert max(held) == blocks
    assert reports["1kB"].recipe.export() == reports[None].recipe.export()
    assert reports["1kB"].kl == pytest.approx(reports[None].kl, rel=0.05)


def test_streaming_is_chosen_when_the_model_will_not_fit(llama, monkeypatch):
    assert not tiny.opened(llama).runner.streamed
    monkeypatch.setattr("workbench.runtime.devices.free_memory", lambda *_: 1000)
    assert tiny.opened(llama).runner.streamed
    assert not tiny.opened(llama, max_memory=10**12).runner.streamed
    with pytest.raises(wb.WorkbenchError, match="Cannot read --max-memory '30%'"):
        wb.analyze(llama, max_memory="30%")


def test_activations_go_to_the_host_and_then_to_disk_and_freed_places_are_used_again(tmp_path):
    tensors = [torch.randn(200) for _ in range(4)]
    with closing(ActivationStore(1000, 1000, Cache(tmp_path, 0))) as store:
        stored = [store.put(tensor) for tensor in tensors]
        assert [own.get() is tensor for own, tensor in zip(stored, tensors, strict=True)] == [True, False, False, False]
        stored[2].release()
        stored[2] = store.put(tensors[2])
        assert all(torch.equal(own.get(), tensor) for own, tensor in zip(stored, tensors, strict=True))
        assert (store.held_bytes, store.host_bytes, store.file_bytes) == (800, 800, 1600)


def test_a_streamed_job_releases_every_activation(models, tmp_path, monkeypatch):
    monkeypatch.setattr(Planner, "room", lambda *_: 10**9)
    model = tiny.opened(models("qwen3_moe"), max_memory=1000)
    wb.run(model, "5.5bpw", out=tmp_path / "out", **SMALL, trials=2)
    assert model.runner.streamed
    assert (model.runner.activations.held_bytes, model.runner.activations.file_bytes) == (0, 0)


def test_running_out_of_memory_shrinks_batches_and_then_streams(llama, sens, monkeypatch):
    runs, start = [], Runner.start

    def short_of_memory(runner, tokens):
        runs.append((len(tokens), runner.streamed))
        if len(tokens) > 1 or not runner.streamed:
            raise torch.OutOfMemoryError
        return start(runner, tokens)

    monkeypatch.setattr(Runner, "start", short_of_memory)
    monkeypatch.setattr("workbench.sensitivity.probe.MAX_FOLDS", 2)
    found = wb.analyze(llama, **SMALL, cache=False)
    assert runs[0] == (4, False)
    assert (1, False) in runs
    np.testing.assert_allclose(scores(found), scores(sens), rtol=0.05)

    def never(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Runner, "start", never)
    with pytest.raises(wb.WorkbenchError, match=r"Out of memory.*--seq-len"):
        wb.analyze(llama, **SMALL, cache=False)


def test_an_unknown_model_type_goes_from_a_data_free_search_to_a_checkpoint(models, tmp_path):
    unknown = tiny.altered(models("qwen3_moe"), tmp_path / "unknown", model_type="something_new")
    assert wb.inspect(unknown).layout.blocks == 2
    with pytest.raises(wb.WorkbenchError, match="--data-free"):
        wb.analyze(unknown)
    estimate = wb.Sensitivity.load(wb.analyze(unknown, data_free=True).save(tmp_path / "estimate.npz"))
    found = wb.search(estimate, "6bpw", bits=(3, 4, 8))
    assert "data-free" in repr(estimate).lower()
    assert "data-free" in repr(found).lower()
    assert (found.recipe.rounding, found.measured_kl) == ("rtn", None)
    assert "data-free" in found.recipe.provenance["calibration"]["method"]
    written = wb.quantize(unknown, found.recipe, tmp_path / "out")
    assert written.size == found.size
    assert 5 < written.size.bpw <= 6
    with pytest.raises(wb.WorkbenchError, match="data-free"):
        wb.search(estimate, "6bpw", rounding="gptq")
    with pytest.raises(wb.WorkbenchError, match="data-free"):
        wb.quantize(unknown, found.recipe, tmp_path / "out", rounding="gptq", sensitivity=estimate)


def test_forecasts_follow_the_shapes(models):
    shallow, deep = (wb.inspect(models(name)).job.peaks for name in ("llama", "deep"))
    block = 4 * sum(layer.weights for layer in open_source(models("llama")).layout.layers if layer.block == 0)
    assert deep.analysis - shallow.analysis > 9 * block
    few, many = (dimensions(open_source(models(name)).layout).statistics for name in ("llama", "deep"))
    shallow, deep = (wb.inspect(models(name), max_memory="1kB").job.peaks for name in ("llama", "deep"))
    assert deep.analysis - shallow.analysis == pytest.approx(12 * (many - few), abs=1)  # Only the statistics grow.


def test_the_weight_budget_is_what_the_kv_cache_leaves(models, tmp_path):
    def cache_bytes(model, context):
        found = (wb.inspect(model, gpu_memory="24GB", context=n).weight_budget for n in (context, 2 * context))
        return next(found) - next(found)

    assert cache_bytes(models("llama"), 1000) == 3 * 2 * 32 * 2 * 1000
    assert cache_bytes(models("deepseek_v3"), 1000) == 2 * (32 + 32) * 2 * 1000
    assert cache_bytes(models("gemma3_text"), 1000) == 2 * 32 * 2 * 1000  # Its sliding block does not grow.
    with pytest.raises(wb.WorkbenchError, match="no room"):
        wb.inspect(models("llama"), gpu_memory="1GB", context=1000)


@pytest.mark.filterwarnings("ignore:Even a block at a time")
def test_twice_the_depth_holds_no_more_weights_when_streamed(llama, tmp_path, monkeypatch):
    peaks, load = {}, Slots.load

    def weighing(slots, block, weights):
        load(slots, block, weights)
        held = sum(weight.nbytes for module in slots._skeleton.blocks for weight in module.parameters())
        peaks[len(slots._skeleton.blocks)] = max(held, peaks.get(len(slots._skeleton.blocks), 0))

    monkeypatch.setattr(Slots, "load", weighing)
    for model in (llama, tiny.build("llama", tmp_path / "deeper", num_hidden_layers=6)):
        wb.analyze(model, tiny.TEXT, samples=2, seq_len=16, cache=False, max_memory="1kB")
    assert peaks[3] == peaks[6] > 0
