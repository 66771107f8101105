"""Names, headers and layouts."""

import shutil

import pytest

import workbench as wb
from tests.support import tiny
from workbench.checkpoint.header import TensorInfo
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.recognise import build_layout
from workbench.util.names import path_matcher, ranges


def layout_of(names, **config):
    return build_layout("m", config, [TensorInfo(f"{name}.weight", "BF16", (64, 64)) for name in names])


def test_ranges_fold_numbers_and_read_back_as_patterns():
    names = [f"model.layers.{i}.experts.{e}.up" for i in (0, 1, 2, 7, 10) for e in range(4)]
    assert ranges([*names, "lm_head"]) == ["model.layers.[0-2,7,10].experts.[0-3].up", "lm_head"]
    matches = path_matcher(ranges(names)[0])
    assert all(map(matches, names))
    assert all(map(path_matcher("layers.[0-2, 7, 10]"), names))
    assert not any(map(matches, ["model.layers.3.experts.0.up", "model.layers.70.experts.0.up"]))


def test_inspect_shows_roles_fused_groups_and_legal_group_sizes(llama):
    found = wb.inspect(llama)
    rows = found.to_frame().set_index("layers")
    down, k = rows.loc["model.layers.[0-2].mlp.down_proj"], rows.loc["model.layers.[0-2].self_attn.k_proj"]
    assert (down["role"], down["group_sizes"], down["bytes"]) == ("down", [32, 64, 128, -1], 3 * 2 * 64 * 128)
    assert (k["fused"], k["group_sizes"]) == ("qkv_proj", [32, 64, -1])
    assert "model.layers.[0-2].mlp.down_proj" in repr(found)


def test_routers_and_embeddings_are_recognised_under_other_names():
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
    assert wb.Recipe.load("w4a16").requested(layout).keys() == kinds.keys()
    quantized = {name for name, scheme in wb.Recipe.load("w4a16").requested(layout).items() if scheme.quantized}
    assert quantized == {name for name, kind in kinds.items() if kind in ("linear", "expert")}


def test_latent_attention_and_experts_are_fused(models):
    fused = wb.inspect(models("deepseek_v3")).layout.fused
    assert [layer.role for layer in fused["model.layers.0.self_attn.fused_qkv_a_proj"]] == ["q_a", "kv_a"]
    assert len(fused["model.layers.1.mlp.experts"]) == 4 * 3
    assert len(fused["model.layers.1.mlp.shared_experts.gate_up_proj"]) == 2


def test_shards_give_the_same_checkpoint_as_one_file(llama, tmp_path):
    sharded = tiny.sharded(llama, tmp_path / "sharded")
    with pytest.warns(wb.WorkbenchWarning):
        one, two = (wb.quantize(source, "w4a16", tmp_path / f"out-{source.name}").path for source in (llama, sharded))
    assert (one / "model.safetensors").read_bytes() == (two / "model.safetensors").read_bytes()
    assert not (two / "model.safetensors.index.json").exists()


def test_a_hub_model_is_inspected_without_fetching_its_weights(llama, tmp_path, monkeypatch):
    from types import SimpleNamespace

    pass

    fetched, snapshot = [], tmp_path / "abc123"
    snapshot.mkdir()

    def download(name, file, **_):
        fetched.append(file)
        return shutil.copy(llama / file, snapshot / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: [path.name for path in llama.iterdir()])
    header = SimpleNamespace(tensors=open_source(llama).tensors)
    monkeypatch.setattr("huggingface_hub.parse_safetensors_file_metadata", lambda *_, **__: header)
    assert wb.inspect("someone/model").sizes == wb.inspect(llama).sizes
    assert fetched == ["config.json"]
    assert (
        wb.quantize("someone/model", {"bits": 8, "group_size": 64, "extra_config": {}}, tmp_path / "out").size.bpw < 9
    )
