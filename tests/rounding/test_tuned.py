"""`tuned`: each layer corrected for the error that reaches it, and then scales and norms tuned on KL."""

import re

import pytest
import torch

import workbench as wb
from tests.support import gguf_models, tiny
from tests.support.interrupting import files_of, interrupt
from workbench.model.memory import Planner
from workbench.model.runner import Runner
from workbench.rounding import correction, tuned, tuning
from workbench.rounding.hessians import Hessians
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.roundings import Gptq
from workbench.schemes.scheme import TYPES
from workbench.sensitivity import gradients

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

TEXT = {"text": tiny.TEXT, "samples": 32, "seq_len": 32}
FRESH = {"text": tiny.OTHER_TEXT, "samples": 16, "seq_len": 32, "baselines": False}
W2, W3 = ({"bits": bits, "group_size": 32, "extra_config": {}} for bits in (2, 3))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))


def steps_said(capsys):
    line = re.search(r"KL on held-out text: (.*)\. Each", capsys.readouterr().err)[1]
    return [float(part.split()[0]) for part in line.split(", ")]


@pytest.mark.parametrize(
    ("family", "target"), [("llama", "mlx"), ("gpt2", "autoround"), ("granitemoe", "mlx"), ("gemma3_text", "autoround")]
)
def test_the_written_checkpoint_beats_gptq_on_fresh_text_at_the_same_size(models, family, target, tmp_path):
    model = models(family)
    plain, better = (wb.quantize(model, W2, tmp_path / x, target=target, rounding=x, **TEXT) for x in ("gptq", "tuned"))
    report = wb.evaluate(model, better, **FRESH)
    assert report.kl < 0.9 * wb.evaluate(model, plain, **FRESH).kl
    assert better.size == plain.size
    assert wb.evaluate(model, better.recipe, **FRESH).kl == pytest.approx(report.kl, rel=1e-4)


@pytest.mark.parametrize("name", ["iq2_xs", "q2_k"])
def test_each_step_gains_in_a_gguf_file_that_is_known_for_its_sources_without_its_recipe(
    name, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("WORKBENCH_PROGRESS", "1")
    # Random weights leave the scales little to mend, so every rounding is made to shrink its layer.
    monkeypatch.setattr(Hessians, "weight", lambda *given, weight=Hessians.weight: 0.93 * weight(*given))
    monkeypatch.setattr(Gptq, "checked", False)
    model = gguf_models.build("llama", tmp_path / "model")
    recipe = gguf_models.SIXTEEN | TYPES[name].scheme.to_json()
    written = wb.quantize(model, recipe, tmp_path / "out", rounding="tuned", **TEXT)
    plain, corrected, scaled = steps_said(capsys)
    assert scaled < corrected < plain
    (written.path / "model.gguf").rename(alone := tmp_path / "theirs.gguf")
    assert wb.evaluate(model, alone, **FRESH).kl == pytest.approx(wb.evaluate(model, written.recipe, **FRESH).kl, 1e-3)


@pytest.mark.parametrize(
    ("target", "scheme"),
    [
        ("compressed-tensors", W3 | {"sym": False}),
        ("compressed-tensors", {"bits": 4, "group_size": 16, "data_type": "nv_fp", "extra_config": {}}),
        ("modelopt", {"bits": 4, "group_size": 16, "data_type": "nv_fp", "extra_config": {}}),
    ],
)
def test_tuned_scales_are_numbers_that_the_format_holds(llama, target, scheme, tmp_path, monkeypatch):
    """`quantize` reads its layers back, and refuses a checkpoint in which they differ."""
    monkeypatch.setattr(tuning, "_RATE", 0.02)
    figures = iter([3.0, 2.0, 1.0])
    monkeypatch.setattr(tuned, "_held_out_kl", lambda *_: next(figures))
    written = wb.quantize(llama, scheme, tmp_path / "out", target=target, rounding="tuned", **TEXT | {"samples": 8})
    ours, source = tiny.tensors_of(written.path), tiny.tensors_of(llama)
    assert {name for name in source if "norm" in name and torch.equal(ours[name], source[name])} == {
        "model.norm.weight"
    }


def test_steps_that_lose_on_held_out_text_are_not_kept(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_SHARED_RATE", 1.0)
    monkeypatch.setattr(correction, "regress", lambda products, *_: torch.full_like(products, 0.3))
    plain, checked = (wb.quantize(llama, W3, tmp_path / x, rounding=x, **TEXT).path for x in ("gptq", "tuned"))
    assert files_of(checked)["model.safetensors"] == files_of(plain)["model.safetensors"]


def test_a_streamed_model_is_tuned_as_a_resident_one_is(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORKBENCH_PROGRESS", "1")
    sens, found = wb.analyze(llama, **TEXT | {"samples": 16}), []
    for memory in (None, "1kB"):
        wb.quantize(llama, W2, tmp_path / str(memory), rounding="tuned", sensitivity=sens, max_memory=memory)
        found.append(steps_said(capsys))
        for path in (tmp_path / "cache").rglob("tuned/*"):
            path.unlink()
    assert found[1] == pytest.approx(found[0], rel=0.01)
    assert found[1][2] != found[1][1]


@pytest.mark.parametrize(("change", "whole"), [({"probe_tokens": 32}, {1}), ({"recomputes": True}, set())])
def test_tuning_keeps_no_more_activations_than_the_plan_allows(llama, change, whole, tmp_path, monkeypatch):
    """`whole` are the numbers of sequences that go through all blocks at once with a gradient."""
    sens, plan, forward, seen = wb.analyze(llama, **TEXT | {"samples": 8}), Planner.plan, Runner.forward, set()

    def watched(runner, batch):
        seen.update([len(batch.tokens)] * torch.is_grad_enabled())
        return forward(runner, batch)

    def tune(*arguments):
        monkeypatch.setattr(Runner, "forward", watched)
        return tuning.tune(*arguments)

    monkeypatch.setattr(Planner, "plan", lambda *arguments: plan(*arguments)._replace(**change))
    monkeypatch.setattr(tuning, "TUNING_STEPS", 2)
    monkeypatch.setattr(tuned, "tune", tune)
    wb.quantize(llama, W2, tmp_path / "out", rounding="tuned", sensitivity=sens)
    assert Runner.forward is watched and seen == whole


@pytest.mark.parametrize(("place", "name", "after"), [(Quantizer, "_judged", 21 + 10), (tuning._Change, "step", 200)])
def test_a_run_that_is_cut_off_goes_on_to_the_same_bytes(llama, place, name, after, tmp_path, monkeypatch):
    sens = wb.analyze(llama, **TEXT | {"samples": 12})
    monkeypatch.setattr(gradients, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(gradients, "_TIME_SHARE", 1e9)
    with monkeypatch.context() as patch:
        all_calls = interrupt(patch, place, name, 0)
        whole = wb.quantize(llama, W2, tmp_path / "whole", rounding="tuned", sensitivity=sens)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "another"))
    calls = interrupt(monkeypatch, place, name, after)
    with pytest.raises(KeyboardInterrupt):
        wb.quantize(llama, W2, tmp_path / "cut", rounding="tuned", sensitivity=sens)
    resumed = wb.quantize(llama, W2, tmp_path / "cut", rounding="tuned", sensitivity=sens)
    assert files_of(resumed.path)["model.safetensors"] == files_of(whole.path)["model.safetensors"]
    assert len(calls) < len(all_calls) + after / 4


def test_the_recipe_replays_it_and_the_report_says_how_the_baselines_were_rounded(llama, tmp_path):
    report = wb.run(llama, "3bpw", bits=[2, 4], out=tmp_path / "run", trials=0, **TEXT)
    assert (report.rounding, report.baseline_rounding) == ("tuned", "gptq")
    assert "The baselines have gptq rounding" in repr(report)
    replayed = wb.quantize(llama, tmp_path / "run/recipe.json", tmp_path / "again")
    assert len({(x / "model.safetensors").read_bytes() for x in (replayed.path, report.checkpoint)}) == 1
