"""Every option is obeyed or refused."""

import inspect
import itertools

import numpy as np
import pytest

import workbench as wb
from tests.support import tiny
from workbench.searching.multipliers import CostMultipliers

SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}
WRONG = {
    "samples": [[4, 8], "8", 4.5, True, float("nan")],
    "seq_len": [(32,), float("inf")],
    "seed": ["a"],
    "trials": [2.5, [3]],
    "max_kl": ["small"],
    "bits": [4, "4,8", [4, "8"], [4.5]],
    "group_sizes": [64, {64: 1}],
    "pins": [["layers.0"], {"layers.0": "wide"}],
    "target": [4],
    "rounding": [False],
    "tasks": [[1]],
    "prompts": [{"a": "b"}],
    "fuse": ["no"],
    "baselines": [None, "all"],
    "trust_remote_code": ["false"],
}


@pytest.mark.parametrize("name", ["analyze", "search", "frontier", "quantize", "evaluate", "compare", "run"])
def test_an_option_of_the_wrong_type_is_refused_before_anything_is_read(name):
    function = getattr(wb, name)
    options = inspect.signature(function).parameters
    needed = {option: "absent" for option, own in options.items() if own.default is own.empty}
    for option in WRONG.keys() & options.keys():
        for value in WRONG[option]:
            with pytest.raises(wb.WorkbenchError, match=f"The option {option} is"):
                function(**needed, **{option: value})


def test_numpys_numbers_and_any_collection_mean_what_plain_ones_do(sens, llama):
    assert wb.analyze(llama, tiny.TEXT, np.int64(8), 32.0, seed=None).key == sens.key
    plain = wb.search(sens, "6bpw", [4, 8], group_sizes=[64], pins={"layers.0": 8}, trials=0).recipe
    given = {"group_sizes": iter([64]), "pins": {"layers.0": np.int8(8)}, "trials": np.int64(0), "fuse": np.True_}
    assert wb.search(sens, "6bpw", np.array([4, 8]), **given).recipe.to_json() == plain.to_json()


def test_a_number_of_trials_is_run_although_none_gains_and_although_an_earlier_search_stopped(sens, tmp_path):
    options = {"rounding": "rtn", "objective": lambda model: 1.0, "storage": tmp_path / "study.log"}
    assert wb.search(sens, "5.5bpw", **options).recipe.provenance["trials"] == 8
    found = wb.search(sens, "5.5bpw", trials=18, **options)
    assert len(found.study.trials) == found.recipe.provenance["trials"] == 18
    assert "stopped" not in found.recipe.provenance


def test_a_cap_on_kl_holds_under_another_objective(sens, monkeypatch):
    cap, calls = 0.5 * wb.search(sens, "5bpw", rounding="rtn", trials=1).measured_kl, itertools.count()
    costs = CostMultipliers.costs
    # Each trial but the first takes the worst options, and scores better than all before it.
    monkeypatch.setattr(
        CostMultipliers,
        "costs",
        lambda multipliers, own: [x if own == multipliers.neutral else -x for x in costs(multipliers, own)],
    )
    found = wb.search(sens, max_kl=cap, rounding="rtn", trials=3, objective=lambda model: -next(calls))
    assert found.study.best_trial.user_attrs["predicted_kl"] > 1.5 * cap
    assert found.measured_kl <= cap


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_free": True, "samples": 64}, "reads no text"),
        ({"bits": [4, 7]}, r"cannot score --bits \[4, 7\]"),
        ({"bits": [16]}, "cannot score --bits"),
        ({"group_sizes": [48]}, "cannot score --group-sizes"),
    ],
)
def test_analyze_refuses_what_it_would_ignore(llama, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.analyze(llama, **options)


def test_a_data_free_search_refuses_trials(llama):
    with pytest.raises(wb.WorkbenchError, match="data-free"):
        wb.search(wb.analyze(llama, data_free=True), "6bpw", trials=5)


def test_text_for_a_preset_that_reads_none_is_refused(llama, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"reads no text.*--rounding gptq"):
        wb.quantize(llama, "w4a16", tmp_path / "out", **SMALL)
    with pytest.raises(wb.WorkbenchError, match=r"reads no text.*--eval-text"):
        wb.run(llama, recipe="w4a16", out=tmp_path / "out", **SMALL)
    assert not list(tmp_path.iterdir())
    with pytest.warns(wb.WorkbenchWarning, match="calibration options are not used"):
        wb.quantize(llama, "w4a16", tmp_path / "out", rounding="rtn", **SMALL)


def test_evaluate_and_compare_measure_the_sequences_asked_for_or_refuse(llama, tmp_path):
    written = wb.quantize(llama, "w4a16", tmp_path / "out")
    three = {"first": tiny.TEXT, "second": tiny.OTHER_TEXT, "third": tiny.TEXT.upper()}
    for options, message in [
        ({"text": tiny.TEXT[:400], "samples": 50}, "and 50 were asked for"),
        ({"text": three, "samples": 2}, "--samples 3 or more"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.evaluate(llama, written, seq_len=32, baselines=False, **options)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.compare(llama, [written], seq_len=32, **options)
    with pytest.raises(wb.WorkbenchError, match="together with --tasks"):
        wb.evaluate(llama, written, task_limit=5)
