"""Models and adapters at a revision, on a mock of the Hub."""

import shutil
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

import workbench as wb
from tests.support import tiny
from tests.support.fine_tunes import ATTENTION, SMALL, W4, adapted, change_settings, forms_of, load, weights_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]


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


def test_a_gguf_checkpoint_has_no_config_and_its_recipe_loads_all_the_same(hub, llama, tmp_path):
    written = wb.quantize(llama, W4, tmp_path / "out", target="gguf")
    hub.commits["someone/ours-GGUF", SECOND] = written.path
    assert wb.Recipe.load("someone/ours-GGUF") == written.recipe
    assert wb.check("someone/ours-GGUF").ok
    hub.commits["someone/theirs-GGUF", SECOND] = tmp_path
    with pytest.raises(wb.WorkbenchError, match="download it and give its path"):
        wb.Recipe.load("someone/theirs-GGUF")


@pytest.mark.parametrize(("revision", "words"), [("v9", "has no revision 'v9'"), ("", "no revision after the @")])
def test_a_wrong_revision_is_named(hub, revision, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inspect(f"someone/model@{revision}")


# Bad input
