"""Every file of text has a part in calibration, search and evaluation, or the call is refused."""

import json
import random

import pytest

import workbench as wb
from tests.support import tiny
from workbench.text.documents import read_domains
from workbench.text.seen import SeenText
from workbench.text.sequences import split_sizes, split_text

pytestmark = pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")


def written(folder, lengths):
    """One file of different words for each length."""
    files = [folder / f"language{number}.txt" for number in range(len(lengths))]
    for file, length in zip(files, lengths, strict=True):
        file.write_text(" ".join(random.Random(file.name).choices(tiny.TEXT.split(), k=length)))
    return files


def test_twenty_files_are_all_in_the_report_and_in_a_later_evaluation(llama, tmp_path):
    files = written(tmp_path, [400] * 20)
    report = wb.run(llama, "6bpw", out=tmp_path / "out", text=files, seq_len=16, trials=0, rounding="rtn")
    assert set(report.domains) == {file.stem for file in files}
    assert set(wb.evaluate(llama, report.checkpoint, files, baselines=False).domains) == set(report.domains)


def test_files_that_share_passages_are_all_measured_on_windows_that_are_new(llama, tmp_path):
    files = written(tmp_path, [1200] * 8)
    for file, other in zip(files, files[1:] + files[:1], strict=True):
        file.write_text(f"{file.read_text()} {other.read_text()[:2500]}")
    sens = wb.analyze(llama, files, samples=8, seq_len=32)
    overlaps = SeenText.of(sens.fitted_text).overlaps(test := sens.text["test"])
    assert {name for name, own in zip(test.domains, overlaps, strict=True) if not own.seen} == set(sens.domains)


def test_the_default_samples_grow_with_the_files_and_a_replay_takes_the_same_sequences(llama, tmp_path):
    files = written(tmp_path, [60] * 40)
    sens = wb.analyze(llama, files, seq_len=8)
    assert [set(sens.text[part].domains) for part in split_sizes(40)] == [{file.stem for file in files}] * 4
    assert sens.domains == [file.stem for file in files]
    recipe = wb.search(sens, "6bpw", rounding="weighted", trials=0).recipe
    assert wb.quantize(llama, recipe, tmp_path / "out", text=files).recipe.facts.analysis == sens.key


@pytest.mark.parametrize("lengths", [[40] * 200, [3000, 30], [30, 3000, 30, 3000]], ids=["many", "short", "mixed"])
@pytest.mark.parametrize("weight", [1e-6, None])
def test_a_file_is_in_every_part_however_short_or_light(tmp_path, lengths, weight):
    domains = read_domains(written(tmp_path, lengths))
    domains[-1] = domains[-1]._replace(weight=weight)
    splits = split_text(domains, tiny.tokenizer(), max(32, len(lengths)), 8, 0)
    assert [len(set(part.domains)) for part in splits.values()] == [len(lengths)] * 4
    sequences = [tuple(sequence) for part in splits.values() for sequence in part.tokens.tolist()]
    assert len(set(sequences)) == len(sequences)


def test_too_few_samples_or_too_short_a_file_is_refused_and_nothing_is_written(llama, tmp_path):
    files, options = written(tmp_path, [400] * 5 + [1]), {"out": tmp_path / "out", "seq_len": 16}
    with pytest.raises(wb.WorkbenchError, match=r"5 domains.*--samples 5 or more"):
        wb.run(llama, "6bpw", text=files[:5], samples=4, **options)
    with pytest.raises(wb.WorkbenchError, match=r"fewer in language5.*one name to several"):
        wb.run(llama, "6bpw", text=files, **options)
    with pytest.raises(wb.WorkbenchError, match=r"no sequence of 16 tokens in language5"):
        wb.run(llama, "6bpw", text=files[0], eval_text=files[1:], **options)
    assert not (tmp_path / "out").exists()
    assert wb.analyze(llama, {"all": files}, samples=4, seq_len=16).domains == ["all"]


def test_files_of_one_name_stay_apart_from_each_other_and_from_strings(tmp_path):
    files = [tmp_path / name for name in ("text.txt", "a (4).txt", "a.txt", "a.md")]
    for file in files:
        file.write_text("Some words.")
    assert [len(domain.documents) for domain in read_domains([*files, "Other words."])] == [1] * 5


def test_a_folder_loses_no_text_in_silence(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "state.jsonl").write_text(json.dumps({"text": "first"}))
    (folder / "state.json").write_text(json.dumps({"_fingerprint": "0"}))
    rows = {"features": [{"name": "text"}], "data": [{"text": "second"}], "validation": [{"text": "third"}]}
    (folder / "train.json").write_text(json.dumps(rows))
    (tmp_path / "more").mkdir()
    (folder / "linked").symlink_to(tmp_path / "more")
    with pytest.warns(wb.WorkbenchWarning, match="not followed.*linked"):
        assert read_domains(folder)[0].documents == ["first", "second", "third"]
