"""Other tools' configs: reading, exporting, converting and checking them."""

import json
import subprocess
import sys
import warnings

import pytest

import workbench as wb
from tests.support import tiny
from tests.support.configs import (
    AT,
    CONFIGS,
    DOWN,
    EIGHT,
    PUBLISHED,
    K,
    Q,
    V,
    autoround,
    compressed,
    mlx,
    modelopt,
)
from tests.support.mixes import every_scheme
from workbench.schemes.scheme import FP8, FULL, NVFP4, NVFP4_A4, Scheme
from workbench.targets.mlx.config import affine


def schemes_of(config, model):
    return wb.Recipe.load(config).requested(wb.inspect(model).layout)


def problems(config, **options):
    return repr(wb.check(config, **options))


@pytest.mark.parametrize("target", CONFIGS)
def test_a_config_keeps_its_meaning_through_export_and_our_own_file(llama, tmp_path, target):
    recipe = wb.Recipe.load(CONFIGS[target])
    assert recipe.target == target
    assert wb.Recipe.load(recipe.save(tmp_path / "recipe.json")) == recipe
    meant = schemes_of(recipe, llama)
    assert len(set(meant.values())) > 1
    assert schemes_of(recipe.export(), llama) == meant
    assert schemes_of(wb.quantize(llama, CONFIGS[target], tmp_path / "out", samples=4, seq_len=16).path, llama) == meant


@pytest.mark.parametrize("target", CONFIGS)
def test_files_as_people_save_them_read_the_same(tmp_path, target):
    def as_strings(value):
        if isinstance(value, dict):
            return {key: as_strings(item) for key, item in value.items()}
        return str(value) if type(value) is int else value

    clean, path = CONFIGS[target], tmp_path / "a config.json"
    whole = {"model_type": "unheard_of", "quantization": None, "quantization_config": clean.get("quantization", clean)}
    for data in (clean, as_strings(clean), whole, {"text_config": whole}):
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le"):
            path.write_text(json.dumps(data, indent=1), encoding=encoding, newline="\r\n")
            assert wb.Recipe.load(path) == wb.Recipe.load(clean)
    assert wb.Recipe.load(path).export(target.upper().replace("-", "_")) == wb.Recipe.load(clean).export()


def test_null_is_an_empty_section():
    assert wb.Recipe.load(modelopt(None, kv_cache_quant_algo=None)) == wb.Recipe.load(modelopt([]))
    assert wb.Recipe.load(mlx({"mode": None})) == wb.Recipe.load(mlx({}))
    assert wb.Recipe.load(compressed() | {"ignore": None, "config_groups": None}).layer_map.entries == {}


def test_mlx_keys_are_exact_and_a_map_that_repeats_its_default_lists_everything(llama):
    exceptions = schemes_of(mlx({DOWN: EIGHT, Q: False}), llama)
    assert [exceptions[name] for name in (DOWN, Q, K, "model.embed_tokens")] == [
        affine(8, 64),
        FULL,
        *[affine(4, 64)] * 2,
    ]
    assert schemes_of(mlx({DOWN: {"bits": 4, "group_size": 64}}), llama)[K] == FULL
    with pytest.raises(wb.WorkbenchError, match=r"nearest name is 'mlp\.down_proj'"):
        schemes_of(mlx({"mlp.down_proj": EIGHT}), llama)


def test_modelopt_exclusions_are_substrings_or_globs(models):

    def kept(*excluded):
        schemes = schemes_of(modelopt(["lm_head", *excluded]), models("deep"))
        return {name.split(".")[2] for name, scheme in schemes.items() if ".layers." in name and scheme == FULL}

    assert kept("model.layers.1") == {"1", "10", "11"}
    assert kept("model.layers.1.*") == {"1"}
    assert schemes_of(modelopt([]), models("deep"))["lm_head"] == NVFP4
    with pytest.raises(wb.WorkbenchError, match="nearest name"):
        kept("model.layers.1.atention")
    with pytest.warns(wb.WorkbenchWarning, match="match no layer"):
        kept("*visual*")


@pytest.mark.parametrize(
    "key", ["model.layers.1.mlp.experts", "model.layers.1.mlp.experts.*", "*.1.mlp.experts.?.*_proj"]
)
def test_a_modelopt_exclusion_reaches_experts(models, key):
    schemes = schemes_of(modelopt([key]), models("qwen3_moe"))
    assert {name.split(".")[2] for name, scheme in schemes.items() if ".experts." in name and scheme != FULL} == {"0"}


def test_compressed_tensors_ranks_ignore_then_name_then_regex_then_class(llama):
    schemes = schemes_of(compressed((["re:.*mlp"], 8), ([DOWN], 4), (["Linear"], 4), ignore=["re:.*up_proj"]), llama)
    assert [schemes[name].bits for name in (f"{AT}.mlp.up_proj", DOWN, f"{AT}.mlp.gate_proj", Q)] == [16, 4, 8, 4]


def test_a_type_file_takes_the_first_matching_regex(llama, tmp_path):
    (tmp_path / "types.txt").write_text("blk\\.0\\.attn_q=F16\r\nattn_=q4_0 ffn_down=q5_1\r\n", encoding="utf-8-sig")
    schemes = schemes_of(tmp_path / "types.txt", llama)
    assert [schemes[name].bits for name in (Q, K, DOWN, "lm_head")] == [16, 4, 5, 8]


def test_a_published_map_is_sized_and_converted_from_the_shapes_in_its_config():
    recipe = wb.Recipe.load(PUBLISHED)
    weights, wide = 2 * 64 * (2 * 64 + 2 * 32 + 3 * 128) + 2 * 320 * 64, (32 + 320) * 64
    assert recipe.size().bpw == pytest.approx(4.5 + 4 * wide / weights)
    assert wb.check(recipe).with_shapes
    with pytest.raises(wb.WorkbenchError, match=r"layers\.0\.self_attn\.qkv_proj .* costs 3,120 more bytes.*--repair"):
        recipe.export("autoround")
    with pytest.warns(wb.WorkbenchWarning) as notes:
        config = recipe.export("modelopt", repair=True, capability=8.9)
    said = " ".join(str(note.message) for note in notes)
    assert "embed_tokens: 8-bit affine g64 becomes 16-bit (+19.20 kB), since the loaders keep every embedding" in said
    assert "k_proj: 4-bit affine g64 becomes FP8 (+3.07 kB), since a fused module takes one scheme" in said
    assert "*visual*" in config["quantization"]["exclude_modules"]
    assert wb.check(wb.Recipe.load(config), capability=8.9).ok


def test_a_conversion_that_needs_shapes_asks_for_the_model(llama):
    recipe = wb.Recipe.load(CONFIGS["autoround"])
    for attempt in (lambda: recipe.export("mlx"), recipe.changed(target="gguf").export, recipe.size):
        with pytest.raises(wb.WorkbenchError, match="Pass --model"):
            attempt()
    with pytest.warns(wb.WorkbenchWarning, match="cannot hold|Converted"):
        assert recipe.export("mlx", model=llama)["quantization"][DOWN] == EIGHT


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("edit", [{f"{AT}.self_attn": {"bits": 16}}, {K: {"bits": 16}}, {DOWN: {"bits": 9}}])
def test_an_edited_recipe_is_fitted_again_before_export(models, family, edit):
    model = models(family)
    data = every_scheme(model, "compressed-tensors", [Scheme(4, 32)]).to_json()
    edit = {key.replace("mlp.down", "self_attn.o"): value for key, value in edit.items()}
    recipe = wb.Recipe.load(data | {"extra_config": data["extra_config"] | edit})
    with warnings.catch_warnings(action="ignore"):
        if family == "llama":
            assert recipe.export(repair=True) == recipe.export(model=model, repair=True)
        else:
            with pytest.raises(wb.WorkbenchError, match="Pass --model"):
                recipe.export()


def test_a_folder_with_only_a_config_is_checked_as_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))
    assert wb.Recipe.load(tmp_path) == wb.Recipe.load(PUBLISHED)
    assert wb.check(tmp_path).ok


def test_a_scheme_that_we_do_not_write_is_converted_openly(llama, tmp_path):
    config = modelopt(["lm_head"], "MXFP8", kv_cache_quant_algo="FP8")
    assert wb.Recipe.load(config).export()["quantization"]["kv_cache_quant_algo"] == "FP8"
    with pytest.warns(wb.WorkbenchWarning) as notes:
        written = wb.quantize(llama, config, tmp_path / "out", capability=8.9)
    assert written.recipe.layer_map.default == FP8
    assert ["becomes FP8" in str(notes[0].message), "KV cache" in str(notes[1].message)] == [True, True]


@pytest.mark.filterwarnings("ignore:The costs")
def test_an_imported_map_is_compared_at_its_size_and_seeds_the_search(sens):
    theirs = mlx({DOWN: EIGHT, V: EIGHT})
    found = wb.search(sens, start=theirs, trials=0, rounding="rtn")
    start = found.baselines[-1]
    assert (found.recipe.target, start.name) == ("mlx", "the starting recipe")
    assert start.size == wb.Recipe.load(theirs).size(sens.location)
    assert found.size.bytes <= start.size.bytes
    assert found.predicted_kl < start.predicted_kl
    followed = wb.search(sens, start=theirs, trials=2, rounding="rtn").study.trials[1]
    assert followed.user_attrs["bytes"] == start.size.bytes


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (mlx({Q: {"bits": 16}}), "MLX raises on 16 bits"),
        (mlx({Q: {"bits": 7}}), "MLX has no 7-bit"),
        (mlx({"model.language_model.layers.0.mlp.up_proj": EIGHT}), "`language_model.model.`"),
        (modelopt([K]), "qkv_proj: vLLM needs one scheme"),
        (modelopt([], "W8A16"), "no ModelOpt kernel"),
        (modelopt(["layers.0"], "MIXED_PRECISION", quantized_layers={DOWN: {"quant_algo": "FP8"}}), "also matches"),
        (compressed(([Q], 8), (["Linear"], 4)), "qkv_proj: vLLM needs one scheme"),
        (compressed((["re:.*mlp"], 8), ([DOWN], 4)), "an earlier regex"),
        (autoround({}, sym=False), "does not load under this packing"),
        (autoround({f"{AT}.mlp.experts.3.up_proj": {"bits": 8}}), "Name the container"),
    ],
)
def test_check_names_what_will_fail_from_names_alone(config, words):
    said = problems(config)
    assert words in said
    assert "Breaks the rules" in said


def test_check_with_the_model_finds_more(llama, models):
    assert "also reaches longer names" in problems(modelopt(["lm_head", "model.layers.1"]), model=models("deep"))
    assert "vLLM only at their end" in problems(autoround({"layers.1.mlp": {"bits": 8}}), model=llama)
    shared = {"model.layers.1.mlp.shared_experts.down_proj": {"quant_algo": "NVFP4"}}
    mixed = modelopt(["lm_head"], "MIXED_PRECISION", quantized_layers=shared)
    assert "Add the container to the exclusions" in problems(mixed, model=models("deepseek_v3"))
    for config in (compressed((["Linear"], 4)), modelopt(["lm_head"]), mlx({})):
        assert "Passes" in problems(config, model=llama)
        assert "width 64 on 8 GPUs" in problems(config, model=llama, tensor_parallel=8)


def test_a_checkpoint_with_only_the_old_modelopt_file_is_read_and_faulted(llama, tmp_path):
    written = wb.quantize(llama, modelopt(["lm_head"]), tmp_path / "out").path
    old = tiny.altered(written, tmp_path / "old", quantization_config=None)
    (old / "workbench_recipe.json").unlink()
    assert wb.Recipe.load(old).layer_map.default == NVFP4
    assert "when only hf_quant_config.json states them" in repr(wb.check(old))
    section = tiny.config_of(written)["quantization_config"] | {"quant_algo": "NVFP4"}
    lying = tiny.altered(written, tmp_path / "lying", quantization_config=section)
    assert wb.Recipe.load(section).layer_map.default == NVFP4_A4
    assert "there is no input_scale" in repr(wb.check(lying))
    apart = tiny.altered(written, tmp_path / "apart", lambda tensors: tensors[f"{K}.weight_scale_2"].mul_(2))
    assert "layers.0.self_attn.qkv_proj: the members differ in weight_scale_2" in repr(wb.check(apart))


def test_another_packing_is_kept_on_export():
    recipe = wb.Recipe.load(autoround({}, sym=False, packing_format="auto_round:auto_awq"))
    assert (recipe.export()["packing_format"], recipe.layer_map.default) == (
        "auto_round:auto_awq",
        Scheme(4, 64, sym=False),
    )
    assert wb.check(recipe).ok


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}, "unknown quant_method 'awq'"),
        (modelopt([], "INT3"), "unknown quant_algo 'INT3'"),
        (modelopt([""]), "empty module name"),
        (mlx({"mode": "ternary"}), "unknown mode 'ternary'"),
        (mlx({Q: 8}), "must be false, or hold bits"),
        ({"tensor_types": "attn=q9_9"}, "cannot read 'attn=q9_9'"),
    ],
)
def test_bad_configs_are_refused(config, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.Recipe.load(config)


@pytest.mark.parametrize(
    "make",
    [lambda x: autoround({x: {}}), lambda x: compressed(([f"re:{x}"], 4)), lambda x: {"tensor_types": f"{x}=f16"}],
)
def test_a_runaway_regex_is_refused(llama, monkeypatch, make):
    monkeypatch.setattr("workbench.util.names.REGEX_SECONDS", 0.02)
    with pytest.raises(wb.WorkbenchError, match="takes too long"):
        wb.check(wb.Recipe.load(make(r"(?:(.*)*(.|..)*(.*)*)*\1\2\3\d{9}")), model=llama)


def test_the_command_line_exports_a_type_file_without_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED))
    script = "import sys; sys.modules['torch'] = None; from workbench.cli import main; main()"
    command = [sys.executable, "-c", script, "export", "config.json", "--target", "GGUF", "--out", "my types.txt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "llama-quantize --tensor-type-file 'my types.txt'" in done.stdout
    assert "Converted from mlx to gguf" in done.stderr
    assert r"^blk\.0\.attn_v\.weight$=q8_0" in (tmp_path / "my types.txt").read_text().splitlines()
