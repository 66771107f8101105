"""A score that is NaN or infinite never passes for a cheap one."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support import tiny
from workbench.schemes.scheme import Scheme
from workbench.searching.knapsack import Knapsack

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

HUGE = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def huge(llama, tmp_path_factory):
    """The same function as `llama`, with one column beyond what float16 scales reach."""

    def change(tensors):
        tensors[f"{HUGE}.weight"][:, 0] *= 2.0**27
        tensors["model.layers.1.mlp.up_proj.weight"][0] /= 2.0**27

    model = tiny.altered(llama, tmp_path_factory.mktemp("huge") / "model", change)
    with pytest.warns(wb.WorkbenchWarning, match=rf"{HUGE}\.weight: weights so large"):
        return wb.analyze(model, tiny.TEXT, samples=4, seq_len=32)


def test_a_layer_whose_scales_overflow_stays_at_16_bits(huge, tmp_path):
    found = wb.search(huge.save(tmp_path / "sens.npz"), "8bpw", trials=2)
    assert not found.recipe.requested(huge.layout)[HUGE].quantized
    assert any(HUGE in note for note in found.notes)
    assert all(HUGE not in baseline.assignment and baseline.predicted_kl > 0 for baseline in found.baselines)
    report = wb.evaluate(huge.location, wb.quantize(huge.location, found.recipe, tmp_path / "out"))
    assert 0 < report.kl < 0.1


def test_it_is_refused_by_name_where_it_cannot(huge):
    for options in ({"bits": (4, 8)}, {"pins": {HUGE: 8}}):
        with pytest.raises(wb.WorkbenchError, match=HUGE):
            wb.search(huge, "8bpw", trials=0, **options)
    with pytest.raises(wb.WorkbenchError, match="below the smallest size"):
        wb.search(huge, "4.5bpw", trials=0)


def test_a_target_with_bfloat16_scales_prices_it_again(huge):
    found = wb.search(huge, "8bpw", bits=(4, 8), target="compressed-tensors", trials=0)
    assert 0 < found.sensitivity.kl(Scheme(4, 64))[huge.index[HUGE]] < np.inf


def test_it_is_shown_as_the_most_fragile(huge):
    assert "overflows" in next(line for line in repr(huge).splitlines() if HUGE in line)
    assert "overflows" in huge._repr_html_()
    assert HUGE in wb.explore(huge, "8bpw").why(HUGE).title


def test_a_layer_with_no_score_is_not_free(sens):
    scores = {scheme: kl.copy() for scheme, kl in sens.scores.items()}
    for kl in scores.values():
        kl[sens.index[HUGE]] = np.nan
    unscored = replace(sens, scores=scores, location="/absent")
    assert not wb.search(unscored, "6bpw", trials=0).recipe.requested(sens.layout)[HUGE].quantized
    with pytest.raises(wb.WorkbenchError, match=HUGE):
        unscored.total_kl({HUGE: Scheme(4, 64)})


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_neither_a_measured_ratio_nor_the_knapsack_takes_one(sens, bad):
    with pytest.raises(wb.WorkbenchError, match=HUGE):
        sens.with_kl_ratios("gptq", {(HUGE, Scheme(4, 64)): bad})
    with pytest.raises(ValueError, match="NaN or infinite"):
        Knapsack([np.array([1, 2])], [np.array([bad, 0.0])])
