"""Faults reported against similar tools, at the sizes of the reports. The others are beside their subjects' tests."""

import pytest

import workbench as wb
from tests import tiny
from workbench.checkpoint.shapes import layout_from
from workbench.model.runner import Runner
from workbench.schemes.scheme import FULL, Scheme
from workbench.searching.space import Constraints, Space


def test_a_large_vocabulary_with_a_pinned_head_stays_within_the_budget(tmp_path):
    """Pitfall 3."""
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
    """Pitfall 6."""
    shapes = {"num_hidden_layers": 1, "hidden_size": 1024, "num_attention_heads": 8, "vocab_size": 320}
    layout = layout_from(shapes | {"model_type": "llama", "intermediate_size": width})
    space = Space(layout, Constraints(bits=(4,), group_sizes=(128,), tensor_parallel=gpus))
    assert space.options()[layout.by_name["model.layers.0.mlp.down_proj"]] == [scheme]
    assert any(str(width) in note and "at least" in note for note in space.notes)


def test_presets_serve_an_unknown_model_type(llama, tmp_path):
    """Pitfall 8."""
    unknown = tiny.altered(llama, tmp_path / "unknown", model_type="something_new")
    with pytest.warns(wb.WorkbenchWarning, match="group size"):
        new, known = (wb.quantize(model, "w4a16", tmp_path / f"out-{model.name}").path for model in (unknown, llama))
    assert (new / "model.safetensors").read_bytes() == (known / "model.safetensors").read_bytes()


@pytest.mark.filterwarnings("ignore:Even a block at a time")
def test_twice_the_depth_holds_no_more_weights_when_streamed(llama, tmp_path, monkeypatch):
    """Pitfall 18."""
    peaks, load = {}, Runner._load

    def weighing(runner, block):
        load(runner, block)
        held = sum(weight.nbytes for module in runner.blocks for weight in module.parameters())
        peaks[len(runner.blocks)] = max(held, peaks.get(len(runner.blocks), 0))

    monkeypatch.setattr(Runner, "_load", weighing)
    for model in (llama, tiny.build("llama", tmp_path / "deeper", num_hidden_layers=6)):
        wb.analyze(model, tiny.TEXT, samples=2, seq_len=16, cache=False, max_memory="1kB")
    assert peaks[3] == peaks[6] > 0
