"""Held-out text is proven so by the checkpoint's own hashes."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects

import workbench as wb
from tests import SAMPLES
from tests.support import tiny
from tests.support.stored import holds_all_of
from workbench.text import seen
from workbench.text.seen import SEEN_TEXT_FILE, SeenText
from workbench.text.sequences import Sequences

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")

STREAM = np.random.default_rng(0).integers(5, 50_000, 4096).astype(np.int32)


def sequences(*rows, images=()):
    return Sequences(np.array(rows, np.int32), ("text",) * len(rows), images)


def is_seen(hashes, row, *images):
    return hashes.overlaps(sequences(row, images=(images,) if images else ()))[0].seen


@pytest.mark.parametrize("length", [16, 24, 100, 512])
def test_seen_text_is_found_at_any_length_and_offset(length):
    hashes = SeenText.of([sequences(*STREAM[:1024].reshape(4, 256))])
    assert all(is_seen(hashes, [1, *STREAM[start : start + length - 1]]) for start in range(3, 40))
    assert not any(is_seen(hashes, STREAM[start : start + length]) for start in range(1024, 3000, 101))


def test_a_shared_template_is_not_seen_text_but_a_passage_of_its_length_is():
    template, bodies = STREAM[-60:], STREAM[:1176].reshape(6, 196)
    hashes = SeenText.of([sequences(*([*template, *body] for body in bodies[:5]))])
    assert not is_seen(hashes, [*template, *bodies[5]])
    assert is_seen(hashes, [*bodies[0, :60], *bodies[5]])
    assert is_seen(hashes, [*template] * 4)


def test_equal_tokens_with_other_images_are_another_sequence():
    hashes = SeenText.of([sequences(STREAM[:64], images=((b"cat", b"dog"),))])
    found = [is_seen(hashes, STREAM[:64], *images) for images in ([b"dog"], [b"bird"], [])]
    assert found == [True, False, True]


def test_past_the_limit_of_size_the_hashes_say_that_they_are_incomplete(monkeypatch):
    assert SeenText.of([sequences(STREAM)]).complete
    monkeypatch.setattr(seen, "MAX_HASHES", 100)
    hashes = SeenText.of([sequences(STREAM)])
    assert (hashes.complete, len(hashes.hashes)) == (False, 100)


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    """A checkpoint whose analysis took much of a short text."""
    folder = tmp_path_factory.mktemp("held")
    (folder / "words.txt").write_text(tiny.TEXT[:1400])
    sens = wb.analyze(llama, folder / "words.txt", samples=8, seq_len=32)
    recipe = wb.search(sens, "6bpw", rounding="weighted", trials=0).recipe
    recipe.save(folder / "recipe.json")
    wb.quantize(llama, recipe, folder / "checkpoint")
    return folder


def kept_in(folder):
    (file,) = folder.rglob(SEEN_TEXT_FILE)
    return file


def test_hashes_of_a_users_text_are_in_no_upload(made):
    assert not (made / "checkpoint" / SEEN_TEXT_FILE).exists()
    kept = kept_in(made).relative_to(made).as_posix()
    assert not list(filter_repo_objects([kept], ignore_patterns=DEFAULT_IGNORE_PATTERNS))


def test_a_checkpoint_that_was_moved_is_still_proven_by_its_analysis(llama, made, tmp_path):
    moved = shutil.copytree(made / "checkpoint", tmp_path / "moved")
    assert wb.evaluate(llama, moved, made / "words.txt", baselines=False).proof.proven
    assert wb.compare(llama, moved, tiny.OTHER_TEXT, samples=2, seq_len=32, prompts=[]).entries[0].held_out.proven


@pytest.mark.parametrize("options", [{}, {"seq_len": 24, "seed": 3, "baselines": False}])
def test_the_calibration_file_gives_one_number_cold_or_warm(llama, made, tmp_path, monkeypatch, options):
    warm = wb.evaluate(llama, made / "checkpoint", made / "words.txt", **options)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    cold = wb.evaluate(llama, made / "checkpoint", made / "words.txt", **options)
    assert cold.rows() == warm.rows()
    assert cold.proof.proven and "held-out tokens of words" in repr(cold)
    without = shutil.copytree(made / "checkpoint", tmp_path / "without")  # As on another machine.
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "colder"))
    with pytest.warns(wb.WorkbenchWarning, match="could not check that the test text was not used"):
        unproven = wb.evaluate(llama, without, made / "words.txt", **options | {"baselines": False})
    assert unproven.kl != cold.kl
    assert "held-out" not in repr(unproven) + unproven._repr_html_()


def test_the_models_own_text_gives_one_number_cold_or_warm(llama, tmp_path, monkeypatch):
    found = wb.search(wb.analyze(llama, samples=4, seq_len=16), "6bpw", rounding="rtn", trials=0)
    path = wb.quantize(llama, found.recipe, tmp_path / "out").path
    assert len(SeenText.load(path).hashes)  # These reveal nothing, so they travel with the checkpoint.
    warm = wb.evaluate(llama, path, baselines=False)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    assert wb.evaluate(llama, path, baselines=False).kl == warm.kl
    assert "tokens that the source model sampled itself" in repr(warm)


def test_the_searchs_text_counts_although_the_rounding_needs_none(llama, made, tmp_path, monkeypatch):
    wb.quantize(llama, made / "recipe.json", tmp_path / "warm" / "out", rounding="rtn")
    assert kept_in(tmp_path / "warm").read_text() == kept_in(made).read_text()
    # Rounded on other text, and then replayed from that checkpoint where the search's text is gone.
    both = wb.quantize(llama, made / "recipe.json", tmp_path / "both" / "out", text=tiny.OTHER_TEXT)
    more, fewer = (len(SeenText.load(kept_in(folder).parent).hashes) for folder in (tmp_path / "both", made))
    assert more > 1.8 * fewer
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    cold = wb.quantize(llama, both.path, tmp_path / "cold", text=tiny.OTHER_TEXT)
    assert "only some of the text" in wb.evaluate(llama, cold, tiny.TEXT, samples=2, baselines=False).proof.words


def test_sequences_too_short_for_the_hashes_are_not_proven(llama, made):
    report = wb.evaluate(llama, made / "checkpoint", made / "words.txt", samples=2, seq_len=8, baselines=False)
    assert "at least 16 tokens" in report.proof.words


def test_damaged_hashes_are_refused(llama, made, tmp_path):
    file = kept_in(shutil.copytree(made, tmp_path / "copy"))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hashes": "AAA="}))
    with pytest.raises(wb.WorkbenchError, match=f"{SEEN_TEXT_FILE} is damaged"):
        wb.evaluate(llama, tmp_path / "copy" / "checkpoint")


def test_a_run_refuses_text_that_it_cannot_evaluate_on_before_the_search(llama, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="fills 0 sequences"):
        wb.run(llama, "6bpw", out=tmp_path, text=tiny.TEXT, samples=4, seq_len=32, eval_text=["A short note."])
    assert not list(tmp_path.iterdir())


def test_version_1_hashes_and_a_version_2_report_open_whole(tmp_path):
    run = shutil.copytree(SAMPLES / "run-v2", tmp_path / "run")
    hashes, text = SeenText.load(run), wb.Sensitivity.load(run / "sensitivity.npz").text
    assert hashes.to_bytes() == (run / SEEN_TEXT_FILE).read_bytes()
    assert {split: {found.seen for found in hashes.overlaps(part)} for split, part in text.items()} == {
        split: {split != "test"} for split in text
    }
    report = wb.Report.load(run / "report.json")
    assert (report.proof.proven, report.conditions.precision) == (True, "float32")
    assert holds_all_of(
        *(json.loads(path.read_text()) for path in (report.save(run / "again.json"), run / "report.json"))
    )


def test_means_follow_the_weights_of_the_domains(llama, made, tmp_path):
    for name, text in (("a", tiny.OTHER_TEXT), ("b", " ".join(map(str, range(300))))):
        (tmp_path / f"{name}.txt").write_text(text)
    texts = [f"a:9={tmp_path / 'a.txt'}", f"b:1={tmp_path / 'b.txt'}"]
    report = wb.Report.load(
        wb.evaluate(llama, made / "checkpoint", texts, samples=4, baselines=False).save(tmp_path / "r")
    )
    a, b = (report.interval(report.results[0], domain).mean for domain in "ab")
    assert report.kl == pytest.approx(0.9 * a + 0.1 * b)
