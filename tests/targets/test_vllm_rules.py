"""What vLLM cannot run is neither offered nor written, and `check` finds it. heavy_vllm.py asks vLLM itself."""

import warnings
from dataclasses import replace

import pytest

import workbench as wb
from tests.support import tiny
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.recognise import build_layout
from workbench.display.card import body
from workbench.recipe.fitting import fit
from workbench.schemes.scheme import FP8, FP8_STATIC, FULL, NVFP4, NVFP4_A4, Scheme
from workbench.searching.space import Constraints, Space
from workbench.targets import target_named

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

AR, CT, MO = "autoround", "compressed-tensors", "modelopt"
BLOCK = "model.layers.0"
HEAD, OUT = "lm_head", f"{BLOCK}.self_attn.o_proj"
DOWN, KV_B = f"{BLOCK}.mlp.experts.0.down_proj", f"{BLOCK}.self_attn.kv_b_proj"
WK, WO_A = f"{BLOCK}.self_attn.indexer.wk", f"{BLOCK}.attn.wo_a"
COMPRESSOR, MAMBA = f"{BLOCK}.attn.indexer.compressor.wgate", f"{BLOCK}.mamba.in_proj"


def layout_of(hidden=256, width=128, vocabulary=320, model_type="unknown"):
    shapes = dict.fromkeys((OUT, KV_B, WK, WO_A, COMPRESSOR, MAMBA), (256, hidden)) | {HEAD: (vocabulary, hidden)}
    shapes |= {DOWN: (hidden, width)} | {DOWN.replace("down", side): (width, hidden) for side in ("gate", "up")}
    tensors = [TensorInfo(f"{name}.weight", "BF16", shape) for name, shape in shapes.items()]
    return replace(build_layout("made up", {"model_type": model_type}, tensors), from_shapes=True)


def given(target, name, scheme, capability=8.0, gpus=1, **shapes):
    """The scheme that is written when `scheme` is asked for, and the reason for any change."""
    layout = layout_of(**shapes)
    members = layout.fused.get(layout.by_name[name].fused, [layout.by_name[name]])
    target = target_named(target).with_capability(capability)
    fitted = fit({layer.name: scheme for layer in members}, layout, target, tensor_parallel=gpus)
    return fitted.assignment.get(name, FULL), " ".join(change.reason for change in fitted.changes)


@pytest.mark.parametrize(
    ("target", "name", "asked", "options", "written", "reason"),
    [
        (MO, OUT, FP8, {}, FP8_STATIC, "--capability 8.9"),
        (MO, OUT, FP8, {"capability": 8.6}, FP8_STATIC, "--capability 8.9"),
        (AR, DOWN, Scheme(4, 128), {}, Scheme(4, 64), "silently"),
        (CT, DOWN, Scheme(8, 64), {"gpus": 2, "capability": 10}, Scheme(8, 32), "silently"),
        (AR, OUT, Scheme(3, -1), {}, Scheme(3, 128), "per-row scales only at 4 and 8"),
        (AR, HEAD, Scheme(6, 64), {}, Scheme(8, 64), "head only at 4 or 8"),
        (AR, HEAD, Scheme(8, 64), {"vocabulary": 352}, FULL, "multiples of 64"),
        (AR, DOWN, Scheme(4, -1), {"capability": 9}, Scheme(4, 64), "--capability 10.0"),
        (CT, DOWN, Scheme(8, -1), {"width": 256}, Scheme(8, 128), "--capability 10.0"),
        (AR, DOWN, Scheme(4, -1), {"capability": 10, "width": 96}, Scheme(4, 32), "no per-row scales"),
        (MO, KV_B, FP8_STATIC, {}, FULL, "stored input scale"),
        (CT, KV_B, NVFP4_A4, {}, Scheme(8, 32), "stored input scale"),
        (AR, DOWN, Scheme(4, 128), {"width": 768, "gpus": 4}, Scheme(4, 64), "would miss Marlin"),
        (CT, DOWN, NVFP4, {"hidden": 96}, Scheme(4, 32), "no tile of Marlin"),
        (MO, DOWN, NVFP4_A4, {"width": 96}, FP8_STATIC, "multiples of 64"),
        *((target, WK, Scheme(8, 32), {}, FULL, "reads indexer.wk as a 16-bit") for target in (AR, CT)),
        (MO, WK, FP8, {"capability": 9}, FULL, "reads indexer.wk as a 16-bit"),
        (AR, WO_A, Scheme(4, 32), {}, FULL, "reads wo_a"),
        (AR, COMPRESSOR, Scheme(4, 32), {}, FULL, "reads compressor.wgate"),
        (AR, MAMBA, Scheme(4, 32), {"model_type": "jamba"}, FULL, "reads mamba.in_proj"),
        (CT, HEAD, Scheme(8, 32), {"model_type": "qwen3_next"}, FULL, "head of qwen3_next"),
    ],
)
def test_what_vllm_cannot_run_becomes_the_nearest_that_it_can(target, name, asked, options, written, reason):
    scheme, said = given(target, name, asked, **options)
    assert scheme == written
    assert reason in said


@pytest.mark.parametrize(
    ("target", "name", "asked", "options"),
    [
        (MO, OUT, FP8, {"capability": 8.9}),
        (MO, KV_B, FP8, {"capability": 9}),
        (MO, DOWN, FP8_STATIC, {}),
        (AR, DOWN, Scheme(3, 128), {}),  # Humming has no such fault.
        (AR, DOWN, Scheme(4, 128), {"hidden": 128}),  # One group a row is the order that Marlin is given.
        (AR, OUT, Scheme(4, -1), {}),
        (CT, HEAD, Scheme(8, 64), {"vocabulary": 352}),
        (CT, DOWN, Scheme(4, -1), {"capability": 10, "width": 96}),
        (AR, DOWN, Scheme(4, 64), {"width": 192, "gpus": 2}),
        (AR, MAMBA, Scheme(4, 32), {}),
    ],
)
def test_what_it_can_run_is_left_alone(target, name, asked, options):
    assert given(target, name, asked, **options) == (asked, "")


@pytest.mark.parametrize("target", [AR, CT, MO])
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_search_offers_only_what_check_accepts(target, gpus):
    layout, menu = layout_of(), {"bits": (2, 3, 4, 6, 8), "group_sizes": (32, 64, 128, -1)}
    space = Space(layout, Constraints(target, **menu, tensor_parallel=gpus, head=True))
    offered = [(layer, s) for layer, schemes in space.options().items() for s in schemes if s.quantized]
    assert len(offered) > 10
    assert not [pair for pair in offered if space.target.rules.why_not_runnable(*pair, layout, gpus)]
    assert any("indexer.wk" in note and "stays at 16 bits" in note for note in space.notes)


@pytest.mark.parametrize(("options", "eight"), [({}, FP8_STATIC), ({"capability": 8.9}, FP8)])
def test_modelopt_is_searched_written_and_evaluated_for_the_oldest_gpu(llama, sens, tmp_path, options, eight):
    found = wb.search(sens, "6.5bpw", (4, 8), "modelopt", rounding="rtn", trials=0, **options)
    assert set(found.recipe.layer_map.entries.values()) == {NVFP4, eight}
    written = wb.quantize(llama, found.recipe, tmp_path / "out").path
    assert wb.check(written).findings == []
    assert wb.check(written, capability=8).ok == (eight == FP8_STATIC)
    assert len(wb.evaluate(llama, written, tiny.OTHER_TEXT, samples=2, seq_len=32).to_frame()) > 1


def test_without_text_modelopt_says_how_to_get_8_bits(llama, tmp_path):
    found = wb.search(wb.analyze(llama, data_free=True), "9bpw", target="modelopt")
    assert set(found.recipe.layer_map.entries.values()) == {NVFP4, FULL}
    assert "--capability 8.9" in " ".join(found.notes)
    with warnings.catch_warnings(record=True, action="always") as notes:
        with pytest.raises(wb.WorkbenchError, match=r"--capability 8\.9"):
            wb.quantize(llama, "w8a16", tmp_path / "out", target="modelopt", drop_shards=True)
        assert "runs the model on text" in str(notes[-1].message)


@pytest.mark.parametrize(
    ("key", "fields", "problem"),
    [
        (HEAD, {"bits": 6}, "head only at 4 or 8"),
        (OUT, {"bits": 3, "group_size": -1}, "per-row scales"),
        (f"{BLOCK}.mlp.experts", {"bits": 4, "group_size": -1}, "per-row experts"),
        (WK, {"bits": 8}, "16-bit matrix"),
    ],
)
def test_check_finds_by_names_what_needs_no_shapes(key, fields, problem):
    found = wb.check({"quant_method": "auto-round", "bits": 4, "group_size": 64, "extra_config": {key: fields}})
    assert not found.with_shapes
    assert [problem in finding.problem for finding in found.findings if finding.severity == "error"] == [True]


def test_check_warns_of_the_gpu_counts_that_would_go_silently_wrong():
    layout = layout_of(hidden=2048, width=512)
    schemes = {layer.name: Scheme(4, 128) if layer.container else FULL for layer in layout.layers}
    (finding,) = target_named(AR).rules.kernel_findings(schemes, layout, 1)
    assert (finding.severity, "size of 4, vLLM's Marlin" in finding.problem) == ("warning", True)


def test_a_card_gives_no_command_that_is_known_to_fail(llama, tmp_path):
    written = wb.quantize(llama, "w8a16", tmp_path / "out", target="modelopt", capability=8.9).path
    report = wb.evaluate(llama, written, tiny.OTHER_TEXT, samples=2, seq_len=32, baselines=False)
    assert "capability 8.9 or later:\n```bash\nvllm serve" in "\n".join(body.loading(report, None))
    as_released = "\n".join(body.loading(replace(report, recipe=report.recipe.changed(capability=8)), None))
    assert "vllm serve" not in as_released
    assert "FP8 per row below capability 8.9" in as_released


def test_a_config_that_will_fail_is_not_exported_as_it_is():
    config = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": [HEAD]}
    with pytest.raises(wb.WorkbenchError, match=r"below capability 8\.9"):
        wb.Recipe.load(config).export()
    assert wb.Recipe.load(config).export(capability=8.9)["quantization"]["quant_algo"] == config["quant_algo"]


@pytest.mark.parametrize("target", [AR, CT])
def test_a_large_models_experts_are_right_on_every_number_of_gpus(target):
    large = {"width": 512, "hidden": 2048, "vocabulary": 2**23}
    scheme, said = given(target, DOWN, Scheme(4, 128), **large)
    assert (scheme, "go wrong on 4 GPUs" in said) == (Scheme(4, 32), True)
    assert given(target, DOWN, Scheme(4, 128), gpus=2, **large) == (Scheme(4, 128), "")
    layout = layout_of(**large)
    assert {s.group_size for s in Space(layout, Constraints(target, bits=(4, 8))).options()[layout.by_name[DOWN]]} == {
        32
    }


@pytest.mark.parametrize(
    ("family", "keys", "asked"),
    [
        ("mixtral", ["model.layers.0.mlp.experts"], "model.layers.N.block_sparse_moe.experts"),
        ("mixtral", ["model.layers.0.mlp.experts", "model.layers.0.block_sparse_moe.experts"], None),
        (
            "gemma3",
            [r"model\.language_model\.layers\.0\.mlp\.down_proj"],
            "language_model.model.layers.N.mlp.down_proj",
        ),
        ("gemma3", ["model.language_model.layers.0.mlp.down_proj"], None),
        ("llama", ["gate_proj", "up_proj"], "model.layers.N.mlp.gate_up_proj"),
        ("llama", [".*gate_proj", ".*up_proj"], None),
    ],
)
def test_check_repeats_vllms_look_up_of_keys(models, family, keys, asked):
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "extra_config": {k: {"bits": 8} for k in keys}}
    errors = [each.problem for each in wb.check(config, model=models(family)).findings if each.severity == "error"]
    assert errors == ([f"vLLM looks up {asked} and finds 4-bit g32, not 8-bit g32."] if asked else [])
