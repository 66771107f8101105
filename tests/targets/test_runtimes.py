"""No file is written by default that a runtime of its target runs wrongly. One runtime alone has to be asked for."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest

import workbench as wb
from tests.support import real_loader, tiny
from tests.sweep import small
from workbench.display.card import body
from workbench.schemes.scheme import FP8, FULL, NVFP4, Scheme
from workbench.targets.layer_map import LayerMap

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

CT, FOUR = "compressed-tensors", Scheme(4, 32)
SMALL = {"samples": 4, "seq_len": 32}
_EXPERTS = tiny.FAMILIES["mixtral"][1] | {"num_experts_per_tok": 2}
_LFM2 = {"num_experts": 4, "moe_intermediate_size": 64, "num_dense_layers": 1}
NUMBERED = {
    "phimoe": _EXPERTS,
    "minimax_m2": _EXPERTS,
    "lfm2_moe": _EXPERTS | _LFM2 | {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    with mock.patch.dict(tiny.FAMILIES, {name: (name, settings) for name, settings in NUMBERED.items()}):
        return {name: tiny.build(name, tmp_path_factory.mktemp(name) / "model") for name in NUMBERED}


def compressed(entries, **context):
    return wb.Recipe(LayerMap(FOUR, entries).with_context(**context), CT)


@pytest.mark.parametrize("family", NUMBERED)
def test_experts_that_vllm_would_skip_are_refused_before_any_work(numbered, tmp_path, family):
    source, out, remedy = numbered[family], tmp_path / "out", "use --target .*compressed-tensors"
    with mock.patch("workbench.sensitivity.analysis.probe", side_effect=AssertionError("analysed")):
        for options in ({"budget": "6bpw"}, {"gpu_memory": "24GB", "context": 512}, {"recipe": "w4a16"}):
            with pytest.raises(wb.WorkbenchError, match=remedy):
                wb.run(source, out=out, text=tiny.TEXT if "recipe" not in options else None, **options)
    with pytest.raises(wb.WorkbenchError, match=remedy):
        wb.quantize(source, "w4a16", out)
    assert not list(tmp_path.rglob("*.*"))
    assert "--runtime transformers" in repr(wb.inspect(source))
    assert wb.check(wb.quantize(source, "w4a16", out, target=CT)).ok


def test_a_file_for_transformers_alone_fails_the_check_for_vllm_and_gets_no_serve_line(numbered, tmp_path):
    source, options = numbered["phimoe"], {"gpu_memory": "24GB", "context": 512, "trials": 0, "rounding": "rtn"}
    report = wb.run(source, out=tmp_path, runtime="transformers", bits=[4, 8], text=tiny.TEXT, **options, **SMALL)
    verdicts = [wb.check(report.checkpoint, runtime=name).ok for name in (None, "vllm", "transformers")]
    assert verdicts == [False, False, True]
    assert not wb.check(tmp_path / "recipe.json", model=source).ok
    card = (report.checkpoint / "README.md").read_text()
    assert "vllm serve" not in card + repr(report)
    assert all(words in card for words in ("from_pretrained", "Do not use this checkpoint with vLLM", "--runtime"))
    with pytest.raises(wb.WorkbenchError, match="would be wrong in vLLM"):
        wb.quantize(source, report.recipe, tmp_path / "served", runtime="vllm")


@pytest.mark.parametrize(
    "entries",
    [{"layers.0.mlp.experts": Scheme(8, 32)}, {"experts": FOUR._replace(sym=False)}, {"experts": NVFP4}],
    ids=["unequal", "zero points", "NVFP4"],
)
def test_experts_that_transformers_misreads_are_refused_repaired_or_for_vllm_alone(models, tmp_path, entries):
    source, recipe = models("qwen3_moe"), compressed(entries)
    for write in (lambda: wb.quantize(source, recipe, tmp_path / "out"), lambda: recipe.export(model=source)):
        with pytest.raises(wb.WorkbenchError, match="--runtime vllm"):
            write()
    assert wb.check(wb.quantize(source, recipe, tmp_path / "repaired", repair=True)).ok
    alone = wb.quantize(source, recipe, tmp_path / "out", runtime="vllm")
    assert [wb.check(alone, runtime=name).ok for name in (None, "vllm", "transformers")] == [False, True, False]
    with pytest.raises(wb.WorkbenchError, match="--runtime vllm"):  # Without the model, too.
        replace(alone.recipe, runtime=None).export()
    shown = "\n".join(body.loading(wb.evaluate(source, alone, tiny.TEXT, baselines=False, **SMALL), None))
    assert ("vllm serve" in shown, "from_pretrained" in shown) == (True, False)


def test_transformers_runs_or_refuses_what_needs_no_runtime(llama, tmp_path):
    wide = tiny.build("qwen3_moe", tmp_path / "wide", hidden_size=128)
    cases = [
        (wide, wb.Recipe(LayerMap(FULL, {"experts": FP8}), CT)),
        (llama, compressed({}, fp8_cache=[1])),
        (llama, compressed({"model.embed_tokens": Scheme(8, 32)})),
    ]
    options = [{}, {"text": tiny.TEXT, **SMALL}, {}]
    pairs = [(s, wb.quantize(s, r, tmp_path / str(n), **options[n]).path) for n, (s, r) in enumerate(cases)]
    fp8, cached, packed = real_loader.in_subprocess(*pairs)
    assert fp8["complaints"] == []
    assert fp8["error"] < fp8["error_from_source"] < 0.2  # It does not round the experts' inputs.
    assert all(complaint.endswith(("k_scale", "v_scale")) for complaint in cached["complaints"])
    assert cached["error"] < cached["error_from_source"] / 10
    assert "has no attribute" in packed["complaints"][0]


@pytest.mark.parametrize(("blocks", "declared"), [([1], False), ([0, 1, 2], True)])
def test_the_config_turns_on_an_fp8_cache_only_if_all_blocks_have_one(llama, tmp_path, blocks, declared):
    written = wb.quantize(llama, compressed({}, fp8_cache=blocks), tmp_path / "out", text=tiny.TEXT, **SMALL)
    assert ("kv_cache_scheme" in tiny.config_of(written.path)["quantization_config"]) == declared
    assert "--kv-cache-dtype fp8" in written.serve
    assert wb.check(written).ok


_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("family", "changes", "ignored"),
    [
        ("qwen3_moe", {"rope_parameters": _YARN}, "yarn in rope_scaling"),
        ("llama", {"rope_parameters": _YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ("llama", {"hidden_act": "gelu"}, "the activation gelu"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
    ],
)
def test_a_setting_that_mlx_lm_ignores_is_refused_and_fails_the_check(models, tmp_path, family, changes, ignored):
    with pytest.raises(wb.WorkbenchError, match=f"ignores {ignored}"):
        wb.quantize(
            tiny.altered(models(family), tmp_path / "changed", **changes), "w8a16", tmp_path / "a", target="mlx"
        )
    written = wb.quantize(models(family), "w8a16", tmp_path / "plain", target="mlx").path
    assert not wb.check(tiny.altered(written, tmp_path / "theirs", **changes)).ok


@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("llama", {"model_type": "mistral", "sliding_window": 64}, 64),
        ("mixtral", {"sliding_window": 64}, 64),
        ("mixtral", {"sliding_window": 4096}, 512),
        ("llama", {"sliding_window": 64, "rope_parameters": _YARN}, 512),  # Llama has no window, and mlx-lm its YaRN.
        ("gemma3_text", {}, 512),
    ],
)
def test_an_mlx_checkpoint_declares_no_context_past_a_window_that_mlx_lm_lacks(
    models, tmp_path, family, changes, context
):
    source = tiny.altered(models(family), tmp_path / "source", **changes)
    with warnings.catch_warnings(record=True, action="always") as notes:
        written = wb.quantize(source, "w8a16", tmp_path / "out", target="mlx").path
    assert tiny.config_of(written)["max_position_embeddings"] == context
    assert any("no sliding window" in str(note.message) for note in notes) == (context == 64)
    assert wb.check(written).ok
    assert wb.check(tiny.altered(written, tmp_path / "longer", max_position_embeddings=512)).ok == (context == 512)
    assert wb.evaluate(source, written, tiny.TEXT, baselines=False, **SMALL).kl < 0.01


def test_tensors_that_were_converted_for_transformers_fail_the_check_for_vllm(tmp_path):
    small.build("olmo_hybrid", source := tmp_path / "source")
    with pytest.raises(wb.WorkbenchError, match=r"vLLM expects the source's form.*use --target modelopt"):
        wb.quantize(source, "w8a16", tmp_path / "out")
    written = wb.quantize(source, "w8a16", tmp_path / "out", runtime="transformers")
    assert [wb.check(written, runtime=name).ok for name in (None, "vllm", "transformers")] == [False, False, True]
