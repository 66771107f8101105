"""Recipes in memory: `simulate`, series in `compare`, and custom schemes."""

import copy
import gc
import math
import pickle
import traceback

import numpy as np
import pytest
import torch
import transformers
from matplotlib import pyplot

import workbench as wb
from tests.support import gguf_models, tiny
from tests.support.real_loader import TOKENS
from tests.support.streaming import SMALL
from workbench.schemes import custom
from workbench.sensitivity import analysis
from workbench.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
DOWN = "model.layers.1.mlp.down_proj"
NF4 = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
NF4 += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1]
SIMULATED = {"target": "simulated", "trials": 0}


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def by_steps(steps):
    def quantize(layer):
        step = layer.weight.abs().amax(1, True) / steps
        return (layer.weight / step).round() * step

    return quantize


@pytest.mark.parametrize("family", ["tied", "qwen3_moe"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_recipe_in_memory_is_its_written_checkpoint(models, tmp_path, target, family):
    model = (
        gguf_models.build(family.replace("tied", "llama"), tmp_path / "model") if target == "gguf" else models(family)
    )
    found = wb.search(wb.analyze(model, **SMALL), "7bpw", target=target, trials=0)
    written, simulated = wb.quantize(model, found.recipe, tmp_path / "out"), logits(wb.simulate(model, found.recipe))
    torch.testing.assert_close(simulated, logits(wb.simulate(model, written)), rtol=1e-4, atol=1e-5)
    source = logits(transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))
    assert (simulated - source).norm() > 0.01 * source.norm()
    in_memory, on_disk = (wb.evaluate(model, own, baselines=False) for own in (found, written))
    assert (in_memory.results[0].bytes, in_memory.proof.proven) == (on_disk.results[0].bytes, True)
    assert in_memory.kl == pytest.approx(on_disk.kl, rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_it_gives_the_logits_of_the_real_loader(models, tmp_path, family):
    recipe = wb.Recipe.load("w8a16").changed(target="compressed-tensors")
    if family == "gpt2":  # A float32 source, whose other weights the files hold in float16.
        written = wb.simulate(models(family), wb.quantize(models(family), "w8a16", tmp_path / "out"))
        assert torch.equal(logits(wb.simulate(models(family), "w8a16")), logits(written))
        return
    path = wb.quantize(models(family), recipe, tmp_path / "out").path
    loaded = transformers.AutoModelForCausalLM.from_pretrained(path, device_map="cpu")
    logits(loaded)  # The first pass unpacks the weights, to bfloat16.
    expected = logits(torch.nn.Module.float(loaded))
    simulated = wb.simulate(models(family), recipe, dtype=torch.bfloat16)
    assert (logits(simulated.float()) - expected).norm() < 2e-3 * expected.norm()


def test_it_is_an_ordinary_model_of_its_own(llama, tmp_path):
    source = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    before, first = logits(source), wb.simulate(source, "w4a16", tokenizer=llama)
    expected = logits(first)
    wb.simulate(source, "w8a16", tokenizer=llama)
    gc.collect()
    assert type(first.get_submodule(DOWN)) is torch.nn.Linear
    assert first.generate(TOKENS, max_new_tokens=5, min_new_tokens=5).shape == (1, TOKENS.shape[1] + 5)
    first.save_pretrained(tmp_path / "saved")
    for other in (copy.deepcopy(first), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(logits(other), expected)
    for parameter in first.parameters():
        parameter.zero_()
    assert torch.equal(logits(source), before)


def test_it_goes_into_lm_eval(llama):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    request = Instance("loglikelihood", {}, (tiny.TEXT[:40], tiny.TEXT[40:80]), 0)
    narrow, wide = (HFLM(wb.simulate(llama, x)).loglikelihood([request])[0][0] for x in ("w4a16", "w8a16"))
    assert narrow != wide == pytest.approx(narrow, rel=0.2)


def test_a_report_of_a_recipe_is_saved_and_gives_no_card(sens, llama, tmp_path):
    path = wb.search(sens, "6bpw", trials=0).recipe.save(tmp_path / "recipe.json")
    report = wb.Report.load(wb.evaluate(llama, path).save(tmp_path / "report.json"))
    assert list(report.to_frame()["name"][:3]) == ["16-bit source", "this recipe", "uniform 4-bit"]
    assert "rounded in memory" in repr(report)
    assert "checkpoint" not in report.conclusion
    with pytest.raises(wb.WorkbenchError, match="measured in memory"):
        wb.model_card(report)


def test_a_series_is_one_line_and_costs_no_second_analysis(sens, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "probe", None)
    metrics = {"ours": sens, "rival": sens.with_metric("weight-error")}
    series = {name: [wb.search(own, f"{n}bpw", trials=0) for n in (7, 5, 6)] for name, own in metrics.items()}
    written = wb.quantize(llama, series["ours"][0].recipe, tmp_path / "out")
    compared = wb.compare(llama, series | {"file": written}, sens, prompts=[])
    assert wb.Comparison.load(compared.save(tmp_path / "comparison.json", include_private=True)) == compared
    frame = compared.to_frame()
    assert frame["name"].value_counts().to_dict() == {"ours": 3, "rival": 3, "file": 1}
    assert set(frame.query("name == 'rival'")["budget"]) == {"5bpw", "6bpw", "7bpw"}
    assert compared.difference("ours #1", "file").mean == pytest.approx(0, abs=1e-7)
    assert all(entry.held_out.proven for entry in compared.entries)
    lines = [line.get_xdata() for line in wb.plots.frontier(compared).lines if line.get_linestyle() == "-"]
    sizes = [sorted(found.size.bytes / 1e6 for found in own) for own in series.values()]
    assert sorted(map(list, lines)) == sorted(sizes)


def test_error_by_block_steps_up_at_the_block_that_is_rounded(llama):
    recipe = {"bits": 16, "group_size": 32, "extra_config": {DOWN: {"bits": 3, "group_size": 32}}}
    report = wb.evaluate(llama, wb.Recipe.load(recipe), tiny.TEXT, samples=4, seq_len=32, baselines=False)
    source, simulated = transformers.AutoModel.from_pretrained(llama, dtype=torch.float32), wb.simulate(llama, recipe)
    first, second, _ = wb.plots.error_by_block(report).lines[0].get_ydata()
    states = [own(input_ids=TOKENS, output_hidden_states=True).hidden_states[2][0] for own in (source, simulated)]
    expected = ((states[1] - states[0]).norm(dim=1) / states[0].norm(dim=1)).mean().item()
    assert (first, second) == (0, pytest.approx(100 * expected, rel=0.3))


# Custom schemes


def test_a_table_of_levels_is_searched_sized_and_stored(sens, llama, tmp_path):
    nf4 = wb.CustomScheme.from_levels("NF4", torch.tensor(NF4), 32)
    found = wb.search(sens, "6bpw", [nf4, 8], rounding="rtn", **SIMULATED)
    frame = found.recipe.to_frame()
    assert set(frame.query("bits == 4")["scheme"]) == {"NF4"}
    assert wb.search(sens, "100%", [nf4], **SIMULATED).size.bpw == 4.5
    loaded = wb.Recipe.load(found.recipe.save(tmp_path / "recipe.json"))
    assert loaded == found.recipe == pickle.loads(pickle.dumps(found.recipe))

    name, levels = frame.query("bits == 4")["layer"].iloc[0], torch.tensor(NF4)
    groups = tiny.tensors_of(llama)[f"{name}.weight"].float().unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, True).half().float()
    expected = levels[((groups / scales)[..., None] - levels).abs().argmin(3)] * scales
    torch.testing.assert_close(wb.simulate(llama, loaded).get_submodule(name).weight, expected.flatten(1))


@pytest.mark.parametrize("levels", [NF4, [-3, -1, 0, 1, 2, 5]])
def test_a_table_of_levels_gains_from_each_rounding(llama, levels):
    own, table = wb.analyze(llama, tiny.TEXT, 64, 32), wb.CustomScheme.from_levels("table", levels, 32)
    roundings = ("rtn", "weighted", "gptq")
    recipes = {name: wb.search(own, "100%", [table], rounding=name, **SIMULATED) for name in roundings}
    assert list(wb.compare(llama, recipes, own, prompts=[]).to_frame()["name"]) == list(reversed(roundings))
    weight = wb.simulate(llama, recipes["gptq"]).get_submodule(DOWN).weight
    assert max(len(group.unique()) for group in weight.view(-1, 32)) <= len(levels)


def test_a_function_is_searched_with_trials_and_an_edit_is_never_hidden(sens, llama, tmp_path, monkeypatch):
    settings = {"steps": 3}
    own = wb.CustomScheme("mine", 3.25, lambda layer: by_steps(settings["steps"])(layer))
    options = {"target": "simulated", "trials": 2, "storage": tmp_path / "study.log"}
    coarse = wb.search(sens, "3.25bpw", [own, 8], **options)
    assert coarse.size.bpw == 3.25
    settings["steps"] = 7
    fine = wb.search(coarse.sensitivity, "3.25bpw", [own, 8], **options)
    assert fine.study.study_name != coarse.study.study_name
    assert fine.predicted_kl < coarse.predicted_kl / 3
    assert fine.measured_kl < coarse.measured_kl / 2
    assert len(fine.sensitivity.to_frame().query("scheme == 'mine' and layer == @DOWN")) == 1
    weight = wb.simulate(llama, fine.recipe.save(tmp_path / "recipe.json")).get_submodule(DOWN).weight
    assert 7 < max(len(row.unique()) for row in weight) <= 15

    monkeypatch.setattr(custom, "_functions", {})  # As in another process.
    assert wb.Recipe.load(tmp_path / "recipe.json").size(llama).bpw == 3.25
    with pytest.raises(wb.WorkbenchError, match="does not hold the function of mine"):
        wb.simulate(llama, tmp_path / "recipe.json")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_plug_ins_work_on_a_streamed_model(models, family):
    def scaled(layer):
        scale = layer.input_energy.pow(0.125) + 1e-3
        step = (layer.weight * scale).abs().amax(1, True) / 7
        return (layer.weight * scale / step).round() * step / scale

    def kl(**memory):
        own = wb.analyze(models(family), **SMALL, **memory)
        own = own.with_metric(lambda layer, rounded: (rounded - layer.weight).abs().sum(), **memory)
        menu = [wb.CustomScheme("scaled", 4.25, scaled), wb.CustomScheme.from_levels("NF4", NF4, 32), 8]
        found = wb.search(own, "5.5bpw", menu, "simulated", trials=1, **memory)
        return wb.evaluate(models(family), found, baselines=False, **memory).kl

    assert kl(max_memory="1kB") == pytest.approx(kl(), rel=0.02)


def test_the_explorer_keeps_a_custom_scheme_on_its_menu(sens, tmp_path):
    nf4 = wb.CustomScheme.from_levels("NF4", NF4, 32)
    explorer = wb.explore(sens, "6bpw", [nf4, 8], "simulated")
    explorer._view.widths.children[-1].value = True
    assert explorer.options["bits"] == [nf4, 8, 16]
    assert eval(explorer.code, {"wb": wb, "sens": sens, "nf4": nf4}).recipe == explorer.recipe
    assert wb.explore(explorer.save(tmp_path / "recipe.json")).recipe == explorer.recipe
    explorer.set_menu(target="autoround")
    assert explorer.recipe.provenance["bits"] == [4, 8, 16]


def test_writing_one_is_refused_in_words(sens, llama, tmp_path):
    nf4, out = wb.CustomScheme.from_levels("NF4", NF4, 32), tmp_path / "out"
    recipe = wb.search(sens, "6bpw", [nf4, 8], **SIMULATED).recipe
    for attempt in (
        lambda: wb.quantize(llama, recipe, out),
        lambda: wb.run(llama, "6bpw", out=out, bits=[nf4, 8], target="simulated"),
        lambda: wb.run(llama, recipe=recipe, out=out),
        lambda: wb.check(recipe),
        recipe.export,
    ):
        with pytest.raises(wb.WorkbenchError, match="never written"):
            attempt()
    for attempt in (lambda: wb.quantize(llama, recipe, out, target="mlx"), lambda: wb.search(sens, "6bpw", [nf4, 8])):
        with pytest.raises(wb.WorkbenchError, match="NF4 is a custom scheme, which no runtime can load"):
            attempt()
    assert not out.exists()
    plain = wb.search(sens, "6bpw", "all", **SIMULATED).recipe
    assert wb.evaluate(llama, plain, baselines=False).kl < wb.evaluate(llama, "w4a16", sens, baselines=False).kl


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (lambda weight: weight[0, 0, 0], "raised IndexError on"),
        (lambda weight: weight.T, r"returned an array of shape \[128, 64\] for"),
        (lambda weight: 0.5, "returned a value of type float for"),
        (lambda weight: weight * math.inf, "returned NaN or infinite values for"),
    ],
)
def test_a_faulty_quantizer_gives_one_error_that_names_the_layer(sens, result, words):
    own = wb.CustomScheme("mine", 4, lambda layer: result(layer.weight) if layer.name == DOWN else layer.weight.numpy())
    with pytest.raises(wb.WorkbenchError, match=f"mine {words} {DOWN}") as raised:
        wb.search(sens, "6bpw", [own, 8], **SIMULATED)
    assert ("weight[0, 0, 0]" in "".join(traceback.format_exception(raised.value))) == words.startswith("raised")


@pytest.mark.parametrize(
    "make",
    [
        lambda: wb.CustomScheme("", 4, abs),
        lambda: wb.CustomScheme("a", 16, abs),
        lambda: wb.CustomScheme("a", "4", abs),
        lambda: wb.CustomScheme("a", 4, None),
        lambda: wb.CustomScheme.from_levels("a", [1, 1], 32),
        lambda: wb.CustomScheme.from_levels("a", [0, np.nan], 32),
        lambda: wb.CustomScheme.from_levels("a", range(257), 32),
        lambda: wb.CustomScheme.from_levels("a", [0, 1], 0),
    ],
)
def test_a_bad_definition_is_refused_at_once(make):
    with pytest.raises(wb.WorkbenchError, match="Give"):
        make()
