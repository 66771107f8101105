"""`--capability`: the oldest GPU to serve reaches every stage, and is recorded only when it is raised."""

import json

import pytest

import workbench as wb
from workbench.display.card.body import reproducing
from workbench.searching.space import Constraints
from workbench.searching.studies import problem_of
from workbench.targets.loading import capability_from


@pytest.mark.parametrize("given", [9, 9.0, "9", " 9.0", 90, "90", "sm_90", "SM90", "sm_90a"])
def test_a_capability_is_read_in_its_usual_forms(given):
    assert capability_from(given) == 9.0
    assert [capability_from(other) for other in (10, 100, "sm_89", 8.6, "12.0")] == [10.0, 10.0, 8.9, 8.6, 12.0]


@pytest.mark.parametrize("given", ["A100", "", 0, -8, 8.5, 900, float("nan"), True, [8, 0], 7.5, "sm_75"])
def test_nonsense_and_older_gpus_are_refused(llama, given):
    with pytest.raises(wb.WorkbenchError, match=r"compute capability .* an A100 is 8\.0"):
        wb.inspect(llama, capability=given)


def test_the_default_leaves_recipes_and_studies_as_they_were(sens):
    usual, stated = (wb.search(sens, "6bpw", trials=0, **more).recipe for more in ({}, {"capability": "sm_80"}))
    assert "capability" not in json.dumps(usual.to_json())
    assert stated == usual
    assert usual.changed(capability=9).changed(capability=8).provenance == usual.provenance
    assert "capability" not in problem_of(sens, Constraints(), "rtn")
    assert problem_of(sens, Constraints(capability=9.0), "rtn")["capability"] == 9.0


def test_a_raised_floor_travels_with_the_recipe(llama, sens, tmp_path):
    found = wb.search(sens, "6bpw", rounding="rtn", trials=0, capability="sm_89")
    recipe = wb.Recipe.load(wb.quantize(llama, found.recipe.save(tmp_path / "recipe.json"), tmp_path / "out"))
    assert recipe.fitted(sens.layout).target.rules.capability == recipe.provenance["capability"] == 8.9
    assert "--capability 8.9" in " ".join(reproducing(recipe, "model"))
    assert wb.explore(found).recipe.capability == wb.search(sens, start=recipe, trials=0).recipe.capability == 8.9
    assert wb.explore(found, capability=90).recipe.capability == 9.0


def test_the_commands_take_it(workbench, llama, tmp_path):
    assert workbench("quantize", llama, "--recipe w4a16 --out out --capability sm_90")[0] == 0
    assert wb.Recipe.load(tmp_path / "out").capability == 9.0
    for command in (("inspect", llama), ("check out",), ("export w4a16 --out x.json",), ("run", llama, "--out y")):
        assert "compute capability 'new'" in workbench(*command, "--capability new")[0]
