"""Names and weights of domains."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support import tiny
from workbench.model.checkpoint_weights import CheckpointWeights
from workbench.model.divergence import Reference
from workbench.recipe.provenance import Calibration
from workbench.searching.space import Constraints
from workbench.searching.studies import problem_of
from workbench.text.documents import Domain, public_names, read_domains, readable_twice, weights_of, with_weights
from workbench.text.sequences import split_text

DIGITS = " ".join(str(number**3) for number in range(600))
SMALL = {"samples": 8, "seq_len": 32}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.txt": "A", "b.txt": "B", "x=1.txt": "X", "digits.txt": DIGITS}.items():
        Path(name).write_text(text)


def test_spellings_of_names_and_weights(files):
    expected = [Domain("my code", ["A", "B"], 2.5), Domain("text", ["B"])]
    assert read_domains({"my code": (["a.txt", "B"], 2.5), "text": "b.txt"}) == expected
    assert read_domains(["my code:2.5=a.txt", Path("my code=./b.txt"), "B"]) == expected
    once = readable_twice({"my code": (iter("AB"), 2.5), "text": iter("B")})
    assert read_domains(once) == read_domains(once) == expected
    assert read_domains({"code": "a.txt"}) == [Domain("code", ["A"])]
    assert read_domains({"code": "x = 1"}) == [Domain("text", ["x = 1"])]
    assert read_domains([Path("x=1.txt"), "root=/tmp", "a: b=c"]) == [
        Domain("x=1", ["X"], private=True),
        Domain("text", ["root=/tmp", "a: b=c"]),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((Path(f"a:{weight}=a.txt"), "has the weight") for weight in ("0", "-1", "nan", "inf", "1,5", "")),
        ({"a": ("a.txt", 1e9)}, "has the weight"),
        (["a:1=a.txt", "a:2=b.txt"], "the weights 1 and 2"),
        ({"a": "a.txt", "b": []}, "b has no text"),
        ({"": "a.txt"}, "cannot name a domain"),
        (Path("a=absent.txt"), "Cannot read absent.txt"),
        (Path("a=a.txt:3"), "Write a:3=a.txt"),
    ],
)
def test_bad_names_and_weights_are_refused(files, text, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        read_domains(text)


def test_sequences_follow_the_weights_and_a_short_domain_is_in_every_part():
    tokenizer = tiny.tokenizer()
    splits = split_text(read_domains({"words": (tiny.TEXT, 3), "digits": DIGITS}), tokenizer, 16, 32, 0)
    assert [Counter(part.domains)["digits"] for part in splits.values()] == [4, 1, 1, 2]
    splits = split_text(read_domains({"words": tiny.TEXT, "digits": (DIGITS[:200], 9)}), tokenizer, 16, 32, 0)
    for part in splits.values():
        assert part.factors[np.array(part.domains) == "digits"].sum() / len(part) == pytest.approx(0.9)
    with pytest.raises(wb.WorkbenchError, match="there are fewer in digits"):
        split_text(read_domains({"words": tiny.TEXT, "digits": (DIGITS[:40], 9)}), tokenizer, 16, 32, 0)
    with pytest.raises(wb.WorkbenchError, match="there are fewer in misspelt"):
        split_text(read_domains({"words": tiny.TEXT, "misspelt": "chtas/"}), tokenizer, 16, 32, 0)


def test_weights_weigh_every_total_and_a_replay_applies_them_again(llama, tmp_path, monkeypatch):
    def by_weight(sequences, values):
        domains = np.array(sequences.domains)
        return 0.95 * values[domains == "words"].mean() + 0.05 * values[domains == "digits"].mean()

    sens = wb.analyze(llama, {"words": (tiny.TEXT, 19), "digits": DIGITS}, **SMALL)
    frame = wb.Sensitivity.load(sens.save(tmp_path / "s.npz")).to_frame()
    np.testing.assert_allclose(frame["kl"], 0.95 * frame["kl[words]"] + 0.05 * frame["kl[digits]"], rtol=1e-5)

    found = wb.search(sens, "5bpw", trials=1, rounding="weighted")
    checkpoint, model = wb.quantize(llama, found.recipe, tmp_path / "first"), tiny.opened(llama)
    confirmation = sens.text["confirmation"]
    kl = Reference(model.runner, confirmation).compare(CheckpointWeights(checkpoint.path, model)).kl.mean(1)
    assert found.measured_kl == pytest.approx(by_weight(confirmation, kl), rel=2e-3)
    assert found.measured_kl != pytest.approx(kl.mean(), rel=2e-3)

    report = wb.evaluate(llama, checkpoint, baselines=False)
    assert report.kl == pytest.approx(by_weight(report, np.array(report.results[0].kl)))

    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    recipe = found.recipe.save(tmp_path / "recipe.json")
    again = wb.quantize(llama, recipe, tmp_path / "again", text={"words": tiny.TEXT, "digits": DIGITS})
    assert (again.path / "model.safetensors").read_bytes() == (checkpoint.path / "model.safetensors").read_bytes()


def test_the_command_line_takes_names_and_weights(workbench, llama, files):
    workbench("analyze", llama, "--text w:3=words.txt --text d=digits.txt --samples 4 --seq-len 16 --out s.npz")
    assert wb.Sensitivity.load("s.npz").facts.calibration.weights == {"w": 3, "d": 1}
    assert "is the input file" in workbench("analyze", llama, "--text d=digits.txt --out digits.txt")[0]


def test_names_from_files_get_placeholders_that_still_find_their_weights(files):
    assert public_names(read_domains(["a.txt", "code=b.txt", "words", "."])) == ["code", "text"]
    recorded = Calibration(text=["a", "code", "file 1"], weights={"a": 2, "code": 3, "file 1": 1}, public=["code"])
    shared = recorded.for_sharing()
    assert (shared.text, shared.weights) == (["file 1", "code", "file 3"], {"file 1": 2, "code": 3, "file 3": 1})
    assert shared.for_sharing() == shared
    replayed = with_weights(read_domains(["b.txt", "code=a.txt", "digits.txt"]), shared)
    assert weights_of(replayed) == {"b": 2, "code": 3, "digits": 1}
    assert len(set(Calibration(text=["a", "file 1"], public=["file 1"]).for_sharing().domains)) == 2


def test_the_origin_of_a_name_is_recorded_and_renames_no_study(llama, files):
    derived, given = (wb.analyze(llama, text, **SMALL) for text in ("digits.txt", {"digits": "digits.txt"}))
    assert [x.facts.calibration.shared_names["digits"] for x in (derived, given)] == ["file 1", "digits"]
    assert problem_of(derived, Constraints(), "rtn") == problem_of(given, Constraints(), "rtn")
