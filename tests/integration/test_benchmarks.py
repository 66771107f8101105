"""The benchmarks' texts. The Hub's data sets are stood in for by rows of their published columns."""

import importlib
import json

import pytest

import workbench as wb
from tests import ROOT
from tests.support import tiny

ROWS = {
    "Salesforce/wikitext": [{"text": ""}, {"text": " = Title = \n"}],
    "openai/gsm8k": [{"question": "2+2?", "answer": "It is <<2+2=4>>4."}],
    "OpenAssistant/oasst1": [
        {"message_id": "a", "parent_id": None, "lang": "en", "rank": None, "text": "Hi"},
        {"message_id": "b", "parent_id": "a", "lang": "en", "rank": 1, "text": "Worse"},
        {"message_id": "c", "parent_id": "a", "lang": "en", "rank": 0, "text": "Best"},
    ],
    "google/xquad": [{"context": f"Paragraph {number // 2}."} for number in range(60)],
}


@pytest.fixture
def texts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("datasets.load_dataset", lambda name, config, split: ROWS[name])
    return importlib.import_module("texts")


def test_the_hubs_rows_become_the_files_that_data_would_hold(texts, tmp_path):
    found = texts.Texts(None, tmp_path)
    assert found.file(texts.WIKI_TEST).read_text() == " \n = Title = \n"
    answers = [json.loads(found.file(name).read_text())["messages"][1]["content"] for name in (texts.CHAT, texts.MATHS)]
    assert answers == ["Best", "It is 4."]
    fitted, fresh = found.languages()
    assert len(fitted) == 12
    assert set(fitted["de"].split("\n\n")).isdisjoint(fresh["de"].split("\n\n"))
    assert texts.Texts(tmp_path / "texts", tmp_path).domains(tiny.tokenizer()) == found.domains(tiny.tokenizer())


def test_a_missing_or_short_text_names_the_remedy(texts, tmp_path):
    with pytest.raises(SystemExit, match="leave out --data"):
        texts.Texts(tmp_path, tmp_path).file(texts.CHAT)
    with pytest.raises(SystemExit, match="too short"):
        texts.spaced_sequences({"few": "a b c"}, tiny.tokenizer(), 2, 64)


@pytest.mark.filterwarnings("ignore::workbench.WorkbenchWarning")
def test_a_checkpoint_that_unties_its_head_is_scored_with_that_head(texts, models, analyses, tmp_path):
    model, pins = models("tied"), {"embed_tokens": 8, "lm_head": 4}
    found = wb.search(analyses("tied"), "50%", target="compressed-tensors", embedding=True, pins=pins, trials=0)
    written = wb.quantize(model, found.recipe, tmp_path / "out")
    scorer = importlib.import_module("scoring").Scorer(tiny.opened(model), found.sensitivity.text["test"])
    assert scorer.kl(written.path) == pytest.approx(wb.evaluate(model, written, baselines=False).results[0].kl)


@pytest.mark.slow
def test_the_gpu_rehearsal_runs_every_stage(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    rehearsal = importlib.import_module("gpu_rehearsal")
    job, counts = rehearsal.rehearse(importlib.import_module("gpu_check").shrunk(3, 16), "1GB")
    assert len(counts) == 7 and all(own.launches and own.peak_bytes < job.hardware.free for own in counts.values())
