"""Models as people have them: in memory, with an adapter, and as an adapter's folder."""

import gc
import json
import pickle
import shutil
import sys
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import workbench as wb
from tests.support import tiny
from tests.support.fine_tunes import ATTENTION, EXPERTS, SMALL, W4, adapted, forms_of, load, state_of, weights_of
from workbench.checkpoint import repository
from workbench.checkpoint.header import read_header
from workbench.model import skeleton

pytestmark = [
    pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


@pytest.mark.parametrize(("family", "options"), [("llama", {"target_modules": "all-linear"}), ("qwen3_moe", EXPERTS)])
def test_every_form_gives_the_recipe_and_checkpoint_of_the_merged_folder(models, tmp_path, family, options):
    forms = forms_of(adapted(load(models(family)), **options), tmp_path)
    before = {name: state_of(forms[name]) for name in ("memory", "peft")}
    reports = {
        name: wb.run(model, "5.5bpw", out=tmp_path / f"run-{name}", trials=2, **SMALL) for name, model in forms.items()
    }
    saved = reports.pop("saved")
    for name, report in reports.items():
        assert (report.recipe.layer_map, report.kl) == (saved.recipe.layer_map, saved.kl), name
        assert weights_of(report.checkpoint) == weights_of(saved.checkpoint), name
        for file in ("config.json", "generation_config.json", "tokenizer.json"):
            found, expected = (json.loads((own.checkpoint / file).read_text()) for own in (report, saved))
            assert found == expected, (name, file)
        assert not list(report.checkpoint.glob("adapter*"))
    assert {name: state_of(forms[name]) for name in before} == before
    assert weights_of(wb.quantize(models(family), saved.recipe, tmp_path / "base", **SMALL).path) != weights_of(
        saved.checkpoint
    )
    assert "a local adapter, merged into a local model" in (reports["adapter"].checkpoint / "README.md").read_text()


ADAPTERS = {
    "DoRA": ("llama", ATTENTION | {"use_dora": True}),
    "ranks by pattern": (
        "llama",
        ATTENTION | {"use_rslora": True, "rank_pattern": {"o_proj": 2}, "alpha_pattern": {"q_proj": 1}},
    ),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole modules": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "norm"]}),
    "a head that leaves its tie": ("tied", ATTENTION | {"modules_to_save": ["lm_head"]}),
    "a kept tie": ("tied", ATTENTION),
    "some tokens": ("llama", ATTENTION | {"trainable_token_indices": [3, 7]}),
    "Conv1D and biases": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "bias": "all"}),
    "renamed experts": ("mixtral", EXPERTS),
    "stacked experts": ("granitemoe", EXPERTS),
    "a vision-language model": ("gemma3", {"target_modules": ["q_proj", "down_proj"]}),
    "IA3": (
        "llama",
        {"config": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])},
    ),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_kinds_of_adapter_are_merged_as_peft_merges_them(models, tmp_path, kind):
    family, options = ADAPTERS[kind]
    forms = forms_of(adapted(load(models(family)), **options), tmp_path) | {"base": models(family)}
    written = {name: weights_of(wb.quantize(model, W4, tmp_path / f"out-{name}").path) for name, model in forms.items()}
    assert [name for name in forms if written[name] != written["saved"]] == ["base"]


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "deepseek_v3", "phi3"])
def test_a_model_in_memory_gives_the_checkpoint_of_its_saved_folder(models, tmp_path, family):
    model = load(models(family))
    written = wb.quantize(model, W4, tmp_path / "memory").path
    model.save_pretrained(tmp_path / "saved")
    expected = wb.quantize(tmp_path / "saved", W4, tmp_path / "folder").path
    assert (weights_of(written), tiny.config_of(written)) == (weights_of(expected), tiny.config_of(expected))


@torch.no_grad()
def test_an_adapter_on_a_tied_head_unties_it_and_keeps_the_trained_logits(models, tmp_path):
    """PEFT's own merge would also change the embedding, which the adapter never did."""
    model, tokens = adapted(load(models("tied")), target_modules=["lm_head"]), torch.arange(5, 25)[None]
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = model(input_ids=tokens).logits.float()
    for form in (model, tmp_path / "adapter"):
        assert not wb.inspect(form).layout.tied
        found = tiny.opened(form).runner.whole()(input_ids=tokens).logits
        assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [tiny.VOCABULARY]}]
)
def test_an_adapter_with_added_tokens_brings_its_embedding_and_tokenizer(llama, tmp_path, options):
    model, tokenizer = load(llama), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(tiny.VOCABULARY + 32, mean_resizing=False)
    with pytest.raises(wb.WorkbenchError, match=r"has no tokenizer\. Pass tokenizer="):
        wb.analyze(model, **SMALL)  # The one in its folder lacks the new token.
    forms = forms_of(adapted(model, **ATTENTION, **options), tmp_path, tokenizer)
    tokenizer.save_pretrained(forms["adapter"])
    saved, adapter = (wb.quantize(forms[name], W4, tmp_path / f"out-{name}").path for name in ("saved", "adapter"))
    assert (weights_of(adapter), tiny.config_of(adapter)) == (weights_of(saved), tiny.config_of(saved))
    assert "<new>" in (adapter / "tokenizer.json").read_text()


def test_an_adapter_that_is_merged_or_switched_off_counts_as_the_model_runs(llama, tmp_path):
    def written(model):
        return weights_of(wb.quantize(model, W4, tmp_path / "out").path)

    model = adapted(load(llama), **ATTENTION, modules_to_save=["lm_head"])
    expected = written(model)
    with model.disable_adapter():
        assert written(model) == written(llama) != expected
    model.merge_adapter()
    assert written(model) == written(torch.nn.DataParallel(model)) == written(torch.compile(model)) == expected


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_adapter_that_transformers_loaded_itself_is_merged_too(models, tmp_path, family):
    forms, model = forms_of(adapted(load(models(family)), **ATTENTION), tmp_path), load(models(family))
    model.load_adapter(forms["adapter"])
    found, expected = (tiny.opened(form) for form in (model, forms["saved"]))
    assert found.source.tensors.keys() == expected.source.tensors.keys()
    for layer in expected.layout.layers:  # It loads the adapter in bfloat16.
        torch.testing.assert_close(found.reader.weight(layer), expected.reader.weight(layer), atol=3e-3, rtol=0.01)


@torch.no_grad()
def test_adapters_of_two_kinds_on_one_layer_are_both_merged(llama):
    model = peft.get_peft_model(load(llama).float(), peft.LoraConfig(**ATTENTION, init_lora_weights=False), mixed=True)
    model.add_adapter("second", peft.LoHaConfig(**ATTENTION, init_weights=False))
    model.set_adapter(["default", "second"])
    tokens = torch.arange(5, 25)[None]
    found = tiny.opened(model).runner.whole()(input_ids=tokens).logits
    torch.testing.assert_close(found, model(input_ids=tokens).logits, atol=1e-3, rtol=1e-3)


def test_compiled_blocks_and_the_callers_modes_change_nothing(llama, tmp_path):
    model, expected = load(llama), wb.analyze(llama, **SMALL).to_frame()
    for number, block in enumerate(model.model.layers):
        model.model.layers[number] = torch.compile(block)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert wb.analyze(model, **SMALL).to_frame().equals(expected)


def test_the_same_tensors_under_another_config_are_another_model(llama, sens, tmp_path):
    assert wb.search(sens, "6bpw", rounding="rtn", trials=1, model=load(llama)).measured_kl > 0
    other = tiny.altered(llama, tmp_path / "other", hidden_act="gelu")
    for form in (other, load(other)):
        with pytest.raises(wb.WorkbenchError, match="other weights"):
            wb.search(sens, "6bpw", model=form)


def test_a_model_from_a_trainers_folder_brings_its_licence_and_no_training_state(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "checkpoint-500")
    for file in ("LICENSE", "optimizer.pt", "trainer_state.json"):
        (folder / file).write_text("{}")
    files = {path.name for path in wb.quantize(load(folder), W4, tmp_path / "out").path.iterdir()}
    assert files & {"LICENSE", "optimizer.pt", "trainer_state.json"} == {"LICENSE"}


def test_out_never_replaces_a_file_of_an_adapters_base(workbench, llama, tmp_path):
    adapted(load(shutil.copytree(llama, tmp_path / "base")), **ATTENTION).save_pretrained(tmp_path / "adapter")
    assert "would replace a file of a model" in workbench("export w4a16 --model adapter --out base/config.json")[0]
    assert workbench("quantize adapter --recipe w4a16 --out base/out")[0].startswith(
        "error: The output base/out overlaps"
    )
    assert workbench("quantize adapter --recipe w4a16 --out out")[0] == 0


def test_an_adapters_folder_streams_without_holding_the_base_model(llama, tmp_path):
    forms = forms_of(adapted(load(llama), target_modules="all-linear"), tmp_path)
    streamed, saved = (wb.analyze(forms[name], **SMALL, max_memory="1kB") for name in ("adapter", "saved"))
    assert streamed.to_frame().drop(columns="model").equals(saved.to_frame().drop(columns="model"))
    parameters = tiny.opened(forms["adapter"]).source._saved._state.model.named_parameters()
    assert all(parameter.untyped_storage().nbytes() == 2 for name, parameter in parameters if "lora" not in name)


def test_later_stages_find_the_model_in_memory_and_accept_its_saved_folder(llama, tmp_path):
    model = load(llama)
    model.model.norm.weight.data *= 1.5
    sens = wb.analyze(model, **SMALL)
    found = wb.search(sens, "5.5bpw", bits=(3, 4, 8), trials=1)
    assert len(sens.audit(1)) == 1
    assert wb.explore(found).measure().mean == pytest.approx(found.measured_kl, rel=1e-3)
    assert len(pickle.dumps(found.recipe)) < 10_000

    file = sens.save(tmp_path / "sensitivity.npz")
    with pytest.raises(wb.WorkbenchError, match="was in memory"):
        wb.search(file, "5.5bpw")
    model.save_pretrained(tmp_path / "saved")
    assert (
        wb.search(file, "5.5bpw", bits=(3, 4, 8), trials=1, model=tmp_path / "saved").recipe.layer_map
        == found.recipe.layer_map
    )
    checkpoint = wb.quantize(
        tmp_path / "saved", found.recipe.save(tmp_path / "recipe.json"), tmp_path / "out", tokenizer=llama
    )
    assert checkpoint.recipe.provenance["measured_kl"] == found.measured_kl
    assert wb.evaluate(model, checkpoint.path, baselines=False).kl > 0

    model.model.norm.weight.data *= 1.5  # Training goes on.
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        wb.search(sens, "5.5bpw")


def test_a_model_made_in_memory_takes_a_tokenizer_and_leaves_it_alone(llama, tmp_path):
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**tiny.config_of(llama))),
        tiny.tokenizer(),
    )
    with pytest.raises(wb.WorkbenchError, match="Pass tokenizer="):
        wb.analyze(model, **SMALL)
    with pytest.warns(wb.WorkbenchWarning, match="No tokenizer was found"):
        wb.quantize(model, W4, tmp_path / "bare")
    tokenizer.backend_tokenizer.enable_truncation(7)
    before = tokenizer.backend_tokenizer.to_str()
    explorer = wb.explore(wb.analyze(model, **SMALL, tokenizer=tokenizer), "5.5bpw", rounding="rtn")
    for written in (explorer.quantize(tmp_path / "explored"), wb.quantize(model, explorer.recipe, tmp_path / "out")):
        assert transformers.AutoTokenizer.from_pretrained(written.path).chat_template == tiny.CHAT_TEMPLATE
    assert tokenizer.backend_tokenizer.to_str() == before


def test_every_function_that_needs_only_shapes_takes_a_model_in_memory(llama):
    model, recipe, tokenizer = load(llama), wb.Recipe.load("w8a16"), tiny.tokenizer()
    assert wb.inspect(model, tokenizer=tokenizer).to_json() == wb.inspect(llama).to_json()
    assert recipe.size(model, tokenizer=tokenizer) == recipe.size(llama)
    assert recipe.export(model=model, tokenizer=tokenizer) == recipe.export(model=llama)
    assert wb.check(recipe, model=model, tokenizer=tokenizer) == wb.check(recipe, model=llama)
    assert wb.plots.bit_map(recipe, model=model, tokenizer=tokenizer).has_data()


def test_a_run_reads_the_headers_and_builds_the_model_once(llama, tmp_path, monkeypatch):
    headers, built, build = [], [], skeleton.empty_model
    monkeypatch.setattr(
        repository, "read_header", lambda folder, file: headers.append(folder) or read_header(folder, file)
    )
    monkeypatch.setattr(skeleton, "empty_model", lambda *arguments: built.append(1) or build(*arguments))
    wb.run(llama, "5.5bpw", out=tmp_path / "out", samples=2, seq_len=16, trials=2)
    assert (headers.count(llama), len(built)) == (1, 1)


def test_no_result_and_no_cycle_keeps_the_callers_model_alive(llama, tmp_path):
    model = adapted(load(llama), **ATTENTION)
    wb.run(model, "5.5bpw", out=tmp_path / "first", trials=0, **SMALL)  # Imports leave cycles that hold their callers.
    gc.collect()
    held = weakref.ref(model.get_base_model())
    references = sys.getrefcount(held())
    gc.disable()
    try:
        report = wb.run(model, "5.5bpw", out=tmp_path / "second", trials=1, **SMALL | {"samples": 2})
        after = sys.getrefcount(held())
    finally:
        gc.enable()
    assert (after, report.kl > 0) == (references, True)


def test_an_adapter_from_before_experts_were_stacked_is_merged_into_each(models, tmp_path):
    source, generator = models("qwen3_moe"), torch.Generator().manual_seed(0)
    lora = {}

    def merge(tensors):
        for name in (name for name in tensors if ".experts." in name):
            rows, columns = tensors[name].shape
            # Small whole numbers, so that the order of the sums cannot matter.
            a, b = (torch.randint(-2, 3, shape, generator=generator) / 16 for shape in ((2, columns), (rows, 2)))
            lora.update({f"base_model.model.{name[:-7]}.lora_{side}.weight": t for side, t in (("A", a), ("B", b))})
            tensors[name] = (tensors[name] + 2 * b @ a).bfloat16()

    merged = tiny.altered(source, tmp_path / "merged", merge)
    config = peft.LoraConfig(
        r=2, lora_alpha=4, target_modules=["gate_proj", "up_proj", "down_proj"], base_model_name_or_path=str(source)
    )
    config.save_pretrained(tmp_path / "adapter")
    save_file(lora, tmp_path / "adapter" / "adapter_model.safetensors")
    found, expected = (
        wb.quantize(form, W4, tmp_path / f"out-{form.name}").path for form in (tmp_path / "adapter", merged)
    )
    assert weights_of(found) == weights_of(expected)


def test_a_saved_recipe_finds_an_analysis_that_came_from_a_file_and_is_gone(llama, tmp_path, monkeypatch):
    file = wb.analyze(llama, **SMALL).save(tmp_path / "sensitivity.npz")
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "another machine"))
    wb.search(file, "5.5bpw", trials=0).recipe.save(tmp_path / "recipe.json")
    assert wb.quantize(llama, tmp_path / "recipe.json", tmp_path / "out").recipe.rounding == "gptq"


# The Hub
