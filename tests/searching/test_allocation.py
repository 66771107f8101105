"""Budgets, pins and the knapsack: everything that needs no trials."""

import itertools
import shutil

import numpy as np
import pytest

import workbench as wb
from tests.support import tiny
from workbench.checkpoint.recognise import layout_from
from workbench.schemes.scheme import FULL, Scheme
from workbench.searching.knapsack import Knapsack
from workbench.searching.space import Constraints, Space
from workbench.util.console import parse_budget


def allocate(sens, budget=None, **options):
    return wb.search(sens, budget, **{"trials": 0, "rounding": "rtn"} | options)


def schemes_of(found):
    return found.recipe.requested(found.sensitivity.layout)


@pytest.mark.parametrize("seed", range(8))
def test_the_knapsack_matches_exhaustive_search(seed):
    chance = np.random.default_rng(seed)
    for _ in range(40):
        counts = chance.integers(1, 5, chance.integers(1, 7))
        sizes = [chance.integers(1, 6 if seed % 2 else 1000, count) for count in counts]  # Small ranges make ties.
        costs = [chance.integers(0, 5, n) * 1.0 if seed % 4 == 1 else chance.lognormal(0, 2, n) for n in counts]
        capacity = int(chance.integers(sum(map(min, sizes)), sum(map(max, sizes)) + 2))

        def total(arrays, choice):
            return sum(array[option] for array, option in zip(arrays, choice, strict=True))

        choices = itertools.product(*map(range, counts))
        best = min(total(costs, choice) for choice in choices if total(sizes, choice) <= capacity)
        found = Knapsack(sizes, costs).solve(capacity)
        assert total(sizes, found) <= capacity
        assert total(costs, found) == pytest.approx(best)


def test_the_knapsack_matches_highs_at_a_real_size():
    from scipy.optimize import Bounds, LinearConstraint, milp

    chance = np.random.default_rng(0)
    sizes = [chance.choice([300, 550, 900, 1750]) * np.array([3, 4, 5, 8, 16]) for _ in range(60)]
    costs = [chance.lognormal(0, 1) * 4.0 ** -np.array([0, 1, 2, 5, 13]) for _ in sizes]
    capacity = int(sum(size[1] for size in sizes) * 1.1)
    rules = [LinearConstraint(np.kron(np.eye(60), np.ones(5)), 1, 1), LinearConstraint(np.ravel(sizes), 0, capacity)]
    exact = milp(np.ravel(costs), constraints=rules, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
    found = Knapsack(sizes, costs).solve(capacity)
    assert sum(cost[option] for cost, option in zip(costs, found, strict=True)) == pytest.approx(exact.fun, rel=1e-6)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        (127300000, 127300000, "bytes"),
        (1.273e8, 127300000, "bytes"),
        ("127,300,000", 127300000, "bytes"),
        ("128MB", 128_000_000, "bytes"),
        ("14.5GiB", 14.5 * 2**30, "bytes"),
        ("4,5gb", 4.5e9, "bytes"),
        (" 4.5 GB", 4.5e9, "bytes"),
        ("30%", 0.3, "share"),
        ("5.3bpw", 5.3, "bpw"),
        ("4.5 bits", 4.5, "bpw"),
    ],
)
def test_budgets_as_people_type_them(text, amount, unit):
    assert parse_budget(text) == (amount, unit)


@pytest.mark.parametrize("text", ["", "lots", "-5MB", "0", "5.3", "4,500 GB", "1..2GB", "12 parsecs", "nan"])
def test_unclear_budgets_are_refused(text):
    with pytest.raises(wb.WorkbenchError, match="budget"):
        parse_budget(text)


def test_no_recipe_exceeds_its_budget_and_more_bytes_never_cost_more(sens):
    sizes = wb.inspect(sens.location).sizes
    budgets = np.linspace(sizes[4].bytes, sizes[16].bytes, 15).astype(int).tolist()
    found = [allocate(sens, budget) for budget in budgets]
    assert all(result.size.bytes <= budget for result, budget in zip(found, budgets, strict=True))
    assert sorted((result.predicted_kl for result in found), reverse=True) == [r.predicted_kl for r in found]
    assert 6 < allocate(sens, "6.5bpw").size.bpw <= 6.5
    assert allocate(sens, "60%").size.bytes <= 0.6 * sizes[16].bytes


def test_budgets_out_of_range(sens):
    sizes = wb.inspect(sens.location).sizes
    with pytest.raises(wb.WorkbenchError, match=f"from {sizes[4].bytes:,} bytes .* to {sizes[16].bytes:,} bytes"):
        allocate(sens, sizes[4].bytes - 1)
    with pytest.warns(wb.WorkbenchWarning, match="above the largest"):
        assert allocate(sens, "1GB").size == sizes[16]


def test_a_pin_carries_to_fused_partners_and_conflicting_pins_are_refused(sens):
    at = "model.layers.2.self_attn"
    assert schemes_of(allocate(sens, "7bpw", pins={f"{at}.q_proj": 16}))[f"{at}.v_proj"] == FULL
    pins = {f"{at}.q_proj": 4, f"{at}.k_proj": 8}
    with pytest.raises(wb.WorkbenchError, match=rf"{at}.qkv_proj .* costs [\d,]+ more bytes.*--no-fuse"):
        allocate(sens, "6bpw", pins=pins)
    split = schemes_of(allocate(sens, "6bpw", pins=pins, fuse=False))
    assert {name: split[name].bits for name in pins} == pins


def test_a_pinned_or_searched_head_counts_against_the_budget(sens, tmp_path):
    budget = allocate(sens, "6bpw", head=False).space.smallest.bytes - 10_000  # Out of reach with a 16-bit head.
    for name, options in {"pinned": {"pins": {"lm_head": 8}}, "searched": {"head": True}}.items():
        recipe = allocate(sens, budget, **options).recipe
        assert tiny.written_bytes(wb.quantize(sens.location, recipe, tmp_path / name).path) <= budget
        assert "lm_head.qweight" in tiny.tensors_of(tmp_path / name)


def test_pins_match_whole_path_parts(analyses):
    deep = analyses("deep")
    schemes = schemes_of(allocate(deep, "7bpw", bits=(4, 8), pins={"layers.1": 16, "layers.[3-4].mlp": 16}))
    kept = {name.split(".")[2] for name, scheme in schemes.items() if scheme == FULL and ".layers." in name}
    assert kept == {"1", "3", "4"}
    with pytest.raises(wb.WorkbenchError, match="nearest name is 'gate_proj'"):
        allocate(deep, "7bpw", pins={"gate": 8})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pins": {"embed_tokens": 8}}, "keep every embedding"),
        ({"pins": {"q_proj": 7}}, "Cannot pin"),
        ({"bits": (7, 16)}, "Change --bits"),
        ({"group_sizes": (48,)}, "Change --group-sizes"),
        ({"rounding": "best"}, "Unknown rounding"),
        ({"max_kl": 0.1}, "either a budget"),
        ({"trials": -1}, "0 or more"),
    ],
)
def test_impossible_requests_are_refused(sens, options, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        allocate(sens, "6bpw", **options)


def test_each_layer_gets_a_legal_group_size_with_the_reason(analyses, sens):
    """Widths 96 and 136; then 128 columns on two GPUs."""
    with pytest.warns(wb.WorkbenchWarning, match="above the largest"):
        found = allocate(analyses("odd"), "15bpw", bits=(4,), group_sizes=(64,))
    schemes, notes = schemes_of(found), "\n".join(found.notes)
    assert schemes["model.layers.0.self_attn.q_proj"] == Scheme(4, 32)
    assert schemes["model.layers.0.mlp.down_proj"] == FULL
    assert "width 96 is no multiple of the group size 64" in notes
    assert "96 x 136 is not in multiples of 32, so it stays at 16 bits (at least 52" in notes
    parallel = schemes_of(allocate(sens, "5bpw", group_sizes=(128,), tensor_parallel=2))
    assert parallel["model.layers.0.mlp.down_proj"].group_size == 64


def test_the_wide_menu_is_filtered_and_comes_with_a_note(sens):
    found = allocate(sens, "3.6bpw", bits=(2, 3, 4, 7, 16))
    assert {scheme.bits for scheme in schemes_of(found).values()} >= {3}
    assert "[7] are left out" in found.notes[0]
    assert "Humming kernels" in found.notes[-1]


def test_the_smallest_recipe_under_a_cap(sens):
    cap = allocate(sens, "6bpw").predicted_kl * 1.001
    found = allocate(sens, max_kl=cap)
    assert found.predicted_kl <= cap < allocate(sens, found.size.bytes - 1).predicted_kl
    with pytest.raises(wb.WorkbenchError, match="No recipe stays under"):
        allocate(sens, max_kl=1e-12, bits=(4,))


def test_no_trials_needs_no_model(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "model")
    before = wb.analyze(tmp_path / "model", tiny.TEXT, samples=8, seq_len=32)
    before.save(tmp_path / "s.npz")
    exact = allocate(before, "5.5bpw", bits=(4, 5, 6)).predicted_kl
    shutil.rmtree(tmp_path / "model")
    assert allocate(tmp_path / "s.npz", "6bpw").recipe == allocate(before, "6bpw").recipe
    with pytest.warns(wb.WorkbenchWarning, match="estimated from other schemes"):
        assert allocate(tmp_path / "s.npz", "5.5bpw", bits=(4, 5, 6)).predicted_kl == pytest.approx(exact, rel=0.2)
    with pytest.raises(wb.WorkbenchError, match="no longer at"):
        wb.search(tmp_path / "s.npz", "6bpw", trials=2)


def test_the_rule_of_thumb_has_about_the_same_size(sens):
    for budget in ("4.6bpw", "6bpw", "11bpw"):
        found = allocate(sens, budget)
        assert [b.name for b in found.baselines] == ["uniform 4-bit", "uniform 8-bit", "rule-of-thumb mix"]
        assert 0.95 < found.baselines[-1].size.bpw / found.size.bpw <= 1.02


def test_close_calls_flip_under_resampling_and_pins_do_not(analyses):
    found = allocate(analyses("deep"), "6bpw", pins={"layers.5.mlp.down_proj": 8})
    flips = found.stability().set_index("module")["flips"]
    assert flips["model.layers.5.mlp.down_proj"] == 0
    assert flips.median() == 0 < flips.max()


def test_a_large_vocabulary_with_a_pinned_head_stays_within_the_budget(tmp_path):
    model = tiny.build("llama", tmp_path / "model", vocab_size=32_000)
    estimate = wb.analyze(model, data_free=True)
    budget = int(0.77 * tiny.written_bytes(model))
    recipe = wb.search(estimate, budget, pins={"lm_head": 8}).recipe
    assert tiny.written_bytes(wb.quantize(model, recipe, tmp_path / "out").path) <= budget
    assert recipe.layer_map.entries["lm_head"].bits == 8


@pytest.mark.parametrize(
    ("width", "gpus", "scheme"),
    [(96, 1, Scheme(4, 32)), (576, 1, Scheme(4, 64)), (4304, 1, FULL), (640, 2, Scheme(4, 64))],
)
def test_awkward_widths_get_a_legal_group_size_with_the_reason_and_the_bytes(width, gpus, scheme):
    shapes = {"num_hidden_layers": 1, "hidden_size": 1024, "num_attention_heads": 8, "vocab_size": 320}
    layout = layout_from(shapes | {"model_type": "llama", "intermediate_size": width})
    space = Space(layout, Constraints(bits=(4,), group_sizes=(128,), tensor_parallel=gpus))
    assert space.options()[layout.by_name["model.layers.0.mlp.down_proj"]] == [scheme]
    assert any(str(width) in note and "at least" in note for note in space.notes)
