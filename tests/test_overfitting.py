"""gptq trusts its statistics only as far as held-out text supports them."""

import re
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.rounding.hessians import Hessians
from workbench.schemes import gptq_batches
from workbench.schemes.factors import DAMPING, LEAST_DAMPING, estimate_shrinkage

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

W4 = {"bits": 4, "group_size": 32, "extra_config": {}}


def shrinkage(mixing, tokens, held_out_mixing=None):
    torch.manual_seed(0)
    x = torch.randn(tokens, len(mixing)) @ mixing
    held_out = torch.randn(512, len(mixing)) @ (mixing if held_out_mixing is None else held_out_mixing)
    return estimate_shrinkage((x.T @ x)[None], [held_out.T @ held_out], [tokens], DAMPING, LEAST_DAMPING).item()


def test_correlations_are_shrunk_by_how_little_of_them_holds_on_other_text():
    torch.manual_seed(1)
    correlated, other = (torch.randn(128, 128) * 0.9 ** torch.arange(128)[:, None] for _ in range(2))
    real = shrinkage(correlated, 256)
    assert shrinkage(torch.eye(128), 256) > 8 * real  # They are all noise.
    assert shrinkage(correlated, 256, other) > 8 * real
    assert shrinkage(correlated, 8192) < real / 4


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("way", ["quantize", "streamed", "run"])
def test_feedback_that_loses_on_held_out_text_is_not_kept(models, family, way, tmp_path, monkeypatch):
    """In block 1 the fitted H is given correlations that are not there, and is trusted all the same."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    collect, model = Hessians.input_hessians, models(family)

    def misleading(text, layers):
        found = collect(text, layers)
        for layer in found if text.held_out.inputs else ():
            if layer.block == 1:
                noise = torch.randn(8, layer.columns, generator=torch.Generator().manual_seed(0))
                found[layer] = noise.T @ noise
        return found

    monkeypatch.setattr(Hessians, "input_hessians", misleading)
    monkeypatch.setattr(gptq_batches, "estimate_shrinkage", lambda matrices, *_: torch.full((len(matrices), 1), 0.05))
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")
    text = {"text": tiny.TEXT, "samples": 16, "seq_len": 32}
    if way == "run":
        report = wb.run(model, "6bpw", out=tmp_path / "run", trials=0, **text)
        recipe, checked = replace(report.recipe, provenance={}), report.checkpoint
    else:
        memory = {"max_memory": "1kB"} if way == "streamed" else {}
        recipe, checked = W4, wb.quantize(model, W4, tmp_path / "gptq", rounding="gptq", **text, **memory).path
    plain = tiny.tensors_of(wb.quantize(model, recipe, tmp_path / "weighted", rounding="weighted", **text).path)
    differing = {name for name, x in tiny.tensors_of(checked).items() if not torch.equal(x, plain[name])}
    assert any(".layers.0." in name for name in differing)
    assert not any(".layers.1.mlp." in name for name in differing)


def test_a_prediction_is_a_range_until_the_layers_have_been_rounded(llama, sens, tmp_path):
    found = wb.search(sens, "5bpw", trials=0)
    low, high = map(float, re.search(r"a KL from (\S+) to (\S+):", repr(found)).groups())
    report = wb.evaluate(llama, wb.quantize(llama, found.recipe, tmp_path / "out"), baselines=False)
    assert low < report.kl < 1.2 * high
    assert abs(report.results[0].predicted_kl - report.kl) < abs(found.predicted_kl - report.kl)
    assert "a KL from" not in repr(wb.search(sens, "5bpw", trials=1))
