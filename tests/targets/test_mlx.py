"""What an MLX checkpoint holds for each runtime. tests/runtimes/heavy_mlx.py loads such checkpoints."""

import json
import warnings

import pytest
import torch
import yaml

import workbench as wb
from tests.support import mlx_models, seeing, tiny
from tests.support.mixes import every_scheme
from tests.sweep import small
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.targets.mlx.target import MXFP4, VISION_FILE

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

INDEX = "model.safetensors.index.json"
SMALL = {"samples": 4, "seq_len": 32}


def test_a_checkpoint_of_one_file_has_the_index_that_the_server_looks_for(llama, tmp_path):
    written = wb.quantize(llama, "w4a16", tmp_path / "out", target="mlx").path
    places = json.loads((written / INDEX).read_text())["weight_map"]
    assert places == dict.fromkeys(tiny.tensors_of(written), "model.safetensors")


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen2_vl", "gpt_oss"])
def test_norms_convolutions_and_stacked_biases_read_back_as_the_source_has_them(tmp_path, kind):
    mlx_models.build(kind, source := tmp_path / "source")
    model = tiny.opened(source)
    written = CheckpointWeights(wb.quantize(source, "w8a16", tmp_path / "out", target="mlx").path, model)
    for tensor in model.layout.others:  # A norm with its 1 added has lost its last bits.
        found, expected = written.tensor(tensor.name).float(), model.reader.plain(tensor.name).float()
        torch.testing.assert_close(found, expected, rtol=0, atol=2**-8 * ("norm" in tensor.name))


@pytest.mark.parametrize("rounding", ["rtn", "weighted", "gptq"])
def test_a_search_keeps_experts_that_come_in_mxfp4_unchanged(tmp_path, rounding):
    source = mlx_models.gpt_oss_in_mxfp4(tmp_path / "source")
    sens, model = wb.analyze(source, tiny.TEXT, **SMALL), tiny.opened(source)
    found = wb.search(sens, "5bpw", target="mlx", trials=0, rounding=rounding)
    path = wb.quantize(source, found.recipe, tmp_path / "out", sensitivity=sens).path
    written = CheckpointWeights(path, model)
    kept = [layer for layer in model.layout.layers if written.assignment.get(layer.name) == MXFP4]
    assert {layer.kind for layer in kept} == {"expert"}
    assert all(torch.equal(written.layer(layer), model.reader.weight(layer)) for layer in kept)
    assert tiny.written_bytes(path) == found.size.bytes
    assert wb.check(path).ok


def test_the_published_gpt_oss_is_written_with_a_warning_about_its_rope(tmp_path):
    small.build("gpt_oss", source := tmp_path / "source")
    with warnings.catch_warnings(record=True, action="always") as notes:
        wb.quantize(source, "w8a16", tmp_path / "out", target="mlx")
    assert any("ends of YaRN's ramp" in str(note.message) for note in notes)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("ernie4_5_moe", "drops the bias"),
        ("glm", "ignores partial_rotary_factor = 0.5"),
        ("jamba", "ignores num_experts = 4"),
        ("minicpm3", "ignores tie_word_embeddings = True"),
    ],
)
def test_a_model_that_mlx_lm_runs_otherwise_is_refused_with_the_cause(tmp_path, kind, cause):
    small.build(kind, source := tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.quantize(source, "w8a16", tmp_path / "out", target="mlx")


def test_a_gemma_3_without_the_scales_for_mlx_vlms_head_is_still_measured(models, tmp_path):
    path = wb.quantize(source := models("gemma3"), every_scheme(source, "mlx"), tmp_path / "out").path
    before = wb.evaluate(source, path, tiny.TEXT, baselines=False, **SMALL).kl
    (path / VISION_FILE).unlink()
    (path / INDEX).unlink()
    assert wb.evaluate(source, path, tiny.TEXT, baselines=False, **SMALL).kl == pytest.approx(before)


@pytest.mark.parametrize(("family", "runs_text"), [("idefics3", False), ("gemma3", True)])
def test_the_card_of_a_model_that_sees_shows_mlx_vlm(tmp_path, family, runs_text):
    source = seeing.build(family, tmp_path / "source")
    (source / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    report = wb.run(source, recipe="w8a16", target="mlx", out=tmp_path / "out", eval_text=tiny.TEXT, **SMALL)
    card = (report.checkpoint / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "image-text-to-text"
    assert "mlx_vlm generate" in card
    assert ("from mlx_lm import" in card) == runs_text
