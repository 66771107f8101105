"""Other metrics than ours, explanations, and ablations on the same text."""

import json
import re
import shutil
import traceback
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from matplotlib import pyplot

import workbench as wb
from tests.support import tiny
from tests.support.streaming import SMALL
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.nearest import rtn
from workbench.schemes.scheme import Scheme

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def scores(sensitivity, scheme="4-bit g32"):
    return sensitivity.to_frame().query("scheme == @scheme").set_index("layer")["score"]


def squared_error(layer, rounded):
    return (rounded - layer.weight).square().sum()


def test_the_rivals_are_what_their_names_say(sens, llama):
    model, inputs = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32), []
    linear = model.get_submodule(DOWN)
    linear.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1)))
    with torch.no_grad():
        model(torch.tensor(sens.text["calibration"].tokens).long())
        error = rtn(linear.weight, SymmetricGrid(Scheme(4, 32))).values() - linear.weight
    assert scores(sens.with_metric("weight error"))[DOWN] == pytest.approx(float(error.square().sum()), rel=1e-4)
    in_outputs = float((inputs[0] @ error.T).square().sum(1).mean())
    assert scores(sens.with_metric("output_error"))[DOWN] == pytest.approx(in_outputs, rel=0.1)
    traced = sens.with_metric(lambda x, rounded: 2 * x.importance.sum() / x.weight.numel() * squared_error(x, rounded))
    np.testing.assert_allclose(scores(sens.with_metric("hessian-trace")), scores(traced), rtol=1e-4)
    np.testing.assert_allclose(scores(sens.with_metric("data-free")), scores(wb.analyze(llama, data_free=True)), 1e-5)
    np.testing.assert_allclose(scores(traced.with_metric("kl")), scores(sens), rtol=1e-5)


def test_a_function_can_rebuild_our_own_metric_from_the_statistics(sens):
    own = sens.with_metric(lambda x, rounded: x.row_importance @ (rounded - x.weight).square() @ x.importance)
    np.testing.assert_allclose(scores(own), scores(sens), rtol=1e-3)


def test_the_search_follows_the_function_under_any_target_and_rounding(sens):
    own = sens.with_metric(lambda x, rounded: squared_error(x, rounded) * (1e6 if x.block == 2 else 1), "late")
    for target in ("autoround", "mlx"):
        frame = wb.search(own, "6bpw", (4, 8), target, trials=0).recipe.to_frame()
        assert set(frame.query("block == 2")["bits"]) == {8}
        assert set(frame["metric"]) == {"late"}
    by_rounding = [wb.search(own, "5bpw", rounding=name, trials=0) for name in ("rtn", "gptq")]
    assert by_rounding[0].recipe.layer_map == by_rounding[1].recipe.layer_map


def test_a_metric_that_is_not_in_nats_is_never_shown_as_kl(sens, llama, tmp_path):
    own = sens.with_metric(squared_error, "<b>$mine$")
    found, explorer = wb.search(own, "6bpw", trials=0, rounding="rtn"), wb.explore(own, "6bpw", pins={DOWN: 8})
    results = own, found, found.recipe, explorer.price, explorer.why(DOWN)
    texts = [text for result in results for text in (repr(result), result._repr_html_())]
    texts += [repr(explorer), explorer._view.header.value, json.dumps(explorer._view.board.catalogue)]
    for ax in (wb.plots.sensitivity_map(own), wb.plots.frontier(found)):
        ax.figure.draw_without_rendering()
        texts += [x.get_text() for x in ax.figure.findobj(lambda artist: hasattr(artist, "get_text"))]
    assert not [text for text in texts if re.search(r"\bKL\b|(?<!not in )nats", text)]
    assert not any("<b>$mine" in result._repr_html_() for result in results)
    assert (found.predicted_kl, explorer.predicted_kl, found.baselines[0].predicted_kl) == (None, None, None)
    assert found.score > 0
    assert not {"kl", "predicted_kl"} & {*own.to_frame(), *found.to_json(), *own.audit(1)}
    with pytest.raises(wb.WorkbenchError, match="not in nats"):
        wb.search(own, max_kl=0.1)

    report = wb.evaluate(llama, wb.quantize(llama, found.recipe, tmp_path / "out"), sensitivity=own)
    assert {result.predicted_kl for result in report.results} == {None}
    card = wb.model_card(report).text
    assert "was scored by" in card
    assert "have been changed" not in card


def test_trials_and_a_frontier_measure_kl_under_any_metric_in_a_study_of_its_own(sens, tmp_path):
    own, options = sens.with_metric("weight-error"), {"rounding": "rtn", "storage": tmp_path / "study.log"}
    ours, theirs = (wb.search(x, "6bpw", trials=2, **options) for x in (sens, own))
    assert ours.study.study_name != theirs.study.study_name
    assert (theirs.measured_kl > 0, theirs.predicted_kl) == (True, None)
    curve = wb.frontier(own, trials=2, **options)
    assert "predicted_kl" not in curve.to_frame()
    assert "predicted_kl" not in curve.recipe("6bpw").provenance
    assert wb.plots.frontier(curve).get_ylabel() == "KL, nats per token"


def test_it_is_saved_and_reopened_without_its_function(sens, tmp_path):
    own = sens.with_metric(squared_error)
    loaded = wb.Sensitivity.load(own.save(tmp_path / "own.npz"))
    pd.testing.assert_frame_equal(loaded.to_frame(), own.to_frame())
    recipe = wb.search(loaded, "6bpw", trials=0).recipe
    assert recipe == wb.search(own, "6bpw", trials=0).recipe
    (tmp_path / "far").mkdir()
    assert wb.explore(recipe.save(tmp_path / "far" / "recipe.json")).sensitivity.metric.name == "squared_error"
    with pytest.raises(wb.WorkbenchError, match="whose function a file does not hold"):
        wb.search(loaded, "6bpw", (3, 8), trials=0)
    named = wb.Sensitivity.load(sens.with_metric("output-error").save(tmp_path / "named.npz"))
    assert wb.search(named, "6bpw", (3, 8), trials=0).score > 0
    assert wb.analyze(sens.location, **SMALL).metric.name == "kl"


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (lambda layer: 1 / 0, "raised ZeroDivisionError on"),
        (lambda layer: layer.weight, r"returned an array of shape \[64, 128\] for"),
        (lambda layer: None, "returned a value of type NoneType for"),
        (lambda layer: float("nan"), "returned nan for"),
        (lambda layer: torch.tensor(-1.0), "returned -1.0 for"),
    ],
)
def test_a_faulty_function_gives_one_error_that_names_the_layer(sens, result, words):
    with pytest.raises(wb.WorkbenchError, match=f"{words} {DOWN}") as raised:
        sens.with_metric(lambda layer, rounded: result(layer) if layer.name == DOWN else 1.0)
    assert ("1 / 0" in "".join(traceback.format_exception(raised.value))) == words.startswith("raised")


def test_a_function_cannot_change_the_model_or_a_later_score(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    before = model.get_submodule(DOWN).weight.clone()
    own = wb.analyze(model, tokenizer=llama, **SMALL)
    spoiling = own.with_metric(lambda layer, rounded: layer.weight.sub_(rounded).square_().sum())
    assert torch.equal(model.get_submodule(DOWN).weight, before)
    np.testing.assert_allclose(
        scores(spoiling, "8-bit g64"), scores(own.with_metric("weight-error"), "8-bit g64"), 1e-4
    )


def test_a_data_free_analysis_takes_only_metrics_that_need_no_text(llama):
    estimate = wb.analyze(llama, data_free=True)
    assert wb.search(estimate.with_metric(squared_error), "6bpw").recipe.rounding == "rtn"
    for metric in ("output-error", lambda layer, rounded: layer.importance.sum()):
        with pytest.raises(wb.WorkbenchError, match="Analyze with text"):
            estimate.with_metric(metric)


# Explanations


@pytest.fixture(scope="module")
def planted(llama, tmp_path_factory):
    """Channel 7 of one layer gets inputs that are 40 times the others, and one of its weights is an outlier."""

    def plant(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][7] *= 40
        tensors[f"{DOWN}.weight"][5, 20] = 3.0

    return wb.analyze(tiny.altered(llama, tmp_path_factory.mktemp("planted") / "model", plant), **SMALL)


def test_an_explanation_finds_what_was_planted(planted):
    found = planted.explain("layers.1.mlp.down_proj")
    assert (found.channels["channel"][0], found.channels["share"][0] > 0.5) == (7, True)
    assert found.channels["input_rms"].idxmax() == 0
    outlier = found.outliers.iloc[0]
    assert (outlier["row"], outlier["channel"], outlier["weight"], found.rows["row"][0]) == (5, 20, 3.0, 5)
    assert outlier["zeroed"] > 0.9
    for frame in (found.channels, found.rows, found.tokens, found.outliers):
        assert frame["share"].is_monotonic_decreasing
    assert (found.channels["share"].sum(), found.rows["share"].sum()) == pytest.approx((1, 1))

    model, inputs = transformers.AutoModelForCausalLM.from_pretrained(planted.location, dtype=torch.float32), []
    model.get_submodule(DOWN).register_forward_pre_hook(lambda _, given: inputs.append(given[0].norm(dim=2)))
    tokens, top = planted.text["calibration"].tokens, found.tokens.iloc[0]
    model(torch.tensor(tokens).long())
    assert inputs[0][top["sequence"], top["position"]] > inputs[0].quantile(0.8)
    assert top["token"] == tiny.tokenizer().decode(tokens[top["sequence"], top["position"]])
    assert f"⟦{top['token']}⟧" in top["context"]


def test_an_explanation_displays_with_its_tokens_as_text_and_works_without_the_model(planted, analyses, tmp_path):
    found = planted.explain(DOWN)
    marked = replace(found, tokens=found.tokens.assign(context="<img src=x> $a_b$\n"))
    assert "&lt;img src=x&gt;" in marked._repr_html_()
    assert "<img src=x> $a_b$↵" in repr(marked)
    assert len(wb.plots.explanation(found, theme="dark").figure.axes) == 3

    alone = wb.Sensitivity.load(replace(planted, location=str(tmp_path / "gone")).save(tmp_path / "s.npz")).explain(
        DOWN
    )
    assert (alone.channels["channel"][0], len(alone.outliers)) == (7, 0)
    assert list(alone.tokens["position"]) == list(found.tokens["position"])
    assert "not at hand" in alone._repr_html_()
    for family, layer in (("qwen3_moe", "layers.1.mlp.experts.2.down_proj"), ("tied", "embed_tokens")):
        assert len(analyses(family).explain(layer).tokens) == 32
    with pytest.raises(wb.WorkbenchError, match="matches 3 layers"):
        planted.explain("down_proj")


# Ablations


@pytest.mark.parametrize("text", [None, tiny.TEXT, {"a": (tiny.TEXT[:5000], 3), "b": (tiny.TEXT[5000:], 1)}])
def test_the_test_text_depends_on_neither_the_seed_nor_the_samples(llama, text):
    found = [wb.analyze(llama, text, samples, 32, seed=seed) for samples, seed in ((4, 0), (8, 0), (8, 5), (40, 1))]
    for own in found:
        np.testing.assert_array_equal(own.text["test"].tokens, found[0].text["test"].tokens)
        fitted = {row.tobytes() for part in own.fitted_text for row in part.tokens}
        assert fitted.isdisjoint(row.tobytes() for row in own.text["test"].tokens)
    assert not np.array_equal(found[1].text["calibration"].tokens, found[2].text["calibration"].tokens)
    recipes = [wb.search(own, "6bpw", rounding="rtn", trials=0).recipe for own in found]
    reports = [wb.evaluate(llama, recipe, baselines=False) for recipe in recipes]
    assert all(report.proof.proven and report.source.loss == reports[0].source.loss for report in reports)
    compared = wb.compare(llama, recipes[0], *([found[1]] if text else []), seq_len=None if text else 32, prompts=[])
    assert compared.source_loss == pytest.approx(reports[0].source.loss)


@pytest.mark.parametrize("text", [None, tiny.TEXT])
def test_another_model_is_analysed_on_the_very_tokens(llama, tmp_path, text):
    base, tuned = wb.analyze(llama, text, 8, 32), tiny.build("llama", tmp_path / "tuned", seed=1)
    other = wb.analyze(tuned, text=base)
    assert other.key == wb.analyze(tuned, base.save(tmp_path / "base.npz")).key != base.key
    for split, sequences in base.text.items():
        np.testing.assert_array_equal(other.text[split].tokens, sequences.tokens)
    report = wb.run(tuned, "6bpw", out=tmp_path / "out", text=base, rounding="weighted", trials=0)
    assert (report.proof.proven, len(report.domains)) == (True, 16)
    assert "itself" not in (report.checkpoint / "README.md").read_text().replace("checkpoint itself", "").replace(
        "by itself", ""
    )

    both = pd.concat([base.to_frame(), other.to_frame(), base.with_metric("weight-error").to_frame()])
    assert not both.duplicated(["model", "metric", "layer", "scheme"]).any()
    assert set(both["samples"]) == {8}
    with pytest.raises(wb.WorkbenchError, match="Leave out --samples"):
        wb.analyze(tuned, base, samples=4)

    words = json.loads((tuned / "tokenizer.json").read_text())
    vocabulary = words["model"]["vocab"]
    words["model"]["vocab"] = dict(zip(vocabulary, [0, 1, *reversed([*vocabulary.values()][2:])], strict=True))
    (shutil.copytree(tuned, tmp_path / "other") / "tokenizer.json").write_text(json.dumps(words))
    with pytest.raises(wb.WorkbenchError, match="another tokenizer"):
        wb.analyze(tmp_path / "other", base)


def test_the_map_of_a_difference_is_red_where_the_first_is_more_fragile(sens, analyses):
    plain = sens.with_metric(squared_error)
    late = sens.with_metric(lambda x, rounded: squared_error(x, rounded) * (9 if x.name == DOWN else 1), "late")
    ax = wb.plots.sensitivity_map(late, against=plain)
    cells = zip(ax.collections[0].get_paths(), ax.collections[0].get_facecolor(), strict=True)
    assert [tuple(path.vertices[0] + 0.5) for path, (red, _, blue, _) in cells if red > blue + 0.1] == [(1, 6)]
    with pytest.raises(wb.WorkbenchError, match="different architectures"):
        wb.plots.sensitivity_map(sens, against=analyses("tied"))
