"""What is peculiar to each format. The heavier runtimes are in heavy_loaders.py."""

import json
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.support import tiny
from tests.support.mixes import errors_in_transformers, every_scheme
from workbench.checkpoint.opening import open_source
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.schemes.scheme import FP8, FP8_STATIC, FULL, NVFP4, NVFP4_A4, Scheme
from workbench.targets.gguf import gguf_name
from workbench.targets.mlx.families import tower_name
from workbench.targets.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

AT = "model.layers.0"


@pytest.mark.parametrize(
    ("family", "schemes"),
    [
        *((family, None) for family in ("deep", "tied", "phi3", "gemma3")),
        *((family, [Scheme(8, 32), FULL]) for family in ("qwen3_moe", "mixtral", "deepseek_v3")),
        ("qwen3", [NVFP4_A4, FULL, FULL]),
    ],
)
def test_compressed_tensors_gives_the_right_logits_in_transformers(models, tmp_path, family, schemes):
    recipe = every_scheme(models(family), "compressed-tensors", schemes, experts=Scheme(4, 32))
    written = wb.quantize(models(family), recipe, tmp_path / "out", samples=4, seq_len=32)
    error, from_source = errors_in_transformers(models(family), written.path)
    # Unpacking to bfloat16 moves a few rounded inputs to the next level.
    assert error < (0.07 if NVFP4_A4 in (schemes or ()) else 0.01) < from_source / 4


def test_mlx_keys_and_tensors_have_mlxs_names_and_towers_go_to_the_sidecar(models, tmp_path):
    model = models("gemma3")
    written = wb.quantize(model, every_scheme(model, "mlx"), tmp_path / "out").path
    config, tensors = tiny.config_of(written), tiny.tensors_of(written)
    assert all(name.startswith("language_model.model.") for name in tensors)
    quantized = {key for key, entry in config["quantization"].items() if isinstance(entry, dict)}
    sidecar = load_file(written / config["optiq_vision"]["sidecar"])
    for leaf in ("scales", "biases"):  # For mlx-vlm's head, which has the embedding's packed weight.
        assert torch.equal(
            sidecar.pop(f"language_model.lm_head.{leaf}"), tensors[f"language_model.model.embed_tokens.{leaf}"]
        )
    assert quantized - {"language_model.lm_head"} == {
        name.removesuffix(".scales") for name in tensors if name.endswith(".scales")
    }
    assert "language_model.model.embed_tokens" in quantized
    towers = {name: tensor for name, tensor in tiny.tensors_of(model).items() if "language_model" not in name}
    assert config["optiq_vision"]["n_tensors"] == len(sidecar) == len(towers)
    assert all(torch.equal(sidecar[tower_name("gemma3", name)], tensor) for name, tensor in towers.items())
    assert "vision_tower.vision_model.post_layernorm.weight" in sidecar
    assert sidecar.keys() < json.loads((written / "model.safetensors.index.json").read_text())["weight_map"].keys()


def test_the_mlx_sidecar_renames_the_tower_and_turns_its_convolution(models, tmp_path):
    convolution = torch.randn(8, 3, 4, 4)

    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        tensors["model.visual.patch_embed.proj.weight"] = convolution

    model = tiny.altered(models("qwen3"), tmp_path / "model", nest, model_type="mage_vl")
    written = wb.quantize(model, "w4a16", tmp_path / "out", target="mlx").path
    assert f"{AT}.mlp.up_proj.scales" in tiny.tensors_of(written)
    (name, turned), *_ = tiny.tensors_of(written / "optiq").items()
    assert name == "vision_tower.patch_embed.proj.weight"
    assert torch.equal(turned, convolution.permute(0, 2, 3, 1).bfloat16())


def test_mlx_stacks_experts_and_lets_projections_differ(models, tmp_path):
    model = models("mixtral")
    written = wb.quantize(model, every_scheme(model, "mlx"), tmp_path / "out")
    stacks = [
        tiny.tensors_of(written.path)[f"{AT}.block_sparse_moe.switch_mlp.{p}_proj.weight"] for p in ("gate", "up")
    ]
    assert [stack.shape[:2] for stack in stacks] == [(4, 128)] * 2
    assert f"{AT}.block_sparse_moe.experts.*.w2" in written.recipe.layer_map.entries
    assert (
        len({scheme for key, scheme in written.recipe.layer_map.entries.items() if f"{AT}.block_sparse_moe.e" in key})
        > 1
    )


def test_mlx_refuses_an_architecture_whose_names_it_does_not_know(models, tmp_path):
    source = tiny.altered(models("llama"), tmp_path / "source", model_type="arcee")
    with pytest.raises(wb.WorkbenchError, match="names for the model_type 'arcee' are not known"):
        wb.quantize(source, "w4a16", tmp_path / "out", target="mlx")
    assert list(tmp_path.iterdir()) == [source]


def test_mlx_searches_a_tied_head(analyses):
    pinned, free = (wb.search(analyses("tied"), "6bpw", target="mlx", trials=0, pins=p) for p in ({"lm_head": 3}, {}))
    assert pinned.recipe.layer_map.entries["model.embed_tokens"].bits == 3
    assert free.recipe.layer_map.entries["model.embed_tokens"].bits > 3


def test_modelopt_without_data_is_weight_only_and_writes_both_configs(models, tmp_path):
    written = wb.quantize(models("gemma3"), "w4a16", tmp_path / "out", target="modelopt").path
    old, new = (
        json.loads((written / "hf_quant_config.json").read_text()),
        tiny.config_of(written)["quantization_config"],
    )
    excluded = old["quantization"].pop("exclude_modules")
    assert old["quantization"] == {"quant_algo": "W4A16_NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
    assert (new["quant_method"], new["quant_algo"], new["ignore"]) == ("modelopt", "W4A16_NVFP4", excluded)
    assert {"lm_head", "vision_tower*"} <= set(excluded)
    assert "input_activations" not in new["config_groups"]["group_0"]
    assert not any("input_scale" in name for name in tiny.tensors_of(written))


def test_fused_members_share_their_scales_and_input_scales_are_the_peak(analyses, tmp_path):
    sens = analyses("qwen3_moe")
    model, recipe = tiny.opened(sens.location), every_scheme(sens.location, "modelopt", [NVFP4_A4])
    tensors = tiny.tensors_of(wb.quantize(sens.location, recipe, tmp_path / "out", sensitivity=sens).path)
    original, runner, peaks = tiny.tensors_of(Path(sens.location)), model.runner, []
    runner.modules[f"{AT}.self_attn.k_proj"].register_forward_pre_hook(lambda _, x: peaks.append(x[0].abs().max()))
    runner.whole()(input_ids=torch.tensor(sens.text["calibration"].tokens).long())
    qkv = [f"{AT}.self_attn.{name}_proj" for name in "qkv"]
    joint = max(original[f"{name}.weight"].float().abs().max() for name in qkv)
    for name in qkv:
        assert tensors[f"{name}.weight_scale_2"] == joint / (6 * 448)
        assert float(tensors[f"{name}.input_scale"]) == pytest.approx(float(max(peaks)) / (6 * 448))

    def values(leaf, *projections):
        return {float(tensors[f"{AT}.mlp.experts.{e}.{p}_proj.{leaf}"]) for e in range(4) for p in projections}

    assert values("weight_scale_2", "gate") == values("weight_scale_2", "up") != values("weight_scale_2", "down")
    assert len(values("input_scale", "gate", "up")) == len(values("input_scale", "down")) == 1


def test_rounded_inputs_count_in_prediction_and_in_measurement(sens, llama, tmp_path):
    runner, measured, predicted = tiny.opened(llama).runner, {}, {}
    reference = Reference(runner, sens.text["test"])
    for act_bits in (16, 4):
        found = wb.search(sens, "4.6bpw", (4,), "modelopt", act_bits=act_bits, trials=0, rounding="rtn")
        written = CheckpointWeights(wb.quantize(llama, found.recipe, tmp_path / str(act_bits)).path, tiny.opened(llama))
        measured[act_bits], predicted[act_bits] = reference.compare(written).kl.mean(), found.predicted_kl
    assert measured[4] / measured[16] == pytest.approx(predicted[4] / predicted[16], rel=0.25)
    assert measured[4] > 1.5 * measured[16]
    assert reference.compare(Weights(runner.reader)).kl.max() < 1e-6
    loaded = wb.Sensitivity.load(found.sensitivity.save(tmp_path / "sensitivity.npz"))
    assert loaded.total_kl(written.assignment) == pytest.approx(predicted[4], rel=1e-3)
    assert loaded.input_absmax == found.sensitivity.input_absmax != {}


def test_fp8_experts_need_calibration(analyses):
    def experts(**options):
        found = wb.search(analyses("qwen3_moe"), "100%", (4, 8), "modelopt", trials=0, capability=8.9, **options)
        return found.recipe.layer_map.entries[f"{AT}.mlp.experts"], " ".join(found.notes)

    assert experts(act_bits=4)[0] == FP8_STATIC
    assert experts()[0] == FULL
    with pytest.raises(wb.WorkbenchError, match="mlx has no 4-bit activations"):
        wb.search(analyses("qwen3_moe"), "6bpw", target="mlx", act_bits=4)


def test_a_mixed_modelopt_map_excludes_nothing_that_is_quantized(models):
    recipe = every_scheme(models("deep"), "modelopt", [NVFP4, FP8, FULL], capability=8.9)
    section = recipe.export()["quantization"]
    assert section["quant_algo"] == "MIXED_PRECISION"
    assert {entry["quant_algo"] for entry in section["quantized_layers"].values()} == {
        "W4A16_NVFP4",
        "FP8_PER_CHANNEL_PER_TOKEN",
    }
    assert not [key for key in section["exclude_modules"] for name in section["quantized_layers"] if key in name]


@pytest.mark.parametrize(
    ("family", "architecture"), [("llama", "LLAMA"), ("phi3", "PHI3"), ("gpt2", "GPT2"), ("deepseek_v3", "DEEPSEEK2")]
)
def test_gguf_names_are_those_of_the_gguf_package(models, family, architecture):
    theirs = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 3)
    for layer in open_source(models(family)).layout.layers:
        if layer.kind != "router":
            name = layer.projection.replace(".*.", ".") if layer.projection else layer.name
            assert gguf_name(layer.name) == f"{theirs.get_name(name)}.weight"


def test_k_quants_need_wide_rows_and_the_type_file_names_every_tensor(sens):
    recipe = wb.search(sens, "6bpw", target="gguf", trials=0).recipe
    assert "_k\n" not in recipe.export()
    assert len(recipe.export().splitlines()) == len(sens.layout.layers)
