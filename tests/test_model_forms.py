"""Models as people have them: in memory, with an adapter, as an adapter's folder, and at a revision on the Hub."""

import copy
import gc
import json
import pickle
import shutil
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import peft
import pytest
import torch
import transformers
from huggingface_hub import errors
from safetensors.torch import save_file

import workbench as wb
from tests import tiny
from workbench.checkpoint import repository
from workbench.checkpoint.header import read_header
from workbench.model import skeleton

pytestmark = [
    pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

SMALL = {"text": tiny.TEXT, "samples": 4, "seq_len": 32}
W4 = {"bits": 4, "group_size": 32, "extra_config": {}}
ATTENTION = {"target_modules": ["q_proj", "v_proj", "o_proj"]}
EXPERTS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def load(folder):
    sees = "vision_config" in tiny.config_of(folder)
    return (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_pretrained(
        folder
    )


def adapted(model, config=None, **options):
    """With an adapter whose every parameter has moved, as training would leave it."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config or peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def forms_of(model, folder, tokenizer=None):
    """One fine-tune in every form. PEFT's own merge, saved by transformers, is the judge."""
    model.save_pretrained(folder / "adapter")
    merged = copy.deepcopy(model).merge_and_unload()
    merged.save_pretrained(folder / "merged")
    (tokenizer or tiny.tokenizer()).save_pretrained(folder / "merged")
    return {"saved": folder / "merged", "memory": merged, "peft": model, "adapter": folder / "adapter"}


def weights_of(folder):
    return (folder / "model.safetensors").read_bytes()


def state_of(model):
    """All that a call could have changed."""
    tensors = {
        n: (t.data_ptr(), t.dtype, t.requires_grad, t.grad is None, t.float().sum().item())
        for n, t in model.state_dict(keep_vars=True).items()
    }
    modules = {
        n: (type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks), sorted(vars(m)))
        for n, m in model.named_modules()
    }
    return tensors, modules, repr(vars(model.config))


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
    assert f"merged into {family}" in (reports["adapter"].checkpoint / "README.md").read_text()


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
    assert streamed.to_frame().equals(saved.to_frame())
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

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    """`hub.commits` are the folders by repository and commit, and `hub.refs` the branches and tags."""
    second = tiny.altered(llama, tmp_path / "second", lambda tensors: tensors["model.norm.weight"].mul_(2))
    commits = {("someone/model", FIRST): llama, ("someone/model", SECOND): second}
    refs, response = {None: SECOND, "v1": FIRST, "refs/pr/1": FIRST}, SimpleNamespace(headers={}, request=None)

    def download(name, file, revision=None, local_dir=None):
        if (name, commit := refs.get(revision, revision)) not in commits:
            raise errors.RevisionNotFoundError("404", response=response)
        if not (commits[name, commit] / file).exists():
            raise errors.RemoteEntryNotFoundError("404", response=response)
        return shutil.copytree(commits[name, commit], tmp_path / "hub" / name / commit, dirs_exist_ok=True) / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr(
        "huggingface_hub.list_repo_files", lambda name, revision: [p.name for p in commits[name, revision].iterdir()]
    )
    return SimpleNamespace(commits=commits, refs=refs)


def test_the_commit_is_recorded_in_recipe_and_card_and_a_replay_warns_when_it_differs(hub, tmp_path, recwarn):
    report = wb.run("someone/model@v1", "5.5bpw", out=tmp_path / "run", rounding="rtn", trials=0, **SMALL)
    recipe, card = tmp_path / "run" / "recipe.json", (report.checkpoint / "README.md").read_text()
    assert (
        wb.Recipe.load(recipe).provenance["lineage"]["revision"]
        == report.recipe.provenance["lineage"]["revision"]
        == FIRST
    )
    assert f"workbench quantize someone/model@{FIRST}" in card
    assert "base_model: someone/model\n" in card
    wb.quantize("someone/model@refs/pr/1", recipe, tmp_path / "same")
    assert not [note for note in recwarn if "commit" in str(note.message)]
    with pytest.warns(wb.WorkbenchWarning, match=f"at commit {FIRST}, and this is {SECOND}"):
        replayed = wb.quantize("someone/model", recipe, tmp_path / "newer")
    assert replayed.recipe.provenance["lineage"]["revision"] == SECOND
    assert wb.quantize("someone/model", "w8a16", tmp_path / "preset").recipe.provenance["lineage"]["revision"] == SECOND


def test_a_search_goes_back_to_the_analysed_commit_after_the_branch_has_moved(hub):
    sens = wb.analyze("someone/model", **SMALL)
    hub.refs[None] = FIRST
    assert wb.search(sens, "5.5bpw", rounding="rtn", trials=1).recipe.provenance["lineage"]["revision"] == SECOND


def test_an_adapter_on_the_hub_is_merged_into_the_revision_that_it_names(hub, llama, tmp_path):
    forms = forms_of(adapted(load(llama), **ATTENTION), tmp_path)
    change_settings(forms["adapter"], base_model_name_or_path="someone/model", revision="v1")
    hub.commits["someone/adapter", SECOND] = forms["adapter"]
    written = wb.quantize("someone/adapter", W4, tmp_path / "out")
    assert weights_of(written.path) == weights_of(wb.quantize(forms["saved"], W4, tmp_path / "plain").path)
    lineage = {"revision": SECOND, "base_model": "someone/model", "base_revision": FIRST, "form": "adapter"}
    assert (written.recipe.provenance["model"], written.recipe.provenance["lineage"]) == ("someone/adapter", lineage)
    hub.refs["v1"] = SECOND
    with pytest.warns(wb.WorkbenchWarning, match=f"someone/model at commit {FIRST}"):
        wb.quantize("someone/adapter", written.recipe, tmp_path / "again")


def test_a_model_in_memory_takes_its_files_from_the_hub_only_if_it_came_from_there(hub, llama, tmp_path, monkeypatch):
    model, cache = load(llama), tmp_path / "hub cache"
    model.config.name_or_path = "someone/model"  # Perhaps a folder that has since been deleted.
    monkeypatch.setattr("huggingface_hub.scan_cache_dir", partial(huggingface_hub.scan_cache_dir, cache))
    written = wb.quantize(model, W4, tmp_path / "out")
    assert (written.recipe.provenance["lineage"], list(written.path.glob("tok*"))) == ({"form": "memory"}, [])
    shutil.copytree(llama, cache / "models--someone--model" / "snapshots" / FIRST)
    written = wb.quantize(model, W4, tmp_path / "out")
    assert written.recipe.provenance["lineage"]["base_revision"] == FIRST
    assert (written.path / "tokenizer.json").exists()


def test_a_users_own_provenance_reaches_the_checkpoint(llama, tmp_path):
    own = {"base_model": "me/base", "revision": 3, "seed": "lucky"}
    recipe = {"format": "workbench-recipe", "format_version": 1, "bits": 8, "provenance": own}
    assert own.items() <= wb.Recipe.load(wb.quantize(llama, recipe, tmp_path / "out")).provenance.items()


def test_a_checkpoints_recipe_loads_from_a_revision(hub, llama, tmp_path):
    written = wb.quantize(llama, W4, tmp_path / "out")
    hub.commits["someone/quantized", FIRST] = written.path
    assert wb.Recipe.load("someone/quantized@v1") == written.recipe
    assert wb.check("someone/quantized@refs/pr/1").ok


@pytest.mark.parametrize(("revision", "words"), [("v9", "has no revision 'v9'"), ("", "no revision after the @")])
def test_a_wrong_revision_is_named(hub, revision, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(f"someone/model@{revision}")


# Bad input


def change_settings(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), "utf-8-sig")  # As Notepad saves it.


def quantized(llama):
    model = load(llama)
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    return model


def packed(llama):
    model = load(llama)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    return model


OBJECTS = {
    "of type NoneType. Pass a folder, a Hub id, or a transformers or PEFT model": lambda _: None,
    "of type OrderedDict": lambda llama: load(llama).state_dict(),
    "of type type": lambda _: transformers.LlamaForCausalLM,
    "of type Linear": lambda _: torch.nn.Linear(2, 2),
    "no language-model head": lambda llama: load(llama).model,
    "already quantized. Pass the folder": quantized,
    "for QLoRA, save the adapter": lambda llama: adapted(packed(llama), **ATTENTION),
    "offloaded": lambda llama: load(llama).to("meta"),
    "acts on prompts": lambda llama: adapted(
        load(llama), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
}


@pytest.mark.parametrize("words", OBJECTS)
def test_an_object_that_is_no_usable_model_is_refused_with_what_to_pass(llama, tmp_path, words):
    model = OBJECTS[words](llama)
    for call in (
        wb.inspect,
        wb.analyze,
        lambda m: wb.run(m, "6bpw", out=tmp_path / "a"),
        lambda m: wb.quantize(m, W4, tmp_path / "b"),
    ):
        with pytest.raises(wb.WorkbenchError, match=words):
            call(model)
    assert not list(tmp_path.iterdir())


def test_other_arguments_of_the_wrong_type_are_refused_with_what_to_pass(llama, sens, tmp_path):
    model = load(llama)
    for words, call in {
        "the result of `analyze`": lambda: wb.search(model, "6bpw"),
        "a recipe, its file": lambda: wb.quantize(llama, sens, tmp_path / "out"),
        "the result of `quantize`": lambda: wb.evaluate(llama, model),
        "the result of `evaluate`": lambda: wb.model_card(sens),
        "a recipe, a config or a checkpoint": lambda: wb.check(model),
        "The tokenizer is an object of type int": lambda: wb.analyze(llama, tokenizer=5),
        "holds no tokenizer": lambda: wb.analyze(llama, tokenizer=tmp_path),
    }.items():
        with pytest.raises(wb.WorkbenchError, match=words):
            call()


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("names no base model. Set base_model_name_or_path", {"base_model_name_or_path": None}),
        (
            "base model of the adapter .* does not exist.* Set base_model_name_or_path",
            {"base_model_name_or_path": "/gone"},
        ),
        ("does not fit", {"r": 8}),
        ("only one of them has", {"target_modules": ["q_proj"]}),
        ("only one of them has", {"target_modules": ["q_proj", "v_proj", "o_proj", "k_proj"]}),
        ("changes the base model itself", {"init_lora_weights": "pissa"}),
        ("does not know the peft_type", {"peft_type": "NEW"}),
        ("uses use_something_new", {"use_something_new": True}),
        ("adapter for SEQ_CLS", {"task_type": "SEQ_CLS"}),
    ],
)
def test_an_adapter_that_cannot_be_merged_rightly_is_refused(llama, tmp_path, words, changes):
    adapted(load(llama), **ATTENTION).save_pretrained(tmp_path)
    change_settings(tmp_path, **changes)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(tmp_path)


def test_a_pickled_adapter_is_never_opened(llama, tmp_path):
    adapted(load(llama), **ATTENTION).save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(wb.WorkbenchError, match="only pickled weights"):
        wb.inspect(tmp_path)
