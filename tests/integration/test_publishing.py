import json
import re
import shutil

import gguf
import pytest
from huggingface_hub import ModelCard

import workbench as wb
from tests.support import gguf_models, tiny
from tests.support.hub import mock_hub
from workbench.writer.cards import OWN_ENDS

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

REPO, MLX = "me/Tiny-GGUF", "me/Tiny-mlx-6bpw"
WEIGHTS = {"gguf-Q8_0": "Tiny-Q8_0.gguf", "gguf-Q4_K_M": "Tiny-MP-Q4_K_M.gguf", "gguf-6.5bpw": "Tiny-MP-Q6_K.gguf"}


@pytest.fixture(scope="module", autouse=True)
def no_images():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"image")
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory, private_cache, no_images):
    folder = tmp_path_factory.mktemp("publishing")
    model = gguf_models.build("llama_tied", folder / "model", num_hidden_layers=1)
    (model / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    (model / "README.md").write_text("---\nlicense: mit\n---\n")
    (model / "LICENSE").write_text("The terms.")
    budgets = ["Q8_0", "q4_k_m", "gguf:6.5bpw", "mlx:6bpw"]
    return wb.run(model, budgets, out=folder / "out", rounding="rtn", **gguf_models.SMALL).folder


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(monkeypatch) as server:
        yield server


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_ggufs_share_a_repository_under_their_names_and_no_weights_are_copied(out, hub):
    before, published = contents(out), wb.publish(out, REPO)
    assert [own.repo_id for own in published.repositories] == [REPO, MLX]
    ggufs, mlx = published.folders
    assert {path.name for path in ggufs.glob("*.gguf")} == set(WEIGHTS.values())
    for member, name in WEIGHTS.items():
        assert (ggufs / name).samefile(out / member / "checkpoint/model.gguf")
        stated = gguf.GGUFReader(ggufs / name).fields["general.file_type"].contents()
        assert name.endswith(gguf.LlamaFileType(stated).name.replace("MOSTLY_", "-") + ".gguf")
    assert (mlx / "model.safetensors").samefile(out / "mlx-6bpw/checkpoint/model.safetensors")
    assert wb.check(mlx).ok
    assert {name: own for name, own in contents(out).items() if not name.startswith("publish/")} == before
    assert not hub.requests


def test_q8_0_is_plain(made):
    tensors = gguf_models.tensors_in(made / "gguf-Q8_0/checkpoint/model.gguf").values()
    assert {tensor.tensor_type.name for tensor in tensors if len(tensor.shape) > 1} == {"Q8_0"}


def test_the_card_begins_with_the_files_the_command_and_the_prompt(out):
    ggufs, mlx = wb.publish(out, REPO, base_model="owner/Source").folders
    card = ModelCard.load(ggufs / "README.md")
    assert (card.data.license, card.data.base_model) == ("mit", "owner/Source")
    headings = re.findall("^## (.*)", card.text, re.MULTILINE)
    assert headings[:4] == ["Which file should I pick?", "Use", "Prompt format", "Size and quality"]
    start = re.search(r"Start with \*\*(\w+)\*\*", card.text)[1]
    assert f"llama-cli -hf {REPO}:{start}\n" in card.text
    assert f"ollama run hf.co/{REPO}:{start}\n" in card.text
    assert f"(https://huggingface.co/{MLX})" in card.text
    linked = re.findall(rf"{REPO}/blob/main/(.*?)\)", card.text)
    assert sorted(linked) == sorted(name.replace("Tiny", "Source") for name in WEIGHTS.values())
    named = re.findall(r"!\[.*\]\((.*)\)", card.text) + re.findall(r"--recipe (\S+)", card.text)
    assert all((ggufs / name).is_file() for name in [*linked, *named, "LICENSE"])
    for folder in (ggufs, mlx):
        assert "<s>system: {system_prompt}</s><s>user: {prompt}</s><s>assistant:" in (folder / "README.md").read_text()
    assert f'"{MLX}"' in (mlx / "README.md").read_text()


@pytest.mark.parametrize("place", ["publish/Tiny-GGUF", "gguf-Q4_K_M/checkpoint"])
def test_the_publishers_text_survives(out, place):
    def write():
        return (wb.publish(out, REPO) if "publish" in place else wb.model_card(out / "gguf-Q4_K_M")).notes

    write()
    card, words = out / place / "README.md", "## From me\n\nA path, C:\\1\\g<0>, and <b>thanks</b>."
    card.write_bytes(card.read_text().replace(OWN_ENDS, f"{words}\n{OWN_ENDS}").replace("\n", "\r\n").encode())
    assert "edited" not in " ".join(write() + write())
    assert card.read_text().count(words) == 1
    card.write_text(card.read_text().replace("## Use", "## Run it"))
    assert "README.edited.md" in " ".join(write())
    assert words in card.read_text()
    assert "## Run it" in card.with_name("README.edited.md").read_text()


def test_no_run_replaces_the_publishers_text(made, out):
    card = out / "gguf-Q8_0/checkpoint/README.md"
    card.write_text(card.read_text().replace(OWN_ENDS, f"Mine.\n{OWN_ENDS}"))
    wb.model_card(out)
    with pytest.raises(wb.WorkbenchError, match=r"README\.md may have been edited"):
        wb.quantize(made.parent / "model", card.parent, card.parent)
    assert "Mine." in (wb.publish(out / "gguf-Q8_0", REPO).folders[0] / "README.md").read_text()


def test_exactly_the_listed_files_go_up_into_private_repositories(workbench, out, hub):
    for folder in (out / "mlx-6bpw/checkpoint", wb.publish(out, REPO).folders[0]):
        (folder / "notes.txt").write_text("Not for the public.")
    status, printed = workbench("publish", out, "--json --upload --repo-id", REPO)
    found = json.loads(printed)
    assert (status, hub.private) == (0, {REPO: True, MLX: True})
    for own in found["repositories"]:
        assert {name: len(content) for name, content in hub.files[own["repo_id"]].items()} == own["files"]
        assert not any(name == "notes.txt" or name.startswith(".") for name in own["files"])
    assert sum("notes.txt" in note for note in found["notes"]) == 2
    assert hub.files[REPO][WEIGHTS["gguf-Q8_0"]] == (out / "gguf-Q8_0/checkpoint/model.gguf").read_bytes()
    assert workbench("publish", out / "mlx-6bpw", "--upload --public --repo-id me/open")[0] == 0
    assert not hub.private["me/open"]


def test_an_upload_resumes_and_deletes_nothing(out, hub):
    hub.room = 1
    with pytest.raises(wb.WorkbenchError, match="Run the same command again"):
        wb.publish(out, REPO, upload=True)
    arrived, hub.room = hub.received[0], 1000
    wb.publish(out, REPO, upload=True)
    assert (hub.received.count(arrived), len(set(hub.received))) == (1, 4)

    shutil.rmtree(out / "gguf-Q8_0")
    published = wb.publish(out, REPO, upload=True)
    assert not list(published.folders[0].rglob("*Q8_0*"))
    assert "Tiny-Q8_0.gguf" in hub.files[REPO]
    assert f"delete-files {REPO} Tiny-Q8_0.gguf" in published.notes[-1]


def test_mistakes_are_refused(out, hub, monkeypatch):
    for repo_id, words in (("Tiny", "owner/name"), ("me/a b", "no Hub id"), ("me/..", "no Hub id")):
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.publish(out, repo_id)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(wb.WorkbenchError, match="hf auth login"):
        wb.publish(out, REPO, upload=True)
    shutil.copy(out / "gguf-Q8_0/checkpoint/model.gguf", out / "gguf-Q4_K_M/checkpoint")
    with pytest.raises(wb.WorkbenchError, match="written again"):
        wb.publish(out, REPO)


def test_no_two_files_share_a_name_and_no_name_misleads_llama_cpp(made, out):
    wb.run(made.parent / "model", ["6.51bpw"], target="gguf", out=out, rounding="rtn", **gguf_models.SMALL)
    names = [path.name for path in wb.publish(out, "me/Tiny-Q8_0-imatrix-GGUF").folders[0].glob("*.gguf")]
    assert len(names) == 4
    [other] = set(names) - set(WEIGHTS.values())
    assert re.fullmatch(r"Tiny-MP-\d\.\d\dbpw\.gguf", other)


def test_a_vision_models_files_share_one_mmproj(tmp_path):
    model = gguf_models.build("smolvlm", tmp_path / "Seer")
    (model / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    out = wb.run(model, ["Q8_0", "Q5_K_M"], out=tmp_path / "out", rounding="rtn", **gguf_models.SMALL).folder
    (folder,) = wb.publish(out, "me/Seer-GGUF").folders
    (projector,) = folder.glob("mmproj*")
    assert projector.name == "mmproj-Seer.gguf"
    assert projector.read_bytes() == (out / "gguf-Q8_0/checkpoint/mmproj.gguf").read_bytes()
    card = ModelCard.load(folder / "README.md")
    assert card.data.pipeline_tag == "image-text-to-text" and "mmproj" in card.text
