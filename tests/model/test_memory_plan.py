"""The memory plan, and work in proportion to the model."""

import math
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import workbench as wb
from tests import ROOT
from tests.support import tiny
from tests.support.streaming import SMALL, scores
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.source import SafetensorsSource
from workbench.model import memory, sampling
from workbench.model import memory as allowances
from workbench.model.divergence import Reference
from workbench.model.memory import MemoryPlan, Planner
from workbench.model.replay import Head, ReplayedHead
from workbench.rounding.hessians import Hessians
from workbench.runtime.hardware import Hardware
from workbench.sensitivity import activations, scoring
from workbench.targets.weights import ReplacedWeights

sys.path.insert(0, str(ROOT / "benchmarks"))
import shapes

pytestmark = pytest.mark.filterwarnings("ignore::workbench.errors.WorkbenchWarning")
W4 = {"bits": 4, "group_size": 32, "extra_config": {}}


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")
    yield (
        lambda name: folder / name if (folder / name).exists() else shapes.hollow(folder / name, shapes.config_of(name))
    )
    shutil.rmtree(folder)


def job(model, memory, **options):
    return wb.inspect(model, device="cuda", max_memory=memory, **options).job


@pytest.mark.parametrize(
    ("name", "mode", "samples"),
    [("Llama-8B", "resident", 512), ("Llama-70B", "streamed", 128), ("Qwen3-30B-A3B", "streamed", 1024)],
)
def test_the_default_run_fits_a_24_gb_card(hollow, name, mode, samples):
    found = job(hollow(name), "24GB")
    assert (found.plan.mode, found.samples, found.fits) == (mode, samples, True)


def test_batches_shrink_first_then_blocks_are_run_again_then_weights_are_streamed(hollow):
    model = hollow("Llama-8B")
    roomy, tight = (job(model, size).plan for size in ("80GB", "24GB"))
    assert (roomy.mode, tight.mode) == ("resident", "resident")
    assert roomy.probe_tokens > tight.probe_tokens
    assert job(model, "24GB", seq_len=4096).plan.mode == "resident, with blocks run again"
    assert job(model, "12GB").plan.mode == "streamed"
    assert not job(model, "2GB").fits
    assert "only 2.00 GB at hand" in str(job(model, "2GB"))


def test_the_limit_holds_for_long_sequences_and_a_large_vocabulary(tmp_path):
    layout = open_source(tiny.build("llama", tmp_path / "m", vocab_size=24000, max_position_embeddings=4096)).layout
    planner = Planner(layout, Hardware.assumed(False, 1_100_000_000), 4096)
    assert max(planner.peaks(plan := planner.plan())) <= 1_100_000_000
    assert plan.logit_tokens(24000) < 1000
    short = Planner(layout, planner.hardware, 64)
    assert planner.peaks(plan).analysis > short.peaks(plan._replace(batch_tokens=64, probe_tokens=64)).analysis + 5e7


@pytest.mark.parametrize("family", ["llama", "granitemoe", "gemma3_text"])
@pytest.mark.parametrize("head", ["in runs", "whole"])
def test_logits_in_runs_of_tokens_give_the_same_figures(models, monkeypatch, family, head):
    def figures():
        found, model = wb.analyze(models(family), **SMALL, cache=False), tiny.opened(models(family))
        layer = found.layers[-1]
        weights = ReplacedWeights(model.reader, {layer.name: 0.8 * model.reader.weight(layer)})
        return scores(found), *map(np.array, Reference(model.runner, found.text["test"]).compare(weights))

    expected, sizes, logits = figures(), set(), ReplayedHead.logits
    monkeypatch.setattr(memory, "largest_plan", lambda _: MemoryPlan(512, 512, 32 * tiny.VOCABULARY, 2**25, 64))
    monkeypatch.setattr(ReplayedHead, "logits", lambda *given: sizes.add(len(given[1])) or logits(*given))
    if head == "whole":  # As for a model whose head takes no other tokens than the batch's.
        monkeypatch.setattr("workbench.model.runner._head", lambda *_: Head())
    for ours, theirs in zip(figures(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-6 * np.abs(theirs).max() + 2e-6 * (theirs.ndim > 1))
    assert max(sizes, default=0) == (32 if head == "in runs" else 0)


@pytest.mark.parametrize("family", ["deep", "qwen3_moe"])
def test_a_streamed_run_needs_no_text_and_reads_its_blocks_at_most_8_times(models, tmp_path, monkeypatch, family):
    model = tiny.build(family, tmp_path / "model", num_hidden_layers=12)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    read, elements = SafetensorsSource.read, Counter()

    def counting(source, name, start, shape, *rest):
        elements[name] += math.prod(shape)
        return read(source, name, start, shape, *rest)

    monkeypatch.setattr(SafetensorsSource, "read", counting)
    with pytest.warns(wb.WorkbenchWarning, match="built-in text"):
        report = wb.run(model, "6.5bpw", out=tmp_path / "out", samples=8, seq_len=32, max_memory="1kB")
    source = open_source(model)
    hashing = 1  # The files' own hashes, which are not read through the source.
    assert hashing + elements.total() / sum(math.prod(tensor.shape) for tensor in source.tensors.values()) <= 8
    assert report.recipe.provenance["calibration"]["text"] == "built-in"
    assert report.proof.proven
    assert "built-in text" in (report.checkpoint / "README.md").read_text()

    # The record of the text is enough to replay it where the model does fit.
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "other-cache"))
    assert open_source(model).content_hash == report.recipe.provenance["content_hash"]
    again = wb.quantize(model, tmp_path / "out" / "recipe.json", tmp_path / "again")
    assert again.recipe.provenance["analysis"] == report.recipe.provenance["analysis"]
    alone = wb.evaluate(model, again.path, samples=4, baselines=False, max_memory="1kB")
    assert (alone.text, alone.proof.proven) == ("the workbench's built-in text", True)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (sampling, "complete"),
        (scoring, "_score"),
        (activations, "_measure"),
        (Hessians, "advance"),
        (Reference, "_scored"),
    ],
)
def test_each_stage_goes_on_after_running_out_of_memory(llama, tmp_path, monkeypatch, owner, name):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    function, calls = getattr(owner, name), []

    def failing_once(*given):
        calls.append(name)
        if len(calls) == 1:
            raise torch.OutOfMemoryError
        return function(*given)

    monkeypatch.setattr(owner, name, failing_once)
    options = {"target": "modelopt", "act_bits": 4, "samples": 4, "seq_len": 32, "trials": 1}
    assert 0 < wb.run(llama, "7bpw", out=tmp_path / "out", **options).kl < 1
    assert len(calls) > 1


def test_too_little_disk_for_the_cache_is_found_before_the_analysis(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=wb.inspect(llama).sizes[16].bytes))
    with pytest.raises(wb.WorkbenchError, match="WORKBENCH_CACHE"):
        wb.run(llama, "6bpw", out=tmp_path / "out")
    assert not list(tmp_path.rglob("*.npz"))


def test_gradients_take_no_more_than_the_model_does(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(allowances, "_GRADIENTS_OF_ANY_MODEL", 0)
    found = wb.analyze(llama, tiny.TEXT, samples=48, seq_len=64)
    kl = {
        rounding: wb.evaluate(
            llama, wb.quantize(llama, W4, tmp_path / "out", rounding=rounding, sensitivity=found), baselines=False
        ).kl
        for rounding in ("weighted", "gptq")
    }
    kept = sum(file.stat().st_size for file in tmp_path.glob("cache/bulk/*/gradients/*"))
    assert 0 < kept <= wb.inspect(llama).sizes[16].bytes < allowances.gradient_bytes(found.layout, 48 * 64) / 3
    assert kl["gptq"] < kl["weighted"]


def test_rounded_layers_take_no_more_than_twice_the_model(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("WORKBENCH_CACHE_GB", "0")
    found = wb.analyze(llama, **SMALL)
    with pytest.warns(wb.WorkbenchWarning, match="outgrow the cache"):
        assert wb.search(found, max_kl=0.01, bits=(2, 3, 4, 8, 16), trials=1).measured_kl <= 0.01
    rounded = sum(file.stat().st_size for file in tmp_path.glob("cache/bulk/*/*/*.bank"))
    assert 0 < rounded <= 2 * wb.inspect(llama).sizes[16].bytes


def test_products_are_exact_whatever_the_caller_has_set_and_the_setting_is_kept(llama, monkeypatch):
    seen, score = set(), scoring._score
    monkeypatch.setattr(scoring, "_score", lambda *x: seen.add(torch.backends.cuda.matmul.allow_tf32) or score(*x))
    torch.set_float32_matmul_precision("high")
    try:
        wb.analyze(llama, **SMALL, cache=False)
        assert (seen, torch.get_float32_matmul_precision()) == ({False}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")
