"""Models as people have them: in memory, with an adapter, as an adapter's folder, and at a revision on the Hub."""

import copy
import json
import pickle
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from huggingface_hub import errors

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


def test_an_adapter_with_added_tokens_brings_its_embedding_and_tokenizer(llama, tmp_path):
    model, tokenizer = load(llama), tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(tiny.VOCABULARY + 32, mean_resizing=False)
    with pytest.raises(wb.WorkbenchError, match=r"has no tokenizer\. Pass tokenizer="):
        wb.analyze(model, **SMALL)  # The one in its folder lacks the new token.
    forms = forms_of(adapted(model, **ATTENTION), tmp_path, tokenizer)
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
    written = wb.explore(wb.analyze(model, **SMALL, tokenizer=tokenizer), "5.5bpw").quantize(tmp_path / "out")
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
    assert wb.Recipe.load(recipe).provenance["revision"] == report.recipe.provenance["revision"] == FIRST
    assert f"workbench quantize someone/model@{FIRST}" in card
    assert "base_model: someone/model\n" in card
    wb.quantize("someone/model@refs/pr/1", recipe, tmp_path / "same")
    assert not [note for note in recwarn if "commit" in str(note.message)]
    with pytest.warns(wb.WorkbenchWarning, match=f"at commit {FIRST}, and this is {SECOND}"):
        replayed = wb.quantize("someone/model", recipe, tmp_path / "newer")
    assert replayed.recipe.provenance["revision"] == SECOND
    assert wb.quantize("someone/model", "w8a16", tmp_path / "preset").recipe.provenance["revision"] == SECOND


def test_a_search_goes_back_to_the_analysed_commit_after_the_branch_has_moved(hub):
    sens = wb.analyze("someone/model", **SMALL)
    hub.refs[None] = FIRST
    assert wb.search(sens, "5.5bpw", rounding="rtn", trials=1).recipe.provenance["revision"] == SECOND


def test_an_adapter_on_the_hub_is_merged_into_the_revision_that_it_names(hub, llama, tmp_path):
    forms = forms_of(adapted(load(llama), **ATTENTION), tmp_path)
    change_settings(forms["adapter"], base_model_name_or_path="someone/model", revision="v1")
    hub.commits["someone/adapter", SECOND] = forms["adapter"]
    written = wb.quantize("someone/adapter", W4, tmp_path / "out")
    assert weights_of(written.path) == weights_of(wb.quantize(forms["saved"], W4, tmp_path / "plain").path)
    lineage = [written.recipe.provenance[key] for key in ("model", "revision", "base_model", "base_revision")]
    assert lineage == ["someone/adapter", SECOND, "someone/model", FIRST]
    hub.refs["v1"] = SECOND
    with pytest.warns(wb.WorkbenchWarning, match=f"someone/model at commit {FIRST}"):
        wb.quantize("someone/adapter", written.recipe, tmp_path / "again")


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
