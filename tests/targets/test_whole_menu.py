"""All that vLLM runs: every compressed-tensors scheme, the embedding and the head, and what else could be had."""

import html
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import mixes, tiny
from tests.support.layers import factor_of, fed_back
from workbench.errors import for_python
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.schemes.scheme import FP8, NVFP4, Scheme
from workbench.searching.space import Space
from workbench.targets import target_named, vllm_rules

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

CT = "compressed-tensors"
TABLE = "model.embed_tokens"


def offered(found):
    return {scheme for decision in found.allocator.space.decisions for scheme in decision.schemes}


@pytest.fixture(scope="module")
def untied(analyses, models, tmp_path_factory):
    found = wb.search(analyses("tied"), "42%", "all", CT, embedding=True, trials=2)
    return found, wb.quantize(models("tied"), found.recipe, tmp_path_factory.mktemp("untied") / "out").path


def test_the_defaults_stay_at_4_8_and_16_bits(sens):
    for target in ("autoround", CT):
        schemes = offered(wb.search(sens, "6bpw", target=target, trials=0))
        assert {(s.bits, s.sym, s.data_type) for s in schemes if s.quantized} == {(4, True, "int"), (8, True, "int")}


def test_all_offers_every_width_zero_points_and_floats_and_predicts_less_kl(sens):
    usual = wb.search(sens, "5.8bpw", target=CT, trials=0)
    found = wb.search(sens, usual.budget, "all", CT, trials=0)
    integers = {(s.bits, s.sym) for s in offered(found) if s.quantized and s.data_type == "int"}
    assert integers == {(bits, sym) for bits in range(2, 9) for sym in (True, False)}
    whole = Space(sens.layout, found.allocator.space.constraints)
    assert {FP8, NVFP4} < {scheme for decision in whole.decisions for scheme in decision.schemes}
    assert found.predicted_kl < 0.8 * usual.predicted_kl
    assert "leaves its fastest kernels" in repr(found)
    assert "fastest kernels" not in repr(usual)


@pytest.mark.parametrize(("least_gain", "mixed"), [(1.0, False), (0.02, True)])
def test_floats_join_the_integers_only_for_a_clear_gain(sens, monkeypatch, least_gain, mixed):
    """NVFP4 is made all but free for one layer, and dear for the others."""
    monkeypatch.setattr(vllm_rules, "_FLOATS", vllm_rules._FLOATS._replace(least_gain=least_gain))
    options, name = {"budget": "4.5bpw", "bits": "all", "target": CT, "trials": 0}, "model.layers.0.mlp.down_proj"
    scored = wb.search(sens, **options, pins={name: 4}, rounding="rtn").sensitivity
    scores = {scheme: 100 * kl if scheme == NVFP4 else kl for scheme, kl in scored.scores.items()}
    scores[NVFP4][scored.index[name]] *= 1e-4
    found = wb.search(replace(scored, scores=scores), **options, pins={name: 4}, rounding="rtn")
    assert (NVFP4 in found.recipe.layer_map.entries.values()) == mixed
    assert ("NVFP4 and FP8 are left out" in repr(found)) != mixed


@pytest.mark.parametrize(("capability", "kind"), [(8.0, "int"), (8.9, FP8.data_type)])
def test_8_bit_inputs_are_floats_only_where_the_gpu_multiplies_those(sens, capability, kind):
    found = wb.search(sens, "7bpw", target=CT, act_bits=8, capability=capability, trials=0)
    assert {(s.act_bits, s.data_type) for s in offered(found) if s.bits == 8} == {(8, kind)}
    assert found.predicted_kl > wb.search(sens, "7bpw", target=CT, trials=0).predicted_kl


@pytest.mark.parametrize("sym", [True, False])
def test_transformers_loads_every_width_as_we_decode_it(llama, tmp_path, sym):
    schemes = [Scheme(bits, size, sym=sym) for bits, size in zip(range(2, 9), (32, 64, -1) * 3, strict=False)]
    written = wb.quantize(llama, mixes.every_scheme(llama, CT, schemes), tmp_path / "out")
    assert set(CheckpointWeights(written.path, tiny.opened(llama)).assignment.values()) == set(schemes)
    assert written.size.bytes == tiny.written_bytes(written.path)
    ours, source = mixes.errors_in_transformers(llama, written.path)
    assert ours < 0.03 < source / 5


def test_a_zero_point_fits_a_skewed_group_better_and_stays_a_whole_code(llama):
    weight = torch.rand(8, 64, generator=torch.Generator().manual_seed(0)) - 0.2
    layout, errors = wb.inspect(llama).layout, {}
    for sym in (True, False):
        grid = target_named(CT).rules.grid(layout.layers[1], Scheme(3, 32, sym=sym), layout, 1.0)
        found = fed_back(weight, grid, factor_of(torch.eye(64)))
        errors[sym] = (found.values() - weight).square().sum()
    zeros = -found.scales.offset / found.scales.scale
    torch.testing.assert_close(zeros, zeros.round().clamp(0, 7))
    assert errors[False] < 0.6 * errors[True]


def test_zero_points_that_the_config_promises_must_be_there(llama, tmp_path):
    path = wb.quantize(llama, mixes.every_scheme(llama, CT, [Scheme(4, 32, sym=False)]), tmp_path / "out").path
    name = "model.layers.1.self_attn.o_proj.weight_zero_point"
    assert wb.check(path).ok
    assert "no weight_zero_point" in repr(wb.check(tiny.altered(path, tmp_path / "lacking", lambda t: t.pop(name))))


def test_a_tied_embedding_is_untied_and_written_as_it_was_measured(untied, models):
    found, path = untied
    assert tiny.config_of(path)["tie_word_embeddings"] is False
    assert {f"{TABLE}.weight_packed", "lm_head.weight_packed"} <= tiny.tensors_of(path).keys()
    assert tiny.written_bytes(path) == found.size.bytes <= found.budget
    assert "Only vLLM loads a packed embedding" in repr(found)
    assert wb.check(path).ok
    assert wb.evaluate(models("tied"), path).kl == pytest.approx(found.measured_kl, rel=0.3)


def test_an_untied_recipe_replays_from_its_file_to_the_same_bytes(untied, models, tmp_path):
    found, path = untied
    saved = found.recipe.save(tmp_path / "recipe.json")
    assert json.loads(saved.read_text())["format_version"] == 3
    again = wb.quantize(models("tied"), saved, tmp_path / "again").path
    assert (again / "model.safetensors").read_bytes() == (path / "model.safetensors").read_bytes()


def test_an_untied_recipe_gives_a_target_that_ties_one_table(untied, models, tmp_path):
    path = wb.quantize(models("tied"), untied[0].recipe, tmp_path / "mlx", target="mlx", rounding="rtn").path
    names = tiny.tensors_of(path)
    assert f"{TABLE}.scales" in names
    assert not any(name.startswith("lm_head") for name in names)


def test_the_card_of_a_packed_embedding_offers_vllm_alone(untied, models):
    wb.model_card(wb.evaluate(models("tied"), untied[1], baselines=False))
    card = (untied[1] / "README.md").read_text()
    assert "vllm serve" in card
    assert "--bits all" in card
    assert "--embedding" in card
    assert "from_pretrained" not in card


def test_the_embedding_stays_tied_where_a_second_copy_costs_more(analyses):
    found = wb.search(analyses("tied"), "100%", target=CT, embedding=True, trials=0)
    assert not found.recipe.layer_map.context.untied
    assert "stays tied" in repr(found)


def test_a_target_that_keeps_the_embedding_names_one_that_does_not(analyses):
    with pytest.raises(wb.WorkbenchError, match="use --target compressed-tensors"):
        wb.search(analyses("tied"), "6bpw", embedding=True, trials=0)


def test_an_estimate_lies_below_the_exact_choice_and_nearer_than_the_greedy_one(sens):
    allocator = wb.search(sens, "5.8bpw", target="mlx", trials=0).allocator
    low, high = allocator.space.smallest.bytes, allocator.space.largest.bytes
    budgets = range(low, (low + high) // 2, (high - low) // 40)
    exact = np.array([allocator.predict(allocator.solve(budget)) for budget in budgets])
    greedy = np.array([allocator.predict(allocator.relax(budget).choice) for budget in budgets])
    estimates = np.array([allocator.estimate(budget) for budget in budgets])
    assert (estimates <= exact * (1 + 1e-9)).all()
    assert np.log(exact / estimates).mean() < np.log(greedy / exact).mean()


def test_each_alternative_is_near_what_its_own_search_predicts(sens):
    found = wb.search(sens, "5.8bpw", trials=0)
    searches = {
        "--bits all": {"bits": "all"},
        f"--target {CT} --bits all --embedding": {"bits": "all", "target": CT, "embedding": True},
        "--target mlx": {"target": "mlx"},
    }
    alternatives = dict(found.alternatives)
    for options, arguments in searches.items():
        own = wb.search(sens, found.size.bytes, trials=0, **arguments).predicted_kl
        assert alternatives[options] == pytest.approx(own, rel=0.4)
        assert own < found.predicted_kl
        assert options in repr(found)
    assert html.escape(for_python("--target mlx")) in found._repr_html_()  # A notebook spells them as arguments.


def test_the_explorer_says_what_else_could_be_had_and_can_untie(analyses):
    explorer = wb.explore(analyses("tied"), "50%")
    before = explorer.predicted_kl
    assert any("--embedding" in note for note in explorer.solution.notes)
    explorer.set_menu(target=CT, bits="all", embedding=True)
    assert explorer.recipe.layer_map.context.untied
    assert explorer.predicted_kl < before
