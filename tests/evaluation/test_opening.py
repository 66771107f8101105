"""What transformers, PEFT or llama.cpp loads, `evaluate`, `compare` and `check` all accept. They agree on faults."""

import json
import shutil
from functools import partial

import gguf
import pytest
import torch
from huggingface_hub import errors, scan_cache_dir
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import workbench as wb
from tests.support import gguf_models, tiny
from tests.support.gguf_models import rewritten
from workbench.targets.gguf.names import tagged_gguf

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

FEW = {"text": tiny.OTHER_TEXT, "samples": 2, "seq_len": 32}
PLAIN = {"bits": 16, "extra_config": {}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}


def words(codes):
    """Eight codes of the last axis in each."""
    return (codes.long().unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def rounded(weight):
    groups = weight.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1) / 7.5).bfloat16()
    return (groups / scales.float()[..., None] + 8).round().clamp(0, 15).flatten(1), scales


def in_gptq(tensors):
    for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
        codes, scales = rounded(tensors.pop(name))
        parts = {"qweight": words(codes).T, "qzeros": words(torch.full(scales.T.shape, 7)), "scales": scales.T.half()}
        tensors |= {name.replace("weight", leaf): part.contiguous() for leaf, part in parts.items()}


def kl_by_all(source, checkpoint):
    """The one KL of a checkpoint that all three commands accept."""
    assert wb.check(checkpoint).ok
    assert wb.check(checkpoint, model=source).ok
    (entry,) = wb.compare(source, [checkpoint], prompts=(), **FEW).entries
    report = wb.evaluate(source, checkpoint, **FEW)
    assert entry.decoded
    assert report.results[0].kl == pytest.approx(entry.kl, rel=1e-4)
    return report


def refused_by_all(source, checkpoint, cause):
    assert cause in repr(checked := wb.check(checkpoint, model=source))
    assert not checked.ok
    for measure in (wb.evaluate, wb.compare):
        with pytest.raises(wb.WorkbenchError, match=cause):
            measure(source, checkpoint, **FEW)


def test_a_gptq_checkpoint_is_evaluated_beside_baselines_and_gets_no_card_of_ours(llama, tmp_path):
    report = kl_by_all(llama, tiny.altered(llama, tmp_path / "gptq", in_gptq, quantization_config=GPTQ))
    assert report.kl > 1e-4
    assert report.results[0].bpw == pytest.approx(4.625)
    assert wb.Report.load(report.save(tmp_path / "report.json")).rival.bytes >= report.results[0].bytes
    with pytest.raises(wb.WorkbenchError, match="this checkpoint's is gptq"):
        wb.model_card(report)


@pytest.mark.parametrize("lost", ["model.layers.1.mlp.up_proj.qzeros", "model.layers.1.input_layernorm.weight"])
def test_check_finds_what_a_gptq_checkpoint_lacks(llama, tmp_path, lost):
    folder = tiny.altered(llama, tmp_path / "gptq", lambda x: (in_gptq(x), x.pop(lost)), quantization_config=GPTQ)
    (finding,) = wb.check(folder).findings
    assert (finding.severity, finding.modules) == ("error", lost.removesuffix(".qzeros"))


def test_all_refuse_a_checkpoint_of_other_weights(llama, tmp_path):
    other = tiny.build("llama", tmp_path / "other", seed=1)
    refused_by_all(llama, tiny.altered(other, tmp_path / "gptq", in_gptq, quantization_config=GPTQ), "another model")


@pytest.fixture(scope="module")
def text_only(models, tmp_path_factory):
    """Gemma 3 as AutoModelForCausalLM saves it from its text config."""
    whole, folder = models("gemma3"), tmp_path_factory.mktemp("text") / "text"
    shutil.copytree(whole, folder)
    kept = {name: x for name, x in tiny.tensors_of(whole).items() if "language_model." in name}
    tensors = {"model." + name.rpartition("model.")[2]: x for name, x in kept.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(tiny.config_of(whole)["text_config"]))
    return folder


def test_a_quantization_of_the_text_model_alone_is_one_of_the_whole_model_at_the_same_size(models, text_only, tmp_path):
    source = models("gemma3")
    text = tiny.altered(text_only, tmp_path / "text", in_gptq, quantization_config=GPTQ)
    whole = tiny.altered(source, tmp_path / "whole", in_gptq, quantization_config=GPTQ)
    report = kl_by_all(source, text)
    assert report.source.bytes == pytest.approx(tiny.written_bytes(text_only), rel=0.01)
    compared = wb.compare(source, [text, whole], prompts=(), **FEW)
    frame = compared.to_frame()
    assert list(frame.kl) == pytest.approx([report.kl] * 2, rel=1e-4)
    assert tiny.written_bytes(whole) > 1.2 * tiny.written_bytes(text)
    assert frame.bytes[0] == pytest.approx(frame.bytes[1], rel=0.06)  # Headers are counted whole.
    assert frame.file_bpw.min() == pytest.approx(report.to_frame().file_bpw[1], rel=1e-3)
    assert "without the vision tower" in repr(compared)
    assert wb.compare(source, [whole], prompts=(), **FEW).entries[0].bytes == tiny.written_bytes(whole)


@pytest.mark.parametrize("saved_too", [None, ["norm"]])
def test_an_adapter_of_the_text_model_alone_is_merged_into_the_whole_model(models, text_only, tmp_path, saved_too):
    import peft

    config = peft.LoraConfig(
        target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM", modules_to_save=saved_too
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(text_only), config)
    adapted.peft_config["default"].base_model_name_or_path = str(models("gemma3"))
    adapted.save_pretrained(tmp_path / "adapter")
    merged = adapted.merge_and_unload().model.layers[1].self_attn.q_proj.weight
    written = tiny.tensors_of(wb.quantize(tmp_path / "adapter", PLAIN, tmp_path / "out").path)
    (ours,) = (x for name, x in written.items() if name.endswith("model.layers.1.self_attn.q_proj.weight"))
    torch.testing.assert_close(ours, merged, atol=4e-3, rtol=0)
    assert any("vision" in name for name in written)


@pytest.mark.parametrize("packing", ["gptq", "ours"])
def test_tensors_that_nothing_runs_are_not_demanded(models, tmp_path, packing):
    lean, predictor = models("qwen3"), {"mtp.fc.weight": torch.ones(64, 128), "mtp.norm.weight": torch.ones(64)}
    source = tiny.altered(
        lean, tmp_path / "source", lambda x: x.update({k: v.bfloat16() for k, v in predictor.items()})
    )
    if packing == "gptq":
        checkpoint = tiny.altered(lean, tmp_path / "gptq", in_gptq, quantization_config=GPTQ)
    else:
        checkpoint = wb.quantize(lean, "w4a16", tmp_path / "ours", target="compressed-tensors").path
    assert kl_by_all(source, checkpoint).kl == pytest.approx(wb.evaluate(lean, checkpoint, **FEW).kl)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    source = gguf_models.build("llama", folder / "source")
    return source, wb.quantize(source, PLAIN, folder / "base", target="gguf").path / "model.gguf"


def without_norms(values):
    for name in [name for name in values if "ffn_norm" in name]:
        del values[name]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"change": without_norms}, "needs this tensor"),
        ({"change": lambda values: values.update({"blk.0.ssm_a": values["output_norm.weight"]})}, "no such tensor"),
        ({"keys": {"llama.block_count": 3}}, "has tensors of 2 blocks"),
        ({"keys": {"llama.attention.head_count": None}}, "needs this key"),
    ],
)
def test_all_give_llama_cpps_verdict_on_a_file_that_it_does_not_load(converted, tmp_path, edit, cause):
    source, base = converted
    broken = rewritten(base, tmp_path / "broken.gguf", lambda _: "F32", **edit)
    assert cause in repr(wb.check(broken))
    refused_by_all(source, broken, cause)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.quantize(source, "w4a16", tmp_path / "out", target="gguf", gguf_base=broken)


def test_a_predictor_that_only_the_config_counts_has_its_remedy(converted, tmp_path, monkeypatch):
    source, base = converted
    write = gguf.GGUFWriter.write_header_to_file
    monkeypatch.setattr(
        gguf.GGUFWriter, "write_header_to_file", lambda x: (x.add_uint32("llama.nextn_predict_layers", 1), write(x))
    )
    refused_by_all(source, rewritten(base, tmp_path / "a.gguf", keys={"llama.block_count": 3}), "--no-mtp")


PUBLISHED = [
    *("M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q2_K_XL.gguf", "M-Q2_K.gguf", "M-IQ4_XS.gguf", "m_q4_0.gguf"),
    *("M-Q5_K_M-imat.gguf", "M-Q6_K-imatrix.gguf", "M-Q8_0.gguf", "mtp-M-Q3_K_S.gguf", "mmproj-F16.gguf"),
    *("Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf", "imatrix_unsloth.gguf"),
    *("BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "first", "parts"),
    [
        (None, "M-Q4_K_M.gguf", 1),
        ("q4_k_m", "M-Q4_K_M.gguf", 1),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf", 1),
        ("Q2_K", "M-Q2_K.gguf", 1),
        ("Q2_K_XL", "M-UD-Q2_K_XL.gguf", 1),
        ("Q4_0", "m_q4_0.gguf", 1),
        ("Q5_K_M", "M-Q5_K_M-imat.gguf", 1),
        ("Q6_K", "M-Q6_K-imatrix.gguf", 1),
        ("Q8_0", "M-Q8_0.gguf", 1),
        ("BF16", "BF16/M-BF16-00001-of-00002.gguf", 2),
        ("Q8_0/M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf", 2),
    ],
)
def test_a_tag_finds_its_file_among_those_that_people_publish(tag, first, parts):
    found = tagged_gguf("a/b", PUBLISHED, tag)
    assert (found[0], len(found)) == (first, parts)


@pytest.mark.parametrize("tag", ["Q3_K_S", "F16", "Q4_XS", "imatrix_unsloth", "Q4_K"])
def test_drafts_towers_and_parts_of_a_tag_are_no_models(tag):
    with pytest.raises(wb.WorkbenchError, match="Name one of them"):
        tagged_gguf("a/b", PUBLISHED, tag)


def test_offline_the_one_cached_file_serves_and_a_refusal_gives_the_hubs_reason(converted, tmp_path, monkeypatch):
    source, base = converted
    repository, commit = tmp_path / "models--a--b", "c" * 40
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit / "M-BF16.gguf").symlink_to(shutil.copy(base, repository / "blobs" / "1"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.scan_cache_dir", partial(scan_cache_dir, tmp_path))
    assert wb.evaluate(source, "a/b:BF16", baselines=False, **FEW).kl < 1e-6
    assert wb.check("a/b:BF16").ok

    def forbidden(*_, **__):
        response = type("Response", (), {"headers": {}, "request": None, "status_code": 403})
        raise errors.HfHubHTTPError("403", response=response, server_message="This token lacks read access.")

    monkeypatch.setattr("huggingface_hub.list_repo_files", forbidden)
    with pytest.raises(wb.WorkbenchError, match="refuses a/c with 403: This token lacks read access"):
        wb.evaluate(source, "a/c:Q8_0", **FEW)


@pytest.mark.parametrize("form", ["int4", "int4 with zero points", "nvfp4", "modelopt"])
def test_a_source_in_four_bits_decodes_as_its_checkpoint_does_and_is_quantized_again(llama, tmp_path, form):
    scheme = {"bits": 4, "group_size": 32, "sym": form == "int4"}
    if not form.startswith("int4"):
        scheme = {"bits": 4, "group_size": 16, "data_type": "nv_fp"}
    target = "modelopt" if form == "modelopt" else "compressed-tensors"
    recipe = {"format": "workbench-recipe", "format_version": 1, "target": target, **scheme}
    packed = wb.quantize(llama, recipe, tmp_path / "packed", capability=8.9).path
    (packed / "workbench_recipe.json").unlink()
    plain = wb.quantize(packed, PLAIN, tmp_path / "plain").path
    assert tiny.tensors_of(plain).keys() == tiny.tensors_of(llama).keys()
    assert not (plain / "hf_quant_config.json").exists()
    lost, again = (wb.evaluate(llama, folder, baselines=False, **FEW).kl for folder in (packed, plain))
    assert again == pytest.approx(lost, rel=0.05)
    assert wb.evaluate(packed, wb.quantize(packed, "w8a16", tmp_path / "w8"), baselines=False, **FEW).kl < lost / 20


def test_a_source_of_several_packed_widths_is_refused_since_its_shapes_are_ambiguous(llama, tmp_path):
    recipe = {"bits": 4, "group_size": 64, "extra_config": {"down_proj": {"bits": 8, "group_size": 32}}}
    with pytest.raises(wb.WorkbenchError, match="already packed"):
        wb.inspect(wb.quantize(llama, recipe, tmp_path / "mixed", target="compressed-tensors").path)
