"""Figures are tied to weights by content, and a second run loses nothing of the user's."""

import json
import shutil

import pytest

import workbench as wb
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}
QUICK = SMALL | {"trials": 0, "rounding": "rtn"}


@pytest.fixture(autouse=True)
def no_images(monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")


@pytest.fixture
def twins(llama, tmp_path):
    """Two fine-tunes that differ in one layer, in folders of the same name."""

    def trained(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 2

    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    return shutil.copytree(llama, tmp_path / "one" / "final"), tiny.altered(llama, tmp_path / "two" / "final", trained)


def test_a_report_does_not_answer_for_weights_that_were_written_after_it(twins, tmp_path):
    report = wb.evaluate(twins[0], wb.quantize(twins[0], "w4a16", tmp_path / "out"), **SMALL, baselines=False)
    wb.quantize(twins[1], "w4a16", tmp_path / "out")
    assert wb.Recipe.load(tmp_path / "out").to_json() == report.recipe.to_json()
    with pytest.raises(wb.WorkbenchError, match="written again after this report"):
        wb.model_card(report)
    wb.quantize(twins[0], "w4a16", tmp_path / "out")
    assert wb.model_card(report).path.exists()


def test_a_card_finds_its_own_files_in_a_comparison_and_no_rival_of_equal_size(twins, tmp_path):
    ours, rival = (wb.quantize(model, "w4a16", model.parent / "out") for model in twins)
    report = wb.evaluate(twins[0], ours, **SMALL, baselines=False)
    with pytest.raises(wb.WorkbenchError, match="is not in the comparison"):
        wb.model_card(report, comparison=wb.compare(twins[0], {"rival": rival}, **SMALL, prompts=[]))
    with pytest.raises(wb.WorkbenchError, match="of other weights"):
        wb.model_card(report, comparison=wb.compare(twins[1], {"ours": ours}, **SMALL, prompts=[]))
    moved = shutil.copytree(ours, tmp_path / "moved")
    both = wb.compare(twins[0], {"a rival": rival, "mine": moved}, **SMALL, prompts=[])
    assert "This checkpoint is **mine**" in wb.model_card(report, comparison=both).text
    assert (ours.path / "workbench_card" / "comparison.png").exists()
    wb.model_card(report)
    assert not (ours.path / "workbench_card" / "comparison.png").exists()


def test_an_overlay_goes_by_the_weights_and_not_by_their_folders_name(twins, tmp_path):
    compared = wb.compare(twins[0], wb.quantize(twins[0], "w4a16", tmp_path / "out"), **SMALL, prompts=[])
    wb.explore(wb.analyze(shutil.copytree(twins[0], tmp_path / "renamed"), **SMALL)).overlay(compared)
    with pytest.raises(wb.WorkbenchError, match="of other weights"):
        wb.explore(wb.analyze(twins[1], **SMALL)).overlay(compared)


def test_a_second_family_joins_the_first(llama, tmp_path):
    wb.run(llama, ["6bpw"], out=tmp_path, repo_id="me/tiny", **QUICK)
    second = wb.run(llama, ["7bpw"], out=tmp_path, **QUICK)
    wb.model_card(second)
    family = wb.Family.load(tmp_path)
    assert (set(family.reports), family.repo_id) == ({"autoround-6bpw", "autoround-7bpw"}, "me/tiny")
    wb.run(llama, ["8bpw"], out=tmp_path, **QUICK | {"text": tiny.OTHER_TEXT})
    assert len(json.loads((tmp_path / "family.json").read_text())["members"]) == 3
    assert "autoround-7bpw" in wb.model_card(family.reports["autoround-6bpw"]).text


def test_an_edited_recipe_is_kept_and_an_untouched_one_is_replaced(llama, tmp_path):
    for budget in ("6bpw", "7bpw"):
        wb.run(llama, budget, out=tmp_path, **QUICK)
    assert not list(tmp_path.glob("recipe.edited*"))
    edited = (tmp_path / "recipe.json").read_text().replace('"rtn"', '"weighted"')
    (tmp_path / "recipe.json").write_text(edited)
    with pytest.warns(wb.WorkbenchWarning, match="kept as recipe.edited.json"):
        wb.run(llama, "7bpw", out=tmp_path, **QUICK)
    assert (tmp_path / "recipe.edited.json").read_text() == edited


@pytest.mark.parametrize("change", ["none", "target", "widths"])
def test_a_card_offers_the_search_only_if_that_gives_these_weights(llama, sens, tmp_path, change):
    data = wb.search(sens, "6bpw", rounding="rtn", trials=0, group_sizes=(32,), head=False).recipe.to_json()
    if change == "widths":  # Two layers of one shape swap their widths, so the size stays.
        assignment = wb.Recipe.load(data).fitted(sens.layout).assignment
        names = [f"model.layers.{block}.mlp.down_proj" for block in (0, 1)]
        assert assignment[names[0]] != assignment[names[1]]
        data["extra_config"] |= {name: {"bits": assignment[other].bits} for name, other in (names, names[::-1])}
    target = "mlx" if change == "target" else None
    report = wb.run(llama, recipe=data, target=target, out=tmp_path, eval_text=tiny.OTHER_TEXT, samples=2, seq_len=32)
    card = (report.checkpoint / "README.md").read_text()
    assert ("workbench run" in card) == ("changed since that search" not in card) == (change == "none")
    if change == "widths":
        assert report.results[0].bytes == data["provenance"]["bytes"]
