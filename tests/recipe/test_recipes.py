"""The recipe file, presets, AutoRound configs and `check`."""

import json
import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.support import tiny
from workbench.schemes.scheme import FULL, Scheme

Q, K = (f"model.layers.0.self_attn.{name}_proj" for name in "qk")
PINS = {"layers.0.mlp.down_proj": 8, "layers.2.mlp.down_proj": 4, "layers.1.self_attn.o_proj": 16}


def config(extra, **top):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 64, "extra_config": extra, **top}


def ours(extra, **top):
    return {
        "format": "workbench-recipe",
        "format_version": 1,
        "bits": 4,
        "group_size": 64,
        "extra_config": extra,
        **top,
    }


def bits_of(recipe, model):
    return {name: scheme.bits for name, scheme in wb.Recipe.load(recipe).requested(wb.inspect(model).layout).items()}


@pytest.fixture(scope="module")
def recipe(sens):
    return wb.search(sens, "7.5bpw", rounding="rtn", trials=0, pins=PINS).recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_survives_saving_with_a_line_for_each_layer(recipe, tmp_path, encoding):
    text = recipe.save(tmp_path / "r.json").read_text()
    assert '\n    "model.layers.1.self_attn.o_proj": {"bits": 16},\n' in text
    (tmp_path / "r.json").write_text(text, encoding=encoding, newline="\r\n")
    assert wb.Recipe.load(tmp_path / "r.json") == recipe


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (ours({}, format_version=99), "Upgrade"),
        (ours({}, bitz=4), "bitz"),
        (ours({Q: {"bits": "many"}}), f"{Q} > bits"),
        (ours({}, provenance={"bits": "4"}), "provenance: bits"),
        (ours({}, rounding="best"), "Unknown rounding"),
        ({"quant_method": "bitsandbytes"}, "unknown quant_method 'bitsandbytes'"),
        ("w4a8", "neither a file nor a preset"),
    ],
)
def test_bad_recipes_are_refused(data, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.Recipe.load(data)


def test_auto_round_accepts_our_export_and_writes_the_same_tensors(recipe, llama, tmp_path):
    script = (
        "import json, sys; from auto_round import AutoRound\n"
        "c = json.loads(sys.argv[3])\n"
        "AutoRound(sys.argv[1], scheme=f'W{c[\"bits\"]}A16', group_size=c['group_size'],"
        " layer_config=c['extra_config'],"
        " low_cpu_mem_usage=False,"  # Otherwise it saves the head before it has quantized it.
        " iters=0, disable_opt_rtn=True, disable_model_free=True).quantize_and_save(sys.argv[2], format='auto_round')"
    )
    command = [sys.executable, "-c", script, llama, tmp_path / "theirs", json.dumps(recipe.export("autoround"))]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-2000:]
    theirs = tiny.tensors_of(next((tmp_path / "theirs").iterdir()))
    mine = tiny.tensors_of(wb.quantize(llama, recipe, tmp_path / "mine").path)
    assert mine.keys() == theirs.keys()
    assert len({tensor.shape for name, tensor in mine.items() if name.endswith("down_proj.qweight")}) > 1
    assert [name for name in mine if not torch.equal(mine[name], theirs[name].to(mine[name].dtype))] == []


def test_a_recipe_replays_on_another_fine_tune(sens, models, tmp_path):
    recipe = wb.search(wb.analyze(sens.location, samples=8, seq_len=32), "6bpw", trials=1).recipe
    tuned = tiny.build("llama", tmp_path / "tuned", seed=1)
    written = wb.quantize(tuned, recipe.save(tmp_path / "r.json"), tmp_path / "out")
    assert (written.recipe.layer_map, written.size.bytes) == (recipe.layer_map, recipe.provenance["bytes"])
    assert "measured_kl" not in written.recipe.provenance
    assert written.recipe.provenance["analysis"] != recipe.provenance["analysis"]
    assert wb.evaluate(tuned, written, baselines=False).kl < 2 * recipe.provenance["measured_kl"]
    with pytest.raises(wb.WorkbenchError, match=r"model.layers.2.* matches no layer"):
        wb.quantize(models("qwen3"), recipe, tmp_path / "other")
    with pytest.raises(wb.WorkbenchError, match="Pass that text with --text"):
        wb.quantize(tuned, wb.search(sens, "6bpw", trials=0).recipe, tmp_path / "other")


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_presets(models):
    model = models("deepseek_v3")
    mixed = bits_of("W4A16_Mixed", model)
    at = "model.layers.1.mlp"
    expected = {f"{at}.experts.2.up_proj": 4, f"{at}.shared_experts.up_proj": 8, f"{at}.gate": 16, "lm_head": 16}
    assert {name: mixed[name] for name in expected} == expected
    assert [bits_of(name, model)[f"{at}.shared_experts.up_proj"] for name in ("w4a16", "w8a16")] == [4, 8]
    with pytest.warns(wb.WorkbenchWarning, match=r"g128 becomes 4-bit g64 \(\+[\d.]+ kB\), since width 64"):
        extra = wb.Recipe.load("w4a16_mixed").export(model=model)["extra_config"]
    assert extra[f"{at}.gate"] == {"bits": 16}
    assert not any(".experts." in key for key in extra)


def test_our_keys_match_whole_parts_and_autorounds_match_as_regexes(models):
    deep = models("deep")

    def widened(recipe):
        return {name.split(".")[2] for name, bits in bits_of(recipe, deep).items() if bits == 8}

    assert widened(ours({"layers.1": {"bits": 8}})) == {"1"}
    assert widened(config({"layers.1": {"bits": 8}})) == {"1", "10", "11"}
    exact_wins = config({r".*\.0\..*": {"bits": 8}, ".*k_proj": {"bits": 2}, Q: {"bits": 16}})
    assert [bits_of(exact_wins, deep)[name] for name in (Q, K, K.replace("0", "1"))] == [16, 8, 2]
    for recipe in (ours({"mlp.gate": {"bits": 8}}), config({"mlp.gate_prj": {"bits": 8}})):
        with pytest.raises(wb.WorkbenchError, match=r"nearest name is 'mlp.gate_proj'"):
            bits_of(recipe, deep)
    with pytest.warns(wb.WorkbenchWarning, match="match no layer"):
        bits_of(config({".*vision.*": {"bits": 16}}), deep)


def test_embeddings_and_norms_are_understood_and_never_exported(llama):
    keys = ("model.embed_tokens", ".*embed_tokens.*", "model.norm", "model.layers.0.mlp.down_proj")
    recipe = wb.Recipe.load(config({key: {"bits": 16} for key in keys}))
    with pytest.warns(wb.WorkbenchWarning, match="name no Linear"):
        assert list(recipe.export()["extra_config"]) == [keys[-1]]
    with pytest.warns(wb.WorkbenchWarning, match="model.norm"):
        assert list(recipe.export(model=llama)["extra_config"]) == [keys[-1]]
    assert "older vLLM" in repr(wb.check(recipe))


def test_split_fused_modules_are_refused_repaired_or_allowed(llama, models, tmp_path):
    split = config({K: {"bits": 8}})
    with pytest.raises(wb.WorkbenchError, match=r"layers.0.self_attn.qkv_proj .* costs 3,120 more bytes.*--no-fuse"):
        wb.quantize(llama, split, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.warns(wb.WorkbenchWarning, match="a fused module takes one scheme"):
        assert wb.quantize(llama, split, tmp_path / "repaired", repair=True).recipe.layer_map.entries[Q].bits == 8
    assert wb.check(tmp_path / "repaired").ok
    assert not wb.check(wb.quantize(llama, split, tmp_path / "free", fuse=False)).ok
    assert not wb.check(wb.Recipe.load(split)).ok
    uneven = config({"model.layers.1.mlp.experts.2.up_proj": {"bits": 8}})
    with pytest.raises(wb.WorkbenchError, match=r"model.layers.1.mlp.experts have different"):
        wb.quantize(models("qwen3_moe"), uneven, tmp_path / "out", fuse=False)


def test_check_knows_shapes_and_tensor_parallelism(llama, recipe, tmp_path):
    assert wb.check(recipe).ok
    wide = wb.Recipe.load(config({"down_proj": {"group_size": 128}}))
    assert wb.check(wide, model=llama).ok
    assert "width 128 on 2 GPUs" in repr(wb.check(wide, model=llama, tensor_parallel=2))
    checkpoint = wb.quantize(llama, recipe, tmp_path / "out").path
    lying = tiny.altered(checkpoint, tmp_path / "lying", quantization_config=config({}))
    assert "the config says 4-bit g64, and the tensors are 16-bit" in repr(wb.check(lying))


def test_a_whole_config_with_nulls_and_strings(llama):
    section = {"quant_method": "auto-round", "bits": "8", "group_size": "-1", "extra_config": None}
    schemes = wb.Recipe.load({"model_type": "llama", "quantization_config": section}).requested(
        wb.inspect(llama).layout
    )
    assert (schemes[Q], schemes["lm_head"]) == (Scheme(8, -1), FULL)
