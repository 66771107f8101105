"""Names, headers and layouts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import workbench as wb
from tests import tiny
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.recognise import build_layout
from workbench.names import path_matcher, ranges


def layout_of(names, **config):
    return build_layout("m", config, [TensorInfo(f"{name}.weight", "BF16", (64, 64)) for name in names])


def test_ranges_fold_numbers_and_read_back_as_patterns():
    names = [f"model.layers.{i}.experts.{e}.up" for i in (0, 1, 2, 7, 10) for e in range(4)]
    assert ranges([*names, "lm_head"]) == ["model.layers.[0-2,7,10].experts.[0-3].up", "lm_head"]
    matches = path_matcher(ranges(names)[0])
    assert all(map(matches, names))
    assert not any(map(matches, ["model.layers.3.experts.0.up", "model.layers.70.experts.0.up"]))


def test_inspect_shows_roles_fused_groups_and_legal_group_sizes(llama):
    found = wb.inspect(llama)
    rows = found.to_frame().set_index("layers")
    down, k = rows.loc["model.layers.[0-2].mlp.down_proj"], rows.loc["model.layers.[0-2].self_attn.k_proj"]
    assert (down["role"], down["group_sizes"], down["bytes"]) == ("down", [32, 64, 128, -1], 3 * 2 * 64 * 128)
    assert (k["fused"], k["group_sizes"]) == ("qkv_proj", [32, 64, -1])
    assert "model.layers.[0-2].mlp.down_proj" in repr(found)


def test_routers_and_embeddings_are_recognised_under_other_names():
    """Pitfall 12."""
    kinds = {
        "embed": "embedding",
        "wte": "embedding",
        "layers.0.ffn.gate": "router",
        "layers.0.moe.router.layer": "router",
        "layers.0.mlp.shared_expert_gate": "router",
        "layers.0.ffn.gate_proj": "linear",
        "layers.0.ffn.shared_experts.w1": "linear",
        "layers.0.ffn.experts.3.w2": "expert",
        "layers.1.eh_proj": "extra",
        "mtp.layers.0.q_proj": "extra",
        "visual.blocks.0.qkv": "tower",
        "head": "head",
    }
    layout = layout_of([*kinds, "layers.0.q_norm"], num_hidden_layers=1)
    assert {layer.name: layer.kind for layer in layout.layers} == kinds
    assert wb.Recipe.load("w4a16").wishes(layout).keys() == kinds.keys()
    quantized = {name for name, scheme in wb.Recipe.load("w4a16").wishes(layout).items() if scheme.quantized}
    assert quantized == {name for name, kind in kinds.items() if kind in ("linear", "expert")}


def test_latent_attention_and_experts_are_fused(models):
    fused = wb.inspect(models("deepseek_v3")).layout.fused
    assert [layer.role for layer in fused["model.layers.0.self_attn.fused_qkv_a_proj"]] == ["q_a", "kv_a"]
    assert len(fused["model.layers.1.mlp.experts"]) == 4 * 3
    assert len(fused["model.layers.1.mlp.shared_experts.gate_up_proj"]) == 2


@pytest.fixture
def sharded(llama, tmp_path):
    folder, tensors = tmp_path / "sharded", tiny.tensors_of(llama)
    shutil.copytree(llama, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def test_shards_give_the_same_checkpoint_as_one_file(llama, sharded, tmp_path):
    with pytest.warns(wb.WorkbenchWarning):
        one, two = (wb.quantize(source, "w4a16", tmp_path / f"out-{source.name}").path for source in (llama, sharded))
    assert (one / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()
    assert not (two / "model.safetensors.index.json").exists()


def test_a_hub_model_is_inspected_without_fetching_its_weights(llama, tmp_path, monkeypatch):
    from types import SimpleNamespace

    from workbench.checkpoint.source import Source

    fetched, snapshot = [], tmp_path / "abc123"
    snapshot.mkdir()

    def download(name, file, **_):
        fetched.append(file)
        return shutil.copy(llama / file, snapshot / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [path.name for path in llama.iterdir()])
    header = SimpleNamespace(tensors=Source(llama).tensors)
    monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", lambda *_, **__: header)
    assert wb.inspect("someone/model").sizes == wb.inspect(llama).sizes
    assert fetched == ["config.json"]
    assert (
        wb.quantize("someone/model", {"bits": 8, "group_size": 64, "extra_config": {}}, tmp_path / "out").size.bpw < 9
    )


def _truncate(folder):
    path = folder / "model-0.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def _overlap(folder):
    header = json.dumps({name: {"dtype": "U8", "shape": [8], "data_offsets": [0, 8]} for name in "ab"}).encode()
    (folder / "model-0.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))


def _only_pickles(folder):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "pytorch_model.bin").write_bytes(b"never opened")


def _write(file, content):
    return lambda folder: (folder / file).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (_truncate, "truncated"),
        (_overlap, "overlaps"),
        (_only_pickles, "only pickled weights"),
        (lambda folder: (folder / "model-1.safetensors").unlink(), "Cannot read the shard"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (_write("model-0.safetensors", b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (_write("model-0.safetensors", (2**40).to_bytes(8, "little") + b"{}"), "the limit is"),
        (_write("model.safetensors.index.json", b'{"weight_map": {"a": "../x.safetensors"}}'), "outside its folder"),
        (_write("config.json", b'{"a": 1, "a": 2}'), "twice"),
        (_write("config.json", b"[" * 100_000), "nests deeper"),
    ],
)
def test_damaged_sources_are_refused_in_words(sharded, damage, words):
    damage(sharded)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(sharded)


def test_a_packed_source_is_refused(llama, tmp_path):
    packed = {"model.layers.0.mlp.up_proj.qweight": torch.zeros(8, 8, dtype=torch.int32)}
    with pytest.raises(wb.WorkbenchError, match="already packed to integers"):
        wb.inspect(tiny.altered(llama, tmp_path / "packed", lambda tensors: tensors.update(packed)))
