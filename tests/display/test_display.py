import html
import re
from dataclasses import replace

import pytest
from tqdm import notebook

import workbench as wb
from workbench.display import markup, style
from workbench.display.html import _RENDERERS
from workbench.evaluation.measurement import Interval
from workbench.recipe.provenance import recorded_kl
from workbench.util.console import HtmlRepr, Table, progress_bar

NAME = "<img src=x> **$a_b$**"


@pytest.fixture(scope="module")
def results(llama, sens, tmp_path_factory):
    """One of every result, of a model whose name is markup."""
    folder = tmp_path_factory.mktemp("results")
    (model := folder / NAME).symlink_to(llama)
    named = replace(sens, layout=replace(sens.layout, name=NAME))
    found = wb.search(named, "5.5bpw", rounding="rtn", trials=1)
    checkpoint = wb.quantize(model, found.recipe, folder / f"{NAME} quantized")
    report = replace(wb.evaluate(model, checkpoint, sensitivity=sens), model=NAME)
    explorer = wb.explore(found)
    explorer.pin("model.layers.2.mlp.down_proj", 8)
    recipe = replace(found.recipe, provenance={**found.recipe.provenance, "model": NAME})
    made = [named, found, recipe, checkpoint, report, wb.model_card(report), wb.check(checkpoint)]
    made += [wb.frontier(named, rounding="rtn", trials=2), explorer.price, explorer.why("model.layers.0.mlp.up_proj")]
    made += [sens.explain("model.layers.0.mlp.up_proj")]
    made += [wb.Family(folder, {"autoround-5.5bpw": report}), wb.publish(report, "me/model")]
    made += [wb.compare(model, checkpoint, samples=2, seq_len=32).model_copy(update={"model": NAME})]
    return {type(result).__name__: result for result in (*made, wb.inspect(model))}


def test_every_result_has_a_display_of_its_own(results):
    assert {kind.__name__ for kind in HtmlRepr.__subclasses__()} == results.keys() == _RENDERERS.keys()


@pytest.mark.parametrize("kind", _RENDERERS)
def test_a_display_is_short_repeatable_and_keeps_names_as_text(results, kind):
    shown = results[kind]._repr_html_()
    assert shown == results[kind]._repr_html_()
    assert "<img src=x" not in shown
    assert "<script" not in shown
    assert "$a_b$" not in re.sub("(?s)<pre>.*?</pre>", "", shown)  # MathJax would typeset it.
    assert len(repr(results[kind]).splitlines()) < 30
    if kind not in ("Check", "Why", "Price", "Inspection", "Explanation", "Publication"):
        assert NAME in html.unescape(shown.replace("<span>", "").replace("</span>", ""))


def test_a_layer_name_is_text_too():
    layers = {"<b>x</b>": {"bits": 8}}
    recipe = wb.Recipe.load({"format": "workbench-recipe", "format_version": 1, "bits": 4, "extra_config": layers})
    assert "&lt;b&gt;x&lt;/b&gt;" in recipe._repr_html_()


def test_many_experts_appear_as_a_summary(analyses):
    with pytest.warns(wb.WorkbenchWarning, match="No calibration token"):
        shown = analyses("many_experts")._repr_html_()
    assert "saw none" in shown
    assert "experts.47" not in shown


def test_only_work_that_fails_leaves_its_bar_in_a_notebook(monkeypatch):
    monkeypatch.setattr("tqdm.auto.tqdm", notebook.tqdm)
    with progress_bar("Stops early", 5, "trial", shown=True) as early:
        early.update()
    with pytest.raises(KeyError), progress_bar("Fails", 5, "trial", shown=True) as failed:
        raise KeyError
    assert [bar.container.children[1].bar_style for bar in (early, failed)] == ["", "danger"]


def test_long_tables_are_cut():
    shown = markup.table(Table(("n",), [(n,) for n in range(20_000)]))
    assert shown.count("<td") == markup.MAX_ROWS
    assert "and 19,960 more" in shown


def test_a_figure_is_rounded_once_and_reads_the_same_from_a_recipe():
    assert {style.nats(value) for value in (0.032948, recorded_kl(0.032948))} == {"0.0329"}
    assert (recorded_kl(0.032912), style.nats(0.09996)) == (0.03291, "0.100")


def test_numbers_keep_three_digits_and_errors_match_them():
    assert [style.nats(value) for value in (0, 0.04216, 12.34, 3.216e-6)] == ["0", "0.0422", "12.3", "3.22e-06"]
    assert style.with_error(0.04216, 0.0013) == "0.0422 ± 0.0013"
    assert style.with_error(3.2e-6, 4e-7) == "(3.20 ± 0.40)e-06"
    assert Interval(0.01, -0.002, 0.022).text("+") == "+0.0100 [-0.0020, +0.0220]"
