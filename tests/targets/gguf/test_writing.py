"""The GGUF files that we write, against llama.cpp's converter and the `gguf` package's reader."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import workbench as wb
from tests.support import gguf_converter, gguf_models, published, tiny
from tests.support.gguf_keys import compared_keys
from tests.support.gguf_models import SIXTEEN, SMALL, tensors_in
from tests.support.mixes import every_scheme
from workbench.model.checkpoint_weights import written_weights
from workbench.rounding.quantizer import Quantizer
from workbench.schemes.nearest import rtn_error
from workbench.schemes.roundings import GPTQ, RTN
from workbench.schemes.scheme import FULL
from workbench.targets.gguf import GGUF, TYPES
from workbench.writer import conversion, plan

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

READ_BACK = ["llama_biases", "qwen2_moe", "gemma3", "granitemoeshared", "gpt2", "phi3_longrope", "qwen3_next"]
READ_BACK += ["qwen3_5", "deepseek_v32", "gpt_oss_mxfp4"]
GENERAL = ("general.type", "general.file_type", "general.quantization_version")
IDLE = ("ggml.scores", "ggml.pre", "ggml.token_type")
SCHEMES = [block.scheme for block in TYPES.values()]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    root = tmp_path_factory.mktemp("wide")
    return lambda family: root / family if (root / family).exists() else gguf_models.build(family, root / family)


def assert_same_tensors(ours, theirs):
    written, expected = tensors_in(ours), tensors_in(theirs)
    # llama.cpp needs this one for Pixtral, and the converter loses it.
    assert written.keys() - {"v.token_embd.img_break"} == expected.keys()
    for name, tensor in expected.items():
        assert list(written[name].shape) == list(tensor.shape), name
        values = [gguf.dequantize(own.data, own.tensor_type) for own in (written[name], tensor)]
        assert np.allclose(*values, 1e-6 * name.startswith("rope_"), 0), name
        assert written[name].tensor_type == tensor.tensor_type, name


@pytest.mark.parametrize("family", gguf_models.FAMILIES)
def test_at_16_bits_the_files_are_the_converters(wide, family, tmp_path):
    model = wide(family)
    folder = wb.quantize(model, SIXTEEN, tmp_path / "out").path
    # For these two the converter insists on marks that the tiny tokenizers lack.
    options = {"outtype": "f16" if family == "gpt2" else "bf16", "byte_level": family in ("glm4_moe", "deepseek_v32")}
    assert (folder / "mmproj.gguf").exists() == (family in gguf_models.WITH_TOWER)
    for ours in folder.glob("*.gguf"):
        theirs = gguf_converter.convert(model, tmp_path / ours.name, mmproj=ours.stem == "mmproj", **options)
        assert_same_tensors(ours, theirs)
        keys, expected = compared_keys(ours, *GENERAL), compared_keys(theirs, *GENERAL)
        if family == "gpt_oss_mxfp4":  # The converter names the experts' type, and we the file's size class.
            expected["general.file_type"] = keys["general.file_type"]
        if family == "phi3_longrope":  # Past this, llama.cpp would use the long factors for short texts too.
            expected["phi3.context_length"] = expected["phi3.rope.scaling.original_context_length"]
        if ours.stem == "model" and keys["tokenizer.ggml.model"][1] == "gemma4":
            # This kind merges by ranks, and for it alone the converter overlooks added tokens that look special.
            keys, expected = ({k: x for k, x in own.items() if not k.endswith(IDLE)} for own in (keys, expected))
        assert keys == expected


@pytest.mark.parametrize("family", READ_BACK)
def test_every_type_reads_back_and_the_size_is_exact(wide, family, tmp_path):
    model = wide(family)
    recipe = every_scheme(model, "gguf", [*SCHEMES, FULL])
    written = wb.quantize(model, recipe, tmp_path / "out")
    assert (written.path / "model.gguf").stat().st_size == written.size.bytes == recipe.size(model).bytes
    assert {path.name for path in written.path.glob("[!.]*")} - {"mmproj.gguf"} == {
        *("model.gguf", "workbench_recipe.json", "workbench_seen_text.json")
    }
    opened = tiny.opened(model)
    read = written_weights(written.path, opened)
    expected = Quantizer(opened, GGUF, RTN, None).weights(read.assignment)
    assert read.assignment == {name: s for name, s in written.recipe.requested(opened.layout).items() if s.quantized}
    for layer in (layer for layer in opened.layout.layers if layer.kind != "tower"):
        kept = slice(read.rows_held(layer) if layer.kind in ("embedding", "head") else None)
        torch.testing.assert_close(read.layer(layer)[kept].float(), expected.layer(layer)[kept], atol=1e-4, rtol=1e-3)
    for name in (tensor.name for tensor in opened.layout.others):
        torch.testing.assert_close(read.tensor(name).float(), opened.reader.plain(name).float())
    assert wb.check(written, model=model).findings == []


@pytest.mark.parametrize("family", ["llama", "gemma3", "granitemoeshared", "qwen3_next", "gpt_oss_mxfp4"])
def test_runs_of_rows_give_the_same_bytes(wide, family, tmp_path, monkeypatch):
    recipe = every_scheme(wide(family), "gguf", [FULL, *SCHEMES])
    whole = wb.quantize(wide(family), recipe, tmp_path / "whole").path
    monkeypatch.setattr(plan, "TASK_ELEMENTS", 96 * 128)  # No multiple of a head.
    in_runs = wb.quantize(wide(family), recipe, tmp_path / "runs").path
    assert (whole / "model.gguf").read_bytes() == (in_runs / "model.gguf").read_bytes()


def test_a_run_that_was_cut_off_goes_on(wide, tmp_path, monkeypatch):
    model, convert, calls = wide("llama3"), conversion._convert, []
    recipe = every_scheme(model, "gguf", SCHEMES)
    expected = (wb.quantize(model, recipe, tmp_path / "whole").path / "model.gguf").read_bytes()

    def cut_off(*arguments):
        calls.append(None)
        if len(calls) > 8:
            raise KeyboardInterrupt
        return convert(*arguments)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(conversion, "_convert", cut_off)
        wb.quantize(model, recipe, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    resumed = wb.quantize(model, recipe, tmp_path / "out")
    assert resumed.resumed_bytes > 0
    assert (resumed.path / "model.gguf").read_bytes() == expected


def test_reading_back_finds_wrong_packing(wide, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.schemes.block_bytes._six_bit_pairs", lambda s, t: [s[:, :6], t[:, :6]])
    with pytest.raises(wb.WorkbenchError, match="Read back"):
        wb.quantize(wide("llama"), "w4a16", tmp_path / "out", target="gguf")


def test_transformers_loads_the_file_with_our_logits(wide, tmp_path):
    from transformers import AutoModelForCausalLM

    model, tokens = wide("llama_tied"), torch.arange(5, 45)[None]
    written = wb.quantize(model, every_scheme(model, "gguf", SCHEMES), tmp_path / "out").path
    loaded = AutoModelForCausalLM.from_pretrained(written, gguf_file="model.gguf", dtype=torch.float32)
    opened = tiny.opened(model)
    with opened.runner.using(written_weights(written, opened)), torch.no_grad():
        torch.testing.assert_close(opened.runner.whole()(tokens).logits, loaded(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def report(wide, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return wb.run(wide("llama_tied"), 700_000, out=out, target="gguf", trials=2, **SMALL)


def test_a_run_fills_its_budget_and_measures_the_file(report):
    size = (report.checkpoint / "model.gguf").stat().st_size
    assert 0.99 * 700_000 < size == report.results[0].bytes == report.recipe.provenance["bytes"] <= 700_000
    assert (report.recipe.rounding, report.recipe.provenance["trials"]) == ("gptq", 2)
    assert report.recipe.layer_map.entries["model.embed_tokens"].quantized
    assert report.conditions.held_out.proven
    assert {"uniform 5-bit", "rule-of-thumb mix"} <= {result.name for result in report.results}


def test_each_rounding_beats_the_simpler_one(report, wide, tmp_path):
    model, kl = wide("llama_tied"), {"gptq": report.kl}
    for rounding in ("rtn", "weighted"):
        written = wb.quantize(model, report.recipe, tmp_path / rounding, rounding=rounding)
        kl[rounding] = wb.evaluate(model, written.path / "model.gguf", baselines=False).kl
    assert kl["gptq"] < kl["weighted"] < kl["rtn"]


def test_a_tied_embeddings_price_counts_its_look_ups(report, wide):
    """Feedback that suits the head makes each row's plain error larger, which is what a look-up gets."""
    sens, model = wb.Sensitivity.load(report.checkpoint.parent / "sensitivity.npz"), tiny.opened(wide("llama_tied"))
    layer, scheme = model.layout.layers[0], TYPES["q3_k"].scheme

    def ratio(look_ups):
        columns = {**sens.statistics.columns, layer.name: sens.statistics.columns[layer.name] * look_ups}
        provenance = {**sens.provenance, "analysis": f"{sens.key}{look_ups:.0f}"}
        changed = replace(sens, statistics=replace(sens.statistics, columns=columns), provenance=provenance)
        return Quantizer(model, GGUF, GPTQ, changed).kl_ratios({layer: [scheme]})[layer.name, scheme]

    quantizer = Quantizer(model, GGUF, GPTQ, sens)
    quantizer.kl_ratios({layer: [scheme]})
    quantized, weight = quantizer.quantized(layer, scheme), model.reader.weight(layer)
    plain = (quantized.values() - weight).square().sum() / rtn_error(weight, quantized.grid).square().sum()
    assert abs(ratio(1e6) - plain) < abs(ratio(0) - plain) / 2


def test_the_card_has_commands_for_llama_cpp_and_ollama(report):
    local = (report.checkpoint / "README.md").read_text()
    assert "llama-cli -m path/to/this-model/model.gguf" in local
    assert "echo FROM path/to/this-model/model.gguf > Modelfile" in local
    card = wb.model_card(report, repo_id="me/small-GGUF")
    assert "llama-cli --hf-repo me/small-GGUF --hf-file model.gguf" in card.text
    assert "ollama run hf.co/me/small-GGUF:model.gguf" in card.text
    assert "gguf" in card.metadata["tags"]
    assert "vllm" not in card.text.lower()


def test_the_explorer_writes_the_size_that_it_shows(report, tmp_path):
    explorer = wb.explore(report.checkpoint.parent)
    assert explorer.size.bytes == report.results[0].bytes
    explorer.pin("lm_head", 8)
    assert not explorer._view.actions.quantize.disabled
    assert (explorer.quantize(tmp_path / "out").path / "model.gguf").stat().st_size == explorer.size.bytes <= 700_000
    explorer.export(tmp_path / "types.txt")
    assert (tmp_path / "types.imatrix.gguf").exists()


def test_without_the_model_the_size_is_called_an_estimate_and_writing_says_if_it_is_over(wide, tmp_path):
    model = shutil.copytree(wide("llama_tied"), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{# long #}" * 5000)
    sens = wb.analyze(model, data_free=True)
    exact = wb.search(sens, 750_000, target="gguf")
    assert wb.quantize(model, exact.recipe, tmp_path / "exact").size == exact.size
    moved = model.rename(tmp_path / "moved")
    with pytest.warns(wb.WorkbenchWarning, match="is an estimate"):
        estimated = wb.search(sens, 750_000, target="gguf")
    with pytest.warns(wb.WorkbenchWarning, match="more than the recipe's budget"):
        assert wb.quantize(moved, estimated.recipe, tmp_path / "over").size.bytes > 750_000


def test_towers_go_to_a_file_that_the_size_does_not_count(wide, tmp_path):
    model = shutil.copytree(wide("gemma3"), tmp_path / "model")
    (model / "preprocessor_config.json").unlink()
    with pytest.warns(wb.WorkbenchWarning, match="No mmproj.*image_mean"):
        blind = wb.quantize(model, SIXTEEN, tmp_path / "blind")
    written = wb.quantize(wide("gemma3"), SIXTEEN, tmp_path / "out")
    assert [(own.path / "mmproj.gguf").exists() for own in (blind, written)] == [False, True]
    assert blind.size == written.size
    report = wb.evaluate(wide("gemma3"), written, tiny.TEXT, samples=2, seq_len=16, baselines=False)
    weights = sum(tensor.n_elements for tensor in tensors_in(written.path / "model.gguf").values())
    assert report.rows()[1]["file_bpw"] == 8 * written.size.bytes / weights


def test_a_large_file_is_written_in_parts_of_an_exact_size(wide, tmp_path):
    model, recipe = wide("llama"), every_scheme(wide("llama"), "gguf", SCHEMES)
    whole = wb.quantize(model, recipe, tmp_path / "whole")
    for limit in (300_000, 1_000_000):  # Under the second, only the 16-bit model would be split.
        written = wb.quantize(model, recipe, tmp_path / str(limit), split_size=limit)
        parts = sorted(written.path.glob("*.gguf"))
        sizes = [part.stat().st_size for part in parts]
        assert (max(sizes) <= limit, sum(sizes), len(parts) > 1) == (True, written.size.bytes, whole.size.bytes > limit)
        tensors = {name: x for part in parts for name, x in tensors_in(part).items()}
        assert all(
            np.array_equal(tensors[name].data, x.data) for name, x in tensors_in(whole.path / "model.gguf").items()
        )
        assert wb.check(written, model=model).findings == []
    with pytest.warns(wb.WorkbenchWarning, match="no tensor is ever cut"):
        wb.quantize(model, recipe, tmp_path / "small", split_size=50_000)


def test_the_header_has_the_licence_and_says_that_the_mix_is_ours(wide, tmp_path):
    model = shutil.copytree(wide("mixtral"), tmp_path / "model")
    (model / "README.md").write_text("---\nlicense: other\nlicense_name: mill\nlicense_link: /home/me/LICENSE\n---\n")
    keys = gguf_converter.keys_of(wb.quantize(model, SIXTEEN, tmp_path / "out").path / "model.gguf")
    general = {key.removeprefix("general."): value for key, (_, value) in keys.items()}
    assert (general["license"], general["license.name"], general["size_label"]) == ("other", "mill", "4x1.2M")
    assert "mixed-precision-workbench" in general["description"]
    assert not {"license.link", "base_model.count"} & general.keys()  # Both would be local paths.


def test_mimo_is_written_as_it_is_published(tmp_path):
    """MiMo-V2.5 has its own code, a fused qkv_proj in FP8 chunks, and a predictor."""
    model, values = published.mimo(tmp_path / "mimo")
    written = wb.quantize(model, SIXTEEN, tmp_path / "out").path / "model.gguf"
    keys = {key.removeprefix("mimo2."): value for key, (_, value) in gguf_converter.keys_of(written).items()}
    assert (keys["block_count"], keys["attention.head_count_kv"]) == (4, [2, 4, 2, 4])
    tensor = tensors_in(written)["blk.3.attn_qkv.weight"]
    expected = values["model.mtp.layers.0.self_attn.qkv_proj.weight"].bfloat16().float()
    assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)


def test_a_model_in_memory_gives_the_same_tensors(wide, tmp_path):
    from transformers import AutoModelForCausalLM

    folder, recipe = wide("mixtral"), every_scheme(wide("mixtral"), "gguf", SCHEMES)
    in_memory = AutoModelForCausalLM.from_pretrained(folder)
    one, other = (
        tensors_in(wb.quantize(model, recipe, tmp_path / name, tokenizer=folder).path / "model.gguf")
        for name, model in (("folder", folder), ("memory", in_memory))
    )
    assert all(np.array_equal(one[name].data, other[name].data) for name in one | other)


def test_export_writes_an_imatrix_and_replaces_only_its_own(report, workbench, tmp_path):
    options = ("export", report.checkpoint, "--sensitivity", report.checkpoint.parent / "sensitivity.npz", "--out")
    for _ in range(2):
        assert "--tensor-type-file types.txt --imatrix types.imatrix.gguf" in workbench(*options, "types.txt")[1]
    sens, tensors = wb.Sensitivity.load(options[3]), tensors_in(tmp_path / "types.imatrix.gguf")
    expected = sens.statistics.importance(sens.layout.by_name["model.layers.1.mlp.down_proj"])
    stored = tensors["blk.1.ffn_down.weight.in_sum2"].data / tensors["blk.1.ffn_down.weight.counts"].data
    np.testing.assert_allclose(stored.ravel(), expected / expected.mean(), rtol=1e-3, atol=1e-5)
    (tmp_path / "mine.imatrix.gguf").write_bytes(b"GGUF, and hours of work")
    assert "which we did not write" in workbench(*options, "mine.txt")[0]
    assert not (tmp_path / "mine.txt").exists()


@pytest.mark.parametrize(("family", "stated"), [("llama", False), ("qwen2", True)])
def test_the_first_token_follows_what_the_tokenizer_does(wide, tmp_path, family, stated):
    model = shutil.copytree(wide(family), tmp_path / "model")
    data = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(data | {"add_bos_token": stated}))
    keys = gguf_converter.keys_of(wb.quantize(model, SIXTEEN, tmp_path / "out").path / "model.gguf")
    tokenizer = tiny.opened(model).tokenizer
    assert keys["tokenizer.ggml.add_bos_token"][1] == (tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def test_weights_too_large_for_a_block_stay_at_16_bits(wide, tmp_path):
    name = "model.layers.1.mlp.down_proj"
    model = tiny.altered(wide("llama"), tmp_path / "model", lambda x: x[f"{name}.weight"][0, :1].fill_(1e12))
    found = wb.search(wb.analyze(model, data_free=True), "6.5bpw", target="gguf")
    assert found.recipe.layer_map.entries[name] == FULL
    written = wb.quantize(model, found.recipe, tmp_path / "out")
    assert len(wb.evaluate(model, written, tiny.TEXT, samples=2, seq_len=16).results) > 1
    with pytest.raises(wb.WorkbenchError, match="overflow"):
        wb.quantize(model, "w4a16", tmp_path / "over", target="gguf")


def test_an_unknown_pre_tokenizer_is_refused_before_the_analysis(wide, tmp_path, monkeypatch):
    model = shutil.copytree(wide("llama3"), tmp_path / "model")
    data = json.loads((model / "tokenizer.json").read_text())
    data["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"\p{L}{1,5}|."}
    (model / "tokenizer.json").write_text(json.dumps(data))
    monkeypatch.setattr("workbench.pipeline.analyze_as", None)
    with pytest.raises(wb.WorkbenchError, match="--llama-cpp"):
        wb.run(model, "5bpw", out=tmp_path / "run", target="gguf")
    base = gguf_converter.convert(model, tmp_path / "base.gguf")
    with pytest.raises(wb.WorkbenchError, match="llama-bpe, splits otherwise"):
        wb.quantize(model, "w4a16", tmp_path / "out", target="gguf", gguf_base=base)
