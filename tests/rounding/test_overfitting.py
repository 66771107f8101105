"""gptq trusts its statistics only as far as held-out text supports them."""

import re
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.rounding.hessians import Hessians
from workbench.schemes import gptq
from workbench.schemes.factors import Shrinkage, estimate_shrinkage
from workbench.schemes.scheme import FULL

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

W4 = {"bits": 4, "group_size": 32, "extra_config": {}}


def shrinkage(mixing, tokens, held_out_mixing=None):
    torch.manual_seed(0)
    x = torch.randn(tokens, len(mixing)) @ mixing
    held_out = torch.randn(512, len(mixing)) @ (mixing if held_out_mixing is None else held_out_mixing)
    return estimate_shrinkage((x.T @ x)[None], [held_out], [tokens])


def share(mixing, tokens, held_out_mixing=None):
    """Of the diagonal, that is added to it."""
    return float(shrinkage(mixing, tokens, held_out_mixing).added.mean() / (tokens * mixing.square().sum(0).mean()))


def test_correlations_are_shrunk_by_how_little_of_them_holds_on_other_text():
    torch.manual_seed(1)
    correlated, other = (torch.randn(128, 128) * 0.9 ** torch.arange(128)[:, None] for _ in range(2))
    real = share(correlated, 256)
    assert share(torch.eye(128), 256) > 8 * real  # They are all noise.
    assert share(correlated, 256, other) > 8 * real
    assert share(correlated, 8192) < real / 4


def test_a_strong_direction_survives_the_shrinkage_that_removes_the_noise():
    """Attention sinks give such directions. The shrinkage of a whole diagonal would keep a twentieth of their cost."""
    torch.manual_seed(1)
    mixing = torch.eye(256) + 100 * torch.outer(torch.eye(256)[0], torch.randn(256))
    assert shrinkage(mixing, 256).loss.item() < 0.005
    assert 0.97 < shrinkage(torch.eye(256), 256).loss.item() < 1.03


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

    def trusting(matrices, *_):
        return Shrinkage(0.05 * matrices.diagonal(dim1=1, dim2=2), torch.zeros(len(matrices)))

    monkeypatch.setattr(Hessians, "input_hessians", misleading)
    monkeypatch.setattr(gptq, "estimate_shrinkage", trusting)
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


def test_a_layer_that_looks_far_more_fragile_than_the_rest_is_also_rounded_at_their_width(sens):
    """Rounding can remove nearly all of such a cost, and the search must then be able to take the bytes back."""
    name = "model.layers.1.mlp.down_proj"
    inflated = {scheme: scores.copy() for scheme, scores in sens.scores.items()}
    for scores in inflated.values():
        scores[sens.index[name]] *= 1000
    found = wb.search(replace(sens, scores=inflated), "5.3bpw", trials=0)
    layer = sens.layout.by_name[name]
    assert found.allocator.space.assignment(found.choice).get(name, FULL).bits > 4
    assert 4 in {scheme.bits for scheme in found.allocator.shortlist(found.budget)[layer]}
