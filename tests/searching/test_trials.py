"""The Optuna studies."""

import optuna
import pytest
import torch

import workbench as wb
from tests.support import tiny
from tests.support.layers import factor_of, fed_back
from workbench.schemes.factors import factorise_rows
from workbench.schemes.grids import SymmetricGrid
from workbench.schemes.scheme import Scheme
from workbench.searching.evaluator import TrialEvaluator


def values(study):
    return [(trial.params, trial.intermediate_values) for trial in study.trials]


@pytest.fixture(scope="module")
def found(sens):
    return wb.search(sens, "5.5bpw", trials=5)


def test_trial_0_is_the_knapsack_and_every_trial_keeps_the_budget(sens):
    found = wb.search(sens, "5.5bpw", rounding="rtn", trials=5)
    plain = wb.search(sens, "5.5bpw", rounding="rtn", trials=0)
    assert isinstance(found.study, optuna.Study)
    assert found.study.trials[0].user_attrs == pytest.approx(
        {"planned": 0, "bytes": plain.size.bytes, "predicted_kl": plain.predicted_kl}, rel=1e-3
    )
    assert max(trial.user_attrs["bytes"] for trial in found.study.trials) <= plain.recipe.provenance["budget_bytes"]
    assert len({str(trial.params) for trial in found.study.trials}) == 5


@pytest.mark.parametrize("rounding", ["rtn", "weighted", "gptq"])
def test_the_search_measures_what_is_written(sens, llama, tmp_path, rounding):
    from workbench.model.checkpoint_weights import CheckpointWeights
    from workbench.model.divergence import Reference

    found = wb.search(sens, "5.5bpw", rounding=rounding, trials=2)
    written = CheckpointWeights(wb.quantize(llama, found.recipe, tmp_path / "out").path, tiny.opened(llama))
    kl = Reference(tiny.opened(llama).runner, sens.text["confirmation"]).compare(written).kl.mean()
    assert kl == pytest.approx(found.measured_kl, rel=1e-3)
    assert found.sensitivity.total_kl(written.assignment, rounding) == pytest.approx(kl, rel=1e-3)
    assert found.predicted_kl == pytest.approx(kl, rel=0.5)


def test_a_winner_that_loses_on_fresh_text_gives_way_to_trial_0(sens, monkeypatch):
    real, seen = TrialEvaluator.sequences, {}

    def misleading(self, assignment, split="validation", cache=True):
        """On validation text, each new recipe looks better than the last."""
        order = seen.setdefault(frozenset(assignment.items()), len(seen))
        return (kl * (0.5 if split == "validation" else 2.0) ** order for kl in real(self, assignment, split))

    monkeypatch.setattr(TrialEvaluator, "sequences", misleading)
    found = wb.search(sens, "5.5bpw", rounding="rtn", trials=6)
    assert found.study.best_trial.number > 0
    assert found.recipe.provenance["winning_trial"] == 0
    assert found.recipe.layer_map == wb.search(sens, "5.5bpw", rounding="rtn", trials=0).recipe.layer_map


def test_poor_trials_are_pruned(llama):
    from tests.support import tiny

    sens = wb.analyze(llama, tiny.TEXT, samples=32, seq_len=32)
    study = wb.search(sens, "5.5bpw", rounding="rtn", trials=14).study
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert pruned
    assert all(len(trial.intermediate_values) < 8 for trial in pruned)


@pytest.mark.parametrize("file", ["study.db", "study.log"])
def test_a_stored_study_resumes_and_another_problem_does_not_join_it(sens, tmp_path, file):
    options = {"rounding": "rtn", "storage": tmp_path / file}
    first = values(wb.search(sens, "5.5bpw", trials=3, **options).study)
    resumed = wb.search(sens, "5.5bpw", trials=5, **options).study
    assert (len(resumed.trials), values(resumed)[:3]) == (5, first)
    assert len(wb.search(sens, "6.5bpw", trials=1, **options).study.trials) == 1
    if file == "study.db":
        assert len(optuna.load_study(study_name=resumed.study_name, storage=f"sqlite:///{tmp_path / file}").trials) == 5


def test_stopping_and_interrupting_keep_finished_trials(sens):
    def interrupt(study, trial):
        if trial.number == 1:
            raise KeyboardInterrupt

    stopped = wb.search(sens, "5.5bpw", rounding="rtn", trials=9, on_trial=lambda _, trial: trial.number == 2)
    assert stopped.recipe.provenance["trials"] == 3
    with pytest.warns(wb.WorkbenchWarning, match="2 finished trials"):
        assert wb.search(sens, "5.5bpw", rounding="rtn", trials=9, on_trial=interrupt).measured_kl > 0


def test_a_cap_holds_for_measured_kl(sens, found):
    capped = wb.search(sens, max_kl=found.measured_kl / 2, trials=2)
    assert capped.measured_kl <= found.measured_kl / 2
    assert found.size.bytes < capped.size.bytes < wb.search(sens, "9bpw", trials=0).size.bytes


def test_a_starting_recipe_is_trial_1(sens):
    start = wb.search(sens, "6bpw", trials=0, pins={"layers.2.mlp": 8, "layers.0": 4})
    study = wb.search(sens, start.size.bytes, trials=2, start=start.recipe).study
    assert study.trials[1].user_attrs["bytes"] == start.size.bytes
    assert study.trials[1].user_attrs["predicted_kl"] > study.trials[0].user_attrs["predicted_kl"]


def test_the_frontier_gives_a_recipe_for_any_size(sens):
    frontier = wb.frontier(sens, bits=(3, 4, 8), trials=8)
    best = frontier.to_frame().query("best")
    assert len(frontier.study.directions) == 2
    assert len(best) >= 5
    plain = frontier.to_frame().query("planned == planned")  # The knapsack's own, from the smallest to the widest.
    assert plain["bytes"].iloc[0] == wb.search(sens, max_kl=1e9, bits=(3, 4, 8), trials=0).size.bytes
    assert plain["measured_kl"].iloc[0] > 100 * plain["measured_kl"].iloc[-1]
    between = int(best["bytes"].iloc[1:3].mean())
    facts = frontier.recipe(between).provenance
    assert facts["bytes"] <= between
    assert best["measured_kl"].iloc[3] < facts["predicted_kl"] < best["measured_kl"].iloc[0]


def test_searching_is_quiet_and_leaves_its_arguments_and_optuna_alone(sens, found, capfd):
    level = optuna.logging.get_verbosity()
    assert wb.search(sens, "5.5bpw", trials=5).recipe == found.recipe
    assert (sens.kl_ratios, sens.corrections, optuna.logging.get_verbosity()) == ({}, {}, level)
    assert capfd.readouterr() == ("", "")


def test_two_sided_rounding_lowers_the_loss_under_correlated_outputs():
    torch.manual_seed(0)
    grid, weight, x = SymmetricGrid(Scheme(4, 32)), torch.randn(64, 96), torch.randn(4000, 96) @ torch.randn(96, 96)
    g = torch.randn(4000, 6) @ torch.randn(6, 64) + 0.3 * torch.randn(4000, 64)
    results = [
        fed_back(weight, grid, factor_of(x.T @ x), rows) for rows in (None, factorise_rows((g.T @ g)[None], 0.15))
    ]
    one, two = ((g @ (result.values() - weight) @ x.T).square().mean() for result in results)
    assert two < 0.6 * one


def test_gptq_writes_the_same_when_the_cached_gradients_are_gone(llama, tmp_path, monkeypatch):
    written = []
    for cache in (True, False):
        monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / str(cache)))
        sens = wb.analyze(llama, tiny.TEXT, samples=8, seq_len=32, cache=cache)
        assert bool(list(tmp_path.glob(f"{cache}/bulk/*/gradients/*"))) == cache
        out = wb.quantize(
            llama,
            {"bits": 4, "group_size": 32, "extra_config": {}},
            tmp_path / "out",
            rounding="gptq",
            sensitivity=sens,
        ).path
        written.append((out / "model.safetensors").read_bytes())
    assert written[0] == written[1]
