"""The five published jobs, each to a checkpoint that is decoded without our code.

transformers judges the two that it can load. tests/runtimes/heavy_published_jobs.py has vLLM and mlx-lm.
"""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import workbench as wb
from tests.support import published, real_loader, tiny
from workbench.model.checkpoint_weights import CheckpointWeights

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

# By bits, the relative L2 error of rounding. A row or a scale out of place costs far more.
ROUNDING = {4: (0.03, 0.2), 8: (1e-3, 0.015)}
CALIBRATION = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}


def error_of(found, wanted):
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def assert_holds(decoded, values, scheme_of):
    """Every tensor is there: rounded under the scheme that its name calls for, or else unchanged."""
    written, schemes = decoded
    assert written.keys() == values.keys()
    assert schemes == {name: scheme_of(name) for name in values if scheme_of(name)}
    for name, tensor in written.items():
        if name in schemes:
            least, most = ROUNDING[schemes[name][0]]
            assert least < error_of(tensor, values[name]) < most, name
        else:
            assert tensor.element_size() > 1
            assert torch.equal(tensor, values[name].to(tensor.dtype)), name


def test_mimo_from_fp8_with_w4a16_mixed(tmp_path, workbench):
    (source, values), out = published.mimo(tmp_path / "source"), tmp_path / "out"
    with pytest.warns(wb.WorkbenchWarning) as notes:
        assert not workbench("quantize", source, "--recipe w4a16_mixed --out", out)[0]
    for words in ("not checked against a loader", "without speculative decoding"):
        assert any(words in str(note.message) for note in notes)

    def scheme_of(name):
        return (4 if ".experts." in name else 8, 128) if re.match(r"model\.layers.*_proj", name) else None

    assert_holds(published.autoround_values(out), values, scheme_of)
    # A key for the embedding is what kept the published checkpoint out of vLLM.
    keys = tiny.config_of(out)["quantization_config"]["extra_config"]
    assert {key.endswith(("_proj", ".gate", ".experts")) for key in keys} == {True}
    assert (out / "configuration_mimo_v2.py").exists()
    assert wb.check(out, tensor_parallel=2).ok
    as_fp8 = wb.Recipe.load("w8a16").changed(target="modelopt", capability=9.0).fitted(wb.inspect(source).layout)
    assert {name.rpartition(".")[2] for name in as_fp8.assignment if "self_attn" in name} == {"o_proj"}


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    source, values = published.deepseek(tmp_path_factory.mktemp("deepseek"))
    return source, wb.quantize(source, "w4a16", f"{source}-out").path, values


@pytest.fixture(scope="module")
def muse_glimmer(tmp_path_factory):
    source = published.muse_glimmer(tmp_path_factory.mktemp("muse"))
    return source, wb.quantize(source, published.muse_glimmer_config(), f"{source}-out").path


def test_deepseek_from_fp8_with_w4a16(deepseek):
    _, out, values = deepseek

    def scheme_of(name):
        """Not the routers, the indexer's wk and weights_proj, or the predictor, which is block 2."""
        return (4, 128) if re.search(r"layers\.[01]\..*((?<!weights)_proj|wq_b)", name) else None

    assert_holds(published.autoround_values(out), values, scheme_of)
    assert wb.check(out, tensor_parallel=2).ok


def test_the_autoround_config_on_muse_glimmer(muse_glimmer):
    source, out = muse_glimmer
    values = tiny.tensors_of(source)

    def scheme_of(name):
        return (8, values[name].shape[1]) if re.search(r"language_model.*(o|gate|up|down)_proj", name) else None

    assert_holds(published.autoround_values(out), values, scheme_of)
    assert wb.check(out).findings == []


def test_transformers_loads_deepseek_and_muse_glimmer(deepseek, muse_glimmer):
    for result in real_loader.in_subprocess(deepseek[:2], muse_glimmer):
        # It builds no predictor, and passes over one in silence only as block 61.
        assert [x for x in result["complaints"] if not x.startswith("unexpected_keys: model.layers.2.")] == []
        assert result["error"] < min(0.02, result["error_from_source"] / 4)


def test_the_mlx_map_on_mage_vl(tmp_path):
    source, text = published.mage_vl(tmp_path / "source")
    config = published.mage_vl_config(source)
    out = wb.quantize(source, config, tmp_path / "out").path
    entries = {f"{key}.weight": x for key, x in config["quantization"].items() if isinstance(x, dict)}
    assert_holds(published.mlx_values(out), tiny.tensors_of(text), lambda x: x in entries and (entries[x]["bits"], 64))
    tower = {n.replace("model.visual", "vision_tower"): x for n, x in tiny.tensors_of(source).items() if "visual" in n}
    torch.testing.assert_close(load_file(out / tiny.config_of(out)["optiq_vision"]["sidecar"]), tower, rtol=0, atol=0)
    assert wb.check(out).ok


@pytest.fixture(scope="module")
def inkling(tmp_path_factory):
    source = published.inkling(tmp_path_factory.mktemp("inkling"))
    return source, wb.quantize(source, published.inkling_config(), f"{source}-out", **CALIBRATION).path


def test_the_nvfp4_exclusions_on_inkling(inkling):
    source, out = inkling
    written, values = tiny.tensors_of(out), tiny.tensors_of(source)
    for stack in ("model.llm.layers.3.mlp.experts.w13_weight", "model.llm.layers.3.mlp.experts.w2_weight"):
        assert 0.05 < error_of(published.nvfp4_stack(written, stack), values.pop(stack)) < 0.12
        for suffix in ("", ".scale", ".scale2", ".input_amax"):
            del written[stack + suffix]
    torch.testing.assert_close(written, values, rtol=0, atol=0)
    assert "model.llm.layers.0.mlp.w13_dn" in tiny.config_of(out)["quantization_config"]["ignore"]
    assert wb.check(out).findings == []
    report = wb.evaluate(source, out, text=tiny.OTHER_TEXT, samples=2, seq_len=32, baselines=False)
    assert 0 < max(report.results[0].kl) < 0.01


def test_inklings_stacks_hold_the_largest_input(inkling):
    source, out = inkling
    model, seen = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32), []
    model.model.language_model.layers[3].mlp.register_forward_pre_hook(lambda _, x: seen.append(x[0].abs().max()))
    with torch.no_grad():
        model(input_ids=real_loader.TOKENS)
    largest = float(tiny.tensors_of(out)["model.llm.layers.3.mlp.experts.w13_weight.input_amax"].max())
    assert largest == pytest.approx(float(seen[0]), rel=0.5)  # On other text. An input scale is 2,688 times smaller.
    opened = tiny.opened(source)
    grid = CheckpointWeights(out, opened).input_grid(opened.layout.by_name["model.llm.layers.3.mlp.experts.0.up_proj"])
    assert grid.global_scale == pytest.approx(largest / 2688, rel=0.5)


def test_inklings_stacks_are_the_same_when_written_in_runs_of_rows(inkling, tmp_path, monkeypatch):
    source, out = inkling
    monkeypatch.setattr("workbench.writer.plan.TASK_ELEMENTS", 128 * 64)
    again = wb.quantize(source, published.inkling_config(), tmp_path / "out", **CALIBRATION).path
    assert [x.read_bytes() for x in again.glob("*.safetensors")] == [x.read_bytes() for x in out.glob("*.safetensors")]


def test_check_reads_inklings_stacks(inkling, tmp_path):
    source, out = inkling
    stack = "model.llm.layers.3.mlp.experts.w2_weight"
    for number, (change, words) in enumerate(
        [
            (lambda tensors: tensors.pop(f"{stack}.input_amax"), "there is no input_scale"),
            (lambda tensors: tensors[f"{stack}.scale2"].fill_(torch.nan), "NaN or infinite"),
            (lambda tensors: tensors.update({stack: tiny.tensors_of(source)[stack]}), "the tensors are 16-bit"),
        ]
    ):
        assert words in repr(wb.check(tiny.altered(out, tmp_path / str(number), change)))
    assert "only as NVFP4" in repr(wb.check({"quant_algo": "FP8", "quant_method": "modelopt"}, model=source))
    assert "stacked as modelopt writes them" in repr(wb.check("w8a16", model=source))
