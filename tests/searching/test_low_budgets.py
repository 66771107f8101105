"""Below four bits: the codebook types on the menu and in pins, and when `tuned` is the default."""

from dataclasses import replace

import pytest

import workbench as wb
from tests.support import gguf_models
from workbench.schemes.scheme import TYPES

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

DOWN, GATE, UP = (f"model.layers.0.mlp.{name}_proj" for name in ("down", "gate", "up"))


@pytest.fixture(scope="module")
def wide(tmp_path_factory, private_cache):
    folder = gguf_models.build("llama", tmp_path_factory.mktemp("wide") / "model")
    return wb.search(wb.analyze(folder, **gguf_models.SMALL), "3bpw", target="gguf", trials=0).sensitivity


def searched(sensitivity, budget, **options):
    return wb.search(sensitivity, budget, target="gguf", trials=0, **options)


def test_two_bits_join_the_default_menu_when_the_budget_is_low(wide):
    assert 2 not in searched(wide, "4.5bpw").recipe.facts.bits
    low = searched(wide, "2.3bpw")
    assert {"iq2_xxs", "iq2_xs"} <= {scheme.data_type for scheme in low.assignment.values()}
    assert low.size.bpw == pytest.approx(2.3, abs=0.02)
    assert wb.explore(wide, "2.3bpw", target="gguf").recipe.layer_map == low.recipe.layer_map


def test_tuned_is_the_default_only_at_few_bits(wide):
    assert [searched(wide, budget).recipe.rounding for budget in ("3bpw", "4.5bpw")] == ["tuned", "gptq"]
    assert searched(wide, "3bpw", rounding="gptq").recipe.rounding == "gptq"
    assert searched(wide, "4.5bpw", rounding="tuned").recipe.rounding == "tuned"
    explorer = wb.explore(wide, "3bpw", target="gguf")
    assert explorer.recipe.rounding == explorer._view.rounding.value == "tuned"


def test_a_budget_under_the_smallest_size_says_which_widths_to_add(wide):
    with pytest.raises(wb.WorkbenchError, match=r"add 3 bits: .*3,4,8"):
        searched(wide, "3.2bpw", bits=[4, 8])
    with pytest.raises(wb.WorkbenchError, match=r"add 2 and 3 bits: .*2,3,4,8"):
        searched(wide, "2.5bpw", bits=[4, 8])
    with pytest.raises(wb.WorkbenchError, match="no widths of gguf reach under"):
        searched(wide, "1.5bpw")


def test_pins_name_types_in_a_search_in_its_recipe_and_in_the_explorer(wide, tmp_path):
    found = searched(wide, "4.5bpw", pins={DOWN: "IQ2_S"})
    assert found.assignment[DOWN] == TYPES["iq2_s"].scheme
    explorer = wb.explore(wb.Recipe.load(found.recipe.save(tmp_path / "recipe.json")))
    explorer.pin(GATE, "iq3_xxs")
    assert explorer.pins == {DOWN: "iq2_s", GATE: "iq3_xxs", UP: "iq3_xxs"}
    assert explorer.solution.assignment[UP] == TYPES["iq3_xxs"].scheme
    with pytest.raises(wb.WorkbenchError, match="or one of the types q2_k, iq2_xxs"):
        searched(wide, "4.5bpw", pins={DOWN: "iq2_m"})
    with pytest.raises(wb.WorkbenchError, match=r"Cannot pin .* at 'iq2_s'\. Use .* or 16\.$"):
        wb.search(wide, "6bpw", pins={DOWN: "iq2_s"}, trials=0)


def test_a_width_that_is_no_multiple_of_256_gets_another_type_with_its_bytes(sens, llama):
    found = searched(sens, "6bpw", pins={DOWN: "iq2_s"})
    assert found.assignment[DOWN].bits == 4
    assert (
        "no multiple of the 256 weights in a iq2_s block, so it can take 4-bit q4_0 g32 instead (at least 4.61 kB)"
        in " ".join(found.space.notes)
    )
    recipe = wb.Recipe.load({**gguf_models.SIXTEEN, "extra_config": {DOWN: TYPES["iq2_s"].scheme.to_json()}})
    (change,) = recipe.fitted(wb.inspect(llama).layout).changes
    assert change.extra_bytes > 64 * 128 * (4.5 - 2.6) / 8


def test_gate_and_up_take_one_type_unless_they_are_set_apart(wide):
    def groups(**options):
        return [[layer.name for layer in own.layers] for own in searched(wide, "4.5bpw", **options).space.decisions]

    assert [GATE, UP] in groups()
    assert [GATE] in groups(fuse=False)
    assert [GATE] in groups(pins={GATE: 8, UP: 4})


def test_a_recipe_from_another_format_still_becomes_k_quants(wide):
    recipe = wb.Recipe.load({"bits": 3, "group_size": 32, "extra_config": {}}).changed(target="gguf")
    assert recipe.fitted(wide.layout).assignment[DOWN] == TYPES["q3_k"].scheme


@pytest.mark.parametrize(("slow", "budget"), [("iq3_s", "3.44bpw"), ("iq4_xs", "4.5bpw")])
@pytest.mark.parametrize(("share", "taken"), [(0.98, False), (0.9, True)])
def test_a_slower_type_is_taken_only_for_a_clear_gain(wide, slow, budget, share, taken):
    """Of its width, only it and the k-quant are any good, and it has this share of the k-quant's cost."""
    own = TYPES[slow].scheme
    fast = TYPES[f"q{own.bits}_k"].scheme
    scores = {scheme: wide.scores[fast] * {fast: 1, own: share}.get(scheme, 100) for scheme in wide.scores}
    found = searched(replace(wide, scores=scores), budget, bits=[own.bits], rounding="weighted")
    assert set(found.assignment.values()) == {own if taken else fast}
    assert any("The slower" in note for note in found.notes) != taken
    assert searched(replace(wide, scores=scores), "5bpw", pins={DOWN: slow}).assignment[DOWN] == own
