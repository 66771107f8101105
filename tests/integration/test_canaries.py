"""Marked strings go into every input and path, and no byte that is made for sharing may hold one."""

import json
import re
import shutil

import peft
import pytest
from matplotlib.text import Text

import workbench as wb
from tests.support import fine_tunes, gguf_models, tiny
from workbench.targets import TARGETS
from workbench.text.seen import SEEN_TEXT_FILE

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

MARK = "k4n4ry"
MARKED = re.compile(rf"{MARK}\w*".encode(), re.IGNORECASE)
WORKING_FILES = ("sensitivity.npz", "study.db", "report.json")  # They stay on the machine, as the manual says.


def marked(text):
    return "".join(f"{word} {MARK}word " for word in text.split())


def litter(folder):
    """What trainers and their users leave beside a model."""
    files = [".env", "train.jsonl", "data/valid.txt", "notes.md", "predictions.json", "token.json", "tokens.txt"]
    files += ["train.py", "training_args.bin", "wandb/config.yaml", "checkpoint-5/tokenizer.json", f"{MARK}name.txt"]
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps({"content": f"{MARK}file"}))
    metadata = f"license: mit\nbase_model: {folder}\ndatasets: [{MARK}data.jsonl]\ntags: [generated_from_trainer]"
    (folder / "README.md").write_text(f"---\n{metadata}\n---\n# {folder.name}\nTrained on {MARK}data.jsonl.")
    recorded = {"_name_or_path": str(folder), "cache_dir": f"/home/{MARK}cache", "token": f"hf_{MARK}token"}
    for file in ("config.json", "tokenizer_config.json", "generation_config.json"):
        if (folder / file).exists():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | recorded))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp(f"{MARK}user")
    base = gguf_models.build("llama", home / f"{MARK}base", num_hidden_layers=1)
    adapter = home / f"{MARK}adapter"
    fine_tunes.adapted(fine_tunes.load(base), **fine_tunes.ATTENTION, task_type="CAUSAL_LM").save_pretrained(adapter)
    for file in base.glob("tokenizer*"):
        shutil.copy(file, adapter)
    for folder in (base, adapter):
        litter(folder)
    half = len(tiny.TEXT) // 2
    for name, text in (("first", tiny.TEXT[:half]), ("second", tiny.TEXT[half:]), ("test", tiny.OTHER_TEXT)):
        (home / f"{MARK}{name}.txt").write_text(marked(text))
    return home


@pytest.fixture
def drawn(monkeypatch):
    """All words that go into an image, where no search of bytes would find them."""
    words, set_text = [], Text.set_text
    monkeypatch.setattr(Text, "set_text", lambda text, value: (words.append(str(value)), set_text(text, value))[1])
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr("matplotlib.figure.Figure.draw_without_rendering", lambda _: None)
    return words


def leaks(folder, drawn):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in WORKING_FILES]
    contents = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    contents |= {"images": " ".join(drawn).encode(), "names of files": " ".join(contents).encode()}
    return {name: words for name, content in contents.items() if (words := set(MARKED.findall(content)))}


@pytest.mark.parametrize("form", ["folder", "adapter", "memory"])
def test_nothing_that_is_made_for_sharing_holds_a_canary(home, form, drawn, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(home / f"{MARK}cache"))
    model, given, out = home / f"{MARK}{'base' if form == 'folder' else 'adapter'}", {}, home / f"{MARK}out-{form}"
    if form == "memory":
        model, given = peft.AutoPeftModelForCausalLM.from_pretrained(model), {"tokenizer": model}
    text = [home / f"{MARK}first.txt", home / f"{MARK}second.txt"]
    given |= {"samples": 8, "seq_len": 32}
    family = wb.run(
        model, ["9bpw"], out=out, target=list(TARGETS), text=text, rounding="weighted", repo_id="me/model", **given
    )
    assert len(family.reports) == len(TARGETS)
    assert all(report.proof.proven for report in family.reports.values())
    assert not list(out.glob(f"*/checkpoint/**/{SEEN_TEXT_FILE}"))

    report = family.first
    rival, broken = shutil.copytree(family.reports["gguf-9bpw"].checkpoint, home / form / f"{MARK}rival"), home
    files = [report.checkpoint, rival, broken, home / f"{MARK}absent.gguf"]
    compared = wb.compare(model, files, home / f"{MARK}test.txt", prompts=[f"{MARK}prompt"], **given)
    assert (len(compared.entries), len(compared.refused)) == (2, 2)
    for name in ("comparison.json", "comparison.html"):
        compared.save(out / name)
    wb.model_card(report, comparison=compared)
    for name, member in family.reports.items():
        (out / name / "exported.txt").write_text(json.dumps(member.recipe.export()))
    assert len(wb.publish(out, "me/model").folders) == len(TARGETS)
    assert leaks(out, drawn) == {}

    wb.model_card(report, comparison=compared, include_private=True)
    compared.save(out / "comparison.json", include_private=True)
    assert wb.Comparison.load(out / "comparison.json") == compared
    card = str((report.checkpoint / "README.md").relative_to(out))
    assert leaks(out, drawn).keys() == {card, "comparison.json", "images"}
