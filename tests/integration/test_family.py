import json
import re
import shlex
import shutil

import pytest

import workbench as wb
from tests import ROOT, SAMPLES
from tests.support import tiny
from workbench.evaluation.family import read_family_file
from workbench.rounding.hessians import Hessians
from workbench.targets import TARGETS

SMALL = {"text": tiny.TEXT, "samples": 8, "seq_len": 32}
FLAGS = "--text words.txt --samples 8 --seq-len 32"
NAMES = [f"{target}-{budget}" for target in ("autoround", "mlx") for budget in ("5bpw", "7bpw")]


@pytest.fixture(autouse=True)
def no_images(monkeypatch):
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory, private_cache):
    """A family, and the texts that its roundings passed through the model."""
    passes, begin = [], Hessians.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hessians, "__init__", lambda *given: (passes.append(type(given[0]).__name__), begin(*given))[1])
        options = {"target": ["autoround", "mlx"], "repo_id": "me/tiny", "base_model": "owner/tiny"}
        with pytest.warns(wb.WorkbenchWarning, match="states no licence"):
            return wb.run(llama, ["5bpw", "7bpw"], out=tmp_path_factory.mktemp("family"), **options, **SMALL), passes


@pytest.fixture
def family(made, tmp_path):
    return wb.Family.load(shutil.copytree(made[0].folder, tmp_path / "family"))


def test_all_members_are_rounded_in_one_pass_and_measured_on_the_same_tokens(made):
    family, passes = made
    assert sorted(passes) == ["HeldOutSketches", "Hessians"]
    assert list(family.reports) == NAMES
    assert len(list(family.folder.rglob("*.npz"))) == 1
    for name, report in family.reports.items():
        assert report.results[0].bpw <= float(name[-4])
        assert report.source.loss == pytest.approx(family.first.source.loss)
    frame = family.to_frame().set_index("name")
    assert frame.kl["mlx-7bpw"] < frame.kl["mlx-5bpw"]
    assert "less KL than mlx-5bpw" in frame.advice["mlx-7bpw"]


def test_a_member_and_its_baselines_are_those_of_a_run_of_its_own(llama, family, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    member = family.reports["mlx-7bpw"]
    assert "--trials 1" in (member.checkpoint / "README.md").read_text()
    alone = wb.run(llama, "7bpw", target="mlx", trials=1, out=tmp_path / "alone", **SMALL)
    assert alone.recipe.layer_map == member.recipe.layer_map
    assert {x["name"]: x["kl"] for x in alone.rows()} == pytest.approx(
        {x["name"]: x["kl"] for x in member.rows()}, 0.02
    )


def test_every_card_has_the_table_with_its_own_row_in_bold(made):
    for name, report in made[0].reports.items():
        text = (report.checkpoint / "README.md").read_text()
        rows = re.findall(r"^\| (\**)\[(.*?)\]\(https://huggingface.co/me/tiny-\2\)", text, re.MULTILINE)
        assert rows == [("**" * (own == name), own) for own in NAMES]
        assert f'"me/tiny-{name}"' in text
        assert "base_model: owner/tiny" in text
        assert (report.checkpoint / "workbench_card" / "family.png").read_bytes().startswith(b"\x89PNG")


def test_cards_are_written_again_under_another_id_and_without_a_deleted_member(family):
    shutil.rmtree(family.folder / NAMES[0])
    with pytest.warns(wb.WorkbenchWarning, match=f"{NAMES[0]} is left out"):
        card = wb.model_card(family.folder, repo_id="you/other")
    uploads = [shlex.split(own.upload) for own in (card, *card.siblings)]
    assert uploads == [
        ["hf", "upload", f"you/other-{x}", str(family.folder / x / "checkpoint"), "."] for x in NAMES[1:]
    ]
    assert NAMES[0] not in card.text
    assert wb.model_card(family.reports[NAMES[1]]).text == card.text


def test_a_member_opens_in_the_explorer_and_all_can_be_compared(llama, family):
    assert wb.explore(family.folder / NAMES[3]).recipe.layer_map == family.reports[NAMES[3]].recipe.layer_map
    compared = wb.compare(llama, family.folder, samples=2, seq_len=32, prompts=[])
    assert sorted(compared.to_frame()["name"]) == NAMES
    assert family._repr_html_().count("data:image/png") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": ["5bpw", "5.0 bpw"]}, "twice"),
        ({"budget": []}, "make 0 checkpoints"),
        ({"budget": ["5bpw", "3.6bpw"], "target": ["mlx", "autoround"]}, "autoround-3.6bpw: The budget"),
        ({"budget": "5bpw", "target": ["mlx", "onnx"]}, "Unknown target"),
        ({"budget": ["5bpw"], "repo_id": "me/" + "x" * 90}, "no Hub id"),
        ({"budget": "5bpw", "base_model": "a b"}, "no Hub id"),
        ({"recipe": "w4a16", "budget": "5bpw", "trials": 3}, "Leave out --budget, --trials"),
        ({"recipe": "w4a16", "target": ["mlx", "gguf"]}, "one --target"),
        ({"recipe": "absent.json"}, "neither a file nor a preset"),
    ],
)
def test_mistakes_are_found_before_the_analysis(llama, tmp_path, monkeypatch, options, words):
    monkeypatch.setattr("workbench.pipeline.analyze_as", None)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.run(llama, out=tmp_path / "out", **options)


@pytest.mark.parametrize("options", [{"trials": 0}, {"trials": 2}, {"budget": None, "max_kl": 0.05}])
def test_a_family_takes_the_options_of_a_search(llama, tmp_path, options):
    given = {"budget": "6bpw", "target": ["autoround", "compressed-tensors"]} | options
    for report in wb.run(llama, out=tmp_path, **given, **SMALL).reports.values():
        assert report.recipe.provenance["trials"] == options.get("trials", 1)


def test_the_command_prints_an_upload_line_for_each_member_that_passes(workbench, llama, family):
    limit = (family.reports[NAMES[0]].kl * family.reports[NAMES[1]].kl) ** 0.5
    status, printed = workbench(
        "run", llama, FLAGS, "--budget 5bpw --budget 7bpw --repo-id me/x --out a --fail-above", limit
    )
    assert status == 1
    assert re.findall("hf upload .*", printed) == ["hf upload me/x-autoround-7bpw a/autoround-7bpw/checkpoint ."]
    assert "Failed: the KL of autoround-5bpw" in printed


def test_a_recipe_is_replayed_on_a_fine_tune_behind_a_gate(workbench, llama, family, tmp_path):
    from safetensors.torch import load_file, save_file

    weights = load_file(file := shutil.copytree(llama, tmp_path / "tuned") / "model.safetensors")
    save_file({name: 1.1 * x if "mlp" in name else x for name, x in weights.items()}, file, {"format": "pt"})
    member = family.reports[NAMES[3]]
    command = ("run tuned --text words.txt --out replay --json --recipe", family.folder / NAMES[3] / "recipe.json")
    status, printed = workbench(*command, "--fail-above 10")
    found = json.loads(printed)
    assert (status, found["passed"], found["bytes"]) == (0, True, member.results[0].bytes)
    assert found["kl_low"] <= found["kl"] <= found["kl_high"]
    assert 0 < found["baselines"]["rule-of-thumb mix"]["kl"] < found["baselines"]["uniform 6-bit"]["kl"]
    applied = wb.Recipe.load("replay/checkpoint")
    assert applied.layer_map.entries == member.recipe.layer_map.entries
    assert applied.provenance["searched_on"] == "another model"
    assert applied.provenance["calibration"]["seq_len"] == 32

    for again in (command, ("evaluate tuned replay/checkpoint --no-baselines --json",)):
        status, printed = workbench(*again, "--fail-above", 0.99 * found["kl"])
        assert (status, json.loads(printed)["passed"]) == (1, False)
    assert "Give a KL" in workbench(*command, "--fail-above nan")[0]


def test_a_preset_is_replayed_without_an_analysis(llama, tmp_path):
    report = wb.run(llama, recipe="w8a16", target="mlx", out=tmp_path, samples=3, seq_len=32)
    assert (report.recipe.target, len(report.domains), list(tmp_path.glob("*.npz"))) == ("mlx", 3, [])


def test_there_is_a_shipped_recipe_for_each_target():
    recipes = [wb.Recipe.load(path) for path in (ROOT / "recipes").glob("*.json")]
    assert {recipe.target for recipe in recipes} == set(TARGETS)


def test_the_first_version_of_the_file_opens():
    found = read_family_file(SAMPLES / "family-v1.json")
    assert (found.members, found.repo_id) == (NAMES, "me/tiny")
