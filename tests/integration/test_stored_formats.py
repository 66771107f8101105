"""What users stored with a release opens in every later one. Never change a sample: add the next version's.

`samples/run-v1` and `samples/golden.json` were written by commit 7ea08d8, for the models of `released.py`.
`samples/cfeaaba` was written by that commit, with `python -m tests.released all`.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import optuna
import pytest

import workbench as wb
from tests import ROOT, SAMPLES, released
from tests.released import trials_in
from tests.support import tiny
from tests.support.stored import holds_all_of
from workbench.evaluation import comparison, family, report
from workbench.recipe import recipe
from workbench.rounding.quantizer import ROUNDING_VERSION
from workbench.searching import studies
from workbench.sensitivity import storage
from workbench.sensitivity.analysis import METHOD_VERSION
from workbench.text import seen
from workbench.writer.folder import MANIFEST, Manifest

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

GOLDEN = json.loads((SAMPLES / "golden.json").read_text())
RENEW = "If the change is meant, raise {} and add the values of `python -m tests.released golden` to golden.json."


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    return {"dense": released.build(root / "dense"), "experts": released.build(root / "experts", experts=4)}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The folder of a released `run`, on a machine with nothing in its cache."""
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")


def description_of(path):
    with np.load(path) as file:
        return json.loads(zlib.decompress(file["description"])), {name: file[name] for name in file}


@pytest.mark.parametrize("module", [recipe, storage, studies, report, comparison, family, seen])
def test_the_newest_version_of_every_format_is_stated_by_a_sample(module):
    stated = [description_of(path)[0] for path in SAMPLES.glob("sensitivity-v*.npz")]
    stated += [json.loads(path.read_text()) for path in SAMPLES.rglob("*.json")]
    for run in SAMPLES.glob("run-v*"):
        stated.append(description_of(run / "sensitivity.npz")[0])
        stated.append(optuna.load_study(study_name=None, storage=studies.open_storage(run / "frontier.log")).user_attrs)
    versions = {found["format_version"] for found in stated if found.get("format") == module.FORMAT}
    assert versions == set(range(1, module.FORMAT_VERSION + 1))


def test_a_released_study_resumes_without_repeating_trials(run, fixed):
    stored, measured = trials_in(run / "study.db"), []
    options = released.SEARCH | {"storage": run / "study.db", "model": fixed["dense"]}
    options["on_trial"] = lambda _, trial: measured.append(trial.number)
    found = wb.search(run / "sensitivity.npz", trials=released.TRIALS, **options)
    assert (measured, trials_in(run / "study.db")) == ([], stored)
    now, then = (recipe.layer_map.entries for recipe in (found.recipe, wb.Recipe.load(run / "recipe.json")))
    # Layers are rounded and scored again, and a better rounding may move a close call between group sizes.
    assert {name: s.bits for name, s in now.items()} == {name: s.bits for name, s in then.items()}
    wb.search(run / "sensitivity.npz", trials=released.TRIALS + 2, **options)
    assert (measured, trials_in(run / "study.db")[:-2]) == ([4, 5], stored)


def test_a_released_gguf_recipe_gives_the_same_type_file():
    folder = SAMPLES / "gguf-v1"  # From commit 8a68b06.
    stored = wb.Recipe.load(folder / "recipe.json")
    assert (stored.rounding, stored.export()) == ("rtn", (folder / "types.txt").read_text())


def test_a_released_run_resumes_in_its_folder(run, fixed):
    stored = trials_in(run / "study.db")
    wb.run(fixed["dense"], out=run, trials=released.TRIALS, **released.SEARCH, **released.TEXT)
    assert trials_in(run / "study.db") == stored


def test_a_released_frontier_resumes_without_repeating_trials(run, fixed):
    stored = trials_in(run / "frontier.log")
    wb.frontier(run / "sensitivity.npz", trials=4, storage=run / "frontier.log", model=fixed["dense"])
    assert trials_in(run / "frontier.log")[:-1] == stored


@pytest.fixture
def stored_family(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("workbench.display.card.body.light_png", lambda *_, **__: b"")
    return shutil.copytree(SAMPLES / "cfeaaba", tmp_path / "family")


def test_all_that_cfeaaba_stored_opens_whole(stored_family):
    kinds = {recipe.FORMAT: wb.Recipe, report.FORMAT: wb.Report, comparison.FORMAT: wb.Comparison}
    versions = set()
    for path in [path for path in stored_family.rglob("*.json") if path.name != "config.json"]:
        stored = json.loads(path.read_text())
        versions.add((stored["format"].removeprefix("workbench-"), stored["format_version"]))
        if stored["format"] == seen.FORMAT:
            path.write_bytes(seen.SeenText.load(path.parent).to_bytes())
        elif stored["format"] == family.FORMAT:
            wb.Family.load(path).save()
        else:
            kinds[stored["format"]].load(path).save(path)
        assert holds_all_of(json.loads(path.read_text()), stored), path
    others = {("report", 2), ("comparison", 1), ("family", 1), ("seen-text", 1)}
    assert versions == {("recipe", 1), ("recipe", 2), ("recipe", 3), *others}


def test_a_family_and_a_comparison_of_cfeaaba_still_give_a_card_with_nothing_private(stored_family, fixed):
    member = wb.Family.load(stored_family).reports["mlx-6bpw"]
    folder = member.checkpoint.rename(stored_family / "stored")
    wb.quantize(fixed["dense"], folder, member.checkpoint, sensitivity=stored_family / "sensitivity.npz")
    shutil.copytree(folder, member.checkpoint, dirs_exist_ok=True)  # The samples hold no weights.
    (member.checkpoint / ".env").write_text("Copied from the source, as that release did.")
    manifest = Manifest()
    manifest.add(member.checkpoint, [path.name for path in member.checkpoint.iterdir() if path.name != MANIFEST])
    manifest.save(member.checkpoint)
    with pytest.raises(wb.WorkbenchError, match=r"no loader or licence needs: \.env"):
        wb.model_card(member)
    (member.checkpoint / ".env").unlink()
    card = wb.model_card(member, comparison=stored_family / "comparison.json")
    assert "This checkpoint is **mlx-6bpw**" in card.text
    assert not any(word in card.text for word in ("prose", "Greedy answers", "furthest from the source"))
    assert not (member.checkpoint / seen.SEEN_TEXT_FILE).exists()
    (stored_family / "sensitivity.npz").unlink()
    assert wb.evaluate(fixed["dense"], member.checkpoint, tiny.OTHER_TEXT, samples=2, baselines=False).proof.proven


@pytest.mark.parametrize("sample", ["run-v1", "cfeaaba"])
def test_released_sensitivities_open_whole(sample, tmp_path):
    run = shutil.copytree(SAMPLES / sample, tmp_path / "run")
    again = wb.Sensitivity.load(run / "sensitivity.npz").save(run / "again.npz")
    (stored, arrays), (saved, saved_arrays) = map(description_of, (run / "sensitivity.npz", again))
    assert holds_all_of(saved, stored)
    for name in arrays.keys() - {"description"}:
        np.testing.assert_array_equal(saved_arrays[name], arrays[name], strict=True)


def test_released_sensitivities_mean_what_they_meant(run):
    sens, stored = wb.Sensitivity.load(run / "sensitivity.npz"), wb.Report.load(run / "report.json")
    first = sens.layout.by_name["model.layers.1.self_attn.k_proj"]
    assert (first.role, first.rows, first.columns, first.block) == ("k", 32, 64, 1)
    predicted = sens.total_kl(stored.recipe.fitted(sens.layout).assignment, "gptq")
    assert predicted == pytest.approx(stored.results[0].predicted_kl, rel=1e-6)


@pytest.mark.parametrize(("file", "kind"), [("recipe.json", wb.Recipe), ("report.json", wb.Report)])
def test_a_released_recipe_and_report_open_whole(run, file, kind):
    stored = json.loads((run / file).read_text())
    saved = json.loads(kind.load(run / file).save(run / "again.json").read_text())
    assert holds_all_of(saved, stored)


def test_a_released_recipe_replays_to_the_figures_of_its_report(run, fixed):
    stored = wb.Report.load(run / "report.json")
    out = wb.quantize(fixed["dense"], run / "recipe.json", run / "checkpoint", sensitivity=run / "sensitivity.npz")
    measured = wb.evaluate(fixed["dense"], out.path)
    assert out.size.bytes == stored.results[0].bytes
    assert measured.source.loss == pytest.approx(stored.source.loss, rel=1e-4)  # So it is the same text.
    # On four sequences, any change to gptq moves this by up to a tenth. Without feedback it more than doubles.
    assert measured.kl == pytest.approx(stored.kl, rel=0.2)


@pytest.mark.parametrize("case", GOLDEN["rtn"])
def test_rtn_writes_the_released_bytes(fixed, tmp_path, case):
    model, target = case.split()
    assert released.rtn_hash(fixed[model], target, tmp_path / "out") == GOLDEN["rtn"][case]


@pytest.mark.parametrize("model", ["dense", "experts"])
def test_the_probe_changes_only_with_its_version(fixed, model):
    expected = GOLDEN["METHOD_VERSION"][str(METHOD_VERSION)][model]
    assert released.predicted_kl(fixed[model]) == pytest.approx(expected, rel=1e-3), RENEW.format("METHOD_VERSION")


@pytest.mark.parametrize("rounding", ["weighted", "gptq"])
@pytest.mark.parametrize("model", ["dense", "experts"])
def test_a_rounding_changes_only_with_its_version(fixed, tmp_path, model, rounding):
    expected = bytes.fromhex(GOLDEN["ROUNDING_VERSION"][str(ROUNDING_VERSION)][f"{model} {rounding}"])
    found = bytes.fromhex(released.row_checksums(fixed[model], rounding, tmp_path / "out"))
    same = np.mean([a == b for a, b in zip(found, expected, strict=True)])
    assert same > 0.9, RENEW.format("ROUNDING_VERSION")


def test_version_1_sensitivities_give_the_stored_recipe():
    stored, sens = wb.Recipe.load(SAMPLES / "recipe-v1.json"), wb.Sensitivity.load(SAMPLES / "sensitivity-v1.npz")
    assert (stored.rounding, stored.provenance["budget"], len(sens.text["calibration"])) == ("gptq", "6bpw", 8)
    assignment = stored.fitted(sens.layout).assignment
    assert sens.total_kl(assignment, "gptq") == pytest.approx(stored.provenance["measured_kl"], rel=1e-3)
    assert wb.search(sens, "6bpw", trials=0, head=False).recipe.export() == stored.export()


def test_a_version_2_recipe_exports_its_keys_under_both_names_without_the_model():
    keys = wb.Recipe.load(SAMPLES / "recipe-v2.json").export()["extra_config"]
    assert (
        keys["model.layers.1.block_sparse_moe.experts"]
        == keys["model.layers.1.mlp.experts"]
        == {"bits": 8, "group_size": 32}
    )


def test_a_version_3_recipe_keeps_its_untied_head_and_its_cache(models, tmp_path):
    written = wb.quantize(models("tied"), SAMPLES / "recipe-v3.json", tmp_path / "out", rounding="rtn", text=tiny.TEXT)
    assert written.size.bytes == 104_448
    assert written.serve.endswith("--max-model-len 512 --kv-cache-dtype fp8")
    assert "lm_head.weight_packed" in tiny.tensors_of(written.path)


def test_a_version_4_recipe_stays_for_its_one_runtime(models, tmp_path):
    stored = wb.Recipe.load(SAMPLES / "recipe-v4.json")
    assert stored.to_json() == json.loads((SAMPLES / "recipe-v4.json").read_text())
    written = wb.quantize(models("qwen3_moe"), stored, tmp_path / "out")
    assert (written.recipe.runtime, written.size.bytes) == ("vllm", stored.provenance["bytes"])
    assert [wb.check(written, runtime=name).ok for name in ("vllm", "transformers")] == [True, False]


def test_a_version_1_report_keeps_its_domains_and_verdict():
    loaded = wb.Report.load(SAMPLES / "report-v1.json")
    assert loaded.recipe.layer_map == wb.Recipe.load(SAMPLES / "recipe-v1.json").layer_map
    assert len(loaded.to_frame(by_domain=True)) == 4 * 5
    assert loaded.verdict(loaded.results[1]) == "better"


def test_a_version_3_report_opens_whole(tmp_path):
    path = Path(shutil.copy(SAMPLES / "report-v3.json", tmp_path))
    loaded = wb.Report.load(path)
    assert holds_all_of(json.loads(loaded.save(tmp_path / "again.json").read_text()), json.loads(path.read_text()))
    assert loaded.source_id.matches(wb.Comparison.load(SAMPLES / "comparison-v2.json").source_id)
    assert set(loaded.for_sharing().domains) == {"prose", "digits"}


def test_a_version_1_journal_opens(tmp_path):
    assert len(trials_in(shutil.copy(SAMPLES / "study-v1.log", tmp_path))) == 3


def test_the_shipped_recipes_load_and_pass_their_targets_rules():
    paths = list((ROOT / "recipes").glob("*.recipe.json"))
    assert paths
    assert all(wb.check(path).ok for path in paths)
