"""What trials minimise besides mean KL, and when they stop."""

import math

import numpy as np
import optuna
import pytest
import torch
from optuna.trial import TrialState

import workbench as wb
from tests.support import real_loader, tiny
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.searching.studies import why_stop

SEARCH = {"budget": "5.5bpw", "rounding": "rtn", "head": False}


@pytest.fixture(scope="module")
def two_domains(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("domains")
    (folder / "words.txt").write_text(tiny.TEXT)
    (folder / "numbers.txt").write_text(" ".join(str(number**2) for number in range(900)))
    return wb.analyze(llama, [folder / "words.txt", folder / "numbers.txt"], samples=16, seq_len=32)


def written_kl(llama, found, folder):
    """By token, on the confirmation text."""
    model, path = tiny.opened(llama), wb.quantize(llama, found.recipe, folder).path
    return Reference(model.runner, found.sensitivity.text["confirmation"]).compare(CheckpointWeights(path, model)).kl


def test_worst_domain_reports_the_written_checkpoints_worst_domain(two_domains, llama, tmp_path):
    found = wb.search(two_domains, objective="worst-domain", trials=5, **SEARCH)
    kl, domains = written_kl(llama, found, tmp_path / "out"), np.array(two_domains.text["confirmation"].domains)
    facts, first = found.recipe.provenance, found.study.trials[0]
    assert facts["objective_value"] == pytest.approx(max(kl[domains == d].mean() for d in set(domains)), rel=1e-3)
    assert facts["objective_value"] <= facts["knapsack_value"]
    by_domain = first.user_attrs["kl_by_domain"]
    assert first.value == max(by_domain.values())
    weights = found.study.trials[1].params
    assert (
        weights[f"{max(by_domain, key=by_domain.get)} weight"]
        == 1
        > weights[f"{min(by_domain, key=by_domain.get)} weight"]
    )


def test_p99_reports_the_written_checkpoints_tail(sens, llama, tmp_path):
    found = wb.search(sens, objective="p99", trials=3, **SEARCH)
    tail = np.quantile(written_kl(llama, found, tmp_path / "out"), 0.99)
    assert found.recipe.provenance["objective_value"] == pytest.approx(tail, rel=1e-3)
    assert tail > 2 * found.measured_kl


def test_a_users_function_sees_the_quantized_model_and_steers_the_search(sens, llama, tmp_path):
    source = {name: tensor.float() for name, tensor in tiny.tensors_of(llama).items()}

    def error_in_the_last_block(model):
        assert model(input_ids=real_loader.TOKENS).logits.isfinite().all()
        own = [(name, tensor) for name, tensor in model.state_dict().items() if ".layers.2." in name]
        return sum((tensor - source[name]).square().sum() for name, tensor in own)

    found = wb.search(sens, objective=error_in_the_last_block, trials=14, **SEARCH)
    facts, model = found.recipe.provenance, tiny.opened(llama)
    assert facts["objective"] == "error_in_the_last_block(model)"
    assert facts["objective_value"] < 0.95 * facts["knapsack_value"]
    written = CheckpointWeights(wb.quantize(llama, found.recipe, tmp_path / "out").path, model)
    with model.runner.using(written), torch.no_grad():
        assert error_in_the_last_block(model.runner.whole()) == pytest.approx(facts["objective_value"], rel=1e-3)


@pytest.mark.parametrize(("fault", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: math.nan, "returned nan")])
def test_a_failing_objective_costs_its_trial_and_keeps_the_study(sens, tmp_path, fault, cause):
    calls = []

    def score(model):
        calls.append(None)
        return fault() if len(calls) == 2 else 1 / len(calls)

    with pytest.warns(wb.WorkbenchWarning, match=f"Trial 1 failed: score.*{cause}"):
        found = wb.search(sens, objective=score, trials=4, storage=tmp_path / "study.db", **SEARCH)
    stored = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path / 'study.db'}").trials
    assert [trial.state == TrialState.FAIL for trial in stored] == [False, True, False, False]
    assert cause in stored[1].user_attrs["failure"]
    assert found.recipe.provenance["winning_trial"] == 3


def test_an_objective_that_always_fails_stops_soon_with_the_plain_knapsack(sens):
    with pytest.warns(wb.WorkbenchWarning, match="failed"):
        found = wb.search(sens, objective=lambda model: model.nothing, **SEARCH)
    assert len(found.study.trials) == 3
    assert found.recipe.layer_map == wb.search(sens, trials=0, **SEARCH).recipe.layer_map
    assert "every one failed" in repr(found)
    assert "AttributeError" in repr(found)


def test_each_objective_has_a_study_of_its_own(sens, tmp_path):
    aims = ("mean", "p99", lambda model: 1.0, lambda model: 2.0)
    studies = [wb.search(sens, objective=aim, trials=1, storage=tmp_path / "s.db", **SEARCH).study for aim in aims]
    assert len({study.study_name for study in studies}) == 4


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"objective": "median"}, "Use one of mean, worst-domain, p99"),
        ({"objective": "worst-domain"}, "at least two domains"),
        ({"objective": "p99", "trials": 0}, "Leave out --trials 0"),
        ({"sampler": "random"}, "no Optuna sampler"),
    ],
)
def test_a_bad_objective_or_sampler_is_refused(sens, asked, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.search(sens, **SEARCH, **asked)


def test_the_given_sampler_proposes_the_trials_after_the_planned_ones(sens):
    class Highest(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            return getattr(distribution, "high", None) or distribution.choices[0]

    last = wb.search(sens, sampler=Highest(), trials=3, **SEARCH).study.trials[2]
    assert {value for name, value in last.params.items() if name.endswith(" cost")} == {2.0}


def test_trials_stop_and_say_why_when_no_gain_is_in_sight_and_a_rerun_adds_none(sens, tmp_path):
    options = SEARCH | {"objective": lambda model: 1.0, "storage": tmp_path / "study.db"}
    found = wb.search(sens, **options)
    assert len(found.study.trials) == 8
    assert "stopped early: none was 1% better than the first" in repr(found)
    assert len(wb.search(sens, **options).study.trials) == 8


def test_trials_go_on_while_they_gain():
    def reason(*values):
        trials = [optuna.trial.create_trial(value=value) for value in values]
        return why_stop(trials, planned=2, patient=False)

    assert reason(1, 1, 1) is None
    assert "no gain is in sight" in reason(1, 1, 0.995, 1)
    assert reason(1, 1, 0.9, *[1] * 5) is None
    assert "the last 6 did not improve" in reason(1, 1, 0.9, *[1] * 6)


def test_the_first_check_can_prune(llama):
    sens = wb.analyze(llama, tiny.TEXT, samples=32, seq_len=32)
    pruned = wb.search(sens, trials=8, **SEARCH).study.get_trials(states=[TrialState.PRUNED])
    assert min(len(trial.intermediate_values) for trial in pruned) == 2


def test_routers_and_few_bits_get_knobs_that_change_the_costs(analyses):
    from workbench.searching.multipliers import CostMultipliers

    found = wb.search(analyses("qwen3_moe"), "3.2bpw", (2, 3, 4, 8), rounding="rtn", trials=0)
    multipliers, decisions = CostMultipliers(found.allocator, found.budget), found.allocator.space.decisions
    plain, routed, steep = (
        multipliers.costs(multipliers.neutral | own)
        for own in ({}, {"cost before routers": 4.0}, {"cost exponent": 1.5})
    )
    factors = {d.name: own[0] / usual[0] for d, own, usual in zip(decisions, routed, plain, strict=True)}
    assert factors["model.layers.0.self_attn.o_proj"] == pytest.approx(4)
    assert factors["model.layers.0.mlp.experts"] == pytest.approx(2)
    assert factors["model.layers.1.mlp.experts"] == pytest.approx(1)
    assert steep[0][0] / steep[0][-1] > plain[0][0] / plain[0][-1]


def test_the_command_line_takes_a_machine_and_an_objective(workbench, sens, tmp_path):
    file = sens.save(tmp_path / "s.npz")
    options = "--target compressed-tensors --bits all --embedding --objective p99 --trials 2 --rounding rtn"
    code, printed = workbench("search", file, options, "--gpu-memory 1666970000 --context 512 --out r.json")
    assert not code
    assert "vllm serve CHECKPOINT --max-model-len 512" in printed
    assert wb.Recipe.load(tmp_path / "r.json").provenance["objective"] == "p99"
