"""Any family, from the converter's 16-bit file or from the converter itself."""

import json

import gguf
import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import gguf_converter, gguf_families, gguf_models, llama_cpp, tiny
from tests.support.gguf_models import SIXTEEN, SMALL, tensors_in
from tests.support.mixes import every_scheme
from tests.support.strict_device import on_the_host
from tests.sweep import small
from workbench.errors import collected_notes
from workbench.model import skeleton
from workbench.model.checkpoint_weights import written_weights
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.roundings import RTN
from workbench.targets.gguf import GGUF, TYPES
from workbench.targets.gguf.converter import ConvertedFiles

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

Q8_0, Q4_1 = TYPES["q8_0"].scheme, TYPES["q4_1"].scheme


@pytest.fixture(scope="module")
def based(tmp_path_factory):
    made = {}
    return lambda family: (
        made.get(family) or made.setdefault(family, gguf_families.with_base(family, tmp_path_factory.mktemp(family)))
    )


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.parametrize("family", gguf_families.FAMILIES)
def test_every_row_lands_where_the_converter_has_it(based, family, tmp_path):
    """Q8_0 has one right rounding, so the `gguf` package can make the expected bytes from the template."""
    model, base = based(family)
    with collected_notes() as notes:
        written = wb.quantize(model, every_scheme(model, "gguf", [Q8_0]), tmp_path / "out", gguf_base=base)
    assert not any("settings" in note for note in notes)
    ours, theirs = tensors_in(written.path / "model.gguf"), tensors_in(base)
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        expected = values(theirs[name])
        step = np.abs(expected).max() / 127 if tensor.tensor_type.name == "Q8_0" else 0
        assert np.abs(values(tensor) - expected).max() <= 0.6 * step, name
    kept = {name for name, tensor in ours.items() if tensor.tensor_type.name == "BF16"}
    assert all(any(word in name for word in ("blk.2.", "_k_b", "_v_b", "shexp")) for name in kept), kept
    keys, expected_keys = map(gguf_converter.keys_of, (written.path / "model.gguf", base))
    changed = {key for key in keys | expected_keys if keys.get(key) != expected_keys.get(key)}
    own = "tokenizer." if family == "gemma4_text" else "tokenizer.ggml.add_"
    assert not [key for key in changed if not key.startswith(("general.", own))]
    assert (written.path / "model.gguf").stat().st_size == written.size.bytes


@pytest.mark.parametrize("family", gguf_families.FAMILIES)
def test_a_quantized_file_is_read_without_its_template(based, family, tmp_path):
    model, base = based(family)
    written = wb.quantize(model, every_scheme(model, "gguf", [Q4_1]), tmp_path / "out", gguf_base=base)
    opened = tiny.opened(model)
    read = written_weights(written.path, opened)
    expected = Quantizer(opened, GGUF, RTN, None).weights(written.recipe.fitted(opened.layout).assignment)
    assert read.assignment == expected.assignment
    for layer in opened.layout.layers:
        torch.testing.assert_close(read.layer(layer).float(), expected.layer(layer))


def test_a_run_from_a_template_stays_within_its_budget(based, tmp_path, workbench):
    model, base = based("qwen3_5")
    options = "--text words.txt --samples 4 --seq-len 32 --trials 1 --budget 720000 --target gguf --out run"
    assert not workbench("run", model, options, "--gguf-base", base)[0]
    report = wb.Report.load(tmp_path / "run" / "report.json")
    assert 705_000 < (report.checkpoint / "model.gguf").stat().st_size == report.results[0].bytes <= 720_000
    assert "--gguf-base path/to/model-16bit.gguf" in (report.checkpoint / "README.md").read_text()
    # out_proj's columns move in heads of 64, which would cut a super-block.
    moved = report.recipe.layer_map.entries["model.language_model.layers.0.linear_attn.out_proj"]
    assert TYPES[moved.data_type].weights == 32
    explorer = wb.explore(tmp_path / "run", 740_000, gguf_base=base)
    assert explorer.quantize(tmp_path / "explored").size == explorer.size


def test_a_checkouts_converter_gives_the_file_of_its_template(based, tmp_path, monkeypatch):
    """The converter knows no tiny tokenizer by its hash, and never holds more than a block on disk."""
    (model, base), held = based("deepseek_v2"), []
    recipe, release = every_scheme(model, "gguf", [Q4_1]), ConvertedFiles.release

    def measuring(files, tensors):
        held.append(sum(path.stat().st_size for path in files.path.parent.iterdir()))
        release(files, tensors)

    monkeypatch.setattr(ConvertedFiles, "release", measuring)
    with pytest.raises(wb.WorkbenchError, match=r"model type deepseek_v2.*git clone.*--llama-cpp llama\.cpp"):
        wb.quantize(model, recipe, tmp_path / "out")
    driven = wb.quantize(model, recipe, tmp_path / "out", llama_cpp=llama_cpp.CHECKOUT).path / "model.gguf"
    expected = wb.quantize(model, recipe, tmp_path / "based", gguf_base=base).path / "model.gguf"
    assert {x.name: x.data.tobytes() for x in tensors_in(driven).values()} == {
        x.name: x.data.tobytes() for x in tensors_in(expected).values()
    }
    keys = [{k: x for k, x in gguf_converter.keys_of(own).items() if ".add_" not in k} for own in (driven, expected)]
    assert keys[0] == keys[1]
    assert 0 < max(held) < 0.6 * base.stat().st_size


def test_the_converter_runs_no_code_of_a_model_unasked(tmp_path):
    """It is asked for a tokenizer that we do not know, and loads Dream's with trust_remote_code."""
    model = gguf_models.build("llama3", tmp_path / "built")
    model = tiny.altered(model, tmp_path / "model", architectures=["DreamModel"], mask_token_id=0)
    settings = json.loads((model / "tokenizer_config.json").read_text()) | {
        "auto_map": {"AutoTokenizer": ["own.T"] * 2}
    }
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "tokenizer.json").write_text((model / "tokenizer.json").read_text().replace("|'ll|'d", ""))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(wb.WorkbenchError, match=r"cannot convert model.*--trust-remote-code"):
        wb.quantize(model, SIXTEEN, tmp_path / "out", llama_cpp=llama_cpp.CHECKOUT)
    assert not (tmp_path / "ran").exists()


def test_a_predictor_counts_at_4_bits_and_can_be_pinned(based, tmp_path):
    model, base = based("glm4_moe")
    sens = wb.analyze(model, data_free=True)
    estimated, exact = (wb.search(sens, "5bpw", target="gguf", gguf_base=given) for given in (None, base))
    assert estimated.size.bytes == pytest.approx(exact.size.bytes, rel=0.02)
    assert any("No text reaches model.layers.2" in note and "4 bits" in note for note in exact.notes)
    written = tensors_in(wb.quantize(model, exact.recipe, tmp_path / "out", gguf_base=base).path / "model.gguf")
    assert "4" in written["blk.2.ffn_up_exps.weight"].tensor_type.name

    def predictor(found):
        return {scheme.bits for name, scheme in found.assignment.items() if ".layers.2." in name}

    assert predictor(wb.search(sens, "Q8_0", target="gguf", gguf_base=base)) == {8}
    kept = wb.search(sens, "1.3MB", target="gguf", gguf_base=base, pins={"layers.2": 16})
    assert not predictor(kept) and not any("No text" in note for note in kept.notes)
    assert kept.predicted_kl > 2 * wb.search(sens, "1.3MB", target="gguf", gguf_base=base).predicted_kl


@pytest.mark.parametrize("family", ["llama_biases", "qwen3_next"])
def test_the_default_device_has_no_effect(based, family, tmp_path, monkeypatch):
    """As in test_devices.py, with meta as the default a tensor that is made without a device fails."""
    monkeypatch.setattr(skeleton, "empty_model", on_the_host(skeleton.empty_model))
    model, base = based(family) if family == "qwen3_next" else (gguf_models.build(family, tmp_path / "model"), None)
    recipe, sens, kl = every_scheme(model, "gguf"), wb.analyze(model, **SMALL), []
    for default in ("meta", "cpu"):
        with torch.device(default):
            options = {"sensitivity": sens, "device": "cpu"}
            written = wb.quantize(model, recipe, tmp_path / default, rounding="gptq", gguf_base=base, **options)
            kl.append(wb.evaluate(model, written, baselines=False, **options).kl)
    assert kl[0] == kl[1]


def test_gemma_4s_gate_and_up_share_a_type(based):
    model, _ = based("gemma4_text")
    lines = wb.search(wb.analyze(model, data_free=True), "4.6bpw", target="gguf").recipe.export().splitlines()
    assert sum("ffn_gate_up_exps" in line for line in lines) == 2
    assert not any("ffn_gate_exps" in line or "ffn_up_exps" in line for line in lines)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [
        ("olmo2", "model.layers.1.mlp.down_proj.weight"),
        ("olmo2", "model.layers.1.self_attn.k_norm.weight"),
        ("olmo2", "lm_head.weight"),
        ("smollm3", "model.layers.0.self_attn.q_proj.weight"),
        ("neox", "gpt_neox.layers.1.attention.query_key_value.bias"),
        ("deepseek_v2", "model.layers.1.self_attn.kv_b_proj.weight"),
        ("deepseek_v2", "model.layers.1.mlp.gate.weight"),
        ("deepseek_v2", "model.layers.1.mlp.experts.3.up_proj.weight"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj_bias"),
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
    ],
)
def test_a_template_that_differs_in_one_weight_is_refused(based, family, tensor, tmp_path):
    def change(tensors):
        tensors[tensor].view(-1)[-3] *= 1.02

    model, base = based(family)
    with pytest.raises(wb.WorkbenchError, match="does not hold the weights of tuned"):
        wb.quantize(tiny.altered(model, tmp_path / "tuned", change), SIXTEEN, tmp_path / "out", gguf_base=base)
    assert not (tmp_path / "out").exists()


def test_a_template_from_before_the_config_was_changed(based, tmp_path):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    known = gguf_models.build("llama", tmp_path / "llama")
    base = gguf_converter.convert(known, tmp_path / "base.gguf")
    with pytest.raises(wb.WorkbenchError, match=r"differ from those of one in llama\.rope\.freq_base"):
        wb.quantize(tiny.altered(known, tmp_path / "one", **rope), SIXTEEN, tmp_path / "out", gguf_base=base)
    model, base = based("smollm3")
    with pytest.raises(wb.WorkbenchError, match=r"differ from those of other in smollm3\.rope\.freq_base"):
        wb.quantize(tiny.altered(model, tmp_path / "other", **rope), SIXTEEN, tmp_path / "out", gguf_base=base)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PARTIAL = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("olmo2", {"hidden_act": "gelu"}, "hidden_act.*autoround"),
        ("olmo2", {"rope_parameters": YARN}, "rope.scaling.type"),
        ("olmo2", {"rope_parameters": YARN | {"beta_fast": 4.0}}, "beta_fast.*autoround"),
        ("olmo2", {"rope_parameters": LLAMA_3}, "rope_freqs"),
        ("olmo2", {"rms_norm_eps": 0.1}, "epsilon"),
        ("neox", {"rope_parameters": PARTIAL, "rotary_pct": 0.5}, "rope.dimension_count"),
        ("neox", {"use_parallel_residual": False}, "use_parallel_residual"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers.*autoround"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob.*autoround"),
        ("glm4_moe", {"routed_scaling_factor": 2.5}, "expert_weights_scale"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob.*autoround"),
        ("gemma4_text", {"sliding_window": 16}, "sliding_window"),
    ],
)
def test_no_template_is_used_or_passed_that_llama_cpp_would_run_otherwise(based, family, changes, words, tmp_path):
    model, base = based(family)
    other = tiny.altered(model, tmp_path / "other", **changes)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.quantize(other, SIXTEEN, tmp_path / "out", gguf_base=base)
    assert not (tmp_path / "out").exists()
    assert words.partition(".*")[0] in str(wb.check(base, model=other).findings)
    assert not wb.check(base, model=other).ok


def test_a_template_does_not_get_a_known_family_past_its_refusal(tmp_path):
    model = gguf_models.build("llama", tmp_path / "model", hidden_act="gelu")
    base = gguf_converter.convert(model, tmp_path / "base.gguf")
    with pytest.raises(wb.WorkbenchError, match=r"hidden_act.*autoround"):
        wb.quantize(model, SIXTEEN, tmp_path / "out", gguf_base=base)
    with pytest.raises(wb.WorkbenchError, match="hidden_act"):
        wb.evaluate(model, base, baselines=False, **SMALL)
    model = gguf_models.build("gemma3_text", tmp_path / "gemma", query_pre_attn_scalar=32)
    with pytest.raises(wb.WorkbenchError, match=r"scales the queries.*without --gguf-base"):
        wb.quantize(model, SIXTEEN, tmp_path / "out", gguf_base=gguf_converter.convert(model, base))


@pytest.mark.parametrize("model_type", gguf_families.WITH_WINDOW)
def test_a_templates_context_ends_at_a_window_that_llama_cpp_ignores(model_type, tmp_path):
    model, base = gguf_families.with_window(model_type, tmp_path)
    with collected_notes() as notes:
        written = wb.quantize(model, SIXTEEN, tmp_path / "out", gguf_base=base).path / "model.gguf"
    contexts = [value for key, (_, value) in gguf_converter.keys_of(written).items() if key.endswith(".context_length")]
    is_cut = model_type != "gemma2"
    assert contexts == [16 if is_cut else 2048]
    assert any("context of 16 tokens" in note for note in notes) == is_cut
    assert wb.check(written, model=model).findings == []
    assert wb.check(base, model=model).ok != is_cut
    with collected_notes() as notes:
        written_weights(base, tiny.opened(model))
    assert any("context of 16 tokens" in note for note in notes) == is_cut
    # Only Phi-3's file shows by itself a window that llama.cpp ignores.
    assert wb.check(base).ok == (model_type != "phi3")


@pytest.mark.parametrize("family", [None, "llama", "olmo2"])
def test_a_header_holds_nothing_private_and_nothing_about_another_file(based, family, tmp_path):
    model, base = based(family) if family == "olmo2" else (gguf_models.build("llama", tmp_path / "llama"), None)
    model = tiny.altered(model, tmp_path / "canary-folder")
    if family:
        planted = ("general.name", "general.license", "general.base_model.0.repo_url", "quantize.imatrix.file")
        planted += ("training.data", f"{family}.note", "tokenizer.huggingface.json", "tokenizer.chat_template.mine")
        keys = dict.fromkeys(planted, "canary") | {"general.tags": ["canary"], f"{family}.files": ["canary"]}
        base = gguf_converter.with_keys(
            base or gguf_converter.convert(model, tmp_path / "b.gguf"), tmp_path / "canary.gguf", keys
        )
    written = wb.quantize(model, SIXTEEN, tmp_path / "out", gguf_base=base).path / "model.gguf"
    assert b"canary" not in written.read_bytes().lower()


def test_templates_in_float16_and_float32_serve_too(based, tmp_path):
    model, base = based("deepseek_v2")
    recipe = every_scheme(model, "gguf", [Q4_1])
    expected = tensors_in(wb.quantize(model, recipe, tmp_path / "bf16", gguf_base=base).path / "model.gguf")
    for outtype in ("f16", "f32"):
        other = gguf_converter.convert(model, tmp_path / f"{outtype}.gguf", outtype, byte_level=True)
        written = tensors_in(wb.quantize(model, recipe, tmp_path / outtype, gguf_base=other).path / "model.gguf")
        assert all(np.allclose(values(written[name]), values(expected[name]), 0, 1e-7) for name in expected)


def test_other_mistakes_with_a_template(based, tmp_path):
    model, base = based("olmo2")
    quantized = wb.quantize(model, "w8a16", tmp_path / "q", target="gguf", gguf_base=base).path
    (tmp_path / "cut.gguf").write_bytes(base.read_bytes()[:-1000])
    for given, words in (
        (quantized / "model.gguf", "already quantized"),
        (tmp_path / "cut.gguf", "truncated"),
        (tmp_path / "absent.gguf", "does not exist"),
        (model / "config.json", "no GGUF file"),
        (based("neox")[1], "does not hold the weights"),
    ):
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.run(model, "5bpw", out=tmp_path / "run", target="gguf", gguf_base=given, **SMALL)
    with pytest.raises(wb.WorkbenchError, match="for the gguf target"):
        wb.quantize(model, "w8a16", tmp_path / "out", gguf_base=base)
    with pytest.raises(wb.WorkbenchError, match="overlaps"):  # The template would be replaced.
        wb.quantize(model, SIXTEEN, quantized, gguf_base=quantized / "model.gguf")


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("granitemoehybrid", {}, r"blk.1.ssm_in.weight: llama.cpp needs"),
        ("nemotron_h", {}, r"blk.3.ssm_in.weight: llama.cpp needs"),
        ("glm_moe_dsa", {}, r"blk.1.ffn_gate_inp.weight: llama.cpp needs"),
        ("param2moe", {}, r"blk.1.exp_probs_b.bias: llama.cpp needs"),
        ("sarvam_mla", {}, r"q_lora_rank: llama.cpp needs"),
        ("llama4_text", {}, "attention_chunk_size"),
        ("mellum", {}, "no sliding block"),
        ("solar_open", {"partial_rotary_factor": None, "rope_parameters": {"rope_theta": 1e6}}, "rope.dimension_count"),
    ],
)
def test_what_the_converter_writes_and_llama_cpp_cannot_run_is_refused(model_type, changes, cause, tmp_path):
    small.build(model_type, model := tmp_path / "model")
    config = {key: value for key, value in (tiny.config_of(model) | changes).items() if changes.get(key, 1)}
    (model / "config.json").write_text(json.dumps(config))
    base = gguf_converter.convert(model, tmp_path / "base.gguf", pre="smollm", byte_level=True)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.quantize(model, SIXTEEN, tmp_path / "out", gguf_base=base)
