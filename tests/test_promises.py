"""What users stored with a release opens in every later one. Never change a sample: add the next version's."""

import shutil
from pathlib import Path

import optuna
import pytest

import workbench as wb
from workbench.evaluation import report
from workbench.recipe import recipe
from workbench.searching import studies
from workbench.sensitivity import storage

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("module", [recipe, storage, studies, report])
def test_every_version_of_every_format_has_a_sample(module):
    name = module.FORMAT.removeprefix("workbench-")
    assert len(list(SAMPLES.glob(f"{name}-v*"))) == module.FORMAT_VERSION


def test_version_1_sensitivities_give_the_stored_recipe():
    stored, sens = wb.Recipe.load(SAMPLES / "recipe-v1.json"), wb.Sensitivity.load(SAMPLES / "sensitivity-v1.npz")
    assert (stored.rounding, stored.provenance["budget"], len(sens.text["calibration"])) == ("gptq", "6bpw", 8)
    assignment = stored.fitted(sens.layout).assignment
    assert sens.total_kl(assignment, "gptq") == pytest.approx(stored.provenance["measured_kl"], rel=1e-3)
    assert wb.search(sens, "6bpw", trials=0).recipe.export() == stored.export()


def test_version_1_report():
    loaded = wb.Report.load(SAMPLES / "report-v1.json")
    assert loaded.recipe.layer_map == wb.Recipe.load(SAMPLES / "recipe-v1.json").layer_map
    assert len(loaded.to_frame(by_domain=True)) == 4 * 5
    assert loaded.verdict(loaded.results[1]) == "better"


def test_version_1_study(tmp_path):
    opened = studies.open_storage(shutil.copy(SAMPLES / "study-v1.log", tmp_path))
    stored = optuna.load_study(study_name=None, storage=opened)
    with studies.quiet_optuna():
        resumed = studies.open_study(opened, stored.user_attrs["problem"], stored.metric_names, seed=0)
    assert resumed.study_name == stored.study_name
    assert len(studies.finished(resumed)) == 3


def test_the_shipped_recipes_load_and_pass_their_targets_rules():
    paths = list((Path(__file__).parents[1] / "recipes").glob("*.recipe.json"))
    assert paths
    assert all(wb.check(path).ok for path in paths)
