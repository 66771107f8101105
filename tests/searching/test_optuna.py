"""The study behaves as people who know Optuna expect."""

import optuna
import pytest
import torch

import workbench as wb
from tests.support import tiny
from tests.support.real_loader import TOKENS

OPTIONS = {"budget": "5bpw", "bits": (3, 4, 8), "rounding": "rtn"}


@pytest.fixture(scope="module")
def sens(llama, private_cache):
    return wb.analyze(llama, tiny.TEXT, 32, 32)


def states(found):
    return [trial.state.name for trial in found.study.trials]


def test_a_given_number_of_trials_is_run_under_the_given_pruner(sens):
    assert states(wb.search(sens, trials=12, pruner=optuna.pruners.NopPruner(), **OPTIONS)) == ["COMPLETE"] * 12
    found = wb.search(sens, trials=3, pruner=optuna.pruners.ThresholdPruner(upper=1e-9), **OPTIONS)
    assert states(found) == ["COMPLETE", "PRUNED", "PRUNED"]
    first = found.study.trials[0]
    assert first.intermediate_values[7] == first.value
    with pytest.raises(wb.WorkbenchError, match="no Optuna pruner"):
        wb.search(sens, pruner="median", **OPTIONS)


@pytest.mark.parametrize("memory", [None, "1kB"])
@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_an_objective_keeps_the_model_of_its_trial_whose_recipe_can_be_had(sens, llama, memory):
    kept = []

    def objective(model):
        kept.append(model)
        return model(input_ids=TOKENS).logits.square().mean()

    found = wb.search(sens, trials=4, objective=objective, max_memory=memory, **OPTIONS)
    assert len({trial.value for trial in found.study.trials}) > 1
    for trial, model in zip(found.study.trials, kept, strict=True):
        recipe = found.recipe_of(trial)
        assert recipe.size(llama).bytes == trial.user_attrs["bytes"]
        with torch.no_grad():
            for own in (model, wb.simulate(llama, recipe)):
                assert float(own(input_ids=TOKENS).logits.square().mean()) == pytest.approx(trial.value, rel=1e-5)
    assert found.recipe_of(found.recipe.provenance["winning_trial"]) == found.recipe
    with pytest.raises(wb.WorkbenchError, match="no trial 9"):
        found.recipe_of(9)


def test_a_frontiers_trial_gives_its_recipe(sens, llama):
    curve = wb.frontier(sens, trials=3, rounding="rtn")
    assert [curve.recipe_of(trial).size(llama).bytes for trial in curve.study.trials] == [
        trial.values[0] for trial in curve.study.trials
    ]


def test_parameters_have_names_that_optunas_plots_do_not_cut(analyses):
    for family in ("llama", "deepseek_v3"):
        names = wb.search(analyses(family), trials=1, **OPTIONS).study.trials[0].params
        assert max(map(len, names)) < 24 if family != "llama" else max(map(len, names)) < 20
        assert {"early blocks cost", "3-bit cost", "down cost"} <= names.keys()
        assert any(name.startswith("block ") for name in names)


def test_a_resumed_study_goes_on_as_one_that_was_never_stopped(sens, tmp_path):
    wb.search(sens, trials=4, storage=tmp_path / "study.log", **OPTIONS)
    resumed, whole = (wb.search(sens, trials=6, storage=own, **OPTIONS) for own in (tmp_path / "study.log", None))
    assert [trial.params for trial in resumed.study.trials] == [trial.params for trial in whole.study.trials]
