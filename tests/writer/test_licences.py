"""Every licence and gate of base and adapter is kept and named, and no checkpoint describes another file."""

import shutil

import peft
import pytest
from huggingface_hub import ModelCard

import workbench as wb
from tests.support import fine_tunes, gguf_models, tiny

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

BASE_CARD = "---\nlicense: apache-2.0\nextra_gated_fields: {Company: text}\ntags: [medical]\n---\nThe base."
ADAPTER_CARD = "---\nlicense: cc-by-nc-4.0\nextra_gated_prompt: Research only\nextra_gated_fields: {Lab: text}\n---\n"


@pytest.fixture(autouse=True)
def no_images(monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")


@pytest.fixture
def adapter(llama, tmp_path):
    base, adapter = shutil.copytree(llama, tmp_path / "base"), tmp_path / "adapter"
    fine_tunes.adapted(fine_tunes.load(base), **fine_tunes.ATTENTION, task_type="CAUSAL_LM").save_pretrained(adapter)
    for folder, card, licence in ((base, BASE_CARD, "Apache"), (adapter, ADAPTER_CARD, "CC BY-NC")):
        (folder / "README.md").write_text(card)
        (folder / "LICENSE").write_text(licence)
    return adapter


def metadata(checkpoint):
    return ModelCard.load(checkpoint / "README.md").data.to_dict()


def carded(model, checkpoint, **given):
    return wb.model_card(wb.evaluate(model, checkpoint, **fine_tunes.SMALL, baselines=False, **given))


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_terms_of_base_and_adapter_are_all_kept_before_and_after_the_card(adapter, tmp_path, in_memory):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter) if in_memory else adapter
    given = {"tokenizer": adapter} if in_memory else {}
    out = wb.quantize(model, "w8a16", tmp_path / "out", **given).path
    first, card = metadata(out), carded(model, out, **given)
    assert first == metadata(out)
    assert first["license"] == ["cc-by-nc-4.0", "apache-2.0"]
    assert first["extra_gated_prompt"] == "Research only"
    assert first["extra_gated_fields"] == {"Company": "text", "Lab": "text"}
    assert [(out / file).read_text() for file in ("LICENSE", "ADAPTER-LICENSE")] == ["Apache", "CC BY-NC"]
    for words in ("adapter's licence, cc-by-nc-4.0,", "base model's licence, apache-2.0,", "(ADAPTER-LICENSE)"):
        assert words in card.text
    assert not list(out.glob("README.edited*"))


def test_a_licence_that_is_only_in_a_file_does_not_pass_for_the_bases(adapter, tmp_path):
    (adapter / "README.md").unlink()
    assert metadata(wb.quantize(adapter, "w8a16", tmp_path / "out").path)["license"] == ["other", "apache-2.0"]


def test_a_gguf_folder_keeps_licences_however_they_are_spelt(tmp_path):
    model = gguf_models.build("llama", tmp_path / "model", num_hidden_layers=1)
    kept = ["license.txt", "MODEL_LICENSE", "Notice", "COPYING", "Community License Agreement.pdf", "conditions.txt"]
    for file in (*kept, "license_plates.txt", "LICENSE.key"):
        (model / file).write_text("words")
    (model / "README.md").write_text("---\nlicense: other\nlicense_link: conditions.txt\n---\n")
    out = wb.quantize(model, "w8a16", tmp_path / "out", target="gguf").path
    ours = {"model.gguf", "README.md", "README.source.md"}
    assert {path.name for path in out.iterdir() if "workbench" not in path.name} == {*kept, *ours}


@pytest.mark.parametrize(("target", "sees"), [("autoround", True), ("gguf", True), ("gguf", False)])
def test_a_checkpoint_describes_itself_before_its_card_is_written(tmp_path, monkeypatch, target, sees):
    task = "image-text-to-text" if sees else "text-generation"
    if not sees:  # As for a family whose mmproj file we do not write.
        monkeypatch.setattr("workbench.targets.gguf.built.TOWERS", {})
    family = next(name for name in gguf_models.FAMILIES if "vision_config" in gguf_models._FAMILIES[name][2])
    model = gguf_models.build(family, tmp_path / "model")
    about = "license: mit\nbase_model: other/base\npipeline_tag: image-text-to-text\ntags: [bf16, vision, medical]"
    (model / "README.md").write_text(f"---\n{about}\nmodel-index: []\n---\nIt scores 99.")
    out = wb.quantize(model, "w8a16", tmp_path / "out", target=target).path
    found = metadata(out)
    assert (found["license"], found["pipeline_tag"], found.get("base_model")) == ("mit", task, None)
    assert {"bf16", "vision", "medical"} & set(found["tags"]) == {"medical", *["vision"] * sees}
    assert "99" not in (out / "README.md").read_text().partition("<!--")[0]
    assert (out / "README.source.md").read_text() == (model / "README.md").read_text()


@pytest.mark.parametrize(
    "card",
    [
        "---\nlicense: mit\n---\nTrained with `--data /mnt/secret/rows.jsonl`.",
        "---\nlicense: mit\n---\nSee C:\\Users\\secret.",
        "---\nlicense: mit\ndatasets: [secret.jsonl]\n---\n",
        "---\nlicense: mit\ntags: [generated_from_trainer]\n---\n# secret",
        "My secret notes.",
    ],
)
def test_a_trainers_card_or_private_notes_give_only_their_terms(llama, tmp_path, card):
    (shutil.copytree(llama, tmp_path / "model") / "README.md").write_text(card)
    with pytest.warns(wb.WorkbenchWarning, match="the text of the source's README.md"):
        out = wb.quantize(tmp_path / "model", "w8a16", tmp_path / "out").path
    cards = "".join(path.read_text() for path in out.glob("README*"))
    assert ("secret" in cards, "license: mit" in cards) == (False, "license" in card)


def test_an_adapter_in_memory_gets_what_was_saved_with_it_or_is_refused(adapter, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}### {{ m['content'] }}{% endfor %}"
    tokenizer.save_pretrained(adapter)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    with pytest.raises(wb.WorkbenchError, match="adapter's folder or Hub id as tokenizer="):
        wb.quantize(model, "w8a16", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    for given in (adapter, type(tokenizer).from_pretrained(adapter)):
        out = wb.quantize(model, "w8a16", tmp_path / "out", tokenizer=given).path
        assert (out / "chat_template.jinja").read_text() == tokenizer.chat_template
        assert "cc-by-nc-4.0" in metadata(out)["license"]


def test_a_config_beside_an_adapter_is_used_or_refused(adapter, llama, tmp_path):
    settings = fine_tunes.load(llama).config
    settings.max_position_embeddings, settings.rope_parameters["rope_theta"] = 4321, 5e5
    settings.save_pretrained(adapter)
    written = tiny.config_of(wb.quantize(adapter, "w8a16", tmp_path / "out").path)
    assert (written["max_position_embeddings"], written["rope_parameters"]["rope_theta"]) == (4321, 5e5)
    settings.num_hidden_layers += 1
    settings.save_pretrained(adapter)
    with pytest.raises(wb.WorkbenchError, match=r"beside the adapter .* has num_hidden_layers"):
        wb.quantize(adapter, "w8a16", tmp_path / "other")
