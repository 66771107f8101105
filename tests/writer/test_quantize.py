"""Writing checkpoints."""

import json
import shutil

import pytest
import torch

import workbench as wb
from tests.support import real_loader, tiny
from workbench.writer import quantization
from workbench.writer.folder import reserved

W4 = {"bits": 4, "group_size": 64, "extra_config": {}}
UP = "model.layers.1.mlp.up_proj.weight"


def test_the_core_never_builds_the_model(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.model.runner.build_skeleton", None)
    unknown = tiny.altered(llama, tmp_path / "unknown", model_type="something_new")
    assert wb.quantize(unknown, W4, tmp_path / "out").size.bpw == 4 + 20 / 64
    with pytest.raises(wb.WorkbenchError, match="does not know the model_type 'something_new'"):
        wb.analyze(unknown)


def test_shards_per_row_scales_and_a_quantized_tower_load_rightly(llama, models, tmp_path, monkeypatch):
    tower = {"format": "workbench-recipe", "format_version": 1, **W4}
    tower["extra_config"] = {"vision_model.encoder": {"bits": 8, "group_size": 32}}
    seeing = wb.quantize(models("idefics3"), tower, tmp_path / "tower").path
    assert "model.vision_model.encoder.layers.0.mlp.fc1.qweight" in tiny.tensors_of(seeing)

    monkeypatch.setattr("workbench.targets.container.SHARD_WEIGHTS", 80_000)
    config = {"bits": 8, "group_size": -1, "extra_config": {r".*1\.mlp.*": {"bits": 4, "group_size": 32}}}
    written = wb.quantize(llama, config, tmp_path / "out")
    index = json.loads((written.path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) == 2
    assert index.keys() == tiny.tensors_of(written.path).keys()
    assert tiny.written_bytes(written.path) == written.size.bytes
    assert tiny.tensors_of(written.path)["model.layers.0.mlp.down_proj.scales"].shape == (1, 64)
    for result in real_loader.in_subprocess((llama, written.path), (models("idefics3"), seeing)):
        assert result["complaints"] == []
        assert result["error"] < result["error_from_source"] / 10


def test_a_tied_head_is_counted_once_and_written_once(models, tmp_path):

    def with_head(factor):
        return lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] * factor})

    tied, doubled = models("tied"), tiny.altered(models("tied"), tmp_path / "doubled", with_head(1))
    assert wb.inspect(tied).sizes == wb.inspect(doubled).sizes
    one, two = (wb.quantize(model, W4, tmp_path / f"out-{model.name}").path for model in (tied, doubled))
    assert (one / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()
    assert "lm_head.weight" not in tiny.tensors_of(two)
    untied = wb.quantize(tiny.altered(tied, tmp_path / "untied", with_head(2)), W4, tmp_path / "out").path
    assert torch.equal(tiny.tensors_of(untied)["lm_head.weight"], 2 * tiny.tensors_of(two)["model.embed_tokens.weight"])
    assert tiny.config_of(untied)["tie_word_embeddings"] is False


def test_every_source_tensor_is_accounted_for(llama, tmp_path):
    extra = {
        "model.mtp.layers.0.eh_proj.weight": torch.randn(64, 128).bfloat16(),
        "model.layers.3.eh_proj.weight": torch.randn(64, 128).bfloat16(),
        "model.layers.0.mlp.correction_bias": torch.randn(3),
        "model.table": torch.arange(5),
        "model.flag": torch.tensor(True),
    }
    source = tiny.altered(llama, tmp_path / "source", lambda tensors: tensors.update(extra))
    out = wb.quantize(source, W4, tmp_path / "out").path
    written = tiny.tensors_of(out)
    assert all(name in written or name.replace(".weight", ".qweight") in written for name in tiny.tensors_of(source))
    assert all(
        torch.equal(written[name], tensor) and written[name].dtype == tensor.dtype for name, tensor in extra.items()
    )
    assert tiny.config_of(out)["quantization_config"]["extra_config"] == {"model.layers.3.eh_proj": {"bits": 16}}


def test_side_files_are_copied_byte_for_byte(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "my modèle")
    for file in ("LICENSE", "pytorch_model.bin"):
        (source / file).write_bytes(b"\xff\r\n" + file.encode())
    out = wb.quantize(source, W4, tmp_path / "out").path
    for file in ("LICENSE", "tokenizer.json", "generation_config.json"):
        assert (out / file).read_bytes() == (source / file).read_bytes()
    assert not (out / "pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [(UP, torch.nan, "NaN"), (UP, -torch.inf, "NaN"), (UP, 1e7, "overflow"), ("model.norm.weight", torch.nan, "NaN")],
)
def test_impossible_weights_are_refused_by_name_and_leave_nothing(llama, tmp_path, name, value, words):
    source = tiny.altered(llama, tmp_path / "source", lambda tensors: tensors[name].view(-1)[5].fill_(value))
    with pytest.raises(wb.WorkbenchError, match=f"{name} .*{words}"):
        wb.quantize(source, W4, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_only_our_own_unchanged_checkpoint_is_replaced(llama, tmp_path):
    out = wb.quantize(llama, W4, tmp_path / "out").path
    assert wb.quantize(llama, W4 | {"bits": 8}, out).size.bytes == tiny.written_bytes(out)
    (out / "notes.txt").write_text("mine")
    for folder, words in (
        (out, "holds other files, such as notes.txt"),
        (llama, "overlaps"),
        (llama / "q", "overlaps"),
    ):
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.quantize(llama, W4, folder)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_checkpoint_that_reads_back_wrongly_does_not_replace_the_last(llama, tmp_path, monkeypatch):
    out = wb.quantize(llama, W4, tmp_path / "out").path
    before, write = (out / "model.safetensors").read_bytes(), quantization.write_weights

    def faulty(weights, codec, jobs, partial, runtime):
        packed = [job for job in jobs if len(job.specs) > 1]
        resumed = write(weights, codec, jobs, partial, runtime)
        for job in packed:
            partial.write(job, job.specs[0], bytes(job.specs[0].nbytes))
        return resumed

    monkeypatch.setattr(quantization, "write_weights", faulty)
    with pytest.raises(wb.WorkbenchError, match="Read back"):
        wb.quantize(llama, W4, out)
    assert (out / "model.safetensors").read_bytes() == before
    assert list(tmp_path.iterdir()) == [out]


def test_a_full_disk_and_a_second_writer_are_refused(llama, tmp_path, monkeypatch):
    with reserved(tmp_path / "out"), pytest.raises(wb.WorkbenchError, match="Another run"):
        wb.quantize(llama, W4, tmp_path / "out")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(wb.WorkbenchError, match="1,000 free"):
        wb.quantize(llama, W4, tmp_path / "other")


def test_presets_serve_an_unknown_model_type(llama, tmp_path):
    unknown = tiny.altered(llama, tmp_path / "unknown", model_type="something_new")
    with pytest.warns(wb.WorkbenchWarning, match="group size"):
        new, known = (wb.quantize(model, "w4a16", tmp_path / f"out-{model.name}").path for model in (unknown, llama))
    assert (new / "model.safetensors").read_bytes() == (known / "model.safetensors").read_bytes()
