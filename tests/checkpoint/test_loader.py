"""Names, ties and replaceable layers come from the model that transformers builds, and plans are held against it."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

import workbench as wb
from tests.support import tiny
from tests.sweep import small
from workbench.checkpoint.opening import open_source
from workbench.checkpoint.reader import Reader
from workbench.text.sequences import Sequences

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
BOTH = ("autoround", "compressed-tensors")
SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 16}


def recipe(**wider):
    extra = {key: {"bits": bits} for key, bits in wider.items()}
    return {"format": "workbench-recipe", "format_version": 1, "bits": 4, "group_size": 32, "extra_config": extra}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """`built("gpt_oss")` is a folder, and the model that transformers loads from it."""
    root, models = tmp_path_factory.mktemp("types"), {}

    def get(model_type):
        if model_type not in models:
            models[model_type] = small.build(model_type, root / model_type)
        return root / model_type, models[model_type]

    return get


def errors(checkpoint):
    return "\n".join(str(finding) for finding in wb.check(checkpoint).findings if finding.severity == "error")


def rewritten(checkpoint, folder, rename=lambda name: name, edit=lambda text: text):
    """A copy of a checkpoint with other tensor names, or with its config's text changed."""
    folder.mkdir()
    tensors = {rename(name): tensor for name, tensor in tiny.tensors_of(checkpoint).items()}
    save_file({name: tensor for name, tensor in tensors.items() if name}, folder / "model.safetensors")
    (folder / "config.json").write_text(edit((checkpoint / "config.json").read_text()))
    return folder


@pytest.mark.parametrize(
    "model_type",
    ["deepseek_v4", "glm_moe_dsa", "kimi_linear", "gemma3n_text", "gemma4", "llama4_text", "gpt_oss", "qwen3_vl_moe"],
)
def test_a_block_at_a_time_gives_the_logits_of_transformers(built, model_type):
    folder, model = built(model_type)
    runner = tiny.opened(folder, max_memory="1kB").runner
    batches = runner.finish(Sequences(small.TOKENS.numpy(), ("text", "text")))
    with torch.no_grad():
        expected = model(input_ids=small.TOKENS, use_cache=False).logits
    assert runner.streamed
    torch.testing.assert_close(torch.cat([*map(runner.logits, batches)]), expected, atol=1e-3, rtol=1e-3)


def test_streaming_takes_gradients_back_through_shared_keys_and_values(built):
    folder, _ = built("gemma3n_text")
    whole, streamed = (wb.analyze(folder, **SMALL, max_memory=limit, cache=False) for limit in (None, "1kB"))
    for name in ("model.layers.0.self_attn.v_proj", "model.layers.1.self_attn.k_proj", "model.layers.0.mlp.up_proj"):
        assert streamed.statistics.columns[name] == pytest.approx(whole.statistics.columns[name], rel=1e-2)


@pytest.mark.parametrize("target", [*BOTH, "mlx"])
def test_a_model_saved_from_its_base_class_gives_the_usual_checkpoint(models, tmp_path, target):
    def strip(tensors):
        tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})

    usual, bare = models("tied"), tiny.altered(models("tied"), tmp_path / "bare", strip)
    one, two = (
        wb.quantize(model, recipe(), tmp_path / f"out-{model.name}", target=target).path for model in (usual, bare)
    )
    assert tiny.config_of(one) == tiny.config_of(two)
    assert {n: t.tolist() for n, t in tiny.tensors_of(one).items()} == {
        n: t.tolist() for n, t in tiny.tensors_of(two).items()
    }


@pytest.mark.parametrize("target", BOTH)
def test_check_finds_keys_that_name_no_module_in_memory(llama, tmp_path, target):
    right = wb.quantize(llama, recipe(), tmp_path / "right", target=target).path
    bare = rewritten(
        right, tmp_path / "bare", lambda n: n.removeprefix("model."), lambda t: t.replace("model.layers", "layers")
    )
    assert errors(right) == ""
    assert "transformers builds the layer as 16-bit" in errors(bare)


def test_check_finds_experts_under_names_that_the_loader_does_not_follow(models, tmp_path):
    right = wb.quantize(models("mixtral"), recipe(), tmp_path / "right").path
    numbered = rewritten(right, tmp_path / "numbered", lambda name: name.replace("gate_proj", "w1"))
    assert errors(right) == ""
    assert re.search(r"experts\.0\.gate_proj\.weight: transformers finds no tensor", errors(numbered))


@pytest.mark.parametrize("target", BOTH)
def test_a_missing_or_misshapen_tensor_is_refused_by_name_before_anything_is_written(llama, tmp_path, target):
    name = "model.layers.1.input_layernorm.weight"
    for words, change in {
        "finds no tensor": lambda tensors: tensors.pop(name),
        r"has the shape \[63\]": lambda tensors: tensors.update({name: tensors[name][1:].clone()}),
    }.items():
        source = tiny.altered(llama, tmp_path / words[:3], change)
        with pytest.raises(wb.WorkbenchError, match=f"{name}: .*{words}"):
            wb.quantize(source, recipe(), tmp_path / "out", target=target)
    assert not (tmp_path / "out").exists()


def test_an_unknown_model_is_written_and_said_to_be_unchecked(llama, tmp_path):
    unknown = tiny.altered(llama, tmp_path / "unknown", model_type="something_new")
    with pytest.warns(wb.WorkbenchWarning, match="not checked against a loader"):
        checked = wb.check(wb.quantize(unknown, recipe(), tmp_path / "out"))
    assert checked.ok
    assert "not checked" in repr(checked)
    assert "not checked" in repr(wb.inspect(unknown))
    assert "not checked" not in repr(wb.inspect(llama))


@pytest.mark.parametrize(
    ("model_type", "target", "words"),
    [
        ("falcon", "autoround", "not FalconLinear. No other target"),
        ("gemma4", "compressed-tensors", "only as 16-bit stacks. Use the autoround"),
        ("llama4", "autoround", "weighs the outputs.*Use the compressed-tensors"),
        ("bart", "autoround", None),
    ],
)
def test_what_a_loader_does_not_replace_is_refused_at_once(built, model_type, target, words):
    folder, _ = built(model_type)
    if words is None:  # A decoder that has left its encoder behind is a causal model like any other.
        assert wb.inspect(folder, target=target).layout.blocks == 2
        return
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(folder, target=target)


@pytest.mark.parametrize(
    ("model_type", "target", "kept", "packed"),
    [
        ("mamba", "autoround", "dt_proj", "out_proj"),
        ("mamba2", "compressed-tensors", "out_proj", "in_proj"),
        ("deepseek_v32", "autoround", "weights_proj", "wq_b"),
    ],
)
def test_a_layer_whose_weight_other_code_reads_stays_at_16_bits(built, model_type, target, kept, packed):
    rows = wb.inspect(built(model_type)[0], target=target).rows
    reasons = {row["layers"].rpartition(".")[2]: row["reason"] for row in rows}
    assert reasons[kept]
    assert reasons[packed] is None


@pytest.mark.parametrize(("model_type", "kind"), [("t5", "an encoder-decoder"), ("bert", "an encoder, ")])
def test_encoders_are_refused_by_kind(llama, tmp_path, model_type, kind):
    (folder := tiny.altered(llama, tmp_path / "model")).joinpath("config.json").write_text(
        json.dumps({"model_type": model_type})
    )
    for call in (wb.inspect, wb.analyze, lambda model: wb.quantize(model, "w8a16", tmp_path / "out")):
        with pytest.raises(wb.WorkbenchError, match=f"is {kind}"):
            call(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers = 1,000,000,000, and the limit is 2,000"),
        ({"hidden_size": -1}, "config.json: transformers rejects it"),
        ({"num_local_experts": 8, "num_experts": 8}, "transformers builds"),
    ],
)
def test_a_config_that_transformers_cannot_load_is_refused(models, tmp_path, changes, words):
    source = tiny.altered(models("qwen3_moe"), tmp_path / "source", **changes)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.quantize(source, "w8a16", tmp_path / "out")
    with pytest.raises(wb.WorkbenchError):
        wb.analyze(source, **SMALL)


def test_a_head_of_its_own_is_measured_although_the_config_ties_it(llama, tmp_path):
    claimed = tiny.altered(llama, tmp_path / "claimed", tie_word_embeddings=True)
    right, found = (wb.analyze(model, **SMALL) for model in (llama, claimed))
    assert not found.layout.tied
    assert found.to_frame().drop(columns="model").equals(right.to_frame().drop(columns="model"))


@pytest.mark.parametrize(("factor", "dtype"), [(1, "float16"), (300, "bfloat16")])
def test_a_float32_model_becomes_bfloat16_where_float16_would_overflow(models, tmp_path, factor, dtype):
    def massive(tensors):
        tensors.update({name: tensor.float() for name, tensor in tensors.items()})
        for name in ("up", "gate"):
            tensors[f"model.layers.0.mlp.{name}_proj.weight"][0] *= factor
        tensors["model.layers.0.mlp.down_proj.weight"][:, 0] /= factor**2

    source = tiny.altered(models("tied"), tmp_path / "source", massive, dtype="float32")
    written = wb.quantize(source, "w8a16", tmp_path / "out", target="compressed-tensors").path
    assert tiny.config_of(written)["dtype"] == dtype
    assert {t.dtype for t in tiny.tensors_of(written).values() if t.is_floating_point()} == {getattr(torch, dtype)}


def test_a_stack_in_the_published_orientation_gives_the_same_experts(built, tmp_path):
    def transpose(tensors):
        tensors.update({n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n})

    folder, _ = built("qwen3_vl_moe")
    one, two = open_source(folder), open_source(tiny.altered(folder, tmp_path / "transposed", transpose))
    assert one.layout.layers == two.layout.layers
    assert bool(one.stacks) != bool(two.stacks)
    for layer in (layer for layer in one.layout.layers if layer.kind == "expert"):
        assert torch.equal(Reader(one).weight(layer, rows=range(3, 40)), Reader(two).weight(layer)[3:40])


@pytest.mark.parametrize("target", BOTH)
def test_the_absent_member_of_a_fused_module_takes_its_partners_scheme(models, tmp_path, target):
    source = tiny.altered(models("qwen3"), tmp_path / "source", model_type="something_new")
    source = tiny.altered(source, tmp_path / "lacking", lambda own: own.pop("model.layers.1.self_attn.v_proj.weight"))
    written = wb.quantize(source, recipe(**{"layers.1.self_attn": 8}), tmp_path / "out", target=target).path
    entries = wb.Recipe.load(tiny.config_of(written)).layer_map.entries
    assert entries["model.layers.1.self_attn.v_proj"] == entries["model.layers.1.self_attn.k_proj"]
    assert errors(written) == ""


def test_compressed_tensors_gives_all_experts_one_scheme_unless_it_is_for_vllm_alone(analyses, models, tmp_path):
    sens, options = analyses("qwen3_moe"), {"target": "compressed-tensors", "trials": 0, "rounding": "rtn"}
    for budget in ("5.5bpw", "7bpw", "15bpw"):
        schemes = wb.search(sens, budget, **options).recipe.requested(sens.layout)
        (scheme,) = {schemes[layer.name] for layer in sens.layout.layers if layer.kind == "expert"}
        assert scheme.quantized
    pins = {"layers.0.mlp.experts": 8, "layers.1.mlp.experts": 4}
    with pytest.raises(wb.WorkbenchError, match="pass --runtime vllm"):
        wb.search(sens, "7bpw", pins=pins, **options)
    found = wb.search(sens, "7bpw", pins=pins, runtime="vllm", **options)
    written = wb.quantize(models("qwen3_moe"), found.recipe, tmp_path / "out")
    assert "Only vLLM" in errors(written)
    assert wb.check(written, runtime="vllm").ok
    assert "from_pretrained" not in str(
        wb.model_card(wb.evaluate(models("qwen3_moe"), written, sensitivity=sens, baselines=False)).text
    )


def test_inspect_lists_further_token_tables_and_large_tensors_of_no_layer(built):
    assert "embed_tokens_per_layer" in repr(wb.inspect(built("gemma3n_text")[0]))
    found = wb.inspect(built("gpt2")[0])
    assert found.untouched["transformer.wpe.weight"] == 256 * 64 * 2
    assert "transformer.wpe.weight" in repr(found)
    assert "transformer.wpe.weight" in found._repr_html_()
